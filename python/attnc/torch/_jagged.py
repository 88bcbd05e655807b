"""Counts attention on jagged tensors, whose `__torch_function__` bypasses the aten op."""

from typing import Any

from torch.nested._internal import ops

from attnc.torch._override import register_attribute_override
from attnc.torch._routing import record_bypass

_run_torch = ops.jagged_scaled_dot_product_attention


def _count_jagged_attention(query: Any, *arguments: Any, **keywords: Any) -> Any:
    out = _run_torch(query, *arguments, **keywords)
    # If only a batch dim is jagged, torch passes the dense values on to the aten op.
    if query.dim() <= 3 or query._ragged_idx != 1:
        record_bypass("an input is a jagged nested tensor")
    return out


register_attribute_override(ops, "jagged_scaled_dot_product_attention", _count_jagged_attention)
