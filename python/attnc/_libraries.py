"""One backend per array library: DLPack export, allocation and streams.

No library is imported here: its backend is created when one of its arrays is first passed.
"""

import sys
from typing import Any, TypeVar

from attnc import _core
from attnc._core import InputError, UnsupportedError

Array = TypeVar("Array")
Dims = tuple[int, ...]

DLPACK_VERSION = (1, 0)
DLPACK_GPU_DEVICE_TYPES = 2, 13  # kDLCUDA and kDLCUDAManaged.
DEFAULT_STREAM = 0
DLPACK_DEFAULT_STREAM = 1  # DLPack forbids 0, as ambiguous.
INT32_RANGE = -(2**31), 2**31 - 1


class ArrayBackend:
    """The generic backend. It exports with DLPack and allocates with the array API standard."""

    def current_stream(self, array: Any) -> int:
        return DEFAULT_STREAM

    def export(self, name: str, array: Any, stream: int) -> object:
        """Returns a DLPack capsule whose data is ready for work queued on `stream`."""
        if not hasattr(array, "__dlpack__"):
            raise TypeError(f"{name} is a {type(array).__name__}; it must be a DLPack array")
        is_on_gpu = array.__dlpack_device__()[0] in DLPACK_GPU_DEVICE_TYPES
        consumer_stream = (stream or DLPACK_DEFAULT_STREAM) if is_on_gpu else None
        try:
            return array.__dlpack__(stream=consumer_stream, max_version=DLPACK_VERSION)
        except TypeError:  # The standard's fallback for a producer older than DLPack 1.
            return array.__dlpack__(stream=consumer_stream)

    def export_to_write(self, name: str, out: Any, stream: int) -> object:
        capsule = self.export(name, out, stream)
        if not _core.is_writable(capsule):
            raise InputError(f"{name} is read-only; it must be writable")
        return capsule

    def empty(self, like: Array, shape: Dims, strides: Dims, dtype: str | None) -> Array:
        """Allocates a dense array on the device of `like`, with its dtype if `dtype` is None.

        `strides` are in elements.
        """
        order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
        inverse = tuple(order.index(dim) for dim in range(len(shape)))
        dense_shape = tuple(shape[dim] for dim in order)
        result: Array = self._empty_permuted(like, dense_shape, inverse, dtype)
        return result

    def _empty_permuted(self, like: Any, shape: Dims, axes: Dims, dtype: str | None) -> Any:
        if not hasattr(like, "__array_namespace__"):
            raise TypeError(f"attnc cannot allocate a {type(like).__name__}; pass one as out")
        namespace = like.__array_namespace__()
        result_dtype = getattr(namespace, dtype) if dtype else like.dtype
        dense = namespace.empty(shape, dtype=result_dtype, device=like.device)
        return namespace.permute_dims(dense, axes)

    def allocate_workspace(self, like: Any, byte_count: int, stream: int) -> object:
        """Returns a capsule of GPU memory for `stream`, or None if attnc must allocate it."""
        # The library would reuse the memory while another stream is still using it.
        if stream != self.current_stream(like) or not hasattr(like, "__array_namespace__"):
            return None
        return self._export_new_bytes(like, byte_count, stream)

    def _export_new_bytes(self, like: Any, byte_count: int, stream: int) -> object:
        return self.export("workspace", self.empty(like, (byte_count,), (1,), "uint8"), stream)

    def to_int32(self, array: Any) -> Any:
        """Saturates, so that an out-of-range value stays out of range."""
        namespace = array.__array_namespace__()
        return namespace.astype(namespace.clip(array, *INT32_RANGE), namespace.int32)

    def publish(self, result: Array) -> Array:
        """Returns the array for the caller, after the kernel that writes `result` is queued."""
        return result


