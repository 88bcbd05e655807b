"""The operations that a traced function may use, by the name of torch's function or method.

Each takes the tracer, then torch's arguments. A TypeError means that those are not supported.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from attnc.torch._flex import _pointwise as pointwise
from attnc.torch._flex import _reductions as reductions
from attnc.torch._flex._expression import INTEGER_BOUNDS, is_power_of_two
from attnc.torch._flex._float64 import COMPARISONS
from attnc.torch._flex._pointwise import (
    Rule,
    make_exact_rule,
    make_narrowed_rule,
    make_predicate_rule,
    make_sign_rule,
)
from attnc.torch._flex._promotion import get_floating_dtype, get_physical_dtype, get_result_dtype
from attnc.torch._flex._shapes import count_elements, normalize_dim
from attnc.torch._flex._tensors import BATCHED, NUMBER, VECTOR, ZERO_DIM, TracedTensor

Operation = Callable[..., Any]
Promotion = Callable[[Sequence[TracedTensor]], torch.dtype]


def _make_unary(name: str, rule: Rule, promote: Promotion = get_result_dtype) -> Operation:
    def operation(tracer: Any, input: Any) -> Any:
        operands = [tracer.convert_operand(input)]
        return tracer.map_elements(name, rule, promote(operands), operands)

    return operation


def _make_binary(
    name: str, rule: Rule, promote: Promotion = get_result_dtype, **options: Any
) -> Operation:
    def operation(tracer: Any, input: Any, other: Any) -> Any:
        operands = [tracer.convert_operand(input), tracer.convert_operand(other)]
        return tracer.map_elements(name, rule, promote(operands), operands, **options)

    return operation


def _convert_arithmetic_operands(tracer: Any, input: Any, other: Any) -> list[TracedTensor]:
    """If an operand is a batched scalar, vmap casts both to their common dtype first.

    That rounds a number beside a 16-bit float, and wraps the operands of an integer true division.
    """
    operands = [tracer.convert_operand(input), tracer.convert_operand(other)]
    if all([x.get_priority() != BATCHED for x in operands]):
        return operands
    dtype = get_result_dtype(operands)
    return [_cast(tracer, x, dtype) if _needs_cast(x, dtype) else x for x in operands]


def _needs_cast(x: TracedTensor, dtype: torch.dtype) -> bool:
    """False where the cast has no effect on the result, which keeps a literal a literal."""
    elements = x.get_elements()
    if dtype.is_floating_point:
        return dtype.itemsize == 2 and not (
            is_power_of_two(elements[0]) and elements[0].number < 2**16
        )
    low, high = INTEGER_BOUNDS[dtype]
    return any([element.bounds[0] < low or element.bounds[1] > high for element in elements])


def _make_scaling(name: str, rule: Rule, promote: Promotion = get_result_dtype) -> Operation:
    """For `mul` and the divisions, whose 16-bit kernels do not round a scalar right operand."""

    def operation(tracer: Any, input: Any, other: Any) -> Any:
        operands = _convert_arithmetic_operands(tracer, input, other)
        max_priority = ZERO_DIM if tracer.builder.device.type == "cpu" else NUMBER
        is_scalar = operands[1].get_priority() <= max_priority
        return tracer.map_elements(name, rule, promote(operands), operands, is_scalar=is_scalar)

    return operation


def _make_addition(name: str, rule: Rule, sign: str) -> Operation:
    def operation(tracer: Any, input: Any, other: Any, *, alpha: Any = None) -> Any:
        operands = _convert_arithmetic_operands(tracer, input, other)
        dtype = get_result_dtype(operands)
        if alpha is None:
            return tracer.map_elements(name, rule, dtype, operands)
        operands.append(tracer.convert_operand(alpha))
        return tracer.map_elements(
            f"{name} with alpha", pointwise.add_scaled, dtype, operands, sign=sign
        )

    return operation


def _get_bool_dtype(operands: Sequence[TracedTensor]) -> torch.dtype:
    return torch.bool


def _get_bitwise_dtype(operands: Sequence[TracedTensor]) -> torch.dtype:
    dtype = get_result_dtype(operands)
    if dtype.is_floating_point:
        raise TypeError(f"an operand has dtype {dtype}")
    return dtype


_DIVISIONS = {
    None: _make_scaling("div", pointwise.divide, get_floating_dtype),
    "floor": _make_scaling("floor_divide", pointwise.floor_divide),
    "trunc": _make_scaling("div with rounding_mode", pointwise.trunc_divide),
}


def _divide(tracer: Any, input: Any, other: Any, *, rounding_mode: str | None = None) -> Any:
    if rounding_mode not in _DIVISIONS:
        raise TypeError(f"rounding_mode is {rounding_mode!r}")
    return _DIVISIONS[rounding_mode](tracer, input, other)


def _divide_reflected(tracer: Any, x: Any, other: Any) -> Any:
    """Torch rounds twice here."""
    return OPERATIONS["mul"](tracer, OPERATIONS["reciprocal"](tracer, x), other)


def _power(tracer: Any, input: Any, exponent: Any) -> Any:
    return _make_binary("pow", pointwise.power)(tracer, input, exponent)


def _where(tracer: Any, condition: Any, input: Any, other: Any) -> Any:
    operands = [tracer.convert_operand(x) for x in (condition, input, other)]
    return tracer.map_elements("where", pointwise.where, get_physical_dtype(operands[1:]), operands)


def _masked_fill(tracer: Any, input: Any, mask: Any, value: Any) -> Any:
    operands = [tracer.convert_operand(x) for x in (mask, value, input)]
    return tracer.map_elements("masked_fill", pointwise.where, operands[2].dtype, operands)


def _clamp(tracer: Any, input: Any, min: Any = None, max: Any = None) -> Any:
    return _apply_limits(tracer, input, min, max, get_physical_dtype)


def _apply_limits(tracer: Any, input: Any, min: Any, max: Any, promote: Promotion) -> Any:
    limits = [("clamp_min", "max", min), ("clamp_max", "min", max)]
    limits = [(name, rule, tracer.convert_operand(x)) for name, rule, x in limits if x is not None]
    if not limits:
        raise TypeError("min and max are both None")
    result = tracer.convert_operand(input)
    dtype = promote([result, *[limit for _, _, limit in limits]])
    for name, function, limit in limits:
        operands = [result, limit]
        result = tracer.map_elements(
            name, pointwise.select_extreme, dtype, operands, function=function
        )
    return result


def _map_with_parameters(
    tracer: Any, name: str, rule: Rule, input: Any, *parameters: tuple[Any, float], **options: Any
) -> Any:
    """Each of `parameters` is an argument and its default, which takes no part in promotion."""
    operands = [tracer.convert_operand(input)]
    dtype = get_floating_dtype(operands)
    for value, default in parameters:
        operands.append(
            tracer.make_constant(default) if value is None else tracer.convert_operand(value)
        )
    return tracer.map_elements(name, rule, dtype, operands, **options)


def _softplus(tracer: Any, input: Any, beta: Any = None, threshold: Any = None) -> Any:
    return _map_with_parameters(
        tracer, "softplus", pointwise.softplus, input, (beta, 1), (threshold, 20)
    )


def _leaky_relu(tracer: Any, input: Any, negative_slope: Any = None, inplace: bool = False) -> Any:
    slope = negative_slope, 0.01
    result = _map_with_parameters(tracer, "leaky_relu", pointwise.leaky_relu, input, slope)
    return _assign(tracer, input, result) if inplace else result


def _gelu(tracer: Any, input: Any, approximate: str = "none") -> Any:
    if approximate not in ("none", "tanh"):
        raise TypeError(f"approximate is {approximate!r}")
    return _map_with_parameters(tracer, "gelu", pointwise.gelu, input, approximate=approximate)


def _make_activation(operation: Operation) -> Operation:
    def activation(tracer: Any, input: Any, inplace: bool = False) -> Any:
        result = operation(tracer, input)
        return _assign(tracer, input, result) if inplace else result

    return activation


def _cast(tracer: Any, input: Any, dtype: torch.dtype, copy: bool = False) -> TracedTensor:
    """As in torch, the result is the input itself unless the dtype differs or `copy` is set."""
    x: TracedTensor = tracer.convert_operand(input)
    if dtype == x.dtype and not copy:
        return x
    elements = [tracer.builder.cast(element, dtype) for element in x.get_elements()]
    return TracedTensor(tracer, elements, dtype, x.scalar_priority, x.sizes)


def _to(tracer: Any, input: Any, *targets: Any, copy: bool = False, **options: Any) -> Any:
    dtype = None
    for target in [*targets, *options.values()]:
        dtype = target if isinstance(target, torch.dtype) else getattr(target, "dtype", dtype)
    flags = [target for target in targets if isinstance(target, bool)]  # non_blocking and copy.
    return _cast(tracer, input, dtype or input.dtype, copy or flags[1:] == [True])


def _type(tracer: Any, input: Any, dtype: Any, non_blocking: bool = False) -> Any:
    if isinstance(dtype, str):
        raise TypeError(f"dtype is the string {dtype!r}")
    return _to(tracer, input, dtype)


def _make_cast(dtype: torch.dtype) -> Operation:
    return lambda tracer, input: _cast(tracer, input, dtype)


def _new_full(
    tracer: Any, like: Any, size: Any, fill_value: Any, *, dtype: Any = None, device: Any = None
) -> Any:
    shape = (size,) if isinstance(size, int) else tuple(size)
    value = _cast(tracer, fill_value, dtype or like.dtype).get_elements()
    priority = like.scalar_priority if isinstance(like, TracedTensor) else ZERO_DIM
    return TracedTensor(tracer, value * count_elements(shape), dtype or like.dtype, priority, shape)


def _make_new_constant(value: int) -> Operation:
    return lambda tracer, like, size, **options: _new_full(
        tracer, like, size, tracer.make_constant(value), **options
    )


def _make_constant_like(value: int) -> Operation:
    return lambda tracer, input, **options: _make_new_constant(value)(
        tracer, input, input.shape, **options
    )


def _assign(tracer: Any, target: Any, result: TracedTensor) -> Any:
    """An in-place operation keeps the target's dtype and shape, and changes all of its aliases."""
    if not isinstance(target, TracedTensor):
        tracer.builder.reject("a change to a captured tensor")
    if result.sizes != target.sizes or not torch.can_cast(result.dtype, target.dtype):
        raise TypeError(
            f"a result of dtype {result.dtype} and shape {result.sizes} cannot be stored in a "
            f"tensor of dtype {target.dtype} and shape {target.sizes}"
        )
    target.set_elements(_cast(tracer, result, target.dtype).get_elements())
    return target


