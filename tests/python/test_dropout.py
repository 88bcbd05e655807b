"""Dropout's mask, its random state, and its gradients."""

import numpy as np
import pytest
import reference_dropout
from harness import assert_right, assert_same_bits, check, random_inputs, run
from reference import DTYPES
from training import assert_gradients_right, check_backward, random_d_out, step

import attnc
from attnc import RandomState

both_schedules = pytest.mark.parametrize("dtype", ["f32", "bf16"])
SEED, OFFSET = 0xFEDC_BA98_7654_3210, 0x8000_0001_0000_0003  # Every word of both counts.
STATE = {"seed": SEED, "offset": OFFSET}
SIGMAS = 5


def kept(shape, p=0.5, seed=SEED, offset=OFFSET, **keywords):
    return attnc.dropout_mask(shape, p, RandomState(seed, offset), **keywords)


def assert_rate(events, rate, axis=None):
    count = events.size // np.size(events.mean(axis))
    assert abs(events.mean(axis) - rate).max() <= SIGMAS * (rate * (1 - rate) / count) ** 0.5


@pytest.mark.cpu
class TestMask:
    @pytest.mark.parametrize("origin", [(0, 0, 0, 0), (70000, 65537, 2**30 - 45, 2**29 + 3)])
    def test_is_the_documented_function_of_the_position(self, origin):
        shape = 2, 3, 37, 53
        at = (x + start for x, start in zip(np.indices(shape, sparse=True), origin, strict=True))
        expected = reference_dropout.kept_at(*at, 0.3, **STATE)
        np.testing.assert_array_equal(kept(shape, 0.3, origin=origin), expected)

    @pytest.mark.parametrize("p", [0, 0.001, 0.1, 0.5, 0.9, 1])
    def test_rate(self, p):
        """0.001 needs more than eight bits a draw."""
        assert_rate(~kept((2, 4, 512, 512), p), p)

    def test_rate_of_each_head_row_and_column(self):
        dropped = ~kept((2, 4, 256, 256), 0.25)
        for axes in (2, 3), (0, 1, 3), (0, 1, 2):
            assert_rate(dropped, 0.25, axes)

    @pytest.mark.parametrize("p", [0.1, 0.5])
    def test_near_positions_are_independent(self, p):
        """These shifts pair all the draws that come from one call of the generator, and more."""
        dropped = ~kept((2, 2, 288, 288), p)
        agreement = p**2 + (1 - p) ** 2
        for i, j in np.ndindex(18, 35):
            if i or j > 17:
                shifted = dropped[:, :, i : i + 256, j : j + 253]
                assert_rate(dropped[:, :, :256, 17:270] == shifted, agreement)

    def test_heads_batches_seeds_and_offsets_are_independent(self):
        masks = list(kept((3, 3, 256, 256)).reshape(9, 256, 256))
        for bit in 0, 1, 31, 32, 63:
            masks += (
                kept((256, 256), seed=SEED ^ 1 << bit),
                kept((256, 256), offset=OFFSET ^ 1 << bit),
            )
        masks += masks[0].T, kept((256, 256), seed=OFFSET, offset=SEED)
        for index, mask in enumerate(masks):
            for other in masks[:index]:
                assert_rate(mask == other, 0.5)

    def test_positions_do_not_wrap_at_32_bits(self):
        """With lengths of 65536, each of these starts a multiple of 2^32 scores after the first."""
        first = kept((256, 256))
        for origin in (0, 1, 0, 0), (1, 0, 0, 0), (0, 0, 65536, 0):
            assert_rate(first == kept((256, 256), origin=origin), 0.5)


