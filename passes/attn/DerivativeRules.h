#pragma once

#include "ir/dialects/Attn.h"
#include "passes/utils/Builder.h"

// Derivative rules shared by forward-mode and reverse-mode autodiff.
namespace attnc {

/// Builds a map that computes the sum, over `map`'s inputs, of each input's tangent times the
/// partial derivative with respect to it. A tangent may be null, and may have more axes than its
/// input. Since a map is elementwise, passing the result's gradient as the only tangent yields that
/// input's gradient.
///
/// If `guardZeros`, there must be one tangent, and the result is 0 wherever it is 0, even if the
/// derivative is not finite, as can happen for a masked score.
mlir::FailureOr<mlir::Value> buildMapDerivative(IrBuilder& builder, mlir::Location name,
                                                attn::MapOp map, mlir::ValueRange tangents,
                                                bool guardZeros);

/// Returns `product`, or 0 where `factor` is 0.
mlir::Value buildZeroGuard(IrBuilder& builder, mlir::Value factor, mlir::Value product);

/// Scales a tensor by the natural logarithm of a softmax's base.
mlir::Value scaleByLogBase(IrBuilder& builder, attn::SoftmaxOp softmax, mlir::Value tensor);

/// Whether each row of `tensor` is a linear function of the same row of `p`.
bool isLinearInRows(mlir::Value tensor, mlir::Value p);

/// Returns the value that a `Pair` op, such as `attn.saved`, associates with `value`, or null.
template <typename Pair> mlir::Value findPairedValue(mlir::Value value) {
  for (mlir::Operation* user : value.getUsers())
    if (auto pair = llvm::dyn_cast<Pair>(user); pair && pair.getValue() == value)
      return pair.getGiven();
  return nullptr;
}

} // namespace attnc
