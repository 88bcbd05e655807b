"""The derivatives of torch's attention in differentiable torch ops, with quadratic memory.

They serve only calls that `enable()` routed: for a second derivative, and where attnc has a
forward kernel but none for the derivative. Each use is counted as a fallback.
"""

import json
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import attnc


class _ThreadState(threading.local):
    is_fallback_allowed = False


_thread_state = _ThreadState()


def is_fallback_allowed() -> bool:
    return _thread_state.is_fallback_allowed


class allow_fallback:
    """Marks the autograd nodes that this thread creates meanwhile. No op has a flag for that."""

    def __init__(self, allowed: bool = True) -> None:
        self._allowed = allowed

    def __enter__(self) -> None:
        self._was_allowed = _thread_state.is_fallback_allowed
        _thread_state.is_fallback_allowed = self._allowed

    def __exit__(self, *exception: Any) -> None:
        _thread_state.is_fallback_allowed = self._was_allowed


class _Forward:
    """The intermediate values of the forward, from the leading arguments of an op."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        q, k, v, mask, random, spec = arguments[:6]
        keys = json.loads(spec)
        self.dtype = torch.promote_types(q.dtype, torch.float32)
        self.group_size = q.shape[-3] // max(k.shape[-3], 1) if q.ndim > 2 else 1
        self.scale = keys.get("scale", q.shape[-1] ** -0.5)
        self.q, self.k, self.v = q.to(self.dtype), self.repeat_heads(k), self.repeat_heads(v)

        scores = self.q @ self.k.mT * self.scale
        if mask is not None:
            scores = scores.where(mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        if keys.get("causal"):
            q_len, kv_len = scores.shape[-2:]
            diagonal = kv_len - q_len if keys["align"] == "bottom_right" else 0
            visible = torch.ones(q_len, kv_len, dtype=torch.bool, device=q.device).tril(diagonal)
            scores = scores.where(visible, -torch.inf)
        is_empty = scores.isneginf().all(-1, keepdim=True)
        self.weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)

        self.dropout_scale: Tensor | float = 1.0
        if dropout := keys.get("dropout"):
            state = attnc.RandomState(int(random[0]), int(random[1]))
            shape = (1,) * (4 - scores.ndim) + tuple(scores.shape)
            keep = torch.from_numpy(attnc.dropout_mask(shape, dropout, state)).view(scores.shape)
            self.dropout_scale = keep.to(q.device, self.dtype) / ((1 - dropout) or 1)

    def repeat_heads(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.dtype)
        return tensor if self.group_size == 1 else tensor.repeat_interleave(self.group_size, -3)

    def sum_heads(self, tensor: Tensor) -> Tensor:
        if self.group_size == 1:
            return tensor
        return tensor.reshape(*tensor.shape[:-3], -1, self.group_size, *tensor.shape[-2:]).sum(-3)

    def apply_softmax_jacobian(self, vector: Tensor) -> Tensor:
        """The Jacobian is symmetric, so this serves both modes."""
        return self.weights * (vector - (self.weights * vector).sum(-1, keepdim=True))


def compute_gradients(*arguments: Any) -> list[Tensor]:
    """Takes the arguments of `attnc::attention_backward`. Reads neither `out` nor `statistics`."""
    *_, d_out, _, wrt = arguments
    inputs = dict(zip(("q", "k", "v", "mask"), arguments, strict=False))
    with torch.autocast(d_out.device.type, enabled=False):
        forward = _Forward(arguments)
        d_out = d_out.to(forward.dtype)
        d_scores = forward.apply_softmax_jacobian(d_out @ forward.v.mT * forward.dropout_scale)
        gradients = {
            "q": d_scores @ forward.k * forward.scale,
            "k": forward.sum_heads(d_scores.mT @ forward.q * forward.scale),
            "v": forward.sum_heads((forward.weights * forward.dropout_scale).mT @ d_out),
            "mask": d_scores,
        }
    return [gradients[name].sum_to_size(inputs[name].shape).to(inputs[name].dtype) for name in wrt]


def compute_tangents(*arguments: Any) -> list[Tensor]:
    """Takes the arguments of `attnc::attention_tangent`, likewise."""
    q, *_, values, _, wrt = arguments
    tangents = dict(zip(wrt, values, strict=True))
    with torch.autocast(q.device.type, enabled=False):
        forward = _Forward(arguments)
        t_scores = torch.zeros_like(forward.weights) + tangents.get("mask", 0)
        if "q" in tangents:
            t_scores = t_scores + tangents["q"].to(forward.dtype) @ forward.k.mT * forward.scale
        if "k" in tangents:
            t_scores = t_scores + forward.q @ forward.repeat_heads(tangents["k"]).mT * forward.scale
        t_out = (forward.apply_softmax_jacobian(t_scores) * forward.dropout_scale) @ forward.v
        if "v" in tangents:
            t_v = forward.repeat_heads(tangents["v"])
            t_out = t_out + (forward.weights * forward.dropout_scale) @ t_v
    return [t_out.to(q.dtype), q.new_empty(0)]
