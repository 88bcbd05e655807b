"""The stand-in driver's refusals, streams and graphs, and the launcher's options."""

import ctypes as c
import os
import resource
import subprocess
import sys
import threading

import numpy as np
import pytest
from cuda_driver import MAX_DYNAMIC_SHARED
from nvrtc_compiler import ptx_of
from simulator import BUILD, FLOAT16, HERE, Simulator, read_lines, refused

FILL = """extern "C" __global__ void kernel(int* out, int value) {
  out[blockIdx.x * blockDim.x + threadIdx.x] = value; }"""
GLOBAL_MODE, RELAXED_MODE, NON_BLOCKING = 0, 2, 1


def fill_kernel(gpu):
    return gpu.load(ptx_of(FILL, "80"))


def test_calls_need_initialisation_and_a_context():
    gpu = Simulator()
    with refused("NOT_INITIALIZED"):
        gpu.attribute(1)
    function, out = fill_kernel(gpu.start()), gpu.empty(32, np.int32)
    gpu.cuCtxSetCurrent(None)
    for call in (lambda: gpu.empty(1, np.int8), lambda: gpu.launch(function, [out, c.c_int()], 1)):
        with refused("INVALID_CONTEXT"):
            call()


def test_a_context_is_current_in_one_thread_only():
    gpu, seen = Simulator().start(), []
    thread = threading.Thread(target=lambda: seen.append(gpu.get("cuCtxGetCurrent").value))
    thread.start()
    thread.join()
    assert seen == [None]
    assert gpu.get("cuCtxGetCurrent").value


def test_modules_must_be_ptx_for_this_gpu():
    gpu = Simulator(arch="sm_120").start()
    with refused("NO_BINARY_FOR_GPU"):
        gpu.get("cuModuleLoadData", b"\x7fELF\x02\x01")
    with refused("INVALID_PTX"):
        gpu.load(ptx_of(FILL, "90a"))
    with refused("UNSUPPORTED_PTX_VERSION"):
        gpu.load(ptx_of(FILL, "80").replace(".version 9.0", ".version 9.1"))
    with refused("NOT_FOUND"):
        gpu.load(ptx_of(FILL, "80"), "other")


@pytest.mark.parametrize(
    ("instruction", "named"),
    [
        ("vabsdiff.u32.u32.u32 %r1, %r1, %r1;", "unknown instruction vabsdiff"),
        ("add.odd.s32 %r1, %r1, 1;", "unknown modifier .odd"),
        ("add.s64 %r1, %r1, 1;", "register %r1 has the wrong size"),
        ("wgmma.fence.sync.aligned;", "needs .target sm_90a"),
        ("bra nowhere;", "unknown label nowhere"),
        ("add.s32 %r1 %r1;", "expected ';'"),
    ],
)
def test_an_unknown_instruction_is_named(instruction, named):
    gpu = Simulator().start()
    with refused("INVALID_PTX"):
        gpu.load(ptx_of(FILL, "80").replace("ret;", instruction))
    assert named in gpu.message
    assert "PTX line" in gpu.message


@pytest.mark.parametrize(
    ("arch", "kib"), [("sm_80", 163), ("sm_86", 99), ("sm_89", 99), ("sm_90", 227), ("sm_120", 99)]
)
def test_shared_memory_limits(arch, kib):
    gpu = Simulator(arch=arch).start()
    function, arguments = fill_kernel(gpu), [gpu.empty(32, np.int32), c.c_int(1)]
    with refused("INVALID_VALUE"):
        gpu.launch(function, arguments, 32, shared=48 * 1024 + 1)
    with refused("INVALID_VALUE"):
        gpu.cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED, kib * 1024 + 1)
    gpu.run(function, arguments, 32, shared=kib * 1024)
    occupancy = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
    assert gpu.get(occupancy, function, 32, c.c_size_t(kib * 1024), kind=c.c_int).value == 1


