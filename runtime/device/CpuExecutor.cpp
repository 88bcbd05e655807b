#include "runtime/device/Executor.h"
#include "runtime/device/ThreadPool.h"

#include <algorithm>
#include <array>

namespace attnc {
namespace {

class CpuExecutor final : public Executor {
public:
  CpuExecutor(Artifact compiledArtifact, const Compiler& compiler)
      : Executor(std::move(compiledArtifact)), code_(compiler.load(artifact())) {
    for (const Kernel& kernel : artifact().kernels)
      functions_.push_back(code_->function(kernel.name));
  }

  void launch(std::span<int64_t> parameters, const LaunchContext& launchContext) const override {
    const int threads = std::min(threadCount(), launchContext.maxThreads);
    setProcessorCount(parameters, threads);
    checkTileCounts(parameters);
    for (size_t index = 0; index < functions_.size(); ++index) {
      const Kernel& kernel = artifact().kernels[index];
      std::array<int64_t, kMaxParameterCount> slots;
      for (size_t i = 0; i < kernel.arguments.size(); ++i)
        storeScalar(kernel.arguments[i], parameters, slots[i]);
      runWorkTiles({.function = functions_[index],
                    .arguments = slots.data(),
                    .count = kernel.blocks.evaluate(parameters),
                    .scratchBytes = kernel.scratchBytes},
                   threads);
    }
  }

private:
  std::unique_ptr<CpuCode> code_;
  std::vector<CpuFunction> functions_;
};

} // namespace

std::unique_ptr<Executor> createCpuExecutor(Artifact artifact, const Compiler& compiler) {
  return std::make_unique<CpuExecutor>(std::move(artifact), compiler);
}

} // namespace attnc
