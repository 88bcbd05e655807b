"""Index arithmetic for small traced tensors, whose elements are listed in row-major order."""

from collections.abc import Sequence
from typing import Any

Shape = tuple[int, ...]


def count_elements(shape: Sequence[int]) -> int:
    count = 1
    for size in shape:
        count *= size
    return count


def list_offsets(shape: Shape, selections: Sequence[Sequence[int]]) -> list[int]:
    """The row-major offsets of all combinations of one index from each dim's selection."""
    offsets = [0]
    for size, selection in zip(shape, selections, strict=True):
        offsets = [offset * size + index for offset in offsets for index in selection]
    return offsets


def broadcast_shapes(shapes: Sequence[Shape]) -> Shape:
    rank = max([len(shape) for shape in shapes])
    result = [1] * rank
    for shape in shapes:
        for dim, size in enumerate(shape, rank - len(shape)):
            if size != 1 and result[dim] not in (1, size):
                raise TypeError(f"the shapes {list(shapes)} do not broadcast")
            result[dim] = result[dim] if size == 1 else size
    return tuple(result)


def list_broadcast_offsets(shape: Shape, result_shape: Shape) -> list[int]:
    shape = (1,) * (len(result_shape) - len(shape)) + shape
    sizes = zip(shape, result_shape, strict=True)
    return list_offsets(
        shape, [[0] * count if size == 1 else range(count) for size, count in sizes]
    )


def normalize_dim(dim: int, rank: int) -> int:
    """As in torch, a tensor with no dims accepts 0 and -1."""
    rank = max(rank, 1)
    if not isinstance(dim, int) or not -rank <= dim < rank:
        raise TypeError(f"dim is {dim}, but must be from {-rank} to {rank - 1}")
    return dim % rank


def list_reduced_offsets(shape: Shape, dims: Sequence[int]) -> list[list[int]]:
    """For each element of the result of reducing `dims`, the offsets of its operands."""
    starts = list_offsets(
        shape, [[0] if n in dims else range(size) for n, size in enumerate(shape)]
    )
    steps = list_offsets(shape, [range(size) if n in dims else [0] for n, size in enumerate(shape)])
    return [[start + step for step in steps] for start in starts]


def expand_subscript(subscript: Any, rank: int) -> list[Any]:
    """Returns an index for each of `rank` dims, with any None entries between them."""
    items = list(subscript) if isinstance(subscript, tuple) else [subscript]
    missing_count = rank - len([x for x in items if x is not None and x is not Ellipsis])
    if missing_count < 0:
        raise IndexError(f"too many indices for a tensor of {rank} dims")
    ellipses = [n for n, item in enumerate(items) if item is Ellipsis]
    start = ellipses[0] if ellipses else len(items)
    return items[:start] + [slice(None)] * missing_count + items[start + 1 :]
