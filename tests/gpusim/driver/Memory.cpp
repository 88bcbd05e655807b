// Allocation, copies and pointer attributes.

#include "driver/Driver.h"

#include <cinttypes>

namespace gpusim {
namespace {

constexpr int host = -1;
/// What the host reads where the device has written nothing: a NaN in every floating type.
constexpr uint8_t unwrittenByte = 0xff;

uint64_t addressOf(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

uint64_t allocate(size_t size, int device, const CUctx_st& context) {
  require(size > 0, CUDA_ERROR_INVALID_VALUE, "the size is zero");
  require(size <= deviceMemoryBytes - driver().memory.bytesInUse(device), CUDA_ERROR_OUT_OF_MEMORY,
          "the device is out of memory");
  return driver().memory.allocate(size, device, &context).address;
}

/// In a capture, stream-ordered allocation and freeing become nodes. Outside, they are unsafe
/// calls.
void checkStreamOrderedCall(CUstream stream) {
  require(driver().options.memoryPools, CUDA_ERROR_NOT_SUPPORTED, "the device has no memory pools");
  if (isCapturing(stream))
    stream->capture->graph->hasMemoryNodes = true;
  else
    forbidUnsafeCallInCapture();
}

CUmemoryPool poolOf(int device) { return reinterpret_cast<CUmemoryPool>(intptr_t{device} + 1); }

void release(uint64_t address, bool onHost) {
  if (!address) return;
  const Allocation* allocation = driver().memory.find(address, 1);
  require(allocation && allocation->address == address && (allocation->device == host) == onHost,
          CUDA_ERROR_INVALID_VALUE, "the address is not the start of such an allocation");
  driver().memory.free(address);
}

Allocation& allocationOf(uint64_t address, size_t size) {
  if (Allocation* allocation = driver().memory.find(address, size)) return *allocation;
  throw Refusal{CUDA_ERROR_INVALID_VALUE,
                format("there are no %zu bytes at %#" PRIx64 ", %s", size, address,
                       driver().memory.describe(address).c_str())};
}

/// One end of a copy.
struct End {
  uint64_t address;
  bool onDevice;

  static End host(const void* pointer) {
    require(pointer && !GlobalMemory::isDeviceAddress(addressOf(pointer)), CUDA_ERROR_INVALID_VALUE,
            "the host pointer is null or a device address");
    return {addressOf(pointer), false};
  }
  static End device(CUdeviceptr address) { return {address, true}; }
  static End either(CUdeviceptr address) {
    return {address, GlobalMemory::isDeviceAddress(address)};
  }

  Bytes bytes(size_t size) const {
    return onDevice ? allocationOf(address, size).at(address)
                    : Bytes{reinterpret_cast<uint8_t*>(address)};
  }
};

void copy(End to, End from, size_t size, CUstream stream) {
  if (size == 0) return;
  to.bytes(size);
  from.bytes(size);
  submit(stream, [=] {
    const Bytes source = from.bytes(size);
    if (to.onDevice && !source.defined) {
      std::memmove(to.bytes(size).data, source.data, size);
      return allocationOf(to.address, size).markDefined(to.address, size);
    }
    const Bytes target = to.bytes(size);
    target.copyFrom(source, size);
    for (size_t i = 0; source.defined && !target.defined && i < size; ++i)
      target.data[i] = source.defined[i] ? target.data[i] : unwrittenByte;
  });
}

template <class T> void fill(CUdeviceptr address, T value, size_t count, CUstream stream) {
  if (count == 0) return;
  const size_t size = count * sizeof(T);
  require(address % sizeof(T) == 0, CUDA_ERROR_INVALID_VALUE, "the address is misaligned");
  allocationOf(address, size);
  submit(stream, [=] {
    Allocation& allocation = allocationOf(address, size);
    if (value == 0)
      allocation.zero(address, size);
    else
      std::fill_n(reinterpret_cast<T*>(allocation.at(address).data), count, value);
    allocation.markDefined(address, size);
  });
}

/// `allocation` is null for memory that the driver does not know; the answers are then zeros.
void describePointer(void* out, CUpointer_attribute attribute, const Allocation* allocation,
                     CUdeviceptr address) {
  const auto put = [&]<class T>(T value) { give(static_cast<T*>(out), allocation ? value : T{}); };
  const bool onHost = allocation && allocation->device == host;
  // A module owns its variables; a context owns the rest.
  const auto owner = driver().contexts.live.find(
      static_cast<const CUctx_st*>(allocation ? allocation->owner : nullptr));
  CUcontext context = owner == driver().contexts.live.end() ? nullptr : owner->second.get();
  switch (attribute) {
  case CU_POINTER_ATTRIBUTE_CONTEXT: return put(context);
  case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
    return put(unsigned{onHost ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE});
  case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: return put(address);
  case CU_POINTER_ATTRIBUTE_HOST_POINTER: return put(onHost ? address : 0);
  case CU_POINTER_ATTRIBUTE_IS_MANAGED: return put(0U);
  case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
    return give(static_cast<int*>(out), context ? context->device : CU_DEVICE_INVALID);
  case CU_POINTER_ATTRIBUTE_BUFFER_ID:
  case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return put(allocation ? allocation->address : 0);
  case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return put(allocation ? allocation->size : 0);
  default: throw Refusal{CUDA_ERROR_INVALID_VALUE, "the simulator does not know this attribute"};
  }
}

} // namespace
} // namespace gpusim

using namespace gpusim;

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  return serve(__func__, [&] {
    const CUctx_st& context = currentContext();
    forbidUnsafeCallInCapture();
    give(address, allocate(size, context.device, context));
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return serve(__func__, [&] {
    forbidUnsafeCallInCapture();
    release(address, false);
  });
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t size, CUstream stream) {
  return serve(__func__, [&] {
    const CUctx_st& context = contextOf(stream);
    checkStreamOrderedCall(stream);
    give(address, size ? allocate(size, context.device, context) : 0);
  });
}

// A pool only decides when memory goes back to the system, which no program can see here.
CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* properties) {
  return serve(__func__, [&] {
    forbidUnsafeCallInCapture();
    require(driver().options.memoryPools, CUDA_ERROR_NOT_SUPPORTED,
            "the device has no memory pools");
    require(properties && properties->allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
                properties->location.type == CU_MEM_LOCATION_TYPE_DEVICE,
            CUDA_ERROR_INVALID_VALUE, "the pool must be of pinned memory on a device");
    give(pool, poolOf(properties->location.id));
  });
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  return serve(__func__, [&] {
    require(pool && value && attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
            CUDA_ERROR_INVALID_VALUE, "the simulator knows only the release threshold");
  });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t size, CUmemoryPool pool,
                                 CUstream stream) {
  return serve(__func__, [&] {
    const CUctx_st& context = contextOf(stream);
    require(pool == poolOf(context.device), CUDA_ERROR_INVALID_VALUE,
            "the simulator needs the pool and the stream to be on one device");
    checkStreamOrderedCall(stream);
    give(address, size ? allocate(size, context.device, context) : 0);
  });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  // Memory that a graph allocates must outlive the capture; here it lasts as long as the context.
  return serve(__func__, [&] {
    checkStreamOrderedCall(stream);
    if (!isCapturing(stream)) release(address, false);
  });
}

CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned) {
  return serve(__func__, [&] {
    forbidUnsafeCallInCapture();
    give(pointer, reinterpret_cast<void*>(allocate(size, host, currentContext())));
  });
}

