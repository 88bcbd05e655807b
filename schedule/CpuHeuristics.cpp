#include "schedule/CpuHeuristics.h"

#include <algorithm>

namespace attnc {
namespace {

constexpr int kMultiTokenDecodeBlockM = 4;
constexpr int kShortBlockM = 16;
constexpr int kMaxMediumQueries = 256;

/// A larger blockM streams the loop's operands fewer times, provided that the stationary operands
/// fit in the cache. In the backward, each row also has a gradient.
int getLongBlockM(const Variant& variant) {
  constexpr int kCacheBytes = 512 * 1024;
  const int rowBytes =
      (variant.headDim + variant.valueDim) * std::max(getByteWidth(variant.element), 4);
  return 128 * rowBytes * (variant.backward ? 2 : 1) <= kCacheBytes ? 128 : 64;
}

} // namespace

QueryLengthClass classifyCpuShape(const Target& /*target*/, int64_t queries) {
  if (queries == 1) return QueryLengthClass::Decode;
  // Two tiles of this class are faster than one half-empty tile of the next class.
  if (queries <= 2 * kMultiTokenDecodeBlockM) return QueryLengthClass::MultiTokenDecode;
  if (queries <= kShortBlockM) return QueryLengthClass::Short;
  return queries <= kMaxMediumQueries ? QueryLengthClass::Medium : QueryLengthClass::Long;
}

Schedule getCpuSchedule(const Variant& variant, const Target& /*target*/, QueryLengthClass shape) {
  if (variant.backward && shape == QueryLengthClass::Long)
    return {.blockM = getLongBlockM(variant), .blockN = 64, .dqReduction = DqReduction::Serial};
  if (variant.backward) return {.blockM = 64, .blockN = 64, .dqReduction = DqReduction::Separate};

  switch (shape) {
  case QueryLengthClass::Decode: return {.blockM = 1, .blockN = 64};
  case QueryLengthClass::MultiTokenDecode: return {.blockM = kMultiTokenDecodeBlockM, .blockN = 64};
  case QueryLengthClass::Short: return {.blockM = kShortBlockM, .blockN = 32};
  // A smaller blockM gives more work tiles to balance across threads.
  case QueryLengthClass::Medium: return {.blockM = 64, .blockN = 64};
  case QueryLengthClass::Long: break;
  }
  return {.blockM = getLongBlockM(variant), .blockN = 64};
}

} // namespace attnc