class NumPy(ArrayBackend):
    def __init__(self, numpy: Any) -> None:
        self._numpy = numpy

    def export(self, name: str, array: Any, stream: int) -> object:
        if array.dtype.type.__name__ == "bfloat16":  # From ml_dtypes; NumPy will not export it.
            capsule = self.export(name, array.view(self._numpy.uint16), stream)
            _core.retype_as_bfloat16(capsule)
            return capsule
        try:
            try:
                return array.__dlpack__(max_version=DLPACK_VERSION)
            except TypeError:  # NumPy before 2.1
                return array.__dlpack__()
        except BufferError as error:
            raise InputError(f"{name}, of dtype {array.dtype}: {error}") from None

    def empty(self, like: Any, shape: Dims, strides: Dims, dtype: str | None) -> Any:
        result_dtype = self._numpy.dtype(dtype) if dtype else like.dtype
        item_size = result_dtype.itemsize
        return self._numpy.ndarray(
            shape, result_dtype, None, 0, [item_size * stride for stride in strides]
        )

    def to_int32(self, array: Any) -> Any:
        return array.clip(*INT32_RANGE).astype("int32", order="C")


class Torch(ArrayBackend):
    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._to_dlpack = torch.utils.dlpack.to_dlpack  # Ten times as fast as __dlpack__.
        self._forward_ad = torch.autograd.forward_ad
        self._is_tracing = torch._C._is_tracing

    def current_stream(self, array: Any) -> int:
        if not array.is_cuda:
            return DEFAULT_STREAM
        # Triton uses this private function too: the public one takes longer than a launch.
        stream: int = self._torch._C._cuda_getCurrentRawStream(array.get_device())
        return stream

    def export(self, name: str, array: Any, stream: int) -> object:
        if array.requires_grad and self._torch.is_grad_enabled():
            raise UnsupportedError(
                f"{name} requires grad, but autograd does not record attnc's calls; "
                f"call it under torch.no_grad(), or pass {name}.detach()"
            )
        if self._forward_ad._current_level >= 0 and self._has_tangent(array):
            raise UnsupportedError(f"{name} has a tangent, which only attnc.torch would follow")
        if self._is_tracing():  # The trace would record the allocation, but not the kernel.
            raise UnsupportedError("torch.jit.trace cannot record attnc.attention")
        if array.is_neg():  # DLPack would drop the lazy negation.
            raise InputError(f"{name} is lazily negated; pass {name}.resolve_neg()")
        try:
            capsule = self._to_dlpack(array)
        except (BufferError, RuntimeError) as error:
            raise InputError(f"{name} is not a plain tensor in memory: {error}") from None
        if array.is_cuda and stream != self.current_stream(array):
            self._transfer_to_stream(array, stream)
        return capsule

    def _transfer_to_stream(self, array: Any, handle: int) -> None:
        """Makes stream `handle` wait for the current stream, and records its use of `array`."""
        cuda = self._torch.cuda
        if handle in (DEFAULT_STREAM, DLPACK_DEFAULT_STREAM):
            stream = cuda.default_stream(array.device)
        else:
            stream = cuda.ExternalStream(handle, array.device)
        with cuda.stream(stream):
            is_capturing = cuda.is_current_stream_capturing()
        # A capture cannot depend on work outside it, and replays are ordered by their caller.
        if is_capturing and not cuda.is_current_stream_capturing():
            return
        stream.wait_stream(cuda.current_stream(array.device))
        array.record_stream(stream)

    def allocate_workspace(self, like: Any, byte_count: int, stream: int) -> object:
        if stream != self.current_stream(like):  # It may be in a capture that torch is unaware of.
            return None
        return self._to_dlpack(like.new_empty(byte_count, dtype=self._torch.uint8))

    def export_to_write(self, name: str, out: Any, stream: int) -> object:
        capsule = self.export(name, out, stream)
        if not out.is_inference():  # Autograd must detect that a saved tensor was overwritten.
            self._torch.autograd.graph.increment_version(out)
        return capsule

    def empty(self, like: Any, shape: Dims, strides: Dims, dtype: str | None) -> Any:
        if dtype:
            return like.new_empty_strided(shape, strides, dtype=getattr(self._torch, dtype))
        return like.new_empty_strided(shape, strides)

    def to_int32(self, array: Any) -> Any:
        return array.clamp(*INT32_RANGE).int().contiguous()

    def _has_tangent(self, array: Any) -> bool:
        return self._forward_ad.unpack_dual(array).tangent is not None


