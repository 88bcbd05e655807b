"""What happens around a kernel: validation, the cache, threads, streams and contexts."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda_driver import call, captured, query
from devices import Cuda
from harness import DENSE, assert_right, check, random_inputs

import attnc


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


BAD_CALLS = {
    "lengths of k and v": ({"k": ones(2, 2, 5, 8), "v": ones(2, 2, 6, 8)}, ["v", "5", "6"]),
    "head dims": ({"k": ones(2, 2, 5, 16)}, ["k", "8", "16"]),
    "batch": ({"k": ones(3, 2, 5, 8), "v": ones(3, 2, 5, 8)}, ["k", "2", "3"]),
    "heads that do not divide": ({"k": ones(2, 3, 5, 8), "v": ones(2, 3, 5, 8)}, ["4", "3"]),
    "no key heads": ({"k": ones(2, 0, 5, 8), "v": ones(2, 0, 5, 8)}, ["heads", "4", "0"]),
    "dtypes": ({"v": ones(2, 2, 5, 8, dtype=np.float16)}, ["v", "f16", "f32"]),
    "integer q": ({"q": ones(2, 4, 3, 8, dtype=np.int32)}, ["q", "32"]),
    "rank": ({"q": ones(1, 2, 4, 3, 8)}, ["q", "5"]),
    "mask shape": ({"mask": ones(3, 7)}, ["mask", "7", "5"]),
    "mask dtype": ({"mask": ones(3, 5, dtype=np.float16)}, ["mask", "f16"]),
    "out shape": ({"out": ones(2, 4, 3, 9)}, ["out", "9", "8"]),
    "out dtype": ({"out": ones(2, 4, 3, 8, dtype=np.float16)}, ["out", "f16", "f32"]),
    "no alignment": ({"causal": True}, ["align", "3", "5"]),
    "unknown alignment": ({"align": "middle"}, ["align", "middle", "top_left"]),
    "misspelt key": ({"casual": True}, ["casual", "causal"]),
    "negative window": ({"window": [-2, 0], "align": "top_left"}, ["window", "-2"]),
    "scale of nan": ({"scale": float("nan")}, ["scale", "nan"]),
    "stated dtype": ({"dtype": "bf16"}, ["bf16", "f32"]),
}


@pytest.mark.parametrize("case", BAD_CALLS)
def test_bad_call_is_explained_and_launches_nothing(device, case):
    changes, words = BAD_CALLS[case]
    arguments = {"q": ones(2, 4, 3, 8), "k": ones(2, 2, 5, 8), "v": ones(2, 2, 5, 8)} | changes
    placed = {n: device.put(x) if isinstance(x, np.ndarray) else x for n, x in arguments.items()}
    before = attnc.stats()
    with pytest.raises(attnc.InputError) as raised:
        attnc.attention(**placed)
    assert [word for word in words if word not in str(raised.value)] == []
    assert attnc.stats() == before


@pytest.mark.cuda
def test_arrays_on_different_devices(device, rng):
    q, k, v = random_inputs(rng, "f32")
    with pytest.raises(attnc.InputError, match=r"k.*cpu.*cuda"):
        attnc.attention(device.put(q), k, device.put(v))


def test_sizes_and_scale_are_not_compiled_in(device, rng):
    check(device, *random_inputs(rng, "bf16", 1, 2, 5, 64, kv_heads=1), window=(1, 1))
    before = attnc.stats()
    for batch, length, scale, reach in (2, 6, 0.2, 0), (3, 7, -0.1, 2):
        inputs = random_inputs(rng, "bf16", batch, 2 * batch, length, 64, kv_heads=batch)
        check(device, *inputs, scale=scale, window=(reach, 1))
    after = attnc.stats()
    assert after["compiles"] == before["compiles"]
    assert after["cache_hits"] == before["cache_hits"] + 2
    assert after["launches"] == before["launches"] + 2


def test_threads_share_a_cold_kernel(device, rng):
    calls = [random_inputs(rng, "f16", 1, 2, 30, 24) for _ in range(6)]
    compiles = attnc.stats()["compiles"]
    with ThreadPoolExecutor(len(calls)) as pool:
        list(pool.map(lambda inputs: check(device, *inputs), calls))
    assert attnc.stats()["compiles"] <= compiles + 1


def current_context():
    return query(ctypes.c_void_p, "cuCtxGetCurrent").value


@pytest.mark.cuda
def test_first_cuda_call_of_a_thread_is_the_launch(device, rng):
    inputs = random_inputs(rng, "bf16")
    check(device, *inputs)
    q, k, v, out = map(device.put, (*inputs, DENSE.poisoned(inputs[0].shape, inputs[0].dtype)))
    with ThreadPoolExecutor(1) as pool:
        pool.submit(attnc.attention, q, k, v, out=out).result()
    assert_right(np.asarray(out), *inputs)


@pytest.mark.cuda
def test_second_gpu_while_the_first_is_current(device, rng):
    if query(ctypes.c_int, "cuDeviceGetCount").value < 2:
        pytest.skip("needs two GPUs")
    inputs = random_inputs(rng, "bf16")
    with device.current():
        for gpu in device, Cuda(1):
            check(gpu, *inputs)
            assert current_context() == device.context.value


@pytest.mark.cuda
@pytest.mark.parametrize("dtype", ["f32", "bf16"])
def test_launch_is_captured_in_a_graph(device, rng, dtype):
    inputs = random_inputs(rng, dtype, 1, 2, 9)
    check(device, *inputs)
    q, k, v, out = map(device.put, (*inputs, DENSE.poisoned(inputs[0].shape, inputs[0].dtype)))
    with device.current():
        graph = captured(lambda stream: attnc.attention(q, k, v, out=out, stream=stream))
        assert np.isnan(np.asarray(out)).all()
        call("cuGraphLaunch", graph, None)
    assert_right(np.asarray(out), *inputs)
