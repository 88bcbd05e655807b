"""`attnc.forward` and its derivatives notice a torch tensor that was modified in between."""

import copy
import dataclasses

import pytest
import torch

import attnc

SHAPE = (1, 2, 5, 8)


@pytest.fixture
def saved(make):
    qkv, mask, sinks = make((3, *SHAPE), (5, 5), (2,), requires_grad=False)
    return attnc.forward(*qkv, mask=mask, sinks=sinks)


@pytest.mark.parametrize("name", ["q", "mask", "sinks", "out", "statistics"])
def test_in_place_modification_raises(saved, name):
    d_out = torch.randn_like(saved.out)
    (saved.tensors | vars(saved))[name][0].mul_(2)
    with pytest.raises(attnc.InputError, match=f"{name} was modified in place"):
        attnc.backward(saved, d_out)
    with pytest.raises(attnc.InputError, match=f"{name} was modified in place"):
        attnc.jvp(saved, {"v": d_out})


def test_output_buffer_of_a_later_forward_raises(saved):
    attnc.forward(saved.v, saved.k, saved.q, out=saved.out)
    with pytest.raises(attnc.InputError, match="out was modified in place"):
        attnc.backward(saved, saved.q)


def test_copies_and_repeated_derivatives_are_accepted(saved):
    expected = attnc.backward(saved, saved.q)["v"]
    rebuilt = attnc.Saved(**vars(saved)), dataclasses.replace(saved, k=saved.k.clone())
    for other in saved, copy.deepcopy(saved), *rebuilt:
        assert torch.equal(attnc.backward(other, saved.q)["v"], expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_outputs_may_be_slices_of_one_arena(make, mode):
    with mode():
        q, k, v, arena = make(*[SHAPE] * 3, (2, *SHAPE), requires_grad=False)
        first, second = (attnc.forward(q, k, v, out=out) for out in arena)
        assert torch.equal(attnc.backward(first, q)["v"], attnc.backward(second, q)["v"])
