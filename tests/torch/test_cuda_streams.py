"""attnc.attention on torch's CUDA tensors: explicit streams, the allocator and captures."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import attnc

pytestmark = pytest.mark.cuda

DELAY_CYCLES = 400_000_000


@pytest.fixture
def inputs(make):
    """Of a decoding call that needs a workspace."""
    shapes = (1, 8, 1, 64), *[(1, 8, 16384, 64)] * 2
    tensors = make(*shapes, dtype=torch.float16, requires_grad=False)
    assert attnc.forward_workspace_bytes(*tensors) > 0
    torch.cuda._sleep(1)  # The first launch of a kernel would wait for the device.
    return tensors


def test_explicit_stream_waits_for_the_inputs(inputs):
    q, k, v = inputs
    expected, late_v, stream = attnc.attention(q, k, v), torch.zeros_like(v), torch.cuda.Stream()
    attnc.attention(q, k, v, stream=stream.cuda_stream)
    torch.cuda.synchronize()
    torch.cuda._sleep(DELAY_CYCLES)
    late_v.copy_(v)
    actual = attnc.attention(q, k, late_v, stream=stream.cuda_stream)
    torch.cuda.synchronize()
    assert torch.equal(actual, expected)


def test_output_does_not_overwrite_memory_that_the_current_stream_still_reads(inputs):
    stream, snapshot = torch.cuda.Stream(), torch.empty_like(inputs[0])
    attnc.attention(*inputs, stream=stream.cuda_stream)
    temporary = torch.full_like(snapshot, 7)
    torch.cuda.synchronize()
    torch.cuda._sleep(DELAY_CYCLES)
    snapshot.copy_(temporary)
    del temporary
    outputs = [attnc.attention(*inputs, stream=stream.cuda_stream) for _ in range(4)]
    torch.cuda.synchronize()
    assert (snapshot == 7).all() and torch.equal(outputs[0], outputs[-1])


def test_freed_input_is_not_reused_before_the_explicit_stream_reads_it(inputs):
    q, k, v = inputs
    expected, stream, temporary_v = attnc.attention(q, k, v), torch.cuda.Stream(), v.clone()
    attnc.attention(q, k, v, stream=stream.cuda_stream)
    q.clone().zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(DELAY_CYCLES)
    actual = attnc.attention(q, k, temporary_v, stream=stream.cuda_stream)
    del temporary_v
    torch.zeros_like(v)
    torch.cuda.synchronize()
    assert torch.equal(actual, expected)


def test_call_does_not_invalidate_the_capture_of_another_thread(inputs):
    """The stream is explicit, so that the workspace comes from attnc and not from torch."""
    expected, stream = attnc.attention(*inputs), torch.cuda.Stream()
    actual, counter = torch.zeros_like(expected), torch.zeros(1, device="cuda").add_(1)
    other_stream = torch.cuda.Stream().cuda_stream

    def attend():
        with torch.cuda.stream(stream):
            attnc.attention(*inputs, out=actual, stream=other_stream)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(attend).result()
        actual.zero_()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            pool.submit(attend).result()
            counter.add_(1)
    graph.replay()
    torch.cuda.synchronize()
    assert torch.equal(actual, expected) and counter.item() == 2


def test_dropout_in_a_graph_needs_its_random_state_on_the_device(inputs):
    seed, offset = torch.zeros(2, 1, dtype=torch.int64, device="cuda")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        with pytest.raises(attnc.InputError, match="every replay"):
            attnc.attention(*inputs, dropout=0.5)
        out = attnc.attention(*inputs, dropout=0.5, random=attnc.RandomState(seed, offset))
        offset.add_(1)
    for replay_index in range(2):
        graph.replay()
        expected = attnc.attention(*inputs, dropout=0.5, random=attnc.RandomState(0, replay_index))
        assert torch.equal(out, expected)


@pytest.mark.exclusive
def test_workspace_is_available_while_torch_caches_all_free_memory(inputs):
    expected, blocks = attnc.attention(*inputs), []
    attnc.forward(*inputs)  # Loading a module takes device memory too.
    for exponent in 33, 30, 27, 24, 20:
        with contextlib.suppress(torch.OutOfMemoryError):
            while True:
                blocks.append(torch.empty(2**exponent, dtype=torch.uint8, device="cuda"))
    blocks.clear()
    try:
        results = attnc.attention(*inputs), attnc.forward(*inputs).out
    finally:
        torch.cuda.empty_cache()
    assert torch.equal(results[0], expected)
    torch.testing.assert_close(results[1], expected)
