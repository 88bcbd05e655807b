#include "runtime/device/WorkspaceAllocator.h"

#include "runtime/device/CudaDriver.h"
#include "runtime/device/GraphWorkspace.h"
#include "support/Errors.h"
#include "support/OnceMap.h"
#include "support/OutOfMemory.h"
#include "support/StringUtils.h"

#include <memory>

namespace attnc {
namespace {

/// The device's default pool releases all unused memory at every synchronization, and remapping it
/// takes longer than a decode step.
CUmemoryPool createPool(int gpu) {
  cuuint64_t releaseThresholdBytes = 64 << 20;
  CUmemPoolProps properties{};
  properties.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  properties.location.id = gpu;
  CUmemoryPool pool = nullptr;
  ATTNC_CUDA(cuMemPoolCreate, &pool, &properties);
  ATTNC_CUDA(cuMemPoolSetAttribute, pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD,
             &releaseThresholdBytes);
  return pool;
}

void runWithGpuWorkspace(int64_t bytes, int gpu, CUstream stream,
                         const std::function<void(int64_t)>& callback) {
  static auto& pools = *new OnceMap<int, CUmemoryPool>;
  const CudaDevice& device = CudaDevice::get(gpu);
  const CudaContextScope context(device, stream);
  const RelaxedCaptureScope relaxedCapture;
  if (const std::optional<StreamCapture> capture = getCapture(stream))
    return callback(acquireGraphWorkspace(bytes, context.id(), stream, *capture));
  freeUnusedGraphWorkspaces(context.id());

  CUdeviceptr address = 0;
  if (device.supportsMemoryPools)
    ATTNC_CUDA(cuMemAllocFromPoolAsync, &address, bytes,
               pools.get(gpu, [&] { return createPool(gpu); }), stream);
  else
    ATTNC_CUDA(cuMemAlloc, &address, bytes);
  const auto freeWorkspace = [&] {
    if (device.supportsMemoryPools) return ATTNC_CUDA_FUNCTION(cuMemFreeAsync)(address, stream);
    ATTNC_CUDA_FUNCTION(cuStreamSynchronize)(stream);
    return ATTNC_CUDA_FUNCTION(cuMemFree)(address);
  };
  try {
    callback(address);
  } catch (...) {
    freeWorkspace();
    throw;
  }
  checkCuda(freeWorkspace(), "freeing the workspace");
}

} // namespace

void runWithTemporaryWorkspace(int64_t bytes, int gpu, void* stream,
                               const std::function<void(int64_t)>& callback) {
  if (gpu >= 0) {
    bool isAllocated = false;
    try {
      runWithGpuWorkspace(bytes, gpu, static_cast<CUstream>(stream), [&](int64_t address) {
        isAllocated = true;
        callback(address);
      });
    } catch (const SystemError& error) {
      if (isAllocated) throw;
      fail<SystemError>("cannot allocate ", bytes, " bytes for the workspace: ", error.what());
    }
    return;
  }
  struct alignas(64) CacheLine {
    std::array<char, 64> bytes;
  };
  // NOLINTNEXTLINE(modernize-avoid-c-arrays): a vector would zero the memory.
  const std::unique_ptr<CacheLine[]> memory(new (std::nothrow)
                                                CacheLine[(bytes - 1) / sizeof(CacheLine) + 1]);
  if (!memory) throw OutOfMemoryError(bytes, "the workspace");
  callback(reinterpret_cast<int64_t>(memory.get()));
}

} // namespace attnc
