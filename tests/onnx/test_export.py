"""torch.onnx.export of models that call attnc."""

import functools
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import reference
import torch
import transformers
from ml_dtypes import bfloat16
from models import assert_close, draw
from torch.fx.experimental.proxy_tensor import make_fx

import attnc.onnx
import attnc.torch
import attnc.transformers
from attnc.torch import attention, flex_attention
from attnc.torch import scaled_dot_product_attention as sdpa

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:.*axis name")

QKV = {"q": (2, 4, 5, 8), "k": (2, 2, 7, 8), "v": (2, 2, 7, 8)}


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def tensors_of(inputs):
    return tuple(map(torch.from_numpy, inputs.values()))


def exported(function, inputs, opset=23, dynamic=None):
    model = torch.onnx.export(
        Calls(function).eval(),
        tensors_of(inputs),
        input_names=list(inputs),
        opset_version=opset,
        dynamic_shapes=dynamic and {"inputs": dynamic},
        verbose=False,
    ).model_proto
    onnx.checker.check_model(model)
    return model


def attention_nodes(model):
    nodes = model.graph.node
    return [
        n.op_type for n in nodes if n.domain == "attnc" or n.op_type in ("Attention", "Softmax")
    ]


def run_stock(model, inputs):
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), providers=["CPUExecutionProvider"]
    )
    return session.run(None, inputs)


def masked_inputs(rng):
    keep = rng.random((2, 1, 5, 7)) < 0.7
    keep[:, :, 3] = False
    bias = np.where(keep, rng.standard_normal(keep.shape), -np.inf).astype(np.float32)
    return draw(rng, **QKV) | {"keep": keep, "bias": bias}


def test_writes_the_standard_node_where_it_can(run, rng):
    def calls(q, k, v, keep, bias):
        return (
            sdpa(q, k, v, keep, enable_gqa=True),
            sdpa(q, k, v, bias, is_causal=True, scale=0.3, enable_gqa=True),
            sdpa(q, k, v, keep[0, 0, 0], enable_gqa=True),
            sdpa(q[0, 0], k[0, 0], v[0, 0]),
            attention(q, k, v, softcap=0.5),
            attention(q[0], k[0], v[0], mask=bias[0]),
        )

    inputs = masked_inputs(rng)
    model = exported(calls, inputs)
    assert attention_nodes(model) == ["Attention"] * 6
    assert "attnc" not in {node.domain for node in model.graph.node}
    for results in run(model, inputs, launches=6), run_stock(model, inputs):
        for actual, expected in zip(results, calls(*tensors_of(inputs)), strict=True):
            assert_close(actual, expected.numpy())
        assert not results[0][:, :, 3].any() and not results[1][:, :, 3].any()


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_standard_node_has_attncs_result_at_the_edges(run, rng, dtype):
    """Empty rows, rows of the lowest finite bias, and one causal query: runtimes differ there."""

    def calls(q, k, v, keep, bias):
        attend = functools.partial(sdpa, q, k, v, enable_gqa=True)
        return [
            attend(mask, is_causal=is_causal)
            for mask in (None, keep, bias, keep[:, :, :1])
            for is_causal in (False, True)
        ]

    def make_inputs(q_len, kv_len):
        shapes = {"q": (2, 4, q_len, 8), "k": (2, 2, kv_len, 8), "v": (2, 2, kv_len, 8)}
        keep = rng.random((2, 1, q_len, kv_len)) < 0.7
        keep[0, :, 0] = keep[1, :, :, :2] = False
        bias = np.where(keep, 0, -np.inf).astype(dtype)
        if dtype == np.float32:  # In float16 the scores are rounded, not absorbed.
            bias[0, :, -1] = np.finfo(dtype).min
        return draw(rng, dtype, **shapes) | {"keep": keep, "bias": bias}

    queries, keys = {2: "q_len"}, {2: "kv_len"}
    dynamic = queries, keys, keys, *[queries | {3: "kv_len"}] * 2
    model = exported(calls, make_inputs(5, 7), dynamic=dynamic)
    assert attention_nodes(model) == ["Attention"] * 8
    for inputs in make_inputs(5, 7), make_inputs(1, 7), make_inputs(6, 3):
        expected = calls(*tensors_of(inputs))
        for results in run(model, inputs, launches=8), run_stock(model, inputs):
            for actual, expected_out in zip(results, expected, strict=True):
                assert_close(actual, expected_out.numpy())


def test_bfloat16_with_masks_runs_on_the_cpu_provider(run, rng):
    def calls(q, k, v, keep, bias):
        q, k, v, bias = (x.bfloat16() for x in (q, k, v, bias))
        return [sdpa(q, k, v, m, is_causal=True, enable_gqa=True).float() for m in (keep, bias)]

    inputs = masked_inputs(rng)
    results = run(exported(calls, inputs), inputs, launches=2)
    for actual, expected in zip(results, calls(*tensors_of(inputs)), strict=True):
        assert_close(actual.astype(bfloat16), expected.numpy())


