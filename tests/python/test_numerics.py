"""Masks and extreme values that other attention libraries have got wrong."""

import ml_dtypes
import numpy as np
import pytest
import reference
from harness import (
    Layout,
    assert_same_bits,
    assert_within,
    check,
    check_any_values,
    normal,
    random_inputs,
    run,
)
from reference import DTYPES, TOLERANCE

# On sm_90, f32 takes the mma.sync schedule and bf16 the wgmma one.
both_schedules = pytest.mark.parametrize("dtype", ["f32", "bf16"])
# One partial tile, and several tiles that need no mask.
few_and_many_keys = pytest.mark.parametrize("kv_len", [4, 400])


def assert_equals(actual, expected):
    """As nearly as the dtype's tolerance allows."""
    expected = np.broadcast_to(np.asarray(expected, np.float64), actual.shape)
    assert_within(actual, expected, TOLERANCE[actual.dtype.type])


def hiding(keep, kind, dtype):
    return keep if kind == "bool" else np.where(keep, 0, -np.inf).astype(DTYPES[dtype])


@both_schedules
@few_and_many_keys
@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_row_without_keys_is_zero(device, rng, dtype, kv_len, kind):
    keep = np.ones((4, kv_len), bool)
    keep[3] = False
    out = check(device, *random_inputs(rng, dtype, kv_len=kv_len), hiding(keep, kind, dtype))
    assert not out[0, 0, 3].any()


@both_schedules
@pytest.mark.parametrize("kind", ["bool", "additive"])
@pytest.mark.parametrize("key", [0, 1024])
def test_one_visible_key_among_many(device, rng, dtype, kind, key):
    q, k, v = random_inputs(rng, dtype, q_len=2, kv_len=1025)
    keep = np.tile(np.arange(1025) == key, (2, 1))
    assert_equals(run(device, q, k, v, hiding(keep, kind, dtype)), v[0, 0, key])


def test_hidden_key_loses_to_any_visible_score(device, rng):
    q, k, v = random_inputs(rng, "f16", q_len=1, kv_len=2)
    q[:], k[:] = 0, 0
    q[..., 0], k[0, 0, 0, 0] = 250, -400
    assert_equals(run(device, q, k, v, np.array([True, False]), scale=1), v[0, 0, 0])


@both_schedules
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_hidden_key_has_no_weight_whatever_its_score(device, rng, dtype, value):
    q, k, v = random_inputs(rng, dtype)
    spoiled = k.copy()
    spoiled[0, 0, 3] = value
    keep = np.tile(np.arange(4) != 3, (4, 1))
    assert_same_bits(run(device, q, spoiled, v, keep), check(device, q, k, v, keep))
    causal = check(device, q, k, v, causal=True)
    assert_same_bits(run(device, q, spoiled, v, causal=True)[:, :, :3], causal[:, :, :3])


def test_bool_mask_selects_and_is_not_added(device, rng):
    q, k, v = random_inputs(rng, "bf16", 1, 2, 16, 64)
    out = run(device, q, k, v, np.arange(16) < 8)
    assert_equals(out, reference.attention(q, k[:, :, :8], v[:, :, :8]))


@both_schedules
@pytest.mark.parametrize("length", [1, 2, 400])
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_equal_logits(device, dtype, length, sign):
    x = np.full((1, 1, length, 64), 133120, DTYPES[dtype])
    assert_equals(run(device, -x if sign < 0 else x, x, x), 133120)


@both_schedules
@pytest.mark.parametrize("scale", [1.0, -1.0])
def test_huge_distinct_logits_pick_one_key(device, rng, dtype, scale):
    q, k, v = random_inputs(rng, dtype, kv_len=400)
    q[:], k[:] = 0, 0
    q[..., 0] = 2.0**60
    k[0, 0, :, 0] = rng.uniform(-1, 1, 400) * 2.0**60
    k[0, 0, [300, 20], 0] = 2.0**62, -(2.0**62)
    assert_equals(run(device, q, k, v, scale=scale), v[0, 0, 300 if scale > 0 else 20])


@both_schedules
@pytest.mark.parametrize("sign", [1, -1])
def test_logits_near_the_largest_float(device, rng, dtype, sign):
    q, k, v = random_inputs(rng, dtype, kv_len=400)
    q[:], k[:] = 0, 0
    q[..., 0], k[..., 0] = sign * 1.75 * 2.0**63, 2.0**64  # Times log2(e), this would overflow.
    assert_equals(run(device, q, k, v, scale=1), v.astype(np.float64).mean(2))


@both_schedules
@pytest.mark.parametrize("direction", [1, -1])
def test_maximum_that_moves_in_every_tile(device, rng, dtype, direction):
    q, k, v = random_inputs(rng, dtype, q_len=70, kv_len=600, dim=64)
    q[..., 0] = 8
    k[0, 0, :, 0] = direction * np.linspace(-60, 60, 600)
    check_any_values(device, q, k, v)


