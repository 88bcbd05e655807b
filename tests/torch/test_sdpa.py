"""The drop-in function, in eager mode."""

import functools
import itertools

import pytest
import torch
from support import assert_close, check, dropout_factors, launching, math_sdpa, scores_of, weigh
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import attnc
from attnc.torch import scaled_dot_product_attention as sdpa

SMALL = [(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8)]


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(5, 8), (7, 8), (7, 8)], {"is_causal": True}),
        ([(1, 2, 40)] * 3, {}),
        ([(3, 5, 8), (7, 8), (2, 1, 7, 8)], {}),
        ([(2, 1, 5, 8), (1, 3, 7, 8), (1, 3, 7, 8), (3, 1, 7)], {}),
        ([(2, 3, 5, 8), (2, 1, 7, 8), (2, 3, 7, 8)], {"scale": -0.5}),
        ([(2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)], {"enable_gqa": True, "is_causal": True}),
        ([(1, 12, 5, 8), (1, 2, 7, 8), (1, 3, 7, 8)], {"enable_gqa": True}),
        ([(2, 3, 2, 5, 8), (2, 3, 1, 7, 8), (3, 1, 7, 8), (5, 7)], {}),
        ([(2, 3, 2, 5, 8), (2, 3, 2, 7, 8), (2, 3, 2, 7, 8), (2, 3, 1, 5, 7)], {}),
        ([(2, 3, 2, 5, 8), (2, 3, 2, 7, 8), (2, 3, 2, 7, 8), (2, 1, 1, 5, 7)], {}),
        ([(2, 2, 3, 2, 5, 8), (7, 8), (7, 8), (2, 1, 1, 5, 7)], {}),
    ],
)
def test_ranks_and_broadcasts(make, shapes, options):
    check(sdpa, math_sdpa, *make(*shapes), **options)


def test_a_shared_mask_is_not_copied_to_merge_batch_dims(make):
    q, mask = make((2, 8, 1, 512, 8), (2, 1, 1, 512, 512), requires_grad=False)
    with torch.profiler.profile(profile_memory=True) as profile:
        sdpa(q, q, q, mask)
    largest = max(max(e.cpu_memory_usage, e.device_memory_usage) for e in profile.events())
    assert q.nbytes <= largest < mask.nbytes


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(8,), (7, 8), (7, 8)], {}, "at least 2 dims"),
        ([(2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)], {}, "enable_gqa"),
        ([(2, 4, 5, 8), (2, 3, 7, 8), (2, 2, 7, 8)], {"enable_gqa": True}, "must divide"),
        ([(2, 4, 5, 8), (2, 0, 7, 8), (2, 0, 7, 8)], {"enable_gqa": True}, "0 heads"),
        ([(5, 8), (7, 8), (7, 8), (2, 5, 7)], {}, "more dims than the scores"),
        ([(1, 1, 2, 5, 8), (7, 8), (7, 8), (3, 1, 1, 5, 7)], {}, "mask must broadcast"),
        ([(1, 1, 5, 8), (1, 1, 5, 8), (1, 1, 6, 8)], {}, "kv_len 6, but k has 5"),
        (SMALL, {"dropout_p": 1.5}, "dropout"),
        (SMALL, {"dropout_p": -0.5}, "dropout"),
        ([(1, 1, 2, 2048)] * 3, {}, "head_dim is 2048"),
    ],
)
def test_refusals_launch_nothing_and_never_fall_back(make, shapes, options, message):
    with launching(0), pytest.raises(attnc.InputError, match=message):
        sdpa(*make(*shapes), **options)


@pytest.mark.parametrize("sizes", [(0, 2, 4, 4), (2, 0, 4, 4), (2, 2, 0, 4), (2, 2, 4, 0)])
def test_empty_sizes(make, sizes):
    batch, heads, queries, keys = sizes
    q, k, v = make((batch, heads, queries, 8), *[(batch, heads, keys, 8)] * 2)
    out = sdpa(q, k, v, is_causal=True)
    assert torch.equal(out, torch.zeros_like(q))
    for leaf, gradient in zip((q, k, v), torch.autograd.grad(out.sum(), (q, k, v)), strict=True):
        assert torch.equal(gradient, torch.zeros_like(leaf))


