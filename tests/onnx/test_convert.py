"""Models with standard Attention nodes, beyond the cases that the onnx package has."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
import reference
from models import assert_close, draw, model_of
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import attnc.onnx

Y = {"y": np.float32}
QKV = {"q": (2, 4, 5, 8), "k": (2, 2, 7, 8), "v": (2, 2, 7, 8)}


def attention(inputs="qkv", outputs=("y",), **attributes):
    return helper.make_node("Attention", list(inputs), outputs, **attributes)


def op_types(model):
    return [f"{node.domain}.{node.op_type}".lstrip(".") for node in model.graph.node]


@pytest.mark.parametrize("past", [0, 3, 150])
@pytest.mark.parametrize("new", [2, 9])
@pytest.mark.parametrize("left, right", [(-1, 0), (4, 0), (70, 2), (1, -1), (2**63 - 1, 2**63 - 1)])
def test_band_follows_the_past_and_a_short_mask_hides_the_rest(run, rng, past, new, left, right):
    fresh, old = (1, 2, new, 8), (1, 2, past, 8)
    inputs = draw(rng, q=(1, 2, 5, 8), k=fresh, v=fresh, mask=(5, past + new - 1), pk=old, pv=old)
    window = {"left_window_size": left, "right_window_size": right}
    (y,) = run(model_of([attention(inputs, **window)], inputs, Y), inputs)

    k, v = (np.concatenate([inputs["p" + name], inputs[name]], 2)[:, :, :-1] for name in "kv")
    ahead = np.arange(past + new - 1) - np.arange(5)[:, None] - past
    visible = ((left < 0) | (ahead >= -left)) & ((right < 0) | (ahead <= right))
    assert_close(
        y, reference.attention(inputs["q"], k, v, np.where(visible, inputs["mask"], -np.inf))
    )


@pytest.mark.parametrize("causal", [False, True])
def test_nothing_beyond_the_key_lengths_is_read(run, rng, causal):
    inputs = draw(rng, q=(3, 4, 2, 8), k=(3, 2, 90, 8), v=(3, 2, 90, 8))
    inputs["n"] = np.array([70, 0, 1])
    spec = {"causal": causal, "align": "bottom_right"}
    expected = []
    for q, k, v, length in zip(*inputs.values(), strict=True):
        expected.append(reference.attention(q, k[:, :length], v[:, :length], **spec))
        k[:, length:] = v[:, length:] = np.nan
    node = attention([*"qkv", "", "", "", "n"], is_causal=causal)
    assert_close(run(model_of([node], inputs, Y), inputs)[0], np.stack(expected))


def test_a_mask_of_one_column_is_padded_as_onnx_does(run, rng):
    inputs = draw(rng, **QKV, mask=(5, 1))
    model = model_of([attention(inputs)], inputs, Y)
    assert_close(run(model, inputs)[0], ReferenceEvaluator(model).run(None, inputs)[0])


@pytest.mark.parametrize("shape, stays", [((2, 1, 1, 7), []), ((2, 1, 5, 1), ["Expand"])])
def test_a_padding_mask_is_not_expanded(run, rng, shape, stays):
    inputs = draw(rng, **QKV, mask=shape)
    full = numpy_helper.from_array(np.array([2, 4, 5, 7]), "full")
    nodes = [helper.make_node("Expand", ["mask", "full"], ["m"]), attention("qkvm")]
    model = model_of(nodes, inputs, Y, initializer=[full])
    assert op_types(attnc.onnx.convert(model)) == [*stays, "attnc.Attention"]
    assert_close(run(model, inputs)[0], reference.attention(**inputs))


def test_nodes_in_branches_and_functions(run, rng):
    inputs = draw(rng, **QKV)
    inner = attention()
    inner.attribute.append(helper.make_attribute_ref("scale", onnx.AttributeProto.FLOAT))
    opsets = [helper.make_opsetid("", 25)]
    function = helper.make_function("local", "Layer", "qkv", "y", [inner], opsets, ["scale"])
    branches = {
        "then_branch": helper.make_node("Layer", "qkv", "a", domain="local", scale=0.5),
        "else_branch": attention(outputs="b"),
    }
    graphs = {
        key: model_of([n], {}, {n.output[0]: np.float32}).graph for key, n in branches.items()
    }
    choose = helper.make_node("If", ["first"], ["y"], **graphs)
    model = model_of([choose], {**inputs, "first": np.array(True)}, Y)
    model.functions.append(function)
    model.opset_import.append(helper.make_opsetid("local", 1))
    for first, scale in (True, 0.5), (False, None):
        (y,) = run(model, {**inputs, "first": np.array(first)})
        assert_close(y, reference.attention(**inputs, scale=scale))


@pytest.mark.parametrize("weights_apart", [False, True])
def test_loads_a_file_from_another_folder(run, rng, tmp_path, weights_apart):
    arrays = draw(rng, **QKV)
    inputs = {"q": arrays["q"]}
    weights = [numpy_helper.from_array(arrays[name], name) for name in "kv"]
    model = model_of([attention()], inputs, Y, initializer=weights)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=weights_apart, size_threshold=0)
    assert_close(run(tmp_path / "m.onnx", inputs)[0], reference.attention(**arrays))


def test_leaves_its_argument_alone_and_gives_a_valid_model(rng):
    inputs = draw(rng, q=(1, 3, 16), k=(1, 3, 8), v=(1, 3, 8), pk=(1, 1, 2, 8), pv=(1, 1, 2, 8))
    node = attention([*"qkv", "", "pk", "pv"], "yab", q_num_heads=2, kv_num_heads=1)
    model = model_of([node], inputs, dict.fromkeys("yab", np.float32))
    before = model.SerializeToString()
    converted = attnc.onnx.convert(model)
    assert model.SerializeToString() == before
    onnx.checker.check_model(converted, full_check=True)
    assert attnc.onnx.convert(converted).graph.node == converted.graph.node


@pytest.mark.parametrize(
    "change, reason",
    [
        ({"outputs": ["y", "", "", "scores"]}, "qk_matmul_output is used"),
        ({"novelty": 1}, "attribute novelty is unknown"),
        ({"softmax_precision": onnx.TensorProto.FLOAT16}, "softmax_precision is FLOAT16"),
        ({"v": np.zeros(QKV["v"], np.float16)}, "V is FLOAT16"),
        ({"mask": np.zeros((5, 7), np.int32)}, "attn_mask is INT32"),
        ({"v": np.zeros((2, 2, 7, 2000), np.float32)}, "v_head_dim is 2000"),
    ],
)
def test_says_why_a_node_stays(rng, change, reason):
    arrays = {name: value for name, value in change.items() if isinstance(value, np.ndarray)}
    inputs = draw(rng, **QKV) | arrays
    node = attention(inputs, name="mine", **{k: change[k] for k in change.keys() - arrays.keys()})
    model = model_of([node], inputs, dict.fromkeys(filter(None, node.output), np.float32))
    with pytest.warns(UserWarning, match=f"'mine'.*{reason}"):
        assert op_types(attnc.onnx.convert(model)) == ["Attention"]


@pytest.mark.parametrize(
    "shapes, attributes, message",
    [
        ({"v": (2, 2, 6, 8)}, {}, "v has kv_len 6, but k has 7"),
        ({"mask": (5, 8)}, {}, "attn_mask has 8 columns, but there are 7 keys"),
        ({"mask": (4, 7)}, {}, "must broadcast"),
        ({"q": (2, 5, 32)}, {"q_num_heads": 3}, "q_num_heads is 3, but must divide"),
        ({"q": (2, 5, 32)}, {}, "q_num_heads is 0"),
        ({"q": (5, 8)}, {}, "Q has 2 dims"),
        ({}, {"left_window_size": -2}, "left_window_size is -2"),
    ],
)
def test_errors(run, rng, shapes, attributes, message):
    inputs = draw(rng, **QKV | shapes)
    with pytest.raises(Exception, match=message):
        run(model_of([attention(inputs, domain="attnc", **attributes)], inputs, Y), inputs)


@pytest.mark.parametrize("batch, queries, keys", [(0, 5, 7), (2, 0, 7), (2, 5, 0)])
def test_empty_tensors(run, rng, batch, queries, keys):
    inputs = draw(rng, q=(batch, queries, 16), k=(batch, keys, 16), v=(batch, keys, 16))
    model = model_of([attention(q_num_heads=2, kv_num_heads=2)], inputs, Y)
    (y,) = run(model, inputs, launches=int(keys == 0))
    np.testing.assert_array_equal(y, np.zeros_like(inputs["q"]), strict=True)


@pytest.mark.parametrize("undeclared", ["", "kv", "qkv"])
@pytest.mark.parametrize("rank", [3, 4])
@pytest.mark.parametrize("batch, new, past", [(2, 3, 4), (2, 0, 4), (2, 3, 0), (0, 3, 4)])
def test_present_keys_for_any_length_and_declaration(run, rng, batch, new, past, rank, undeclared):
    fresh, old = (batch, 2, new, 8), (batch, 2, past, 8)
    arrays = draw(rng, q=(batch, 4, 5, 8), k=fresh, v=fresh, pk=old, pv=old)
    k, v = (np.concatenate([arrays["p" + name], arrays[name]], 2) for name in "kv")

    def merge_heads(x):
        batch, heads, length, dim = x.shape
        return x if rank == 4 else x.swapaxes(1, 2).reshape(batch, length, heads * dim)

    inputs = arrays | {name: merge_heads(arrays[name]) for name in "qkv"}
    node = attention([*"qkv", "", "pk", "pv"], "yab", q_num_heads=4, kv_num_heads=2)
    model = model_of([node], inputs, dict.fromkeys("yab", np.float32), opset=23)
    for value in model.graph.input:
        if value.name in undeclared:
            value.type.tensor_type.ClearField("shape")
    y, present_key, present_value = run(model, inputs, launches=int(batch > 0))
    assert_close(y, merge_heads(reference.attention(arrays["q"], k, v)))
    np.testing.assert_array_equal(present_key, k, strict=True)
    np.testing.assert_array_equal(present_value, v, strict=True)


@pytest.mark.parametrize("precision", ["FLOAT16", "FLOAT", "DOUBLE"])
def test_softmax_precision_of_at_least_the_input_type_is_converted(run, rng, precision):
    inputs = draw(rng, np.float16, **QKV, mask=(5, 7))
    node = attention(inputs, softmax_precision=getattr(onnx.TensorProto, precision))
    model = model_of([node], inputs, {"y": np.float16})
    assert_close(run(model, inputs)[0], reference.attention(**inputs))


def test_double_softmax_keeps_scores_that_float32_would_absorb(run, rng):
    inputs = draw(rng, **QKV)
    expected = reference.attention(**inputs)
    inputs["mask"] = np.full((5, 7), 2.0**24, np.float32)
    node = attention(inputs, softmax_precision=onnx.TensorProto.DOUBLE)
    assert_close(run(model_of([node], inputs, Y), inputs)[0], expected)


def test_session_takes_a_serialized_model(run, rng):
    inputs = draw(rng, **QKV)
    serialized = model_of([attention()], inputs, Y).SerializeToString()
    assert_close(run(serialized, inputs)[0], reference.attention(**inputs))


def test_takes_the_threads_of_the_session_and_serves_several_callers(rng):
    inputs = draw(rng, **dict.fromkeys("qkv", (1, 4, 256, 8)))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    model = model_of([attention()], inputs, Y)
    session = attnc.onnx.session(model, options, providers=["CPUExecutionProvider"])
    threads = set(os.listdir("/proc/self/task"))
    attnc.set_threads(7)  # A pool of attnc's own would have to start now.
    try:
        (first,) = session.run(None, inputs)
        assert set(os.listdir("/proc/self/task")) <= threads
    finally:
        attnc.set_threads(0)
    assert_close(first, reference.attention(**inputs))
    with ThreadPoolExecutor(4) as callers:
        for (y,) in callers.map(lambda _: session.run(None, inputs), range(12)):
            np.testing.assert_array_equal(y, first)
