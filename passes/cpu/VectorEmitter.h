#pragma once

#include "passes/utils/Builder.h"

#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/IR/TypeUtilities.h"

namespace attnc::cpu {

inline constexpr int64_t kCacheLineBytes = 64;

using Vectors = llvm::SmallVector<mlir::Value>;

inline int64_t getByteWidth(mlir::Type element) {
  return (element.getIntOrFloatBitWidth() + 7) / 8;
}
inline int64_t roundUp(int64_t value, int64_t step) { return (value + step - 1) / step * step; }

/// Returns the scalar or vector `type` with its element type replaced by `element`.
mlir::Type replaceElementType(mlir::Type type, mlir::Type element);
/// Returns the in-memory type of `type`: integers for elements of up to 16 bits, because LLVM would
/// bit-pack i1 lanes and may emit a library call to move a 16-bit float.
mlir::Type getStorageType(mlir::Type type);
/// Builds a scalar constant, or a splat if `type` is a vector type.
mlir::Value buildConstant(IrBuilder& builder, mlir::Type type, double value);
/// Builds a > b ? a : b, which is one instruction. The result is `b` if either operand is NaN.
mlir::Value buildMax(IrBuilder& builder, mlir::Value a, mlir::Value b);

/// A strided 2-D view of memory. Strides are in bytes.
struct Matrix {
  IntValue address; ///< A pointer.
  mlir::Type element;
  IntValue rowStride;
  IntValue columnStride;
  /// With indirection, `address` and the stride of that dimension describe an array of pointers,
  /// one per row or column, and `indirectOffset` bytes are added to each pointer.
  enum class Indirection { None, Rows, Columns } indirection = Indirection::None;
  IntValue indirectOffset{};

  Matrix transposed() const;
};

/// The half-open range [begin, end).
struct IndexRange {
  IntValue begin;
  IntValue end;
};

/// Builds operations on vectors and on the memory that holds them.
class VectorEmitter : public IrBuilder {
public:
  VectorEmitter(mlir::Operation* op, int64_t vectorBytes, int64_t registerCount, int64_t laneCount)
      : IrBuilder(op), vectorBytes(vectorBytes), registerCount(registerCount),
        laneCount(laneCount) {}

  const int64_t vectorBytes;
  const int64_t registerCount;
  /// The number of the kernel's widest floats in one register, or of bytes in a `tile.any` over
  /// bytes.
  int64_t laneCount;

  mlir::VectorType getVectorType(mlir::Type element) const;
  mlir::Value splat(mlir::Value scalar);
  /// Builds the i32 vector 0, 1, 2, ...
  mlir::Value buildLaneIndices();
  /// Lane i of the result is lane source(i) of a followed by b.
  mlir::Value shuffle(mlir::Value a, mlir::Value b, int64_t count,
                      llvm::function_ref<int64_t(int64_t)> source);
  /// Keeps the first `count` lanes, and takes the others from `filler`.
  mlir::Value keepLanes(mlir::Value vector, int64_t count, mlir::Value filler);
  /// Lane i of the i32 result holds the 16-bit lanes low[i] and high[i].
  mlir::Value packPairs(mlir::Value low, mlir::Value high);
  /// Converts a scalar or vector between floats, rounding to nearest even.
  mlir::Value convert(mlir::Value value, mlir::Type element);
  /// Whether any bit of any of the vectors is set.
  IntValue isAnyBitSet(mlir::ValueRange vectors);
  /// Transposes a square block of `laneCount` vectors.
  Vectors transpose(Vectors vectors);
  /// Lane i of the result is the sum of the lanes of vectors[i].
  mlir::Value reduceAddEach(Vectors vectors);

  /// Converts an i64 `address` to a pointer.
  IntValue toPointer(mlir::Value address);
  IntValue offsetPointer(mlir::Value pointer, mlir::Value bytes);
  /// Returns the view of `matrix` that starts at (`row`, `column`).
  Matrix getSubmatrix(const Matrix& matrix, IntValue row, IntValue column);
  Matrix getSubmatrix(const Matrix& matrix, int64_t row, int64_t column);
  /// Reads a scalar or a vector of consecutive elements at the start of a matrix.
  mlir::Value read(const Matrix& matrix, mlir::Type type);
  /// Reads `count` consecutive elements into a vector that is zero in its other lanes.
  mlir::Value readLanes(const Matrix& matrix, int64_t count);
  void write(const Matrix& matrix, mlir::Value value);
  /// Prefetches the first element into the L2 cache. An invalid address does not fault.
  void prefetch(const Matrix& matrix);

  using StripBody =
      llvm::function_ref<Vectors(IntValue first, int64_t count, mlir::ValueRange iterArgs)>;
  /// Strip-mines [0, `extent`): a loop over strips of `stripSize`, then one remainder strip.
  /// Returns the results of the last `body`. `stripRange` restricts the loop, but not the
  /// remainder, to those strip indices.
  Vectors stripMine(int64_t extent, int64_t stripSize, mlir::ValueRange initial, StripBody body,
                    std::optional<IndexRange> stripRange = std::nullopt);
  /// Runs `body` for 0, step, 2 * step, ... below `end`.
  void buildStridedLoop(int64_t step, mlir::Value end, llvm::function_ref<void(IntValue)> body);
  /// Builds `x = start; while (condition(x)) x = next(x);` and returns the final x.
  IntValue buildWhileLoop(IntValue start, llvm::function_ref<IntValue(IntValue)> condition,
                          llvm::function_ref<IntValue(IntValue)> next);

private:
  mlir::Value getStartAddress(const Matrix& matrix);
  std::pair<mlir::Value, mlir::Value> exchange(mlir::Value a, mlir::Value b, int64_t distance);
};

} // namespace attnc::cpu
