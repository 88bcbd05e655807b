// What a bundle records about the compiler that produced each kernel.
#pragma once

#include "runtime/call/CallPlan.h"

namespace attnc {

/// The default values are those of the kernels that this build compiles.
struct KernelVersions {
  /// The ABI version: incremented when an existing launch parameter or kernel argument changes
  /// meaning, but not when a parameter is added.
  int abi = 1;
  /// The rounding of scores and the units of saved statistics. A derivative recomputes its
  /// forward's scores, so the two kernels must have the same numerics version.
  int numerics = 1;
  /// Incremented by a release that fixes a wrong result in generated code; see `findKnownDefect`.
  int compilerRevision = 2;
};

/// Returns a description of a known miscompilation of `key` at `compilerRevision`, or an empty
/// string.
std::string_view findKnownDefect(const KernelKey& key, int compilerRevision);

} // namespace attnc
