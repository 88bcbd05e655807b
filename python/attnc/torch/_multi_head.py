"""The fused inference op of `nn.MultiheadAttention` and `nn.TransformerEncoderLayer`, on attnc.

Turning that fast path off would change results: it alone takes nested tensors, and
`nn.TransformerEncoder` writes zeros at padded positions only with it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from attnc import UnsupportedError
from attnc.torch._attention import attention
from attnc.torch._compatibility import remove_broadcast
from attnc.torch._ops import hide_from_dynamo
from attnc.torch._routing import route_call

_KEY_PADDING_MASK_TYPE = 1


def route_multi_head_attention(run_torch: Callable[..., Any], *arguments: Any) -> Any:
    """The kernel of `aten::_native_multi_head_attention`."""
    return route_call(_run_multi_head_attention, run_torch, False, *arguments)


hide_from_dynamo(route_multi_head_attention)


def _run_multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    head_count: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, None]:
    if need_weights:
        raise UnsupportedError("nn.MultiheadAttention has need_weights=True")
    # Autocast casts each of the three separately.
    inputs = [query] if query is key and key is value else [query, key, value]
    if query.dim() != 3 or query.size(-1) != embed_dim:
        raise UnsupportedError(f"query is not of shape (batch, length, {embed_dim})")
    if not all(x.is_nested == query.is_nested and x.is_same_size(query) for x in inputs[1:]):
        raise UnsupportedError("query, key and value have different shapes")
    if query.is_nested and mask is not None:
        raise UnsupportedError("nn.MultiheadAttention has both a nested input and a mask")

    def attend(inputs: list[Tensor], **keywords: Any) -> Tensor:
        projections = map(
            linear, inputs, qkv_weight.chunk(len(inputs)), qkv_bias.chunk(len(inputs))
        )
        qkv = [part for x in projections for part in x.split(embed_dim, -1)]
        out = attention(
            *(x.unflatten(-1, (head_count, -1)).transpose(1, 2) for x in qkv), **keywords
        )
        return linear(out.transpose(1, 2).flatten(2), out_weight, out_bias)

    if not query.is_nested:
        return attend(inputs, mask=None if mask is None else _convert_mask(mask, mask_type)), None

    inputs = [x.contiguous() for x in inputs]
    sizes, strides = inputs[0]._nested_tensor_size(), inputs[0]._nested_tensor_strides()
    offsets = torch.cat([sizes.new_zeros(1), sizes[:, 0].cumsum(0)])
    token_count = int(offsets[-1])
    packed = [x.values()[: token_count * embed_dim].view(1, token_count, embed_dim) for x in inputs]
    device_offsets = offsets.to(query.device, torch.int32)
    out = attend(packed, q_offsets=device_offsets, kv_offsets=device_offsets).flatten()
    return torch._nested_view_from_buffer(out, sizes, strides, offsets[:-1] * embed_dim), None


def _convert_mask(mask: Tensor, mask_type: int | None) -> Tensor:
    """The op masks out each key whose entry is not zero, whatever the mask's dtype."""
    keep = remove_broadcast(mask).logical_not()
    return keep[:, None, None] if mask_type == _KEY_PADDING_MASK_TYPE and keep.ndim == 2 else keep
