"""Routes `causal_lower_right`, whose `__torch_function__` bypasses the aten op on a GPU."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from attnc.torch._attention import autocast
from attnc.torch._override import register_attribute_override
from attnc.torch._routing import record_bypass, route_call, run_attention
from attnc.torch._sdpa import is_bottom_right

_run_torch = CausalBias._dispatch


def _run_attnc(q: Tensor, k: Tensor, v: Tensor, bias: Any, dropout: float, *options: Any) -> Tensor:
    causal, scale, grouped = options
    bottom_right = is_bottom_right(bias, q, k, causal)
    q, k, v, _ = autocast(q, k, v, None)
    return run_attention(q, k, v, None, dropout, True, scale, grouped, bottom_right)


def _route_causal_bias(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    arguments = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    is_square = attn_mask.seq_len_q == attn_mask.seq_len_kv
    if attn_mask.variant == CausalVariant.LOWER_RIGHT and not is_square:
        if not torch.compiler.is_compiling():
            return route_call(_run_attnc, _run_torch, dropout_p > 0, *arguments)
        if query.is_cuda:  # On the CPU, torch passes a dense mask to the aten op.
            record_bypass("attn_mask is causal_lower_right in a compiled function")
    return _run_torch(*arguments)


register_attribute_override(CausalBias, "_dispatch", staticmethod(_route_causal_bias))
