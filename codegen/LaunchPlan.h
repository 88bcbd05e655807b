#pragma once

#include "ir/dialects/Tile.h"
#include "ir/kernel/Artifact.h"

namespace attnc {

/// Converts a kernel's scalar values to launch expressions that an executor evaluates, and adds the
/// launch parameters that they use to `artifact`.
class LaunchPlan {
public:
  explicit LaunchPlan(Artifact& artifact) : artifact(artifact) {}

  /// Throws CompilerError unless `value` is integer arithmetic on parameters and constants.
  LaunchExpression buildExpression(mlir::Value value);
  Argument buildArgument(tile::ParameterOp parameter);
  /// Erases the kernel's `tile.reserve` ops, and raises `artifact.workspaceBytes` to cover them.
  void reserveWorkspace(tile::KernelOp kernel);

private:
  Artifact& artifact;
};

} // namespace attnc
