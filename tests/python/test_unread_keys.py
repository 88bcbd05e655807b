"""Keys that a call must not read: evicted ones, and other sequences' behind invalid metadata."""

import numpy as np
import pytest
from harness import BSHD, Layout, assert_same_bits, normal
from variants import (
    Step,
    call_of,
    check_inference,
    infer,
    like,
    packed,
    paged,
    placed,
    with_lengths,
)

import attnc

DECODING = {"causal": True, "align": "bottom_right"}
INT32_MAX = 2**31 - 1


def evict(call, batch, keys):
    """A copy of the call with NaN in K and infinity in V at those positions."""
    call = call | {name: call[name].copy() for name in "kv"}
    call["k"][batch, :, keys], call["v"][batch, :, keys] = np.nan, np.inf
    return call


def compute_gradients(device, call, d_out):
    gradients = attnc.backward(attnc.forward(**placed(device, call)), device.put(d_out))
    return {name: np.asarray(x) for name, x in gradients.items()}


@pytest.mark.parametrize(
    ("dtype", "q_len", "kv_len", "left"),
    [("bf16", 1, 300, 37), ("bf16", 130, 400, 200), ("f32", 3, 2000, 1100)],
)
def test_keys_before_the_window_change_no_bit(device, rng, dtype, q_len, kv_len, left):
    call = call_of(rng, dtype, 1, 2, q_len, 64, kv_heads=1, kv_len=kv_len, **DECODING)
    call["window"] = left, 0
    expected = check_inference(device, call)
    assert_same_bits(infer(device, evict(call, 0, slice(kv_len - q_len - left))), expected)


@pytest.mark.parametrize("layout", [BSHD, Layout(order=(0, 1, 3, 2))], ids=["aligned", "strided"])
def test_keys_before_the_window_reach_no_gradient(device, rng, layout):
    call = call_of(rng, "f16", 1, 1, 70, 32, kv_len=250, window=(50, 0), **DECODING)
    call["deterministic"] = True
    evicted = evict(call, 0, slice(130))
    call, evicted = (x | {name: layout(x[name]) for name in "kv"} for x in (call, evicted))
    Step(device, rng, call).check_backward()
    d_out = like(rng, call["q"])
    expected = compute_gradients(device, call, d_out)
    for name, actual in compute_gradients(device, evicted, d_out).items():
        np.testing.assert_array_equal(actual, expected[name], err_msg=name)


@pytest.mark.parametrize(("page_size", "q_len"), [(None, 1), (None, 70), (16, 1), (5, 70)])
def test_each_sequence_evicts_before_its_own_window(device, rng, page_size, q_len):
    lengths, left = [300, 75, 201], 21
    call = call_of(rng, "bf16", 3, 2, q_len, 64, kv_heads=1, kv_len=300, **DECODING)
    call = evicted = with_lengths(call | {"window": (left, 0)}, lengths)
    first_keys = [max(length - q_len - left, 0) for length in lengths]
    for batch, first_key in enumerate(first_keys):
        evicted = evict(evicted, batch, slice(first_key))
    if page_size:
        call, evicted = paged(rng, call, page_size), paged(rng, evicted, page_size)
        for page_ids, first_key in zip(evicted["tensors"]["page_table"], first_keys, strict=True):
            page_ids[: first_key // page_size] = -1
    assert_same_bits(infer(device, evicted), check_inference(device, call))


def test_packed_sequence_evicts_before_its_own_window(device, rng):
    call = packed(rng, "bf16", 1, 64, [5, 40], [100, 90], window=(10, 0), **DECODING)
    evicted = evict(evict(call, 0, slice(85)), 0, slice(100, 140))
    assert_same_bits(infer(device, evicted), check_inference(device, call))


@pytest.mark.cpu
def test_page_id_inside_the_window_is_checked(device, rng):
    call = call_of(rng, "f32", 1, 1, 1, 8, kv_len=64, window=(16, 0), **DECODING)
    call = paged(rng, with_lengths(call, [64]), 16)
    call["tensors"]["page_table"][0, :3] = -1
    with pytest.raises(attnc.InputError, match=r"page_table\[0, 2\] is -1"):
        infer(device, call)


def assert_only_nan_in(actual, expected, axis, indices):
    assert np.isnan(np.take(actual, indices, axis).astype(np.float32)).all()
    assert_same_bits(np.delete(actual, indices, axis), np.delete(expected, indices, axis))


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("kv_len", "layout"),
    [(64, BSHD), (64, Layout(offset=1)), (2048, BSHD)],
    ids=["aligned", "unaligned", "split_kv"],
)
def test_invalid_page_id_or_length_gives_nan_in_its_sequence(device, rng, kv_len, layout):
    call = call_of(rng, "bf16", 2, 4, 1, 64, kv_heads=1, kv_len=kv_len, **DECODING)
    call = paged(rng, with_lengths(call, [kv_len] * 2), 16, layout)
    expected = check_inference(device, call)
    for name in "kv":  # A clamped page id would then give a finite result.
        call[name][np.isnan(call[name].astype(np.float32))] = 1
    page_count = len(call["k"])
    for name, index, values in [
        ("page_table", (1, 2), [-1, page_count, INT32_MAX, -(2**31)]),
        ("kv_lens", 1, [-5, kv_len + 1, INT32_MAX]),
    ]:
        for value in values:
            tensors = call["tensors"] | {name: call["tensors"][name].copy()}
            tensors[name][index] = value
            assert_only_nan_in(infer(device, call | {"tensors": tensors}), expected, 0, [1])


