"""Finds indices that are out of range for a captured tensor, where torch raises an IndexError.

An index is evaluated at actual positions, so an error that is reported does occur. With symbolic
sizes, a few positions are evaluated in Python.
"""

import itertools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from attnc import InputError
from attnc.torch._flex._expression import Scalar
from attnc.torch._flex._index_evaluation import find_invalid_index
from attnc.torch._ops import assume_constant_result

_SIZE_NAMES = {"b": "batch", "h": "heads", "i": "q_len", "j": "kv_len"}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "to": lambda x: x,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "minimum": torch.sym_min,
    "maximum": torch.sym_max,
    "clamp_max": torch.sym_min,
    "clamp_min": torch.sym_max,
}


def is_known_true(condition: Any) -> bool:
    """False for a condition on a data-dependent size, which has no value while tracing."""
    if isinstance(condition, bool) and not torch.compiler.is_compiling():
        return condition
    return bool(torch.fx.experimental.symbolic_shapes.guard_or_false(condition))


def _list_operations(x: Scalar, operations: dict[str, Scalar]) -> bool:
    """Adds `x` to `operations` after its operands. Returns whether Python can evaluate it."""
    if x.text in operations:
        return True
    if x.dtype not in (torch.int32, torch.int64):
        return False
    if x.number is None and x.text not in _SIZE_NAMES:
        if x.origin is None or x.origin[0] not in _FUNCTIONS:
            return False
        if not all([_list_operations(operand, operations) for operand in x.origin[1]]):
            return False
    operations[x.text] = x
    return True


def _evaluate(operations: Mapping[str, Scalar], position: Mapping[str, Any]) -> Any:
    """Returns the value of the last operation, or None if one divides by 0 or wraps."""
    values = dict(position)
    value = None
    for name, x in operations.items():
        if x.origin is None:
            value = position.get(name, x.number)
        else:
            function, operands = x.origin[0], [values[operand.text] for operand in x.origin[1]]
            if function in ("floor_divide", "remainder") and not is_known_true(operands[1] != 0):
                return None
            value = _FUNCTIONS[function](*operands)
            if not is_known_true(x.bounds[0] <= value) or not is_known_true(value <= x.bounds[1]):
                return None
        values[name] = value
    return value


def _sample_invalid_index(
    index: Scalar, size: Any, sizes: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]] | None:
    """As `find_invalid_index`, for sizes that may be symbolic."""
    operations: dict[str, Scalar] = {}
    if not _list_operations(index, operations):
        return None
    axes = [axis for axis in _SIZE_NAMES if axis in operations]
    # A monotonic index has its extremes at the ends of each axis, and `j % n` has one at n - 1.
    interior: list[Any] = []
    for x in operations.values():
        if x.origin and x.origin[0] == "remainder" and x.origin[1][1].number is not None:
            interior += [1, abs(x.origin[1][1].number) - 1]
    samples = [
        [sizes[axis] - 1, 0, *[torch.sym_min(n, sizes[axis] - 1) for n in interior]]
        for axis in axes
    ]
    for coordinates in itertools.product(*samples):
        position = dict(zip(axes, coordinates, strict=True))
        value = _evaluate(operations, position)
        if value is not None and (is_known_true(value >= size) or is_known_true(value < -size)):
            return value, position
    return None


def _serialize_index(x: Scalar, records: dict[str, tuple[Any, ...]]) -> str | None:
    """Adds `x` to `records` after its operands. Returns its key, or None if it is not static."""
    key = f"{x.text} {x.dtype}"
    if key in records:
        return key
    name, operands = x.origin or (None, [])
    if name is None and not x.is_literal and x.text not in _SIZE_NAMES:
        return None
    keys = tuple([_serialize_index(operand, records) for operand in operands])
    if any([operand_key is None for operand_key in keys]):
        return None
    options = tuple(x.options.items())
    records[key] = key, x.text, x.dtype, x.number, name, keys, x.operand_dtype, options
    return key


@assume_constant_result  # Dynamo runs it instead of tracing it, so the arguments must be constant.
def _evaluate_records(records: Any, size: int, sizes: Any) -> tuple[int, ...]:
    """Returns an invalid value of the last record followed by its position, or an empty tuple."""
    scalars: dict[str, Scalar] = {}
    for key, text, dtype, number, name, keys, operand_dtype, options in records:
        x = scalars[key] = Scalar(text, dtype)
        x.number, x.operand_dtype, x.options = number, operand_dtype, dict(options)
        x.origin = name and (name, [scalars[operand_key] for operand_key in keys])
    invalid = find_invalid_index(x, size, dict(sizes))
    return () if invalid is None else (invalid[0], *invalid[1].values())


def _find_compiled_invalid_index(
    index: Scalar, size: Any, sizes: Mapping[str, Any]
) -> tuple[Any, dict[str, Any]] | None:
    records: dict[str, tuple[Any, ...]] = {}
    if index.origin is None or _serialize_index(index, records) is None:
        return _sample_invalid_index(index, size, sizes)
    texts = [record[1] for record in records.values()]
    axes = [axis for axis in _SIZE_NAMES if axis in texts]
    shapes = torch.fx.experimental.symbolic_shapes
    if not all([shapes.has_static_value(n) for n in [size, *[sizes[axis] for axis in axes]]]):
        return _sample_invalid_index(index, size, sizes)
    counts = tuple([(axis, shapes.guard_scalar(sizes[axis])) for axis in axes])
    invalid = _evaluate_records(tuple(records.values()), shapes.guard_scalar(size), counts)
    return (invalid[0], dict(zip(axes, invalid[1:], strict=True))) if invalid else None


def check_index(
    role: str, tensor: torch.Tensor, dim: int, index: Scalar, sizes: Mapping[str, Any]
) -> None:
    """`sizes` has the number of values of b, h, i and j."""
    size = tensor.shape[dim]
    is_eager = not torch.compiler.is_compiling() and all(
        type(n) is int for n in (size, *sizes.values())
    )
    invalid = (find_invalid_index if is_eager else _find_compiled_invalid_index)(index, size, sizes)
    if invalid is not None:
        value, position = invalid
        details = "".join(
            f"; {axis} is {position[axis]} and {_SIZE_NAMES[axis]} is {sizes[axis]}"
            for axis in position
        )
        raise InputError(
            f"{role} indexes dim {dim} of a captured tensor of shape {tuple(tensor.shape)} "
            f"with {value}, but that dim has size {size}{details}"
        )
