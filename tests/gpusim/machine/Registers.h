#pragma once

#include "machine/Kernel.h"

#include <array>
#include <vector>

namespace gpusim {

/// What the checks know about a register, beside its value.
struct RegisterState {
  Lanes undefined = allLanes;
  uint32_t origin = 0; ///< The line that loaded the uninitialised value; 0 if none did.
  // Counts of the warp's wgmma.fence instructions at the last use.
  uint32_t writtenAt = 0;
  uint32_t readAt = 0;
  // Ordinals of the last wgmma that accumulates in it, and of the last that reads it as A.
  uint32_t accumulatorOf = 0;
  uint32_t operandOf = 0;
  uint32_t shape = 0; ///< Of the wgmma that wrote it last; 0 if something else did.
};

/// The registers of one warp. A worker thread reuses them from block to block.
struct RegisterFile {
  struct alignas(32) Slot {
    uint32_t lanes[warpSize];
  };

  void reset(const Kernel& kernel);

  template <class T> T* lanesOf(Operand operand) {
    return reinterpret_cast<T*>(values.data() + operand.slot);
  }
  uint64_t get(Operand operand, int lane) {
    return operand.wide() ? lanesOf<uint64_t>(operand)[lane] : lanesOf<uint32_t>(operand)[lane];
  }
  void set(Operand operand, int lane, uint64_t bits) {
    if (operand.wide())
      lanesOf<uint64_t>(operand)[lane] = bits;
    else
      lanesOf<uint32_t>(operand)[lane] = bits;
  }
  /// Bit i is set if byte i is uninitialised.
  uint32_t undefinedMask(Operand operand, int lane) const {
    if (!hasLane(states[operand.slot].undefined, lane)) return 0;
    return undefinedBytes[operand.slot][lane] & ((1U << operand.bytes) - 1);
  }

  std::vector<Slot> values;
  std::vector<RegisterState> states;
  /// Meaningful only for the lanes in RegisterState::undefined.
  std::vector<std::array<uint8_t, warpSize>> undefinedBytes;
};

} // namespace gpusim