@pytest.mark.cuda
def test_invalid_offsets_give_nan(device, rng):
    call = packed(rng, "bf16", 1, 64, [10] * 5, [10] * 5)
    expected = check_inference(device, call)
    for name, offsets, nan_rows in [
        ("kv_offsets", [-1, 10, 20, 30, 40, 50], range(10)),
        ("kv_offsets", [0, 10, INT32_MAX, 30, 40, 50], range(10, 30)),
        ("kv_offsets", [0, 10, 35, 30, 40, 50], range(50)),
        ("kv_offsets", [0, 10, 20, -1, 5, 50], range(50)),
        ("kv_offsets", [0, 10, 20, 0, 0, 50], range(50)),
        ("q_offsets", [0, 10, -1, 30, 40, 50], range(10, 30)),
        ("q_offsets", [0, 10, 20, 0, 0, 0], range(50)),
        ("q_offsets", [0, 10, 20, -1, -1, -1], range(50)),
        ("q_offsets", [0, 10, 20, 30, 40, 51], range(40, 50)),
        ("q_offsets", [0, 10, 35, 30, 40, 50], range(50)),
    ]:
        invalid = call | {"tensors": call["tensors"] | {name: np.int32(offsets)}}
        assert_only_nan_in(infer(device, invalid), expected, 2, nan_rows)


@pytest.mark.cuda
def test_decreasing_offsets_are_found_late_in_a_large_batch(device, rng):
    lengths = [10, *[0] * 2100, 10]
    call = packed(rng, "bf16", 1, 64, lengths, lengths)
    check_inference(device, call)
    call["tensors"]["kv_offsets"][-4:-1] = 0
    assert np.isnan(infer(device, call).astype(np.float32)).all()


@pytest.mark.cuda
def test_decreasing_offsets_give_nan_gradients(device, rng):
    call = packed(rng, "bf16", 1, 64, [10] * 3, [10] * 3)
    call["tensors"]["q_offsets"] = np.int32([0, 10, 0, 0])
    for actual in compute_gradients(device, call, normal(rng, call["q"].shape, "bf16")).values():
        assert np.isnan(actual.astype(np.float32)).all()


@pytest.mark.cuda
def test_invalid_length_gives_nan_gradients_in_its_sequence(device, rng):
    call = with_lengths(call_of(rng, "bf16", 2, 1, 20, 64), [20, 20])
    d_out = normal(rng, (2, 1, 20, 64), "bf16")
    expected = compute_gradients(device, call, d_out)
    call["tensors"]["kv_lens"][0] = 21
    for name, actual in compute_gradients(device, call, d_out).items():
        assert_only_nan_in(actual, expected[name], 0, [0])
