"""Calls in a process that cannot create threads or allocate memory."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.cpu

PRELUDE = """
import resource, numpy as np, attnc

def limit_address_space(spare_mib):
    used_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used_bytes + (spare_mib << 20), resource.RLIM_INFINITY))

attnc.set_threads(1)
"""


def run_program(program):
    command = [sys.executable, "-c", PRELUDE + program]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize("spare_mib", [4, 30, 100])
def test_call_uses_fewer_threads_if_they_cannot_be_created(spare_mib):
    result = run_program(f"""
q = np.random.default_rng(0).standard_normal((1, 4, 256, 8), np.float32)
expected = attnc.attention(q, q, q)
limit_address_space({spare_mib})
for thread_count in 512, 512, 300:
    attnc.set_threads(thread_count)
    assert np.array_equal(attnc.attention(q, q, q), expected)
""")
    assert result.stderr.count("cannot create") == 2


def test_out_of_memory_error_gives_the_workspace_size():
    result = run_program("""
def make_call(sequence_count):
    q = np.zeros((1, sequence_count, 1), np.float32)
    offsets = np.arange(sequence_count + 1, dtype=np.int32)
    return dict(q=q, k=q, v=q, q_offsets=offsets, kv_offsets=offsets, keep="(i + j) % 3 == 0")

call = make_call(1 << 20)
print(attnc.forward_workspace_bytes(**call))
limit_address_space(32)
try:
    attnc.attention(**call)
except MemoryError as error:
    print(error)
""")
    size, message = result.stdout.splitlines()
    assert f"cannot allocate {size} bytes for the workspace" in message
