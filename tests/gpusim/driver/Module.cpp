// Loading modules, and the attributes of their functions.

#include "driver/Driver.h"
#include "isa/Decoder.h"

#include <algorithm>
#include <cstdio>

namespace gpusim {
namespace {

std::string_view ptxOf(const void* image) {
  require(image, CUDA_ERROR_INVALID_VALUE, "the image is null");
  const std::string_view text(static_cast<const char*>(image));
  require(!text.starts_with("\177ELF") && !text.starts_with("\x50\xed\x55\xba"),
          CUDA_ERROR_NO_BINARY_FOR_GPU, "the simulator runs PTX, not machine code");
  require(text.find(".version") != text.npos, CUDA_ERROR_INVALID_IMAGE, "the image is not PTX");
  return text;
}

void checkTarget(const ModuleSyntax& syntax) {
  const int sm = driver().options.architecture().sm;
  // PTX 9.0 came with CUDA 13.0.
  const int newestPtxVersion = driver().options.driverVersion < 13000 ? 88 : 90;
  require(syntax.version <= newestPtxVersion, CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
          "the PTX is newer than the driver");
  require(
      syntax.archSpecific ? syntax.sm == sm : syntax.sm <= sm, CUDA_ERROR_INVALID_PTX,
      format("PTX for sm_%d%s cannot run on sm_%d", syntax.sm, syntax.archSpecific ? "a" : "", sm));
}

uint64_t createVariable(const Variable& variable, const CUmod_st& module) {
  Allocation& allocation = driver().memory.allocate(std::max<uint64_t>(variable.bytes, 1),
                                                    module.context->device, &module);
  allocation.markDefined(allocation.address, allocation.size);
  uint8_t* next = allocation.at(allocation.address).data;
  for (const Expr& value : variable.initialiser) {
    if (value.kind != Expr::Integer && value.kind != Expr::Single && value.kind != Expr::Double)
      throw Fault(Rule::Unsupported, "in variable " + variable.name,
                  "initialisers must be numbers");
    std::memcpy(next, &value.value, variable.type.bytes);
    next += variable.type.bytes;
  }
  return allocation.address;
}

void decodeFunctions(const ModuleSyntax& syntax, CUmod_st& module) {
  const Options& options = driver().options;
  std::map<const Variable*, uint64_t> addresses;
  int syncCount = 0;
  const auto addressOf = [&](const Variable& variable) {
    uint64_t& address = addresses[&variable];
    if (!address) address = createVariable(variable, module);
    return address;
  };
  const auto dropsSync = [&](const std::string& kernel, const Statement& statement) {
    if (!options.syncListFile.empty())
      appendSyncInstruction(options.syncListFile, kernel, syncCount, statement.line,
                            statement.text);
    return syncCount++ == options.dropSync;
  };
  for (const Function& function : syntax.functions) {
    if (!function.isKernel) continue;
    Kernel kernel = decodeKernel({syntax, addressOf, dropsSync}, function);
    const int spare = defaultSharedLimit - static_cast<int>(kernel.staticShared);
    require(spare >= 0, CUDA_ERROR_INVALID_PTX, "static shared memory exceeds 48 KiB");
    require(kernel.parameterBytes <= maxParameterBytes, CUDA_ERROR_INVALID_PTX,
            "the parameters exceed 32,764 bytes");
    module.functions[function.name] =
        std::make_shared<CUfunc_st>(CUfunc_st{std::move(kernel), module.context, syntax.sm, spare});
  }
}

CUmodule load(const void* image) {
  const auto module = std::make_shared<CUmod_st>(CUmod_st{&currentContext()});
  try {
    const ModuleSyntax syntax = parsePtx(ptxOf(image));
    checkTarget(syntax);
    decodeFunctions(syntax, *module);
  } catch (const Fault& fault) {
    report(fault);
    throw Refusal{CUDA_ERROR_INVALID_PTX, ""};
  }
  for (const auto& [name, function] : module->functions) driver().functions.add(function);
  return driver().modules.add(module);
}

/// Only ptxas knows the real count. This is the bound if there is one, and else one that fits.
int registersOf(const Kernel& kernel) {
  return kernel.entryRegisters() ? kernel.entryRegisters() : registersPerSm / maxThreadsPerBlock;
}

int attributeOf(const CUfunc_st& function, CUfunction_attribute attribute) {
  const Kernel& kernel = function.kernel;
  switch (attribute) {
  case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    return std::min<int>(kernel.bounds.maxThreads ? kernel.bounds.maxThreads : maxThreadsPerBlock,
                         registersPerSm / registersOf(kernel) / warpSize * warpSize);
  case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: return static_cast<int>(kernel.staticShared);
  case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: return static_cast<int>(kernel.localBytes);
  case CU_FUNC_ATTRIBUTE_NUM_REGS: return registersOf(kernel);
  case CU_FUNC_ATTRIBUTE_PTX_VERSION: return function.sm;
  case CU_FUNC_ATTRIBUTE_BINARY_VERSION: return driver().options.architecture().sm;
  case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: return function.maxDynamicShared;
  default:
    require(attribute < CU_FUNC_ATTRIBUTE_MAX, CUDA_ERROR_INVALID_VALUE, "no such attribute");
    return 0;
  }
}

} // namespace
} // namespace gpusim