def _expose_batch_dim(x: Any) -> Any:
    if not isinstance(x, TracedTensor) or x.get_priority() != BATCHED:
        return x
    return TracedTensor(x.tracer, x.get_elements(), x.dtype, VECTOR)


def _make_in_place(operation: Operation) -> Operation:
    """Vmap passes the operands of an in-place operation with their batch dims, and casts none."""

    def update(tracer: Any, target: Any, *arguments: Any, **options: Any) -> Any:
        operands = [_expose_batch_dim(x) for x in (target, *arguments)]
        options = {name: _expose_batch_dim(x) for name, x in options.items()}
        return _assign(tracer, target, operation(tracer, *operands, **options))

    return update


def _make_reflected(operation: Operation) -> Operation:
    return lambda tracer, x, other: operation(tracer, other, x)


def _unsqueeze(tracer: Any, input: TracedTensor, dim: int) -> Any:
    dim = normalize_dim(dim, input.ndim + 1)
    return input.make_view((*input.sizes[:dim], 1, *input.sizes[dim:]))


def _squeeze(tracer: Any, input: TracedTensor, dim: Any = None) -> Any:
    dims = _list_dims(input, dim)
    return input.make_view(
        tuple([size for n, size in enumerate(input.sizes) if size != 1 or n not in dims])
    )


