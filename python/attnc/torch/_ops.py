"""The ops that every call comes down to, and their kernels. They are pure functions."""

import functools
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler

from attnc import _core, _torch

Function = TypeVar("Function", bound=Callable[..., Any])

LIBRARY = torch.library.Library("attnc", "FRAGMENT")

# `random` holds dropout's seed and offset. `spec` is JSON. `names` go with `tensors`.
_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor? random, str spec, str[] names, "
    "Tensor[] tensors"
)
MASK, RANDOM, SPEC, NAMES, TENSORS = range(3, 8)  # Places among them.
FIXED_NAMES = ("q", "k", "v", "mask")  # `wrt` holds some of these, and of `names`.
# The results' strides follow the inputs', so a compiler must not change those.
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
LIBRARY.define(
    f"attention({_INPUTS}, bool lse, bool statistics) -> (Tensor, Tensor, Tensor)", tags=_TAGS
)
LIBRARY.define(
    f"attention_backward({_INPUTS}, Tensor out, Tensor statistics, Tensor d_out, Tensor? d_lse, "
    "str[] wrt) -> Tensor[]",
    tags=_TAGS,
)
LIBRARY.define(
    f"attention_tangent({_INPUTS}, Tensor out, Tensor statistics, Tensor[] tangents, bool lse, "
    "str[] wrt) -> (Tensor, Tensor)",
    tags=_TAGS,
)
forward_op = torch.ops.attnc.attention.default
backward_op = torch.ops.attnc.attention_backward.default
tangent_op = torch.ops.attnc.attention_tangent.default

spec_of = functools.lru_cache(maxsize=1024)(_torch.parse_op_spec)

_are_plain = _torch.are_plain
_function_mode_is_on = torch._C._is_torch_function_mode_enabled
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_transform_is_on = torch._C._are_functorch_transforms_active
_is_tracing = torch._C._is_tracing


def ops_are_observed() -> bool:
    """Whether a mode, a transform, a tracer or the profiler expects to see this thread's ops."""
    return bool(
        _function_mode_is_on()
        or _count_dispatch_modes()
        or _transform_is_on()
        or _is_tracing()
        or forward_ad._current_level >= 0
        or profiler._is_profiler_enabled
    )


def is_unobserved(*tensors: Tensor | None) -> bool:
    """Whether nothing but autograd would see an op on these tensors.

    The call can then skip the dispatcher, which costs several times as much as a small kernel.
    """
    return not ops_are_observed() and _are_plain(*tensors)


def hide_from_dynamo(*functions: Any) -> None:
    """For callbacks from torch's C++, which Dynamo would compile if a model's eager part ran them.

    `torch.compiler.disable` does the same, but imports Dynamo and adds to each call's time.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    for function in functions:
        frames.set_code_exec_strategy(function.__code__, skip)


def assume_constant_result(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which takes seconds to import Dynamo first."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def run_forward(*arguments: Any) -> tuple[Tensor, Any, Any]:
    """Takes the op's arguments, as the next one does. A result that is not asked for is None."""
    return _torch.forward(*arguments[:SPEC], spec_of(arguments[SPEC]), *arguments[NAMES:])


def run_backward(*arguments: Any) -> list[Tensor]:
    deterministic = torch.are_deterministic_algorithms_enabled()
    spec = spec_of(arguments[SPEC])
    call = functools.partial(_torch.backward, *arguments[:SPEC], spec, *arguments[NAMES:])
    try:
        return call(deterministic)
    except _core.UnsupportedError as refusal:
        if not (deterministic and torch.is_deterministic_algorithms_warn_only_enabled()):
            raise
        warnings.warn(str(refusal), stacklevel=2)
        return call(False)


def absent(q: Tensor) -> Tensor:
    """What an op gives for a result that is not asked for, since it cannot give None."""
    return q.new_empty(0)


def _forward_kernel(*arguments: Any) -> tuple[Tensor, ...]:
    q, results = arguments[0], run_forward(*arguments)
    if (statistics := results[2]) is not None and statistics.shape[-1] > q.shape[-2]:
        statistics[..., q.shape[-2] :] = 0  # No kernel writes the padding, but the op is pure.
    return tuple(absent(q) if result is None else result for result in results)


def _tangent_kernel(*arguments: Any) -> tuple[Tensor, Tensor]:
    *inputs, out, statistics, tangents, wants_lse, wrt = arguments
    inputs[SPEC] = spec_of(inputs[SPEC])
    tangents = [
        x if name in FIXED_NAMES else x.contiguous() for name, x in zip(wrt, tangents, strict=True)
    ]
    t_out, t_lse = _torch.tangent(*inputs, out, statistics, tangents, wants_lse, wrt)
    return t_out, absent(out) if t_lse is None else t_lse


hide_from_dynamo(_forward_kernel, run_backward, _tangent_kernel)
LIBRARY.impl(forward_op, _forward_kernel, "CompositeExplicitAutograd")
LIBRARY.impl(backward_op, run_backward, "CompositeExplicitAutograd")
LIBRARY.impl(tangent_op, _tangent_kernel, "CompositeExplicitAutograd")
