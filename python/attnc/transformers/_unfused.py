"""Attention in torch's own ops, for `output_attentions`: the kernels never store the weights."""

import torch
from torch import Tensor

from attnc import _fallbacks
from attnc.torch._ops import assume_constant_result
from attnc.transformers._pattern import Pattern, combine_masks, make_boolean_mask


@assume_constant_result
def _record_fallback() -> None:
    _fallbacks.record("output_attentions=True requires the attention weights")


def compute_unfused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    pattern: Pattern,
    mask: Tensor | None,
    sinks: Tensor | None,
    scale: float | None,
    dropout: float,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """Returns the output and the weights. `sinks` broadcasts to (batch, heads, q_length, 1)."""
    _record_fallback()
    key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    scores = (query @ key.mT).to(torch.promote_types(query.dtype, torch.float32))
    scores = scores * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    kv_length = key.shape[2]
    mask = combine_masks(mask, make_boolean_mask(pattern, query.shape[2], kv_length, query.device))
    scores = combine_masks(mask, scores)
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype).expand(*scores.shape[:3], 1)], -1)
    is_empty = (scores == -torch.inf).all(-1, keepdim=True)
    weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    weights = torch.nn.functional.dropout(weights[..., :kv_length].to(value.dtype), dropout)
    return weights @ value, weights
