#pragma once

#include "passes/sparsity/IntervalAnalysis.h"

namespace attnc {

/// Evaluates `masks` on every element of `count` tiles of `loop`, starting at tile `first`, and
/// returns the bounds of their conjunction. For the lower bound, an implied mask is true only where
/// its bias is 0.
Interval evaluateMaskTiles(IrBuilder& builder, const SliceCloner& cloner, mlir::scf::ForOp loop,
                           llvm::ArrayRef<tile::MaskOp> masks, IntValue first, IntValue count);

} // namespace attnc