def _list_dims(x: TracedTensor, dim: Any) -> list[int]:
    if dim is None:
        return list(range(x.ndim))
    dims = list(dim) if isinstance(dim, list | tuple) else [dim]
    if not dims:
        raise TypeError("dim is empty")
    return [normalize_dim(n, x.ndim) for n in dims]


def _make_accumulation(name: str, rule: Rule) -> Operation:
    def operation(
        tracer: Any,
        input: TracedTensor,
        dim: Any = None,
        keepdim: bool = False,
        *,
        dtype: Any = None,
    ) -> Any:
        dtype = dtype or (input.dtype if input.dtype.is_floating_point else torch.int64)
        return tracer.reduce_elements(name, rule, dtype, input, _list_dims(input, dim), keepdim)

    return operation


def _make_logical_reduction(name: str, form: str) -> Operation:
    def operation(tracer: Any, input: TracedTensor, dim: Any = None, keepdim: bool = False) -> Any:
        rule, dims = reductions.make_reduction_rule(form, form), _list_dims(input, dim)
        result = tracer.reduce_elements(name, rule, torch.bool, input, dims, keepdim)
        return _cast(tracer, result, torch.uint8 if input.dtype == torch.uint8 else torch.bool)

    return operation


def _make_extreme_reduction(function: str) -> Operation:
    def operation(tracer: Any, input: TracedTensor, dim: Any = None, keepdim: bool = False) -> Any:
        rule, dims = reductions.reduce_extreme, _list_dims(input, dim)
        return tracer.reduce_elements(
            f"a{function}", rule, input.dtype, input, dims, keepdim, function=function
        )

    return operation


