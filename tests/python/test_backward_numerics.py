"""Gradients under masks and extreme values, the log-sum-exp, and repeatability."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import reference
from harness import (
    Layout,
    assert_right,
    assert_same_bits,
    assert_within,
    normal,
    random_inputs,
)
from reference import DTYPES, TOLERANCE
from training import (
    assert_lse_right,
    check_backward,
    check_step,
    check_step_on_any_values,
    random_d_lse,
    random_d_out,
    step,
)

import attnc

both_schedules = pytest.mark.parametrize("dtype", ["f32", "bf16"])
DIM = 64  # Most tests share one head dim, and so their kernels.


def test_plain_gradients(device, rng, every_dtype, q_len):
    check_backward(device, rng, *random_inputs(rng, every_dtype, 1, 2, q_len, DIM, kv_len=150))


@both_schedules
@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_row_without_keys_passes_nothing_back(device, rng, dtype, q_len, kind):
    q, k, v = random_inputs(rng, dtype, 1, 1, q_len, DIM, kv_len=140)
    keep = np.ones((q_len, 140), bool)
    keep[3] = keep[:, 5] = False
    mask = keep if kind == "bool" else np.where(keep, 0, -np.inf).astype(q.dtype)
    d_out, d_lse = random_d_out(rng, q, v), random_d_lse(rng, q)
    first = check_step(device, q, k, v, mask, d_out, d_lse)
    assert first["lse"][0, 0, 3] == -np.inf
    assert not first["q"][0, 0, 3].any()
    assert not first["k"][0, 0, 5].any()
    assert not first["v"][0, 0, 5].any()

    q[0, 0, 3], d_out[0, 0, 3], d_lse[0, 0, 3] = 1000, -1000, 1000
    second = step(device, q, k, v, mask, d_out, d_lse)
    for name in "kv":
        np.testing.assert_array_equal(second[name], first[name])


@both_schedules
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
@pytest.mark.parametrize("lengths", [(600, 130), (100, 600), (270, 700)], ids=str)
def test_whole_tiles_outside_the_band_get_zeros(device, rng, set_threads, dtype, align, lengths):
    set_threads(1 if lengths[0] > 256 else 16)
    inputs = random_inputs(rng, dtype, 1, 1, lengths[0], DIM, kv_len=lengths[1])
    gradients = check_backward(device, rng, *inputs, window=(20, 5), align=align)
    unseen = gradients["q" if lengths[0] > lengths[1] else "k"]
    assert not unseen[:, :, 300:400].any()


@both_schedules
@pytest.mark.parametrize("length", [2, 300])
@pytest.mark.parametrize("sign", [1, -1])
def test_weights_are_rebuilt_at_huge_equal_logits(device, dtype, length, sign):
    x = np.full((1, 1, length, DIM), 133120, DTYPES[dtype])
    gradients = step(device, -x if sign < 0 else x, x, x, None, np.ones_like(x))
    assert_within(gradients["v"], np.ones(x.shape), 2 * TOLERANCE[x.dtype.type])
    assert np.isfinite(gradients["q"]).all()
    assert np.isfinite(gradients["k"]).all()


@both_schedules
@pytest.mark.parametrize("queries", [1, 3, 12, 70, 270])
@pytest.mark.parametrize("threads", [1, 16])
def test_huge_random_logits_pick_the_forwards_key(
    device, rng, set_threads, dtype, queries, threads
):
    """One ulp of these scores is over 100, so the backward needs the forward's very bits."""
    set_threads(threads)
    q, k, v = random_inputs(rng, dtype, 1, 1, queries, DIM, kv_len=150)
    factor, d_out = DTYPES[dtype](2.0**15), random_d_out(rng, q, v)
    inputs = q * factor, k * factor, v, None, d_out
    gradients = step(device, *inputs)
    assert_within(gradients["v"], reference.gradients(*inputs)["v"], 2 * TOLERANCE[q.dtype.type])
    assert np.isfinite(gradients["q"]).all()
    assert np.isfinite(gradients["k"]).all()


@both_schedules
@pytest.mark.parametrize("sign", [1, -1])
def test_gradient_at_logits_near_the_largest_float(device, rng, dtype, q_len, sign):
    q, k, v = random_inputs(rng, dtype, 1, 1, q_len, DIM, kv_len=150)
    q[:], k[:] = 0, 0
    q[..., 0], k[..., 0] = sign * 1.75 * 2.0**63, 2.0**64
    inputs = q, k, v, None, random_d_out(rng, q, v)
    actual, expected = step(device, *inputs, scale=1), reference.gradients(*inputs, scale=1)
    for name in "kv":
        assert_within(actual[name], expected[name], 2 * TOLERANCE[q.dtype.type])
    assert np.isfinite(actual["q"]).all()


