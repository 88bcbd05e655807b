#pragma once

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/Builders.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"

namespace attnc::tile {
bool isTile(mlir::Type type);
class KernelOp;
class MapOp;
class MaskOp;
} // namespace attnc::tile

#include "ir/dialects/Tile.dialect-decls.inc"
#define GET_TYPEDEF_CLASSES
#include "ir/dialects/Tile.typedef-decls.inc"
#define GET_OP_CLASSES
#include "ir/dialects/Tile.op-decls.inc"

namespace attnc::tile {

/// On an `scf.for`: an iteration in which a `tile.mask` masks out every element leaves the results
/// unchanged, and iterations may run in any order.
inline constexpr llvm::StringLiteral kSkippable = "tile.skippable";
/// On a skippable `scf.for`: it iterates over tiles, so out-of-bounds iterations are skippable too.
inline constexpr llvm::StringLiteral kOutOfBoundsIsMasked = "tile.open_ended";
/// On an `scf.for`: its trip count is at least 1.
inline constexpr llvm::StringLiteral kNonEmpty = "tile.nonempty";

inline mlir::RankedTensorType typeOf(mlir::Value tile) {
  return llvm::cast<mlir::RankedTensorType>(tile.getType());
}
inline int64_t getRowCount(mlir::Value tile) { return typeOf(tile).getDimSize(0); }
inline int64_t getColumnCount(mlir::Value tile) { return typeOf(tile).getDimSize(1); }
inline mlir::Type elementOf(mlir::Value tile) { return typeOf(tile).getElementType(); }

/// Builds a `tile.map` whose region yields `body` applied to the elements of `inputs`.
mlir::Value buildMap(mlir::OpBuilder& builder, mlir::Location loc, mlir::Type resultType,
                     mlir::ValueRange inputs,
                     llvm::function_ref<mlir::Value(mlir::ValueRange)> body);

/// Clones a scalar region at the builder's insertion point and returns the yielded value.
/// `getPosition` returns the replacement for each `tile.position`; if it is null, those ops are
/// cloned too. `mapping` replaces values defined outside the region.
mlir::Value inlineScalarRegion(mlir::OpBuilder& builder, mlir::Block& region,
                               mlir::ValueRange elements,
                               llvm::function_ref<mlir::Value(int dim)> getPosition = nullptr,
                               mlir::IRMapping mapping = {});

/// Verifies that the matmul of `lhs` and `rhs` has the shape and element type of `result`.
mlir::LogicalResult verifyMatmul(mlir::Operation* op, mlir::RankedTensorType lhs,
                                 bool lhsTransposed, mlir::RankedTensorType rhs, bool rhsTransposed,
                                 mlir::Value accumulator, mlir::RankedTensorType result);

} // namespace attnc::tile