def test_writes_its_own_node_for_the_rest(run, rng):
    def calls(q, k, v, keep, bias):
        return (
            attention(q, k, v, causal=True, align="bottom_right"),
            attention(q, k, v, mask=keep, softcap=0.5),
            attention(q, k, v, causal=True, align="top_left", softcap=0.5),
            sdpa(q, k, v, scale=-0.5, enable_gqa=True),
            sdpa(q, k, v, scale=0.0, enable_gqa=True),
            sdpa(q, k, v, keep[..., :1], enable_gqa=True),
            attention(q, k, v, window=(2, 1), align="top_left", dropout=0.5, seed=3),
            attention(q, k, v, sinks=q[0, :, 0, 0], kv_lens=keep[:, 0, 0].sum(-1)),
            flex_attention(q, k, v, lambda s, b, h, i, j: s + k[0, 0, j, h], enable_gqa=True),
            *attention(q, k, v, mask=bias.clamp(min=-9), return_lse=True),
        )

    inputs = masked_inputs(rng)
    model = exported(calls, inputs)
    assert attention_nodes(model) == ["Forward"] * 10
    results = run(model, inputs, launches=10)
    for actual, expected in zip(results, calls(*tensors_of(inputs)), strict=True):
        assert_close(actual, expected.numpy())


@pytest.mark.parametrize("opset, op_type", [(None, "Forward"), (23, "Attention")])
def test_a_trainable_layer_with_dynamic_sizes_and_padding(run, rng, opset, op_type):
    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = torch.nn.Linear(16, 48)

        def forward(self, x, padding):
            q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
            out = sdpa(q, k, v, padding[:, None, None], is_causal=True)
            return out.transpose(1, 2).flatten(2)

    def sample(batch, length):
        return draw(rng, x=(batch, length, 16)) | {"padding": rng.random((batch, length)) < 0.7}

    layer = Layer()
    sizes = {0: "batch", 1: "length"}
    model = exported(layer, sample(2, 5), opset, dynamic=(sizes, sizes))
    assert attention_nodes(model) == [op_type]
    assert "Expand" not in {node.op_type for node in attnc.onnx.convert(model).graph.node}
    for inputs in sample(3, 70), sample(1, 1):
        assert_close(run(model, inputs)[0], layer(*tensors_of(inputs)).detach().numpy())


def test_a_transformers_model_keeps_its_padding_compact(run, rng):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 50, "num_hidden_layers": 1}
    config = transformers.BertConfig(**sizes, num_attention_heads=4)
    bert = transformers.AutoModel.from_config(config, attn_implementation="sdpa").eval()

    def sample(length):
        padding = np.arange(length) < np.array([[length], [3]])
        return {"tokens": rng.integers(50, size=padding.shape), "padding": padding.astype(np.int64)}

    inputs = sample(20)
    expected = bert(*tensors_of(inputs)).last_hidden_state.detach().numpy()
    bert.set_attn_implementation("attnc")
    model = attnc.onnx.convert(exported(bert, sample(9), dynamic=({1: "length"},) * 2))
    (mask,) = (node.input[3] for node in model.graph.node if node.domain == "attnc")
    (shape,) = (x.type.tensor_type.shape for x in model.graph.value_info if x.name == mask)
    assert [dim.dim_value or dim.dim_param for dim in shape.dim] == [2, 1, 1, "length"]
    assert_close(run(model, inputs)[0], expected)


def test_a_training_step_has_one_dropout_mask_for_both_directions(run, rng):
    def step(q, k, v, bias, d_out):
        leaves = [x.detach().requires_grad_() for x in (q, k, v, bias)]
        out = sdpa(*leaves, dropout_p=0.5, enable_gqa=True)
        return out.detach(), *torch.autograd.grad(out, leaves, d_out)

    inputs = draw(rng, **QKV, mask=(4, 5, 7), d_out=QKV["q"])
    model = exported(make_fx(step)(*tensors_of(inputs)), inputs)
    assert attention_nodes(model) == ["RandomState", "Forward", "Backward"]
    (forward,) = (node for node in model.graph.node if node.op_type == "Forward")
    model.graph.output.add(name=forward.input[-1])
    out, *gradients, (seed, offset) = run(model, inputs, launches=2)

    assert run(model, inputs, launches=2)[-1][0] != seed
    spec = {"dropout": 0.5, "seed": int(seed), "offset": int(offset)}
    assert_close(out, reference.attention(*list(inputs.values())[:4], **spec))
    expected = reference.gradients(**inputs, **spec).values()
    for actual, gradient in zip(gradients, expected, strict=True):
        assert_close(actual, gradient, slack=2)


def test_two_calls_with_dropout_draw_apart(run, rng):
    def calls(q, k, v):
        return [sdpa(q, k, v, dropout_p=0.5, enable_gqa=True) for _ in range(2)]

    inputs = draw(rng, **QKV)
    first, second = run(exported(calls, inputs), inputs, launches=2)
    assert (first != second).mean() > 0.9


def test_a_model_exported_under_enable(run, rng):
    def call(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    inputs = draw(rng, **QKV)
    with attnc.torch.enable():
        model = exported(call, inputs)
    assert attention_nodes(model) == ["Attention"]
    assert_close(run(model, inputs)[0], reference.attention(**inputs))


def test_rules_load_with_the_part_of_torch_that_needs_them():
    code = """
import sys, attnc.torch
assert not {"onnx", "onnxscript", "torch.distributed.tensor"} & sys.modules.keys()
import torch.distributed.tensor
assert torch.distributed.tensor.DTensor in attnc.torch._routing.SUBCLASSES
"""
    subprocess.run([sys.executable, "-c", code], check=True)
