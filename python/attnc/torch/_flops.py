"""The ops' formulas for `FlopCounterMode`.

As for torch's fused kernels, they count whole matmuls: causality and masks do not reduce them, and
a derivative recomputes the scores.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from attnc import _torch
from attnc.torch._ops import NAMES, TENSORS


def _count_scores(arguments: Sequence[Any]) -> Any:
    q, k = arguments[:2]
    named: dict[str, Tensor] = dict(zip(arguments[NAMES], arguments[TENSORS], strict=True))
    q_offsets, kv_offsets, kv_lens = map(named.get, ("q_offsets", "kv_offsets", "kv_lens"))
    if _torch.are_plain(q_offsets, kv_offsets, kv_lens):
        if kv_lens is None and kv_offsets is not None:
            kv_lens = kv_offsets.diff()
        if kv_lens is not None:
            q_lens = q.shape[-2] if q_offsets is None else q_offsets.diff()
            return math.prod(q.shape[-3:-2]) * int((kv_lens.long() * q_lens).sum())
    # A fake tensor has no values, so this assumes full sequences, or packed ones of equal length.
    kv_len = k.shape[-2]
    if "page_table" in named:
        kv_len *= named["page_table"].shape[-1]
    if kv_offsets is not None:
        kv_len //= max(kv_offsets.shape[0] - 1, 1)
    return math.prod(q.shape[:-1]) * kv_len


def _count_flops(arguments: Sequence[Any], qk_matmul_count: int, pv_matmul_count: int) -> Any:
    """The counts are of the matmuls that have a dim of head_dim, and of v_head_dim."""
    q, _, v = arguments[:3]
    per_score = qk_matmul_count * q.shape[-1] + pv_matmul_count * v.shape[-1]
    return 2 * per_score * _count_scores(arguments)


def _count_forward_flops(*arguments: Any, out_val: Any) -> Any:
    return _count_flops(arguments, 1, 1)


def _count_backward_flops(*arguments: Any, out_val: Any) -> Any:
    return _count_flops(arguments, 3, 2)


def _count_tangent_flops(*arguments: Any, out_val: Any) -> Any:
    wrt = arguments[-1]
    return _count_flops(arguments, 1 + ("q" in wrt) + ("k" in wrt), 1 + ("v" in wrt))


register_flop_formula(torch.ops.attnc.attention, get_raw=True)(_count_forward_flops)
register_flop_formula(torch.ops.attnc.attention_backward, get_raw=True)(_count_backward_flops)
register_flop_formula(torch.ops.attnc.attention_tangent, get_raw=True)(_count_tangent_flops)
