"""Sizes and offsets past the limits of 16- and 32-bit numbers."""

import numpy as np
import pytest
import reference_dropout
from devices import CHOSEN_BLOCKS
from harness import assert_right, normal, random_inputs, run
from numpy.lib.stride_tricks import as_strided
from training import assert_gradients_right, check_step, random_d_out, step

import attnc

both_schedules = pytest.mark.parametrize("dtype", ["f32", "f16"])


def spread(device, arrays, dim, stride):
    """Arrays of one shape in one allocation, with a huge stride whose gaps are never touched."""
    shape, dtype = arrays[0].shape, arrays[0].dtype
    parts = np.ascontiguousarray(np.moveaxis(np.stack(arrays), dim + 1, 0))
    step = stride * dtype.itemsize
    memory = device.allocate((len(parts) - 1) * step + parts[0].nbytes)
    for index, part in enumerate(parts):
        memory.write(index * step, part.ctypes.data, part.nbytes)
    _, apart, *strides = parts.strides
    strides.insert(dim, step)
    return [memory.view(shape, dtype, n * apart, tuple(strides)) for n in range(len(arrays))]


def gathered(array, dim):
    """One of the arrays that `spread` made, read without its gaps."""
    if isinstance(array, np.ndarray):
        return array
    shape = np.delete(array.shape, dim)
    size = shape.prod() * array.dtype.itemsize
    starts = (array.offset + index * array.strides[dim] for index in range(array.shape[dim]))
    parts = [array.memory.read(start, size).view(array.dtype).reshape(shape) for start in starts]
    return np.stack(parts, dim)


def written(out):
    """The rows to check. Under gpusim --blocks, those of the other blocks are still poisoned."""
    if not CHOSEN_BLOCKS:
        return np.ones(out.shape[:-1], bool)
    rows = ~np.isnan(out).all(-1)
    assert rows.any()
    return rows


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("stride", [2**30, 2**30 + 1], ids=["aligned", "unaligned"])
def test_offsets_past_32_bits(device, rng, dim, stride):
    shape = [1, 1, 3]
    shape[dim] = 3 if dim == 2 else 5  # The last of five lies 2^32 elements in.
    q, k, v = random_inputs(rng, "f16", *shape, 64)
    out = attnc.attention(*spread(device, (q, k, v), dim, stride))
    assert_right(np.asarray(out), q, k, v)


def test_mask_offsets_past_32_bits(device, rng):
    q, k, v = random_inputs(rng, "f16", 1, 1, 4, kv_len=9)
    mask = rng.random((4, 9)) < 0.7
    (placed,) = spread(device, [mask], 0, 2**31 - 1)
    out = attnc.attention(*map(device.put, (q, k, v)), mask=placed)
    assert_right(np.asarray(out), q, k, v, mask)


@pytest.mark.large
@both_schedules
@pytest.mark.parametrize("counts", [(65536, 1), (1, 65536)], ids=["batch", "heads"])
def test_counts_past_the_limit_of_a_grid(device, rng, dtype, counts):
    inputs = random_inputs(rng, dtype, *counts, 2, 8)
    out = run(device, *inputs)
    done = written(out).all(-1)
    assert_right(out[done], *(x[done] for x in inputs))


