#pragma once

#include <cstdint>

namespace gpusim {

/// The simulator's own encoding of the 128 opaque bytes of a CUtensorMap.
struct TensorMap {
  static constexpr uint32_t validTag = 0x544d4150;
  static constexpr int maxRank = 5;

  uint64_t address;
  uint64_t unused; ///< Libraries clear a bit of this word to avoid a driver bug.
  uint64_t extents[maxRank];
  uint64_t strides[maxRank]; ///< In bytes.
  uint32_t tag;
  uint16_t box[maxRank];
  uint8_t rank;
  uint8_t swizzleWidth; ///< 16 for none.
  char typeName[8];     ///< As PTX spells it.
  bool fillsNan;
};
static_assert(sizeof(TensorMap) <= 128);

} // namespace gpusim