@pytest.mark.parametrize(
    ("threads", "blocks"),
    [
        (1025, 1),
        ((64, 32), 1),
        ((1, 1, 65), 1),
        (0, 1),
        (1, 0),
        (1, (1, 65536)),
        (1, (1, 1, 65536)),
    ],
)
def test_launch_limits(threads, blocks):
    gpu = Simulator().start()
    with refused("INVALID_VALUE"):
        gpu.launch(fill_kernel(gpu), [gpu.empty(1, np.int32), c.c_int()], threads, blocks)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"misalign": 32}, "aligned to 64"),
        ({"address": 8}, "global address"),
        ({"extents": [0, 64]}, "extent 0"),
        ({"extents": [64, 2**32 + 1]}, "extent 1"),
        ({"strides": [136]}, "stride 1"),
        ({"strides": [2**40]}, "stride 1"),
        ({"box": [257, 8]}, "box side 1"),
        ({"box": [8, 4]}, "no multiple of 16"),
        ({"box": [8, 64], "swizzle": 2}, "more than the swizzle"),
        ({"box": [1] * 5 + [8]}, "rank"),
        ({"data_type": 1, "fill": 1}, "NaN"),
    ],
)
def test_tensor_map_rules(change, reason):
    gpu = Simulator().start()
    good = {"buffer": gpu.empty((64, 64), np.float16), "data_type": FLOAT16, "box": [8, 8]}
    gpu.tensor_map(**good)
    with refused("INVALID_VALUE"):
        gpu.tensor_map(**good | change)
    assert reason in gpu.message


def test_tensor_maps_need_hopper():
    gpu = Simulator(arch="sm_89").start()
    with refused("NOT_SUPPORTED"):
        gpu.tensor_map(gpu.empty((64, 64), np.float16), FLOAT16, [8, 8])


def test_a_graph_replays_the_parameters_that_it_captured():
    gpu = Simulator().start()
    out, value = gpu.upload(np.zeros(32, np.int32)), c.c_int(7)
    stream = gpu.get("cuStreamCreate", NON_BLOCKING)
    gpu.cuStreamBeginCapture_v2(stream, GLOBAL_MODE)
    gpu.launch(fill_kernel(gpu), [out, value], 32, stream=stream)
    graph = c.c_void_p()
    gpu.cuStreamEndCapture(stream, c.byref(graph))
    value.value = 8
    assert not out.read().any()
    gpu.cuGraphLaunch(gpu.get("cuGraphInstantiateWithFlags", graph, c.c_uint64(0)), stream)
    assert (out.read() == 7).all()
    assert gpu.library.gpusimCallCount(b"cuLaunchKernel") == 1


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda gpu, stream, out: gpu.empty(1, np.int8), "STREAM_CAPTURE_UNSUPPORTED"),
        (lambda gpu, stream, out: gpu.cuMemFree_v2(out), "STREAM_CAPTURE_UNSUPPORTED"),
        (lambda gpu, stream, out: gpu.cuStreamSynchronize(stream), "STREAM_CAPTURE_UNSUPPORTED"),
        (lambda gpu, stream, out: gpu.cuCtxSynchronize(), "STREAM_CAPTURE_UNSUPPORTED"),
        (lambda gpu, stream, out: out.read(), "STREAM_CAPTURE_IMPLICIT"),
    ],
)
def test_forbidden_work_spoils_a_capture(call, error):
    gpu = Simulator().start()
    out, stream = gpu.empty(1, np.int32), gpu.get("cuStreamCreate", 0)
    gpu.cuStreamBeginCapture_v2(stream, GLOBAL_MODE)
    with refused(error):
        call(gpu, stream, out)
    with refused("STREAM_CAPTURE_INVALIDATED"):
        gpu.cuStreamEndCapture(stream, c.byref(c.c_void_p()))


def test_a_relaxed_thread_may_allocate_during_capture():
    gpu = Simulator().start()
    stream, mode = gpu.get("cuStreamCreate", 0), c.c_int(RELAXED_MODE)
    gpu.cuStreamBeginCapture_v2(stream, GLOBAL_MODE)
    gpu.cuThreadExchangeStreamCaptureMode(c.byref(mode))
    gpu.empty(1, np.int8)
    gpu.cuThreadExchangeStreamCaptureMode(c.byref(mode))
    graph = c.c_void_p()
    gpu.cuStreamEndCapture(stream, c.byref(graph))
    assert graph.value


def test_two_devices_share_neither_functions_nor_memory():
    gpu = Simulator(devices=2).start(0)
    function, out = fill_kernel(gpu), gpu.empty(32, np.int32)
    gpu.start(1)
    device_ordinal = 9
    assert gpu.get("cuPointerGetAttribute", device_ordinal, out, kind=c.c_int).value == 0
    with refused("INVALID_HANDLE"):
        gpu.launch(function, [out, c.c_int()], 32)
    with refused("ILLEGAL_ADDRESS"):
        gpu.run(fill_kernel(gpu), [out, c.c_int()], 32)
    with refused("INVALID_DEVICE"):
        gpu.start(2)


