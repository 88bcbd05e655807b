#pragma once

#include "runtime/call/CallPlan.h"

namespace attnc {

/// Appends the kernels that a bundle needs to run every call of `spec` on `target`: specialized
/// kernels for common calls, and a few fallback kernels for the rest. Throws InputError.
void enumerateKernels(const Spec& spec, const Target& target, bool backward,
                      std::vector<KernelKey>& kernels);

/// Whether one of `kernels` is compatible with `problem` and has exactly its target.
bool hasCompatibleKernel(const std::vector<KernelKey>& kernels, const Problem& problem);

} // namespace attnc
