#include "runtime/dispatch/LoadedKernel.h"

#include "runtime/device/WorkspaceAllocator.h"
#include "support/StringUtils.h"

#include <algorithm>

namespace attnc {

LoadedKernel::LoadedKernel(Artifact artifact, const Compiler* compiler) {
  for (const std::string& name : artifact.parameters) {
    const auto* source = std::ranges::find(kLaunchParameterNames, name);
    if (source == kLaunchParameterNames.end() && name != kProcessorCountParameter)
      fail<CompilerError>("the kernel requires the unknown launch parameter ", excerpt(name));
    // The executor overwrites the processor count, so any source index works.
    sourceIndices_.push_back(
        name == kProcessorCountParameter ? 0 : source - kLaunchParameterNames.begin());
  }
  executor_ = Executor::create(std::move(artifact), compiler);
}

int64_t LoadedKernel::workspaceBytes(const CallPlan& call) const {
  ParameterBuffer buffer;
  return executor_->workspaceBytes(gatherParameters(call, buffer));
}

bool LoadedKernel::launch(const CallPlan& call, void* stream) const {
  ParameterBuffer buffer;
  const std::span<int64_t> parameters = gatherParameters(call, buffer);
  const LaunchContext context{
      .device = call.gpu, .stream = stream, .maxThreads = call.usefulThreadCount};
  const int64_t requiredBytes = executor_->workspaceBytes(parameters);
  if (requiredBytes <= call.workspaceBytes) {
    executor_->launch(parameters, context);
    return true;
  }
  if (call.workspaceBytes > 0) return false;
  runWithTemporaryWorkspace(requiredBytes, call.gpu, stream, [&](int64_t address) {
    for (size_t i = 0; i < sourceIndices_.size(); ++i)
      if (sourceIndices_[i] == getParameterIndex("workspace")) parameters[i] = address;
    executor_->launch(parameters, context);
  });
  return true;
}

std::span<int64_t> LoadedKernel::gatherParameters(const CallPlan& call,
                                                  ParameterBuffer& buffer) const {
  for (size_t i = 0; i < sourceIndices_.size(); ++i) buffer[i] = call.parameters[sourceIndices_[i]];
  return std::span(buffer).first(sourceIndices_.size());
}

} // namespace attnc
