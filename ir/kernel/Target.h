#pragma once

#include <array>
#include <compare>
#include <utility>

namespace attnc {

/// Each level implies the preceding ones. Portable is the baseline of the host's architecture.
enum class CpuLevel { Portable, Avx2, Avx512, Avx512Bf16 };

struct GpuArchitecture {
  int sm;
  int sharedKibPerBlock;
};

/// Architectures before sm_80 are listed so that `supports` can report why they are rejected.
inline constexpr auto kGpuArchitectures = std::to_array<GpuArchitecture>({{70, 96},
                                                                          {75, 64},
                                                                          {80, 163},
                                                                          {86, 99},
                                                                          {87, 163},
                                                                          {88, 99},
                                                                          {89, 99},
                                                                          {90, 227},
                                                                          {100, 227},
                                                                          {103, 227},
                                                                          {107, 227},
                                                                          {110, 227},
                                                                          {120, 99},
                                                                          {121, 99}});

/// The compilation target.
struct Target {
  int sm = 0; ///< A GPU's compute capability, such as 90. 0 is the CPU.
  CpuLevel cpu = CpuLevel::Portable;
  /// The shared memory limit that the driver reports, or 0 without a device. It constrains the
  /// schedule and not the code of a given schedule, so it is neither compared nor stored.
  int deviceSharedBytes = 0;

  bool isCuda() const { return sm != 0; }

  /// The maximum shared memory per block, in bytes.
  int sharedBytes() const {
    if (deviceSharedBytes) return deviceSharedBytes;
    for (const GpuArchitecture& architecture : kGpuArchitectures)
      if (architecture.sm == sm) return architecture.sharedKibPerBlock * 1024;
    return 99 * 1024; // The minimum since sm_80.
  }

  auto operator<=>(const Target& other) const {
    return std::pair(sm, cpu) <=> std::pair(other.sm, other.cpu);
  }
  bool operator==(const Target& other) const { return (*this <=> other) == 0; }
};

} // namespace attnc
