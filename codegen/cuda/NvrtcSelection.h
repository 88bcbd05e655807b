// Chooses among the installed NVRTC libraries, for a driver and a GPU.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

namespace attnc {

/// Versions are 1000 * major + 10 * minor, as cuDriverGetVersion returns them.
///
/// NVRTC 12.0 cannot compile the sm_90a backward, and 12.0 and 12.1 change the process's locale.
inline constexpr int kMinNvrtcVersion = 12020;

struct NvrtcInfo {
  std::string path;
  int version = 0;
  std::vector<int> architectures{}; ///< Compute capabilities, such as 90.
};

struct NvrtcChoice {
  size_t libraryIndex = 0;
  /// Lower than the GPU's if the library does not support it. The driver then JIT-compiles the PTX.
  int sm = 0;

  bool operator==(const NvrtcChoice&) const = default;
};

/// The newest library whose machine code the driver loads on the GPU, or else the newest whose PTX
/// it can compile. Ties go to the lower index. `driverVersion` is 0 if there is no driver.
std::optional<NvrtcChoice> selectNvrtc(std::span<const NvrtcInfo> libraries, int driverVersion,
                                       int sm);

} // namespace attnc