@both_schedules
@pytest.mark.parametrize("extreme", ["min", "max"])
def test_row_of_extreme_bias_has_ordinary_gradients(device, rng, dtype, q_len, extreme):
    q, k, v = random_inputs(rng, dtype, 1, 1, q_len, DIM, kv_len=150)
    bias = normal(rng, (q_len, 150), dtype)
    bias[1] = bias[2, :75] = getattr(ml_dtypes.finfo(q.dtype), extreme)
    check_step(device, q, k, v, bias, random_d_out(rng, q, v), random_d_lse(rng, q))


@pytest.mark.parametrize("offset", [1e4, -1e4])
def test_gradients_under_a_large_bias_keep_float32_precision(device, rng, q_len, offset):
    q, k, v = random_inputs(rng, "f32", 1, 1, q_len, DIM, kv_len=150)
    bias = normal(rng, (q_len, 150), "f32") + np.float32(offset)
    inputs = q, k, v, bias, random_d_out(rng, q, v), random_d_lse(rng, q)
    actual, bound = step(device, *inputs), 2 * TOLERANCE[np.float32] + np.spacing(np.float32(1e4))
    for name, expected in reference.gradients(*inputs, biased=np.float32).items():
        assert_within(actual[name], expected, bound)


@both_schedules
@pytest.mark.parametrize("scale", [-0.125, 0])
def test_gradients_with_a_negative_or_zero_scale(device, rng, dtype, q_len, scale):
    q, k, v = random_inputs(rng, dtype, 1, 1, q_len, DIM)
    check_backward(device, rng, q, k, v, scale=scale, causal=True)
    # The scale does not multiply the bias, so that gradient outlives a scale of zero.
    bias, d_out = normal(rng, (q_len, q_len), dtype), random_d_out(rng, q, v)
    assert check_step(device, q, k, v, bias, d_out, random_d_lse(rng, q), scale=scale)["mask"].any()


@both_schedules
def test_gradients_of_sharp_rows(device, rng, dtype, q_len):
    q, k, v = random_inputs(rng, dtype, 1, 1, q_len, DIM, kv_len=300)
    q[..., 0] = 8
    k[0, 0, :, 0] = np.linspace(-60, 60, 300)
    check_step_on_any_values(device, q, k, v, None, random_d_out(rng, q, v))


@both_schedules
@pytest.mark.parametrize("spoiled", ["q", "d_out"])
def test_nan_in_a_row_reaches_its_gradients(device, rng, dtype, q_len, spoiled):
    q, k, v = random_inputs(rng, dtype, 1, 1, q_len, DIM, kv_len=150)
    d_out = random_d_out(rng, q, v)
    (q if spoiled == "q" else d_out)[0, 0, 2, 5] = np.nan
    gradients = check_step(device, q, k, v, None, d_out)
    assert np.flatnonzero(np.isnan(gradients["q"]).any(-1)).tolist() == [2]
    assert np.isnan(gradients["k"]).all()


@both_schedules
def test_nan_in_one_head_leaves_other_gradients_alone(device, rng, dtype, q_len):
    """A block or thread takes tile after tile, and reuses its registers and buffers."""
    q, k, v = random_inputs(rng, dtype, 1, 7, q_len, DIM, kv_len=70)
    d_out = random_d_out(rng, q, v)
    for x in q, k, v, d_out:
        x[:, ::3] = np.nan
    gradients = check_step(device, q, k, v, None, d_out)
    assert np.isnan(gradients["q"][0]).any((1, 2)).tolist() == [h % 3 == 0 for h in range(7)]


@both_schedules
def test_nan_beyond_the_lengths_changes_no_gradient(device, rng, dtype, q_len):
    q, k, v = random_inputs(rng, dtype, 2, 1, q_len, DIM, kv_len=33)
    values = q, k, v, random_d_out(rng, q, v)
    *caches, d_out = (Layout(padding=(0, 0, 128, 8))(x) for x in values)
    with_nan = check_step(device, *caches, None, d_out)
    for name, clean in step(device, q, k, v, None, values[3]).items():
        assert_same_bits(with_nan[name], clean)


def test_long_sums_keep_their_accuracy(device, rng, every_dtype):
    """dQ sums over keys, and dK and dV over the queries of a whole group."""
    check_backward(device, rng, *random_inputs(rng, every_dtype, 1, 1, 16, DIM, kv_len=4096))
    inputs = random_inputs(rng, every_dtype, 1, 4, 2048, DIM, kv_heads=1, kv_len=16)
    check_backward(device, rng, *inputs)


