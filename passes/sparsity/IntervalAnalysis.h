#pragma once

#include "passes/sparsity/SliceCloner.h"

namespace attnc {

/// Inclusive bounds of an integer, as i64. A boolean is 0 or 1.
struct Interval {
  IntValue lower, upper;
};

/// The inputs that interval analysis needs to bound a mask's predicate.
struct IntervalRequirements {
  IntervalRequirements(mlir::scf::ForOp loop, tile::MaskOp mask);

  /// Integer row or column vectors, whose bounds must be computed by evaluating every element.
  llvm::SetVector<mlir::Value> vectors;
  /// Some subexpression has no interval rule, so the bounds may be the full range.
  bool isOpaque = false;
};

/// Bounds values over all elements of a contiguous range of a loop's tiles.
class IntervalAnalysis {
public:
  /// `vectors` holds the bounds of each of `IntervalRequirements::vectors`.
  IntervalAnalysis(IrBuilder& builder, SliceCloner& cloner, mlir::scf::ForOp loop, Interval tiles,
                   const llvm::DenseMap<mlir::Value, Interval>& vectors);

  /// `lower` is 1 if `mask` provably keeps all elements; `upper` is 0 if it provably keeps none.
  Interval getInterval(tile::MaskOp mask);

private:
  Interval getInterval(mlir::Value value);
  Interval applyRule(mlir::Operation* op);
  Interval boundArithmetic(mlir::Operation* op, Interval a, Interval b);
  Interval boundComparison(mlir::arith::CmpIOp op);
  Interval getFullRange(mlir::Type type);

  IrBuilder& builder;
  SliceCloner& cloner;
  mlir::scf::ForOp loop;
  llvm::DenseMap<mlir::Value, Interval> cache;
};

/// Extends an integer or a boolean to i64.
IntValue extendToI64(IrBuilder& builder, mlir::Value integer);

} // namespace attnc
