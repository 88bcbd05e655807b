"""Float64 operations for kernels that have only float32, as on a GPU.

A captured float64 value is the sum of three float32 terms, each the rounding of what the terms
before it leave. Comparing the terms in order is exact, and subtracting them does not cancel.
"""

import struct
from collections.abc import Sequence

import torch

from attnc.torch._flex._captures import Captures, make_literal
from attnc.torch._flex._expression import MAX_POSITION, ExpressionBuilder, Scalar

COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
# These turn the rounding error of their operands into a similar relative error of their result.
_WELL_CONDITIONED = (
    "abs", "clamp_max", "clamp_min", "div", "gelu", "isfinite", "isinf", "isnan", "leaky_relu",
    "masked_fill", "maximum", "minimum", "mul", "neg", "reciprocal", "relu", "rsqrt", "sigmoid",
    "silu", "softplus", "sqrt", "square", "tanh", "where", "exp", "exp2", "expm1", "log1p",
)  # fmt: skip
_FLOAT32_MAX = 3.4028234663852886e38


def _split_number(number: float) -> list[float]:
    if not abs(number) <= _FLOAT32_MAX:
        return [float(number), 0.0, 0.0]
    terms = []
    for _ in range(3):
        terms.append(struct.unpack("f", struct.pack("f", number))[0])
        number -= terms[-1]
    return terms


def _split_scalar(builder: ExpressionBuilder, captures: Captures, x: Scalar) -> list[str] | None:
    """Returns the three terms, or None if `x` has already been rounded."""
    if x.is_literal:
        return [make_literal(term).text for term in _split_number(x.number)]
    if x.dtype == torch.float64 and x.number is not None and not torch.compiler.is_compiling():
        return [captures.add_launch_value(term).text for term in _split_number(x.number)]
    if x.dtype == torch.float64 and x.element is not None:
        tensor, subscript = x.element
        return [captures.add_tensor(builder, tensor, order) + subscript for order in range(3)]
    if x.dtype == torch.float64:
        is_cast = x.origin is not None and x.origin[0] == "to"
        return _split_scalar(builder, captures, x.origin[1][0]) if x.origin and is_cast else None
    if x.dtype.is_floating_point:
        return [x.text, "0.0", "0.0"]
    if max(-x.bounds[0], x.bounds[1]) <= 16 * MAX_POSITION:
        return [f"float({x.text})", f"float({x.text} - int(float({x.text})))", "0.0"]
    return None


def _compare_terms(operator: str, left: Sequence[str], right: Sequence[str]) -> str:
    text = f"{left[2]} {operator} {right[2]}"
    for n in 1, 0:
        text = f"{left[n]} != {right[n]} ? {left[n]} {operator} {right[n]} : ({text})"
    return text


def emulate_float64(
    builder: ExpressionBuilder, captures: Captures, operation: str, operands: Sequence[Scalar]
) -> Scalar | None:
    """Returns the result, or None if the usual float32 rule is accurate. Rejects the rest."""
    if operation in _WELL_CONDITIONED:
        return None
    is_sum = operation in ("add", "sub") and len(operands) == 2
    # An operand of lower precision limits the accuracy of the sum anyway.
    if is_sum and any(
        [x.reads_score or x.dtype.itemsize < 8 for x in operands if x.dtype.is_floating_point]
    ):
        return None
    if operation == "pow" and operands[1].number is not None:
        return None
    if is_sum or operation in COMPARISONS:
        left, right = (_split_scalar(builder, captures, x) for x in operands)
        if left is not None and right is not None and not is_sum:
            return builder.bind(_compare_terms(COMPARISONS[operation], left, right), torch.bool)
        if left is not None and right is not None:
            sign = "+" if operation == "add" else "-"
            text = " + ".join([f"{x} {sign} {y}" for x, y in zip(left, right, strict=True)])
            return builder.bind(text, torch.float64)
    builder.require_float64(operation)
    return None
