#pragma once

#include "codegen/cuda/NvrtcSelection.h"
#include "ir/kernel/Target.h"

#include <string>

namespace attnc {

struct CudaBinary {
  std::string ptx;
  std::string cubin; ///< Empty if NVRTC is older than the target.
  std::string log;   ///< Includes ptxas's report of registers and spills.
};

/// Loads NVRTC on first use. Throws SystemError if it is missing or too old, and
/// CompilerError if it rejects the source.
CudaBinary compileCuda(const std::string& source, const Target& target);

/// The library that compiles for the target. Throws SystemError, with the reason, if none does.
const NvrtcInfo& findNvrtc(const Target& target);

/// Returns the version of that library, such as "13.0", or an empty string if there is none.
std::string getNvrtcVersion(const Target& target);

} // namespace attnc
