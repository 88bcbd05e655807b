"""The ONNX nodes that `torch.onnx.export` writes for attnc's ops. See docs/onnx.md."""

import json
import math
from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch.onnx._internal.exporter import _core as exporter
from torch.onnx._internal.exporter._torchlib._torchlib_registry import onnx_impl

from attnc.torch._ops import backward_op, forward_op

_FIRST_OPSET_WITH_ATTENTION = 23
# The keys that the standard op has too, and those that cannot change the forward's result.
_STANDARD_KEYS = {"scale", "softcap", "causal", "align", "mask", "deterministic", "seed", "dtype"}


def _add(op_type: str, inputs: Sequence[Any], attributes: Any = None, **keywords: Any) -> Any:
    """Gives the new node's outputs."""
    node = ir.node(op_type, inputs, attributes, **keywords)
    exporter.current_tracer.nodes.append(node)
    return node.outputs


def _constant(*values: int) -> Any:
    return _add("Constant", [], {"value_ints": values})[0]


def _own_node(
    op_type: str,
    fixed: Sequence[Any],
    named: Sequence[tuple[str, Any]],
    outputs: int,
    **attributes: str,
) -> list[Any]:
    attributes["names"] = ",".join(name for name, value in named if value is not None)
    inputs = [*fixed, *(value for _, value in named if value is not None)]
    return [*_add(op_type, inputs, attributes, domain="attnc", version=1, num_outputs=outputs)]


def _absent(q: Any) -> Any:
    return _add("Constant", [], {"value": ir.tensor([], dtype=q.dtype)})[0]


def _state(random: Any) -> Any:
    """Replaces torch's draw, which becomes an op that ONNX Runtime lacks from opset 22 on."""
    producer = random and random.producer()
    if not producer or producer.meta["node"].target != torch.ops.aten.randint.default:
        return random
    if "attnc" not in random.meta:
        # The attribute keeps the exporter from merging the draws, as it would equal nodes.
        (state,) = _add("RandomState", [], {"draw": random.name}, domain="attnc", version=1)
        state.dtype, state.shape = random.dtype, random.shape
        random.meta["attnc"] = state
    return random.meta["attnc"]


def _forward_node(*arguments: Any) -> list[Any]:
    q, k, v, mask, random, spec, names, tensors, *wanted = arguments
    named = [("mask", mask), ("random", _state(random)), *zip(names, tensors, strict=True)]
    count = 3 if wanted[1] else 1 + wanted[0]
    out, *others = _own_node("Forward", (q, k, v), named, count, spec=spec)
    return [out, *(others[index] if wants else _absent(q) for index, wants in enumerate(wanted))]


def _is_standard(q: Any, k: Any, mask: Any, keys: dict[str, Any]) -> bool:
    queries, length = q.shape[-2], k.shape[-2]
    scale = keys.get("scale", 1)
    # The op takes the square root of a float32 scale, and pads a mask of one column. ONNX Runtime
    # before 1.28 applies softcap after the mask, which makes masked keys visible.
    return (
        keys.keys() <= _STANDARD_KEYS
        and scale > 0
        and not ("softcap" in keys and (mask is not None or "causal" in keys))
        and (q.dtype != ir.DataType.DOUBLE or not keys.keys() & {"scale", "softcap"})
        and (keys.get("align") != "bottom_right" or queries == length)
        and (mask is None or mask.dtype in (ir.DataType.BOOL, q.dtype))
        and (mask is None or (len(mask.shape) > 0 and (mask.shape[-1] != 1 or length == 1)))
    )


def _add_value(op_type: str, *inputs: Any, **attributes: Any) -> Any:
    return _add(op_type, inputs, attributes)[0]


def _add_scalar(value: float, dtype: ir.DataType) -> Any:
    return _add_value("Constant", value=ir.tensor(value, dtype=dtype))


def _add_size(tensor: Any, dim: int) -> Any:
    """Of shape (1). `dim` is negative."""
    return _add_value("Shape", tensor, start=dim, **({"end": dim + 1} if dim < -1 else {}))


def _add_range(size: Any) -> Any:
    end = _add_value("Cast", _add_value("Squeeze", size), to=ir.DataType.INT32.value)
    start, step = (_add_scalar(value, ir.DataType.INT32) for value in (0, 1))
    return _add_value("Range", start, end, step)


def _apply_elementwise(function: Callable[[Any, Any], Any], tensor: Any, dtype: Any) -> Any:
    """Calls `function(tensor, dtype)`, in float32 for bfloat16, which ONNX Runtime's ops lack."""
    if dtype != ir.DataType.BFLOAT16:
        return function(tensor, dtype)
    result = function(_add_value("Cast", tensor, to=ir.DataType.FLOAT.value), ir.DataType.FLOAT)
    return _add_value("Cast", result, to=dtype.value)


