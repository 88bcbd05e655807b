"""Torch's pointwise operations on one element.

A rule takes the builder, the dtype to which torch promotes the operands, and the operands.
"""

import math
from collections.abc import Callable

import torch

from attnc.torch._flex._expression import (
    Bounds,
    ExpressionBuilder,
    Scalar,
    format_literal,
    format_rounding,
    get_accumulator_dtype,
    is_power_of_two,
)
from attnc.torch._flex._normal_cdf import build_normal_cdf

Rule = Callable[..., Scalar]


def _cast_all(builder: ExpressionBuilder, dtype: torch.dtype, *operands: Scalar) -> list[str]:
    return [builder.cast(x, dtype).text for x in operands]


def make_exact_rule(form: str, bool_form: str = "{0}") -> Rule:
    """For a result that needs no rounding or wrapping."""

    def rule(builder: ExpressionBuilder, dtype: torch.dtype, *operands: Scalar) -> Scalar:
        texts = _cast_all(builder, dtype, *operands)
        return builder.bind((bool_form if dtype == torch.bool else form).format(*texts), dtype)

    return rule


def make_narrowed_rule(form: str, bool_form: str = "{0}") -> Rule:
    def rule(builder: ExpressionBuilder, dtype: torch.dtype, *operands: Scalar) -> Scalar:
        texts = _cast_all(builder, dtype, *operands)
        if dtype == torch.bool:
            return builder.bind(bool_form.format(*texts), dtype)
        return builder.bind_narrowed(form.format(*texts), dtype)

    return rule


def make_predicate_rule(form: str) -> Rule:
    def rule(builder: ExpressionBuilder, dtype: torch.dtype, *operands: Scalar) -> Scalar:
        return builder.bind(form.format(*_cast_all(builder, dtype, *operands)), torch.bool)

    return rule


def make_sign_rule(form: str) -> Rule:
    """For `neg` and `abs`, which overflow only for the minimum of an integer dtype."""

    def rule(builder: ExpressionBuilder, dtype: torch.dtype, x: Scalar) -> Scalar:
        if dtype == torch.bool:
            return x
        if dtype.is_floating_point:
            return builder.bind(form.format(x.text), dtype)
        return builder.bind_narrowed(form.format(x.text), dtype, _get_symmetric_bounds(x))

    return rule


def _get_symmetric_bounds(x: Scalar) -> Bounds:
    magnitude = max(-x.bounds[0], x.bounds[1])
    return -magnitude, magnitude


def _cast_right_operand(
    builder: ExpressionBuilder, dtype: torch.dtype, y: Scalar, keeps_precision: bool
) -> Scalar:
    """Some of torch's 16-bit kernels take a scalar operand in float32, without rounding it."""
    if keeps_precision and dtype.is_floating_point:
        return builder.cast(y, get_accumulator_dtype(dtype))
    return builder.cast(y, dtype)


def add(
    builder: ExpressionBuilder, dtype: torch.dtype, x: Scalar, y: Scalar, sign: str = "+"
) -> Scalar:
    keeps_precision = y.number is not None and builder.device.type != "cpu"
    x, y = builder.cast(x, dtype), _cast_right_operand(builder, dtype, y, keeps_precision)
    if dtype == torch.bool:
        return builder.bind(f"{x.text} | {y.text}", dtype)
    # Torch rounds a product before it adds, which decides ties in a later comparison or floor.
    # Adding 0 first forces that rounding. A score is not exact anyway.
    is_exact = not (x.reads_score or y.reads_score)
    left, right = (f"({z.text} + 0.0)" if is_exact and z.is_product else z.text for z in (x, y))
    low, high = y.bounds if sign == "+" else (-y.bounds[1], -y.bounds[0])
    bounds = x.bounds[0] + low, x.bounds[1] + high
    return builder.bind_narrowed(f"{left} {sign} {right}", dtype, bounds)


def subtract(builder: ExpressionBuilder, dtype: torch.dtype, x: Scalar, y: Scalar) -> Scalar:
    if dtype == torch.bool:
        builder.reject("the operation sub on two bools")
    return add(builder, dtype, x, y, "-")


def add_scaled(
    builder: ExpressionBuilder,
    dtype: torch.dtype,
    x: Scalar,
    y: Scalar,
    alpha: Scalar,
    sign: str = "+",
) -> Scalar:
    if dtype == torch.bool:
        builder.reject("the argument alpha with two bools")
    left, right, factor = _cast_all(builder, dtype, x, y, alpha)
    return builder.bind_narrowed(f"{left} {sign} {right} * {factor}", dtype)


def multiply(
    builder: ExpressionBuilder, dtype: torch.dtype, x: Scalar, y: Scalar, is_scalar: bool = False
) -> Scalar:
    x, y = builder.cast(x, dtype), _cast_right_operand(builder, dtype, y, is_scalar)
    if dtype == torch.bool:
        return builder.bind(f"{x.text} & {y.text}", dtype)
    corners = [left * right for left in x.bounds for right in y.bounds]
    result = builder.bind_narrowed(f"{x.text} * {y.text}", dtype, (min(corners), max(corners)))
    result.is_product = dtype in (torch.float32, torch.float64)
    return result


