#pragma once

#include "machine/GlobalMemory.h"
#include "machine/Kernel.h"
#include "support/Options.h"

namespace gpusim {

struct Launch {
  const Kernel& kernel;
  const Options& options;
  GlobalMemory& memory;
  int device;
  std::array<uint32_t, 3> gridSize, blockSize;
  uint32_t dynamicShared;
  std::vector<uint8_t> parameters;

  int threads() const { return static_cast<int>(blockSize[0] * blockSize[1] * blockSize[2]); }
  int warps() const { return (threads() + warpSize - 1) / warpSize; }
  uint64_t blocks() const { return uint64_t{gridSize[0]} * gridSize[1] * gridSize[2]; }
};

/// Executes the launch's blocks in parallel. Throws a Fault if one breaks a rule.
Counters execute(const Launch& launch, uint64_t seed);

} // namespace gpusim
