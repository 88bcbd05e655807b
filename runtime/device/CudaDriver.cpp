#include "runtime/device/CudaDriver.h"

#include "support/Errors.h"
#include "support/OnceMap.h"
#include "support/StringUtils.h"

#include <dlfcn.h>

namespace attnc {
namespace {

void* findSymbol(void* driver, const char* name) {
  void* symbol = dlsym(driver, name);
  if (!symbol)
    fail<SystemError>("the CUDA driver lacks ", name,
                      ". attnc needs a driver for CUDA 12 or later");
  return symbol;
}

std::string formatError(void* driver, CUresult result) {
  const char* name = nullptr;
  const char* description = nullptr;
  reinterpret_cast<decltype(&cuGetErrorName)>(findSymbol(driver, "cuGetErrorName"))(result, &name);
  reinterpret_cast<decltype(&cuGetErrorString)>(findSymbol(driver, "cuGetErrorString"))(
      result, &description);
  return name && description ? concat(name, " (", description, ")") : concat("error ", result);
}

void* openDriver() {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!driver) fail<SystemError>("no CUDA driver is installed (", dlerror(), ")");
  const CUresult result = reinterpret_cast<decltype(&cuInit)>(findSymbol(driver, "cuInit"))(0);
  if (result != CUDA_SUCCESS)
    fail<SystemError>("the CUDA driver did not start: ", formatError(driver, result));
  return driver;
}

void* getDriver() {
  static void* const handle = openDriver();
  return handle;
}

CudaDevice queryDevice(int ordinal) {
  if (const int count = CudaDevice::count(); ordinal < 0 || ordinal >= count)
    fail<UnsupportedError>("the device is cuda:", ordinal, ", but this machine has ", count,
                           " CUDA devices, counted from 0");
  CudaDevice device;
  ATTNC_CUDA(cuDeviceGet, &device.handle, ordinal);
  const auto getAttribute = [&](CUdevice_attribute attribute) {
    int value = 0;
    ATTNC_CUDA(cuDeviceGetAttribute, &value, attribute, device.handle);
    return value;
  };
  device.sm = 10 * getAttribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
              getAttribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  device.multiprocessors = getAttribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  device.sharedBytesPerBlock = getAttribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  device.supportsMemoryPools = getAttribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED);
  std::array<char, 256> name{};
  ATTNC_CUDA(cuDeviceGetName, name.data(), name.size(), device.handle);
  device.name = name.data();
  return device;
}

/// Retained for the life of the process, as the CUDA runtime does.
CUcontext getPrimaryContext(CUdevice device) {
  static auto& contexts = *new OnceMap<CUdevice, CUcontext>;
  return contexts.get(device, [&] {
    CUcontext context = nullptr;
    ATTNC_CUDA(cuDevicePrimaryCtxRetain, &context, device);
    return context;
  });
}

CUdevice getCurrentDevice() {
  CUdevice device = 0;
  ATTNC_CUDA(cuCtxGetDevice, &device);
  return device;
}

bool isDefaultStream(CUstream stream) {
  return !stream || stream == CU_STREAM_LEGACY || stream == CU_STREAM_PER_THREAD;
}

} // namespace

void* findCudaSymbol(const char* name) { return findSymbol(getDriver(), name); }

void throwCudaError(CUresult result, const char* call) {
  fail<SystemError>(call, " failed with ", formatError(getDriver(), result));
}

int getCudaDriverVersion() {
  int version = 0;
  ATTNC_CUDA(cuDriverGetVersion, &version);
  return version;
}

int CudaDevice::count() {
  int devices = 0;
  ATTNC_CUDA(cuDeviceGetCount, &devices);
  return devices;
}

const CudaDevice& CudaDevice::get(int ordinal) {
  static auto& devices = *new OnceMap<int, CudaDevice>;
  return devices.get(ordinal, [&] { return queryDevice(ordinal); });
}

int getStreamDevice(CUstream stream, int declaredDevice) {
  CUcontext context = nullptr;
  if (isDefaultStream(stream)) {
    ATTNC_CUDA(cuCtxGetCurrent, &context);
    return declaredDevice || !context ? declaredDevice : getCurrentDevice();
  }
  ATTNC_CUDA(cuStreamGetCtx, stream, &context);
  ATTNC_CUDA(cuCtxPushCurrent, context);
  CUdevice device = 0;
  const CUresult result = ATTNC_CUDA_FUNCTION(cuCtxGetDevice)(&device);
  ATTNC_CUDA(cuCtxPopCurrent, &context);
  checkCuda(result, "cuCtxGetDevice");
  return device;
}

std::optional<StreamCapture> getCapture(CUstream stream) {
  if (!stream || stream == CU_STREAM_LEGACY) return std::nullopt; // These cannot capture.
  // cuda.h declares only version 3, which drivers before 12.3 lack.
  using GetCaptureInfo =
      CUresult (*)(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*, void*, size_t*);
  static const auto getCaptureInfo =
      reinterpret_cast<GetCaptureInfo>(findCudaSymbol("cuStreamGetCaptureInfo_v2"));
  CUstreamCaptureStatus status{};
  StreamCapture capture;
  checkCuda(getCaptureInfo(stream, &status, &capture.id, &capture.graph, nullptr, nullptr),
            "cuStreamGetCaptureInfo");
  if (status == CU_STREAM_CAPTURE_STATUS_INVALIDATED)
    throwCudaError(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "the capture of stream");
  return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? std::optional(capture) : std::nullopt;
}

RelaxedCaptureScope::RelaxedCaptureScope()
    : exchange_(ATTNC_CUDA_FUNCTION(cuThreadExchangeStreamCaptureMode)) {
  checkCuda(exchange_(&mode_), "cuThreadExchangeStreamCaptureMode");
}

RelaxedCaptureScope::~RelaxedCaptureScope() { exchange_(&mode_); }

CudaContextScope::CudaContextScope(const CudaDevice& device, CUstream stream) {
  ATTNC_CUDA(cuCtxGetCurrent, &context_);
  if (context_ && getCurrentDevice() == device.handle) return;

  const bool isDefault = isDefaultStream(stream);
  if (isDefault) {
    context_ = getPrimaryContext(device.handle);
  } else {
    ATTNC_CUDA(cuStreamGetCtx, stream, &context_);
  }
  pop_ = ATTNC_CUDA_FUNCTION(cuCtxPopCurrent);
  ATTNC_CUDA(cuCtxPushCurrent, context_);
  CUdevice streamDevice = device.handle;
  const CUresult result =
      isDefault ? CUDA_SUCCESS : ATTNC_CUDA_FUNCTION(cuCtxGetDevice)(&streamDevice);
  if (result == CUDA_SUCCESS && streamDevice == device.handle) return;
  pop_(&context_);
  checkCuda(result, "cuCtxGetDevice");
  fail<InputError>("stream belongs to cuda:", streamDevice,
                   ", but the tensors are on cuda:", device.handle);
}

CudaContextScope::~CudaContextScope() {
  if (pop_) pop_(&context_);
}

unsigned long long CudaContextScope::id() const {
  unsigned long long id = 0;
  ATTNC_CUDA(cuCtxGetId, context_, &id);
  return id;
}

} // namespace attnc
