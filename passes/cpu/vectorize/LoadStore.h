#pragma once

#include "ir/dialects/Tile.h"
#include "passes/cpu/vectorize/ScratchAllocator.h"

// Copies between views and scratch memory. Strides, partial tiles and conversions are handled here,
// so the code that computes on tiles sees only full, padded buffers.
namespace attnc::cpu {

/// Materializes the loaded tile in each layout that one of its users reads.
void lowerLoad(LoweringContext& context, tile::LoadOp load);
void lowerStore(LoweringContext& context, tile::StoreOp store);
void lowerAccumulate(LoweringContext& context, tile::AccumulateOp accumulate);

/// Returns `tile` in the named layout, transposing it for `user` if only the other layout exists.
Buffer getRowMajorBuffer(LoweringContext& context, mlir::Value tile, mlir::Operation* user);
Buffer getPanelBuffer(LoweringContext& context, mlir::Value tile, mlir::Operation* user);

/// Whether an op only writes its tile to a view.
inline bool isWrite(mlir::Operation* op) {
  return llvm::isa<tile::StoreOp, tile::AccumulateOp>(op);
}

} // namespace attnc::cpu
