#pragma once

#include "ir/kernel/Target.h"

#include <string>

namespace llvm {
class Module;
} // namespace llvm

namespace attnc {

/// Registers the host's architecture with LLVM, once.
void initializeLlvm();

/// Optimizes `module` for the ISA `level` of the host's architecture, and returns its object code.
std::string compileToObject(llvm::Module& module, CpuLevel level);
/// Runs the same optimizations, and returns the LLVM IR as text.
std::string compileToText(llvm::Module& module, CpuLevel level);

} // namespace attnc
