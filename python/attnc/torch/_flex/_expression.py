"""Builds expression text whose values behave like torch's dtypes.

The language has only bools, 64-bit integers and one floating type. A narrower dtype is emulated by
wrapping or rounding each result.
"""

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from attnc import UnsupportedError

Bounds = tuple[int, int]

MAX_POSITION = 2**28  # The limit of batch, heads and lengths in an expression.
INTEGER_BOUNDS: dict[torch.dtype, Bounds] = {
    torch.bool: (0, 1),
    torch.uint8: (0, 2**8 - 1),
    torch.uint16: (0, 2**16 - 1),
    torch.uint32: (0, 2**32 - 1),
    torch.int8: (-(2**7), 2**7 - 1),
    torch.int16: (-(2**15), 2**15 - 1),
    torch.int32: (-(2**31), 2**31 - 1),
    torch.int64: (-(2**63), 2**63 - 1),
}
# Whether the kernel computes in float64 is known only after tracing. Until then this stands for the
# function that rounds to float32, which a float32 kernel does not need.
ROUND_TO_FLOAT32 = "@"
_ROUNDING_FORMATS = {
    torch.float64: "{0}",
    torch.float32: ROUND_TO_FLOAT32 + "({0})",
    torch.float16: "f16(" + ROUND_TO_FLOAT32 + "({0}))",
    torch.bfloat16: "bf16(" + ROUND_TO_FLOAT32 + "({0}))",
}


class Scalar:
    """One value for each score. `text` is a name or a parenthesized literal."""

    def __init__(self, text: str, dtype: torch.dtype, bounds: Bounds | None = None) -> None:
        self.text, self.dtype = text, dtype
        self.bounds = bounds or INTEGER_BOUNDS.get(dtype, (0, 0))  # Of an integer.
        self.number: Any = None  # The Python number or symbolic size that it stands for.
        self.is_literal = False  # `number` is compiled in.
        self.reads_score = False
        self.is_product = False  # The kernel could fuse it with an addition.
        self.element: tuple[torch.Tensor, str] | None = None  # A captured tensor, and subscript.
        self.origin: tuple[str, Sequence[Scalar]] | None = None  # An operation and its operands.
        self.operand_dtype: torch.dtype | None = None  # To which `origin` promotes its operands.
        self.options: dict[str, Any] = {}  # Of the rule of `origin`.
        self.indices: Sequence[Scalar | int] = ()  # Of `element`.


def format_literal(number: Any) -> str:
    if isinstance(number, bool):
        return "true" if number else "false"
    if isinstance(number, float):
        return f"({float(number)!r})"
    # The parser reads a minus sign as an operator, and 2^63 does not fit.
    return f"({int(number)})" if number > -(2**63) else f"(~{2**63 - 1})"


def format_rounding(text: str, dtype: torch.dtype) -> str:
    return _ROUNDING_FORMATS[dtype].format(text)


def get_accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype in which torch computes an operation before it rounds to the floating `dtype`."""
    return dtype if dtype == torch.float64 else torch.float32


def is_power_of_two(x: Scalar) -> bool:
    return x.is_literal and x.number >= 1 and math.frexp(x.number)[0] == 0.5


class ExpressionBuilder:
    """The bindings of one expression. `role` is "score_mod" or "mask_mod"."""

    def __init__(self, role: str, device: torch.device, supports_float64: bool) -> None:
        self.role, self.device, self.supports_float64 = role, device, supports_float64
        self.needs_float64 = False
        self.bindings: list[str] = []

    def reject(self, description: str) -> NoReturn:
        raise UnsupportedError(f"{self.role} uses {description}, which attnc cannot compile")

    def require_float64(self, operation: str) -> None:
        if not self.supports_float64:
            self.reject(
                f"the operation {operation} in float64 on {self.device.type} (cast its operands "
                "with .float() or .long())"
            )
        self.needs_float64 = True

    def bind_text(self, text: str) -> str:
        name = f"x{len(self.bindings)}"
        self.bindings.append(f"{name} = {text}; ")
        return name

    def bind(self, text: str, dtype: torch.dtype, bounds: Bounds | None = None) -> Scalar:
        """For a result that `dtype` is known to represent."""
        return Scalar(self.bind_text(text), dtype, bounds)

    def bind_narrowed(self, text: str, dtype: torch.dtype, bounds: Bounds | None = None) -> Scalar:
        """Rounds or wraps the result to `dtype`. `bounds` are those of an integer before that."""
        if dtype.is_floating_point:
            return self.bind(format_rounding(text, dtype), dtype)
        low, high = INTEGER_BOUNDS[dtype]
        period = high - low + 1
        if bounds is not None and low <= bounds[0] and bounds[1] <= high:
            return self.bind(text, dtype, bounds)
        if dtype == torch.int64:
            return self.bind(text, dtype)
        x = self.bind_text(text)
        if bounds is not None and low - period <= bounds[0] and bounds[1] <= high + period:
            # The compiler can bound selections over a tile, but not bitwise operations.
            text = f"{x} > {high} ? {x} - {period} : {x} < {low} ? {x} + {period} : {x}"
            return self.bind(text, dtype)
        return self.bind(f"(({x} + {-low}) & {period - 1}) - {-low}", dtype)

    def cast(self, x: Scalar, dtype: torch.dtype) -> Scalar:
        if x.dtype == dtype:
            return x
        if dtype not in INTEGER_BOUNDS and dtype not in _ROUNDING_FORMATS:
            self.reject(f"a cast to {dtype}")
        if x.is_literal and not dtype.is_floating_point and math.isfinite(x.number):
            text = format_literal(bool(x.number) if dtype == torch.bool else int(x.number))
            bounds = int(x.number), int(x.number)
            is_bool = dtype == torch.bool
            result = Scalar(text, dtype) if is_bool else self.bind_narrowed(text, dtype, bounds)
            result.origin = "to", [x]
            return result
        if x.dtype == torch.float64 and not dtype.is_floating_point:
            self.require_float64(f"to({dtype})")
        result = self._convert(x, dtype)
        result.reads_score, result.origin = x.reads_score, ("to", [x])
        return result

    def _convert(self, x: Scalar, dtype: torch.dtype) -> Scalar:
        if dtype == torch.bool:
            return self.bind(f"bool({x.text})", dtype)
        if not dtype.is_floating_point:
            bounds = None if x.dtype.is_floating_point else x.bounds
            return self.bind_narrowed(f"int({x.text})", dtype, bounds)
        if not x.dtype.is_floating_point:
            return self.bind_narrowed(f"float({x.text})", dtype)
        if dtype.itemsize > x.dtype.itemsize:
            return Scalar(x.text, dtype)
        return self.bind_narrowed(x.text, dtype)
