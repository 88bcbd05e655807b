"""Shapes, strides and pointers that other attention libraries have got wrong."""

import itertools
import tracemalloc

import numpy as np
import pytest
from harness import BSHD, DENSE, SBHD, Layout, assert_right, check, normal, random_inputs, run
from numpy.lib.stride_tricks import as_strided

import attnc

both_schedules = pytest.mark.parametrize("dtype", ["f32", "bf16"])


@both_schedules
def test_misaligned_pointers_after_an_aligned_call(device, rng, dtype):
    inputs = random_inputs(rng, dtype, 1, 1, 64, 64)
    check(device, *inputs)
    shifted = (Layout(offset=offset)(x) for offset, x in enumerate(inputs, 1))
    check(device, *shifted, out_layout=Layout(offset=1))


@pytest.mark.parametrize("spoiled", ["q", "k", "v", "out"])
def test_one_tensor_with_an_odd_row_stride(device, rng, spoiled):
    layouts = dict.fromkeys(("q", "k", "v", "out"), DENSE) | {spoiled: Layout(padding=(0, 0, 0, 1))}
    *input_layouts, out_layout = layouts.values()
    inputs = random_inputs(rng, "bf16", 1, 2, 20, 64)
    placed = (layout(x) for layout, x in zip(input_layouts, inputs, strict=True))
    check(device, *placed, out_layout=out_layout)


@both_schedules
@pytest.mark.parametrize(
    "layout",
    [Layout(steps=(1, 1, 1, 3)), Layout(order=(3, 2, 1, 0)), Layout(steps=(-1, -1, -1, -1))],
    ids=["stepped", "transposed", "reversed"],
)
def test_inner_stride_other_than_one(device, rng, dtype, layout):
    check(device, *map(layout, random_inputs(rng, dtype, 2, 2, 37, 8)), out_layout=layout)


@pytest.mark.parametrize("dim", range(4))
def test_zero_strides(device, rng, dim):
    inputs = random_inputs(rng, "bf16", 2, 2, 9, 8)
    check(device, *(np.broadcast_to(x.take([0], dim), x.shape) for x in inputs), scale=0.1)


def test_strides_of_size_one_dims_are_ignored(device, rng):
    inputs = random_inputs(rng, "bf16", 1, 1, 9, 8)
    check(device, *inputs)
    compiles = attnc.stats()["compiles"]
    check(device, *(as_strided(x, strides=(2**41 + 2, -6, *x.strides[2:])) for x in inputs))
    assert attnc.stats()["compiles"] == compiles


@pytest.mark.parametrize("q_len", [1, 5])
@pytest.mark.parametrize("columns", [slice(0, 43), slice(3, 46)], ids=["dense", "slice"])
def test_bias_with_an_odd_row_stride(device, rng, q_len, columns):
    bias = normal(rng, (2, q_len, columns.stop + columns.start), "f16")[..., columns]
    check(device, *random_inputs(rng, "f16", 1, 2, q_len, kv_len=43), bias)


@pytest.mark.parametrize("kind", ["bool", "additive"])
def test_every_broadcast_of_a_mask(device, rng, kind):
    inputs = random_inputs(rng, "bf16", 2, 6, 5, kv_heads=2, kv_len=7)
    for shape in itertools.product((2, 1), (6, 1), (5, 1), (7, 1)):
        mask = rng.random(shape) < 0.7 if kind == "bool" else normal(rng, shape, "bf16")
        check(device, *inputs, mask)


def packed_qkv(x):
    batch, heads, length, dim = x.shape
    packed = np.zeros((batch, length, 3, heads, dim), x.dtype)
    packed[:, :, 1] = x.swapaxes(1, 2)
    return packed[:, :, 1].swapaxes(1, 2)


@pytest.mark.parametrize(
    ("arrange", "expected"),
    [
        (DENSE, DENSE),
        (BSHD, BSHD),
        (SBHD, SBHD),
        (packed_qkv, BSHD),
        (lambda q: np.broadcast_to(q[:1], q.shape), DENSE),
    ],
    ids=["bhsd", "bshd", "sbhd", "packed", "expanded"],
)
def test_new_output_is_dense_in_the_order_of_q(device, rng, arrange, expected):
    q, k, v = random_inputs(rng, "bf16", 2, 4, 3, v_dim=16)
    q = arrange(q)
    out = attnc.attention(*map(device.put, (q, k, v)))
    assert out.strides == expected.poisoned(out.shape, q.dtype).strides
    assert_right(np.asarray(out), q, k, v)


@pytest.mark.parametrize("rank", [2, 3])
def test_lower_ranks(device, rng, rank):
    inputs = [x[(0,) * (4 - rank)] for x in random_inputs(rng, "f32", 1, 3, 2, 40)]
    assert_right(np.asarray(attnc.attention(*map(device.put, inputs))), *inputs)


@pytest.mark.parametrize("shape", [(0, 2, 4), (2, 0, 4), (2, 2, 0)], ids=str)
def test_empty_output_launches_nothing(device, rng, shape):
    inputs = random_inputs(rng, "f16", *shape, 64, kv_len=4)
    before = attnc.stats()
    assert attnc.attention(*map(device.put, inputs)).shape == (*shape, 64)
    assert attnc.stats() == before


@both_schedules
@pytest.mark.parametrize(
    "spec",
    [{}, {"causal": True, "align": "bottom_right"}, {"mask": np.ones((4, 0), bool)}],
    ids=["plain", "causal", "masked"],
)
def test_no_keys_give_zeros(device, rng, dtype, spec):
    out = run(device, *random_inputs(rng, dtype, 1, 1, 4, 64, kv_len=0), **spec)
    assert out.shape == (1, 1, 4, 64)
    assert (out == 0).all()


def test_every_size_is_one(device, rng, every_dtype):
    check(device, *random_inputs(rng, every_dtype, 1, 1, 1, 1))


@pytest.mark.parametrize("dim", [1, 7, 40, 72, 80, 96, 160])
def test_decode_with_an_odd_head_dim(device, rng, dim):
    check(device, *random_inputs(rng, "bf16", 1, max(2, 64 // dim), 1, dim, kv_len=128))


@pytest.mark.brief
@pytest.mark.parametrize(
    ("dtype", "dim", "v_dim"), [("bf16", 192, 128), ("f16", 256, 256), ("f32", 256, 256)]
)
def test_wide_heads_fit_in_shared_memory(device, rng, dtype, dim, v_dim):
    check(device, *random_inputs(rng, dtype, 1, 1, 140, dim, kv_len=250, v_dim=v_dim))


@both_schedules
def test_heads_are_grouped_and_not_tiled(device, rng, dtype):
    q, k, v = random_inputs(rng, dtype, 1, 4, kv_heads=2)
    v[0, 0], v[0, 1] = 0, 1
    out = check(device, q, k, v)
    assert out.astype(np.float64).mean((0, 2, 3)).round(1).tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_more_tiles_than_workers(device, rng, dim, causal):
    """The kernels that matter most for speed, with each block taking several tiles in turn."""
    inputs = random_inputs(rng, "bf16", -(-device.workers // 2), 2, 390, dim, kv_heads=1)
    check(device, *inputs, causal=causal)


@pytest.mark.cpu
def test_python_neither_copies_nor_expands_an_input(rng):
    q, k, v = map(BSHD, random_inputs(rng, "bf16", 1, 8, 512, 64, kv_heads=2))
    mask = np.broadcast_to(np.arange(512) < 400, (1, 8, 512, 512))
    tracemalloc.start()
    out = attnc.attention(q, k, v, mask=mask)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < out.nbytes + k.nbytes // 2
