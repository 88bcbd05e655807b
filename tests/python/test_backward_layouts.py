"""The backward's shapes, strides and memory."""

import numpy as np
import pytest
from harness import BSHD, DENSE, SBHD, Layout, normal, random_inputs
from reference import DTYPES
from training import (
    assert_gradients_right,
    check_backward,
    check_step,
    random_d_lse,
    random_d_out,
    statistics_shape,
    step,
)

import attnc

both_schedules = pytest.mark.parametrize("dtype", ["f32", "bf16"])
RESULTS = ("q", "k", "v", "mask", "out", "lse")


@pytest.mark.parametrize("kind", ["dense", "all strides 0"])
def test_d_out_need_not_have_the_strides_of_out(device, rng, q_len, kind):
    q, k, v = map(BSHD, random_inputs(rng, "bf16", 2, 2, q_len, 64, kv_len=40))
    d_out = random_d_out(rng, q, v)
    if kind != "dense":
        d_out = np.broadcast_to(np.ones(1, q.dtype), q.shape)
    check_step(device, q, k, v, None, d_out, layouts=dict.fromkeys(RESULTS, BSHD))


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        ("f32", Layout(offset=1)),
        ("bf16", Layout(order=(3, 2, 1, 0))),
        ("bf16", Layout(steps=(-1, 2, -1, -3))),
    ],
    ids=["misaligned", "transposed", "reversed"],
)
def test_every_tensor_has_odd_strides(device, rng, q_len, dtype, layout):
    q, k, v = random_inputs(rng, dtype, 2, 2, q_len, 24, kv_len=37)
    bias, d_out = normal(rng, (1, 2, q_len, 37), dtype), random_d_out(rng, q, v)
    d_lse = layout(random_d_lse(rng, q)[..., None])[..., 0]
    inputs = *map(layout, (q, k, v, bias, d_out)), d_lse
    check_step(device, *inputs, layouts=dict.fromkeys(RESULTS, layout))


@pytest.mark.parametrize(
    ("dtype", "dim", "length", "shape"),
    [("bf16", 128, 300, (2, 1, 300)), ("f16", 64, 72, (1, 4, 72)), ("bf16", 64, 300, (2, 1, 1))],
    ids=["per sequence", "per head", "per key"],
)
def test_bias_with_aligned_rows(device, rng, dtype, dim, length, shape):
    """TMA brings these on sm_90. Their tiles are empty, all zero, partial and cut by the end."""
    inputs = random_inputs(rng, dtype, 2, 4, length, dim, kv_heads=2, kv_len=397)
    rows = normal(rng, (*shape, 400), dtype)
    rows[0, ..., :140], rows[0, ..., 140:300], rows[..., 397:] = -np.inf, 0, np.nan
    check_backward(device, rng, *inputs, rows[..., :397], causal=dim == 128, align="bottom_right")


def test_only_the_gradients_are_misaligned(device, rng, q_len):
    inputs = random_inputs(rng, "bf16", 1, 2, q_len, 64, kv_len=40)
    check_backward(device, rng, *inputs, layouts=dict.fromkeys("qkv", Layout(offset=1)))


def test_new_gradients_follow_their_inputs(device, rng, q_len):
    """Each is dense, so an input that is expanded over the batch gets one for each item."""
    q, k, v = random_inputs(rng, "bf16", 2, 4, q_len, 64, kv_heads=2, kv_len=9)
    q, k, v = BSHD(q), SBHD(k), np.broadcast_to(v[:1], v.shape)
    d_out = random_d_out(rng, q, v)
    gradients = attnc.backward(attnc.forward(*map(device.put, (q, k, v))), device.put(d_out))
    for gradient, x, layout in zip(gradients.values(), (q, k, v), (BSHD, SBHD, DENSE), strict=True):
        assert gradient.strides == layout.poisoned(x.shape, x.dtype).strides
    actual = {name: np.asarray(gradient) for name, gradient in gradients.items()}
    assert_gradients_right(actual, q, k, v, None, d_out)


@pytest.mark.parametrize("rank", [2, 3])
def test_gradients_of_lower_ranks(device, rng, rank):
    q, k, v = (x[(0,) * (4 - rank)] for x in random_inputs(rng, "f32", 1, 3, 9, 64))
    bias, d_out = normal(rng, (9, 9), "f32"), random_d_out(rng, q, v)
    check_step(device, q, k, v, bias, d_out, random_d_lse(rng, q))


@pytest.mark.parametrize("empty", ["batch", "heads", "q_len", "kv_len"])
@pytest.mark.parametrize("layout", [DENSE, Layout(steps=(2, 1, -1, 3))], ids=["dense", "strided"])
def test_empty_call_gives_zero_gradients(device, rng, empty, layout):
    sizes = {"batch": 2, "heads": 2, "q_len": 4, "kv_len": 5} | {empty: 0}
    q, k, v = random_inputs(rng, "bf16", dim=64, **sizes)
    bias, d_out = normal(rng, (1, sizes["kv_len"]), "f32"), random_d_out(rng, q, v)
    layouts = dict.fromkeys(RESULTS, layout)
    results = step(device, q, k, v, bias, d_out, random_d_lse(rng, q), layouts=layouts)
    assert (results.pop("lse") == -np.inf).all()
    assert [name for name, x in results.items() if (x != 0).any()] == []


