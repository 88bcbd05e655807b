#pragma once

#include "runtime/call/CallPlan.h"
#include "runtime/device/Executor.h"

namespace attnc {

/// An artifact, ready to launch, with its parameters bound by name to those of a call.
class LoadedKernel {
public:
  LoadedKernel(Artifact artifact, const Compiler* compiler);

  int64_t workspaceBytes(const CallPlan& call) const;

  /// Returns false without launching if the caller's workspace is too small. Allocates a temporary
  /// workspace if the caller passed none.
  [[nodiscard]] bool launch(const CallPlan& call, void* stream) const;

private:
  using ParameterBuffer = std::array<int64_t, Executor::kMaxParameterCount>;

  /// Copies the call's parameters into `buffer`, in the artifact's order.
  std::span<int64_t> gatherParameters(const CallPlan& call, ParameterBuffer& buffer) const;

  /// For each parameter of the artifact, its index in `CallPlan::parameters`.
  std::vector<size_t> sourceIndices_;
  std::unique_ptr<Executor> executor_;
};

} // namespace attnc
