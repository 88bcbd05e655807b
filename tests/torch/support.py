"""The oracle, and the measures that every test here uses."""

import contextlib

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import attnc
import attnc.torch

TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def math_sdpa(*arguments, **options):
    with attnc.torch.disable(), sdpa_kernel(SDPBackend.MATH):
        return torch.nn.functional.scaled_dot_product_attention(*arguments, **options)


def scores_of(q, k, scale=None):
    k = k.repeat_interleave(q.shape[-3] // k.shape[-3], -3)
    return q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)


def weigh(scores, v, factors=1):
    """The output and the log-sum-exp. A row with no key gives zeros and -inf."""
    empty = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(empty, 0)
    weights = scores.softmax(-1).masked_fill(empty, 0) * factors
    out = weights @ v.repeat_interleave(scores.shape[-3] // v.shape[-3], -3)
    return out, scores.logsumexp(-1).masked_fill(empty[..., 0], -torch.inf)


def assert_close(actual, expected, tolerance=1e-5, floor=0.0):
    """By the relative error in the Frobenius norm. `floor` stands in for a norm that vanishes."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    assert torch.equal(actual.isinf(), expected.isinf())
    difference = (actual - expected).masked_fill(expected.isinf(), 0).norm()
    size = expected.masked_fill(expected.isinf(), 0).norm()
    assert difference <= tolerance * max(size, floor)


def widened(value):
    if not isinstance(value, torch.Tensor) or not value.is_floating_point():
        return value
    return value.detach().double().requires_grad_(value.requires_grad)


def check(function, oracle, *inputs, **options):
    """Compares the results and their gradients with the oracle's in float64. Gives the results."""
    exact_inputs = [widened(value) for value in inputs]
    with launching():
        results = function(*inputs, **options)
    expected = oracle(*exact_inputs, **options)
    outs, exact_outs = (x if isinstance(x, tuple) else (x,) for x in (results, expected))
    tolerance = TOLERANCE[outs[0].dtype]
    for out, exact in zip(outs, exact_outs, strict=True):
        assert_close(out, exact, tolerance)

    leaves, exact_leaves = (
        [x for x in values if getattr(x, "requires_grad", False)]
        for values in (inputs, exact_inputs)
    )
    if leaves:
        d_outs = [torch.randn_like(out) for out in outs]
        with launching():
            gradients = torch.autograd.grad(outs, leaves, d_outs)
        exact = torch.autograd.grad(exact_outs, exact_leaves, [x.double() for x in d_outs])
        for leaf, gradient, exact_gradient in zip(leaves, gradients, exact, strict=True):
            assert gradient.dtype == leaf.dtype
            vanishes = exact_gradient.norm() < 1e-9
            floor = d_outs[0].norm().item() if vanishes else 0
            assert_close(gradient, exact_gradient, 2 * tolerance, floor)
    return results


@contextlib.contextmanager
def launching(count=None):
    """Requires `count` of attnc's launches, or at least one, and no fallback."""
    before = attnc.stats()
    yield
    after = attnc.stats()
    assert after["fallbacks"] == before["fallbacks"], attnc.torch.fallbacks()
    launches = after["launches"] - before["launches"]
    assert launches == (max(launches, 1) if count is None else count)


def dropout_factors(seed, shape, p, device):
    """What the first call after `torch.manual_seed(seed)` multiplies its weights by."""
    torch.manual_seed(seed)
    state = attnc.RandomState(*torch.randint(2**62, (2,), device=device).tolist())
    keep = attnc.dropout_mask((1,) * (4 - len(shape)) + tuple(shape), p, state)
    return torch.from_numpy(keep).reshape(shape).to(device).double() / (1 - p)
