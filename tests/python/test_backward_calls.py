"""What happens around the backward's kernels: validation, the cache, threads and graphs."""

import ctypes
import dataclasses
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from cuda_driver import call, captured, query
from harness import Output, assert_right, random_inputs
from training import assert_gradients_right, check_backward, random_d_out

import attnc
from attnc import RandomState


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def placed(device, value):
    if isinstance(value, dict):
        return {name: placed(device, item) for name, item in value.items()}
    if isinstance(value, RandomState):
        return RandomState(placed(device, value.seed), placed(device, value.offset))
    return device.put(value) if isinstance(value, np.ndarray) else value


def assert_refused(function, words):
    before = attnc.stats()["launches"]
    with pytest.raises(attnc.InputError) as raised:
        function()
    assert [word for word in words if word not in str(raised.value)] == [], raised.value
    assert attnc.stats()["launches"] == before


INPUTS = {"q": ones(2, 4, 3, 64), "k": ones(2, 2, 5, 64), "v": ones(2, 2, 5, 64)}
WORD = ones(1, dtype=np.int64)

BAD_FORWARDS = {
    "p above one": ({"dropout": 1.5}, ["dropout", "1.5"]),
    "negative p": ({"dropout": -0.1}, ["dropout", "-0.1"]),
    "p of nan": ({"dropout": float("nan")}, ["dropout", "nan"]),
    "negative seed": ({"dropout": 0.5, "seed": -1}, ["seed", "-1"]),
    "huge offset": ({"random": RandomState(1, 2**64)}, ["random.offset", str(2**64)]),
    "half in memory": ({"random": RandomState(WORD, 0)}, ["random.seed", "both"]),
    "narrow seed": ({"random": RandomState(ones(1, dtype=np.int32), WORD)}, ["random.seed", "64"]),
    "empty offset": ({"random": RandomState(WORD, WORD[:0])}, ["random.offset", "one"]),
    "lse shape": ({"lse": ones(2, 4, 7)}, ["lse", "7", "3"]),
    "lse dtype": ({"lse": ones(2, 4, 3, dtype=np.float16)}, ["lse", "f16", "f32"]),
    "statistics": ({"statistics": ones(2, 4, 3)}, ["statistics"]),
}


@pytest.mark.parametrize("case", BAD_FORWARDS)
def test_bad_forward_is_explained_and_launches_nothing(device, case):
    changes, words = BAD_FORWARDS[case]
    arguments = placed(device, INPUTS | changes)
    assert_refused(lambda: attnc.forward(**arguments), words)


BAD_BACKWARDS = {
    "d_out shape": ({}, {"d_out": ones(2, 4, 3, 9)}, ["d_out", "9", "64"]),
    "d_out dtype": ({}, {"d_out": ones(2, 4, 3, 64, dtype=np.float16)}, ["d_out", "f16", "f32"]),
    "no d_out": ({}, {"d_out": None}, ["d_out"]),
    "d_lse shape": ({}, {"d_lse": ones(2, 4, 7)}, ["d_lse", "7", "3"]),
    "gradient shape": ({}, {"out": {"k": ones(2, 4, 5, 64)}}, ["d_k", "4", "2"]),
    "unknown gradient": ({}, {"wrt": ["bias"]}, ["bias", "mask"]),
    "unused array": ({}, {"wrt": "q", "out": {"k": INPUTS["k"]}}, ["'k'", "wrt"]),
    "no mask": ({}, {"wrt": "mask"}, ["mask"]),
    "bool mask": ({"mask": ones(3, 5, dtype=bool)}, {"wrt": "mask"}, ["mask", "bool"]),
    "small workspace": ({}, {"workspace": ones(3)}, ["workspace", "12"]),
    "workspace with gaps": ({}, {"workspace": ones(99999)[::2]}, ["workspace", "dense"]),
    "no statistics": ({"statistics": None}, {}, ["statistics"]),
    "statistics of another call": ({"statistics": ones(2, 2, 4, 8)}, {}, ["statistics"]),
    "no random state": ({"spec": {"dropout": 0.5}}, {}, ["random"]),
}


