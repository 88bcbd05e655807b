#pragma once

#include "ir/dialects/Tile.h"
#include "passes/cpu/vectorize/ScratchAllocator.h"

// Hoists computations that many elements of a map would repeat.
namespace attnc::cpu {

/// Hoists the ops whose result is the same for all elements.
void hoistUniforms(tile::MapOp map);

/// Replaces each expensive value that depends only on row - column, such as a relative position
/// bias, with an input that has one row per diagonal. Only cpu-vectorize accepts the resulting map.
void hoistDiagonals(tile::MapOp map);

/// Returns the buffer through which maps read the result of `op`. If `op` computes diagonals, this
/// is a full-tile view in which each column starts one element before the previous column.
/// Otherwise it is `computed`.
Buffer getToeplitzView(VectorEmitter& builder, mlir::Operation* op, Buffer computed);

} // namespace attnc::cpu
