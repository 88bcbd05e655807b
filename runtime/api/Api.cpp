// The C++ API, except for Spec and dropoutMask.
#include "include/attnc/attnc.hpp"

#include "runtime/aot/SampleCalls.h"
#include "runtime/call/RandomState.h"
#include "runtime/device/CudaDriver.h"
#include "runtime/device/DeviceQuery.h"
#include "runtime/device/ThreadPool.h"
#include "runtime/dispatch/Dispatcher.h"
#include "runtime/storage/DiskCache.h"
#include "support/BuildId.h"
#include "support/CudaVersion.h"
#include "support/StringUtils.h"

#include <algorithm>

namespace attnc {
namespace {

Target getTarget(const ValidatedOperands& operands) {
  return operands.gpu < 0 ? getHostTarget() : getGpuTarget(operands.gpu);
}

/// A host-generated seed would be a constant in the CUDA graph, and so repeat in every replay.
void rejectHostSeedInCapture(const ValidatedOperands& operands, void* stream) {
  if (operands.gpu < 0) return;
  const CudaContextScope context(CudaDevice::get(operands.gpu), static_cast<CUstream>(stream));
  if (getCapture(static_cast<CUstream>(stream)))
    fail<InputError>(
        "dropout has no seed and stream is capturing a CUDA graph, so every replay would drop the "
        "same weights. Pass random with its seed and offset in device memory, as in "
        "attnc.RandomState(seed_array, offset_array), and advance the offset between replays");
}

CallPlan planForDevice(const Spec& spec, const ValidatedOperands& operands,
                       const RandomState& random) {
  const Target target = getTarget(operands);
  return planCall(spec, operands, target.isCuda() ? random : readOnHost(random), target);
}

template <typename Args>
RandomState runCall(const Spec& spec, const Args& args, CallArgs hookArgs) {
  const ValidatedOperands operands(spec, args);
  operands.checkMemory(spec);
  const RandomState random = chooseRandomState(spec, args.random, operands.direction);
  if (operands.needsKernel()) {
    if (spec.dropout > 0 && !spec.seed && !args.random)
      rejectHostSeedInCapture(operands, args.stream);
    getDispatcher().run(spec, planForDevice(spec, operands, random), args.stream, hookArgs);
  }
  if (operands.direction != Direction::Forward)
    for (const Tensor* tensor : operands.getZeroResults())
      getDispatcher().run({}, planZeroFill(*tensor, getTarget(operands), operands.gpu),
                          args.stream);
  return random;
}

template <typename Args> int64_t getWorkspaceBytes(const Spec& spec, const Args& args) {
  const ValidatedOperands operands(spec, args);
  if (!operands.needsKernel()) return 0;
  // The random state affects the kernel only through whether a GPU loads it from memory.
  const RandomState random = operands.gpu < 0 ? RandomState{} : args.random.value_or(RandomState{});
  return getDispatcher().workspaceBytes(spec, planForDevice(spec, operands, random));
}

const Compiler& requireCompiler() {
  if (!getLinkedCompiler()) throw SystemError("this library has no compiler");
  return *getLinkedCompiler();
}

Stage parseStage(std::string_view name, const Target& target) {
  using Choice = std::pair<std::string_view, Stage>;
  std::vector<Choice> choices{{"attn", Stage::Attn}, {"tile", Stage::Tile}};
  if (target.isCuda())
    choices.insert(choices.end(), {{"nv", Stage::Nv}, {"cuda", Stage::Cuda}, {"ptx", Stage::Ptx}});
  else
    choices.insert(choices.end(), {{"vector", Stage::Vector}, {"llvm", Stage::Llvm}});
  std::vector<std::string_view> names;
  for (const auto& [stageName, stage] : choices) {
    if (stageName == toLowerCase(name)) return stage;
    names.push_back(stageName);
  }
  fail<InputError>("stage is \"", excerpt(name), "\", but for ", nameOf(target), " must be one of ",
                   joined(names));
}

void queryDriverInfo(SystemInfo& info) {
  info.driverVersion = formatCudaVersion(getCudaDriverVersion());
  for (int ordinal = 0; ordinal < CudaDevice::count(); ++ordinal) {
    const CudaDevice& device = CudaDevice::get(ordinal);
    info.gpus.push_back({device.name, nameOf(getGpuTarget(ordinal)), device.multiprocessors});
  }
}

} // namespace

Layout outputLayout(const Spec& spec, const ForwardArgs& args) {
  return resultLayout(spec, args, Result::Out);
}

Layout resultLayout(const Spec& spec, const ForwardArgs& args, Result result) {
  return makeDenseLayout(ValidatedInputs(spec, args).getPrototype(result));
}

Layout gradientLayout(const Spec& spec, const ForwardArgs& args, std::string_view input) {
  return makeDenseLayout(ValidatedInputs(spec, args).getDerivativePrototype(input));
}

RandomState forward(const Spec& spec, const ForwardArgs& args) {
  return runCall(spec, args, &args);
}

void backward(const Spec& spec, const BackwardArgs& args) { runCall(spec, args, &args); }

void jvp(const Spec& spec, const JvpArgs& args) { runCall(spec, args, {}); }

int64_t workspaceBytes(const Spec& spec, const ForwardArgs& args) {
  return getWorkspaceBytes(spec, args);
}

int64_t workspaceBytes(const Spec& spec, const BackwardArgs& args) {
  return getWorkspaceBytes(spec, args);
}

int64_t workspaceBytes(const Spec& spec, const JvpArgs& args) {
  return getWorkspaceBytes(spec, args);
}

Support supports(const Spec& spec, std::string_view target, Direction direction) {
  Target parsed;
  try {
    parsed = parseTarget(target);
  } catch (const SystemError& error) {
    return {error.what()};
  } catch (const UnsupportedError& error) {
    return {error.what()};
  }
  try {
    checkSupport(spec, parsed, direction);
  } catch (const InputError& error) {
    return {error.what()};
  }
  return {};
}

std::string emit(const Spec& spec, std::string_view target, std::string_view stage,
                 Direction direction) {
  const KernelKey key = getSampleKernelKey(spec, parseTarget(target), direction);
  const Stage parsed = parseStage(stage, key.target);
  const auto forkGuard = delayFork();
  return requireCompiler().emit(key.variant, key.schedule, key.target, parsed);
}

Stats stats() { return getDispatcher().stats(); }

int threads() { return threadCount(); }

void setThreads(int count) { setThreadCount(count); }

std::string_view cpuLevel() { return nameOf(getHostTarget().cpu); }

SystemInfo systemInfo() {
  const DiskCache disk = DiskCache::fromEnvironment();
  SystemInfo info;
  info.buildId = buildId();
  info.cacheDirectory = disk.directory;
  info.cacheProblem = disk.problem();
  try {
    queryDriverInfo(info);
  } catch (const SystemError& error) {
    info.driverProblem = error.what();
  }
  try {
    const auto forkGuard = delayFork();
    // Every supported NVRTC can compile for sm_80, so query that target if the GPU is older.
    const Target target{.sm = std::max(info.gpus.empty() ? 0 : getGpuTarget(0).sm, 80)};
    info.nvrtcPath = requireCompiler().findToolPath(target);
    info.nvrtcVersion = requireCompiler().toolVersion(target);
  } catch (const SystemError& error) {
    info.nvrtcProblem = error.what();
  }
  return info;
}

} // namespace attnc
