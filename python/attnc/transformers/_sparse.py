"""Converts the top-k selections of sparse attention models to boolean masks."""

from typing import Any

import torch
from torch import Tensor

from attnc import InputError, UnsupportedError


def make_index_mask(name: str, indices: Tensor, query: Tensor, column_count: int) -> Tensor:
    """`indices` is (batch, [head groups,] q_length, k). An index out of range selects nothing."""
    head_count, q_length = query.shape[1:3]
    grouped = indices[:, None] if indices.ndim == 3 else indices
    if grouped.ndim != 4 or grouped.shape[2] != q_length or head_count % grouped.shape[1]:
        raise InputError(
            f"{name} has shape {tuple(indices.shape)}; expected (batch, {q_length}, k), or "
            f"(batch, groups, {q_length}, k) where groups divides the {head_count} heads"
        )
    is_valid = (grouped >= 0) & (grouped < column_count)
    columns = torch.where(is_valid, grouped, column_count).long()  # A spare column takes the rest.
    mask = torch.zeros(
        (*grouped.shape[:3], column_count + 1), dtype=torch.bool, device=query.device
    )
    mask = mask.scatter(-1, columns, True)[..., :column_count]
    return mask if mask.shape[1] == 1 else mask.repeat_interleave(head_count // mask.shape[1], 1)


def make_block_index_mask(
    module: Any, block_indices: Tensor, has_mask: bool, query: Tensor, kv_length: int
) -> Tensor:
    """As `make_index_mask`, for indices of blocks of `module.indexer.block_size` keys."""
    block_size = getattr(getattr(module, "indexer", None), "block_size", None)
    if block_size is None or not has_mask:
        missing = "indexer.block_size" if has_mask else "the mask that holds its padding"
        raise UnsupportedError(
            f"{type(module).__name__} passes block_indices without {missing}; "
            'use attn_implementation="sdpa" or "eager"'
        )
    block_count = (kv_length + block_size - 1) // block_size
    mask = make_index_mask("block_indices", block_indices, query, block_count)
    return mask.repeat_interleave(block_size, -1)[..., :kv_length]
