#include "passes/cpu/vectorize/MatmulMicrokernel.h"

#include "passes/cpu/Passes.h"
#include "passes/cpu/vectorize/LoadStore.h"

#include <bit>
#include <numeric>

using namespace mlir;

namespace attnc::cpu {

namespace {

/// A core reads memory about 1.5 times as fast from several sequential streams as from one.
constexpr int64_t kPrefetchStreamCount = 4;

Buffer getLhsBuffer(LoweringContext& context, tile::DotOp dot) {
  const TileBuffers buffers = context.tiles.lookup(dot.getLhs());
  if (!dot.getLhsTransposed())
    return hasLanesAlongRows(tile::getRowCount(dot))
               ? getPanelBuffer(context, dot.getLhs(), getFusionRoot(dot))
               : buffers.rowMajor;
  if (tile::elementOf(dot.getLhs()).isBF16()) return buffers.rowPairs;
  return buffers.rowMajor ? buffers.rowMajor : buffers.panelMajor;
}

} // namespace

RegisterBlock::RegisterBlock(IntValue row, IntValue column, int64_t rowCount, int64_t columnCount,
                             bool lanesAlongRows, int64_t laneCount)
    : row(row), column(column), lanesAlongRows(lanesAlongRows),
      height(lanesAlongRows ? rowCount / laneCount : rowCount) {
  for (int64_t x = 0; x < columnCount; x += lanesAlongRows ? 1 : laneCount)
    for (int64_t y = 0; y < rowCount; y += lanesAlongRows ? laneCount : 1)
      slices.push_back({y, x, lanesAlongRows ? laneCount : std::min(laneCount, columnCount - x)});
}

MatmulMicrokernel::MatmulMicrokernel(LoweringContext& context, tile::DotOp dot)
    : context(context), builder(context.builder), accumulatorType(tile::elementOf(dot)),
      transposed(dot.getTransposed()), lhsTransposed(dot.getLhsTransposed()),
      usesBf16Pairs(tile::elementOf(dot.getLhs()).isBF16()), isSparse(dot->hasAttr(kSparse)),
      rowCount(tile::getRowCount(dot)), columnCount(tile::getColumnCount(dot)),
      lhs(getLhsBuffer(context, dot)),
      rhs(usesBf16Pairs && !transposed
              ? context.tiles[dot.getRhs()].rowPairs
              : getRowMajorBuffer(context, dot.getRhs(), getFusionRoot(dot))),
      reductionSize(lhsTransposed ? lhs.rowCount : lhs.columnCount),
      unrollFactor(hasLanesAlongRows(rowCount) ? 4 : getUnrollFactor(getBlockColumns())) {
  if (isMemoryBound()) startPrefetchStreams(dot);
}

int64_t MatmulMicrokernel::getUnrollFactor(int64_t elementsPerIteration) const {
  return std::clamp<int64_t>(kPrefetchStreamCount * kCacheLineBytes /
                                 getByteWidth(rhs.matrix.element) / elementsPerIteration,
                             1, 8);
}

int64_t MatmulMicrokernel::getBlockRows() const {
  if (!lhsTransposed || !hasLanesAlongRows(rowCount))
    return context.scratch.getPanelHeight(rowCount);
  return std::min<int64_t>(12, getMaxAccumulatorCount() / (getBlockColumns() / builder.laneCount));
}

int64_t MatmulMicrokernel::getBlockColumns() const {
  if (!hasLanesAlongRows(rowCount))
    return builder.laneCount *
           (transposed ? 1
                       : std::bit_floor(static_cast<size_t>(getMaxAccumulatorCount() / rowCount)));
  if (lhsTransposed)
    return std::min(roundUp(columnCount, builder.laneCount),
                    builder.registerCount / 8 * builder.laneCount);

  // A block needs enough independent accumulators to hide the FMA latency, and a wider block needs
  // fewer loads. The width is even, so that a block can be truncated to bf16 pairs.
  const int64_t height = lhs.panelHeight / builder.laneCount,
                minAccumulatorCount = usesBf16Pairs ? 12 : 8;
  const auto getTotalCost = [&](int64_t width) {
    const auto getBlockCost = [&](int64_t count) {
      return count ? std::max(count * height, minAccumulatorCount) + 1 : 0;
    };
    return columnCount / width * getBlockCost(width) + getBlockCost(columnCount % width);
  };
  // With a dynamic row stride, each row needs its own address register.
  const int64_t maxWidth =
      std::min(getMaxAccumulatorCount() / height, transposed && rhs.inPlace ? 8 : columnCount);
  int64_t bestWidth = 2;
  for (int64_t width = 4; width <= maxWidth; width += 2)
    if (getTotalCost(width) < getTotalCost(bestWidth)) bestWidth = width;
  return bestWidth;
}

void MatmulMicrokernel::beginPanel(IntValue row) {
  IntValue zero = builder.i64(0), stripCount = builder.i64(reductionSize / unrollFactor);
  nonzeroStrips = {zero, stripCount};
  if (rhs.validRowCount && !transposed)
    nonzeroStrips.end = builder(rhs.validRowCount).ceilDiv(unrollFactor).min(stripCount);
  if (!isSparse || !lhs.panelHeight || reductionSize < unrollFactor) return;

  // Moves one end of the range inward while the strip at that end is all zeros.
  const auto trim = [&](IntValue start, int64_t direction, IntValue stop) {
    const auto isTrimmable = [&](IntValue boundary) {
      IntValue strip = (boundary - (direction < 0 ? 1 : 0)).max(0).min(stripCount - 1);
      const Matrix first = context.scratch.getSubmatrix(lhs, row, strip * unrollFactor);
      Vectors vectors;
      for (int64_t k = 0; k < unrollFactor; ++k)
        for (int64_t y = 0; y < lhs.panelHeight; y += builder.laneCount)
          vectors.push_back(
              builder.readLanes(builder.getSubmatrix(first, y, k), builder.laneCount));
      return builder.isAnyBitSet(vectors).equals(0) & boundary.equals(stop).equals(0);
    };
    return builder.buildWhileLoop(start, isTrimmable,
                                  [&](IntValue boundary) { return boundary + direction; });
  };
  nonzeroStrips.end = trim(nonzeroStrips.end, -1, zero);
  nonzeroStrips.begin = trim(zero, 1, nonzeroStrips.end);
}

Vectors MatmulMicrokernel::multiply(const RegisterBlock& block, Value isNeeded) const {
  return transposed && !block.lanesAlongRows ? buildInnerProducts(block)
                                             : buildOuterProducts(block, isNeeded);
}

Value MatmulMicrokernel::readScalar(const Matrix& matrix) const {
  return builder.splat(builder.read(matrix, matrix.element));
}

Value MatmulMicrokernel::readVector(const Matrix& matrix, int64_t count) const {
  Value stored = builder.readLanes(matrix, count);
  return usesBf16Pairs ? stored : builder.convert(stored, accumulatorType);
}

Value MatmulMicrokernel::multiplyAdd(Value a, Value b, Value accumulator) const {
  if (!usesBf16Pairs) return vector::FMAOp::create(builder, a, b, accumulator);
  Type bf16VectorType = VectorType::get({2 * builder.laneCount}, builder.getBF16Type());
  const Vectors operands{accumulator, vector::BitCastOp::create(builder, bf16VectorType, a),
                         vector::BitCastOp::create(builder, bf16VectorType, b)};
  return LLVM::CallIntrinsicOp::create(builder, accumulator.getType(),
                                       builder.getStringAttr(kBf16DotIntrinsic), operands)
      .getResult(0);
}

bool MatmulMicrokernel::isMemoryBound() const {
  return rhs.inPlace && !hasLanesAlongRows(rowCount);
}

int64_t MatmulMicrokernel::getCacheLinesPerRow() const {
  return llvm::divideCeil(rhs.columnCount * getByteWidth(rhs.matrix.element), kCacheLineBytes);
}

int64_t MatmulMicrokernel::getRowsPerStream() const {
  return llvm::divideCeil(rhs.rowCount, kPrefetchStreamCount);
}

/// Prefetches cache line `step` of each of `kPrefetchStreamCount` consecutive row ranges (streams)
/// of `rhs`. The first range starts at row `rowOffset`.
void MatmulMicrokernel::prefetchStep(IntValue step, IntValue rowOffset) const {
  const Matrix first = builder.getSubmatrix(
      rhs.matrix, step / getCacheLinesPerRow() + rowOffset,
      step % getCacheLinesPerRow() * (kCacheLineBytes / getByteWidth(rhs.matrix.element)));
  for (int64_t stream = 0; stream < kPrefetchStreamCount; ++stream)
    builder.prefetch(builder.getSubmatrix(first, stream * getRowsPerStream(), 0));
}

/// Prefetches the part of the next tile that corresponds to the `count` elements of the B operand
/// after `elementsRead`. Prefetches are spread out because a burst of more than a few cache lines
/// would stall the dot.
void MatmulMicrokernel::prefetchNextTile(IntValue elementsRead, int64_t count) const {
  if (!isMemoryBound()) return;
  const int64_t divisor =
      std::gcd(getRowsPerStream() * getCacheLinesPerRow(), rhs.rowCount * rhs.columnCount);
  const int64_t steps = getRowsPerStream() * getCacheLinesPerRow() / divisor;
  const int64_t elements = rhs.rowCount * rhs.columnCount / divisor;
  for (int64_t i = 0; i * elements < count * steps; ++i)
    prefetchStep(elementsRead * steps / elements + i, prefetchDistance);
}

/// The first iteration prefetches its own tile at once, and the last prefetches no further tile.
void MatmulMicrokernel::startPrefetchStreams(tile::DotOp dot) {
  prefetchDistance = builder.i64(0);
  auto parentLoop = dyn_cast<scf::ForOp>(dot->getParentOp());
  IntValue isFirst = builder.i64(0).equals(0);
  if (parentLoop) {
    IntValue step = builder(context.getScalar(parentLoop.getInductionVar()));
    isFirst = step.equals(builder(context.getScalar(parentLoop.getLowerBound())));
    prefetchDistance = (step + 1 < builder(context.getScalar(parentLoop.getUpperBound())))
                           .select(builder.i64(rhs.rowCount), prefetchDistance);
  }
  builder.when(isFirst, [&] {
    builder.buildStridedLoop(1, builder.i64(getRowsPerStream() * getCacheLinesPerRow()),
                             [&](IntValue step) { prefetchStep(step, builder.i64(0)); });
  });
}

/// For each index of the reduction axis, loads vectors of the operand that the lanes run along, and
/// broadcasts scalars of the other.
Vectors MatmulMicrokernel::buildOuterProducts(const RegisterBlock& block, Value isNeeded) const {
  IntValue zero = builder.i64(0);

  const Matrix rhsBlock =
      builder.getSubmatrix(transposed ? rhs.matrix.transposed() : rhs.matrix, zero, block.column);
  IndexRange neededStrips = nonzeroStrips;
  if (rhs.validRowCount && transposed)
    neededStrips.end = (block.column < builder(rhs.validRowCount)).select(neededStrips.end, zero);
  if (isNeeded) neededStrips.end = builder(isNeeded).select(neededStrips.end, zero);

  // A strip of a transposed A operand never crosses a panel boundary.
  const auto buildStrip = [&](IntValue first, int64_t count, ValueRange iterArgs) {
    Vectors accumulators = iterArgs;
    const Matrix a = lhsTransposed
                         ? context.scratch.getUnalignedSubmatrix(lhs, first, block.row).transposed()
                         : context.scratch.getSubmatrix(lhs, block.row, first);
    const Matrix b = builder.getSubmatrix(rhsBlock, first, zero);
    const int64_t height = block.height, width = std::ssize(block.slices) / height;
    prefetchNextTile(block.column * reductionSize + first * (width * builder.laneCount),
                     count * width * builder.laneCount);
    for (int64_t k = 0; k < count; ++k) {
      // The operand of the block's shorter side stays in registers while the other is streamed.
      Vectors lhsVectors(height), rhsVectors(width);
      for (int64_t i = 0; i < height * width; ++i) {
        const int64_t y = height <= width ? i % height : i / width;
        const int64_t x = height <= width ? i / height : i % width;
        const auto& slice = block.slices[x * height + y];
        if (!lhsVectors[y]) {
          const Matrix operandView = builder.getSubmatrix(a, slice.row, k);
          lhsVectors[y] = block.lanesAlongRows ? readVector(operandView, builder.laneCount)
                                               : readScalar(operandView);
        }
        if (!rhsVectors[x]) {
          const Matrix operandView = builder.getSubmatrix(b, k, slice.column);
          rhsVectors[x] =
              block.lanesAlongRows ? readScalar(operandView) : readVector(operandView, slice.count);
        }
        accumulators[x * height + y] =
            multiplyAdd(lhsVectors[y], rhsVectors[x], accumulators[x * height + y]);
      }
    }
    return accumulators;
  };
  const Vectors zeros(block.slices.size(),
                      buildConstant(builder, builder.getVectorType(accumulatorType), 0));
  return builder.stripMine(reductionSize, unrollFactor, zeros, buildStrip, neededStrips);
}

/// For few rows, with both operands contiguous along the reduction axis: each result element has a
/// whole vector of partial accumulators.
Vectors MatmulMicrokernel::buildInnerProducts(const RegisterBlock& block) const {
  Value zero = buildConstant(builder, builder.getVectorType(accumulatorType), 0);
  const int64_t resultCount = block.slices.front().count;
  const int64_t maxGroupSize = std::bit_floor(static_cast<size_t>(8 / rowCount));
  const Matrix rhsBlock = builder.getSubmatrix(rhs.matrix, block.column, builder.i64(0));

  SmallVector<Vectors> partials(rowCount, Vectors(builder.laneCount, zero));
  for (int64_t start = 0; start < resultCount; start += maxGroupSize) {
    const int64_t groupSize = std::min(maxGroupSize, resultCount - start);
    const auto buildStrip = [&](IntValue first, int64_t count, ValueRange iterArgs) {
      Vectors accumulators = iterArgs;
      const Matrix a = builder.getSubmatrix(lhs.matrix, builder.i64(0), first);
      const Matrix b = builder.getSubmatrix(rhsBlock, builder.i64(start), first);
      prefetchNextTile((block.column + start) * reductionSize + first * groupSize,
                       count * groupSize);
      for (int64_t k = 0; k < count; k += builder.laneCount) {
        const int64_t activeLaneCount = std::min(builder.laneCount, count - k);
        const Vectors lhsVectors = llvm::map_to_vector(llvm::seq(rowCount), [&](int64_t y) {
          return readVector(builder.getSubmatrix(a, y, k), activeLaneCount);
        });
        for (int64_t x = 0; x < groupSize; ++x) {
          Value rhsVector = readVector(builder.getSubmatrix(b, x, k), activeLaneCount);
          for (int64_t y = 0; y < rowCount; ++y)
            accumulators[x * rowCount + y] =
                multiplyAdd(lhsVectors[y], rhsVector, accumulators[x * rowCount + y]);
        }
      }
      return accumulators;
    };
    const Vectors accumulators = builder.stripMine(
        reductionSize, getUnrollFactor(maxGroupSize * builder.laneCount) * builder.laneCount,
        Vectors(groupSize * rowCount, zero), buildStrip);
    for (int64_t i = 0; i < groupSize * rowCount; ++i)
      partials[i % rowCount][start + i / rowCount] = accumulators[i];
  }
  return llvm::map_to_vector(partials,
                             [&](const Vectors& row) { return builder.reduceAddEach(row); });
}

} // namespace attnc::cpu