def divide(
    builder: ExpressionBuilder, dtype: torch.dtype, x: Scalar, y: Scalar, is_scalar: bool = False
) -> Scalar:
    x, y = builder.cast(x, dtype), _cast_right_operand(builder, dtype, y, is_scalar)
    return builder.bind_narrowed(f"{x.text} / {y.text}", dtype)


def _cast_integer_division(
    builder: ExpressionBuilder, dtype: torch.dtype, x: Scalar, y: Scalar
) -> tuple[Scalar, str]:
    """Returns the dividend and the divisor's text."""
    if dtype == torch.bool:
        builder.reject("an integer division of two bools")
    if isinstance(y.number, int) and y.number == 0:
        raise ZeroDivisionError(f"{builder.role} divides an integer by 0")
    divisor = builder.cast(y, dtype)
    if divisor is y and not y.is_literal and y.number is not None and y.number > 0:
        # The bound lets the compiler drop the corrections for signs.
        return builder.cast(x, dtype), f"max({y.text}, 1)"
    return builder.cast(x, dtype), divisor.text


def floor_divide(
    builder: ExpressionBuilder, dtype: torch.dtype, x: Scalar, y: Scalar, is_scalar: bool = False
) -> Scalar:
    if not dtype.is_floating_point:
        x, divisor = _cast_integer_division(builder, dtype, x, y)
        bounds = (min(x.bounds[0], 0), max(x.bounds[1], 0))
        is_positive = y.is_literal and 0 < y.number < 128
        return builder.bind_narrowed(
            f"{x.text} // {divisor}", dtype, bounds if is_positive else _get_symmetric_bounds(x)
        )
    a, b = builder.cast(x, dtype).text, _cast_right_operand(builder, dtype, y, is_scalar).text
    if is_power_of_two(y):  # Such a remainder is cheap, and the quotient is exact.
        divisor = format_literal(y.number)
        return builder.bind_narrowed(f"({a} - {a} % {divisor}) / {divisor}", dtype)

    # floor(a / b) would be 1 too large where the quotient rounds up to an integer.
    step_dtype = get_accumulator_dtype(dtype) if is_scalar else dtype
    remainder = builder.bind_text(f"fmod({a}, {b})")
    multiple = format_rounding(f"{a} - {remainder}", step_dtype)
    quotient = builder.bind_text(format_rounding(f"{multiple} / {b}", step_dtype))
    is_rounded_up = f"({remainder} != 0 and ({remainder} < 0) != ({b} < 0))"
    quotient = builder.bind_text(format_rounding(f"{quotient} - {is_rounded_up}", step_dtype))
    nearest = f"floor({quotient}) + ({quotient} - floor({quotient}) > 0.5)"
    return builder.bind_narrowed(f"{b} == 0 ? floor({a} / {b}) : {nearest}", dtype)


def trunc_divide(
    builder: ExpressionBuilder, dtype: torch.dtype, x: Scalar, y: Scalar, is_scalar: bool = False
) -> Scalar:
    if dtype.is_floating_point:
        step_dtype = get_accumulator_dtype(dtype) if is_scalar else dtype
        x, y = builder.cast(x, dtype), builder.cast(y, step_dtype)
        quotient = format_rounding(f"{x.text} / {y.text}", step_dtype)
        return builder.bind_narrowed(f"trunc({quotient})", dtype)
    x, b = _cast_integer_division(builder, dtype, x, y)
    text = f"{x.text} // {b} + {_format_is_rounded_down(x.text, b)}"
    return builder.bind_narrowed(text, dtype, _get_symmetric_bounds(x))


def _format_is_rounded_down(a: str, b: str) -> str:
    """Whether flooring the quotient of two integers differs from truncating it."""
    return f"({a} % {b} != 0 and ({a} < 0) != ({b} < 0))"


def remainder(builder: ExpressionBuilder, dtype: torch.dtype, x: Scalar, y: Scalar) -> Scalar:
    if dtype.is_floating_point:
        return make_narrowed_rule("{0} % {1}")(builder, dtype, x, y)
    x, divisor = _cast_integer_division(builder, dtype, x, y)
    return builder.bind(f"{x.text} % {divisor}", dtype)


def fmod(builder: ExpressionBuilder, dtype: torch.dtype, x: Scalar, y: Scalar) -> Scalar:
    if dtype.is_floating_point:
        return make_exact_rule("fmod({0}, {1})")(builder, dtype, x, y)
    x, b = _cast_integer_division(builder, dtype, x, y)
    return builder.bind(f"{x.text} % {b} - ({_format_is_rounded_down(x.text, b)} ? {b} : 0)", dtype)