def _add_row_has_key(mask: Any, q: Any, is_causal: bool) -> Any:
    """Whether each query has a visible key. It broadcasts to the output."""
    visible = mask
    if mask.dtype != ir.DataType.BOOL:
        if mask.dtype == ir.DataType.BFLOAT16:
            mask = _add_value("Cast", mask, to=ir.DataType.FLOAT.value)
        visible = _add_value("Not", _add_value("IsInf", mask, detect_positive=0))
    if not is_causal:
        flags = _add_value("Cast", visible, to=ir.DataType.UINT8.value)
        has_key = _add_value("ReduceMax", flags, _constant(-1))
        return _add_value("Cast", has_key, to=ir.DataType.BOOL.value)
    no_key = _add_scalar(2**31 - 1, ir.DataType.INT32)
    positions = _add_value("Where", visible, _add_range(_add_size(mask, -1)), no_key)
    first_key = _add_value("ReduceMin", positions, _constant(-1))
    queries = _add_value("Unsqueeze", _add_range(_add_size(q, -2)), _constant(-1))
    return _add_value("LessOrEqual", first_key, queries)


def _replace_lowest_value(mask: Any) -> Any:
    """ONNX Runtime reads the lowest finite value as -inf. The next one absorbs scores as well."""
    info = torch.finfo(getattr(torch, mask.dtype.numpy().name))
    next_value = info.min + 2.0 ** (math.frexp(info.max)[1] - 1) * info.eps

    def replace(values: Any, dtype: Any) -> Any:
        is_lowest = _add_value("Equal", values, _add_scalar(info.min, dtype))
        return _add_value("Where", is_lowest, _add_scalar(next_value, dtype), values)

    return _apply_elementwise(replace, mask, mask.dtype)


def _add_standard_attention(q: Any, k: Any, v: Any, mask: Any, keys: dict[str, Any]) -> Any:
    """The node, with the ops around it that make every release of ONNX Runtime agree on it."""
    is_causal = keys.get("causal", False)
    attributes = {key: float(keys[key]) for key in keys.keys() & {"scale", "softcap"}}
    rank, q_len, kv_len = len(q.shape), q.shape[-2], k.shape[-2]
    # Before 1.28 a single query ignores is_causal. No query sees the keys beyond q_len anyway.
    slices_keys = is_causal and q_len != kv_len and (q_len == 1 or not isinstance(q_len, int))

    def slice_keys(tensor: Any, dim: int) -> Any:
        if not slices_keys:
            return tensor
        return _add_value("Slice", tensor, _constant(0), _add_size(q, -2), _constant(dim))

    inputs = [q, slice_keys(k, -2), slice_keys(v, -2)]
    if rank < 4:
        inputs = [_add_value("Unsqueeze", x, _constant(*range(4 - rank))) for x in inputs]
    if mask is not None:
        bias = slice_keys(
            mask if mask.dtype == ir.DataType.BOOL else _replace_lowest_value(mask), -1
        )
        shape = [*mask.shape[:-1], f"{mask.name}_keys" if slices_keys else mask.shape[-1]]
        bias.dtype, bias.shape = mask.dtype, ir.Shape(shape)
        inputs.append(_expand_to_queries(bias, q))
    out = _add_value("Attention", *inputs, is_causal=int(is_causal), **attributes)
    if rank < 4:
        out = _add_value("Squeeze", out, _constant(*range(4 - rank)))
    if mask is None:
        return out
    # Before 1.28 a row with no visible key is NaN, or the mean of V.
    has_key = _add_row_has_key(mask, q, is_causal)
    return _apply_elementwise(
        lambda x, dtype: _add_value("Where", has_key, x, _add_scalar(0, dtype)), out, q.dtype
    )


def _expand_to_queries(mask: Any, q: Any) -> Any:
    """ONNX Runtime's own kernel needs a row for each query. `attnc.onnx.convert` undoes this."""
    if len(mask.shape) > 1 and (mask.shape[-2] != 1 or q.shape[-2] == 1):
        return mask
    rows = _add_value("Expand", mask, _add_value("Concat", _add_size(q, -2), _constant(1), axis=0))
    rows.dtype, rows.shape = mask.dtype, ir.Shape([*mask.shape[:-2], q.shape[-2], mask.shape[-1]])
    return rows


def _standard_node_if_possible(*arguments: Any) -> list[Any]:
    q, k, v, mask, _, spec, names, _, lse, statistics = arguments
    keys = json.loads(spec)
    if names or lse or statistics or not _is_standard(q, k, mask, keys):
        return _forward_node(*arguments)
    return [_add_standard_attention(q, k, v, mask, keys), _absent(q), _absent(q)]


def _backward_node(*arguments: Any) -> list[Any]:
    q, k, v, mask, random, spec, names, tensors, out, statistics, d_out, d_lse, wrt = arguments
    named = [("mask", mask), ("random", _state(random)), ("d_lse", d_lse)]
    named += zip(names, tensors, strict=True)
    fixed = q, k, v, out, statistics, d_out
    return _own_node("Backward", fixed, named, len(wrt), spec=spec, wrt=",".join(wrt))


onnx_impl(forward_op, no_compile=True)(_forward_node)
onnx_impl(forward_op, no_compile=True, opset_introduced=_FIRST_OPSET_WITH_ATTENTION)(
    _standard_node_if_possible
)
onnx_impl(backward_op, no_compile=True)(_backward_node)
