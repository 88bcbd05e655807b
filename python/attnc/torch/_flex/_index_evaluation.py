"""Finds an out-of-range value of an index by evaluating it with torch on the CPU.

Interval arithmetic accepts most indices first, with no tensor operation.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from attnc.torch._flex._expression import INTEGER_BOUNDS, Bounds, Scalar, get_accumulator_dtype

# With more positions than this, each axis is evaluated with the other axes at their ends.
_MAX_GRID_SIZE = 2**16
_MAX_CACHE_SIZE = 256
_valid_keys: set[Hashable] = set()  # Of the indices that an evaluation has found in range.
_REDUCTIONS = ("sum", "prod", "mean", "any", "all", "amax", "amin")
# Any other operation has the name and the operands of a function of torch.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "to": lambda x: x,
    "<<": torch.bitwise_left_shift,
    ">>": torch.bitwise_right_shift,
    "add with alpha": lambda x, y, alpha: torch.add(x, y, alpha=alpha.item()),
    "sub with alpha": lambda x, y, alpha: torch.sub(x, y, alpha=alpha.item()),
    "div with rounding_mode": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    "dot": lambda *x: (torch.stack(x[: len(x) // 2]) * torch.stack(x[len(x) // 2 :])).sum(0),
    "softplus": lambda x, *options: torch.nn.functional.softplus(x, *map(float, options)),
    "leaky_relu": lambda x, slope: torch.nn.functional.leaky_relu(x, float(slope)),
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
}


def _is_readable(tensor: Tensor) -> bool:
    """Whether the values of `tensor` are available without a synchronization."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.device.type == "cpu"
        and not torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    )


def _collect_bounds(x: Scalar, sizes: Mapping[str, int], bounds: dict[Scalar, Bounds]) -> bool:
    """Adds `x` to `bounds` after its operands. Returns whether it can be evaluated."""
    if x in bounds:
        return True
    interval = INTEGER_BOUNDS.get(x.dtype, (0, 0))
    if x.origin is not None:
        name, operands = x.origin
        if not all(_collect_bounds(operand, sizes, bounds) for operand in operands):
            return False
        if not any(y.dtype.is_floating_point for y in (x, *operands)):
            intervals = [bounds[operand] for operand in operands]
            result = _propagate_bounds(name, intervals)
            if result and all(
                interval[0] <= n <= interval[1] for y in (result, *intervals) for n in y
            ):
                interval = result
    elif x.element is not None:
        indices = [index for index in x.indices if isinstance(index, Scalar)]
        if not _is_readable(x.element[0]):
            return False
        if not all(_collect_bounds(index, sizes, bounds) for index in indices):
            return False
        if x.element[0].ndim == 0 and x.dtype in INTEGER_BOUNDS:
            interval = (int(x.element[0]),) * 2
    elif x.text in sizes:
        interval = 0, sizes[x.text] - 1
    elif isinstance(x.number, int):
        interval = x.number, x.number
    elif not isinstance(x.number, float):
        return False
    bounds[x] = interval
    return True


def _propagate_bounds(name: str, operands: Sequence[Bounds]) -> Bounds | None:
    """Returns bounds on an integer operation before it wraps, or None if there is no rule."""
    x, y = operands[-2:] if len(operands) > 1 else (operands[0], operands[0])
    if name == "to":
        return x
    if name == "abs":
        return 0, max(-x[0], x[1])
    if name in ("where", "masked_fill"):
        return min(x[0], y[0]), max(x[1], y[1])
    if name == "remainder" and y[0] > 0:
        return 0, y[1] - 1
    if name == "bitwise_and" and y[0] >= 0:
        return 0, y[1]
    function: Callable[[int, int], int] | None = {
        "add": int.__add__, "sub": int.__sub__, "mul": int.__mul__,
        "minimum": min, "clamp_max": min, "maximum": max, "clamp_min": max,
        "floor_divide": int.__floordiv__ if y[0] > 0 else None,
        ">>": int.__rshift__ if y[0] >= 0 else None,
    }.get(name)  # fmt: skip
    if function is None:
        return None
    corners = [function(left, right) for left in x for right in y]
    return min(corners), max(corners)


