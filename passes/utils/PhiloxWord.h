#pragma once

#include "ir/kernel/Philox.h"
#include "passes/utils/Builder.h"

namespace attnc {

/// A 32-bit word for the templates of Philox.h, which then build IR.
struct PhiloxWord {
  IntValue bits;

  PhiloxWord operator^(PhiloxWord other) const { return {bits ^ other.bits}; }
  PhiloxWord operator+(PhiloxWord other) const { return {bits + other.bits}; }
  /// Adds in 64 bits, since signed overflow is undefined in the generated C++.
  PhiloxWord operator+(uint32_t constant) const { return {(bits.toI64() + constant).toI32()}; }
  PhiloxWord operator*(int constant) const { return {bits * constant}; }
  PhiloxWord operator/(int constant) const { return {bits / constant}; }
  PhiloxWord operator%(int constant) const { return {bits % constant}; }

  friend philox::Pair<PhiloxWord> multiplyWide(PhiloxWord word, uint32_t factor) {
    const auto [high, low] = word.bits.multiplyWide(static_cast<int32_t>(factor));
    return {{{high}, {low}}};
  }
};

inline philox::Words<PhiloxWord> toPhiloxWords(IrBuilder& builder, mlir::ValueRange words) {
  return {{{builder(words[0])}, {builder(words[1])}, {builder(words[2])}, {builder(words[3])}}};
}

} // namespace attnc
