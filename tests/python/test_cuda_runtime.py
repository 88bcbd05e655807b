"""CUDA graphs, workspaces, managed memory and contexts, through the driver API."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_uint, c_void_p

import cuda_driver
import pytest
from cuda_driver import DeviceArray, capture_graph, create_stream, instantiate_graph, query
from devices import SIMULATED, Cuda
from harness import assert_same_bits
from variants import assert_forward_right, call_of, check_inference, outputs_for, placed

import attnc

pytestmark = pytest.mark.cuda


class SplitKvCall:
    """A decoding call that needs a workspace."""

    def __init__(self, device, rng):
        self.call = call_of(rng, "bf16", 1, 4, 1, 64, kv_heads=1, kv_len=2048)
        self.expected = check_inference(device, self.call)
        self.out = outputs_for(device, self.call, lse=False)["out"]
        self.arguments = placed(device, self.call) | {"out": self.out.array}
        assert attnc.forward_workspace_bytes(**self.arguments) > 0

    def launch(self, stream):
        attnc.attention(**self.arguments, stream=stream)

    def check(self):
        assert_same_bits(self.out.read(), self.expected)


def get_free_bytes():
    free_bytes = c_size_t()
    cuda_driver.call("cuMemGetInfo_v2", byref(free_bytes), byref(c_size_t()))
    return free_bytes.value


def test_graph_with_a_workspace_can_be_cloned(device, rng):
    captured_call, eager_call = SplitKvCall(device, rng), SplitKvCall(device, rng)
    with device.current():
        graph = capture_graph(captured_call.launch)
        executable = instantiate_graph(query(c_void_p, "cuGraphClone", graph))
        cuda_driver.call("cuGraphDestroy", graph)
        eager_call.launch(create_stream().value)  # It frees the workspaces that no graph holds.
        cuda_driver.call("cuGraphLaunch", executable, None)
    captured_call.check()
    eager_call.check()


@pytest.mark.skipif(not SIMULATED, reason="other processes change a real GPU's free memory")
def test_graph_shares_one_workspace_among_its_calls_and_releases_it(device, rng):
    call = SplitKvCall(device, rng)
    with device.current():
        stream = create_stream().value
        graphs = [capture_graph(call.launch)]
        call.launch(stream)
        free_bytes = get_free_bytes()
        graphs.append(capture_graph(lambda stream: [call.launch(stream) for _ in range(3)]))
        workspace_bytes = attnc.forward_workspace_bytes(**call.arguments)
        assert workspace_bytes <= free_bytes - get_free_bytes() < 2 * workspace_bytes
        cuda_driver.call("cuGraphDestroy", graphs.pop())
        call.launch(stream)
        assert get_free_bytes() == free_bytes


def test_workspace_does_not_invalidate_the_capture_of_another_thread(device, rng):
    captured_call, eager_call = SplitKvCall(device, rng), SplitKvCall(device, rng)

    def capture(stream):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(eager_call.launch, other_stream).result()
        captured_call.launch(stream)

    with device.current():
        other_stream = create_stream().value
        cuda_driver.call("cuGraphLaunch", instantiate_graph(capture_graph(capture)), None)
    captured_call.check()
    eager_call.check()


def test_first_call_of_a_kernel_can_be_captured(device, rng):
    call = call_of(rng, "f16", 1, 2, 9, 56, v_dim=24)
    out = outputs_for(device, call, lse=False)["out"]
    arguments = placed(device, call) | {"out": out.array}
    with device.current():
        graph = capture_graph(lambda stream: attnc.attention(**arguments, stream=stream))
        cuda_driver.call("cuGraphLaunch", instantiate_graph(graph), None)
    assert_forward_right({"out": out.read()}, call)


def test_dropout_without_a_seed_cannot_be_captured(device, rng):
    call = call_of(rng, "bf16", 1, 2, 9, 64, dropout=0.5)
    arguments = placed(device, call) | {"out": outputs_for(device, call, lse=False)["out"].array}
    with device.current():
        attnc.attention(**arguments, stream=create_stream().value)
        with pytest.raises(attnc.InputError, match=r"every replay.*attnc\.RandomState"):
            capture_graph(lambda stream: attnc.attention(**arguments, stream=stream))
        capture_graph(lambda stream: attnc.attention(**arguments, seed=1, stream=stream))


class ManagedArray(DeviceArray):
    """Declares itself as DLPack does managed memory, which has no device of its own."""

    def __init__(self, array):
        super().__init__(array.memory, array.shape, array.dtype, array.offset, array.strides)
        self.consumer_streams = []

    def __dlpack_device__(self):
        return 13, 0

    def __dlpack__(self, stream=None):
        self.consumer_streams.append(stream)
        return super().__dlpack__(stream)


@pytest.mark.parametrize("managed_names", [("q", "k", "v", "out"), ("q",), ("k", "out")])
def test_managed_arrays_run_on_the_device_of_the_stream(device, rng, managed_names):
    last_gpu = Cuda(query(c_int, "cuDeviceGetCount").value - 1)
    call = call_of(rng, "bf16", 1, 2, 9, 64)
    out = outputs_for(last_gpu, call, lse=False)["out"]
    arguments = placed(last_gpu, call) | {"out": out.array}
    arguments |= {name: ManagedArray(arguments[name]) for name in managed_names}
    with last_gpu.current():
        stream = create_stream().value
    with device.current():
        attnc.attention(**arguments, stream=stream)
    assert_forward_right({"out": out.read()}, call)
    assert all(arguments[name].consumer_streams == [stream] for name in managed_names)


def create_green_context_stream(sm_count):
    resource_type_sm, default_stream_flag, non_blocking = 1, 1, 1
    whole, partition, remainder = (ctypes.create_string_buffer(1024) for _ in range(3))
    cuda_driver.call("cuDeviceGetDevResource", 0, whole, resource_type_sm)
    split_arguments = partition, byref(c_uint(1)), whole, remainder, 0, sm_count
    cuda_driver.call("cuDevSmResourceSplitByCount", *split_arguments)
    descriptor = query(c_void_p, "cuDevResourceGenerateDesc", partition, 1)
    context = query(c_void_p, "cuGreenCtxCreate", descriptor, 0, default_stream_flag)
    return query(c_void_p, "cuGreenCtxStreamCreate", context, non_blocking, 0)


@pytest.mark.hardware
def test_stream_of_a_green_context(device, rng):
    call = SplitKvCall(device, rng)
    with device.current():
        stream = create_green_context_stream(sm_count=16)
        call.launch(stream.value)
        cuda_driver.call("cuStreamSynchronize", stream)
    call.check()
