#pragma once

#include "runtime/call/LaunchParameters.h"
#include "runtime/call/ValidatedOperands.h"
#include "schedule/CostModel.h"

namespace attnc {

/// Everything that determines a kernel's generated code.
struct KernelKey {
  Variant variant;
  Schedule schedule;
  Target target;

  bool operator==(const KernelKey&) const = default;
};

/// A call, separated into the compile-time `problem` and the launch-time `parameters`.
struct CallPlan {
  Problem problem;
  LaunchParameters parameters;
  int usefulThreadCount;      ///< More CPU threads cost more to wake than they save.
  int64_t workspaceBytes = 0; ///< The size of the caller's workspace.
  int gpu = -1;               ///< The CUDA device, or -1 for the CPU.
};

/// Requires `operands.needsKernel()`. Throws UnsupportedError if `target` cannot run the call.
CallPlan planCall(const Spec& spec, const ValidatedOperands& operands, const RandomState& random,
                  const Target& target);

/// Plans a call that fills `tensor` with zeros. `tensor` must not be empty.
CallPlan planZeroFill(const Tensor& tensor, const Target& target, int gpu);

/// Throws UnsupportedError if `target` cannot run `spec`. Only the fields that are set are checked.
void checkSupport(const Spec& spec, const Target& target, Direction direction = Direction::Forward);

} // namespace attnc
