"""The CPU and a CUDA GPU behind one interface, so that each test is written once."""

import contextlib
import ctypes
import json
import mmap
import os
from ctypes import byref, c_int, c_size_t, c_void_p

import cuda_driver
import numpy as np
from cuda_driver import call, query
from numpy.lib.array_utils import byte_bounds

import attnc

SIMULATED = "GPUSIM_OPTIONS" in os.environ
CHOSEN_BLOCKS = SIMULATED and bool(json.loads(os.environ["GPUSIM_OPTIONS"])["blocks"])


def storage_of(view):
    """The array that `view` was cut from."""
    storage = link = view
    while (link := getattr(link, "base", None)) is not None:
        if isinstance(link, np.ndarray):
            storage = link
    return storage


class Device:
    def place(self, view):
        """Copies all the storage behind a NumPy view. Returns the memory, and that view of it."""
        start, end = byte_bounds(storage_of(view)) if view.size else (view.ctypes.data,) * 2
        memory = self.allocate(end - start)
        if view.size:
            memory.write(0, start, end - start)
        return memory, memory.view(view.shape, view.dtype, view.ctypes.data - start, view.strides)

    def put(self, view):
        return None if view is None else self.place(view)[1]


class FencedMemory:
    """Sparsely mapped, and ending at a page that may not be touched, so that over-reads crash."""

    ALIGNMENT = 16
    MAP_NORESERVE = 0x4000
    mprotect = ctypes.CDLL(None).mprotect

    def __init__(self, size):
        page = mmap.PAGESIZE
        fence = page + -(-size // page) * page
        mapping = mmap.mmap(-1, fence + page, mmap.MAP_PRIVATE | self.MAP_NORESERVE)
        whole = np.frombuffer(mapping, np.uint8)
        for start in 0, fence:
            assert self.mprotect(c_void_p(whole.ctypes.data + start), c_size_t(page), 0) == 0
        self.bytes = whole[(fence - size) // self.ALIGNMENT * self.ALIGNMENT :][:size]

    def write(self, offset, source, size):
        ctypes.memmove(self.bytes.ctypes.data + offset, source, size)

    def read(self):
        return self.bytes.copy()

    def view(self, shape, dtype, offset, strides):
        return np.ndarray(shape, dtype, self.bytes, offset, strides)


class Cpu(Device):
    name = "cpu"
    dtypes = ("f16", "bf16", "f32", "f64")

    @property
    def workers(self):
        return attnc.get_threads()

    def allocate(self, size):
        return FencedMemory(size)


class Cuda(Device):
    """Its context is current only inside `current()`, so attnc has to find it for itself."""

    name = "cuda"
    dtypes = ("f16", "bf16", "f32")
    MULTIPROCESSOR_COUNT = 16

    def __init__(self, ordinal=0):
        call("cuInit", 0)
        self.ordinal = ordinal
        handle = query(c_int, "cuDeviceGet", ordinal)
        self.context = query(c_void_p, "cuDevicePrimaryCtxRetain", handle)
        self.workers = query(c_int, "cuDeviceGetAttribute", self.MULTIPROCESSOR_COUNT, handle).value

    @contextlib.contextmanager
    def current(self):
        call("cuCtxPushCurrent_v2", self.context)
        try:
            yield
        finally:
            cuda_driver.library().cuCtxPopCurrent_v2(byref(c_void_p()))

    def allocate(self, size):
        return cuda_driver.Memory(self, size)

    def is_broken(self):
        """A kernel's fault makes every later call in the process fail."""
        try:
            with self.current():
                call("cuCtxSynchronize")
        except cuda_driver.DriverError:
            return True
        return False


DEVICES = {"cpu": Cpu, "cuda": Cuda}