@both_schedules
def test_backward_with_every_size_one(device, rng, dtype):
    q, k, v = random_inputs(rng, dtype, 1, 1, 1, 1)
    d_out = random_d_out(rng, q, v)
    np.testing.assert_allclose(
        check_step(device, q, k, v, None, d_out)["v"].astype(float), d_out.astype(float), 1e-6
    )


@pytest.mark.parametrize("kv_len", [1, 1025])
def test_backward_of_one_query(device, rng, kv_len):
    q, k, v = random_inputs(rng, "bf16", 1, 16, 1, 64, kv_heads=2, kv_len=kv_len)
    check_step(device, q, k, v, None, np.broadcast_to(np.ones(1, q.dtype), q.shape))


@pytest.mark.brief
@pytest.mark.parametrize(
    ("dtype", "dim", "v_dim"), [("bf16", 192, 128), ("f16", 256, 256), ("f32", 256, 256)]
)
def test_backward_of_wide_heads_fits_in_shared_memory(device, rng, dtype, dim, v_dim):
    inputs = random_inputs(rng, dtype, 1, 1, 260, dim, kv_len=90, v_dim=v_dim)
    check_backward(device, rng, *inputs)


@both_schedules
def test_key_gradients_sum_over_their_own_group(device, rng, dtype, q_len):
    q, k, v = random_inputs(rng, dtype, 1, 4, q_len, 64, kv_heads=2, kv_len=40)
    d_out = random_d_out(rng, q, v)
    d_out[:, :2] = 0
    gradients = check_step(device, q, k, v, None, d_out)
    for name in "kv":
        assert gradients[name].any((0, 2, 3)).tolist() == [False, True]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", [64, 128])
def test_backward_with_more_tiles_than_workers(device, rng, dim, causal):
    """The kernels that matter most for speed, with each block taking several tiles in turn."""
    heads = device.workers if device.name == "cpu" else -(-device.workers // 2)
    inputs = random_inputs(rng, "bf16", heads, 2, 390, dim, kv_heads=1)
    check_backward(device, rng, *inputs, causal=causal)


def unwritten(device, shape, dtype):
    """A dense array whose pages are never touched."""
    dtype = np.dtype(dtype)
    strides = np.cumprod([dtype.itemsize, *shape[:0:-1]])[::-1].tolist()
    return device.allocate(strides[0] * shape[0]).view(shape, dtype, 0, tuple(strides))


def workspace_at(device, length, mask_shape, mask_dtype, wrt=None, **spec):
    """The query reads no data."""
    q, k = (unwritten(device, (2, heads, length, 64), DTYPES["bf16"]) for heads in (4, 2))
    statistics = unwritten(device, statistics_shape(q, k, k), np.float32)
    mask = unwritten(device, mask_shape, mask_dtype)
    saved = attnc.Saved(q, k, k, mask, spec, q, statistics, attnc.RandomState(1))
    return attnc.workspace_bytes(saved, q, wrt=wrt)


@pytest.mark.parametrize("deterministic", [False, True])
def test_workspace_is_linear_with_a_padding_mask_and_dropout(device, deterministic):
    """A row's list of visible tiles grows with the keys, up to 1,024 entries at 2^17 or before."""
    spec = {"dropout": 0.1, "deterministic": deterministic}
    lengths = 300, 3000, 2**17, 2**18
    sizes = {n: workspace_at(device, n, (2, 1, 1, n), bool, **spec) for n in lengths}
    assert 1.9 * sizes[2**17] <= sizes[2**18] <= 2.1 * sizes[2**17]
    for length in 300, 3000:  # An f32 dQ, and a few values for each row.
        assert 0 < sizes[length] <= 2 * 4 * length * (64 + 8) * 4


@pytest.mark.cpu
def test_float32_d_q_is_summed_where_it_lies(device, rng, set_threads):
    set_threads(1)
    q, k, v = random_inputs(rng, "f32", 1, 2, 300, 64)
    saved = attnc.forward(q, k, v)
    assert attnc.workspace_bytes(saved, q) < q.nbytes / 16


@pytest.mark.parametrize("rows", [1, 600])
def test_workspace_for_a_bias_is_at_most_a_float32_copy(device, rows):
    sizes = 600, (1, 4, rows, 600), DTYPES["bf16"]
    extra = workspace_at(device, *sizes, wrt=[*"qkv", "mask"]) - workspace_at(device, *sizes)
    copy, one_value_a_row = 4 * rows * 600 * 4, 2 * 4 * 600 * 4
    assert extra <= copy + one_value_a_row


def test_the_lengths_of_these_tests_reach_both_classes(device, rng, request, q_len):
    """Only the long class sums dQ in a float32 buffer."""
    q, k, v = map(device.put, random_inputs(rng, "bf16", 1, 2, q_len, 64, kv_len=150))
    has_buffer = attnc.workspace_bytes(attnc.forward(q, k, v), q) >= 2 * q_len * 64 * 4
    assert has_buffer == (request.node.callspec.params["q_len"] == "long")
