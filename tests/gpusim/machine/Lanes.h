#pragma once

#include <bit>
#include <cstdint>

namespace gpusim {

inline constexpr int warpSize = 32;

/// A set of a warp's threads, one bit each.
using Lanes = uint32_t;
inline constexpr Lanes allLanes = ~Lanes{0};

constexpr Lanes laneBit(int lane) { return Lanes{1} << lane; }
constexpr int firstLane(Lanes lanes) { return std::countr_zero(lanes); }
constexpr bool hasLane(Lanes lanes, int lane) { return (lanes >> lane) & 1; }

template <class Test> Lanes lanesWhere(Test test) {
  Lanes lanes = 0;
  for (int lane = 0; lane < warpSize; ++lane) lanes |= static_cast<Lanes>(test(lane)) << lane;
  return lanes;
}

/// `for (int lane : EachLane{lanes})`
struct EachLane {
  Lanes rest;
  EachLane begin() const { return *this; }
  static EachLane end() { return {0}; }
  int operator*() const { return firstLane(rest); }
  void operator++() { rest &= rest - 1; }
  bool operator==(const EachLane&) const = default;
};

} // namespace gpusim