@pytest.mark.brief
@both_schedules
@pytest.mark.parametrize("queries", [1, 3, 12, 70, 270])
def test_each_forward_schedule_drops_the_same_weights(device, dtype, queries):
    """All weights are equal, and each bit of an output tells of one of them."""
    keys, dim = 5 * 64 - 7, 64
    q, k = (np.zeros((2, n, m, dim), DTYPES[dtype]) for n, m in ((4, queries), (2, keys)))
    v = np.zeros_like(k)
    v[..., np.arange(keys), np.arange(keys) % dim] = 2 ** (np.arange(keys) // dim)
    out = run(device, q, k, v, dropout=0.25, **STATE).astype(np.float64)
    codes = np.rint(out * keys * 0.75).astype(int)
    seen = np.concatenate([codes >> bit & 1 for bit in range(5)], -1)[..., :keys]
    np.testing.assert_array_equal(seen, kept((2, 4, queries, keys), 0.25))


@both_schedules
def test_each_backward_schedule_drops_the_same_weights(device, dtype, q_len):
    """The same trick, transposed: each bit of dV tells of one weight."""
    keys, dim = 140, 64
    q, k = (np.zeros((2, 2, length, dim), DTYPES[dtype]) for length in (q_len, keys))
    d_out = np.zeros_like(q)
    d_out[..., np.arange(q_len), np.arange(q_len) % dim] = 2 ** (np.arange(q_len) // dim)
    d_v = step(device, q, k, k, None, d_out, dropout=0.25, **STATE)["v"].astype(np.float64)
    codes = np.rint(d_v * keys * 0.75).astype(int)
    seen = np.concatenate([codes >> bit & 1 for bit in range(5)], -1)[..., :q_len]
    np.testing.assert_array_equal(seen.mT, kept((2, 2, q_len, keys), 0.25))


@both_schedules
def test_gradients_with_dropout(device, rng, dtype, q_len):
    inputs = random_inputs(rng, dtype, 2, 4, q_len, 64, kv_heads=2, kv_len=140)
    check_backward(device, rng, *inputs, dropout=0.1, **STATE)


@both_schedules
def test_denominator_is_summed_before_dropout(device, rng, dtype):
    q, k, v = random_inputs(rng, dtype, 1, 64, 2, 8)
    first_rows = check(device, q, k, v, causal=True, dropout=0.5, seed=7)[0, :, 0]
    survivors = kept((64, 1, 1), seed=7, offset=0)[:, 0]
    assert 16 < survivors.sum() < 48
    expected = np.where(survivors, 2 * v[0, :, 0].astype(np.float64), 0)
    np.testing.assert_allclose(first_rows.astype(np.float64), expected, 1e-6)


def test_dropout_of_one_gives_zeros(device, rng, q_len):
    q, k, v = random_inputs(rng, "bf16", 1, 2, q_len, 64)
    results = step(device, q, k, v, None, random_d_out(rng, q, v), dropout=1, seed=1)
    assert [name for name, x in results.items() if (x != 0).any()] == []


def test_dropout_of_zero_is_no_dropout(device, rng):
    inputs = random_inputs(rng, "bf16", 1, 2, 70, 64)
    placed = [device.put(x) for x in inputs]
    plain, compiles = attnc.forward(*placed), attnc.stats()["compiles"]
    saved = attnc.forward(*placed, dropout=0.0, seed=3)
    assert_same_bits(np.asarray(saved.out), np.asarray(plain.out))
    assert (saved.random, attnc.stats()["compiles"]) == (None, compiles)


def test_rate_and_seed_are_not_compiled_in(device, rng):
    inputs = random_inputs(rng, "bf16", 1, 2, 70, 64)
    check_backward(device, rng, *inputs, dropout=0.5, **STATE)
    compiles = attnc.stats()["compiles"]
    check_backward(device, rng, *inputs, dropout=0.2, seed=2**64 - 1)
    assert attnc.stats()["compiles"] == compiles


def test_call_without_a_seed_draws_one_for_its_backward(device, rng):
    q, k, v = random_inputs(rng, "bf16", 1, 2, 70, 64)
    d_out, placed = random_d_out(rng, q, v), [device.put(x) for x in (q, k, v)]
    calls = [attnc.forward(*placed, dropout=0.5) for _ in range(2)]
    assert calls[0].random != calls[1].random
    for saved in calls:
        spec = {"dropout": 0.5, "seed": saved.random.seed, "offset": saved.random.offset}
        assert_right(np.asarray(saved.out), q, k, v, **spec)
        gradients = attnc.backward(saved, device.put(d_out))
        actual = {name: np.asarray(x) for name, x in gradients.items()}
        assert_gradients_right(actual, q, k, v, None, d_out, **spec)
    first, second = (np.asarray(attnc.attention(*placed, dropout=0.5)) for _ in range(2))
    assert (first != second).any()


def test_recomputed_forward_gives_the_same_gradients(device, rng):
    """As activation checkpointing does it: only the inputs and the random state are kept."""
    q, k, v = random_inputs(rng, "bf16", 1, 2, 70, 64)
    d_out, placed = device.put(random_d_out(rng, q, v)), [device.put(x) for x in (q, k, v)]
    first = attnc.forward(*placed, dropout=0.5)
    again = attnc.forward(*placed, dropout=0.5, random=first.random)
    expected = attnc.backward(first, d_out)
    for name, gradient in attnc.backward(again, d_out).items():
        assert_same_bits(np.asarray(gradient), np.asarray(expected[name]))


@pytest.mark.parametrize("integer", [np.uint64, np.int64])
def test_random_state_in_memory(device, rng, integer):
    inputs = random_inputs(rng, "bf16", 1, 2, 70, 64)
    words = np.array([SEED, OFFSET], np.uint64).view(integer)
    random = RandomState(device.put(words[:1]), device.put(words[1:]))
    out = attnc.attention(*map(device.put, inputs), dropout=0.5, random=random)
    assert_right(np.asarray(out), *inputs, dropout=0.5, **STATE)
