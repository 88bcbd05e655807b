#pragma once

#include "passes/cpu/vectorize/ScratchAllocator.h"

namespace attnc::cpu {

/// Returns whether `user` is a row reduction or a truncation of `tile`. Such a sink consumes the
/// tile's vectors in the producer's loop, and needs no loop of its own.
bool isSink(mlir::Operation* user, mlir::Value tile);

/// Emits one loop nest over the register blocks of `tile`. Unless the tile is already in a buffer,
/// it is computed there with the ops fused into it. Each block goes to `target`, if set, and to
/// `sinks`. A row-major `target` puts the lanes along the columns; `sinks` must then be empty if
/// hasLanesAlongRows() holds for the tile.
void buildLoopNest(LoweringContext& context, mlir::Value tile, const Buffer& target,
                   mlir::Operation* user, llvm::ArrayRef<mlir::Operation*> sinks = {});

/// Emits the loops of a `tile.any`, in row-major order to match a mask's layout in memory.
mlir::Value lowerAny(LoweringContext& context, tile::AnyOp any);

} // namespace attnc::cpu
