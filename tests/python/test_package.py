"""The package as a whole, mostly in fresh processes."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import attnc

EXAMPLES = Path(__file__).parents[2] / "examples"


def python(*arguments, **variables):
    search_path = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": search_path} | variables
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def on_device(device, code, **variables):
    setup = f"""
import os, attnc, devices, harness, numpy
inputs = harness.random_inputs(numpy.random.default_rng(0), "bf16", 2, 4, 60, 64)
def check(): harness.check(devices.DEVICES["{device.name}"](), *inputs)
def check_in_child():
    if (child := os.fork()) == 0:
        check()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""
    return python("-c", setup + textwrap.dedent(code), **variables)


def test_import_loads_no_cuda_and_no_array_library():
    code = """
        import sys, attnc
        maps = open("/proc/self/maps").read()
        print([name for name in ("libcuda.", "libnvrtc") if name in maps])
        print([name for name in ("numpy", "torch", "jax", "cupy") if name in sys.modules])
    """
    assert python("-c", textwrap.dedent(code)).split() == ["[]", "[]"]


def test_next_process_compiles_nothing(device, tmp_path):
    code = "check(); print(attnc.stats()['compiles'], attnc.stats()['disk_hits'])"
    assert on_device(device, code, ATTNC_CACHE_DIR=str(tmp_path)) == "1 0"
    assert on_device(device, code, ATTNC_CACHE_DIR=str(tmp_path), ATTNC_NO_JIT="1") == "0 1"


def test_fork_after_import(device):
    assert on_device(device, "check_in_child(); print('right')") == "right"


def test_fork_after_a_cpu_call(device):
    code = "attnc.attention(*inputs); check_in_child(); check(); print('right')"
    assert on_device(device, code) == "right"


@pytest.mark.cpu
def test_memory_is_linear_with_grouped_heads_and_a_mask(device):
    code = """
        def peak_after(length):
            rng = numpy.random.default_rng(0)
            inputs = harness.random_inputs(rng, "f32", 1, 8, length, 8, kv_heads=2)
            attnc.attention(*inputs, mask=numpy.arange(length).reshape(1, 1, 1, -1) % 4 > 0)
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        attnc.set_threads(2)
        print(-peak_after(1024) + peak_after(4096))
    """
    assert int(on_device(device, code)) < 4096**2 // 2 // 1024  # Half a byte a score of one head.


def test_supports_compiles_nothing():
    before = attnc.stats()
    spec = {"dtype": "bf16", "heads": 8, "head_dim": 128, "causal": True, "mask": "bool"}
    for target in "cpu", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120":
        assert attnc.supports(spec, target)
        assert attnc.supports(spec, target).reason == ""
        assert attnc.supports(spec | {"dropout": 0.1}, target, backward=True)
    refusal = attnc.supports(spec | {"dtype": "f64"}, "sm_90a")
    assert not refusal
    assert "f64" in refusal.reason
    assert "f64" in attnc.supports(spec | {"dtype": "f64"}, "sm_90a", backward=True).reason
    assert "4096" in attnc.supports('{"head_dim": 4096}', "cpu").reason
    assert attnc.stats() == before


def test_threads_can_be_limited():
    default = attnc.get_threads()
    attnc.set_threads(1)
    assert attnc.get_threads() == 1
    attnc.set_threads(0)
    assert attnc.get_threads() == default


@pytest.mark.cpu
def test_example():
    assert python(EXAMPLES / "attention.py").startswith("(1, 8, 512, 64)")


@pytest.mark.cpu
def test_training_example():
    accuracies = [float(line.split()[-1]) for line in python(EXAMPLES / "train.py").splitlines()]
    assert accuracies[0] < 0.2
    assert accuracies[-1] > 0.95


def test_command():
    assert attnc.__version__ in python("-m", "attnc", "--version")


DAEMON_PROGRAM = """
import threading, time, attnc
{setup}
def call_forever():
    while True:
        {call}
{call}
for _ in range(3):
    threading.Thread(target=call_forever, daemon=True).start()
time.sleep(0.2)
print("exiting")
"""
NUMPY_SETUP = "import numpy; q = numpy.ones((1, 4, 128, 8), 'f')"
TORCH_SETUP = "import torch, attnc.torch; q = torch.ones(1, 4, 128, 8)"


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("setup", "call"),
    [
        (NUMPY_SETUP, "attnc.attention(q, q, q)"),
        (NUMPY_SETUP, "attnc.backward(attnc.forward(q, q, q), q)"),
        (
            NUMPY_SETUP + "; dims = iter(range(1, 500))",
            "attnc.attention(q, q, q[..., [0] * next(dims)])",
        ),
        (TORCH_SETUP, "attnc.torch.scaled_dot_product_attention(q, q, q)"),
    ],
    ids=["inference", "training", "compiling", "torch"],
)
def test_exit_while_daemon_threads_are_in_a_call(setup, call):
    if "torch" in setup:
        pytest.importorskip("torch")
    assert python("-c", DAEMON_PROGRAM.format(setup=setup, call=call)) == "exiting"
