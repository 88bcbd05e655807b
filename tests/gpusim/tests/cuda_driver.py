"""The little of CUDA's driver API that the tests need, for a real driver or the stand-in."""

import ctypes as c
import dataclasses

import numpy as np

COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR = 75, 76
MAX_DYNAMIC_SHARED = 8


class CudaError(RuntimeError):
    def __init__(self, name, call):
        super().__init__(f"{call}: {name}")
        self.name = name.removeprefix("CUDA_ERROR_")


@dataclasses.dataclass
class Buffer:
    driver: "Driver"
    address: int
    shape: tuple
    dtype: np.dtype

    @property
    def _as_parameter_(self):
        return c.c_uint64(self.address)

    def read(self):
        array = np.empty(self.shape, self.dtype)
        self.driver.cuMemcpyDtoH_v2(array.ctypes, self, c.c_size_t(array.nbytes))
        return array


class Driver:
    """`driver.cuX(...)` calls an entry point and raises CudaError if it fails."""

    def __init__(self, path="libcuda.so.1"):
        self.library = c.CDLL(path)

    def __getattr__(self, name):
        function = getattr(self.library, name)

        def call(*arguments):
            if code := function(*arguments):
                text = c.c_char_p()
                self.library.cuGetErrorName(code, c.byref(text))
                raise CudaError(text.value.decode(), name)

        return call

    def get(self, name, *arguments, kind=c.c_void_p):
        """Call an entry point whose first argument receives its result."""
        result = kind()
        getattr(self, name)(c.byref(result), *arguments)
        return result

    def start(self, device=0):
        self.cuInit(0)
        self.cuCtxSetCurrent(self.get("cuDevicePrimaryCtxRetain", device))
        return self

    def attribute(self, which):
        return self.get("cuDeviceGetAttribute", which, 0, kind=c.c_int).value

    def sm(self):
        major = self.attribute(COMPUTE_CAPABILITY_MAJOR)
        return 10 * major + self.attribute(COMPUTE_CAPABILITY_MINOR)

    def empty(self, shape, dtype):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        address = self.get("cuMemAlloc_v2", c.c_size_t(size), kind=c.c_uint64)
        return Buffer(self, address.value, shape, np.dtype(dtype))

    def upload(self, array):
        array = np.ascontiguousarray(array)
        buffer = self.empty(array.shape, array.dtype)
        self.cuMemcpyHtoD_v2(buffer, array.ctypes, c.c_size_t(array.nbytes))
        return buffer

    def load(self, ptx, entry="kernel"):
        module = self.get("cuModuleLoadData", ptx.encode())
        return self.get("cuModuleGetFunction", module, entry.encode())

    def tensor_map(self, buffer, data_type, box, swizzle=0, fill=0, **overrides):
        """Describe a dense buffer. `box` is outermost first; overrides are innermost first."""
        dense = np.cumprod(buffer.shape[:0:-1], dtype=np.int64) * buffer.dtype.itemsize
        extents = overrides.get("extents", buffer.shape[::-1])
        strides = overrides.get("strides", dense.tolist())
        storage = c.create_string_buffer(256)
        skip = -c.addressof(storage) % 64 + overrides.get("misalign", 0)
        result = (c.c_char * 128).from_buffer(storage, skip)
        self.cuTensorMapEncodeTiled(
            result,
            data_type,
            len(box),
            c.c_uint64(overrides.get("address", buffer.address)),
            (c.c_uint64 * 8)(*extents),
            (c.c_uint64 * 8)(*strides),
            (c.c_uint32 * 8)(*box[::-1]),
            (c.c_uint32 * 8)(*[1] * 8),
            0,
            swizzle,
            0,
            fill,
        )
        return result

    def launch(self, function, arguments, threads, blocks=1, shared=0, stream=None):
        """Arguments are Buffers or ctypes values; `threads` and `blocks` may be tuples."""
        values = [getattr(argument, "_as_parameter_", argument) for argument in arguments]
        pointers = (c.c_void_p * len(values))(*map(c.addressof, values))
        grid, block = ([*np.atleast_1d(size).tolist(), 1, 1][:3] for size in (blocks, threads))
        self.cuLaunchKernel(function, *grid, *block, shared, stream, pointers, None)

    def run(self, function, arguments, threads, blocks=1, shared=0):
        self.cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED, shared)
        self.launch(function, arguments, threads, blocks, shared)
        self.cuCtxSynchronize()
