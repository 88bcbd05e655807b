#pragma once

#include <array>
#include <string_view>

namespace gpusim {

/// The limits that differ between GPUs, from the CUDA Programming Guide.
struct Architecture {
  std::string_view name;
  int sm;
  int sharedKibPerSm;
  int blocksPerSm;
  int warpsPerSm;
  int l2Mib;

  constexpr int sharedPerSm() const { return sharedKibPerSm * 1024; }
  constexpr int sharedPerBlock() const { return sharedPerSm() - 1024; }
};

inline constexpr std::array architectures{
    Architecture{"sm_80", 80, 164, 32, 64, 40},    Architecture{"sm_86", 86, 100, 16, 48, 6},
    Architecture{"sm_89", 89, 100, 24, 48, 72},    Architecture{"sm_90", 90, 228, 32, 64, 50},
    Architecture{"sm_100", 100, 228, 32, 64, 126}, Architecture{"sm_107", 107, 228, 32, 64, 126},
    Architecture{"sm_120", 120, 100, 24, 48, 96}};

inline constexpr int registersPerSm = 65536;
inline constexpr int maxThreadsPerBlock = 1024;
inline constexpr int maxBlockDepth = 64;
inline constexpr int defaultSharedLimit = 48 * 1024;
inline constexpr int maxParameterBytes = 32764;
/// The system keeps the first KiB of a block's shared memory.
inline constexpr unsigned sharedBase = 1024;

} // namespace gpusim
