"""Tuning and bundles."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from attnc import _core
from attnc._call import CallBuilder, split_keywords
from attnc._spec import parse_spec


@dataclass(frozen=True)
class Tuned:
    """The tuning result for one kernel. `record` is the path of its tuning record."""

    kernel: str
    default_schedule: str
    best_schedule: str
    default_seconds: float
    best_seconds: float
    candidates: int
    tried: int
    rejected: int
    record: str


def tune(
    q: Any = None,
    k: Any = None,
    v: Any = None,
    *,
    mask: Any = None,
    device: str | None = None,
    backward: bool = False,
    budget: float = 60,
    progress: Callable[[Tuned], object] | None = None,
    **spec_keys: Any,
) -> list[Tuned]:
    """Times the schedules that could run a call, and records the fastest for later calls.

    Args:
        q, k, v, mask: As for `attention`. They are never written. If they are omitted, the spec
            gives `dtype`, `head_dim` and the sizes, `mask` may be "bool" or "additive", and
            `tensors` holds dtypes.
        device: "cpu", "cuda" or "cuda:N". By default q's, or else a GPU if there is one.
        backward: Whether to tune the training forward and the backward too.
        budget: The total time budget, in seconds. Ctrl-C keeps the best schedule so far.
        progress: Called during the search with the intermediate result.
    """
    if isinstance(mask, str):
        spec_keys["mask"], mask = mask, None
    inputs: list[object] = [None] * 5
    if q is None:
        spec, stream = parse_spec(spec_keys), 0
    else:
        keys, tensors = split_keywords(spec_keys)
        call = CallBuilder((q, k, v, mask), tensors, keys, None)
        spec, stream, inputs = call.spec, call.stream, call.inputs

    def report_progress(fields: dict[str, Any]) -> None:
        if progress:
            progress(Tuned(**fields))

    results = _core.tune(spec, inputs, stream, device or "", backward, budget, report_progress)
    return [Tuned(**fields) for fields in results]


def load_bundle(path: str | os.PathLike[str]) -> None:
    """Loads the bundle that `attnc build` wrote to `path` for later calls, like ATTNC_BUNDLE."""
    _core.load_bundle(os.fspath(path))
