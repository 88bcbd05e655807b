#pragma once

#include "ir/dialects/Tile.h"
#include "passes/cpu/vectorize/ScratchAllocator.h"

namespace attnc::cpu {

/// The part of a tile that is computed in registers at once.
struct RegisterBlock {
  /// One vector: the position of its first element in the block, and its in-bounds lane count.
  struct VectorSlice {
    int64_t row;
    int64_t column;
    int64_t count;
  };

  RegisterBlock(IntValue row, IntValue column, int64_t rowCount, int64_t columnCount,
                bool lanesAlongRows, int64_t laneCount);

  IntValue row;
  IntValue column;
  bool lanesAlongRows;
  int64_t height;                        ///< In vectors.
  llvm::SmallVector<VectorSlice> slices; ///< In column-major order.
};

/// The microkernel of one dot. With a transposed A operand, the lanes run along the columns for any
/// row count, so neither operand needs a transpose.
class MatmulMicrokernel {
public:
  /// Emits any layout conversion that the operands need.
  MatmulMicrokernel(LoweringContext& context, tile::DotOp dot);

  /// Returns the register block shape that maximizes FMA utilization.
  int64_t getBlockRows() const;
  int64_t getBlockColumns() const;
  /// Must be called before multiply() for each panel.
  void beginPanel(IntValue row);
  /// Computes one block of the matmul, excluding the dot's accumulator operand. If `isNeeded` is
  /// non-null and false at run time, the result is unspecified.
  Vectors multiply(const RegisterBlock& block, mlir::Value isNeeded) const;

private:
  int64_t getMaxAccumulatorCount() const { return builder.registerCount * 3 / 4; }
  Vectors buildOuterProducts(const RegisterBlock& block, mlir::Value isNeeded) const;
  Vectors buildInnerProducts(const RegisterBlock& block) const;
  mlir::Value readScalar(const Matrix& matrix) const;
  mlir::Value readVector(const Matrix& matrix, int64_t count) const;
  mlir::Value multiplyAdd(mlir::Value a, mlir::Value b, mlir::Value accumulator) const;
  /// With few rows, a strip reads about one cache line of the B operand per prefetch stream.
  int64_t getUnrollFactor(int64_t elementsPerIteration) const;
  bool isMemoryBound() const;
  int64_t getCacheLinesPerRow() const;
  int64_t getRowsPerStream() const;
  void startPrefetchStreams(tile::DotOp dot);
  void prefetchStep(IntValue step, IntValue rowOffset) const;
  void prefetchNextTile(IntValue elementsRead, int64_t count) const;

  LoweringContext& context;
  VectorEmitter& builder;
  mlir::Type accumulatorType;
  bool transposed;
  bool lhsTransposed;
  bool usesBf16Pairs;
  bool isSparse;
  int64_t rowCount;
  int64_t columnCount;
  Buffer lhs;
  Buffer rhs;
  int64_t reductionSize;     ///< In elements, or in bf16 pairs.
  int64_t unrollFactor;      ///< Iterations of the reduction loop per strip.
  IndexRange nonzeroStrips;  ///< The strips that can contribute to the current panel.
  IntValue prefetchDistance; ///< Rows from the B operand to the prefetched tile.
};

} // namespace attnc::cpu
