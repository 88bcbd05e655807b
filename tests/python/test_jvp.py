"""The forward-mode derivative. test_programs.py and test_ragged.py check it beside the backward."""

import numpy as np
import pytest
from harness import Layout, normal
from variants import Step, call_of, like, placed

import attnc


def test_every_tangent_at_once(device, rng):
    tensors = {"sinks": normal(rng, 4, "f32"), "bias": normal(rng, (4, 30), "f32")}
    keywords = {
        "score": "s + bias[h, i - j]",
        "softcap": 4,
        "causal": True,
        "align": "bottom_right",
    }
    keywords |= {
        "dropout": 0.2,
        "seed": 5,
        "mask": normal(rng, (130, 200), "f32"),
        "tensors": tensors,
    }
    call = call_of(rng, "bf16", 1, 4, 130, 64, kv_heads=2, kv_len=200, **keywords)
    Step(device, rng, call, lse=True).check_jvp()


def test_plain_attention(device, rng, every_dtype):
    Step(device, rng, call_of(rng, every_dtype, 1, 2, 150, 128, kv_len=190)).check_jvp()


@pytest.mark.cpu
@pytest.mark.parametrize("name", ["q", "k", "v", "mask", "sinks", "x"])
def test_one_tangent_alone(device, rng, name):
    tensors = {"sinks": normal(rng, 2, "f32"), "x": normal(rng, (), "f32")}
    keywords = {"score": "s * x", "mask": normal(rng, (2, 1, 1, 20), "f32"), "tensors": tensors}
    Step(device, rng, call_of(rng, "f32", 2, 2, 20, 8, **keywords), lse=True).check_jvp([name])


@pytest.mark.cpu
def test_any_strides_and_rows_with_no_key(device, rng):
    call = call_of(rng, "f16", 2, 2, 9, 7, kv_len=5, v_dim=3, causal=True, align="bottom_right")
    layout = Layout((3, 1, 0, 2), (0, 1, 0, 2), (1, -1, 2, 1), 3)
    tangents = Step(device, rng, call, lse=True).check_jvp(layout=layout)
    assert not tangents["out"][:, :, :4].any()


@pytest.mark.cpu
def test_it_is_the_transpose_of_the_backward(rng):
    call = call_of(rng, "f64", 2, 2, 33, 8, kv_heads=1, softcap=2, window=(9, 3))
    saved = attnc.forward(**call)
    tangents, d_out = {name: like(rng, call[name]) for name in "qkv"}, like(rng, saved.out)
    gradients = attnc.backward(saved, d_out)
    through_inputs = sum((gradients[name] * tangents[name]).sum() for name in "qkv")
    assert (attnc.jvp(saved, tangents) * d_out).sum() == pytest.approx(through_inputs, rel=1e-11)


def test_no_tangent_gives_zeros(device, rng):
    saved = attnc.forward(**placed(device, call_of(rng, "f32")))
    for tangent in attnc.jvp(saved, {}, return_lse=True):
        assert not np.asarray(tangent).any()


def test_bad_tangents_are_explained(rng):
    call = call_of(rng, "f32", tensors={"x": np.ones((2, 3), np.float32), "n": np.arange(3)})
    saved = attnc.forward(**call)
    for tangents, message in [
        ({"k": call["k"][..., :4]}, r"t_k has shape \(1, 1, 4, 4\), but must have \(1, 1, 4, 8\)"),
        ({"y": call["q"]}, "tangent of 'y'"),
        ({"n": np.arange(3)}, '"n", since it is not floating'),
        ({"mask": call["q"]}, "mask is missing"),
        ({"x": np.ones((3, 2), np.float32).T}, r"t_x has strides \(1, 2\), but must have \(3, 1\)"),
    ]:
        with pytest.raises(attnc.InputError, match=message):
            attnc.jvp(saved, tangents)
