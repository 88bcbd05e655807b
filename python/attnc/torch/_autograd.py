"""The derivatives of the ops.

They are single-level functions, as those of torch's own ops are. So they serve plain autograd and
each level of nested `torch.func` transforms alike. `torch.library.register_autograd` does not.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from attnc import UnsupportedError, _fallbacks, _torch
from attnc.torch import _unfused
from attnc.torch._ops import (
    FIXED_NAMES,
    LIBRARY,
    TENSORS,
    absent,
    backward_op,
    forward_op,
    hide_from_dynamo,
    is_unobserved,
    run_backward,
    tangent_op,
)

_OUT = TENSORS + 1  # Its index among a derivative's arguments. `statistics` follows it.
_SECOND_DERIVATIVE_REASON = "attnc has no second derivative"


def _shares_offsets(names: Sequence[str], tensors: Sequence[Tensor | None]) -> bool:
    named = dict(zip(names, tensors, strict=True))
    return named.get("q_offsets") is named["kv_offsets"]


class Attention(_SingleLevelFunction):  # type: ignore[misc]
    """`run` is called as the forward op is. `inputs` are q, k, v, the mask and named tensors."""

    @staticmethod
    def forward(
        ctx: Any,
        run: Callable[..., tuple[Tensor, Any, Any]],
        spec: str,
        names: Sequence[str],
        wants_lse: bool,
        random: Tensor | None,
        *inputs: Tensor | None,
    ) -> tuple[Tensor, Any, Any]:
        out, lse, statistics = run(*inputs[:4], random, spec, names, inputs[4:], wants_lse, True)
        ctx.spec, ctx.names, ctx.wants_lse = spec, names, wants_lse
        ctx.allows_fallback = _unfused.is_fallback_allowed()
        ctx.set_materialize_grads(False)
        ctx.shares_offsets = "kv_offsets" in names and _shares_offsets(names, inputs[4:])
        ctx.save_for_backward(out, statistics, random, *inputs)
        if forward_ad._current_level >= 0:
            ctx.save_for_forward(out, statistics, random, *inputs)
        if lse is None or wants_lse:
            ctx.mark_non_differentiable(statistics)
        else:
            ctx.mark_non_differentiable(statistics, lse)
        return out, lse, statistics

    @staticmethod
    def backward(
        ctx: Any, d_out: Tensor | None, d_lse: Tensor | None, _: None
    ) -> tuple[Tensor | None, ...]:
        out, statistics, random, *inputs = ctx.saved_tensors
        if ctx.shares_offsets:  # A saved tensor hook may have made two copies.
            inputs[4 + ctx.names.index("kv_offsets")] = inputs[4 + ctx.names.index("q_offsets")]
        needed = ctx.needs_input_grad[-len(inputs) :]
        wrt = [name for name, need in zip((*FIXED_NAMES, *ctx.names), needed, strict=True) if need]
        if d_out is None:
            d_out = out.new_zeros(()).expand_as(out)
        direct = not torch.is_grad_enabled() and is_unobserved(d_out, d_lse, out, *inputs)
        arguments: tuple[Any, ...] = (*inputs[:4], random, ctx.spec, ctx.names, inputs[4:])
        run = run_backward if direct else backward_op
        arguments += out, statistics, d_out, d_lse, wrt
        gradients = iter(_run_derivative(ctx, run, _unfused.compute_gradients, arguments))
        return tuple(next(gradients) if need else None for need in ctx.needs_input_grad)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor, Tensor | None, None]:
        names = (*FIXED_NAMES, *ctx.names)
        given = {
            name: x for name, x in zip(names, tangents[-len(names) :], strict=True) if x is not None
        }
        # With forward mode left off, an outer `jvp` would get zeros in place of an error.
        with forward_ad._set_fwd_grad_enabled(True):
            out, statistics, random, *inputs = (
                x if x is None or not x.is_floating_point() else forward_ad.unpack_dual(x).primal
                for x in ctx.saved_tensors
            )
            arguments: tuple[Any, ...] = (*inputs[:4], random, ctx.spec, ctx.names, inputs[4:])
            arguments += out, statistics, [*given.values()], ctx.wants_lse, [*given]
            t_out, t_lse = _run_derivative(ctx, tangent_op, _unfused.compute_tangents, arguments)
        return t_out, t_lse if ctx.wants_lse else None, None


def _run_derivative(
    ctx: Any, run: Callable[..., Any], run_unfused: Callable[..., Any], arguments: Sequence[Any]
) -> Any:
    if not ctx.allows_fallback:
        return run(*arguments)
    try:
        with _unfused.allow_fallback():
            return run(*arguments)
    except (UnsupportedError, _torch.Failure) as error:
        _fallbacks.record(str(error))
    return run_unfused(*arguments)


class _Derivative(_SingleLevelFunction):  # type: ignore[misc]
    """Does nothing until a second derivative is asked for: `torch.func.grad` always records one.

    `run_unfused` computes the results of `run` from `inputs` in differentiable ops, or is None.
    """

    @staticmethod
    def forward(
        ctx: Any,
        run: Callable[[], list[Tensor]],
        run_unfused: Callable[[dict[int, Tensor]], list[Tensor]] | None,
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.run_unfused = run_unfused
        if run_unfused:
            ctx.save_for_backward(*inputs)
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx.run_unfused:
            _reject_second_derivative()
        _fallbacks.record(_SECOND_DERIVATIVE_REASON)
        inputs = dict(enumerate(ctx.saved_tensors))
        variables = {index: x for index, x in inputs.items() if ctx.needs_input_grad[2 + index]}
        _, vjp = torch.func.vjp(lambda values: ctx.run_unfused(inputs | values), variables)
        (gradients,) = vjp(list(cotangents))
        return None, None, *map(gradients.get, inputs)

    @staticmethod
    def jvp(ctx: Any, *_: Tensor | None) -> NoReturn:
        _reject_second_derivative()


def _reject_second_derivative() -> NoReturn:
    raise UnsupportedError(
        "attnc has no second derivative. Call torch's scaled_dot_product_attention under "
        "attnc.torch.enable(), which falls back for it"
    )


def _below_autograd(op: Any, keys: Any) -> Callable[..., Any]:
    # A function's forward runs with both modes off, but an outer transform still needs them.
    reverse_mode, forward_mode = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()

    def run(*arguments: object) -> Any:
        with (
            torch.set_grad_enabled(reverse_mode),
            forward_ad._set_fwd_grad_enabled(forward_mode),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            return op.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    return run


def _has_tangent(inputs: Sequence[Tensor | None]) -> bool:
    return forward_ad._current_level >= 0 and any(
        x is not None and forward_ad.unpack_dual(x).tangent is not None for x in inputs
    )


def _is_recorded(inputs: Sequence[Tensor | None]) -> bool:
    requires_grad = torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs)
    return requires_grad or _has_tangent(inputs)


def _forward(keys: Any, *arguments: Any) -> Any:
    q, k, v, mask, random, spec, names, tensors, wants_lse, wants_statistics = arguments
    inputs = (q, k, v, mask, *tensors)
    run = _below_autograd(forward_op, keys)
    if not _is_recorded(inputs):
        return run(*arguments)
    with enable_single_level_autograd_function():
        out, lse, statistics = Attention.apply(run, spec, names, wants_lse, random, *inputs)
    return out, lse, statistics if wants_statistics else absent(q)


def _derivative(op: Any, compute_unfused: Callable[..., Any], keys: Any, *arguments: Any) -> Any:
    run = _below_autograd(op, keys)
    if not _is_recorded([leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]):
        return run(*arguments)
    allows_fallback = _unfused.is_fallback_allowed()
    # The unfused form recomputes `out` and `statistics`, so no derivative may flow through those.
    used = (*arguments[:_OUT], None, None, *arguments[_OUT + 2 :]) if allows_fallback else arguments
    leaves, structure = tree_flatten(used)
    positions = [index for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    inputs = [leaves[position] for position in positions]
    if allows_fallback and _has_tangent(inputs):
        _fallbacks.record(_SECOND_DERIVATIVE_REASON)
        return compute_unfused(*arguments)
    constants = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def run_unfused(tensors: dict[int, Tensor]) -> Any:
        values = list(constants)
        for index, position in enumerate(positions):
            values[position] = tensors[index]
        return compute_unfused(*tree_unflatten(values, structure))

    with enable_single_level_autograd_function():
        fallback = run_unfused if allows_fallback else None
        return _Derivative.apply(lambda: run(*arguments), fallback, *inputs)


hide_from_dynamo(Attention.backward, _Derivative.backward, _forward, _derivative)
LIBRARY.impl(forward_op, _forward, "Autograd", with_keyset=True)
for _op, _compute in (
    (backward_op, _unfused.compute_gradients),
    (tangent_op, _unfused.compute_tangents),
):
    LIBRARY.impl(_op, functools.partial(_derivative, _op, _compute), "Autograd", with_keyset=True)
