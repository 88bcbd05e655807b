"""Packed batches, key lengths, pages and decoding."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda_driver import call as driver_call
from cuda_driver import captured
from harness import BSHD, Layout, assert_same_bits, normal
from variants import (
    Step,
    assert_forward_right,
    call_of,
    check_inference,
    check_training,
    infer,
    outputs_for,
    packed,
    paged,
    placed,
    with_lengths,
)

import attnc

DECODING = {"causal": True, "align": "bottom_right"}


def test_packed_batch(device, rng):
    lengths = [130, 1, 0, 300, 17], [130, 40, 9, 261, 0]
    call = packed(rng, "bf16", 2, 64, *lengths, kv_heads=1, spare=5, **DECODING)
    check_training(
        device, rng, call | {name: BSHD(call[name]) for name in "qkv"}, lse=True, jvp=True
    )


@pytest.mark.everywhere
def test_empty_packed_segment(device, rng):
    _, gradients = check_training(device, rng, packed(rng, "f16", 1, 256, [0, 5], [3, 5]))
    assert not gradients["k"][:, :, :3].any()
    assert not gradients["v"][:, :, :3].any()


@pytest.mark.everywhere
def test_rows_outside_all_sequences_are_zeros(device, rng):
    call = packed(rng, "f16", 1, 256, [5], [5], spare=3)
    for offsets in [0, 5], [2, 5]:
        call["tensors"] = dict.fromkeys(call["tensors"], np.int32(offsets))
        out, gradients = check_training(device, rng, call)
        for x in out, *gradients.values():
            assert not np.delete(x, range(*offsets), axis=2).any()


@pytest.mark.cpu
def test_packed_as_users_hold_it(rng):
    """(total, heads, dim), with one array of int64 offsets, and so no `align`."""
    call = packed(rng, "f32", 3, 8, [4, 9], [4, 9], causal=True)
    q, k, v = (np.ascontiguousarray(call[name][0].swapaxes(0, 1)).swapaxes(0, 1) for name in "qkv")
    offsets = np.array([0, 4, 13])
    out = attnc.attention(q, k, v, causal=True, q_offsets=offsets, kv_offsets=offsets)
    assert out.swapaxes(0, 1).flags.c_contiguous
    assert_forward_right({"out": out[None]}, call)


@pytest.mark.cpu
def test_packed_queries_over_padded_keys_and_lengths_inside_segments(device, rng):
    call = with_lengths(call_of(rng, "f32", 3, 2, 1, 16, kv_len=50, **DECODING), [50, 7, 20])
    call["q"] = normal(rng, (1, 2, 30, 16), "f32")
    call["tensors"]["q_offsets"] = np.int32([0, 20, 21, 30])
    check_training(device, rng, call)
    call = packed(
        rng, "f32", 2, 16, [3, 20], [30, 40], score="s + doc[kv_offsets[b] + j]", **DECODING
    )
    call["tensors"] |= {"kv_lens": np.int32([11, 33]), "doc": normal(rng, 70, "f32")}
    check_training(device, rng, call)


@pytest.mark.everywhere
@pytest.mark.parametrize("dtype", ["f16", "f32"])
def test_nan_beyond_a_length_changes_no_bit(device, rng, dtype):
    call = call_of(rng, dtype, 2, 1, 1, 64, kv_len=128)
    out = check_inference(device, with_lengths(call, [1, 33]))
    assert_same_bits(out, infer(device, with_lengths(call, [1, 33], beyond=0)))


@pytest.mark.everywhere
def test_diagonal_follows_each_length(device, rng):
    call = with_lengths(call_of(rng, "f32", 2, 1, 2, 8, kv_len=8, scale=0, **DECODING), [3, 6])
    call["v"][...] = np.eye(8)
    out, _ = check_training(device, rng, call)
    assert np.count_nonzero(out, -1).tolist() == [[[2, 3]], [[5, 6]]]


@pytest.mark.parametrize(
    ("page_size", "q_len"),
    [
        (16, 1),
        (5, 3),
        (256, 150),
        *(pytest.param(*x, marks=pytest.mark.cpu) for x in [(1, 1), (1, 70), (48, 150), (1000, 2)]),
    ],
)
def test_pages(device, rng, page_size, q_len):
    call = call_of(rng, "bf16", 4, 4, q_len, 64, kv_heads=2, kv_len=400, **DECODING)
    call = with_lengths(call, [400, 0, 1, 257])
    out = check_inference(device, paged(rng, call, page_size, BSHD))
    assert_same_bits(infer(device, paged(rng, call, page_size)), out)


def test_prefill_and_decoding_in_one_paged_call(device, rng):
    keywords = {
        "window": (90, 0),
        "align": "bottom_right",
        "tensors": {"sinks": normal(rng, 4, "f32")},
    }
    call = call_of(rng, "f16", 3, 4, 1, 128, kv_heads=1, kv_len=300, **keywords)
    call = paged(rng, with_lengths(call, [140, 300, 77]), 32)
    call["q"] = BSHD(normal(rng, (1, 4, 143, 128), "f16"))
    call["tensors"]["q_offsets"] = np.int32([0, 140, 141, 143])
    check_inference(device, call, BSHD)


@pytest.mark.parametrize("q_len", [1, 3])
def test_grouped_heads_of_a_few_queries(device, rng, q_len):
    """These share their tiles, yet each has its own position, mask, sink and log-sum-exp."""
    tensors = {"sinks": normal(rng, 12, "f32"), "slope": normal(rng, 12, "f32") / 100}
    keywords = {"score": "s + slope[h] * (j - diag) + i * j / 200.0", "tensors": tensors} | DECODING
    call = call_of(rng, "bf16", 2, 12, q_len, 64, kv_heads=2, kv_len=200, **keywords)
    call["mask"] = rng.random((2, 12, q_len, 200)) < 0.8
    changes = [{}, {"mask": call["mask"][:, :1]}, {"q": BSHD(call["q"])}]
    for change in changes if device.name == "cpu" else changes[:1]:
        outputs = outputs_for(device, call, lse=True)
        _, lse = attnc.attention(
            **placed(device, call | change), out=outputs["out"].array, return_lse=True
        )
        assert_forward_right({"out": outputs["out"].read(), "lse": np.asarray(lse)}, call | change)


def test_a_generation_loop_needs_few_kernels(device, rng):
    cache = call_of(rng, "f16", 1, 8, 1, 32, kv_heads=2, kv_len=3000, **DECODING)
    before = attnc.stats()["compiles"]
    for length in 1, 2, 17, 64, 65, 300, 1025, 3000:
        check_inference(device, cache | {name: cache[name][:, :, :length] for name in "kv"})
    assert attnc.stats()["compiles"] - before <= 3  # For few keys, for more, and for split ones.


@pytest.mark.cpu
def test_split_keys_under_two_tiles_of_rows(device, rng):
    call = call_of(rng, "bf16", 2, 14, 1, 64, kv_heads=2, kv_len=1500, **DECODING)
    check_inference(device, with_lengths(call, [1500, 130]))


def long_decoding(rng):
    """So few rows over so many keys that the keys are split, which takes a workspace."""
    call = call_of(rng, "bf16", 2, 4, 1, 64, kv_heads=1, kv_len=5000, **DECODING)
    return with_lengths(call, [5000, 130])


def test_threads_each_get_a_workspace(device, rng, set_threads):
    set_threads(8)
    calls = [long_decoding(rng) for _ in range(4)]
    outputs = [outputs_for(device, call, lse=False)["out"] for call in calls]
    arguments = [
        placed(device, call) | {"out": out.array} for call, out in zip(calls, outputs, strict=True)
    ]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda keywords: attnc.attention(**keywords), arguments))
    for call, out in zip(calls, outputs, strict=True):
        assert_same_bits(out.read(), check_inference(device, call))


@pytest.mark.cuda
def test_graph_holds_its_workspace_and_reads_new_lengths(device, rng):
    call = long_decoding(rng)
    check_inference(device, call)
    out = outputs_for(device, call, lse=False)["out"]
    arguments = placed(device, call) | {"out": out.array}
    assert attnc.forward_workspace_bytes(**arguments) > 0
    with pytest.raises(attnc.InputError, match="workspace has 16 bytes, but this call needs"):
        attnc.attention(**arguments, workspace=device.put(np.zeros(16, np.uint8)))
    with device.current():
        graph = captured(lambda stream: attnc.attention(**arguments, stream=stream))
    for lengths in np.int32([[5000, 130], [77, 0]]):
        call["tensors"]["kv_lens"] = lengths
        arguments["tensors"]["kv_lens"].memory.write(0, lengths.ctypes.data, lengths.nbytes)
        with device.current():
            driver_call("cuGraphLaunch", graph, None)
        assert_forward_right({"out": out.read()}, call)


@pytest.mark.everywhere
@pytest.mark.parametrize(
    ("dtype", "dim"), [("bf16", 64), pytest.param("f32", 20, marks=pytest.mark.cpu)]
)
def test_batch_invariant_rows_have_the_same_bits_in_any_call(device, rng, dtype, dim, set_threads):
    keywords = {"batch_invariant": True} | DECODING
    whole = call_of(rng, dtype, 1, 4, 700, dim, kv_heads=1, **keywords)
    prefill = check_inference(device, whole)
    for first, end, threads in (699, 700, 8), (300, 301, 1), (0, 1, 2), (130, 333, 3):
        set_threads(threads)
        part = {"q": whole["q"][:, :, first:end]} | {name: whole[name][:, :, :end] for name in "kv"}
        assert_same_bits(infer(device, whole | part), prefill[:, :, first:end])

    for neighbour in 9, 10, 200:
        call = packed(rng, dtype, 4, dim, [neighbour, 1], [neighbour, 700], kv_heads=1, **keywords)
        call["q"][:, :, -1:] = whole["q"][:, :, -1:]
        call["k"][:, :, -700:], call["v"][:, :, -700:] = whole["k"], whole["v"]
        assert_same_bits(infer(device, call)[:, :, -1], prefill[:, :, -1])
    pages = paged(rng, with_lengths(whole | {"q": whole["q"][:, :, -1:]}, [700]), 16)
    assert_same_bits(infer(device, pages), prefill[:, :, -1:])
    unaligned = {name: Layout(offset=1)(whole[name]) for name in "qkv"}
    assert_same_bits(infer(device, whole | unaligned), prefill)


@pytest.mark.cpu
def test_lengths_with_a_mask_and_its_gradient(device, rng):
    call = call_of(rng, "f32", 2, 2, 20, 8, kv_len=90, mask=normal(rng, (2, 1, 20, 90), "f32"))
    call["mask"][1, ..., 31:] = np.nan
    gradients = Step(device, rng, with_lengths(call, [90, 31])).check_backward()
    assert not gradients["mask"][1, ..., 31:].any()
