"""Torch's type promotion, for traced tensors."""

from collections.abc import Sequence

import torch

from attnc.torch._flex._tensors import BATCHED, NUMBER, VECTOR, ZERO_DIM, TracedTensor


def _get_category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else 0 if dtype == torch.bool else 1


def get_result_dtype(
    operands: Sequence[TracedTensor], batched_priority: int = ZERO_DIM
) -> torch.dtype:
    """As `torch.result_type`. Vmap's arithmetic promotes a batched scalar as a 0-dim tensor."""
    dtypes: dict[int, torch.dtype] = {}
    for x in operands:
        priority = x.get_priority()
        priority = batched_priority if priority == BATCHED else priority
        is_python_float = priority == NUMBER and x.dtype.is_floating_point
        dtype = torch.get_default_dtype() if is_python_float else x.dtype
        other = dtypes.get(priority, dtype)
        dtypes[priority] = dtype if other == dtype else torch.promote_types(other, dtype)
    result, *others = [dtypes[priority] for priority in sorted(dtypes, reverse=True)]
    for dtype in others:
        if _get_category(dtype) > _get_category(result):
            result = dtype
    return result


def get_physical_dtype(operands: Sequence[TracedTensor]) -> torch.dtype:
    """For comparisons, `where` and `clamp`, in which the batch dim of a scalar counts as a dim."""
    return get_result_dtype(operands, VECTOR)


def get_floating_dtype(operands: Sequence[TracedTensor]) -> torch.dtype:
    """For the operations that promote integers to the default floating dtype."""
    dtype = get_result_dtype(operands)
    return dtype if dtype.is_floating_point else torch.get_default_dtype()
