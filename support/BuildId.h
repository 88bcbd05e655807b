#pragma once

#include <string>

namespace attnc {

/// Returns the GNU build ID, in hex, of the binary that contains this code, the compiler and LLVM.
std::string buildId();

} // namespace attnc