def power(builder: ExpressionBuilder, dtype: torch.dtype, x: Scalar, exponent: Scalar) -> Scalar:
    if dtype == torch.bool:
        builder.reject("the operation pow on two bools")
    base = builder.cast(x, dtype).text
    literal = exponent.number if exponent.is_literal else None
    if literal is not None and 0 <= literal <= 16 and literal == int(literal):
        return builder.bind_narrowed(f"{base} ** {int(literal)}", dtype)
    if dtype.is_floating_point and literal in (0.5, -0.5):
        return builder.bind_narrowed(f"{'sqrt' if literal > 0 else 'rsqrt'}({base})", dtype)
    if dtype.is_floating_point:
        return builder.bind_narrowed(f"pow({base}, {builder.cast(exponent, dtype).text})", dtype)

    exponent = exponent if exponent.number is not None else builder.cast(exponent, dtype)
    count = builder.cast(exponent, torch.int64).text
    if x.is_literal and x.number == 2:
        return builder.bind_narrowed(f"{count} < 0 or {count} > 63 ? 0 : 1 << {count}", dtype)
    # Exponentiation by squaring wraps as torch's does.
    result, square = "1", base
    for bit in range(max(exponent.bounds[1], 1).bit_length()):
        result = builder.bind_text(f"{result} * (({count} & {1 << bit}) ? {square} : 1)")
        square = builder.bind_text(f"{square} * {square}")
    return builder.bind_narrowed(f"{count} < 0 and abs({base}) != 1 ? 0 : {result}", dtype)


def shift(
    builder: ExpressionBuilder, dtype: torch.dtype, x: Scalar, count: Scalar, operator: str
) -> Scalar:
    """In torch, a negative count shifts all bits out, as a count of the width or more does."""
    if dtype.is_floating_point or dtype == torch.bool:
        builder.reject(f"the operation {operator} on {dtype}")
    x, count = builder.cast(x, dtype), builder.cast(count, dtype)
    text = f"{x.text} {operator} {count.text}"
    if count.bounds[0] < 0 or count.bounds[1] > 63:
        shifted_out = "0" if operator == "<<" else f"{x.text} >> 63"
        text = f"{count.text} < 0 or {count.text} > 63 ? {shifted_out} : {text}"
    return builder.bind_narrowed(text, dtype) if operator == "<<" else builder.bind(text, dtype)


def where(
    builder: ExpressionBuilder, dtype: torch.dtype, condition: Scalar, x: Scalar, y: Scalar
) -> Scalar:
    test = builder.cast(condition, torch.bool).text
    x, y = builder.cast(x, dtype), builder.cast(y, dtype)
    if dtype == torch.bool:  # In this form the compiler can bound it over a tile.
        return builder.bind(f"({test} & {x.text}) | (~{test} & {y.text})", dtype)
    bounds = min(x.bounds[0], y.bounds[0]), max(x.bounds[1], y.bounds[1])
    return builder.bind(f"{test} ? {x.text} : {y.text}", dtype, bounds)


def select_extreme(
    builder: ExpressionBuilder,
    dtype: torch.dtype,
    x: Scalar,
    y: Scalar,
    function: str,
    shares_gradient: bool = False,
) -> Scalar:
    """`function` is "min" or "max". With `shares_gradient`, equal operands get half of it each."""
    x, y = builder.cast(x, dtype), builder.cast(y, dtype)
    if dtype == torch.bool:
        return builder.bind(f"{x.text} {'&' if function == 'min' else '|'} {y.text}", dtype)
    text = f"{function}({x.text}, {y.text})"
    if shares_gradient and dtype.is_floating_point:
        text = f"{x.text} == {y.text} ? {x.text} * 0.5 + {y.text} * 0.5 : {text}"
    return builder.bind(text, dtype, (min(x.bounds[0], y.bounds[0]), max(x.bounds[1], y.bounds[1])))


def softplus(
    builder: ExpressionBuilder, dtype: torch.dtype, x: Scalar, beta: Scalar, threshold: Scalar
) -> Scalar:
    value, scale, limit = _cast_all(builder, get_accumulator_dtype(dtype), x, beta, threshold)
    # In float32, softplus(x) is already x above the default threshold.
    is_default = beta.is_literal and threshold.is_literal
    if is_default and (beta.number, threshold.number) == (1, 20) and dtype != torch.float64:
        return builder.bind_narrowed(f"softplus({value})", dtype)
    scaled = builder.bind_text(f"{value} * {scale}")
    text = f"{scaled} > {limit} ? {value} : softplus({scaled}) / {scale}"
    return builder.bind_narrowed(text, dtype)


def leaky_relu(builder: ExpressionBuilder, dtype: torch.dtype, x: Scalar, slope: Scalar) -> Scalar:
    value, factor = _cast_all(builder, get_accumulator_dtype(dtype), x, slope)
    return builder.bind_narrowed(f"{value} > 0 ? {value} : {value} * {factor}", dtype)


def gelu(builder: ExpressionBuilder, dtype: torch.dtype, x: Scalar, approximate: str) -> Scalar:
    value = builder.cast(x, dtype).text
    if approximate == "tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 y), which does not cancel.
        factor = f"sigmoid({math.sqrt(8 / math.pi)} * ({value} + 0.044715 * {value} ** 3))"
    else:
        factor = build_normal_cdf(builder, value, dtype)
    return builder.bind_narrowed(f"{value} * {factor}", dtype)
