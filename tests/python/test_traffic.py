"""The memory traffic of the benchmark's GPU rows, at short lengths."""

import numpy as np
import pytest
from counters import launches_in, needs_counters
from variants import call_of, paged, placed, with_lengths

import attnc

pytestmark = [pytest.mark.cuda, needs_counters]

LENGTH = 384
POSITIONS = np.arange(LENGTH, dtype=np.int32)
TABLE = {"t": np.linspace(0, 1, 257, dtype=np.float32)}
ROWS = {
    **{f"d{dim}": {"dim": dim} for dim in (40, 64, 128, 256, 512)},
    "f32": {"dtype": "f32", "dim": 64},
    "window": {"causal": True, "window": (100, 0)},
    "padding": {"mask": np.tile(POSITIONS < 300, (LENGTH, 1))},
    "documents": {"causal": True, "keep": "d[i] == d[j]", "tensors": {"d": POSITIONS // 150}},
    "dropout": {"dropout": 0.1, "seed": 1},
    "softcap": {"causal": True, "softcap": 30},
    "alibi": {"causal": True, "score": "s + t[h] * (j - i)", "tensors": TABLE},
    "bias": {"dtype": "f16", "mask": np.ones((LENGTH, LENGTH), np.float16)},
    "relative": {"score": "s + t[clamp(j - i, -128, 128) + 128]", "tensors": TABLE},
}


def full_device(device, rng, dtype="bf16", dim=128, **keywords):
    """With fewer heads, the cost model would take smaller tiles than the benchmark's."""
    return call_of(rng, dtype, 1, device.workers, LENGTH, dim, **keywords)


def decoding(rng, page_size):
    call = call_of(rng, "bf16", 1, 8, 1, 128, kv_heads=2, kv_len=2048)
    return paged(rng, with_lengths(call, [2048]), page_size) if page_size else call


def total(counter, launches):
    assert launches
    return sum(launch[counter] for launch in launches)


@pytest.mark.parametrize("row", ROWS)
def test_training_has_no_bank_conflicts(device, rng, row):
    call = placed(device, full_device(device, rng, **ROWS[row]))
    launches = launches_in(lambda: attnc.backward(attnc.forward(**call), call["q"]))
    assert total("bank_conflicts", launches) == 0


def test_a_tangent_has_no_bank_conflicts(device, rng):
    call = placed(device, full_device(device, rng))
    assert total("bank_conflicts", launches_in(lambda: attnc.jvp(attnc.forward(**call), call))) == 0


@pytest.mark.parametrize("dim", [64, 128, 256])
def test_forward_reads_keys_once_for_each_tile_of_queries(device, rng, dim):
    call = full_device(device, rng, dim=dim)
    launches = launches_in(lambda: attnc.attention(**placed(device, call)))
    size = call["q"].nbytes
    assert total("global_bytes_read", launches) <= size + LENGTH // 128 * 2 * size
    assert total("global_bytes_written", launches) == size


@pytest.mark.parametrize("page_size", [0, 16])
def test_decoding_reads_the_cache_once(device, rng, page_size):
    call = decoding(rng, page_size)
    launches = launches_in(lambda: attnc.attention(**placed(device, call)))
    assert total("bank_conflicts", launches) == 0
    # Each copy of 16 bytes from a page first reads the page's number, which has 4.
    allowed = 1.26 if page_size else 1.01
    assert total("global_bytes_read", launches) <= allowed * 2 * call["k"].nbytes
