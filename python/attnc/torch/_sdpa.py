"""Torch's `scaled_dot_product_attention`, in terms of attnc's op."""

import functools
from typing import Any

import torch
from torch import Tensor

from attnc import InputError, _torch
from attnc._core import Spec
from attnc.torch._attention import attend, autocast, reject_nested_tensors, spec_text
from attnc.torch._broadcast import broadcast
from attnc.torch._ops import LIBRARY, hide_from_dynamo, is_unobserved, ops_are_observed, spec_of

# Compilers record this op whole, and so need not trace the Python below.
LIBRARY.define(
    "scaled_dot_product_attention(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, "
    "float dropout_p=0.0, bool is_causal=False, *, float? scale=None, bool enable_gqa=False, "
    "bool bottom_right=False) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag,),
)
sdpa_op = torch.ops.attnc.scaled_dot_product_attention.default

_is_compiling = torch.compiler.is_compiling
_is_grad_enabled = torch.is_grad_enabled
_any_requires_grad = torch._C._any_requires_grad
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, computed by attnc.

    It never falls back to torch: a call that attnc cannot take raises `attnc.UnsupportedError`.
    """
    if isinstance(scale, Tensor) and scale.requires_grad:
        raise InputError("scale requires grad, but gets none. Multiply query by it instead")
    if not _is_compiling():
        out = infer(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        if out is not None:
            return out
        if is_unobserved(query, key, value, attn_mask):
            inputs = query, key, value, attn_mask
            return compute(*inputs, dropout_p, is_causal, scale, enable_gqa, True)
    reject_nested_tensors(query, key, value)
    bottom_right = False
    # By name, since the module that has the class takes seconds to import.
    if type(attn_mask).__name__ == "CausalBias":
        bottom_right = is_bottom_right(attn_mask, query, key, is_causal)
        attn_mask, is_causal = None, True
    options = {"scale": scale, "enable_gqa": enable_gqa, "bottom_right": bottom_right}
    return sdpa_op(query, key, value, attn_mask, dropout_p, is_causal, **options)


def is_bottom_right(bias: Any, query: Tensor, key: Tensor, is_causal: bool) -> bool:
    if is_causal:
        raise InputError("attn_mask is a CausalBias, so is_causal must be false")
    if bias.variant.name != "LOWER_RIGHT" or bias.seq_len_q == bias.seq_len_kv:
        return False
    if (bias.seq_len_q, bias.seq_len_kv) != (query.shape[-2], key.shape[-2]):
        raise InputError(
            f"attn_mask is for lengths {bias.seq_len_q} and {bias.seq_len_kv}, but query and key "
            f"have {query.shape[-2]} and {key.shape[-2]}"
        )
    return True


@functools.lru_cache(maxsize=1024)
def _spec(dropout: float, causal: bool, scale: float | None, bottom_right: bool) -> str:
    align = ("bottom_right" if bottom_right else "top_left") if causal else None
    return spec_text(dropout=dropout, causal=causal, scale=scale, align=align)


@functools.lru_cache(maxsize=1024)
def _inference_spec(causal: bool, scale: float | None) -> Spec:
    return spec_of(_spec(0.0, causal, scale, False))


def infer(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Tensor | None:
    """A short cut for eager inference, where a step of decoding takes microseconds. Or None."""
    if (
        dropout
        or (_is_grad_enabled() and _any_requires_grad(q, k, v, mask))
        or _is_any_autocast_enabled()
        or ops_are_observed()
    ):
        return None
    spec = _inference_spec(causal, scale if scale is None else float(scale))
    return _torch.forward_if_simple(q, k, v, mask, spec, grouped)


def compute(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
    direct: bool,
    bottom_right: bool = False,
) -> Tensor:
    """See `attend` for `direct`."""
    draws = dropout > 0
    # Torch takes a tensor of one element for a number, and the cache must not.
    spec = _spec(float(dropout), causal, scale if scale is None else float(scale), bottom_right)
    if _is_any_autocast_enabled():
        q, k, v, mask = autocast(q, k, v, mask)
    q_shape, k_shape, v_shape = q.shape, k.shape, v.shape
    if (
        len(q_shape) == len(k_shape) == len(v_shape) == 4
        and q_shape[0] == k_shape[0] == v_shape[0]
        and k_shape[1] == v_shape[1]
        and (grouped or q_shape[1] == k_shape[1])
    ):
        return attend(q, k, v, mask, spec, draws, direct)[0]
    return broadcast(
        lambda q, k, v, mask: attend(q, k, v, mask, spec, draws, direct)[0], q, k, v, mask, grouped
    )


def _decompose(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    bottom_right: bool = False,
) -> Tensor:
    inputs = query, key, value, attn_mask
    return compute(*inputs, dropout_p, is_causal, scale, enable_gqa, False, bottom_right)


hide_from_dynamo(_decompose)
for _key in "CompositeImplicitAutograd", "FuncTorchBatched":
    LIBRARY.impl(sdpa_op, _decompose, _key)
