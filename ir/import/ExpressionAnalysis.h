#pragma once

#include "ir/kernel/Variant.h"

#include <string>

namespace attnc {

/// The static properties of an expression.
struct ExpressionInfo {
  ExpressionInfo(const Expression& expression, const Variant& variant,
                 const std::vector<ExpressionInfo>& operands);

  /// Whether an integer can be computed in 32 bits.
  bool fitsInInt32() const;
  bool variesAlong(char axis) const { return axes.find(axis) != std::string::npos; }

  std::string axes{}; ///< The axes that it varies along, in the order b, g, r, i, j.
  int64_t minValue = INT64_MIN, maxValue = INT64_MAX; ///< The bounds of an integer.
  /// The change in value when i and j both increase by 1, if that change is constant.
  std::optional<int64_t> diagonalStride = 0;
  bool readsCapturedTensor = false;
  bool readsScore = false;
  bool isAffine = false; ///< An affine function of the indices, or a comparison of two.
};

} // namespace attnc
