// Decides whether a kernel that was compiled for one variant can run the calls of another.
#pragma once

#include "ir/kernel/Artifact.h"
#include "runtime/call/CallPlan.h"

namespace attnc {

/// Returns nullopt if the kernel `key` cannot run calls of `requested` on `target`. Otherwise
/// returns its estimated slowdown relative to a specialized kernel, which is 1 only if the variants
/// are equal.
std::optional<double> estimateFallbackCost(const KernelKey& key, const Variant& requested,
                                           const Target& target);

/// Redirects the gradients that `compiled` computes but `requested` omits to the end of the
/// workspace.
Artifact redirectUnusedGradients(Artifact artifact, const Variant& compiled,
                                 const Variant& requested);

} // namespace attnc
