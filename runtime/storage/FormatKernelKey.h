// Formats kernel keys for messages and reports.
#pragma once

#include "runtime/call/CallPlan.h"

namespace attnc {

/// Returns the kernel kind, such as "forward", "training forward" or "backward".
std::string getKernelKindName(const Variant& variant);

/// Returns a summary such as "128x64, 8 warps, atomic".
std::string describe(const Schedule& schedule);

/// Returns a one-line description that does not require the spec.
std::string describe(const KernelKey& key);

/// Returns `spec` with the dtype, head dims and mask kind of `variant`.
Spec completeSpec(Spec spec, const Variant& variant);

} // namespace attnc
