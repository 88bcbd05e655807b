"""Q, K and V from a pretrained model, whose scores are far from normally distributed."""

from pathlib import Path

import pytest
from harness import BSHD, check_any_values
from reference import DTYPES
from safetensors.numpy import load_file
from training import check_step_on_any_values, random_d_out

CAPTURE = Path(__file__).parents[2] / "examples/data/smollm2.safetensors"


def load(dtype="bf16"):
    tensors = load_file(CAPTURE)
    return (tensors[name].astype(DTYPES[dtype]) for name in "qkv")


def test_prefill(device, every_dtype):
    check_any_values(device, *load(every_dtype), causal=True)


@pytest.mark.brief
def test_prefill_in_the_models_own_layout(device):
    check_any_values(device, *map(BSHD, load()), causal=True)


@pytest.mark.parametrize("new_tokens", [1, 5])
def test_decode(device, new_tokens):
    q, k, v = load()
    check_any_values(device, q[:, :, -new_tokens:], k, v, causal=True, align="bottom_right")


def test_sliding_window(device):
    check_any_values(device, *load(), causal=True, window=(100, 0))


def test_gradients(device, rng, every_dtype):
    q, k, v = load(every_dtype)
    check_step_on_any_values(device, q, k, v, None, random_d_out(rng, q, v), causal=True)
