"""Fake kernels. The library checks the arguments and lays out the results, for example sizes.

Only a result's sizes are restated here, since they have to be symbolic.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from attnc import _torch
from attnc.torch._ops import (
    FIXED_NAMES,
    LIBRARY,
    NAMES,
    SPEC,
    TENSORS,
    absent,
    backward_op,
    forward_op,
    spec_of,
    tangent_op,
)

_DLPACK_INT, _DLPACK_FLOAT, _DLPACK_BFLOAT, _DLPACK_COMPLEX, _DLPACK_BOOL = 0, 2, 4, 5, 6
_DATA_DEPENDENT_SIZE = 64


def get_example_size(size: Any) -> int:
    """A value for a size or stride, which adds no guard."""
    if isinstance(size, int):
        return size
    if size.node.hint is not None:
        return int(size.node.hint)
    environment, expression = size.node.shape_env, size.node.expr
    unknown = filter(environment.is_unbacked_symint, expression.free_symbols)
    known = expression.subs(dict.fromkeys(unknown, _DATA_DEPENDENT_SIZE))
    return int(environment.size_hint(known))


def _dlpack_code(dtype: torch.dtype) -> int:
    if dtype.is_floating_point:
        return _DLPACK_BFLOAT if dtype == torch.bfloat16 else _DLPACK_FLOAT
    if dtype.is_complex:
        return _DLPACK_COMPLEX
    return _DLPACK_BOOL if dtype == torch.bool else _DLPACK_INT


def _outline(tensor: Tensor) -> Any:
    gpu = tensor.device.index or 0 if tensor.device.type == "cuda" else -1
    shape, strides = (
        [*map(get_example_size, tensor.shape)],
        [*map(get_example_size, tensor.stride())],
    )
    return _dlpack_code(tensor.dtype), 8 * tensor.element_size(), gpu, shape, strides


class _Results:
    """Makes the results of an op with these arguments."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self._spec = spec_of(arguments[SPEC])
        self._inputs = dict(zip(FIXED_NAMES, arguments, strict=False))
        self._inputs.update(zip(arguments[NAMES], arguments[TENSORS], strict=True))
        self._outlines = {name: _outline(x) for name, x in self._inputs.items() if x is not None}
        self._q = self._inputs["q"]

    def _make(self, name: str, shape: Callable[[], Sequence[Any]]) -> Tensor:
        code, bits, _, _, strides = _torch.outline_of(name, self._spec, self._outlines)
        dtype = torch.bfloat16 if code == _DLPACK_BFLOAT else getattr(torch, f"float{bits}")
        order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        return torch.empty_permuted(shape(), order, dtype=dtype, device=self._q.device)

    def out(self) -> Tensor:
        return self._make("out", lambda: (*self._q.shape[:-1], self._inputs["v"].shape[-1]))

    def lse(self, wanted: bool) -> Tensor:
        return self._make("lse", lambda: self._q.shape[:-1]) if wanted else absent(self._q)

    def statistics(self, wanted: bool) -> Tensor:
        return self._make("statistics", self._statistics_shape) if wanted else absent(self._q)

    def gradient(self, name: str) -> Tensor:
        return self._make(name, lambda: self._inputs[name].shape)

    def _statistics_shape(self) -> tuple[Any, ...]:
        """Each head has rows whose length is rounded up, which those of one query reveal."""
        one: Any = dict.fromkeys("qkv", (*self._outlines["q"][:3], [1, 1], [1, 1]))
        rows, alignment = _torch.outline_of("statistics", spec_of("{}"), one)[3]
        return (
            *self._q.shape[:-2],
            rows,
            (self._q.shape[-2] + alignment - 1) // alignment * alignment,
        )


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    results, (*_, lse, statistics) = _Results(arguments), arguments
    return results.out(), results.lse(lse), results.statistics(statistics)


def _backward(*arguments: Any) -> list[Tensor]:
    results, (*_, wrt) = _Results(arguments), arguments
    return [results.gradient(name) for name in wrt]


def _tangent(*arguments: Any) -> tuple[Tensor, Tensor]:
    results, (*_, lse, _) = _Results(arguments), arguments
    return results.out(), results.lse(lse)


torch.library.register_fake(forward_op, _forward, lib=LIBRARY)
torch.library.register_fake(backward_op, _backward, lib=LIBRARY)
torch.library.register_fake(tangent_op, _tangent, lib=LIBRARY)
