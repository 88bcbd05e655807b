#pragma once

#include "ir/dialects/Tile.h"
#include "passes/utils/Builder.h"

#include "mlir/IR/IRMapping.h"
#include "llvm/ADT/EquivalenceClasses.h"
#include "llvm/ADT/MapVector.h"

namespace attnc::cpu {

/// Returns how many indices in [`index`, `index` + `extent`) are less than `size`.
IntValue countInBounds(IrBuilder& builder, mlir::Value index, mlir::Value size, int64_t extent);

/// Finds the rows of a partial tile that need not be computed. Most ops compute a row from the same
/// row of their operands, which partitions tiles into equivalence classes. A row of a class is live
/// only if it is stored, or is reduced against an in-bounds row of a zero-padded tile.
class LiveRows {
public:
  explicit LiveRows(tile::GridOp grid);

  /// Emits the live row counts of the classes defined in `block`. Call it before lowering any op of
  /// `block`.
  void emitRowCounts(mlir::Block& block, IrBuilder& builder, mlir::IRMapping& scalars);
  IntValue getRowCount(mlir::Value tile, IrBuilder& builder) const;

private:
  /// A tile's first row index and the view's row count. Null if all rows are live.
  struct RowBound {
    mlir::Value row;
    mlir::Value size;
  };
  struct TileClass {
    mlir::Block* block = nullptr; ///< The outermost block that defines a member.
    llvm::SmallVector<RowBound> bounds;
    std::optional<IntValue> count;
  };

  void mergeClasses(mlir::Value tile, mlir::Value operand);
  static std::optional<RowBound> getRowBound(mlir::OpOperand& use);

  llvm::EquivalenceClasses<mlir::Value> tileClasses;
  llvm::MapVector<mlir::Value, TileClass> classesByLeader;
};

} // namespace attnc::cpu
