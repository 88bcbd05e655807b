"""Brings the shapes that torch's attention takes to those that attnc's does.

This is done with torch's own ops, so that sizes can be symbolic and autograd sums the gradients.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from attnc import InputError

Attend = Callable[[Tensor, Tensor, Tensor, Tensor | None], Tensor]


def broadcast(
    attend: Attend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool
) -> Tensor:
    def refuse(rule: str) -> InputError:
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v, mask) if x is not None)
        names = "query, key and value" if mask is None else "query, key, value and attn_mask"
        return InputError(f"{names} have shapes {shapes}, but {rule}")

    rank = max(q.ndim, k.ndim, v.ndim)
    if min(q.ndim, k.ndim, v.ndim) < 2:
        raise refuse("each must have at least 2 dims")
    if mask is not None and mask.ndim > rank:
        raise refuse("the mask must not have more dims than the scores")
    if rank == 2:
        return attend(q, k, v, mask)

    query, key, value = (_with_rank(x, rank) for x in (q, k, v))
    counts = [x.shape[-3] for x in (query, key, value)]
    try:
        batch = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
        heads = counts[0] if grouped else torch.broadcast_shapes(*((n,) for n in counts))[0]
    except RuntimeError:
        raise refuse("their leading dims must broadcast, or enable_gqa be set") from None
    bias = None if mask is None else _with_rank(mask, rank)
    if bias is not None and any(
        n not in (1, size) for n, size in zip(bias.shape, batch, strict=False)
    ):
        raise refuse("the mask must broadcast to the scores")
    if any(count != heads and (count == 0 or heads % count != 0) for count in counts[1:]):
        raise refuse("the key's and the value's heads must divide the query's")

    kv_heads = _common_heads(counts[1], counts[2])
    key, value = (_spread(x, batch, kv_heads) for x in (key, value))
    return _merge_batches(attend, _spread(query, batch, heads), key, value, bias)


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.ndim == rank else tensor[(None,) * (rank - tensor.ndim)]


def _common_heads(first: int, second: int) -> int:
    if first == second or second == 1:
        return first
    return second if first == 1 else math.lcm(int(first), int(second))


def _spread(tensor: Tensor, batch: torch.Size, heads: int) -> Tensor:
    if tensor.shape[-3] not in (1, heads):
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], -3)
    shape = (*batch, heads, *tensor.shape[-2:])
    return tensor if tensor.shape == shape else tensor.expand(shape)


def _merge_batches(attend: Attend, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> Tensor:
    """Merges dims from the left until one batch dim remains.

    If that would copy the mask, it loops over one of the dims, unless both sizes are symbolic.
    """
    if q.ndim <= 4:
        return attend(q, k, v, mask)
    sizes = q.shape[:2]
    if mask is not None and mask.shape[:2] != (1, 1):
        mask = mask if mask.shape[:2] == sizes else mask.expand(*sizes, *mask.shape[2:])
        static_dims = [dim for dim in (0, 1) if isinstance(sizes[dim], int)]
        if static_dims and not _can_flatten_as_view(mask):
            dim = min(static_dims, key=lambda dim: sizes[dim])
            samples = zip(*(x.unbind(dim) for x in (q, k, v, mask)), strict=True)
            return torch.stack([_merge_batches(attend, *sample) for sample in samples], dim)
    q, k, v, mask = (None if x is None else x.flatten(0, 1) for x in (q, k, v, mask))
    return _merge_batches(attend, q, k, v, mask).unflatten(0, sizes)


def _can_flatten_as_view(tensor: Tensor) -> bool:
    """Of the first two dims. It adds no guard on a symbolic size."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # It imports SymPy.

    outer_size, inner_size = tensor.shape[:2]
    is_dense = tensor.stride(0) == tensor.stride(1) * inner_size
    return any(map(statically_known_true, (outer_size <= 1, inner_size <= 1, is_dense)))