def test_a_mask_and_causality_both_apply_and_empty_rows_give_zeros(make, device):
    mask = torch.rand(2, 1, 5, 7, device=device) > 0.3
    mask[:, :, 3] = False
    both = mask & torch.ones(5, 7, dtype=torch.bool, device=device).tril()
    attend = functools.partial(sdpa, attn_mask=mask, is_causal=True)
    out = check(attend, functools.partial(math_sdpa, attn_mask=both), *make(*SMALL))
    assert not out[:, :, 3].any()


@pytest.mark.parametrize("name", ["causal_lower_right", "causal_upper_left"])
def test_causal_bias_objects(make, device, name):
    from torch.nn.attention import bias

    mask = torch.ones(5, 7, dtype=torch.bool, device=device).tril(2 * ("right" in name))
    attend = functools.partial(sdpa, attn_mask=getattr(bias, name)(5, 7))
    check(attend, functools.partial(math_sdpa, attn_mask=mask), *make(*SMALL))
    with pytest.raises(attnc.InputError, match="lengths 4 and 7"):
        sdpa(*make(*SMALL), attn_mask=bias.causal_lower_right(4, 7))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_results_follow_their_inputs_dimension_order(make, order):
    inverse = (*[order.index(dim) for dim in range(3)], 3)
    packed = make((*[(2, 3, 5)[dim] for dim in order], 3, 8))[0]
    q, k, v = (part.permute(inverse) for part in packed.unbind(3))
    out = sdpa(q, k, v)
    assert_close(out, math_sdpa(q, k, v))
    for result in out, *torch.autograd.grad(out.sum(), (q, k, v)):
        assert result.permute(*order, 3).is_contiguous()


@pytest.mark.parametrize("keys", [1, 65536])
def test_backward_of_a_single_query_from_a_sum(make, keys):
    inputs = make((1, 2, 1, 64), *[(1, 2, keys, 64)] * 2, dtype=torch.bfloat16)
    exact = [x.detach().double().requires_grad_() for x in inputs]
    out = sdpa(*inputs)
    out.sum().backward()
    math_sdpa(*exact).sum().backward()
    for leaf, exact_leaf in zip(inputs, exact, strict=True):
        assert_close(leaf.grad, exact_leaf.grad, 16e-3, floor=out.numel() ** 0.5 * (keys == 1))


def test_lazy_negations_and_zeros_are_resolved(make, device):
    q, k, v = make(*SMALL, requires_grad=False)
    assert torch.equal(sdpa(torch._neg_view(q), k, v), sdpa(-q, k, v))
    zeros = torch._efficientzerotensor(q.shape, device=device)
    assert torch.equal(sdpa(zeros, k, v), sdpa(torch.zeros_like(q), k, v))


def test_meta_tensors_give_a_shape():
    q = torch.empty(2, 5, 3, 8, device="meta").transpose(1, 2)
    with launching(0):
        out = sdpa(q, q, q)
    assert (out.device.type, out.shape, out.stride()) == ("meta", q.shape, q.stride())


@pytest.mark.parametrize("mask_dtype", [torch.float32, torch.float16])
def test_autocast(make, device, mask_dtype):
    inputs = make(*SMALL) + make((5, 7), dtype=mask_dtype)
    with torch.autocast(device, torch.bfloat16), launching(1):
        out = sdpa(*inputs)
    assert out.dtype == torch.bfloat16
    rounded = [x.bfloat16().double() for x in inputs[:3]]
    assert_close(out, math_sdpa(*rounded, inputs[3].double()), 8e-3)
    out.sum().backward()
    assert [x.grad.dtype for x in inputs] == [x.dtype for x in inputs]


