#include "codegen/cuda/NvrtcSelection.h"

#include <algorithm>

namespace attnc {
namespace {

/// The kernels need mma.sync with bf16, and cp.async.
constexpr int kMinPtxArchitecture = 80;

/// The architecture to compile for, or 0 if the driver could not run the result.
int findArchitecture(const NvrtcInfo& library, int driverVersion, int sm) {
  if (library.version < kMinNvrtcVersion) return 0;
  // A driver loads machine code from any toolkit of its major version, but no newer PTX.
  const bool loadsCubin = !driverVersion || library.version / 1000 <= driverVersion / 1000;
  const bool loadsPtx = !driverVersion || library.version <= driverVersion;
  int best = 0;
  for (const int architecture : library.architectures)
    if (architecture == sm ? loadsCubin
                           : loadsPtx && architecture >= kMinPtxArchitecture && architecture < sm)
      best = std::max(best, architecture);
  return best;
}

} // namespace

std::optional<NvrtcChoice> selectNvrtc(std::span<const NvrtcInfo> libraries, int driverVersion,
                                       int sm) {
  const auto getRank = [&](const NvrtcChoice& choice) {
    return std::pair(choice.sm == sm, libraries[choice.libraryIndex].version);
  };
  std::optional<NvrtcChoice> best;
  for (size_t index = 0; index < libraries.size(); ++index) {
    const NvrtcChoice choice{index, findArchitecture(libraries[index], driverVersion, sm)};
    if (choice.sm && (!best || getRank(choice) > getRank(*best))) best = choice;
  }
  return best;
}

} // namespace attnc
