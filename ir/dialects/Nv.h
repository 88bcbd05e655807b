#pragma once

#include "ir/dialects/Tile.h"

#include "ir/dialects/Nv.dialect-decls.inc"
#define GET_TYPEDEF_CLASSES
#include "ir/dialects/Nv.typedef-decls.inc"
#define GET_OP_CLASSES
#include "ir/dialects/Nv.op-decls.inc"

namespace attnc::nv {

/// On `math.sin`, `math.cos` or `math.powf`: it is emitted as a function call instead of inline.
inline constexpr llvm::StringLiteral kNoInline = "nv.noinline";

/// On an `scf.for`: it indexes registers, so it must be unrolled.
inline constexpr llvm::StringLiteral kUnrolled = "nv.unrolled";

/// Returns the tile type of a tile, a pipeline, a pipeline stage or a pending MMA result.
mlir::RankedTensorType getTileType(mlir::Value value);

PipelineOp getPipelineOp(mlir::Value slot);

/// Returns the op after which `mma` has read its operands and its result is available.
mlir::Operation* getCompletionOp(MmaOp mma);

} // namespace attnc::nv
