"""What only a GPU has: streams, graphs, torch's caching allocator and several devices."""

import pytest
import torch
from support import assert_close, check, dropout_factors, launching, math_sdpa, scores_of, weigh

import attnc.torch
from attnc.torch import scaled_dot_product_attention as sdpa

pytestmark = pytest.mark.cuda

SHAPES = [(2, 4, 300, 64)] * 3


def test_work_is_queued_on_the_current_stream(make):
    q, k, v = make(*SHAPES, dtype=torch.bfloat16)
    expected = sdpa(q, k, v)
    (expected_d_v,) = torch.autograd.grad(expected.sum(), v)
    late = torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)  # A kernel on any other stream would read the zeros.
        late.copy_(q.detach())
        out = sdpa(late, k, v)
        (d_v,) = torch.autograd.grad(out.sum(), v)
    torch.cuda.synchronize()
    assert torch.equal(out, expected) and torch.equal(d_v, expected_d_v)


def test_each_replay_of_a_graph_draws_a_mask_that_its_backward_shares(make):
    q, k, v = make(*SHAPES)

    def step():
        out = sdpa(q, k, v, dropout_p=0.5)
        return out, torch.autograd.grad(out.sum(), v)[0]

    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, d_v = step()
    for seed in 1, 2:
        factors = dropout_factors(seed, (2, 4, 300, 300), 0.5, "cuda")
        expected = weigh(scores_of(q.double(), k.double()), v.double(), factors)[0]
        torch.manual_seed(seed)
        graph.replay()
        assert_close(out, expected)
        assert_close(d_v, torch.autograd.grad(expected.sum(), v)[0], 2e-5)
    previous = out.clone()
    graph.replay()
    assert not torch.equal(out, previous)


def test_the_compilers_own_graphs(make):
    compiled = torch.compile(sdpa, mode="reduce-overhead", fullgraph=True)
    for _ in range(3):
        inputs = make(*SHAPES, requires_grad=False)
        assert torch.equal(compiled(*inputs, is_causal=True), sdpa(*inputs, is_causal=True))


def test_memory_comes_from_torch_and_is_linear(make):
    def peak(length):
        inputs = make((1, 8, length, 64), *[(1, 2, length, 64)] * 2, dtype=torch.bfloat16)
        mask = torch.ones(length, dtype=torch.bool, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        sdpa(*inputs, mask, dropout_p=0.1, enable_gqa=True).sum().backward()
        return torch.cuda.max_memory_allocated() - before

    assert 1.8 < peak(4096) / peak(2048) < 2.2


def test_float64_is_refused_or_goes_back(make):
    inputs = make(*SHAPES, dtype=torch.float64)
    with pytest.raises(attnc.UnsupportedError, match="f64"):
        sdpa(*inputs)
    with attnc.torch.enable():
        out = torch.nn.functional.scaled_dot_product_attention(*inputs)
    assert_close(out, math_sdpa(*inputs), 1e-12)
    assert any("f64" in reason for reason in attnc.torch.fallbacks())


def test_a_device_that_is_not_the_current_one(make):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs = [x.detach().to("cuda:1").requires_grad_() for x in make(*SHAPES)]
    with launching():
        assert check(sdpa, math_sdpa, *inputs).device.index == 1
    assert torch.cuda.current_device() == 0
