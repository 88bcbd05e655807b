#pragma once

#include "ir/dialects/Tile.h"
#include "passes/utils/Builder.h"

namespace attnc {

/// Returns the loops under `root` whose fully masked tiles can be skipped.
llvm::SmallVector<mlir::scf::ForOp> collectSkippableLoops(mlir::Operation* root);

/// Makes `loop` run `tripCount` iterations (at least 1), each on the tile that `getTileIndex`
/// returns. `masks` then apply only in the first `partialCount` iterations, or in all if that is
/// null.
void rewriteLoopBounds(mlir::scf::ForOp loop, mlir::Value tripCount, mlir::Value partialCount,
                       llvm::ArrayRef<tile::MaskOp> masks,
                       llvm::function_ref<IntValue(IrBuilder&, IntValue iteration)> getTileIndex);

} // namespace attnc
