"""What one process computes, which the tests in tests/python hold to the float64 reference."""

import torch

import attnc.torch

OPERANDS = "q", "k", "v", "mask"
TOLERANCE = {torch.float16: 1e-3, torch.bfloat16: 8e-3, torch.float32: 1e-5, torch.float64: 1e-12}


def draw(dtype=torch.float32, **shapes):
    return {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}


def differentiate(attention, inputs, d_out, d_lse, **spec):
    """`out`, `lse`, and the gradient of each floating input, by name."""
    leaves = {name: x.detach().requires_grad_(x.is_floating_point()) for name, x in inputs.items()}
    operands = {name: x for name, x in leaves.items() if name in OPERANDS}
    if tensors := {name: x for name, x in leaves.items() if name not in OPERANDS}:
        operands["tensors"] = tensors
    out, lse = attention(**operands, return_lse=True, **spec)
    torch.autograd.backward([out, lse], [d_out, d_lse])
    gradients = {name: x.grad for name, x in leaves.items() if x.requires_grad}
    return {"out": out.detach(), "lse": lse.detach(), **gradients}


def alone(inputs, d_out, d_lse, **spec):
    """In float32 at least, so that the bounds for 16 bits are left to the call under test."""

    def widened(x):
        return x.float() if x.element_size() == 2 else x

    wide = {name: widened(x) for name, x in inputs.items()}
    return differentiate(attnc.torch.attention, wide, widened(d_out), d_lse, **spec)


def assert_close(actual, expected, dtype=torch.float32):
    assert actual.keys() == expected.keys()
    for name, value in actual.items():
        assert value.shape == expected[name].shape, name
        difference = torch.where(value == expected[name], 0, value.double() - expected[name])
        norm = expected[name].double().nan_to_num(neginf=0).norm()
        slack = 1 if name in ("out", "lse") else 2
        assert difference.norm() <= slack * TOLERANCE[dtype] * norm, name
