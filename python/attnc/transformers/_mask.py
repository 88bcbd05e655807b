"""Converts the arguments of Transformers' mask interface to a `Pattern`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from attnc import UnsupportedError
from attnc.torch._flex import trace_mask_mod
from attnc.transformers._lazy_mask import LazyMask
from attnc.transformers._loading import requires_tensor_mask
from attnc.transformers._packing import restrict_mask_function, select_document_ids
from attnc.transformers._pattern import Pattern
from attnc.transformers._positions import DOCUMENT_ID_DTYPE
from attnc.transformers._tracing import can_read_values

MaskFunction = Callable[..., Any]

# Transformers 4.57 has no bidirectional mask functions.
_BIDIRECTIONAL = getattr(masking_utils, "bidirectional_mask_function", None)
_BIDIRECTIONAL_WINDOW = getattr(masking_utils, "sliding_window_bidirectional_mask_function", None)


def build_mask(
    batch_size: int,
    q_length: int | None = None,
    kv_length: int = 0,
    dtype: torch.dtype = torch.float32,
    device: Any = "cpu",
    **keywords: Any,
) -> Any:
    """For `AttentionMaskInterface`. Never returns None, so no layer depends on `is_causal`."""
    attention_mask: Any = keywords.get("attention_mask")
    if isinstance(attention_mask, LazyMask):  # `generate` built it before calling the model.
        return attention_mask

    has_positions = attention_mask is not None and attention_mask.dtype == DOCUMENT_ID_DTYPE
    if has_positions:  # `_positions` has passed document ids as the padding mask.
        keywords["attention_mask"] = None

    # The caller may overwrite its buffers, and a static cache advances `q_offset` in place.
    arguments = {name: x.clone() if isinstance(x, Tensor) else x for name, x in keywords.items()}
    config = arguments.pop("config", None)
    arguments |= {"batch_size": batch_size, "kv_length": kv_length, "dtype": dtype}
    arguments["allow_is_bidirectional_skip"] = False
    if q_length is None:  # Before 5.4, the queries' positions replace their count and offset.
        q_length, device = keywords["cache_position"].shape[0], keywords["cache_position"].device
    else:
        arguments |= {"q_length": q_length, "device": device}

    pattern = None
    if not requires_tensor_mask(getattr(config, "model_type", None)):
        try:
            pattern = _make_pattern(arguments, q_length, torch.device(device))
        except (UnsupportedError, TypeError, IndexError):  # The function needs whole tensors.
            pattern = None
    is_prefill = q_length > 1 and (pattern is not None or has_positions) and _is_prefill(arguments)
    ids = select_document_ids(attention_mask, is_prefill) if has_positions else None
    if ids is not None:
        function = arguments.get("mask_function", masking_utils.causal_mask_function)
        chunk_size = None if pattern is None else pattern.chunk_size
        arguments["mask_function"] = restrict_mask_function(function, ids, chunk_size)
    if pattern is None:
        return masking_utils.eager_mask(**arguments)
    prototype = torch.empty((), dtype=dtype, device=device)
    prototype = prototype.expand(batch_size, 1, q_length, kv_length)
    mask = LazyMask(pattern, prototype, is_prefill, arguments)
    mask.has_positions, mask.document_ids = has_positions, ids
    return mask


def _is_prefill(arguments: dict[str, Any]) -> Any:
    if "q_length" in arguments:
        is_first = arguments.get("q_offset", 0) == 0
    else:
        is_first = arguments["cache_position"][0] == 0
    if isinstance(is_first, Tensor) and not can_read_values(is_first):
        return is_first
    return bool(is_first)


def _make_pattern(arguments: dict[str, Any], q_length: int, device: Any) -> Pattern | None:
    """Returns None if the dense mask is the better form."""
    function = arguments.get("mask_function", masking_utils.causal_mask_function)
    kv_length, kv_offset = arguments["kv_length"], arguments.get("kv_offset", 0)
    padding = arguments.get("attention_mask")
    if padding is not None and padding.ndim != 2:
        return None
    if _BIDIRECTIONAL is not None and function is _BIDIRECTIONAL:
        return Pattern(padding=_slice_padding(padding, kv_offset, kv_length, kv_length))
    if q_length == 1 and not arguments.get("allow_is_causal_skip", True):
        # A decoding step with a static cache. One row has the same shape and no changing constant
        # at every step, so the compiled step is reused.
        return None

    pattern = _match_standard_function(function, arguments.get("local_size"), device)
    if pattern is not None and pattern.chunk_size is not None:
        q_index = _get_query_positions(arguments, q_length, device)
        kv_index = torch.arange(kv_length, device=device) + kv_offset
        # Chunks start at the first real token.
        start = torch.zeros((arguments["batch_size"], 1), dtype=torch.int64, device=device)
        if padding is not None:
            start = start + (padding.cumsum(-1) == 0).sum(-1, keepdim=True)
        size = pattern.chunk_size
        pattern = pattern._replace(segments=((q_index - start) // size, (kv_index - start) // size))
        function = masking_utils.causal_mask_function

    q_offset = None if pattern is None else _get_query_offset(arguments, q_length)
    if pattern is not None and q_offset is not None:
        end = q_offset - kv_offset + q_length  # One past the last query's diagonal.
        if end == kv_length:
            return pattern._replace(padding=_slice_padding(padding, kv_offset, kv_length, end))
        if pattern.causal and 0 < end < kv_length:
            return pattern._replace(
                kv_len=torch.full((), end, dtype=torch.int32, device=device),
                padding=_slice_padding(padding, kv_offset, kv_length, end),
            )
    if q_length == 1:
        return None
    keep, tensors = _trace_with_offsets(function, arguments, device)
    return (pattern or Pattern())._replace(
        causal=False,
        window=None,
        keep=keep,
        tensors=tensors,
        padding=_slice_padding(padding, kv_offset, kv_length, kv_length),
    )


def _match_standard_function(
    function: MaskFunction, size: int | None, device: Any
) -> Pattern | None:
    """Recognizes causal, sliding-window and chunked masks, whose functions are new closures."""
    if function is masking_utils.causal_mask_function:
        return Pattern(causal=True)
    if not size:
        return None

    def trace(candidate: MaskFunction) -> str:
        return trace_mask_mod(candidate, device)[0]

    text = trace(function)
    if text == trace(masking_utils.sliding_window_causal_mask_function(size)):
        return Pattern(causal=True, window=(size - 1, 0))
    if _BIDIRECTIONAL_WINDOW is not None and text == trace(_BIDIRECTIONAL_WINDOW(size)):
        return Pattern(window=(size, size))
    left_padding = torch.empty(2, dtype=torch.int64, device=device)
    if text == trace(masking_utils.chunked_causal_mask_function(size, left_padding)):
        return Pattern(causal=True, chunk_size=size)
    return None


def _get_query_positions(arguments: dict[str, Any], q_length: int, device: Any) -> Tensor:
    if "q_length" not in arguments:
        return arguments["cache_position"]
    return torch.arange(q_length, device=device) + arguments.get("q_offset", 0)


def _get_query_offset(arguments: dict[str, Any], q_length: int) -> int | None:
    """Returns the first query's position, or None unless the positions are known to be a range."""
    if "q_length" in arguments:
        offset = arguments.get("q_offset", 0)
        if not isinstance(offset, Tensor):
            return offset  # type: ignore[no-any-return]
        return int(offset) if can_read_values(offset) else None
    if q_length == arguments["kv_length"]:  # The queries are the keys.
        return arguments.get("kv_offset", 0)  # type: ignore[no-any-return]
    if not can_read_values(arguments["cache_position"]):
        return None
    positions: list[int] = arguments["cache_position"].tolist()
    is_range = positions == list(range(positions[0], positions[0] + q_length))
    return positions[0] if is_range else None


