#pragma once

#include "passes/cpu/VectorEmitter.h"
#include "passes/cpu/vectorize/LiveRows.h"

#include "mlir/IR/IRMapping.h"

#include <map>

namespace attnc::cpu {

/// A tile in memory, in one of two layouts. Both are padded, so that whole vectors and square
/// blocks of vectors may be read and written.
///
///     row-major:    [row][column]
///     panel-major:  [row / panelHeight][column][row % panelHeight]
///
/// A panel holds the rows of one register block, so a dot reads it sequentially.
struct Buffer {
  Matrix matrix; ///< For a panel-major buffer, the first panel.
  int64_t rowCount = 0;
  int64_t columnCount = 0;
  int64_t panelHeight = 0; ///< 0 for a row-major buffer.
  /// The multiplier of a panel's first row index: the column count for packed panels, and 1 if the
  /// panels are slices of whole columns.
  int64_t panelStep = 1;
  /// If set, the rows at and after this index are zero.
  mlir::Value validRowCount = nullptr;
  /// The buffer may alias the tile's view, and then has no padding.
  bool inPlace = false;

  explicit operator bool() const { return rowCount != 0; }
};

/// The buffers of one tile, one per layout. A pair of bf16 values is stored as one i32.
struct TileBuffers {
  Buffer rowMajor{};
  Buffer panelMajor{}; ///< For bf16, each element packs two adjacent columns.
  Buffer rowPairs{};   ///< Each element packs two adjacent rows.

  /// Returns the buffer that maps, reductions and A operands read.
  Buffer& getDefault(int64_t rowCount);
};

/// Allocates the buffers of one work tile in its thread's scratch memory. Reuses dead buffers, so
/// that the working set stays in the cache.
class ScratchAllocator {
public:
  /// Emits the `llvm.alloca` that stands for the scratch memory.
  explicit ScratchAllocator(VectorEmitter& builder);

  /// Returns the rows per register block for a tile of `rowCount` rows.
  int64_t getPanelHeight(int64_t rowCount) const;

  /// These buffers are released after `until` is lowered.
  Buffer allocateRowMajor(int64_t rowCount, int64_t columnCount, mlir::Type element,
                          mlir::Operation* until);
  Buffer allocatePanels(int64_t rowCount, int64_t columnCount, mlir::Type element,
                        mlir::Operation* until);
  Buffer allocateDefault(mlir::Value tile, mlir::Operation* until);
  /// Reinterprets the row-major `transpose` of a tile as a panel-major buffer.
  Buffer asPanels(const Matrix& transpose, int64_t rowCount, int64_t columnCount) const;
  void release(mlir::Operation* lowered);

  /// Returns the view of `buffer` that starts at (`row`, `column`). For a panel-major buffer, `row`
  /// must be the first row of a panel.
  Matrix getSubmatrix(const Buffer& buffer, IntValue row, IntValue column);
  /// Like getSubmatrix(), for any `row`. The view is valid to the end of that row's panel.
  Matrix getUnalignedSubmatrix(const Buffer& buffer, IntValue row, IntValue column);

  /// Sets the size of the alloca.
  void finalizeSize();

private:
  struct Allocation {
    int64_t bytes;
    mlir::Operation* until;
  };

  IntValue allocate(int64_t bytes, mlir::Operation* until);

  VectorEmitter& builder;
  mlir::LLVM::AllocaOp memory;
  std::map<int64_t, Allocation> allocations; ///< By offset.
  int64_t totalBytes = 0;
};

/// The state that the files of cpu-vectorize share while lowering one `tile.grid`.
struct LoweringContext {
  LoweringContext(VectorEmitter& builder, tile::GridOp grid)
      : builder(builder), scratch(builder), live(grid) {}

  /// Returns the lowered value of a scalar.
  mlir::Value getScalar(mlir::Value value) const { return scalars.lookupOrDefault(value); }
  IntValue getLiveRowCount(mlir::Value tile) const { return live.getRowCount(tile, builder); }

  VectorEmitter& builder;
  ScratchAllocator scratch;
  LiveRows live;
  mlir::IRMapping scalars;
  llvm::DenseMap<mlir::Value, TileBuffers> tiles;
  /// For each reduction, its result without the initial value.
  llvm::DenseMap<mlir::Operation*, Buffer> partials;
  /// The tiles that the loop loads in its next iteration. The next dot prefetches them.
  llvm::SmallVector<Buffer, 2> nextTiles;
};

/// Returns the op in whose loop nest `op` is computed.
mlir::Operation* getFusionRoot(mlir::Operation* op);

/// Whether `op` is a `tile.any`, or is computed in the loop of one.
bool isInAnyReduction(mlir::Operation* op);

/// Returns the last op in the block of `tile` that reads it, directly or in a nested or fused op.
mlir::Operation* findLastUse(mlir::Value tile);

} // namespace attnc::cpu
