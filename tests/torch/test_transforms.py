"""vmap, grad and their compositions."""

import functools

import pytest
import torch
from support import assert_close, launching, math_sdpa
from torch.autograd import forward_ad
from torch.func import grad, jacrev, vmap

import attnc.torch
from attnc.torch import scaled_dot_product_attention as sdpa


def loss_of(attend):
    return lambda *inputs: attend(*inputs).sin().sum()


@pytest.mark.parametrize(
    ("shapes", "dims", "launches"),
    [
        ([(4, 2, 3, 5, 8)] * 3, 0, 1),
        ([(2, 4, 3, 5, 8), (2, 3, 5, 8), (2, 3, 5, 8, 4)], (1, None, 4), 1),
        ([(4, 3, 5, 8)] * 3 + [(3, 1, 5)], (0, 0, 0, None), 1),
        ([(4, 5, 8)] * 3 + [(4, 5)], 0, 1),
        ([(4, 2, 3, 5, 8)] * 3 + [(4, 2, 1, 1, 5)], 0, 1),
        ([(4, 2, 3, 5, 8)] * 3 + [(1, 3, 5, 5)], (0, 0, 0, None), 1),
        ([(4, 2, 3, 5, 8)] * 3 + [(2, 1, 5, 5)], (0, 0, 0, None), 4),
        ([(2, 3, 5, 8)] * 3 + [(4, 5, 5)], (None, None, None, 0), 4),
    ],
)
def test_vmap_and_gradients_for_each_sample(make, shapes, dims, launches):
    inputs = make(*shapes, requires_grad=False)
    exact = [x.double() for x in inputs]
    with launching(launches):
        out = vmap(sdpa, dims)(*inputs)
    assert_close(out, vmap(math_sdpa, dims)(*exact))
    for wrt in (0, 1, 2), (len(shapes) - 1,):
        with launching():
            gradients = vmap(grad(loss_of(sdpa), wrt), dims)(*inputs)
        expected = vmap(grad(loss_of(math_sdpa), wrt), dims)(*exact)
        for gradient, exact_gradient in zip(gradients, expected, strict=True):
            assert_close(gradient, exact_gradient, 2e-5)


def test_backward_through_vmap(make):
    q, k, v = make((4, 2, 3, 5, 8), (2, 3, 5, 8), (2, 3, 5, 8))
    actual, expected = (
        torch.autograd.grad(loss_of(vmap(attend, (0, None, None)))(q, k, v), (q, k, v))
        for attend in (sdpa, math_sdpa)
    )
    assert_close(
        torch.cat([x.flatten() for x in actual]), torch.cat([x.flatten() for x in expected])
    )


def test_vmap_obeys_its_randomness_argument(make):
    (q,) = make((2, 3, 5, 8), requires_grad=False)
    same = [q.expand(2, *q.shape)] * 3
    attend = functools.partial(sdpa, dropout_p=0.5)
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(attend)(*same)
    assert torch.equal(*vmap(attend, randomness="same")(*same))
    assert not torch.equal(*vmap(attend, randomness="different")(*same))


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_jacobians(make, dropout):
    q, k, v = make(*[(1, 2, 3, 8)] * 3, requires_grad=False)

    def attend(q):
        torch.manual_seed(3)
        return sdpa(q, k, v, dropout_p=dropout)

    row_by_row = torch.autograd.functional.jacobian(attend, q)
    assert_close(jacrev(attend)(q), row_by_row)
    assert_close(torch.autograd.functional.jacobian(attend, q, vectorize=True), row_by_row)


def test_jacobians_agree_between_the_two_modes(make):
    q, k, v = make(*[(1, 2, 3, 8)] * 3, requires_grad=False)
    with launching(2):
        columns = torch.func.jacfwd(sdpa, 1)(q, k, v)
    assert_close(columns, jacrev(math_sdpa, 1)(q, k, v), 2e-5)


def test_dual_tensors_with_a_bias(make):
    shapes = [(2, 3, 5, 8)] * 3 + [(3, 5, 5)]
    inputs, tangents = (make(*shapes, requires_grad=False) for _ in range(2))
    with forward_ad.dual_level():
        duals = list(map(forward_ad.make_dual, inputs, tangents))
        ours, theirs = (forward_ad.unpack_dual(f(*duals)).tangent for f in (sdpa, math_sdpa))
    assert_close(ours, theirs, 2e-5)


def test_a_step_of_few_step_diffusion_training(make):
    """The target comes from forward mode, and the weights then learn through the output."""
    x, velocity = make(*[(2, 3, 5, 8)] * 2, requires_grad=False)
    (weights,) = make((3, 8, 8))

    def gradient(attend):
        out, slope = torch.func.jvp(
            lambda x: attend(*[x @ w / 3 for w in weights]), (x,), (velocity,)
        )
        return torch.autograd.grad((out - slope.detach()).square().sum(), weights)[0]

    expected = gradient(math_sdpa)
    with attnc.torch.enable(), launching(3):
        assert_close(gradient(torch.nn.functional.scaled_dot_product_attention), expected, 2e-5)


@pytest.mark.parametrize("outer", [jacrev, torch.func.jacfwd])
@pytest.mark.parametrize("inner", [jacrev, torch.func.jacfwd])
def test_no_second_derivative_is_silently_zero(make, inner, outer):
    q, k, v = make(*[(1, 2, 3, 8)] * 3, requires_grad=False)
    with pytest.raises(attnc.UnsupportedError, match="no second derivative"):
        outer(inner(loss_of(sdpa)))(q, k, v)


def test_jacobian_with_seeded_dropout(make):
    q, k, v = make(*[(1, 1, 3, 4)] * 3)

    def attend(v):
        return attnc.torch.attention(q, k, v, dropout=0.5, seed=1)

    torch.testing.assert_close(jacrev(attend)(v), torch.autograd.functional.jacobian(attend, v))


def test_a_learned_scale_is_refused(make):
    with pytest.raises(attnc.InputError, match="scale requires grad"):
        sdpa(*make(*[(1, 1, 3, 4)] * 3), scale=torch.nn.Parameter(torch.tensor(0.5)))
