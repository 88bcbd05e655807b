#pragma once

#include <cstdint>

namespace attnc {

/// Larger than any address space, yet small enough that the sum of a few spans fits in 64 bits.
inline constexpr int64_t kMaxSpanBytes = int64_t{1} << 56;

} // namespace attnc