using namespace gpusim;

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  return serve(__func__, [&] { give(module, load(image)); });
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned count,
                            CUjit_option* options, void** values) {
  const CUresult result = serve(__func__, [&] { give(module, load(image)); });
  const auto valueOf = [&](CUjit_option option) -> void* {
    const CUjit_option* found = std::find(options, options + count, option);
    return found == options + count ? nullptr : values[found - options];
  };
  const auto room = static_cast<unsigned>(
      reinterpret_cast<uintptr_t>(valueOf(CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES)));
  if (void* log = valueOf(CU_JIT_ERROR_LOG_BUFFER))
    serve("cuModuleLoadDataEx log", [&] {
      std::snprintf(static_cast<char*>(log), room, "%s",
                    result == CUDA_SUCCESS ? "" : driver().lastMessage.c_str());
    });
  return result;
}

CUresult cuModuleUnload(CUmodule module) {
  return serve(__func__, [&] {
    for (const auto& [name, function] : driver().modules[module]->functions)
      driver().functions.remove(function.get());
    driver().memory.freeAllOf(module);
    driver().modules.remove(module);
  });
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  return serve(__func__, [&] {
    const auto& functions = driver().modules[module]->functions;
    const auto found = functions.find(name ? name : "");
    require(found != functions.end(), CUDA_ERROR_NOT_FOUND, "the module has no such kernel");
    give(function, found->second.get());
  });
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  return serve(__func__,
               [&] { give(value, attributeOf(*driver().functions[function], attribute)); });
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  return serve(__func__, [&] {
    const int limit = driver().options.architecture().sharedPerBlock() -
                      static_cast<int>(driver().functions[function]->kernel.staticShared);
    if (attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) {
      require(value >= 0 && value <= limit, CUDA_ERROR_INVALID_VALUE,
              format("%d bytes of dynamic shared memory exceed the limit of %d", value, limit));
      function->maxDynamicShared = value;
    } else {
      require(attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT && value >= -1 &&
                  value <= 100,
              CUDA_ERROR_INVALID_VALUE, "the attribute is read-only or the value out of range");
    }
  });
}

CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache) {
  return serve(__func__, [&] { driver().functions[function]; });
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, CUfunction function, int threads,
                                                     size_t dynamicShared) {
  return serve(__func__, [&] {
    const Architecture& architecture = driver().options.architecture();
    const Kernel& kernel = driver().functions[function]->kernel;
    require(threads > 0, CUDA_ERROR_INVALID_VALUE, "the block is empty");
    const int warps = (threads + warpSize - 1) / warpSize;
    const auto byShared = static_cast<int>(architecture.sharedPerSm() /
                                           (sharedBase + kernel.staticShared + dynamicShared));
    const bool fits = dynamicShared <= static_cast<size_t>(function->maxDynamicShared) &&
                      threads <= attributeOf(*function, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
    give(blocks,
         fits ? std::min({architecture.blocksPerSm, architecture.warpsPerSm / warps, byShared,
                          registersPerSm / (registersOf(kernel) * warps * warpSize)})
              : 0);
  });
}