@pytest.mark.parametrize("kept", list(itertools.product((False, True), repeat=4)), ids=str)
def test_gradient_of_each_broadcast_of_a_bias(device, rng, kept):
    """The three heads are each a key head, then one group."""
    shape = tuple(size if keep else 1 for size, keep in zip((2, 3, 5, 7), kept, strict=True))
    dtype = "bf16" if sum(kept) % 2 else "f32"
    for kv_heads in 3, 1:
        q, k, v = random_inputs(rng, dtype, 2, 3, 5, 16, kv_heads=kv_heads, kv_len=7)
        inputs = q, k, v, normal(rng, shape, dtype), random_d_out(rng, q, v), random_d_lse(rng, q)
        assert check_step(device, *inputs, wrt=["mask"])["mask"].shape == shape


@pytest.mark.parametrize("shape", [(4, 0, 150), (2, 1, 1, 150)], ids=["learned", "per key"])
def test_gradient_of_a_bias_over_many_tiles(device, rng, q_len, shape):
    inputs = random_inputs(rng, "bf16", 2, 4, q_len, DIM, kv_heads=2, kv_len=150)
    bias = normal(rng, [size or q_len for size in shape], "f32")
    check_backward(device, rng, *inputs, bias, causal=True, align="bottom_right")


@pytest.mark.parametrize("wrt", ["q", "k", "v", "qk", "qv", "kv"])
def test_each_subset_of_the_gradients(device, rng, q_len, wrt):
    inputs = random_inputs(rng, "bf16", 1, 2, q_len, 32, kv_heads=1, kv_len=140)
    assert check_backward(device, rng, *inputs, wrt=list(wrt)).keys() == {*wrt, "out"}


@pytest.mark.parametrize("queries", [1, 3, 70])
def test_lse_without_statistics(device, rng, every_dtype, queries):
    q, k, v = random_inputs(rng, every_dtype, 2, 2, queries, DIM, kv_heads=1, kv_len=150)
    keep = rng.random((2, 1, 1, 150)) < np.array([0.7, 0]).reshape(2, 1, 1, 1)
    out, lse = attnc.attention(*map(device.put, (q, k, v)), mask=device.put(keep), return_lse=True)
    assert_right(np.asarray(out), q, k, v, keep)
    assert_lse_right(np.asarray(lse), q, k, keep)
    assert (np.asarray(lse)[1] == -np.inf).all()


@pytest.mark.cpu
@pytest.mark.parametrize(
    "spec",
    [{}, {"window": (3, 1), "align": "bottom_right", "scale": -0.7, "dropout": 0.3, "seed": 5}],
    ids=["plain", "everything"],
)
def test_finite_differences(rng, q_len, spec):
    """attnc's backward against its own forward, element by element, with no reference."""
    q, k, v = random_inputs(rng, "f64", 2, 4, 5, 3, kv_heads=2, kv_len=7, v_dim=2)
    inputs = {"q": q, "k": k, "v": v, "mask": normal(rng, (4, 5, 7), "f64")}
    d_out, d_lse = random_d_out(rng, q, v), random_d_lse(rng, q)

    def loss_with(array, index, change):
        original = array[index]
        array[index] += change
        out, lse = attnc.attention(**inputs, return_lse=True, **spec)
        array[index] = original
        return (out * d_out).sum() + (lse * d_lse).sum()

    saved, h = attnc.forward(**inputs, **spec), 1e-5
    for name, gradient in attnc.backward(saved, d_out, d_lse=d_lse, wrt=inputs).items():
        x = inputs[name]
        slopes = [(loss_with(x, i, h) - loss_with(x, i, -h)) / (2 * h) for i in np.ndindex(x.shape)]
        np.testing.assert_allclose(gradient.ravel(), slopes, rtol=0, atol=1e-8, err_msg=name)


@pytest.mark.parametrize(
    ("length", "runs"), [(400, 3), pytest.param(1024, 20, marks=pytest.mark.native)]
)
@pytest.mark.parametrize("biased", [False, True])
def test_deterministic_gradients_are_bitwise_repeatable(device, rng, length, runs, biased):
    """In the simulator too, blocks run side by side and their warps in a new order each time."""
    q, k, v = random_inputs(rng, "f32" if biased else "bf16", 1, 2, length, DIM)
    bias = normal(rng, (1, length), "f32") if biased else None
    inputs = q, k, v, bias, random_d_out(rng, q, v)
    spec = {"deterministic": device.name == "cuda"}  # The CPU needs no asking.
    first = check_step(device, *inputs, **spec)
    for _ in range(runs - 1):
        for name, again in step(device, *inputs, **spec).items():
            assert_same_bits(again, first[name])


@pytest.mark.parametrize("dtype", ["f32", "f16"])
@pytest.mark.parametrize("queries", [37, 293])
def test_large_bias_shared_by_all_queries(device, rng, dtype, queries):
    """The queries that pad the last tile get the bias too, with no maximum to subtract."""
    q, k, v = random_inputs(rng, dtype, 1, 1, queries, DIM, kv_len=37)
    bias = 100 + normal(rng, (1, 1, 1, 37), "f32")
    check_step_on_any_values(device, q, k, v, bias, random_d_out(rng, q, v))
