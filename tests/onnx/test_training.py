"""attnc::Forward and attnc::Backward, against the float64 reference."""

import json

import numpy as np
import pytest
import reference
from models import assert_close, draw, model_of
from onnx import helper

SHAPES = {"q": (2, 4, 37, 16), "k": (2, 2, 45, 16), "v": (2, 2, 45, 8)}
OUT = (2, 4, 37, 8)


def node(op_type, fixed, named, outputs, spec, **attributes):
    attributes = {"spec": json.dumps(spec), "names": ",".join(named), **attributes}
    return helper.make_node(op_type, [*fixed, *named], outputs, domain="attnc", **attributes)


def training_model(inputs, spec, wrt):
    named = [name for name in inputs if name not in ("q", "k", "v", "d_out")]
    saved = [*"qkv", "out", "statistics", "d_out"]
    gradients = {f"d_{name}": inputs[name].dtype for name in wrt}
    forward_named = [name for name in named if name != "d_lse"]
    nodes = [
        node("Forward", "qkv", forward_named, ["out", "lse", "statistics"], spec),
        node("Backward", saved, named, gradients, spec, wrt=", ".join(wrt)),
    ]
    q = inputs["q"]
    return model_of(nodes, inputs, {"out": q.dtype, "lse": reference.precision_of(q), **gradients})


@pytest.mark.parametrize("dtype", reference.DTYPES)
def test_both_directions_with_a_bias_and_dropout(run, provider, rng, dtype):
    if dtype == "f64" and provider != "CPUExecutionProvider":
        pytest.skip("f64 runs on the CPU alone")
    arrays = draw(rng, reference.DTYPES[dtype], **SHAPES, d_out=OUT)
    arrays |= draw(rng, reference.precision_of(arrays["q"]), mask=(4, 1, 45), d_lse=OUT[:3])
    spec = {"causal": True, "align": "bottom_right", "dropout": 0.25}
    inputs = arrays | {"random": np.array([7, 3])}
    wrt = ["mask", "v", "q", "k"]
    out, lse, *gradients = run(training_model(inputs, spec, wrt), inputs, launches=2)

    spec |= {"seed": 7, "offset": 3}
    q, k, v, mask = (arrays[name] for name in ("q", "k", "v", "mask"))
    assert_close(out, reference.attention(q, k, v, mask, **spec))
    assert_close(lse, reference.softmax(q, k, mask, **spec).lse)
    expected = reference.gradients(**arrays, **spec)
    for name, gradient in zip(wrt, gradients, strict=True):
        # The f32 bias's gradient is only as exact as the 16-bit output.
        assert_close(gradient.astype(q.dtype), expected[name], slack=2)


def test_a_program_and_the_gradient_of_its_tensor(run, rng):
    arrays = draw(rng, **SHAPES, d_out=OUT)
    inputs = arrays | draw(rng, table=(4, 45))
    model = training_model(inputs, {"score": "s + table[h, j]"}, ["table", "k"])
    out, _, d_table, d_k = run(model, inputs, launches=2)
    bias = inputs["table"][:, None]
    expected = reference.gradients(**arrays, mask=bias)
    assert_close(out, reference.attention(*(arrays[name] for name in "qkv"), bias))
    assert_close(d_table, expected["mask"][:, 0], slack=2)
    assert_close(d_k, expected["k"], slack=2)


def test_an_empty_row_gives_zeros_in_both_directions(run, rng):
    inputs = draw(rng, **SHAPES, d_out=OUT) | {"mask": rng.random((37, 45)) < 0.7}
    inputs["mask"][3] = False
    out, lse, d_q = run(training_model(inputs, {}, ["q"]), inputs, launches=2)
    assert not out[:, :, 3].any() and not d_q[:, :, 3].any()
    assert (lse[:, :, 3] == -np.inf).all()
    assert_close(d_q, reference.gradients(**inputs)["q"], slack=2)


def test_dropout_with_no_state_differs_between_nodes_and_runs(run, rng):
    inputs = draw(rng, **SHAPES)
    nodes = [node("Forward", "qkv", [], [name], {"dropout": 0.5}) for name in "ab"]
    model = model_of(nodes, inputs, dict.fromkeys("ab", np.float32))
    results = run(model, inputs, launches=2) + run(model, inputs, launches=2)
    assert len({result.tobytes() for result in results}) == 4


@pytest.mark.parametrize(
    "extra, spec, wrt, message",
    [
        ({}, {"casual": True}, "q", "causal"),
        ({}, {"dropout": 0.1}, "q", "random is missing"),
        ({"random": np.zeros(2, np.int32)}, {}, "q", "random must be int64"),
        ({"random": np.zeros(1, np.int64)}, {}, "q", "random must be int64"),
        ({}, {"score": "s + bias[j]"}, "q", "bias"),
        ({"mask": np.zeros(1, np.int8)}, {}, "q", "ONNX element type 3"),
        ({"mask": np.ones(1, bool)}, {}, ["mask"], "Only an additive mask has a gradient"),
        ({}, {}, ["d_out"], "d_out"),
    ],
)
def test_errors(run, rng, extra, spec, wrt, message):
    inputs = draw(rng, **SHAPES, d_out=OUT) | extra
    with pytest.raises(Exception, match=message):
        run(training_model(inputs, spec, wrt), inputs)


def test_an_input_without_a_name_is_refused(run, rng):
    inputs = draw(rng, **SHAPES, mask=(45,))
    model = model_of([node("Forward", inputs, [], ["y"], {})], inputs, {"y": np.float32})
    with pytest.raises(Exception, match="1 further inputs, but its attribute `names` lists 0"):
        run(model, inputs)
