// Devices and contexts.

#include "driver/Driver.h"

#include <cstdio>

namespace gpusim {
namespace {

thread_local std::vector<CUcontext> contextStack;

CUcontext newContext(CUdevice device) {
  static unsigned long long lastId = 0;
  checkDevice(device);
  return driver().contexts.add(std::make_shared<CUctx_st>(CUctx_st{device, ++lastId}));
}

/// Frees everything that belongs to the context.
void clear(CUcontext context) {
  Driver& state = driver();
  const auto owned = [&](const auto& entry) { return entry.second->context == context; };
  for (const auto& entry : state.modules.live)
    if (owned(entry)) state.memory.freeAllOf(entry.first);
  std::erase_if(state.modules.live, owned);
  std::erase_if(state.functions.live, owned);
  std::erase_if(state.streams.live, owned);
  std::erase_if(state.events.live, owned);
  state.memory.freeAllOf(context);
}

CUctx_st& primaryOf(CUdevice device) {
  checkDevice(device);
  CUcontext& primary = driver().primaries[device];
  if (!primary) primary = newContext(device);
  return *primary;
}

/// A primary context keeps its handle through a reset, but gets a new id.
void resetPrimary(CUctx_st& primary) {
  clear(&primary);
  CUcontext fresh = newContext(primary.device);
  primary.id = fresh->id;
  primary.sticky = CUDA_SUCCESS;
  driver().contexts.remove(fresh);
}

CUctx_st& givenOrCurrent(CUcontext context) {
  return context ? *driver().contexts[context] : currentContext();
}

void synchronise(const CUctx_st& context) {
  forbidContextWaitInCapture(context);
  require(context.sticky == CUDA_SUCCESS, context.sticky, "");
}

int attributeOf(CUdevice_attribute attribute, CUdevice device) {
  const Options& options = driver().options;
  const Architecture& architecture = options.architecture();
  switch (attribute) {
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return architecture.sm / 10;
  case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return architecture.sm % 10;
  case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return options.sms;
  case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return warpSize;
  case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
  case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
  case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return maxThreadsPerBlock;
  case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return maxBlockDepth;
  case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
  case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
  case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return UINT16_MAX;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return defaultSharedLimit;
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return architecture.sharedPerBlock();
  case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return architecture.sharedPerSm();
  case CU_DEVICE_ATTRIBUTE_RESERVED_SHARED_MEMORY_PER_BLOCK: return sharedBase;
  case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
  case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return registersPerSm;
  case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR:
    return architecture.warpsPerSm * warpSize;
  case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return architecture.blocksPerSm;
  case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return architecture.l2Mib << 20;
  case CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY: return 64 << 10;
  // Nominal, so that callers can divide by them.
  case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
  case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 1'000'000;
  case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 1024;
  case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return device;
  case CU_DEVICE_ATTRIBUTE_TENSOR_MAP_ACCESS_SUPPORTED: return architecture.sm >= 90;
  case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
  case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY: return 1;
  case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return options.memoryPools;
  default:
    require(attribute > 0 && attribute < CU_DEVICE_ATTRIBUTE_MAX, CUDA_ERROR_INVALID_VALUE,
            "there is no such attribute");
    return 0;
  }
}

} // namespace

void checkDevice(CUdevice device) {
  require(device >= 0 && device < driver().options.devices, CUDA_ERROR_INVALID_DEVICE,
          format("there is no device %d", device));
}

CUctx_st& currentContext() {
  require(!contextStack.empty(), CUDA_ERROR_INVALID_CONTEXT, "this thread has no current context");
  CUctx_st& context = *driver().contexts[contextStack.back()];
  require(context.retains > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED, "the context has been released");
  require(context.sticky == CUDA_SUCCESS, context.sticky, "");
  return context;
}

void forgetCurrentContexts() { contextStack.clear(); }

} // namespace gpusim

using namespace gpusim;

CUresult cuDeviceGetCount(int* count) {
  return serve(__func__, [&] { give(count, driver().options.devices); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return serve(__func__, [&] {
    checkDevice(ordinal);
    give(device, ordinal);
  });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return serve(__func__, [&] {
    checkDevice(device);
    require(name && length > 0, CUDA_ERROR_INVALID_VALUE, "there is no room for the name");
    std::snprintf(name, length, "gpusim %s", driver().options.arch.c_str());
  });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return serve(__func__, [&] {
    checkDevice(device);
    give(uuid, CUuuid{{'g', 'p', 'u', 's', 'i', 'm', static_cast<char>(device)}});
  });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  return serve(__func__, [&] {
    checkDevice(device);
    give(bytes, deviceMemoryBytes);
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return serve(__func__, [&] {
    checkDevice(device);
    give(value, attributeOf(attribute, device));
  });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return serve(__func__, [&] {
    give(context, &primaryOf(device));
    ++(*context)->retains;
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return serve(__func__, [&] {
    CUctx_st& primary = primaryOf(device);
    require(primary.retains > 0, CUDA_ERROR_INVALID_CONTEXT, "the context is not retained");
    if (--primary.retains == 0) resetPrimary(primary);
  });
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
  return serve(__func__, [&] { resetPrimary(primaryOf(device)); });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  return serve(__func__, [&] {
    give(active, primaryOf(device).retains > 0);
    give(flags, 0);
  });
}

CUresult cuCtxCreate(CUcontext* context, CUctxCreateParams*, unsigned, CUdevice device) {
  return serve(__func__, [&] {
    give(context, newContext(device));
    (*context)->retains = 1;
    contextStack.push_back(*context);
  });
}

/// The form that programs built before CUDA 13 call.
GPUSIM_EXPORT CUresult cuCtxCreate_v2(CUcontext* context, unsigned flags, CUdevice device) {
  return cuCtxCreate(context, nullptr, flags, device);
}

CUresult cuCtxDestroy(CUcontext context) {
  return serve(__func__, [&] {
    require(driver().primaries[driver().contexts[context]->device] != context,
            CUDA_ERROR_INVALID_CONTEXT, "a primary context is released, not destroyed");
    clear(context);
    driver().contexts.remove(context);
    if (!contextStack.empty() && contextStack.back() == context) contextStack.pop_back();
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return serve(__func__, [&] { contextStack.push_back(driver().contexts[context].get()); });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  return serve(__func__, [&] {
    require(!contextStack.empty(), CUDA_ERROR_INVALID_CONTEXT, "there is no context to pop");
    if (context) *context = contextStack.back();
    contextStack.pop_back();
  });
}

CUresult cuCtxSetCurrent(CUcontext context) {
  return serve(__func__, [&] {
    if (context) driver().contexts[context];
    if (!contextStack.empty()) contextStack.pop_back();
    if (context) contextStack.push_back(context);
  });
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  return serve(__func__,
               [&] { give(context, contextStack.empty() ? nullptr : contextStack.back()); });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return serve(__func__, [&] { give(device, currentContext().device); });
}

CUresult cuCtxGetDevice_v2(CUdevice* device, CUcontext context) {
  return serve(__func__, [&] { give(device, givenOrCurrent(context).device); });
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  return serve(__func__, [&] { give(id, givenOrCurrent(context).id); });
}

CUresult cuCtxSynchronize() {
  return serve(__func__, [] { synchronise(currentContext()); });
}

CUresult cuCtxSynchronize_v2(CUcontext context) {
  return serve(__func__, [&] { synchronise(givenOrCurrent(context)); });
}
