"""Routing torch's own function to attnc."""

import subprocess
import sys
import threading

import pytest
import torch
from support import assert_close, check, launching, math_sdpa
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as torch_sdpa
from torch.testing._internal.two_tensor import TwoTensor

import attnc
from attnc.torch import disable, enable, fallbacks, is_enabled

SMALL = [(2, 3, 5, 8)] * 3


def test_enable_and_disable_nest_and_restore(make):
    inputs = make(*SMALL)

    def expect(routed):
        assert is_enabled() == routed
        assert torch.backends.mha.get_fastpath_enabled()
        with launching(int(routed)):
            torch_sdpa(*inputs)

    expect(False)
    with enable():
        expect(True)
        with enable(), disable():
            expect(False)
        expect(True)
    expect(False)
    enable()
    enable()
    expect(True)
    disable()
    expect(False)


@pytest.mark.filterwarnings("error")
def test_gradients_modes_and_threads_are_routed(make, device):
    enable()
    inputs = make(*SMALL, (5, 5))
    check(torch_sdpa, math_sdpa, *inputs, scale=0.3)
    with torch.inference_mode(), launching(1):
        torch_sdpa(*inputs)
    with torch.autocast(device, torch.bfloat16), launching(1):
        assert torch_sdpa(*inputs).dtype == torch.bfloat16
    with launching(1):
        torch.vmap(torch_sdpa)(*inputs[:3])
    with launching(1):
        thread = threading.Thread(target=torch_sdpa, args=inputs)
        thread.start()
        thread.join()


def test_fast_path_of_transformer_layers_is_routed(make, device):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True, device=device).eval()
    (x,) = make((2, 5, 16))
    with torch.no_grad():
        expected = layer(x)
        with enable(), launching(1):
            assert_close(layer(x), expected)


def test_a_refused_call_goes_back_is_counted_and_is_logged_once(make, caplog):
    inputs = make(*[(1, 1, 3, 2000)] * 3)
    expected = torch_sdpa(*inputs)
    before = attnc.stats()
    with enable():
        outs = [torch_sdpa(*inputs) for _ in range(3)]
    assert torch.equal(outs[0], expected)
    assert torch.equal(*(torch.autograd.grad(x.sum(), inputs[0])[0] for x in (outs[0], expected)))
    assert attnc.stats() == before | {"fallbacks": before["fallbacks"] + 3}
    assert [count for reason, count in fallbacks().items() if "is 2000" in reason] == [3]
    assert caplog.text.count("head_dim is 2000") == 1


def test_a_kernel_that_cannot_be_had_goes_back(make, monkeypatch, caplog):
    monkeypatch.setenv("ATTNC_NO_JIT", "1")
    inputs = make(*[(1, 1, 3, 13)] * 3)
    expected = torch_sdpa(*inputs)
    with enable():
        assert torch.equal(torch_sdpa(*inputs), expected)
    assert "ATTNC_NO_JIT" in caplog.text


def test_wrong_arguments_get_torchs_own_error(make):
    inputs = make((2, 3, 5, 8), (2, 3, 5, 4), (2, 3, 5, 8))
    with pytest.raises(RuntimeError) as own:
        torch_sdpa(*inputs)
    with enable(), launching(0), pytest.raises(RuntimeError) as routed:
        torch_sdpa(*inputs)
    assert str(routed.value) == str(own.value)


def test_other_kinds_of_tensor_go_back(make):
    q, other = make((2, 3, 5, 8), (2, 3, 5, 8), requires_grad=False)
    pair = TwoTensor(q, other)
    nested = torch.nested.as_nested_tensor([q[0], q[1, :, :2]])
    with enable():
        assert_close(torch_sdpa(pair, pair, pair).b, math_sdpa(other, other, other))
        assert_close(torch_sdpa(nested, nested, nested)[0], math_sdpa(q, q, q)[0])
        assert torch_sdpa(*[q.to("meta")] * 3).is_meta
    reasons = ["an input is a TwoTensor", "an input is nested or sparse", "the inputs are on meta"]
    assert set(reasons) <= fallbacks().keys()


def test_asking_for_the_math_back_end_gives_second_derivatives(make):
    q, k, v = make(*SMALL)
    with enable(), sdpa_kernel(SDPBackend.MATH):
        (d_q,) = torch.autograd.grad(torch_sdpa(q, k, v).sum(), q, create_graph=True)
    d_q.square().sum().backward()
    assert k.grad.any()


FRESH_PROCESS = """
import os, sys, torch
torch.set_num_threads(3)
q = torch.randn(1, 8, 256, 64)
torch.nn.functional.scaled_dot_product_attention(q, q, q)
threads = len(os.listdir("/proc/self/task"))

import attnc, attnc.torch
expected = torch.nn.functional.scaled_dot_product_attention(q, q, q)
assert attnc.stats()["launches"] == 0
assert "torch._dynamo" not in sys.modules and not torch.cuda.is_initialized()
with attnc.torch.enable():
    out = torch.nn.functional.scaled_dot_product_attention(q.requires_grad_(), q, q)
out.sum().backward()
assert attnc.stats()["launches"] == 2 and torch.allclose(out, expected, atol=1e-5)
assert len(os.listdir("/proc/self/task")) == threads

if (child := os.fork()) == 0:
    torch.set_num_threads(1)  # As a DataLoader's workers do.
    os._exit(not torch.equal(attnc.torch.scaled_dot_product_attention(q, q, q), out))
assert os.waitpid(child, 0)[1] == 0
"""


@pytest.mark.cpu
def test_importing_changes_nothing_and_calls_start_no_threads():
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", FRESH_PROCESS]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (0, "")
