"""`torch.vmap` of the ops: one call with a larger batch if that means the same, or else a loop."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from attnc.torch._ops import (
    LIBRARY,
    MASK,
    NAMES,
    SPEC,
    TENSORS,
    backward_op,
    forward_op,
    tangent_op,
)

_STATISTICS = TENSORS + 2  # Its place among a derivative's arguments.
_LEGACY_LEVELS = 64


def _in_front(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def _loop(op: Any, size: int, dims: Sequence[Any], arguments: Sequence[Any]) -> list[Tensor]:
    def call(index: int) -> Any:
        def sample(value: Any, dim: Any) -> Any:
            if isinstance(value, list) and dim is not None:
                return list(map(sample, value, dim))
            return value if dim is None else value.select(dim, index)

        return op(*map(sample, arguments, dims))

    return [torch.stack(parts) for parts in zip(*map(call, range(size)), strict=True)]


def _sees_batch_index(arguments: Sequence[Any]) -> bool:
    keys = json.loads(arguments[SPEC])
    return bool(keys.keys() & {"score", "keep"} or keys.get("dropout") or arguments[NAMES])


def _batch(op: Any, size: int, dims: Sequence[Any], arguments: Sequence[Any]) -> list[Tensor]:
    q = _in_front(arguments[0], dims[0], size)
    mask = arguments[MASK]
    if dims[MASK] is not None:
        mask = mask.movedim(dims[MASK], 0)
        mask = mask[(slice(None), *[None] * (q.ndim - mask.ndim))]
        mask_fits = mask.ndim == q.ndim and (q.ndim < 5 or mask.shape[1] == q.shape[1])
    else:  # A shared mask is not copied for each sample.
        mask_fits = mask is None or mask.ndim < q.ndim - (q.ndim == 5) or mask.shape[0] == 1
    derives_mask = op is not forward_op and "mask" in arguments[-1]
    if _sees_batch_index(arguments) or not mask_fits or derives_mask:
        return _loop(op, size, dims, arguments)

    def merge(value: Any, dim: Any) -> Any:
        if isinstance(value, list):
            return list(map(merge, value, dim or [None] * len(value)))
        if not isinstance(value, Tensor):
            return value
        value = _in_front(value, dim, size)
        return value.flatten(0, 1) if q.ndim == 5 else value

    merged = list(map(merge, arguments[:MASK], dims))
    merged.append(mask if dims[MASK] is None else merge(mask, 0))
    merged += map(merge, arguments[MASK + 1 :], dims[MASK + 1 :])
    if op is not forward_op:
        merged[_STATISTICS] = merged[_STATISTICS].contiguous()

    def split(result: Tensor) -> Tensor:
        if result.shape == (0,):  # It was not asked for.
            return result.expand(size, 0)
        return result.unflatten(0, q.shape[:2]) if q.ndim == 5 else result

    return [split(result) for result in op(*merged)]


def _rule(op: Any, info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
    results = _batch(op, info.batch_size, dims, arguments)
    container = list if op is backward_op else tuple
    return container(results), container([0] * len(results))


def _apply_legacy_vmap(op: Any, *arguments: Any) -> Any:
    """For `is_grads_batched=True` and `vectorize=True`, which use torch's older vmap."""
    is_batched = torch._C._functorch.is_legacy_batchedtensor
    batched = [x for x in tree_leaves(arguments) if isinstance(x, Tensor) and is_batched(x)]
    for level in range(1, _LEGACY_LEVELS):
        # A tensor that lacks the level gets a dim of the size that is given.
        if size := max(len(torch._remove_batch_dim(x, level, 0, 0)) for x in batched):
            break

    def get_dim(value: Any) -> int | None:
        return 0 if isinstance(value, Tensor) and is_batched(value) else None

    def unwrap(value: Any) -> Any:
        return value if get_dim(value) is None else torch._remove_batch_dim(value, level, size, 0)

    results = _batch(op, size, tree_map(get_dim, arguments), tree_map(unwrap, arguments))
    container = list if op is backward_op else tuple
    return container(torch._add_batch_dim(result, 0, level) for result in results)


for _op in forward_op, backward_op, tangent_op:
    torch.library.register_vmap(_op, functools.partial(_rule, _op), lib=LIBRARY)
    LIBRARY.impl(_op, functools.partial(_apply_legacy_vmap, _op), "Batched")
