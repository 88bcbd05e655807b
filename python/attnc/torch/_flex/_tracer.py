"""Turns a `score_mod` or `mask_mod` into the text of a `score` or `keep` expression.

The function runs once, on traced tensors that record each operation.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnc.torch._flex._captures import Captures, make_literal
from attnc.torch._flex._dynamo import register_symbolic_comparisons
from attnc.torch._flex._expression import MAX_POSITION, ROUND_TO_FLOAT32, ExpressionBuilder, Scalar
from attnc.torch._flex._float64 import emulate_float64
from attnc.torch._flex._index_check import check_index, is_known_true
from attnc.torch._flex._operations import OPERATIONS
from attnc.torch._flex._pointwise import Rule
from attnc.torch._flex._shapes import broadcast_shapes, count_elements, list_reduced_offsets
from attnc.torch._flex._tensors import (
    BATCHED,
    MAX_ELEMENT_COUNT,
    NUMBER,
    ZERO_DIM,
    CapturedView,
    TracedTensor,
    dispatch_function,
    find_tracer,
)

Modifier = Callable[..., Any]


class _TracedIndexMode(TorchFunctionMode):  # type: ignore[misc]
    """Unless a mode is on, Dynamo does not look for `__torch_function__` in a tuple of indices."""

    def __torch_function__(
        self, function: Any, types: Any, arguments: Sequence[Any] = (), options: Any = None
    ) -> Any:
        if find_tracer(arguments):
            return dispatch_function(function, arguments, options or {})
        return function(*arguments, **(options or {}))


class Tracer:
    """Traces the functions of one call, which share their captures.

    `sizes` has the number of values of b, h, i and j. With it, indices are checked against it.
    """

    def __init__(
        self,
        device: torch.device,
        score_dtype: torch.dtype,
        sizes: Mapping[str, Any] | None,
        *,
        supports_float64: bool,
        passes_numbers: bool,
    ) -> None:
        if torch.compiler.is_dynamo_compiling():
            register_symbolic_comparisons()
        self.compute_dtype = self._score_dtype = score_dtype
        is_empty = sizes is not None and any([is_known_true(size == 0) for size in sizes.values()])
        self._sizes = None if is_empty else sizes
        self._captures = Captures(device, passes_numbers)
        self._texts: dict[str, str] = {}
        self.builder = ExpressionBuilder("score_mod", device, supports_float64)

    def trace_score_mod(self, function: Modifier) -> None:
        self._start_expression("score_mod")
        score = Scalar("s", self._score_dtype)
        score.reads_score = True
        result = self._run(function, [score])
        self._finish_expression(
            "score", result.text if result.dtype.is_floating_point else f"float({result.text})"
        )

    def trace_mask_mods(self, functions: Sequence[Modifier]) -> None:
        """A key must pass all of `functions`."""
        self._start_expression("mask_mod")
        results = [self._run(function, []) for function in functions]
        for result in results:
            if result.dtype != torch.bool:
                self.builder.reject(f"a result of dtype {result.dtype}, where a bool is needed")
        self._finish_expression("keep", " & ".join([result.text for result in results]))

    def build_keywords(self) -> dict[str, Any]:
        """Returns `score`, `keep` and `tensors` for a kernel that computes in `compute_dtype`."""
        bindings, tensors = self._captures.build_arguments(self.compute_dtype)
        rounding = "f32" if self.compute_dtype == torch.float64 else ""
        keywords: dict[str, Any] = {"tensors": tensors}
        for key, text in self._texts.items():
            keywords[key] = bindings + text.replace(ROUND_TO_FLOAT32, rounding)
        return keywords

    def _start_expression(self, role: str) -> None:
        self.builder = ExpressionBuilder(role, self.builder.device, self.builder.supports_float64)

    def _finish_expression(self, key: str, result: str) -> None:
        self._texts[key] = "".join(self.builder.bindings) + result
        if self.builder.needs_float64:
            self.compute_dtype = torch.float64

    def _run(self, function: Modifier, leading_arguments: list[Scalar]) -> Scalar:
        positions = [Scalar(name, torch.int64, (0, MAX_POSITION)) for name in "bhij"]
        arguments = [
            TracedTensor(self, [x], x.dtype, BATCHED) for x in leading_arguments + positions
        ]
        with _TracedIndexMode():
            returned = function(*arguments)
        result = self.convert_operand(returned)
        if count_elements(result.sizes) != 1:
            self.builder.reject(f"a whole tensor of shape {result.sizes} in place of one element")
        return result.get_elements()[0]

    def check_operation(self, name: str) -> None:
        if name not in OPERATIONS:
            self.builder.reject(f"the operation {name}")

    def apply_operation(self, name: str, arguments: Sequence[Any], options: dict[str, Any]) -> Any:
        self.check_operation(name)
        try:
            return OPERATIONS[name](self, *arguments, **options)
        except TypeError as error:
            self.builder.reject(f"the operation {name} with these arguments ({error})")

    def convert_operand(self, value: Any) -> TracedTensor:
        if isinstance(value, TracedTensor):
            return value
        if isinstance(value, Tensor):
            return CapturedView(self, value, [[] for _ in range(value.ndim)])
        if isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.SymBool):
            scalar = self._captures.add_number(self.builder, value)
            return TracedTensor(self, [scalar], scalar.dtype, NUMBER)
        if type(value).__module__ == "numpy" and value.ndim == 0:
            return self.convert_operand(value.item())
        self.builder.reject(f"a value of type {type(value).__name__}")

    def make_constant(self, number: int | float) -> TracedTensor:
        scalar = make_literal(number)
        return TracedTensor(self, [scalar], scalar.dtype, NUMBER)

    def check_index(self, tensor: Tensor, dim: int, index: Scalar) -> None:
        if self._sizes is not None:
            check_index(self.builder.role, tensor, dim, index, self._sizes)

    def read_element(self, tensor: Tensor, indices: Sequence[Scalar | int]) -> Scalar:
        texts = [x.text if isinstance(x, Scalar) else str(x) for x in indices]
        subscript = f"[{', '.join(texts)}]" if indices else ""
        name = self._captures.add_tensor(self.builder, tensor)
        element = self.builder.bind(name + subscript, tensor.dtype)
        element.element, element.indices = (tensor, subscript), indices
        return element

    def map_elements(
        self,
        name: str,
        rule: Rule,
        dtype: torch.dtype,
        operands: Sequence[TracedTensor],
        **options: Any,
    ) -> TracedTensor:
        """Applies `rule` to each element of the broadcast `operands`, in the promoted `dtype`."""
        if dtype.is_floating_point and dtype.itemsize == 1:
            self.builder.reject(f"the operation {name} on {dtype}")
        priority = max([ZERO_DIM, *[x.scalar_priority for x in operands]])
        if not any([x.sizes for x in operands]):  # Scalars skip the cost of broadcasting.
            scalars = [x.get_elements()[0] for x in operands]
            result = self._apply_rule(name, rule, dtype, scalars, options)
            return TracedTensor(self, [result], result.dtype, priority)
        shape = broadcast_shapes([x.sizes for x in operands])
        if not 0 < count_elements(shape) <= MAX_ELEMENT_COUNT:
            raise TypeError(
                f"the result has shape {shape}; the limit is {MAX_ELEMENT_COUNT} elements"
            )
        columns = [x.broadcast_elements(shape) for x in operands]
        results = [
            self._apply_rule(name, rule, dtype, list(scalars), options)
            for scalars in zip(*columns, strict=True)
        ]
        return TracedTensor(self, results, results[0].dtype, priority, shape)

    def _apply_rule(
        self, name: str, rule: Rule, dtype: torch.dtype, operands: list[Scalar], options: Any
    ) -> Scalar:
        result = None
        if dtype == torch.float64 and not self.builder.supports_float64:
            result = emulate_float64(self.builder, self._captures, name, operands)
        elif dtype == torch.float64:
            self.builder.require_float64(name)
        result = result or rule(self.builder, dtype, *operands, **options)
        if all([result is not x for x in operands]):
            result.reads_score = any([x.reads_score for x in operands])
            result.origin, result.operand_dtype, result.options = (name, operands), dtype, options
        return result

    def reduce_elements(
        self,
        name: str,
        rule: Rule,
        dtype: torch.dtype,
        x: TracedTensor,
        dims: Sequence[int],
        keeps_dims: bool,
        **options: Any,
    ) -> TracedTensor:
        if dtype == torch.float64:
            self.builder.require_float64(name)
        elements, results = x.get_elements(), []
        for offsets in list_reduced_offsets(x.sizes, dims):
            if not offsets:
                raise TypeError(f"the shape {x.sizes} has no elements")
            operands = [elements[offset] for offset in offsets]
            results.append(rule(self.builder, dtype, operands, **options))
            results[-1].reads_score = any([operand.reads_score for operand in operands])
            results[-1].origin = name, operands
        sizes = [
            1 if n in dims else size
            for n, size in enumerate(x.sizes)
            if keeps_dims or n not in dims
        ]
        return TracedTensor(self, results, dtype, x.scalar_priority, tuple(sizes))


def trace_mask_mod(function: Modifier, device: torch.device) -> tuple[str, dict[str, Tensor]]:
    """Returns a `keep` for any dtype and sizes, and its tensors. Python numbers are compiled in."""
    tracer = Tracer(device, torch.float32, None, supports_float64=False, passes_numbers=False)
    tracer.trace_mask_mods([function])
    keywords = tracer.build_keywords()
    return keywords["keep"], keywords["tensors"]