def _slice_padding(
    padding: Tensor | None, kv_offset: int, kv_length: int, filled_length: int
) -> Tensor | None:
    """Returns a column for each key, or None if the first `filled_length` are known to be true."""
    if padding is None:
        return None
    missing_count = kv_offset + kv_length - padding.shape[-1]
    if missing_count > 0:
        padding = torch.nn.functional.pad(padding, (0, missing_count))
    padding = padding[:, kv_offset : kv_offset + kv_length].bool()
    return None if can_read_values(padding) and padding[:, :filled_length].all() else padding


def _trace_with_offsets(
    function: MaskFunction, arguments: dict[str, Any], device: Any
) -> tuple[str, dict[str, Tensor]]:
    """Returns a `keep` expression and its tensors: for packing, image blocks and other overlays."""
    positions = None if "q_length" in arguments else arguments["cache_position"]
    # Offsets in tensors change without compiling a new kernel.
    q_offset, kv_offset = (
        x if isinstance(x, Tensor) or x == 0 else torch.full((), x, device=device)
        for x in (arguments.get("q_offset", 0), arguments.get("kv_offset", 0))
    )

    def apply_offsets(b: Any, h: Any, i: Any, j: Any) -> Any:
        return function(b, h, i + q_offset if positions is None else positions[i], j + kv_offset)

    keep, tensors = trace_mask_mod(apply_offsets, device)
    # A checkpointed layer reads them again in the backward, after the caller may have reused them.
    return keep, {name: tensor.clone() for name, tensor in tensors.items()}
