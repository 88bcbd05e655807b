"""Just enough of CUDA's driver API to hold arrays on a GPU, real or simulated."""

import ctypes
import functools
import gc
import types
from ctypes import POINTER, byref, c_int, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p

import numpy as np


class DriverError(RuntimeError):
    pass


@functools.cache
def library():
    return ctypes.CDLL("libcuda.so.1")


def call(function, *arguments):
    if status := getattr(library(), function)(*arguments):
        name = ctypes.c_char_p()
        library().cuGetErrorName(status, byref(name))
        raise DriverError(f"{function}: {name.value.decode() if name.value else status}")


def query(kind, function, *arguments):
    """Calls a function whose first argument receives its result."""
    result = kind()
    call(function, byref(result), *arguments)
    return result


def create_stream():
    non_blocking = 1
    return query(c_void_p, "cuStreamCreate", non_blocking)


def capture_graph(work):
    """A graph of `work(stream)`. It may not allocate or wait, and other streams are missed."""
    global_capture = 0
    gc.collect()  # Freeing an earlier test's memory would end the capture.
    stream, graph = create_stream(), c_void_p()
    call("cuStreamBeginCapture_v2", stream, global_capture)
    try:
        work(stream.value)
    finally:
        call("cuStreamEndCapture", stream, byref(graph))
    return graph


def instantiate_graph(graph):
    return query(c_void_p, "cuGraphInstantiateWithFlags", graph, c_uint64(0))


def captured(work):
    return instantiate_graph(capture_graph(work))


class Memory:
    def __init__(self, device, size):
        self.device = device
        self.size = size
        with device.current():
            self.address = query(c_uint64, "cuMemAlloc_v2", c_size_t(max(size, 1))).value

    def __del__(self):
        if hasattr(self, "address"):
            library().cuCtxPushCurrent_v2(self.device.context)
            library().cuCtxSynchronize()
            library().cuMemFree_v2(c_uint64(self.address))
            library().cuCtxPopCurrent_v2(byref(c_void_p()))

    def write(self, offset, source, size):
        with self.device.current():
            target = c_uint64(self.address + offset)
            call("cuMemcpyHtoD_v2", target, c_void_p(source), c_size_t(size))
            call("cuCtxSynchronize")  # The copy may still be under way, and streams may not wait.

    def read(self, offset=0, size=None):
        data = np.empty(self.size if size is None else size, np.uint8)
        with self.device.current():
            call("cuCtxSynchronize")
            if self.size:
                target = c_void_p(data.ctypes.data)
                call(
                    "cuMemcpyDtoH_v2", target, c_uint64(self.address + offset), c_size_t(data.size)
                )
        return data

    def view(self, shape, dtype, offset, strides):
        return DeviceArray(self, shape, np.dtype(dtype), offset, strides)


class DLManagedTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int),
        ("device_id", c_int),
        ("ndim", c_int),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
        ("manager", c_void_p),
        ("deleter", c_void_p),
    )


DLPACK_CUDA = 2
DLPACK_CODES = {"int32": 0, "int64": 0, "uint8": 1, "uint64": 1, "bfloat16": 4, "bool": 6}
DLPACK_CODES |= {"float16": 2, "float32": 2, "float64": 2}
CAPSULE_NAME = b"dltensor"
new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


capsule_owners = {}  # By the capsule's address. A capsule must keep its array alive.
release_capsule_owner = ctypes.PYFUNCTYPE(None, c_void_p)(lambda x: capsule_owners.pop(x) and None)


class DeviceArray:
    """A DLPack array over driver memory. Offset and strides count bytes, as NumPy's do."""

    def __init__(self, memory, shape, dtype, offset, strides):
        self.memory, self.device = memory, memory.device
        self.shape, self.dtype, self.offset, self.strides = shape, dtype, offset, strides
        dims = c_int64 * len(shape)
        self.tensor = DLManagedTensor(
            memory.address,
            *self.__dlpack_device__(),
            len(shape),
            DLPACK_CODES[dtype.name],
            8 * dtype.itemsize,
            1,
            dims(*shape),
            dims(*(stride // dtype.itemsize for stride in strides)),
            offset,
        )

    def __dlpack_device__(self):
        return DLPACK_CUDA, self.device.ordinal

    def __dlpack__(self, stream=None):
        capsule = new_capsule(ctypes.addressof(self.tensor), CAPSULE_NAME, release_capsule_owner)
        capsule_owners[id(capsule)] = self
        return capsule

    def __array__(self, dtype=None, copy=None):
        return np.ndarray(self.shape, self.dtype, self.memory.read(), self.offset, self.strides)

    def __array_namespace__(self):
        dtypes = {"float32": np.float32, "uint8": np.uint8}
        return types.SimpleNamespace(empty=empty, permute_dims=permute_dims, **dtypes)


def empty(shape, dtype, device):
    return device.put(np.full(shape, 0xFF if dtype == np.uint8 else np.nan, dtype))


def permute_dims(array, axes):
    shape, strides = (tuple(dims[axis] for axis in axes) for dims in (array.shape, array.strides))
    return array.memory.view(shape, array.dtype, array.offset, strides)