@pytest.mark.parametrize(
    ("queries", "reach"),
    [
        pytest.param(64, 200, id="last_queries"),
        pytest.param(65537, 20, id="every_query"),
        pytest.param(65537, 65536, id="every_key", marks=pytest.mark.hardware),
    ],
)
def test_masked_length_past_65536(device, rng, queries, reach):
    """It is simulated whole, since a block may read a list of tiles that another kernel makes."""
    length = 65537
    q, k, v = random_inputs(rng, "f16", 1, 1, queries, 64, kv_len=length)
    bias = as_strided(normal(rng, 2 * length, "f16"), (queries, length), (2, 2))
    out = run(device, q, k, v, bias, window=(reach, 0), align="bottom_right")
    for row in [*range(0, queries, queries // 16 + 3), queries - 1]:
        diagonal = row + length - queries
        query, keys = slice(row, row + 1), slice(max(diagonal - reach, 0), diagonal + 1)
        inputs = q[:, :, query], k[:, :, keys], v[:, :, keys], bias[query, keys]
        assert_right(out[:, :, query], *inputs)


def test_one_query_over_many_keys(device, rng):
    q, k, v = random_inputs(rng, "bf16", 1, 16, 1, 64, kv_heads=1, kv_len=65536)
    assert_right(run(device, q, k, v)[0, :, 0], q[0, :, 0], k[0, 0], v[0, 0])


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("stride", [2**30, 2**30 + 1], ids=["aligned", "unaligned"])
def test_gradients_at_offsets_past_32_bits(device, rng, dim, stride):
    shape = [1, 1, 3]
    shape[dim] = 3 if dim == 2 else 5
    q, k, v = random_inputs(rng, "f16", *shape, 64)
    d_out, poison = random_d_out(rng, q, v), np.full_like(q, np.nan)
    *inputs, given, out, d_q, d_k, d_v = spread(
        device, (q, k, v, d_out, *[poison] * 4), dim, stride
    )
    gradients = {"q": d_q, "k": d_k, "v": d_v}
    attnc.backward(attnc.forward(*inputs, out=out), given, out=gradients)
    actual = {name: gathered(x, dim) for name, x in gradients.items()}
    assert_gradients_right(actual, q, k, v, None, d_out)


@pytest.mark.large
@pytest.mark.parametrize("counts", [(65536, 1), (1, 65536)], ids=["batch", "heads"])
def test_backward_with_counts_past_the_limit_of_a_grid(device, rng, counts):
    q, k, v = random_inputs(rng, "f32", *counts, 2, 8)
    d_out = random_d_out(rng, q, v)
    results = step(device, q, k, v, None, d_out)
    for name in "qkv":
        done = written(results[name]).all(-1)
        inputs = q[done], k[done], v[done], None, d_out[done]
        assert_gradients_right({name: results[name][done]}, *inputs)


@pytest.mark.native
def test_workspace_of_many_single_tokens(device, rng):
    """Padded to whole tiles, its offsets would pass 2^31."""
    x = np.tile(normal(rng, (83, 16, 1, 128), "bf16"), (100, 1, 1, 1))
    d_out = np.roll(x, 1, 0)
    results = step(device, x, x, x, None, d_out)
    assert (results["v"] == d_out).all()
    assert max(float(abs(results[name]).max()) for name in "qk") < 1e-4


@pytest.mark.native
def test_backward_of_one_query_over_many_keys(device, rng):
    q, k, v = random_inputs(rng, "bf16", 1, 2, 1, 64, kv_heads=1, kv_len=65536)
    check_step(device, q, k, v, None, np.broadcast_to(np.ones(1, q.dtype), q.shape))


@pytest.mark.native
def test_dropout_past_2_to_the_32_scores(device, rng):
    """Each query sees only its own key, so out and dV show the mask's diagonal."""
    q, k, v = random_inputs(rng, "f32", 1, 2, 65536, 8)
    d_out, spec = random_d_out(rng, q, v), {"dropout": 0.5, "seed": 9}
    results = step(device, q, k, v, None, d_out, window=(0, 0), **spec)
    _, heads, rows, _ = np.indices((1, 2, 65536, 1), sparse=True)
    factors = 2 * reference_dropout.kept_at(0, heads, rows, rows, **spec)
    assert (factors[0, 0] != factors[0, 1]).mean() > 0.49
    np.testing.assert_allclose(results["out"], factors * v, 1e-5)
    np.testing.assert_allclose(results["v"], factors * d_out, 2e-5)


def test_sum_over_a_million_keys(device, rng):
    """Tensor cores truncate as they add, which takes f16 past its tolerance here."""
    q, k, v = random_inputs(rng, "f16", 1, 1, 4, 16, kv_len=2**20)
    assert_right(run(device, q, k, v), q, k, v)


def test_gradients_of_weights_below_the_range_of_f16(device, rng):
    """A large dO keeps the gradient itself within that range."""
    q, k, v = random_inputs(rng, "f16", 1, 1, 4, 16, kv_len=2**18)
    check_step(device, q, k, v, None, random_d_out(rng, q, v) * np.float16(256), wrt=["v"])


def test_key_gradients_summed_over_very_many_queries(device, rng):
    """Past 2^17 queries in a group, a GPU keeps f16's sums outside the tensor cores."""
    q, k, v = random_inputs(rng, "f16", 1, 2, 2**16 + 1, 16, kv_heads=1, kv_len=4)
    check_step(device, q, k, v, None, random_d_out(rng, q, v))
