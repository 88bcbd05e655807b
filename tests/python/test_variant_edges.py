"""Rare combinations in which skipping tiles or summing a table's gradient could go wrong."""

import numpy as np
import pytest
from harness import normal
from variants import Step, call_of, check_inference, infer, packed, with_lengths

import attnc


def test_keep_reads_a_table_of_halves(device, rng):
    signs = np.repeat(np.float16([1, -1, 1, 1]), 125)
    tensors = {"signs": signs, "end": np.float16([400])}
    keywords = {"keep": "signs[j] > 0 and j < int(end[b])", "tensors": tensors}
    check_inference(device, call_of(rng, "f16", 1, 1, 70, 16, kv_len=500, **keywords))


@pytest.mark.cpu
@pytest.mark.parametrize("keep", ["seen[0, diag - j]", "seen[i, j]", "sin(i + j // 0 + 1) > 0"])
@pytest.mark.parametrize("q_len", [1, 70])
def test_keep_that_seems_to_vary_along_one_side(device, rng, keep, q_len):
    tensors = {"seen": np.tril(np.ones((256, 256), bool), 100)}
    keywords = {"keep": keep, "tensors": tensors, "align": "bottom_right"}
    check_inference(device, call_of(rng, "f32", 1, 1, q_len, 16, kv_len=256, **keywords))


@pytest.mark.cpu
@pytest.mark.parametrize("keep", ["i - j < h + 16", "i - j < 4 * h + 58"])
def test_sum_over_heads_none_of_which_keeps_a_tile(device, rng, keep):
    call = call_of(rng, "f32", 1, 4, 256, 16, kv_heads=2, keep=keep)
    Step(device, rng, call | {"mask": normal(rng, (256, 256), "f32")}).check_backward(["mask"])


@pytest.mark.cpu
def test_ragged_derivatives_that_need_no_keys(device, rng):
    tensors = {"sinks": normal(rng, 2, "f32"), "c": normal(rng, 40, "f32")}
    call = call_of(rng, "f32", 1, 2, 40, 8, score="where(c[j] > 0, s, 0)", tensors=tensors)
    step = Step(device, rng, with_lengths(call, [9]))
    step.check_backward(["sinks"])
    step.check_jvp(["c"])


@pytest.mark.cpu
def test_index_that_a_table_of_truths_moves_off_the_diagonal(device, rng):
    tensors = {"w": normal(rng, (2, 399), "f32"), "odd": rng.random(200) < 0.5}
    call = call_of(rng, "f32", 1, 1, 200, 8, score="s + w[int(odd[i]), j - i + 199]")
    Step(device, rng, call | {"tensors": tensors}).check_backward(["w"])


def test_table_gradients_of_a_packed_batch(device, rng):
    tensors = {"near": normal(rng, 400, "f32"), "grid": normal(rng, (7, 5), "f32")}
    keywords = {"score": "s + near[j - i + 200] + grid[i % 7, j % 5]", "tensors": tensors}
    call = packed(rng, "bf16", 2, 16, [130, 0, 1, 65], [63, 20, 200, 129], spare=3, **keywords)
    Step(device, rng, call).check_backward(["near", "grid"])


@pytest.mark.cpu
def test_workspace_of_a_packed_batch_is_linear(rng):
    def workspace(sequences):
        x, offsets = np.zeros((1, 128 * sequences, 1), np.float32), 128 * np.arange(sequences + 1)
        keywords = {"keep": "j <= i or j < 4", "score": "s + near[j - i + 127]"}
        keywords |= {"q_offsets": offsets, "kv_offsets": offsets}
        saved = attnc.forward(x, x, x, tensors={"near": normal(rng, 255, "f32")}, **keywords)
        return attnc.workspace_bytes(saved, x, wrt=["q", "k", "v", "near"])

    assert workspace(1024) <= 2.1 * workspace(512) <= 512 * 128 * 1024


@pytest.mark.cpu
def test_rows_outside_all_sequences_have_no_sink(rng):
    x, offsets = normal(rng, (1, 8, 4), "f32"), np.int32([1, 5])
    keywords = {"q_offsets": offsets, "kv_offsets": offsets, "sinks": np.float32([2])}
    _, lse = attnc.attention(x, x, x, return_lse=True, **keywords)
    assert (lse[0, 1:5] > 2).all()
    assert np.isneginf(lse[0, [0, 5, 6, 7]]).all()


def test_page_table_with_no_entries(device, rng):
    tensors = {"kv_lens": np.int32([0, 0]), "page_table": np.zeros((2, 0), np.int32)}
    call = call_of(rng, "f16", 2, 1, 1, 16, kv_len=16, tensors=tensors)
    assert not infer(device, call).any()
