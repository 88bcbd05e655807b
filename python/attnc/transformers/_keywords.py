"""Decides what happens to a keyword that `attention_forward` does not implement."""

import functools
import inspect
import logging
import sys
from types import CodeType
from typing import Any

from transformers import AttentionInterface, modeling_flash_attention_utils

from attnc import UnsupportedError
from attnc.torch._ops import assume_constant_result

# Models pass these to every attention function, and none changes attention's result.
_NO_EFFECT_KEYWORDS = frozenset(
    {
        *("max_length_q", "max_length_k", "kernel_options"),  # Launch settings of other kernels.
        *("cache_position", "position_embeddings"),  # Already applied to the queries and keys.
        *("output_hidden_states", "output_router_logits", "return_dict", "logits_to_keep"),
        *("labels", "shift_labels", "num_items_in_batch"),
        *("input_ids", "token_type_ids", "mm_token_type_ids"),
    }
)


def check_keywords(module: Any, keywords: dict[str, Any]) -> None:
    """Raises UnsupportedError for a keyword that may change the result."""
    for name, value in keywords.items():
        if value is None or name in _NO_EFFECT_KEYWORDS:
            continue
        if not _accept_keyword(type(module), name):
            raise UnsupportedError(
                f"{type(module).__name__} passes the keyword {name} to its attention function, "
                'and attnc does not implement it; use attn_implementation="sdpa" or "eager"'
            )


@assume_constant_result
def _accept_keyword(layer_class: type, name: str) -> bool:
    return _is_unread_keyword(layer_class, name)  # Dynamo would trace through the cache.


@functools.cache
def _is_unread_keyword(layer_class: type, name: str) -> bool:
    """Whether `name` only passes through the layer's `**kwargs`, and no attention reads it.

    Models forward every extra argument of their caller, such as a column of a data set.
    """
    forward = inspect.unwrap(getattr(layer_class, "forward", _is_unread_keyword))
    if not forward.__code__.co_flags & inspect.CO_VARKEYWORDS:
        return False
    functions = [*AttentionInterface().values()]
    functions.append(modeling_flash_attention_utils._flash_attention_forward)
    for base in layer_class.__mro__:
        if not base.__module__.startswith(("torch.", "builtins")):
            functions += vars(base).values()
            namespace = getattr(sys.modules.get(base.__module__), "__dict__", {})
            functions += [x for key, x in namespace.items() if key.endswith("attention_forward")]
    codes = [getattr(inspect.unwrap(x), "__code__", None) for x in functions if callable(x)]
    if any(code is not None and _mentions_name(code, name) for code in codes):
        return False
    logging.getLogger("attnc").warning(
        "attnc ignores the keyword %s: %s only forwards it, and no attention function reads it",
        name,
        layer_class.__name__,
    )
    return True


def _mentions_name(value: Any, name: str) -> bool:
    """Whether a code object has `name` as a parameter, a keyword of a call, or a string."""
    if isinstance(value, CodeType):
        parameters = value.co_varnames[: value.co_argcount + value.co_kwonlyargcount]
        return name in parameters or _mentions_name(value.co_consts, name)
    if isinstance(value, tuple | frozenset):
        return any(_mentions_name(item, name) for item in value)
    return isinstance(value, str) and value == name