def _make_extreme(reduction: str, pointwise_name: str) -> Operation:
    def operation(tracer: Any, input: Any, other: Any = None) -> Any:
        if isinstance(other, int):
            raise TypeError(f"with a dim it also returns indices; use {reduction}")
        if other is None:
            return OPERATIONS[reduction](tracer, input)
        return OPERATIONS[pointwise_name](tracer, input, other)

    return operation


def _dot(tracer: Any, input: Any, tensor: Any) -> Any:
    x, y = tracer.convert_operand(input), tracer.convert_operand(tensor)
    if x.ndim != 1 or x.sizes != y.sizes or x.dtype != y.dtype:
        raise TypeError(
            f"expected two vectors of one size and dtype, but the shapes are {x.sizes} and "
            f"{y.sizes}, and the dtypes {x.dtype} and {y.dtype}"
        )
    elements = x.get_elements() + y.get_elements()
    priority = max(x.scalar_priority, y.scalar_priority, ZERO_DIM)
    both = TracedTensor(tracer, elements, x.dtype, min(priority, BATCHED), (len(elements),))
    return tracer.reduce_elements("dot", reductions.reduce_dot, x.dtype, both, [0], False)


_FLOAT_FUNCTIONS = "cos exp exp2 expm1 log log10 log1p log2 rsqrt sigmoid sin sqrt tan tanh"
_BITWISE_OPERATORS = {"and": "&", "or": "|", "xor": "^"}
_CAST_METHODS = {
    "bool": torch.bool, "byte": torch.uint8, "char": torch.int8, "short": torch.int16,
    "int": torch.int32, "long": torch.int64, "half": torch.float16, "bfloat16": torch.bfloat16,
    "float": torch.float32, "double": torch.float64,
}  # fmt: skip

# Each of these also has an in-place form.
_POINTWISE_OPERATIONS: dict[str, Operation] = {
    **{
        name: _make_unary(name, make_narrowed_rule(name + "({0})"), get_floating_dtype)
        for name in _FLOAT_FUNCTIONS.split()
    },
    **{
        name: _make_unary(name, make_exact_rule(name + "({0})"))
        for name in ("ceil", "floor", "round", "sign", "trunc")
    },
    **{
        name: _make_binary(name, make_predicate_rule(f"{{0}} {operator} {{1}}"), get_physical_dtype)
        for name, operator in COMPARISONS.items()
    },
    **{
        f"{prefix}_{name}": _make_binary(
            f"{prefix}_{name}", make_exact_rule(*[f"{{0}} {operator} {{1}}"] * 2), promote
        )
        for name, operator in _BITWISE_OPERATORS.items()
        for prefix, promote in (("bitwise", _get_bitwise_dtype), ("logical", _get_bool_dtype))
    },
    "bitwise_not": _make_unary(
        "bitwise_not", make_narrowed_rule("~{0}", "~{0}"), _get_bitwise_dtype
    ),
    "logical_not": _make_unary("logical_not", make_predicate_rule("~{0}"), _get_bool_dtype),
    "bitwise_left_shift": _make_binary("<<", pointwise.shift, operator="<<"),
    "bitwise_right_shift": _make_binary(">>", pointwise.shift, operator=">>"),
    "add": _make_addition("add", pointwise.add, "+"),
    "sub": _make_addition("sub", pointwise.subtract, "-"),
    "mul": _make_scaling("mul", pointwise.multiply),
    "div": _divide,
    "floor_divide": _DIVISIONS["floor"],
    "remainder": _make_binary("remainder", pointwise.remainder),
    "fmod": _make_binary("fmod", pointwise.fmod),
    "pow": _power,
    "neg": _make_unary("neg", make_sign_rule("-{0}")),
    "abs": _make_unary("abs", make_sign_rule("abs({0})")),
    "square": lambda tracer, input: _power(tracer, input, tracer.make_constant(2)),
    "reciprocal": _make_unary("reciprocal", make_narrowed_rule("1.0 / {0}"), get_floating_dtype),
    "relu": _make_activation(_make_unary("relu", make_exact_rule("relu({0})"))),
    "leaky_relu": _leaky_relu,
    "clamp": _clamp,
    "clamp_min": lambda tracer, input, min: _apply_limits(
        tracer, input, min, None, get_result_dtype
    ),
    "clamp_max": lambda tracer, input, max: _apply_limits(
        tracer, input, None, max, get_result_dtype
    ),
    "masked_fill": _masked_fill,
}
_SYNONYMS = {
    "absolute": "abs", "clip": "clamp", "divide": "div", "true_divide": "div", "expit": "sigmoid",
    "multiply": "mul", "negative": "neg", "subtract": "sub",
    "greater": "gt", "greater_equal": "ge", "less": "lt", "less_equal": "le", "not_equal": "ne",
}  # fmt: skip
_POINTWISE_OPERATIONS |= {
    synonym: _POINTWISE_OPERATIONS[name] for synonym, name in _SYNONYMS.items()
}

