"""Passes the documents that `position_ids` define to the mask builder.

Transformers looks for them only without a cache, and many models do not forward `position_ids` to
their attention function.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from attnc.transformers._tracing import can_read_values

# Transformers converts every padding mask to bool, so this dtype identifies document ids.
DOCUMENT_ID_DTYPE = torch.int32


def install_hook() -> None:
    """Wraps the function that preprocesses the arguments of every mask.

    In a call with a cache and no padding mask, the wrapper returns document ids as the padding
    mask. They start at 1, so Transformers sees no padding. Global state would not work here: Dynamo
    bans side effects inside a checkpoint.
    """
    preprocess = masking_utils._preprocess_mask_arguments
    names = tuple(inspect.signature(preprocess).parameters)
    cache_name = "cache" if "cache" in names else "past_key_values"

    @functools.wraps(preprocess)
    def preprocess_with_documents(*arguments: Any, **keywords: Any) -> Any:
        result = preprocess(*arguments, **keywords)
        if result[0] or result[1] is not None:  # The mask is already built, or there is padding.
            return result
        values = dict(zip(names, arguments, strict=False)) | keywords
        if values["config"]._attn_implementation != "attnc" or values.get(cache_name) is None:
            return result
        positions: Any = values.get("position_ids")
        embeddings: Any = values.get("inputs_embeds", values.get("input_embeds"))
        batch_size, q_length = embeddings.shape[:2]
        if q_length == 1 or values.get("encoder_hidden_states") is not None:
            return result
        if not _has_position_per_token(positions, batch_size, q_length):
            return result
        positions = positions.to(embeddings.device)
        is_start = _find_position_jumps(positions)
        if _has_multimodal_rope(values["config"]):
            # Some releases pass the temporal axis, which repeats in an image and jumps after it.
            is_start = positions == positions[:, :1]
        ids = is_start.cumsum(-1, dtype=DOCUMENT_ID_DTYPE).expand(batch_size, -1)
        return (result[0], ids, *result[2:])

    masking_utils._preprocess_mask_arguments = preprocess_with_documents


def add_seq_idx(
    model: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """A forward pre-hook for ModernBERT, whose masks and layers do not receive `position_ids`.

    A row is packed only if every document counts up from 0. Other rows keep "sdpa"'s result.
    """
    names = ("input_ids", "attention_mask", "position_ids")
    values = dict(zip(names, arguments, strict=False)) | keywords
    positions, tokens = values.get("position_ids"), values.get("input_ids")
    if positions is None or model.config._attn_implementation != "attnc":
        return None
    if any(values.get(x) is not None for x in ("attention_mask", "cu_seq_lens_q", "seq_idx")):
        return None
    tokens = values.get("inputs_embeds") if tokens is None else tokens
    if tokens is None or not _has_position_per_token(positions, tokens.shape[0], tokens.shape[1]):
        return None
    is_start = _find_position_jumps(positions)
    is_packed = (is_start == (positions == 0)).all(-1, keepdim=True)
    is_packed = is_packed & (positions != 0).any(-1, keepdim=True)
    if can_read_values(is_start) and not (is_start & is_packed)[:, 1:].any():
        return None
    ids = (is_start & is_packed).cumsum(-1).expand(tokens.shape[0], -1)
    return arguments, keywords | {"seq_idx": ids}


def _has_multimodal_rope(config: Any) -> bool:
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    return "mrope_section" in rope or config.model_type.startswith(("qwen3_vl", "qwen3_omni"))


def _has_position_per_token(positions: Any, batch_size: int, length: int) -> bool:
    return (
        isinstance(positions, Tensor)
        and positions.ndim == 2
        and (positions.shape[0] == batch_size or positions.shape[0] == 1)
        and positions.shape[1] == length
    )


def _find_position_jumps(positions: Tensor) -> Tensor:
    """Returns true for the first token, and wherever the position does not increase by 1."""
    return torch.diff(positions, prepend=positions[:, :1]) != 1
