// Kernel launches.

#include "driver/Driver.h"

namespace gpusim {
namespace {

using Extents = std::array<uint32_t, 3>;

void checkExtents(const char* what, const Extents& size, const Extents& limit) {
  for (int axis = 0; axis < 3; ++axis)
    require(size[axis] >= 1 && size[axis] <= limit[axis], CUDA_ERROR_INVALID_VALUE,
            format("the %s's %c extent is %u, not from 1 to %u", what, 'x' + axis, size[axis],
                   limit[axis]));
}

void checkLimits(const CUfunc_st& function, const Launch& launch) {
  const LaunchBounds& bounds = function.kernel.bounds;
  checkExtents("grid", launch.gridSize, {INT32_MAX, UINT16_MAX, UINT16_MAX});
  checkExtents("block", launch.blockSize, {maxThreadsPerBlock, maxThreadsPerBlock, maxBlockDepth});
  const int maxThreads =
      bounds.maxThreads ? static_cast<int>(bounds.maxThreads) : maxThreadsPerBlock;
  require(launch.threads() <= std::min(maxThreads, maxThreadsPerBlock), CUDA_ERROR_INVALID_VALUE,
          format("%d threads exceed the limit of %d", launch.threads(), maxThreads));
  require(!bounds.requiredThreads[0] || bounds.requiredThreads == launch.blockSize,
          CUDA_ERROR_INVALID_VALUE, "the block does not match .reqntid");
  require(function.kernel.entryRegisters() * launch.warps() * warpSize <= registersPerSm,
          CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES, "the block needs more registers than an SM has");
  require(launch.dynamicShared <= static_cast<uint32_t>(function.maxDynamicShared),
          CUDA_ERROR_INVALID_VALUE,
          format("%u bytes of dynamic shared memory exceed the function's maximum of %d",
                 launch.dynamicShared, function.maxDynamicShared));
}

std::vector<uint8_t> packParameters(const Kernel& kernel, void** values, void** extra) {
  std::vector<uint8_t> bytes(kernel.parameterBytes);
  require(!values || !extra, CUDA_ERROR_INVALID_VALUE, "both kernelParams and extra are given");
  if (extra) {
    const void* buffer = nullptr;
    size_t size = 0;
    for (; extra[0] != CU_LAUNCH_PARAM_END; extra += 2) {
      if (extra[0] == CU_LAUNCH_PARAM_BUFFER_POINTER)
        buffer = extra[1];
      else if (extra[0] == CU_LAUNCH_PARAM_BUFFER_SIZE)
        size = *static_cast<size_t*>(extra[1]);
    }
    require(buffer && size >= bytes.size(), CUDA_ERROR_INVALID_VALUE, "the buffer is too small");
    std::memcpy(bytes.data(), buffer, bytes.size());
    return bytes;
  }
  for (size_t i = 0; i < kernel.parameters.size(); ++i) {
    require(values && values[i], CUDA_ERROR_INVALID_VALUE, format("parameter %zu is missing", i));
    std::memcpy(bytes.data() + kernel.parameters[i].offset, values[i], kernel.parameters[i].bytes);
  }
  return bytes;
}

CUresult errorFor(Rule rule) {
  switch (rule) {
  case Rule::OutOfBounds: return CUDA_ERROR_ILLEGAL_ADDRESS;
  case Rule::Misaligned: return CUDA_ERROR_MISALIGNED_ADDRESS;
  case Rule::IllegalOperand: return CUDA_ERROR_ILLEGAL_INSTRUCTION;
  case Rule::Deadlock: return CUDA_ERROR_LAUNCH_TIMEOUT;
  default: return CUDA_ERROR_LAUNCH_FAILED;
  }
}

void run(const CUfunc_st& function, const Launch& launch) {
  Driver& state = driver();
  state.functions[&function]; // A graph may outlive the module.
  try {
    const Counters counters = execute(launch, (state.options.seed << 32) + state.launches++);
    if (!state.options.countersFile.empty())
      appendCounters(state.options.countersFile, launch.kernel.name, counters);
  } catch (const Fault& fault) {
    report(fault);
    function.context->sticky = errorFor(fault.rule); // The next call sees it, as on hardware.
  }
}

void launchKernel(CUfunction handle, Extents grid, Extents block, unsigned dynamicShared,
                  CUstream stream, void** values, void** extra) {
  Driver& state = driver();
  const CUctx_st& context = currentContext();
  const std::shared_ptr<CUfunc_st> function = state.functions[handle];
  require(function->context == &context && &contextOf(stream) == &context,
          CUDA_ERROR_INVALID_HANDLE,
          "the function, the stream and the current context must belong together");
  const Launch launch{function->kernel,
                      state.options,
                      state.memory,
                      context.device,
                      grid,
                      block,
                      dynamicShared,
                      packParameters(function->kernel, values, extra)};
  checkLimits(*function, launch);
  submit(stream, [function, launch] { run(*function, launch); });
}

} // namespace
} // namespace gpusim

using namespace gpusim;

CUresult cuLaunchKernel(CUfunction function, unsigned gridX, unsigned gridY, unsigned gridZ,
                        unsigned blockX, unsigned blockY, unsigned blockZ, unsigned dynamicShared,
                        CUstream stream, void** values, void** extra) {
  return serve(__func__, [&] {
    launchKernel(function, {gridX, gridY, gridZ}, {blockX, blockY, blockZ}, dynamicShared, stream,
                 values, extra);
  });
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** values,
                          void** extra) {
  return serve(__func__, [&] {
    require(config, CUDA_ERROR_INVALID_VALUE, "the configuration is null");
    for (unsigned i = 0; i < config->numAttrs; ++i) {
      const auto& cluster = config->attrs[i].value.clusterDim;
      require(config->attrs[i].id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION ||
                  cluster.x * cluster.y * cluster.z == 1,
              CUDA_ERROR_NOT_SUPPORTED, "clusters are not simulated");
    }
    launchKernel(function, {config->gridDimX, config->gridDimY, config->gridDimZ},
                 {config->blockDimX, config->blockDimY, config->blockDimZ}, config->sharedMemBytes,
                 config->hStream, values, extra);
  });
}
