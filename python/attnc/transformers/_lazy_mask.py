"""The object that a model passes from its mask builder to its attention layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from attnc.transformers._pattern import Pattern
from attnc.transformers._tracing import is_tracing_subgraph

_METADATA_NAMES = (
    *("shape", "ndim", "dtype", "device", "layout", "requires_grad", "is_cuda", "is_cpu"),
    *("size", "dim", "numel", "is_floating_point"),
)
_BINARY_OPERATORS = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OTHER_OPERATORS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert", "getitem")


class LazyMask:
    """Holds a `Pattern`, and builds eager attention's additive mask if used as a tensor.

    So a model that reads or modifies its mask works, and only such a model pays for it. This is
    not a tensor subclass: Dynamo guards its constants and makes graph inputs of its plain tensors,
    and fake tensor modes and checkpointing pass it through like any Python object.
    """

    def __init__(
        self, pattern: Pattern, prototype: Tensor, is_prefill: Any, arguments: dict[str, Any]
    ) -> None:
        self.pattern = pattern
        self.is_prefill = is_prefill  # Whether no token is cached: a bool, or a tensor in a trace.
        self.prototype = prototype  # One element, with the dense mask's shape, dtype and device.
        self.arguments = arguments  # For `eager_mask`.
        self.dense: Tensor | None = None  # Replaces `pattern` once set: it may be modified.
        self.has_positions = False  # Whether the builder has searched `position_ids`.
        self.document_ids: Tensor | None = None  # Its result, which `pattern` does not include.
        self.packing_cache: dict[str, Any] = {}

    def materialize(self, for_writing: bool = False) -> Tensor:
        if self.dense is not None:
            return self.dense
        dense = masking_utils.eager_mask(**self.arguments)
        if for_writing or not (torch.compiler.is_compiling() and is_tracing_subgraph()):
            self.dense = dense
        return dense

    def contiguous(self, *arguments: Any, **keywords: Any) -> "LazyMask":
        return self

    def detach(self) -> "LazyMask":
        return self

    def to(self, *arguments: Any, **keywords: Any) -> Any:
        """Stays lazy if nothing changes, since Accelerate's hooks call this for every layer."""
        target = self.prototype[:0].to(*arguments, **keywords)
        if target.device == self.prototype.device and target.dtype == self.prototype.dtype:
            return self
        return self.materialize().to(*arguments, **keywords)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name in _METADATA_NAMES:
            return getattr(self.prototype, name)
        return getattr(self.materialize(for_writing=name.endswith("_")), name)

    def __len__(self) -> int:
        return len(self.prototype)

    def __bool__(self) -> bool:
        return bool(self.materialize())

    def __setitem__(self, index: Any, value: Any) -> None:
        self.materialize(for_writing=True)[index] = _materialize_all(value)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = {name: _materialize_all(value) for name, value in (keywords or {}).items()}
        return function(*_materialize_all(arguments), **keywords)


def _materialize_all(value: Any) -> Any:
    if isinstance(value, LazyMask):
        return value.materialize()
    if type(value) is list:
        return [_materialize_all(item) for item in value]
    if type(value) is tuple:
        return tuple(_materialize_all(item) for item in value)
    return value


def _make_operator(name: str, for_writing: bool = False) -> Callable[..., Any]:
    def apply_operator(mask: LazyMask, *operands: Any) -> Any:
        return getattr(mask.materialize(for_writing), name)(*_materialize_all(operands))

    return apply_operator


for _name in (*_BINARY_OPERATORS, *_OTHER_OPERATORS, *(f"r{name}" for name in _BINARY_OPERATORS)):
    setattr(LazyMask, f"__{_name}__", _make_operator(f"__{_name}__"))
for _name in _BINARY_OPERATORS:
    setattr(LazyMask, f"__i{_name}__", _make_operator(f"__i{_name}__", for_writing=True))
