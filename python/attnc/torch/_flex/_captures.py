"""Passes the tensors and Python numbers that a traced function captures as named tensors.

The kernel reads them when it runs, so new values compile nothing.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnc.torch._flex._expression import (
    INTEGER_BOUNDS,
    MAX_POSITION,
    ExpressionBuilder,
    Scalar,
    format_literal,
)
from attnc.torch._flex._index_check import is_known_true

_MAX_TENSOR_COUNT = 16
_MAX_RANK = 4
_KERNEL_DTYPES = (
    torch.bool, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32
)  # fmt: skip


def _is_symbolic(number: Any) -> bool:
    if torch.compiler.is_compiling():  # Dynamo reports a symbolic number as an int or a float.
        return not torch.fx.experimental.symbolic_shapes.has_static_value(number)
    return isinstance(number, torch.SymInt | torch.SymFloat)


def _get_static_value(number: Any) -> Any:
    if torch.compiler.is_compiling() or not isinstance(number, int | float):
        return torch.fx.experimental.symbolic_shapes.guard_scalar(number)
    return number


def _is_source_literal(number: int | float) -> bool:
    """Whether `number` is written in the code of the user's function that is running."""
    frame: Any = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(
        ("attnc.torch.", "torch.")
    ):
        frame = frame.f_back
    return any(constant is number for constant in frame.f_code.co_consts)


def make_literal(number: bool | int | float) -> Scalar:
    if isinstance(number, float):
        scalar = Scalar(format_literal(number), torch.float64)
    else:
        dtype = torch.bool if isinstance(number, bool) else torch.int64
        scalar = Scalar(format_literal(number), dtype, (int(number), int(number)))
    scalar.number, scalar.is_literal = number, True
    return scalar


def _build_vector(numbers: Sequence[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    if device.type == "cpu" and not any([_is_symbolic(number) for number in numbers]):
        return torch.tensor(numbers, dtype=dtype, device=device)
    # The values travel as kernel arguments. A copy from the host would synchronize, and could not
    # be captured in a CUDA graph. Dynamo keeps a float symbolic in a product, but not in `full`.
    one = torch.ones((), dtype=dtype, device=device)
    return torch.stack([one * number for number in numbers])


def _get_residual(tensor: Tensor, order: int) -> Tensor:
    """What remains of a float64 tensor after subtracting its float32 value `order` times."""
    for _ in range(order):
        tensor = (tensor.detach() - tensor.detach().float()).nan_to_num(0, 0, 0)
    return tensor


class Captures:
    """Shared by the functions of one call. Without `passes_numbers`, numbers are compiled in."""

    def __init__(self, device: torch.device, passes_numbers: bool) -> None:
        self._device, self._passes_numbers = device, passes_numbers
        self._tensors: list[tuple[Tensor, int]] = []  # Each with the order of its residual.
        self._numbers: list[Scalar] = []

    def add_tensor(self, builder: ExpressionBuilder, tensor: Tensor, order: int = 0) -> str:
        """Returns the tensor's name in the expression."""
        for index, (captured, captured_order) in enumerate(self._tensors):
            if captured is tensor and captured_order == order:
                return f"t{index}"
        if tensor.ndim > _MAX_RANK:
            builder.reject(f"a tensor of {tensor.ndim} dims")
        if not tensor.dtype.is_floating_point and tensor.dtype not in INTEGER_BOUNDS:
            builder.reject(f"a tensor of dtype {tensor.dtype}")
        self._tensors.append((tensor, order))
        return f"t{len(self._tensors) - 1}"

    def add_number(self, builder: ExpressionBuilder, number: Any) -> Scalar:
        is_float = isinstance(number, float | torch.SymFloat)
        if not is_float and (is_known_true(number >= 2**63) or is_known_true(number < -(2**63))):
            builder.reject("an integer of more than 64 bits")
        if not self._is_launch_value(number):
            return make_literal(_get_static_value(number))
        return self.add_launch_value(number)

    def add_launch_value(self, number: Any) -> Scalar:
        name = f"n{len(self._numbers)}"
        if isinstance(number, float | torch.SymFloat):
            scalar = Scalar(name, torch.float64)
        else:
            is_small = is_known_true(number >= -MAX_POSITION) and is_known_true(
                number <= MAX_POSITION
            )
            scalar = Scalar(name, torch.int64, (-MAX_POSITION, MAX_POSITION) if is_small else None)
        scalar.number = number
        self._numbers.append(scalar)
        return scalar

    def _is_launch_value(self, number: Any) -> bool:
        if isinstance(number, bool | torch.SymBool) or not self._passes_numbers:
            return False
        if _is_symbolic(number):
            return True
        # Dynamo guards on a static number, and makes it symbolic once it changes.
        if torch.compiler.is_compiling():
            return False
        return math.isfinite(number) and not _is_source_literal(number)

    def build_arguments(self, compute_dtype: torch.dtype) -> tuple[str, dict[str, Tensor]]:
        """Returns the bindings that define the numbers, and the named tensors."""
        tensors = {
            f"t{index}": self._convert_tensor(_get_residual(tensor, order), compute_dtype)
            for index, (tensor, order) in enumerate(self._tensors)
        }
        bindings = []
        for name, dtype in ("integers", torch.int64), ("floats", torch.float64):
            scalars = [x for x in self._numbers if x.dtype == dtype]
            if scalars and len(tensors) < _MAX_TENSOR_COUNT:
                stored_dtype = compute_dtype if dtype.is_floating_point else dtype
                tensors[name] = _build_vector(
                    [x.number for x in scalars], stored_dtype, self._device
                )
            for index, x in enumerate(scalars):
                if name not in tensors:
                    text = format_literal(_get_static_value(x.number))
                elif x.bounds[1] == MAX_POSITION:  # The kernel can then compute in 32 bits.
                    text = f"clamp({name}[{index}], {-MAX_POSITION}, {MAX_POSITION})"
                else:
                    text = f"{name}[{index}]"
                bindings.append(f"{x.text} = {text}; ")
        return "".join(bindings), tensors

    def _convert_tensor(self, tensor: Tensor, compute_dtype: torch.dtype) -> Tensor:
        if tensor.dtype.is_floating_point and tensor.dtype not in _KERNEL_DTYPES:
            tensor = tensor.to(compute_dtype)
        elif tensor.dtype not in _KERNEL_DTYPES:
            tensor = tensor.long() if tensor.dtype == torch.uint32 else tensor.int()
        if tensor.ndim == 0 and tensor.device.type == "cpu" != self._device.type:
            # Torch passes a CPU scalar to the product's kernel by value, with no synchronization.
            return torch.ones((), dtype=tensor.dtype, device=self._device) * tensor
        return tensor
