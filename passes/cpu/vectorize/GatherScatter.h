#pragma once

#include "ir/dialects/Tile.h"
#include "passes/cpu/vectorize/ScratchAllocator.h"

// Lowers the ops that access memory by base address and offset rather than through a view.
namespace attnc::cpu {

/// Gathers `fetch` for the first `count` lanes of `offsets`. The other lanes access no memory.
mlir::Value gather(LoweringContext& context, tile::LoadScalarOp fetch, mlir::Value offsets,
                   mlir::Value count);

void lowerScatterAdd(LoweringContext& context, tile::ScatterAddOp scatter);

/// Lowers each `tile.load_scalar` and `tile.store_scalar` of one scalar under `root`.
void lowerScalarAccesses(VectorEmitter& builder, mlir::Operation* root);

} // namespace attnc::cpu
