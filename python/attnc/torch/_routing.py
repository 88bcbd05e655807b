"""Runs a call of torch's attention on attnc, or else on torch as a counted fallback."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

import attnc
from attnc import UnsupportedError, _fallbacks, _torch
from attnc.torch import _activation, _compatibility, _unfused
from attnc.torch._fake import get_example_size
from attnc.torch._ops import assume_constant_result, hide_from_dynamo, is_unobserved
from attnc.torch._sdpa import compute, infer

Result = TypeVar("Result")

# The tensor subclasses that know attnc's ops. Others that handle ops themselves fall back.
SUBCLASSES: set[type] = {FakeTensor, FunctionalTensor}

_is_flash_enabled = torch._C._get_flash_sdp_enabled


class _ThreadState(threading.local):
    is_in_fallback = False


_thread_state = _ThreadState()


def route_call(
    run_attnc: Callable[..., Result],
    run_torch: Callable[..., Result],
    has_dropout: bool,
    *arguments: Any,
) -> Result:
    """Falls back to `run_torch` if `run_attnc` raises one of attnc's errors."""
    if _thread_state.is_in_fallback or not _activation.should_route_call(has_dropout):
        return run_torch(*arguments)
    try:
        # That is how users ask for a reference result.
        if not _is_flash_enabled() and not _is_other_fused_backend_enabled():
            raise UnsupportedError("sdpa_kernel allows only the math back end")
        return run_attnc(*arguments)
    except (attnc.InputError, _torch.Failure) as error:
        reason = str(error)
    _thread_state.is_in_fallback = True  # `run_torch` may reach another routed function.
    try:
        # If the arguments are invalid, torch raises its own error, and nothing is counted.
        result = run_torch(*arguments)
    finally:
        _thread_state.is_in_fallback = False
    _fallbacks.record(reason)
    return result


@assume_constant_result
def record_bypass(reason: str) -> None:
    """Counts a call that torch runs without the aten op. Dynamo calls this while it traces."""
    if _activation.is_enabled():
        _fallbacks.record(reason)


def _is_other_fused_backend_enabled() -> bool:
    cuda = torch.backends.cuda
    return bool(cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled())


def _check_support(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> None:
    """Raises for what a trace would not find out by trying."""
    for tensor in q, k, v, mask:
        if tensor is None:
            continue
        kind = type(tensor)
        if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ and kind not in SUBCLASSES:
            raise UnsupportedError(f"an input is a {kind.__name__}")
        if tensor.is_nested or tensor.layout != torch.strided:
            raise UnsupportedError("an input is nested or sparse")
    if q.device.type not in ("cpu", "cuda"):
        raise UnsupportedError(f"the inputs are on {q.device.type}")
    if min(q.ndim, v.ndim) < 2:
        raise UnsupportedError("an input has fewer than 2 dims")
    # torch.export records the aten op whole, so a guard would only reject a dynamic head dim.
    get_size = get_example_size if torch.compiler.is_exporting() else int
    spec = {
        "dtype": q.dtype,
        "head_dim": get_size(q.shape[-1]),
        "v_head_dim": get_size(v.shape[-1]),
    }
    if not (support := attnc.supports(spec, str(q.device))):
        raise UnsupportedError(support.reason)


def run_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
    bottom_right: bool = False,
) -> Tensor:
    """attnc's result, with the strides and the autograd behaviour of torch's."""
    options = dropout, causal, scale, grouped
    out = None if bottom_right else infer(q, k, v, mask, *options)
    if out is not None:
        if (out.is_cpu or q.shape[2] == 1) and out.is_contiguous():  # As from every back end.
            return out
        backend = _compatibility.get_backend(q, k, v, mask, *options, True)
        return _compatibility.match_strides(out, backend)

    direct = is_unobserved(q, k, v, mask)
    if not direct:
        _check_support(q, k, v, mask)
    backend = _compatibility.get_backend(q, k, v, mask, *options, direct)
    is_saved = _compatibility.are_inputs_saved(q, k, v, mask)
    inputs = (
        _compatibility.copy_unsaved_inputs(q, k, v, mask, backend) if is_saved else (q, k, v, mask)
    )
    with _unfused.allow_fallback():
        out = compute(*inputs, *options, direct, bottom_right)
    if is_saved and backend == _compatibility.MATH:
        return out.clone(memory_format=torch.contiguous_format)
    return _compatibility.match_strides(out, backend)


def route_attention(
    run_torch: Callable[..., Tensor],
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
    """The kernel of the aten op. `run_torch` takes the arguments of `run_attention`."""
    arguments = query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    return route_call(run_attention, run_torch, dropout_p > 0, *arguments)


hide_from_dynamo(route_attention, route_call)