OPERATIONS: dict[str, Operation] = {
    **_POINTWISE_OPERATIONS,
    **{f"{name}_": _make_in_place(operation) for name, operation in _POINTWISE_OPERATIONS.items()},
    "silu": _make_activation(
        _make_unary("silu", make_narrowed_rule("{0} * sigmoid({0})"), get_floating_dtype)
    ),
    "softplus": _softplus,
    "gelu": _gelu,
    "maximum": _make_binary(
        "maximum", pointwise.select_extreme, function="max", shares_gradient=True
    ),
    "minimum": _make_binary(
        "minimum", pointwise.select_extreme, function="min", shares_gradient=True
    ),
    "where": _where,
    "isnan": _make_unary("isnan", make_predicate_rule("isnan({0})")),
    "isinf": _make_unary("isinf", make_predicate_rule("abs({0}) == inf")),
    "isfinite": _make_unary("isfinite", make_predicate_rule("abs({0}) < inf")),
    **{name: _make_cast(dtype) for name, dtype in _CAST_METHODS.items()},
    "to": _to,
    "type": _type,
    "type_as": _type,
    "clone": lambda tracer, input: _cast(tracer, input, input.dtype, copy=True),
    "contiguous": lambda tracer, input: input,
    "new_full": _new_full,
    "new_ones": _make_new_constant(1),
    "new_zeros": _make_new_constant(0),
    "full_like": lambda tracer, input, fill_value, **options: _new_full(
        tracer, input, input.shape, fill_value, **options
    ),
    "ones_like": _make_constant_like(1),
    "zeros_like": _make_constant_like(0),
    "unsqueeze": _unsqueeze,
    "squeeze": _squeeze,
    "dim": lambda tracer, input: input.ndim,
    "size": lambda tracer, input, dim=None: input.shape if dim is None else input.shape[dim],
    "sum": _make_accumulation("sum", reductions.make_reduction_rule("{0} + {1}", "{0} | {1}")),
    "prod": _make_accumulation("prod", reductions.make_reduction_rule("{0} * {1}", "{0} & {1}")),
    "mean": _make_accumulation("mean", reductions.reduce_mean),
    "any": _make_logical_reduction("any", "{0} | {1}"),
    "all": _make_logical_reduction("all", "{0} & {1}"),
    "amax": _make_extreme_reduction("max"),
    "amin": _make_extreme_reduction("min"),
    "max": _make_extreme("amax", "maximum"),
    "min": _make_extreme("amin", "minimum"),
    "dot": _dot,
    "matmul": _dot,
    "__getitem__": lambda tracer, input, subscript: tracer.convert_operand(input)[subscript],
}

_BINARY_OPERATORS = {
    "add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "floordiv": "floor_divide",
    "mod": "remainder", "pow": "pow", "and": "bitwise_and", "or": "bitwise_or",
    "xor": "bitwise_xor", "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift",
    "matmul": "matmul",
}  # fmt: skip
_OTHER_OPERATORS = {"neg": "neg", "pos": "contiguous", "abs": "abs", "invert": "bitwise_not"}

for _operator, _name in _BINARY_OPERATORS.items():
    OPERATIONS[f"__{_operator}__"] = OPERATIONS[_name]
    OPERATIONS[f"__r{_operator}__"] = _make_reflected(OPERATIONS[_name])
    OPERATIONS[f"__i{_operator}__"] = _make_in_place(OPERATIONS[_name])
OPERATIONS |= {f"__{operator}__": OPERATIONS[name] for operator, name in _OTHER_OPERATORS.items()}
OPERATIONS |= {f"__{name}__": OPERATIONS[name] for name in COMPARISONS}
# Torch evaluates `2 * x` as `x * 2`, which matters because only the right operand stays unrounded.
OPERATIONS |= {"__radd__": OPERATIONS["add"], "__rmul__": OPERATIONS["mul"]}
OPERATIONS["__rtruediv__"] = _divide_reflected