@pytest.mark.parametrize("case", BAD_BACKWARDS)
def test_bad_backward_is_explained_and_launches_nothing(device, case):
    fields, changes, words = BAD_BACKWARDS[case]
    saved = dataclasses.replace(attnc.forward(**placed(device, INPUTS)), **placed(device, fields))
    arguments = placed(device, {"d_out": INPUTS["q"]} | changes)
    assert_refused(lambda: attnc.backward(saved, **arguments), words)


@pytest.mark.cuda
def test_host_arrays_are_refused_beside_gpu_inputs(device):
    inputs = placed(device, INPUTS)
    saved, random = attnc.forward(**inputs), RandomState(WORD, WORD)
    assert_refused(lambda: attnc.forward(**inputs, dropout=0.5, random=random), ["seed", "device"])
    assert_refused(lambda: attnc.backward(saved, INPUTS["q"]), ["d_out", "cpu", "cuda"])
    workspace = ones(99999)
    assert_refused(lambda: attnc.backward(saved, saved.out, workspace=workspace), ["workspace"])


@pytest.mark.cuda
def test_backward_on_another_stream_gets_a_workspace(device, rng):
    q, k, v = random_inputs(rng, "bf16", 1, 2, 70, 64)
    d_out, saved = random_d_out(rng, q, v), attnc.forward(*map(device.put, (q, k, v)))
    given = device.put(d_out)
    assert attnc.workspace_bytes(saved, given) > 0
    with device.current():
        stream = query(ctypes.c_void_p, "cuStreamCreate", 0)
        gradients = attnc.backward(saved, given, stream=stream.value)
        call("cuStreamSynchronize", stream)
    actual = {name: np.asarray(x) for name, x in gradients.items()}
    assert_gradients_right(actual, q, k, v, None, d_out)


def test_sizes_and_scale_are_not_compiled_into_the_backward(device, rng, q_len):
    """The tiles follow the shape in coarse steps, and these two calls are within one."""
    check_backward(device, rng, *random_inputs(rng, "bf16", 1, 2, q_len, 64), window=(9, 1))
    compiles = attnc.stats()["compiles"]
    inputs = random_inputs(rng, "bf16", 2, 1, q_len + 9, 64, kv_len=q_len + 5)
    check_backward(device, rng, *inputs, window=(50, 4), align="top_left", scale=0.1)
    assert attnc.stats()["compiles"] == compiles


def test_backward_on_a_new_thread(device, rng):
    """As under an autograd engine, whose thread has made no CUDA call before."""
    q, k, v = random_inputs(rng, "bf16", 1, 2, 70, 64)
    d_out, saved = random_d_out(rng, q, v), attnc.forward(*map(device.put, (q, k, v)))
    with ThreadPoolExecutor(3) as pool:
        for gradients in pool.map(attnc.backward, [saved] * 3, [device.put(d_out)] * 3):
            actual = {name: np.asarray(x) for name, x in gradients.items()}
            assert_gradients_right(actual, q, k, v, None, d_out)


@pytest.mark.cuda
def test_each_replay_of_a_graph_has_its_own_mask(device, rng, q_len):
    q, k, v = random_inputs(rng, "bf16", 1, 2, q_len, 64, kv_len=140)
    d_out = random_d_out(rng, q, v)
    *inputs, given = map(device.put, (q, k, v, d_out))
    memory, offset = device.place(np.zeros(1, np.uint64))
    spec = {"dropout": 0.5, "random": RandomState(device.put(np.full(1, 7, np.uint64)), offset)}
    saved = attnc.forward(*inputs, **spec)
    gradients = attnc.backward(saved, given)
    workspace = Output(device, [attnc.workspace_bytes(saved, given)], np.uint8).array

    def work(stream):
        attnc.forward(*inputs, out=saved.out, statistics=saved.statistics, stream=stream, **spec)
        attnc.backward(saved, given, out=gradients, workspace=workspace, stream=stream)

    with device.current():
        graph = captured(work)
        for value in np.array([[4], [2**40]], np.uint64):
            memory.write(0, value.ctypes.data, value.nbytes)
            call("cuGraphLaunch", graph, None)
            drawn = {"dropout": 0.5, "seed": 7, "offset": int(value[0])}
            assert_right(np.asarray(saved.out), q, k, v, **drawn)
            actual = {name: np.asarray(x) for name, x in gradients.items()}
            assert_gradients_right(actual, q, k, v, None, d_out, **drawn)
