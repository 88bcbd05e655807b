#pragma once

#include "ir/kernel/Artifact.h"

#include "mlir/IR/BuiltinOps.h"

namespace attnc {

/// Compiles distributed kernels with NVRTC, and builds their launch plan.
Artifact emitCuda(mlir::ModuleOp module, const Target& target);

} // namespace attnc
