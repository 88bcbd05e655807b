"""The objects that a traced function receives and computes with, in place of tensors."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnc.torch._flex._expression import ExpressionBuilder, Scalar
from attnc.torch._flex._instance_check import get_reported_class
from attnc.torch._flex._shapes import (
    Shape,
    broadcast_shapes,
    count_elements,
    expand_subscript,
    list_broadcast_offsets,
    list_offsets,
)

MAX_ELEMENT_COUNT = 256
# In type promotion, an operand yields to one of higher priority unless it is of a higher category.
# Torch evaluates the function under vmap, where a scalar that depends on an argument is BATCHED. It
# is promoted as ZERO_DIM or as VECTOR, depending on the operation.
NUMBER, ZERO_DIM, BATCHED, VECTOR = range(4)

# Since 2.11, torch's flex_attention turns a subscript of only integers into a gather.
_INTEGER_SUBSCRIPTS_COPY = torch.__version__ >= (2, 11)
_BINARY_OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift matmul"
_OTHER_OPERATORS = "neg pos abs invert eq ne lt le gt ge setitem"


def find_tracer(arguments: Sequence[Any]) -> Any:
    for argument in arguments:
        if isinstance(argument, TracedTensor):
            return argument.tracer
        if isinstance(argument, list | tuple) and (tracer := find_tracer(argument)):
            return tracer
    return None


def dispatch_function(function: Any, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
    tracer = find_tracer([*arguments, *options.values()])
    if function is Tensor.where:
        return tracer.convert_operand(arguments[0]).where(*arguments[1:], **options)
    name = function.__name__.removeprefix("special_").removeprefix("linalg_")
    if not torch.compiler.is_compiling():  # A custom op may have the name of one of torch's.
        name = getattr(function, "_qualified_op_name", name).removeprefix("aten::")
    return tracer.apply_operation(name, arguments, options)


class TracedTensor:
    """A scalar or a small tensor for each score. Views share `storage`, as they do in torch."""

    __array_ufunc__ = None  # A NumPy scalar then leaves an operator to this object.
    __class__ = property(get_reported_class)

    def __init__(
        self,
        tracer: Any,
        storage: list[Scalar],
        dtype: torch.dtype,
        scalar_priority: int,
        sizes: Shape = (),
    ) -> None:
        self.tracer, self.storage, self.dtype, self.sizes = tracer, storage, dtype, sizes
        self.offsets = list(range(len(storage)))
        self.scalar_priority = scalar_priority  # Its priority if it had no dims.

    def _reject(self, description: str) -> NoReturn:
        builder: ExpressionBuilder = self.tracer.builder
        builder.reject(description)

    def get_priority(self) -> int:
        return VECTOR if self.sizes else self.scalar_priority

    def get_elements(self) -> list[Scalar]:
        return [self.storage[offset] for offset in self.offsets]

    def broadcast_elements(self, shape: Shape) -> list[Scalar]:
        elements = self.get_elements()
        if shape == self.sizes:
            return elements
        return [elements[offset] for offset in list_broadcast_offsets(self.sizes, shape)]

    def set_elements(self, elements: Sequence[Scalar]) -> None:
        for offset, element in zip(self.offsets, elements, strict=True):
            self.storage[offset] = element

    def make_view(self, shape: Shape, offsets: Sequence[int] | None = None) -> "TracedTensor":
        view = TracedTensor(self.tracer, [], self.dtype, self.scalar_priority, shape)
        view.storage = self.storage
        view.offsets = self.offsets if offsets is None else [self.offsets[n] for n in offsets]
        return view

    def __getitem__(self, subscript: Any) -> "TracedTensor":
        shape: list[int] = []
        selections: list[Sequence[int]] = []
        for item in expand_subscript(subscript, len(self.sizes)):
            if item is None:
                shape.append(1)
                continue
            if isinstance(item, bool) or not isinstance(item, int | slice):
                self._reject("an index into a computed value that is no Python int")
            selected = list(range(self.sizes[len(selections)]))[item]
            selections.append(selected if isinstance(selected, list) else [selected])
            shape += [len(selected)] if isinstance(selected, list) else []
        view = self.make_view(tuple(shape), list_offsets(self.sizes, selections))
        items = subscript if isinstance(subscript, tuple) else (subscript,)
        if not _INTEGER_SUBSCRIPTS_COPY or not all([isinstance(item, int) for item in items]):
            return view
        elements = view.get_elements()
        return TracedTensor(self.tracer, elements, self.dtype, self.scalar_priority, view.sizes)

    def __iter__(self) -> Iterator["TracedTensor"]:
        return iter([self[index, ...] for index in range(self.sizes[0])])

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        return dispatch_function(function, arguments, options or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"a traced tensor has no attribute {name}")
        self.tracer.check_operation(name)
        return lambda *arguments, **options: self.tracer.apply_operation(
            name, (self, *arguments), options
        )

    def __bool__(self) -> NoReturn:
        self._reject("Python's if, and, or, not, min or max (write torch.where, &, | or ~)")

    def __index__(self) -> NoReturn:
        self._reject("a traced value as a Python number (write torch's functions, not math's)")

    __int__ = __float__ = __index__
    __hash__ = object.__hash__

    @property
    def device(self) -> torch.device:
        return self.tracer.builder.device

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.sizes)

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    def where(self, condition: Any, other: Any) -> Any:
        """The method has its operands in another order than the function."""
        return self.tracer.apply_operation("where", (condition, self, other), {})


def _make_operator(name: str) -> Callable[..., Any]:
    return lambda self, *others: self.tracer.apply_operation(name, (self, *others), {})


for _name in [
    *[f"__{prefix}{name}__" for name in _BINARY_OPERATORS.split() for prefix in ("", "r", "i")],
    *[f"__{name}__" for name in _OTHER_OPERATORS.split()],
]:
    setattr(TracedTensor, _name, _make_operator(_name))


class CapturedView(TracedTensor):
    """A captured tensor with some of its dims indexed. Its elements are read on first use.

    `indices` has a Scalar for each indexed dim, and the slices applied so far to each other dim.
    """

    def __init__(
        self, tracer: Any, tensor: Tensor, indices: list[Any], scalar_priority: int = ZERO_DIM
    ) -> None:
        self.tensor, self.indices = tensor, indices
        sizes = [
            len(self._list_slice(dim)) if index else tensor.shape[dim]
            for dim, index in enumerate(indices)
            if isinstance(index, list)
        ]
        super().__init__(tracer, [], tensor.dtype, scalar_priority, tuple(sizes))
        self.is_loaded = False
        # In torch, a traced index gives a copy, and a Python int or a slice a view of that copy.
        # Such views have their own storage here, so only the one that was updated stays readable.
        self.updated_aliases: list[CapturedView] = []

    def _list_slice(self, dim: int) -> list[int]:
        selected = list(range(self.tensor.shape[dim]))
        for item in self.indices[dim]:
            selected = selected[item]
        return selected

    def _load(self) -> None:
        if any([alias is not self for alias in self.updated_aliases]):
            self._reject("an in-place update through a view of a captured tensor")
        if self.is_loaded:
            return
        if not 0 < count_elements(self.sizes) <= MAX_ELEMENT_COUNT:
            self._reject(
                f"a whole tensor of shape {self.sizes}, where 1 to {MAX_ELEMENT_COUNT} elements "
                "are supported"
            )
        subscripts: list[list[Scalar | int]] = [[]]
        for dim, index in enumerate(self.indices):
            items = self._list_slice(dim) if isinstance(index, list) else [index]
            subscripts = [[*subscript, item] for subscript in subscripts for item in items]
        self.sizes = tuple([len(range(size)) for size in self.sizes])  # No longer symbolic.
        self.storage = [self.tracer.read_element(self.tensor, items) for items in subscripts]
        self.offsets, self.is_loaded = list(range(len(self.storage))), True

    def get_elements(self) -> list[Scalar]:
        self._load()
        return super().get_elements()

    def set_elements(self, elements: Sequence[Scalar]) -> None:
        if self.scalar_priority != BATCHED:
            self._reject("a change to a captured tensor")
        self._load()
        self.updated_aliases.append(self)
        super().set_elements(elements)

    def make_view(self, shape: Shape, offsets: Sequence[int] | None = None) -> TracedTensor:
        self._load()
        return super().make_view(shape, offsets)

    def __getitem__(self, subscript: Any) -> TracedTensor:
        items = expand_subscript(subscript, len(self.sizes))
        is_view = all([x is None or isinstance(x, int | slice | torch.SymInt) for x in items])
        if is_view and (self.is_loaded or any([x is None for x in items])):
            self._load()
            return super().__getitem__(subscript)
        if self.updated_aliases or any([x is None for x in items]):
            self._reject("a traced index beside None, or after an in-place update")
        items = [x if isinstance(x, slice) else self._convert_index(x) for x in items]
        if any([isinstance(x, TracedTensor) and x.sizes for x in items]):
            return self._gather(items)
        result = self._select(items)
        if is_view:
            result.updated_aliases = self.updated_aliases
        return result

    def _convert_index(self, item: Any) -> TracedTensor:
        index: TracedTensor = self.tracer.convert_operand(item)
        if index.dtype not in (torch.int32, torch.int64):
            self._reject(f"an index that is no integer of 32 or 64 bits ({index.dtype})")
        return index

    def _select(self, items: Sequence[Any]) -> "CapturedView":
        """Each of `items` is a slice or a traced scalar."""
        indices, priority = list(self.indices), self.scalar_priority
        open_dims = [dim for dim, index in enumerate(indices) if isinstance(index, list)]
        for dim, item in zip(open_dims, items, strict=True):
            if isinstance(item, slice):
                is_whole = item.start is None and item.stop is None and item.step is None
                indices[dim] = indices[dim] if is_whole else [*indices[dim], item]
                continue
            index = item.get_elements()[0]
            if indices[dim] and item.scalar_priority != NUMBER:
                self._reject("a traced index into a slice that a traced index gave")
            if indices[dim]:
                index = self.tracer.make_constant(self._list_slice(dim)[index.number]).storage[0]
            self.tracer.check_index(self.tensor, dim, index)
            indices[dim], priority = index, max(priority, item.scalar_priority)
        return CapturedView(self.tracer, self.tensor, indices, priority)

    def _gather(self, items: Sequence[Any]) -> TracedTensor:
        """Indexing with vectors, whose dims come first in the result."""
        indices = [x for x in items if not isinstance(x, slice)]
        if any([isinstance(x, slice) for x in items[: len(indices)]]):
            self._reject("a slice before an index that is a vector")
        shape = broadcast_shapes([x.sizes for x in indices])
        columns = [x.broadcast_elements(shape) for x in indices]
        rows = []
        for n in range(count_elements(shape)):
            scalars = [
                TracedTensor(self.tracer, [column[n]], x.dtype, x.scalar_priority)
                for x, column in zip(indices, columns, strict=True)
            ]
            rows.append(self._select([*scalars, *items[len(indices) :]]))
        elements = [element for row in rows for element in row.get_elements()]
        priority = rows[0].scalar_priority
        return TracedTensor(self.tracer, elements, self.dtype, priority, shape + rows[0].sizes)
