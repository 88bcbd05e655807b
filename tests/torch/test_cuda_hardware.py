"""Behaviour of the hardware that the compiler relies on and the simulator can only assume."""

import pytest
import torch

import attnc

pytestmark = pytest.mark.cuda

TOLERANCES = {torch.float16: 1e-3, torch.bfloat16: 8e-3}


def compute_error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def compute_reference(q, k, v):
    return (q.double() @ k.double().mT * q.shape[-1] ** -0.5).softmax(-1) @ v.double()


@pytest.mark.parametrize(("dtype", "kv_len"), [(torch.float16, 2**17), (torch.bfloat16, 2**20)])
def test_longest_accumulation_inside_the_tensor_core(dtype, kv_len):
    """With a non-zero mean, truncation is a bias. So many query tiles rule out split-KV."""
    q = (torch.randn(1, 264, 192, 64, device="cuda") / 10).to(dtype)
    k = torch.randn(1, 1, kv_len, 64, device="cuda").to(dtype)
    v = (torch.randn(1, 1, kv_len, 64, device="cuda") / 4 + 1.3).to(dtype)
    actual = attnc.attention(q, k, v)[:, :1, :32]
    assert compute_error(actual, compute_reference(q[:, :1, :32], k, v)) <= TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("score_deviation", [1, 4, 10, 20, 40])
def test_softcap_is_accurate_with_the_hardware_tanh(make, dtype, score_deviation):
    q, k, v = make(*[(1, 4, 1024, 128)] * 3, dtype=dtype, requires_grad=False)
    scale, softcap = score_deviation / 128**0.5, 50.0

    def attend_unfused(compute_dtype, storage_dtype):
        scores = q.to(compute_dtype) @ k.to(compute_dtype).mT * scale
        weights = (softcap * (scores / softcap).tanh()).softmax(-1).to(storage_dtype)
        return (weights.to(compute_dtype) @ v.to(compute_dtype)).to(storage_dtype)

    expected = attend_unfused(torch.float64, torch.float64)
    rounding_error = compute_error(attend_unfused(torch.float32, dtype), expected)
    actual = attnc.attention(q, k, v, scale=scale, softcap=softcap)
    assert compute_error(actual, expected) <= max(TOLERANCES[dtype], 2 * rounding_error)


@pytest.mark.parametrize(
    "strides",
    [(51200, 64, 256, 1), (0, 0, 64, 1), (64, 16, 8, 1)],
    ids=["decreasing", "zero", "overlapping"],
)
def test_tensor_map_takes_strides_that_cuda_does_not_document(make, strides):
    q, storage = make((2, 4, 128, 64), 102400, dtype=torch.bfloat16, requires_grad=False)
    k = storage.as_strided((2, 4, 200, 64), strides)
    assert compute_error(attnc.attention(q, k, k), compute_reference(q, k, k)) <= 8e-3


def test_tensor_map_takes_a_base_address_before_the_allocation(make):
    q, k = make((1, 1, 128, 64), (1, 1, 2**18, 64), dtype=torch.bfloat16, requires_grad=False)
    actual = attnc.attention(q, k, k, kv_lens=torch.tensor([300], device="cuda"))
    assert compute_error(actual, compute_reference(q, k[:, :, :300], k[:, :, :300])) <= 8e-3