@few_and_many_keys
@pytest.mark.parametrize("extreme", ["min", "max"])
def test_row_of_extreme_bias_is_not_empty(device, rng, every_dtype, kv_len, extreme):
    q, k, v = random_inputs(rng, every_dtype, kv_len=kv_len)
    value = getattr(ml_dtypes.finfo(q.dtype), extreme)
    bias = normal(rng, (4, kv_len), every_dtype)
    bias[1] = value
    bias[2, : kv_len // 2] = value
    out = run(device, q, k, v, bias)
    if every_dtype == "f16":  # Too small to absorb the scores, which lose up to one ulp.
        expected = reference.attention(q, k, v, bias, biased=np.float32)
        assert_within(out, expected, TOLERANCE[np.float16] + np.spacing(np.float32(65504)))
    else:
        assert_equals(out, reference.attention(q, k, v, bias))
        assert_equals(out[0, 0, 1], v[0, 0].astype(np.float64).mean(0))


@both_schedules
@pytest.mark.parametrize("offset", [1e4, -1e4])
def test_large_bias_keeps_float32_precision(device, rng, dtype, offset):
    q, k, v = random_inputs(rng, dtype, kv_len=400)
    bias = normal(rng, (4, 400), "f32") + np.float32(offset)
    expected = reference.attention(q, k, v, bias, biased=np.float32)
    bound = TOLERANCE[q.dtype.type] + np.spacing(np.float32(abs(offset)))
    assert_within(run(device, q, k, v, bias), expected, bound)


@both_schedules
@few_and_many_keys
@pytest.mark.parametrize("masked", [False, True])
def test_nan_in_a_query_stays_in_its_row(device, rng, dtype, kv_len, masked):
    q, k, v = random_inputs(rng, dtype, kv_len=kv_len)
    q[0, 0, 2, 5] = np.nan
    out = check(device, q, k, v, np.ones((4, kv_len), bool) if masked else None)
    assert np.isnan(out[0, 0]).all(-1).tolist() == [False, False, True, False]


@both_schedules
@pytest.mark.parametrize("key", [0, 150])
def test_nan_in_a_key_reaches_the_rows_that_see_it(device, rng, dtype, key):
    q, k, v = random_inputs(rng, dtype, 1, 2, 300, 64)
    k[0, 1, key, 3] = np.nan
    out = check(device, q, k, v, causal=True)
    assert np.isnan(out[0, 1, key:]).all()


@both_schedules
@few_and_many_keys
def test_nan_in_a_bias_is_not_mistaken_for_an_empty_row(device, rng, dtype, kv_len):
    bias = np.full((4, kv_len), -np.inf, DTYPES[dtype])
    bias[0, 0] = bias[1, -1] = bias[2] = np.nan
    out = run(device, *random_inputs(rng, dtype, kv_len=kv_len), bias)
    assert np.isnan(out[0, 0, :3]).all()
    assert not out[0, 0, 3].any()


@both_schedules
def test_nan_in_one_head_leaves_the_next_tiles_alone(device, rng, dtype):
    """A block or thread takes tile after tile, and reuses its registers and buffers."""
    q, k, v = random_inputs(rng, dtype, 1, 2 * device.workers + 1, 70, 64)
    clean = check(device, q, k, v, causal=True)
    for x in q, k, v:
        x[:, ::3] = np.nan
    out = run(device, q, k, v, causal=True)
    assert np.isnan(out[:, ::3]).all()
    for first in 1, 2:
        assert_same_bits(out[:, first::3], clean[:, first::3])


@both_schedules
def test_row_without_keys_is_zero_beside_nan(device, rng, dtype):
    q, k, v = random_inputs(rng, dtype)
    q[0, 0, 3] = np.nan
    out = run(device, q, k, v, np.tile(np.arange(4)[:, None] != 3, 4))
    assert not out[0, 0, 3].any()


@both_schedules
@pytest.mark.parametrize("length", [1, 33])
@pytest.mark.parametrize("dim", [64, 60])
def test_nan_beyond_the_lengths_changes_no_bit(device, rng, dtype, length, dim):
    values = random_inputs(rng, dtype, 2, 1, 1, dim, kv_len=length)
    caches = [Layout(padding=(0, 0, 128 - x.shape[2], 64 - dim))(x) for x in values]
    with_nan = check(device, *caches)
    for cache in caches:
        storage = cache.base.view(cache.dtype)
        storage[np.isnan(storage)] = 0
    assert_same_bits(run(device, *caches), with_nan)


@both_schedules
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("scale", [-1, 0])
@pytest.mark.parametrize(("length", "dim"), [(4, 8), (300, 64)])
def test_negative_and_zero_scale(device, rng, dtype, causal, scale, length, dim):
    q, k, v = random_inputs(rng, dtype, 1, 1, length, dim)
    out = check(device, q, k, v, scale=scale * (8 / dim) ** 0.5, causal=causal)
    if scale == 0:
        means = v.astype(np.float64).cumsum(2) / np.arange(1, length + 1)[:, None]
        assert_equals(out, means if causal else means[:, :, -1:])


@both_schedules
@pytest.mark.parametrize("power", [-100, 100])
def test_extreme_magnitudes_that_cancel(device, rng, dtype, power):
    q, k, v = random_inputs(rng, dtype, kv_len=400)
    factor = DTYPES[dtype](2.0**power)
    out = run(device, q * factor, k, v * factor, scale=2.0**-power / 3)
    assert_equals(out, 2.0**power * reference.attention(q, k, v, scale=1 / 3))


def test_largest_f16_values_stay_finite(device, rng):
    q, k, v = random_inputs(rng, "f16", kv_len=400)
    v[:] = 65504
    assert_equals(run(device, q, k, v), 65504)


def test_largest_f32_value_stays_finite(device, rng):
    """Rounded to tf32, it would be infinite."""
    q, k, v = random_inputs(rng, "f32")
    v[0, 0, 1, 2] = np.finfo(np.float32).max
    assert_equals(run(device, q, k, v), reference.attention(q, k, v))


@both_schedules
def test_any_nonzero_byte_of_a_mask_is_true(device, rng, dtype):
    inputs = random_inputs(rng, dtype, kv_len=400)
    raw = rng.choice(np.array([0, 1, 2, 128, 255], np.uint8), (4, 400))
    assert_same_bits(run(device, *inputs, raw.view(bool)), check(device, *inputs, raw != 0))


@both_schedules
def test_scale_does_not_multiply_the_bias(device, rng, dtype):
    q, k, v = random_inputs(rng, dtype)
    weights = np.array([0.125, 0.125, 0.25, 0.5])
    bias = np.tile(np.log(weights), (4, 1)).astype(np.float32)
    assert_equals(run(device, q, k, v, bias, scale=0), weights @ v[0, 0].astype(np.float64))


@both_schedules
@pytest.mark.parametrize(
    ("spec", "rows"),
    [
        ({"causal": True, "align": "top_left"}, "10000 11000"),
        ({"causal": True, "align": "bottom_right"}, "11110 11111"),
        ({"causal": True, "align": "top_left"}, "10 11 11 11 11"),
        ({"causal": True, "align": "bottom_right"}, "00 00 00 10 11"),
        ({"window": (1, 1), "align": "top_left"}, "11000 11100 01110"),
        ({"window": (1, 0), "align": "bottom_right"}, "01100 00110 00011"),
        ({"window": (0, None), "align": "top_left"}, "11 01 00"),
        ({"window": (None, 1), "align": "bottom_right"}, "00 10 11 11"),
        ({"window": (1, 2), "causal": True}, "100 110 011"),
    ],
)
def test_visible_keys(device, rng, dtype, spec, rows):
    visible = np.array([[bit == "1" for bit in row] for row in rows.split()])
    q_len, kv_len = visible.shape
    q, k, v = random_inputs(rng, dtype, q_len=q_len, kv_len=kv_len)
    v[0, 0] = np.eye(kv_len, 8)
    out = check(device, q, k, v, **spec)
    np.testing.assert_array_equal(out[0, 0, :, :kv_len] != 0, visible)


@both_schedules
@pytest.mark.parametrize("valid", [3, 6])
def test_causal_diagonal_follows_the_valid_part_of_a_cache(device, rng, dtype, valid):
    q, k, v = random_inputs(rng, dtype, q_len=2, kv_len=8)
    check(device, q, k[:, :, :valid], v[:, :, :valid], causal=True, align="bottom_right")


@both_schedules
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_whole_tiles_of_rows_without_keys(device, rng, dtype, align):
    inputs = random_inputs(rng, dtype, 1, 3, 700, 64, kv_len=130)
    out = check(device, *inputs, window=(20, 5), align=align)
    assert not out[:, :, 150:565].any()


def test_long_rows_keep_their_accuracy(device, rng, every_dtype):
    check(device, *random_inputs(rng, every_dtype, q_len=16, kv_len=16384))


@both_schedules
def test_results_are_bitwise_repeatable(device, rng, dtype):
    inputs = random_inputs(rng, dtype, 1, 2, 330, 64)
    first = check(device, *inputs, causal=True)
    for _ in range(3):
        assert_same_bits(run(device, *inputs, causal=True), first)
