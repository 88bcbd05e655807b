#pragma once

#include "ir/kernel/Schedule.h"
#include "passes/tiling/RaggedIndexing.h"

namespace attnc {

/// A pseudo-axis. In a grid it indexes the diagonals of the score tiles; in a reduction loop, the
/// tiles along one diagonal.
inline constexpr char kDiagonal = '/';

/// The coordinates of the current tiles.
struct TileCoordinates {
  llvm::DenseMap<char, mlir::Value> starts{};
  llvm::DenseMap<char, Span> spans{}; ///< Per ragged axis; set once b is known.
  std::string reducedAxes{};          ///< The chunked axes that enclosing loops reduce over.
  mlir::Value isValid{};              ///< See `RaggedIndexing::Sequence`. Null unless it is ragged.
  mlir::Value isIdle{};               ///< True if the rows are past the sequence's end.
};

/// The body of a work tile, or of one reduction loop in it.
struct LoopScope : TileCoordinates {
  LoopScope* outer = nullptr;
  mlir::scf::ForOp loop{};
  std::string axes{}; ///< The axes that `loop` iterates over.
  llvm::DenseMap<mlir::Value, mlir::Value> tiles{};
};

/// Builds one kernel's grid and reduction loops, and computes the shape and coordinates of each
/// tile.
class LoopNestBuilder {
public:
  /// `rowAxis` is the row axis of every tile that contains it.
  LoopNestBuilder(IrBuilder& builder, KernelArguments& arguments, const AxisInfo& axes,
                  const Schedule& schedule, char rowAxis)
      : builder(builder), arguments(arguments), sequences(builder, arguments), axes(axes),
        schedule(schedule), rowAxis(rowAxis) {}

  enum class WorkDistribution {
    Parallel,
    SerialRows,  ///< A work tile iterates over all tiles of the last axis.
    Partitioned, ///< One work tile per index along `kPartitionAxis`.
  };
  void forEachWorkTile(llvm::StringRef loopAxes, WorkDistribution distribution,
                       llvm::function_ref<void(LoopScope&)> body);

  using LoopBody = llvm::function_ref<llvm::SmallVector<mlir::Value>(LoopScope&, mlir::ValueRange)>;
  /// Builds a loop nest over the tiles of `loopAxes`, the last innermost. `body` updates the
  /// loop-carried values.
  mlir::ValueRange buildLoop(llvm::StringRef loopAxes, mlir::ValueRange initialValues,
                             bool isSkippable, LoopScope& outer, LoopBody body);

  /// Returns the `candidateAxes` whose static size exceeds the head dim tile size.
  std::string filterChunkedAxes(llvm::StringRef candidateAxes) const;
  Orientation getOrientation(mlir::Value tensor) const;
  mlir::RankedTensorType getTileType(mlir::Value tensor, const LoopScope& scope) const;
  IntValue getStart(char axis, const LoopScope& scope);
  IntValue getLength(char axis, const LoopScope& scope) const;
  /// Returns the current element's index along `axis` of `tensor`. Valid only in a scalar region.
  IntValue getElementIndex(char axis, mlir::Value tensor, const LoopScope& scope);

  /// The operands of a load or a store.
  struct Access {
    mlir::Value view;
    llvm::SmallVector<mlir::Value> indices{}, pages{};
    mlir::Value firstRow{};
  };
  Access buildAccess(const Storage& storage, mlir::Value tensor, const LoopScope& scope,
                     bool isWrite);

private:
  int64_t getTileExtent(char axis, const LoopScope& scope) const;
  IntValue getTileCount(char axis, const LoopScope& scope);
  IntValue getTripCount(char axis, const LoopScope& scope);
  std::array<IntValue, 2> getDiagonalRowRange(const LoopScope& scope);
  void updateCoordinates(LoopScope& scope, char axis, IntValue index);
  void updateCoordinates(LoopScope& scope, const RaggedIndexing::Sequence& sequence);
  void buildGrid(mlir::ValueRange extents, llvm::StringRef names,
                 llvm::function_ref<void(mlir::ValueRange)> body);
  void buildPartitionedGrid(mlir::ValueRange extents, LoopScope& workTile,
                            llvm::function_ref<void(mlir::ValueRange)> body);

  IrBuilder& builder;
  KernelArguments& arguments;
  RaggedIndexing sequences;
  const AxisInfo& axes;
  Schedule schedule;
  char rowAxis;
};

} // namespace attnc
