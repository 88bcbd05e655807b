#pragma once

#include <string>

namespace attnc {

/// Formats 1000 * major + 10 * minor, as in "13.0".
inline std::string formatCudaVersion(int version) {
  return std::to_string(version / 1000) + "." + std::to_string(version % 1000 / 10);
}

} // namespace attnc
