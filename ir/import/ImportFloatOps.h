// The floating-point operations of the expression language that no single MLIR op provides.
#pragma once

#include "ir/import/ProgramBuilder.h"

namespace attnc {

/// On an `arith.select`: its derivative is that of the true value, whichever value is selected.
inline constexpr llvm::StringLiteral kStraightThrough = "attn.straight_through";

/// NumPy's `remainder`, which has the sign of `divisor`.
mlir::Value buildFloorRemainder(ProgramBuilder& builder, mlir::Value dividend, mlir::Value divisor);

/// Rounds `x` to the nearest bf16, f16 or f32, which have 8, 11 and 24 `significandBits`. The
/// result has the type of `x`, and its derivative is 1.
mlir::Value buildRoundToPrecision(ProgramBuilder& builder, mlir::Value x, int significandBits);

} // namespace attnc
