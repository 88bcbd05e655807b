#include "runtime/device/CudaDriver.h"
#include "runtime/device/Executor.h"
#include "support/CudaVersion.h"
#include "support/Errors.h"
#include "support/OnceMap.h"
#include "support/StringUtils.h"

#include <algorithm>
#include <bit>

namespace attnc {
namespace {

constexpr size_t kMaxTensorMaps = 16;
constexpr size_t kMaxTensorMapRank = 5;

/// TMA copies do not interpret the data, so only the element size matters.
CUtensorMapDataType getTensorMapDataType(int elementBytes) {
  constexpr std::array types{CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16,
                             CU_TENSOR_MAP_DATA_TYPE_UINT32, CU_TENSOR_MAP_DATA_TYPE_UINT64};
  return types.at(std::countr_zero<unsigned>(elementBytes));
}

CUtensorMapSwizzle getTensorMapSwizzle(int swizzleBytes) {
  switch (swizzleBytes) {
  case 32: return CU_TENSOR_MAP_SWIZZLE_32B;
  case 64: return CU_TENSOR_MAP_SWIZZLE_64B;
  case 128: return CU_TENSOR_MAP_SWIZZLE_128B;
  default: return CU_TENSOR_MAP_SWIZZLE_NONE;
  }
}

void encodeTensorMap(const Argument& argument, std::span<const int64_t> parameters,
                     CUtensorMap& encoded) {
  const TensorMap& map = argument.map;
  std::array<cuuint64_t, kMaxTensorMapRank> extents{};
  std::array<cuuint64_t, kMaxTensorMapRank> strides{};
  std::array<cuuint32_t, kMaxTensorMapRank> box{};
  constexpr std::array<cuuint32_t, kMaxTensorMapRank> elementStrides{1, 1, 1, 1, 1};
  for (size_t dim = 0; dim < map.extents.size(); ++dim) {
    extents.at(dim) = map.extents[dim].evaluate(parameters);
    box.at(dim) = map.box[dim];
    if (dim > 0) strides.at(dim - 1) = map.strideBytes[dim - 1].evaluate(parameters);
  }
  // FLOAT_OOB_FILL_NONE fills with zeros.
  ATTNC_CUDA(cuTensorMapEncodeTiled, &encoded, getTensorMapDataType(map.elementBytes),
             map.extents.size(), reinterpret_cast<void*>(argument.value.evaluate(parameters)),
             extents.data(), strides.data(), box.data(), elementStrides.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE, getTensorMapSwizzle(map.swizzleBytes),
             CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
}

CUmodule loadModule(const Artifact& artifact) {
  const auto load = ATTNC_CUDA_FUNCTION(cuModuleLoadData);
  CUmodule module = nullptr;
  CUresult result = artifact.binary.empty() ? CUDA_ERROR_NO_BINARY_FOR_GPU
                                            : load(&module, artifact.binary.data());
  if (result == CUDA_ERROR_NO_BINARY_FOR_GPU || result == CUDA_ERROR_INVALID_IMAGE)
    result = load(&module, artifact.ptx.c_str());
  if (result == CUDA_ERROR_UNSUPPORTED_PTX_VERSION)
    fail<SystemError>("the driver is for CUDA ", formatCudaVersion(getCudaDriverVersion()),
                      ", and cannot run code from NVRTC ", artifact.toolVersion, " on this sm_",
                      artifact.target.sm,
                      " GPU. Update the driver, or install an NVRTC that is no newer than it");
  checkCuda(result, "cuModuleLoadData");
  return module;
}

/// Modules stay loaded until their context is destroyed: a captured graph may still launch them.
std::vector<CUfunction> loadFunctions(const Artifact& artifact) {
  CUmodule module = loadModule(artifact);
  std::vector<CUfunction> functions;
  for (const Kernel& kernel : artifact.kernels) {
    CUfunction& function = functions.emplace_back();
    ATTNC_CUDA(cuModuleGetFunction, &function, module, kernel.name.c_str());
    ATTNC_CUDA(cuFuncSetAttribute, function, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
               kernel.scratchBytes);
  }
  return functions;
}

class CudaExecutor final : public Executor {
public:
  explicit CudaExecutor(Artifact compiledArtifact) : Executor(std::move(compiledArtifact)) {}

  void launch(std::span<int64_t> parameters, const LaunchContext& launchContext) const override {
    const CudaDevice& device = CudaDevice::get(launchContext.device);
    auto* const stream = static_cast<CUstream>(launchContext.stream);
    const CudaContextScope context(device, stream);
    const std::vector<CUfunction>& functions =
        functionsByContext_.get(context.id(), [&] { return loadFunctions(artifact()); });
    setProcessorCount(parameters, device.multiprocessors);
    checkTileCounts(parameters);
    for (size_t index = 0; index < functions.size(); ++index)
      launchKernel(artifact().kernels[index], functions[index], parameters, stream);
  }

private:
  static void launchKernel(const Kernel& kernel, CUfunction function,
                           std::span<const int64_t> parameters, CUstream stream) {
    const int64_t blockCount = kernel.blocks.evaluate(parameters);
    if (blockCount <= 0) return;
    std::array<int64_t, kMaxParameterCount> slots;
    std::array<void*, kMaxParameterCount> addresses;
    alignas(128) std::array<CUtensorMap, kMaxTensorMaps> maps;
    size_t mapCount = 0;
    for (size_t i = 0; i < kernel.arguments.size(); ++i) {
      const Argument& argument = kernel.arguments[i];
      if (argument.kind == Argument::Kind::TensorMap) {
        CUtensorMap& map = maps.at(mapCount++);
        encodeTensorMap(argument, parameters, map);
        addresses[i] = &map;
      } else {
        storeScalar(argument, parameters, slots[i]);
        addresses[i] = &slots[i];
      }
    }
    ATTNC_CUDA(cuLaunchKernel, function, blockCount, 1, 1, kernel.threads, 1, 1,
               kernel.scratchBytes, stream, addresses.data(), nullptr);
  }

  mutable OnceMap<unsigned long long, std::vector<CUfunction>> functionsByContext_;
};

} // namespace

std::unique_ptr<Executor> createCudaExecutor(Artifact artifact) {
  return std::make_unique<CudaExecutor>(std::move(artifact));
}

} // namespace attnc