def test_dropout_follows_torchs_generator(make, device):
    inputs = make(*SMALL)
    factors = dropout_factors(5, (2, 3, 5, 7), 0.5, device)
    torch.manual_seed(5)
    attend = functools.partial(sdpa, dropout_p=0.5)
    first = check(attend, lambda q, k, v: weigh(scores_of(q, k), v, factors)[0], *inputs)
    with torch.no_grad():
        assert not torch.equal(attend(*inputs), first)
        torch.manual_seed(5)
        assert_close(attend(*inputs), first)


def save_attention(context, op, *arguments, **options):
    saved = op is torch.ops.attnc.attention.default
    return CheckpointPolicy.MUST_SAVE if saved else CheckpointPolicy.PREFER_RECOMPUTE


SELECTIVE = functools.partial(create_selective_checkpoint_contexts, save_attention)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize(
    ("options", "launches"),
    [
        ({"use_reentrant": True}, 3),
        ({"use_reentrant": False}, 3),
        ({"use_reentrant": False, "context_fn": SELECTIVE}, 2),
    ],
)
def test_checkpointing_gives_the_same_gradients(make, dropout, options, launches):
    inputs = make(*SMALL)
    attend = functools.partial(sdpa, dropout_p=dropout)
    torch.manual_seed(1)
    expected = torch.autograd.grad(attend(*inputs).sum(), inputs)
    torch.manual_seed(1)
    with launching(launches):
        checkpoint(attend, *inputs, **options).sum().backward()
    assert all(map(torch.equal, (x.grad for x in inputs), expected))


def test_no_dropout_leaves_the_generator_alone(make, device):
    inputs = make(*SMALL)
    state = torch.get_rng_state if device == "cpu" else torch.cuda.get_rng_state
    before = state()
    sdpa(*inputs).sum().backward()
    assert torch.equal(state(), before)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def test_deterministic_algorithms_reach_the_kernel(make, set_threads):
    """Without the flag, a GPU adds atomically, and the CPU's order depends on the thread count."""
    inputs = make(*[(1, 2, 1024, 64)] * 3, dtype=torch.bfloat16)
    out = sdpa(*inputs)
    d_out = torch.randn_like(out)
    runs = []
    torch.use_deterministic_algorithms(True)
    try:
        for threads in [1, 4] * (10 if out.is_cuda else 1):
            set_threads(threads)
            runs.append(torch.cat(torch.autograd.grad(out, inputs, d_out, retain_graph=True)))
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(torch.equal(run, runs[0]) for run in runs)


def test_changing_a_saved_tensor_is_noticed(make):
    out = sdpa(*make(*SMALL))
    out.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def test_a_second_derivative_is_refused_and_not_dropped(make):
    q, k, v = make(*SMALL)
    (d_q,) = torch.autograd.grad(sdpa(q, k, v).sum(), q, create_graph=True)
    with pytest.raises(attnc.UnsupportedError, match="no second derivative"):
        (d_q.sum() + q.sum()).backward()


def test_inference_mode_and_the_profiler(make):
    inputs = make(*SMALL)
    with torch.inference_mode(), torch.profiler.profile() as profile:
        assert_close(sdpa(*inputs), math_sdpa(*inputs))
    assert "attnc::attention" in [event.name for event in profile.events()]


@pytest.mark.parametrize("used", [slice(2), slice(1, 2)], ids=["both", "lse"])
def test_attncs_own_keys_and_the_log_sum_exp(make, device, used):
    distance = torch.arange(7, device=device) - torch.arange(5, device=device)[:, None] - 2

    def oracle(q, k, v):
        scores = scores_of(q, k).masked_fill((distance > 0) | (distance < -3), -torch.inf)
        out, lse = weigh(scores, v)
        return (out, lse + 0 * v.sum())[used]

    keys = {"causal": True, "window": (3, 0), "align": "bottom_right", "return_lse": True}
    check(lambda *x: attnc.torch.attention(*x, **keys)[used], oracle, *make(*SMALL))
