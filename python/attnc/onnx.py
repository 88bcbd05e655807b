"""Runs the attention of ONNX models through attnc, in ONNX Runtime. See docs/onnx.md."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir
from onnx_ir.passes import common as passes

import attnc

__all__ = ["convert", "library_path", "session"]

DOMAIN = "attnc"

# The standard op's attributes up to opset 25. A newer attribute could change the result.
_KNOWN_ATTRIBUTES = {
    "is_causal",
    "kv_num_heads",
    "left_window_size",
    "q_num_heads",
    "qk_matmul_output_mode",
    "right_window_size",
    "scale",
    "softcap",
    "softmax_precision",
}


def library_path() -> str:
    """Returns the path to pass to `SessionOptions.register_custom_ops_library`."""
    path = Path(__file__).parent / "lib" / "libattnc_onnxruntime.so"
    if not path.exists():
        raise FileNotFoundError(
            f"{path} is missing: attnc was built without ONNX Runtime's headers. See docs/onnx.md"
        )
    return str(path)


def convert(model: onnx.ModelProto) -> onnx.ModelProto:
    """Returns a copy of `model` in which attnc's op replaces each standard `Attention` node.

    An unsupported node is left unchanged, with a warning that gives the reason.
    """
    graph = ir.serde.deserialize_model(model)
    if any(_is_attention(node) for body in graph.functions.values() for node in body.all_nodes()):
        passes.InlinePass()(graph)
    # Shape inference cannot pass through a custom op, so the model must store the shapes.
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(graph)
    for node in filter(_is_attention, list(graph.graph.all_nodes())):
        if reason := _get_unsupported_reason(node):
            warnings.warn(f"attnc leaves node {node.name!r} as it is: {reason}", stacklevel=2)
        else:
            _replace_attention_node(node)
            graph.opset_imports[DOMAIN] = 1
    return ir.serde.serialize_model(graph)


def session(
    model: onnx.ModelProto | bytes | str | os.PathLike[str], options: Any = None, **keywords: Any
) -> Any:
    """Creates an `onnxruntime.InferenceSession` of the converted model, with attnc's ops.

    `options` is a `SessionOptions` for this session alone, and is modified. `keywords`, such as
    `providers`, go to ONNX Runtime.
    """
    import onnxruntime

    options = options or onnxruntime.SessionOptions()
    options.register_custom_ops_library(library_path())
    if isinstance(model, bytes):
        model = onnx.load_model_from_string(model)
    elif not isinstance(model, onnx.ModelProto):
        # External weights are not loaded, so protobuf's size limit does not apply to them.
        model_directory = str(Path(model).absolute().parent)
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", model_directory
        )
        model = onnx.load(model, load_external_data=False)
    return onnxruntime.InferenceSession(convert(model).SerializeToString(), options, **keywords)


def _is_attention(node: ir.Node) -> bool:
    return node.domain == "" and node.op_type == "Attention"


def _is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _get_inputs(node: ir.Node) -> list[Any]:
    """Q, K, V, attn_mask, past_key, past_value and nonpad_kv_seqlen, with None for absent ones."""
    return [*node.inputs, *[None] * (7 - len(node.inputs))]


def _get_head_dim(value: ir.Value, heads: int) -> int | None:
    if not value.shape or not isinstance(last_dim_size := value.shape[-1], int):
        return None
    return last_dim_size // max(heads, 1) if len(value.shape) == 3 else last_dim_size


def _get_unsupported_reason(node: ir.Node) -> str:
    q, _, v, mask, *_ = _get_inputs(node)
    if unknown := node.attributes.keys() - _KNOWN_ATTRIBUTES:
        return f"its attribute {min(unknown)} is unknown"
    if any(map(_is_used, node.outputs[3:])):
        return "its qk_matmul_output is used, and attnc never stores the scores"
    if q.dtype and v.dtype and q.dtype != v.dtype:
        return f"Q is {q.dtype}, but V is {v.dtype}"
    if mask and q.dtype and mask.dtype not in (None, ir.DataType.BOOL, ir.DataType.FLOAT, q.dtype):
        return f"Q is {q.dtype}, but attn_mask is {mask.dtype}"
    if (precision := node.attributes.get_int("softmax_precision")) is not None:
        # Q's own type is the default, and attnc computes that in at least float32.
        supported = {q.dtype, ir.DataType.DOUBLE}
        if q.dtype != ir.DataType.DOUBLE:
            supported.add(ir.DataType.FLOAT)
        if q.dtype is None or precision not in supported:
            name = onnx.TensorProto.DataType.Name(precision)
            return f"its softmax_precision is {name}, but Q is {q.dtype or 'of unknown type'}"
    head_dims = {
        "head_dim": _get_head_dim(q, node.attributes.get_int("q_num_heads", 0)),
        "v_head_dim": _get_head_dim(v, node.attributes.get_int("kv_num_heads", 0)),
    }
    return attnc.supports(head_dims, "cpu").reason


def _strip_expand(mask: ir.Value | None) -> ir.Value | None:
    """Bypasses an `Expand` that repeats a padding mask for each query, in quadratic memory."""
    expand = mask and mask.producer()
    if not (mask and expand and (expand.domain, expand.op_type) == ("", "Expand")):
        return mask
    source = expand.inputs[0]
    if not (source and source.shape and mask.shape) or source.shape.is_unknown_dim(-1):
        return mask
    # ONNX pads a mask's last dim, and broadcasts only the others.
    return source if source.shape[-1] == mask.shape[-1] else mask


def _remove_if_unused(value: ir.Value | None) -> None:
    if value and (node := value.producer()) and node.graph and not _is_used(value):
        node.graph.remove(node, safe=True)


def _split_heads(
    add: Callable[..., ir.Value], tensor: ir.Value, head_count: int, has_rank_3: bool
) -> ir.Value:
    """Returns `tensor` as (batch, heads, length, dim). It may be (batch, length, heads * dim).

    Every size is explicit, since `Reshape` cannot infer a -1 for an empty tensor.
    """

    def add_constant(value: int) -> ir.Value:
        return add("Constant", value_ints=[value])

    def add_reshape(value: ir.Value, *sizes: ir.Value) -> ir.Value:
        return add("Reshape", value, add("Concat", *sizes, axis=0), allowzero=1)

    heads = add_constant(head_count)
    batch, length = add("Shape", tensor, end=1), add("Shape", tensor, start=-2, end=-1)
    last_size = add("Shape", tensor, start=-1)
    if has_rank_3:
        split = add_reshape(tensor, batch, length, heads, add("Div", last_size, heads))
        return add("Transpose", split, perm=[0, 2, 1, 3])
    # The rank is known only at run time. The heads are in one of two dims, and the other is 1.
    is_merged = add("Equal", add("Shape", add("Shape", tensor)), add_constant(3))
    inner_heads = add("Where", is_merged, heads, add_constant(1))
    outer_heads, head_dim = add("Div", heads, inner_heads), add("Div", last_size, inner_heads)
    split = add_reshape(tensor, batch, outer_heads, length, inner_heads, head_dim)
    transposed = add("Transpose", split, perm=[0, 1, 3, 2, 4])
    return add_reshape(transposed, batch, heads, length, head_dim)


def _replace_attention_node(node: ir.Node) -> None:
    """Replaces `node` with attnc's op, and with `Concat` nodes that append to the KV cache."""
    q, k, v, mask, past_key, past_value, key_lengths = _get_inputs(node)
    tape = ir.tape.Tape()

    def add(op_type: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        result = tape.op(op_type, inputs, attributes)
        result.name = f"{node.outputs[0].name}/attnc_{len(tape.nodes)}"
        return result

    ranks = [len(x.shape) for x in (q, k, v) if x.shape is not None]  # All three have one rank.

    def build_present(new: ir.Value, past: ir.Value | None) -> ir.Value:
        head_count = node.attributes.get_int("kv_num_heads")
        if head_count and 4 not in ranks:
            new = _split_heads(add, new, head_count, has_rank_3=bool(ranks))
        return add("Concat", past, new, axis=2) if past else add("Identity", new)

    presents = []
    if past_key or any(map(_is_used, node.outputs[1:3])):
        k, v = presents = [build_present(k, past_key), build_present(v, past_value)]
    past_length = past_key and add("Shape", past_key, start=2, end=3)
    key_lengths = key_lengths and add("Cast", key_lengths, to=ir.DataType.INT32.value)
    compact_mask = _strip_expand(mask)
    inputs: list[Any] = [q, k, v, compact_mask, past_length, key_lengths]
    double = ir.DataType.DOUBLE
    needs_cast = node.attributes.get_int("softmax_precision") == double and q.dtype != double
    if needs_cast:  # attnc's softmax is in float64 only for float64 inputs.
        float_count = 4 if mask and mask.dtype == q.dtype else 3
        inputs[:float_count] = (add("Cast", x, to=double.value) for x in inputs[:float_count])
    y = tape.op("Attention", inputs, dict(node.attributes), domain=DOMAIN, name=node.name)
    if needs_cast:
        y.name, y.dtype = f"{node.outputs[0].name}/attnc_double", double
        y = add("Cast", y, to=q.dtype.value)

    assert node.graph is not None
    pairs = [pair for pair in zip(node.outputs, [y, *presents], strict=False) if pair[0].name]
    old, new = zip(*pairs, strict=True)
    ir.convenience.replace_nodes_and_values(node.graph, node, [node], tape.nodes, old, new)
    if compact_mask is not mask:
        _remove_if_unused(mask)
