"""The attention function for Transformers."""

from typing import Any

import torch
from torch import Tensor

from attnc import UnsupportedError
from attnc.torch import attention
from attnc.transformers._keywords import check_keywords
from attnc.transformers._lazy_mask import LazyMask
from attnc.transformers._packing import (
    add_document_segments,
    find_documents,
    is_media_layer,
    select_packed_positions,
)
from attnc.transformers._pattern import Pattern, combine_masks, make_attention_arguments
from attnc.transformers._sparse import make_block_index_mask, make_index_mask
from attnc.transformers._unfused import compute_unfused_attention
from attnc.transformers._version import VERSION


def attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Any = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    sliding_window: int | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    seq_idx: Tensor | None = None,
    position_ids: Tensor | None = None,
    use_cache: bool | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    head_mask: Tensor | None = None,
    output_attentions: bool | None = None,
    deterministic: bool | None = None,
    **other_keywords: Any,
) -> tuple[Tensor, Tensor | None]:
    """For `AttentionInterface`. Returns (batch, length, heads, dim), and the weights or None."""
    check_keywords(module, other_keywords)
    if query.shape[0] != key.shape[0]:  # Such as learned queries, which the batch shares.
        batch_size = max(query.shape[0], key.shape[0])
        query, key, value = (x.expand(batch_size, -1, -1, -1) for x in (query, key, value))
    shape = batch_size, q_length, kv_length = query.shape[0], query.shape[2], key.shape[2]
    if output_attentions is None:
        output_attentions = getattr(getattr(module, "config", None), "output_attentions", False)
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    has_boundaries = cu_seq_lens_q is not None or cu_seq_lens_k is not None or seq_idx is not None
    if has_boundaries and is_media_layer(module, is_causal):
        cu_seq_lens_q = cu_seq_lens_k = seq_idx = None
    if VERSION < (5, 0) and _is_head_mask(attention_mask, kv_length):
        attention_mask, head_mask = None, attention_mask

    if attention_mask is None:
        pattern = _make_default_pattern(is_causal, sliding_window, q_length, cu_seq_lens_q)
        mask = None
    else:  # As for "sdpa", the mask alone defines causality and the window.
        pattern, mask = _unpack_mask(attention_mask, shape, allows_keep=not output_attentions)
    if isinstance(position_bias, LazyMask):
        position_bias = position_bias.materialize()
    if position_bias is not None:
        mask = combine_masks(mask, position_bias[..., :kv_length])
    if indices is not None:
        mask = combine_masks(mask, make_index_mask("indices", indices, query, kv_length))
    if block_indices is not None:
        has_mask = attention_mask is not None
        selection = make_block_index_mask(module, block_indices, has_mask, query, kv_length)
        mask = combine_masks(mask, selection)
    if mask is not None and mask.is_floating_point() and mask.dtype != query.dtype:
        mask = mask.float()

    lazy_mask = attention_mask if isinstance(attention_mask, LazyMask) else None
    documents = find_documents(
        cu_seq_lens_q,
        cu_seq_lens_k,
        seq_idx,
        select_packed_positions(position_ids, use_cache, lazy_mask, shape) if is_causal else None,
        lazy_mask,
        shape,
        allows_trailing_tokens=is_causal or pattern.causal or pattern.padding is not None,
    )
    offsets: dict[str, Tensor] = {}
    if documents is not None:
        is_window_only = all(
            x is None for x in (mask, pattern.padding, pattern.segments, pattern.keep)
        )
        if documents.offsets and is_window_only and batch_size == 1 and not output_attentions:
            q_offsets, kv_offsets = (x.to(query.device) for x in documents.offsets)
            offsets = {"q_offsets": q_offsets, "kv_offsets": kv_offsets}
            pattern = pattern._replace(kv_len=None)
        else:
            pattern = add_document_segments(pattern, documents, shape, query.device)

    weights = None
    if output_attentions:
        if s_aux is not None:
            sinks = s_aux[:, None, None] if sinks is None else sinks.logaddexp(s_aux[:, None, None])
        out, weights = compute_unfused_attention(
            query, key, value, pattern, mask, sinks, scaling, dropout, softcap
        )
    else:
        arguments = make_attention_arguments(pattern, mask, batch_size) | offsets
        arguments |= {"scale": scaling, "dropout": dropout, "softcap": softcap, "sinks": s_aux}
        if deterministic:
            arguments["deterministic"] = True
        if sinks is None:
            out = attention(query, key, value, **arguments)
        else:  # A sink for each query, which takes its share of the softmax denominator.
            out, lse = attention(query, key, value, return_lse=True, **arguments)
            out = out * torch.sigmoid(lse[..., None] - sinks).to(out.dtype)
    if head_mask is not None:
        head_scale = _get_head_scale(head_mask).to(out.dtype)
        out, weights = out * head_scale, None if weights is None else weights * head_scale
    return out.transpose(1, 2).contiguous(), weights


def _make_default_pattern(
    is_causal: bool, sliding_window: int | None, q_length: int, cu_seq_lens_q: Tensor | None
) -> Pattern:
    """Returns the pattern of a call without a mask."""
    if not is_causal:  # Such layers pass a `sliding_window` that has only limited their cache.
        return Pattern()
    window = None if sliding_window is None else (sliding_window - 1, 0)
    if q_length == 1 or cu_seq_lens_q is not None:
        return Pattern(causal=True, window=window)
    # As for "sdpa": keys beyond the queries' count are the empty part of a static cache.
    return Pattern(causal=True, window=window, align="top_left")


def _unpack_mask(
    mask: Any, shape: tuple[int, int, int], allows_keep: bool
) -> tuple[Pattern, Tensor | None]:
    """Returns a pattern, and a dense mask or None."""
    batch_size, q_length, kv_length = shape
    if isinstance(mask, LazyMask):
        mask_shape = mask.prototype.shape
        if (
            mask.dense is None
            and (mask_shape[0] == batch_size or mask_shape[0] == 1)
            and mask_shape[2] == q_length
            and mask_shape[3] == kv_length
            and (allows_keep or mask.pattern.keep is None)
        ):
            return mask.pattern, None
        mask = mask.materialize()
    # Models of Transformers 4.57 build masks with spare columns.
    return Pattern(), mask[..., :kv_length] if mask.shape[-1] > kv_length else mask


def _is_head_mask(mask: Any, kv_length: int) -> bool:
    """ViT and its relatives in Transformers 4.57 pass `head_mask` as the attention mask."""
    return (
        isinstance(mask, Tensor)
        and mask.is_floating_point()
        and mask.ndim == 4
        and mask.shape[2:] == (1, 1)
        and kv_length > 1
    )


def _get_head_scale(head_mask: Tensor) -> Tensor:
    if head_mask.ndim == 1:
        return head_mask[:, None, None]
    if head_mask.ndim != 4 or head_mask.shape[3] != 1:
        raise UnsupportedError(
            f"head_mask has shape {tuple(head_mask.shape)}; "
            "expected (heads,) or (batch, heads, 1, 1)"
        )
    return head_mask