class CuPy(ArrayBackend):
    def __init__(self, cupy: Any) -> None:
        self._cupy = cupy

    def current_stream(self, array: Any) -> int:
        stream: int = self._cupy.cuda.get_current_stream(array.device.id).ptr
        return stream

    def export(self, name: str, array: Any, stream: int) -> object:
        with array.device:
            return super().export(name, array, stream)

    def allocate_workspace(self, like: Any, byte_count: int, stream: int) -> object:
        if stream != self.current_stream(like):
            return None
        # CuPy's pool is unaware of captures, and would reuse a graph's workspace.
        if self._cupy.cuda.get_current_stream(like.device.id).is_capturing():
            return None
        return self._export_new_bytes(like, byte_count, stream)

    def _empty_permuted(self, like: Any, shape: Dims, axes: Dims, dtype: str | None) -> Any:
        with like.device:
            return self._cupy.empty(shape, dtype or like.dtype).transpose(axes)

    def to_int32(self, array: Any) -> Any:
        with array.device:
            return array.clip(*INT32_RANGE).astype("int32", order="C")


class Jax(ArrayBackend):
    def __init__(self, jax: Any) -> None:
        self._jax = jax

    def current_stream(self, array: Any) -> int:
        if not self._is_on_gpu(array):
            return DEFAULT_STREAM
        stream: int = array.device.get_stream_for_external_ready_events()
        return stream

    def export(self, name: str, array: Any, stream: int) -> object:
        if isinstance(array, self._jax.core.Tracer):
            raise UnsupportedError(f"{name} is traced; call attnc outside jit, grad and vmap")
        return super().export(name, array, stream)

    def export_to_write(self, name: str, out: Any, stream: int) -> object:
        raise InputError(f"{name} is a JAX array, which is immutable; leave it unset")

    def empty(self, like: Any, shape: Dims, strides: Dims, dtype: str | None) -> Any:
        # JAX has no strided arrays, and a transposed one would be a copy.
        return self._jax.numpy.empty(shape, dtype or like.dtype, device=like.device)

    def publish(self, result: Any) -> Any:
        if not self._is_on_gpu(result):
            return result
        # Importing marks the array as ready after our kernel. Waiting keeps JAX, which works on
        # other streams, from reusing the inputs' memory before then.
        return self._jax.numpy.from_dlpack(result).block_until_ready()

    def _is_on_gpu(self, array: Any) -> bool:
        is_traced = isinstance(array, self._jax.core.Tracer)
        return not is_traced and array.__dlpack_device__()[0] in DLPACK_GPU_DEVICE_TYPES


class _BackendByType(dict[type, ArrayBackend]):
    def __missing__(self, array_type: type) -> ArrayBackend:
        self[array_type] = _create_backend(array_type)
        return self[array_type]


def _create_backend(array_type: type) -> ArrayBackend:
    if (numpy := sys.modules.get("numpy")) and issubclass(array_type, numpy.ndarray):
        return NumPy(numpy)
    if (torch := sys.modules.get("torch")) and issubclass(array_type, torch.Tensor):
        return Torch(torch)
    if (cupy := sys.modules.get("cupy")) and issubclass(array_type, cupy.ndarray):
        return CuPy(cupy)
    if (jax := sys.modules.get("jax")) and issubclass(array_type, (jax.Array, jax.core.Tracer)):
        return Jax(jax)
    return ArrayBackend()


LIBRARY_OF = _BackendByType()
