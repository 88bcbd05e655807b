#pragma once

#include "ir/kernel/Target.h"

#include "mlir/IR/BuiltinOps.h"

// The CPU passes. Each is described in its source file, and Pipeline.cpp defines their order.
namespace attnc::cpu {

mlir::LogicalResult promoteMatmulOperands(mlir::ModuleOp, CpuLevel);
mlir::LogicalResult transposeMaskReductions(mlir::ModuleOp, CpuLevel);
mlir::LogicalResult fuseElementwise(mlir::ModuleOp, CpuLevel);
mlir::LogicalResult markSkippableMatmuls(mlir::ModuleOp, CpuLevel);
mlir::LogicalResult expandMath(mlir::ModuleOp, CpuLevel);
mlir::LogicalResult expandIntegers(mlir::ModuleOp, CpuLevel);
mlir::LogicalResult hoistInvariants(mlir::ModuleOp, CpuLevel);
mlir::LogicalResult vectorize(mlir::ModuleOp, CpuLevel);
mlir::LogicalResult legalizeFloat16(mlir::ModuleOp, CpuLevel);

/// On a map or a dot: it is computed in registers in its only user's loop, and is never stored.
inline constexpr llvm::StringLiteral kFused = "cpu.fused";

/// On a select in a map: where its condition is false, the map's only fused input is unused.
inline constexpr llvm::StringLiteral kGuard = "cpu.guard";
/// On a dot: leading and trailing all-zero columns of the A operand are skipped. A NaN or infinity
/// in the matching rows of the B operand therefore may not propagate.
inline constexpr llvm::StringLiteral kSparse = "cpu.sparse";

/// VDPBF16PS. For each f32 lane: accumulator[i] += a[2i] * b[2i] + a[2i+1] * b[2i+1].
inline constexpr llvm::StringLiteral kBf16DotIntrinsic = "llvm.x86.avx512bf16.dpbf16ps.512";

/// The lanes of a vector hold consecutive rows of one column, so row reductions and row broadcasts
/// are elementwise vector operations. Only a tile of at most 4 rows has its lanes along the
/// columns.
inline bool hasLanesAlongRows(int64_t rowCount) { return rowCount > 4; }

inline void replace(mlir::Operation* op, mlir::Value replacement) {
  op->getResult(0).replaceAllUsesWith(replacement);
  op->erase();
}

} // namespace attnc::cpu