def _evaluate_operation(x: Scalar, name: str, operands: list[Tensor]) -> Tensor:
    dtype = x.operand_dtype or x.dtype
    if name in ("where", "masked_fill"):
        return torch.where(operands[0].bool(), operands[1].to(dtype), operands[2].to(dtype))
    if x.options.get("is_scalar") and dtype.is_floating_point:
        step_dtype = get_accumulator_dtype(dtype)
        operands = [operands[0].to(dtype).to(step_dtype), operands[1].to(step_dtype)]
    else:
        operands = [operand.to(dtype) for operand in operands]
    if name in _REDUCTIONS:
        return getattr(torch, name)(torch.stack(torch.broadcast_tensors(*operands)), 0)
    if name == "dot":
        operands = list(torch.broadcast_tensors(*operands))
    function = _FUNCTIONS.get(name) or getattr(torch, name)
    return function(*operands, **(x.options if name == "gelu" else {}))


def _evaluate_index(scalars: Sequence[Scalar], positions: Mapping[str, Tensor]) -> Tensor:
    """Returns the values of the last of `scalars`, each of which follows its operands."""
    values: dict[Any, Tensor] = {}
    for x in scalars:
        if x.origin is not None:
            value = _evaluate_operation(x, x.origin[0], [values[y] for y in x.origin[1]])
        elif x.element is not None:
            value = x.element[0].detach()[tuple(values.get(index, index) for index in x.indices)]
        elif x.text in positions:
            value = positions[x.text]
        else:
            value = torch.tensor(x.number, dtype=x.dtype, device="cpu")
        values[x] = value.to(x.dtype)
    return values[scalars[-1]]


def _build_grid(sizes: Mapping[str, int], full_axes: Sequence[str]) -> dict[str, Tensor]:
    """Returns broadcastable positions: all of each of `full_axes`, and the ends of the others."""
    grid = {}
    for dim, (axis, size) in enumerate(sizes.items()):
        step = 1 if axis in full_axes else max(size - 1, 1)
        shape = [-1 if n == dim else 1 for n in range(len(sizes))]
        grid[axis] = torch.arange(0, size, step, device="cpu").view(shape)
    return grid


def _build_cache_key(scalars: Sequence[Scalar], size: int, sizes: Mapping[str, int]) -> Hashable:
    """Returns None for an index that reads a tensor, whose values may change."""
    if any(x.element is not None for x in scalars):
        return None
    offsets = {x: offset for offset, x in enumerate(scalars)}
    records = []
    for x in scalars:
        name, operands = x.origin or (x.text, ())
        operand_offsets, options = tuple(offsets[y] for y in operands), tuple(x.options.items())
        records.append((name, x.dtype, x.number, operand_offsets, x.operand_dtype, options))
    return tuple(records), size, tuple(sizes.items())


def find_invalid_index(
    index: Scalar, size: int, sizes: Mapping[str, int]
) -> tuple[int, dict[str, int]] | None:
    """Returns a value of `index` outside [-size, size), and the position at which it occurs."""
    bounds: dict[Scalar, Bounds] = {}
    if not _collect_bounds(index, sizes, bounds):
        return None
    if -size <= bounds[index][0] and bounds[index][1] < size:
        return None
    names = {x.text for x in bounds}
    sizes = {axis: count for axis, count in sizes.items() if axis in names}
    key = _build_cache_key(list(bounds), size, sizes)
    if key in _valid_keys:
        return None
    is_small = math.prod(sizes.values()) <= _MAX_GRID_SIZE
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        for full_axes in [list(sizes)] if is_small else [[axis] for axis in sizes]:
            grid = _build_grid(sizes, full_axes)
            try:
                values = _evaluate_index(list(bounds), grid)
            except (RuntimeError, IndexError):  # Such as an integer division by 0.
                return None
            low, high = (int(extreme) for extreme in torch.aminmax(values))
            if low < -size or high >= size:
                values, *positions = torch.broadcast_tensors(values, *grid.values())
                offset = values.argmax() if high >= size else values.argmin()
                value, *position = (int(x.flatten()[offset]) for x in (values, *positions))
                return value, dict(zip(sizes, position, strict=True))
    if key is not None:
        if len(_valid_keys) >= _MAX_CACHE_SIZE:
            _valid_keys.clear()
        _valid_keys.add(key)
    return None
