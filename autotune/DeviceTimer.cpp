#include "autotune/DeviceTimer.h"

#include "runtime/device/CudaDriver.h"
#include "support/Errors.h"
#include "support/ResourceLimits.h"
#include "support/StringUtils.h"

#include <chrono>
#include <cstring>
#include <vector>

namespace attnc {
namespace {

constexpr int64_t kAlignment = 256;

/// Runs cleanup callbacks in reverse order, so that a constructor that throws leaks nothing.
class CleanupStack {
public:
  CleanupStack() = default;
  CleanupStack(const CleanupStack&) = delete;
  CleanupStack& operator=(const CleanupStack&) = delete;
  ~CleanupStack() {
    for (; !callbacks_.empty(); callbacks_.pop_back()) callbacks_.back()();
  }

  void add(auto function, auto argument) {
    callbacks_.emplace_back([=] { function(argument); });
  }

private:
  std::vector<std::function<void()>> callbacks_;
};

class CpuTimer final : public DeviceTimer {
public:
  CpuTimer() { availableBytes_ = getMemoryLimitBytes() / 4; }

  void copy(void* destination, const void* source, int64_t bytes) override {
    std::memcpy(destination, source, bytes);
  }
  void poison(void* data, int64_t bytes) override { std::memset(data, 0xFF, bytes); }

  double measureSeconds(const std::function<void(void*)>& launch) override {
    const auto start = std::chrono::steady_clock::now();
    launch(nullptr);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

private:
  char* allocateAligned(int64_t bytes) override {
    void* data = std::aligned_alloc(kAlignment, bytes);
    if (!data) throw SystemError("there is no memory for the tuner's tensors");
    cleanups_.add(std::free, data);
    return static_cast<char*>(data);
  }

  CleanupStack cleanups_;
};

class CudaTimer final : public DeviceTimer {
public:
  CudaTimer(int gpu, CUstream callerStream) : context_(CudaDevice::get(gpu), callerStream) {
    // In the default mode, allocating here would invalidate a graph capture in another thread.
    ATTNC_CUDA(cuThreadExchangeStreamCaptureMode, &mode_);
    cleanups_.add(ATTNC_CUDA_FUNCTION(cuThreadExchangeStreamCaptureMode), &mode_);
    ATTNC_CUDA(cuStreamSynchronize, callerStream);
    ATTNC_CUDA(cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
    cleanups_.add(ATTNC_CUDA_FUNCTION(cuStreamDestroy), stream_);
    for (CUevent* event : {&start_, &end_}) {
      ATTNC_CUDA(cuEventCreate, event, CU_EVENT_DEFAULT);
      cleanups_.add(ATTNC_CUDA_FUNCTION(cuEventDestroy), *event);
    }
    size_t freeBytes = 0, totalBytes = 0;
    ATTNC_CUDA(cuMemGetInfo, &freeBytes, &totalBytes);
    availableBytes_ = freeBytes / 2;
  }

  void copy(void* destination, const void* source, int64_t bytes) override {
    ATTNC_CUDA(cuMemcpyAsync, toDevicePointer(destination), toDevicePointer(source), bytes,
               stream_);
    ATTNC_CUDA(cuStreamSynchronize, stream_);
  }

  void poison(void* data, int64_t bytes) override {
    ATTNC_CUDA(cuMemsetD8Async, toDevicePointer(data), 0xFF, bytes, stream_);
    ATTNC_CUDA(cuStreamSynchronize, stream_);
  }

  double measureSeconds(const std::function<void(void*)>& launch) override {
    // Newer headers rename this to a version that older drivers lack.
    static const auto elapsedTime =
        reinterpret_cast<decltype(&cuEventElapsedTime)>(findCudaSymbol("cuEventElapsedTime"));
    ATTNC_CUDA(cuEventRecord, start_, stream_);
    launch(stream_);
    ATTNC_CUDA(cuEventRecord, end_, stream_);
    ATTNC_CUDA(cuEventSynchronize, end_);
    float milliseconds = 0;
    checkCuda(elapsedTime(&milliseconds, start_, end_), "cuEventElapsedTime");
    return milliseconds / 1e3;
  }

private:
  static CUdeviceptr toDevicePointer(const void* data) {
    return reinterpret_cast<CUdeviceptr>(data);
  }

  char* allocateAligned(int64_t bytes) override {
    CUdeviceptr address = 0;
    ATTNC_CUDA(cuMemAlloc, &address, bytes);
    cleanups_.add(ATTNC_CUDA_FUNCTION(cuMemFree), address);
    return reinterpret_cast<char*>(address);
  }

  CudaContextScope context_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  CUstream stream_ = nullptr;
  CUevent start_ = nullptr;
  CUevent end_ = nullptr;
  CleanupStack cleanups_;
};

} // namespace

std::unique_ptr<DeviceTimer> DeviceTimer::create(int gpu, void* callerStream) {
  if (gpu < 0) return std::make_unique<CpuTimer>();
  return std::make_unique<CudaTimer>(gpu, static_cast<CUstream>(callerStream));
}

bool DeviceTimer::isCapturing(int gpu, void* stream) {
  if (gpu < 0) return false;
  const CudaContextScope context(CudaDevice::get(gpu), static_cast<CUstream>(stream));
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result =
      ATTNC_CUDA_FUNCTION(cuStreamIsCapturing)(static_cast<CUstream>(stream), &status);
  // The default stream returns this error while a blocking stream is being captured.
  if (result == CUDA_ERROR_STREAM_CAPTURE_IMPLICIT) return true;
  checkCuda(result, "cuStreamIsCapturing");
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

char* DeviceTimer::allocate(int64_t bytes) {
  bytes = (bytes | (kAlignment - 1)) + 1;
  if (bytes > availableBytes_)
    fail<SystemError>("the tuner's own tensors need ", bytes >> 20,
                      " MiB more, but it may take only ", availableBytes_ >> 20,
                      ". Tune a smaller batch");
  availableBytes_ -= bytes;
  return allocateAligned(bytes);
}

} // namespace attnc