def test_a_use_after_free_is_a_fault_that_sticks():
    gpu = Simulator().start()
    function, out = fill_kernel(gpu), gpu.empty(32, np.int32)
    gpu.cuMemFree_v2(out)
    gpu.empty(32, np.int32)
    gpu.launch(function, [out, c.c_int()], 32)
    for _ in range(2):
        with refused("ILLEGAL_ADDRESS"):
            gpu.cuCtxSynchronize()


def test_chosen_blocks_of_a_huge_launch_touch_little_memory():
    gpu = Simulator(blocks=[0, -1]).start()
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    out, blocks = gpu.empty(2**31, np.int32), 2**31 // 1024
    gpu.cuMemsetD8_v2(out, 0, c.c_size_t(2**33))
    source = FILL.replace("blockIdx.x *", "size_t{blockIdx.x} *")
    gpu.run(gpu.load(ptx_of(source, "80")), [out, c.c_int(5)], 1024, blocks)
    for block, expected in ((0, 5), (1, 0), (blocks - 2, 0), (blocks - 1, 5)):
        part = type(out)(gpu, out.address + 4096 * block, (1024,), out.dtype)
        assert (part.read() == expected).all()
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 256 * 1024  # KiB


def test_the_host_reads_unwritten_memory_as_nan():
    assert np.isnan(Simulator().start().empty(8, np.float16).read()).all()


@pytest.mark.parametrize(("stride", "conflicts"), [(0, 0), (1, 0), (2, 1), (32, 31), (33, 0)])
def test_counters(tmp_path, stride, conflicts):
    source = """extern "C" __global__ void kernel(const int* in, int stride) {
      __shared__ volatile int words[2048];
      words[threadIdx.x * stride] = in[threadIdx.x]; }"""
    gpu = Simulator(countersFile=str(tmp_path / "counters")).start()
    arguments = [gpu.upload(np.zeros(32, np.int32)), c.c_int(stride)]
    gpu.run(gpu.load(ptx_of(source)), arguments, 32, blocks=3)
    (counters,) = read_lines(tmp_path / "counters")
    assert counters["bank_conflicts"] == 3 * conflicts
    assert (counters["global_bytes_read"], counters["global_bytes_written"]) == (3 * 128, 0)
    assert counters["opcodes"]["st"] == counters["blocks"] == 3
    assert counters["instructions"] == sum(counters["opcodes"].values())


def test_a_seed_fixes_the_order_of_warps_and_seeds_differ():
    source = """extern "C" __global__ void kernel(int* order) {
      if (threadIdx.x % 32 == 0) order[1 + atomicAdd(order, 1)] = threadIdx.x / 32; }"""

    def order(seed):
        gpu = Simulator(seed=seed).start()
        out = gpu.upload(np.zeros(9, np.int32))
        gpu.run(gpu.load(ptx_of(source)), [out], 256)
        return tuple(out.read())

    assert order(1) == order(1)
    assert len({order(seed) for seed in range(8)}) == 8


def launcher(*options, script):
    """Run Python under gpusim, with `gpu` started through the ordinary library search."""
    prologue = "import ctypes as c, cuda_driver; gpu = cuda_driver.Driver().start()\n"
    command = [BUILD / "bin/gpusim", *options, "--", sys.executable, "-c", prologue + script]
    environment = os.environ | {"PYTHONPATH": str(HERE)}
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_the_launcher_passes_options_in_and_the_status_out():
    script = "print(gpu.sm(), gpu.attribute(16)); exit(3)"
    result = launcher("--arch", "sm_86", "--sms", "7", script=script)
    assert (result.returncode, result.stdout) == (3, "86 7\n")


def test_the_launcher_fails_even_if_the_program_ignores_a_fault():
    script = f"gpu.launch(gpu.load({ptx_of(FILL, '80')!r}), [c.c_uint64(64), c.c_int()], 1)"
    result = launcher(script=script)
    assert result.returncode == 1
    assert "out-of-bounds" in result.stderr.splitlines()[-1]


@pytest.mark.parametrize("options", [("--arch", "sm_70"), ("--allow", "races"), ("--sms", "0")])
def test_the_launcher_rejects_bad_options(options):
    result = launcher(*options, script="")
    assert result.returncode == 2
    assert options[1] in result.stderr