CUresult cuMemAllocHost(void** pointer, size_t size) { return cuMemHostAlloc(pointer, size, 0); }

CUresult cuMemFreeHost(void* pointer) {
  return serve(__func__, [&] {
    forbidUnsafeCallInCapture();
    release(addressOf(pointer), true);
  });
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* pointer, unsigned) {
  return serve(__func__, [&] {
    allocationOf(End::host(pointer).address, 1);
    give(address, addressOf(pointer));
  });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return serve(__func__, [&] {
    give(free, deviceMemoryBytes - driver().memory.bytesInUse(currentContext().device));
    give(total, deviceMemoryBytes);
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
  return serve(__func__, [&] {
    const Allocation* allocation = driver().memory.find(address, 1);
    require(allocation, CUDA_ERROR_NOT_FOUND, "the address is in no allocation");
    if (base) *base = allocation->address;
    if (size) *size = allocation->size;
  });
}

CUresult cuPointerGetAttribute(void* out, CUpointer_attribute attribute, CUdeviceptr address) {
  return serve(__func__,
               [&] { describePointer(out, attribute, &allocationOf(address, 1), address); });
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** out,
                                CUdeviceptr address) {
  return serve(__func__, [&] {
    for (unsigned i = 0; i < count; ++i)
      describePointer(out[i], attributes[i], driver().memory.find(address, 1), address);
  });
}

// The synchronous forms use the legacy stream.

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return serve(__func__, [&] { copy(End::either(to), End::either(from), size, nullptr); });
}

CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return serve(__func__, [&] { copy(End::either(to), End::either(from), size, stream); });
}

CUresult cuMemcpyHtoD(CUdeviceptr to, const void* from, size_t size) {
  return serve(__func__, [&] { copy(End::device(to), End::host(from), size, nullptr); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream stream) {
  return serve(__func__, [&] { copy(End::device(to), End::host(from), size, stream); });
}

CUresult cuMemcpyDtoH(void* to, CUdeviceptr from, size_t size) {
  return serve(__func__, [&] { copy(End::host(to), End::device(from), size, nullptr); });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream stream) {
  return serve(__func__, [&] { copy(End::host(to), End::device(from), size, stream); });
}

CUresult cuMemcpyDtoD(CUdeviceptr to, CUdeviceptr from, size_t size) {
  return serve(__func__, [&] { copy(End::device(to), End::device(from), size, nullptr); });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return serve(__func__, [&] { copy(End::device(to), End::device(from), size, stream); });
}

CUresult cuMemsetD8(CUdeviceptr to, unsigned char value, size_t count) {
  return serve(__func__, [&] { fill(to, value, count, nullptr); });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t count, CUstream stream) {
  return serve(__func__, [&] { fill(to, value, count, stream); });
}

CUresult cuMemsetD16(CUdeviceptr to, unsigned short value, size_t count) {
  return serve(__func__, [&] { fill(to, value, count, nullptr); });
}

CUresult cuMemsetD16Async(CUdeviceptr to, unsigned short value, size_t count, CUstream stream) {
  return serve(__func__, [&] { fill(to, value, count, stream); });
}

CUresult cuMemsetD32(CUdeviceptr to, unsigned value, size_t count) {
  return serve(__func__, [&] { fill(to, value, count, nullptr); });
}

CUresult cuMemsetD32Async(CUdeviceptr to, unsigned value, size_t count, CUstream stream) {
  return serve(__func__, [&] { fill(to, value, count, stream); });
}
