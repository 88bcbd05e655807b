"""Passes keywords as JSON to the C++ spec parser, which does all validation."""

import functools
import json
import math
import numbers
from collections.abc import Mapping
from typing import Any

from attnc._core import Spec


def parse_spec(keys: Mapping[str, Any]) -> Spec:
    try:
        return _parse_cached(**keys)
    except TypeError:  # A value is unhashable, such as a window given as a list.
        return _parse(**keys)


def _parse(**keys: Any) -> Spec:
    return Spec.parse(json.dumps({key: _to_json_value(value) for key, value in keys.items()}))


_parse_cached = functools.lru_cache(maxsize=256, typed=True)(_parse)


def _to_json_value(value: Any) -> Any:
    """Converts a value that JSON cannot represent to a string, which the parser rejects by key.

    That includes one-element tensors, which could change after they were cached.
    """
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        return float(value)
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, Mapping):
        return {str(name): _to_json_value(item) for name, item in value.items()}
    if type(value).__module__ == "numpy" and type(value).__name__.startswith("bool"):
        return bool(value)
    return getattr(value, "__name__", None) or str(value).removeprefix("torch.")  # Dtypes too.
