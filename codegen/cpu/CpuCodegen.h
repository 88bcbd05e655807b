#pragma once

#include "ir/kernel/Compiler.h"

#include "mlir/IR/BuiltinOps.h"

namespace attnc {

/// Compiles legalized vector code to a relocatable object. Consumes `module`.
Artifact emitCpu(mlir::ModuleOp module, const Target& target);

/// Returns the optimized LLVM IR that `emitCpu` would compile.
std::string emitLlvm(mlir::ModuleOp module, const Target& target);

/// Links an artifact's object into this process. Starts no thread.
std::unique_ptr<CpuCode> loadCpuCode(const Artifact& artifact);

} // namespace attnc
