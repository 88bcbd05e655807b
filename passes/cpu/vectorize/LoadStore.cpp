#include "passes/cpu/vectorize/LoadStore.h"

#include "passes/cpu/Passes.h"
#include "passes/utils/Paging.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

#include <bit>

using namespace mlir;

namespace attnc::cpu {
namespace {

/// The in-bounds region of a tile in its view.
struct TileRegion {
  Matrix matrix;
  IntValue rowCount;
  IntValue columnCount;
  std::optional<IntValue> skippedRows{}; ///< The number of leading rows that are read as zeros.

  TileRegion transposed() const { return {matrix.transposed(), columnCount, rowCount}; }
};

enum class WriteMode { Replace, Add };

TileRegion getRegion(LoweringContext& context, Value viewValue, ValueRange indices, Value tile) {
  VectorEmitter& builder = context.builder;
  auto view = viewValue.getDefiningOp<tile::ViewOp>();
  Type element = view.getType().getElementType();
  const size_t rowDim = indices.size() - 2, columnDim = rowDim + 1;
  const auto stride = [&](size_t dim) {
    return builder(view.getStrides()[dim]) * getByteWidth(element);
  };
  const auto countAlongDim = [&](size_t dim, int64_t extent) {
    return countInBounds(builder, context.getScalar(indices[dim]), view.getSizes()[dim], extent);
  };

  IntValue offset = builder.i64(0);
  for (auto [dim, index] : llvm::enumerate(indices))
    offset = offset + builder(context.getScalar(index)).toI64() * stride(dim);
  return {{builder.offsetPointer(builder.toPointer(view.getBase()), offset), element,
           stride(rowDim), stride(columnDim)},
          countAlongDim(rowDim, tile::getRowCount(tile)),
          countAlongDim(columnDim, tile::getColumnCount(tile))};
}

bool hasContiguousColumns(const Matrix& matrix) {
  return matrix.indirection != Matrix::Indirection::Columns &&
         isConstantIntValue(Value(matrix.columnStride), getByteWidth(matrix.element));
}

/// Zeroes rows [`firstRow`, `endRow`) of a row-major `buffer`.
void zeroRows(VectorEmitter& builder, const Buffer& buffer, IntValue firstRow, IntValue endRow) {
  Matrix bytes{buffer.matrix.address, builder.getI8Type(), buffer.matrix.rowStride, builder.i64(1)};
  builder.loop(firstRow * bytes.rowStride / kCacheLineBytes,
               endRow * bytes.rowStride / kCacheLineBytes, [&](IntValue line) {
                 builder.write(
                     builder.getSubmatrix(bytes, builder.i64(0), line * kCacheLineBytes),
                     buildConstant(builder, VectorType::get({kCacheLineBytes}, bytes.element), 0));
               });
}

std::optional<IntValue> countSkippedRows(LoweringContext& context, tile::LoadOp load) {
  if (!load.getFirstRow()) return std::nullopt;
  return countInBounds(context.builder, context.getScalar(load.getIndices().drop_back().back()),
                       context.getScalar(load.getFirstRow()), tile::getRowCount(load));
}

/// Builds the row pointers of a paged tile, and those of the next tile for a dot to prefetch.
/// Skipped rows and rows beyond the sequence length point to a shared row of zeros, for tiles that
/// are read in place.
TileRegion getPagedRegion(LoweringContext& context, tile::LoadOp load, Operation* until) {
  VectorEmitter& builder = context.builder;
  auto view = load.getView().getDefiningOp<tile::ViewOp>();
  const int64_t rowCount = tile::getRowCount(load), pointerCount = 2 * roundUp(rowCount, 8) + 8;
  const int64_t pageSize = *getConstantIntValue(view.getSizes().drop_back().back());
  // The next store overwrites any pointers that extend beyond the end of a page.
  const int64_t pointersPerStore = std::min<int64_t>(std::bit_ceil<uint64_t>(pageSize), 16);
  SmallVector<Value> indices = load.getIndices();
  IntValue first =
      builder(context.getScalar(std::exchange(indices[indices.size() - 2], builder.i32(0))));
  IntValue length = builder(context.getScalar(load.getPages()[1])), zero = builder.i64(0);
  TileRegion region = getRegion(context, view, indices, load);
  region.rowCount = countInBounds(builder, first, length, rowCount);
  const Matrix& start = region.matrix;
  IntValue pageStride = builder(view.getStrides().front()) * getByteWidth(start.element);

  const Matrix pointers =
      context.scratch
          .allocateRowMajor(1, pointerCount + pointersPerStore, builder.getI64Type(), until)
          .matrix.transposed();
  const auto broadcast = [&](Value scalar) {
    if (!scalar.getType().isInteger())
      scalar = LLVM::PtrToIntOp::create(builder, pointers.element, scalar);
    return builder(vector::BroadcastOp::create(
        builder, VectorType::get({pointersPerStore}, pointers.element), scalar));
  };
  IntValue rowOffsets =
      broadcast(start.rowStride) *
      builder(arith::ConstantOp::create(
          builder, builder.getI64VectorAttr(llvm::to_vector(llvm::seq(pointersPerStore)))));
  IntValue validPointerCount = countInBounds(builder, first, length, pointerCount);
  builder.buildWhileLoop(
      zero, [&](IntValue row) { return row < validPointerCount; },
      [&](IntValue row) {
        const PagedRow paged =
            lookUpPagedRow(builder, view.getSizes(), context.getScalar(load.getPages()[0]), length,
                           first + row.toI32());
        IntValue rowInPage = paged.row.toI64();
        IntValue pointer = builder.offsetPointer(start.address, paged.page.toI64() * pageStride +
                                                                    rowInPage * start.rowStride);
        builder.write(builder.getSubmatrix(pointers, row, zero), broadcast(pointer) + rowOffsets);
        return row + (builder.i64(pageSize) - rowInPage).min(pointersPerStore);
      });
  const Buffer zeros =
      context.scratch.allocateRowMajor(1, tile::getColumnCount(load), start.element, until);
  builder.when(validPointerCount < pointerCount, [&] {
    zeroRows(builder, zeros, zero, builder.i64(1));
    builder.buildStridedLoop(
        pointersPerStore, builder.i64(pointerCount) - validPointerCount, [&](IntValue row) {
          builder.write(builder.getSubmatrix(pointers, validPointerCount + row, zero),
                        broadcast(zeros.matrix.address));
        });
  });
  if (const auto skippedRowCount = countSkippedRows(context, load))
    builder.when(zero < *skippedRowCount, [&] {
      zeroRows(builder, zeros, zero, builder.i64(1));
      Value address = LLVM::PtrToIntOp::create(builder, pointers.element, zeros.matrix.address);
      builder.buildStridedLoop(1, *skippedRowCount, [&](IntValue row) {
        builder.write(builder.getSubmatrix(pointers, row, zero), address);
      });
    });
  region.matrix = {pointers.address,          start.element, pointers.rowStride, start.columnStride,
                   Matrix::Indirection::Rows, zero};
  return region;
}

void copyRow(VectorEmitter& builder, const Matrix& sourceData, const Matrix& targetData,
             IntValue columnCount, WriteMode mode) {
  IntValue zero = builder.i64(0);
  const auto copyElements = [&](IntValue column, Type type) {
    Value value = builder.convert(
        builder.read(builder.getSubmatrix(sourceData, zero, column), type), targetData.element);
    const Matrix target = builder.getSubmatrix(targetData, zero, column);
    if (mode == WriteMode::Add)
      value = arith::AddFOp::create(builder, builder.read(target, type), value);
    builder.write(target, value);
  };
  const auto copyVector = [&](IntValue column, int64_t count) {
    copyElements(column, VectorType::get({count}, sourceData.element));
  };
  const int64_t width = builder.vectorBytes / std::max(getByteWidth(sourceData.element),
                                                       getByteWidth(targetData.element));

  IntValue vectorizedEnd = zero;
  if (hasContiguousColumns(sourceData) && hasContiguousColumns(targetData)) {
    if (const auto constantColumnCount = getConstantIntValue(Value(columnCount))) {
      builder.stripMine(
          *constantColumnCount, 8 * width, {}, [&](IntValue first, int64_t count, ValueRange) {
            for (int64_t elementOffset = 0; elementOffset < count; elementOffset += width)
              copyVector(first + elementOffset, std::min(width, count - elementOffset));
            return Vectors{};
          });
      return;
    }
    vectorizedEnd = columnCount / width * width;
    builder.buildStridedLoop(width, vectorizedEnd,
                             [&](IntValue column) { copyVector(column, width); });
  }
  builder.loop(vectorizedEnd, columnCount,
               [&](IntValue column) { copyElements(column, sourceData.element); });
}

/// Copies `region.rowCount` x `region.columnCount` elements.
void copyRegion(VectorEmitter& builder, const Matrix& sourceData, const Matrix& targetData,
                const TileRegion& region, WriteMode mode) {
  builder.buildStridedLoop(1, region.rowCount, [&](IntValue row) {
    copyRow(builder, builder.getSubmatrix(sourceData, row, builder.i64(0)),
            builder.getSubmatrix(targetData, row, builder.i64(0)), region.columnCount, mode);
  });
}

/// Copies `region` into a row-major `buffer`, and zero-pads it to `rowCount` rows.
void copyAndPad(VectorEmitter& builder, const TileRegion& region, const Buffer& buffer,
                IntValue rowCount) {
  zeroRows(builder, buffer,
           (region.columnCount < buffer.columnCount).select(builder.i64(0), region.rowCount),
           rowCount);
  copyRegion(builder, region.matrix, buffer.matrix, region, WriteMode::Replace);
  if (region.skippedRows) zeroRows(builder, buffer, builder.i64(0), *region.skippedRows);
}

/// Returns the tile in place if `canAlias` is true and the whole shape of `fallback` is in bounds.
/// Otherwise copies it into `fallback`.
Buffer aliasOrCopy(VectorEmitter& builder, const TileRegion& region, Buffer fallback,
                   IntValue canAlias) {
  const auto copyToFallback = [&] {
    copyAndPad(builder, region, fallback, builder.i64(fallback.rowCount));
  };
  fallback.validRowCount = region.rowCount;
  const bool isIndirect = region.matrix.indirection != Matrix::Indirection::None;
  if (!hasContiguousColumns(region.matrix) ||
      (isIndirect && !(matchPattern(Value(canAlias), m_One()) &&
                       isConstantIntValue(Value(region.columnCount), fallback.columnCount)))) {
    copyToFallback();
    return fallback;
  }
  fallback.inPlace = true;
  if (isIndirect) {
    fallback.matrix = region.matrix;
    return fallback;
  }
  canAlias = canAlias & region.rowCount.equals(fallback.rowCount) &
             region.columnCount.equals(fallback.columnCount);
  if (region.skippedRows) canAlias = canAlias & region.skippedRows->equals(0);
  builder.when(canAlias, [] {}, copyToFallback);
  fallback.matrix.address = canAlias.select(region.matrix.address, fallback.matrix.address);
  fallback.matrix.rowStride = canAlias.select(region.matrix.rowStride, fallback.matrix.rowStride);
  return fallback;
}

/// Converts the first `rowCount` rows between the row-major and panel layouts, one square block of
/// vectors at a time.
void transpose(LoweringContext& context, const Buffer& sourceData, const Buffer& targetData,
               IntValue rowCount) {
  VectorEmitter& builder = context.builder;

  builder.buildStridedLoop(builder.laneCount, rowCount, [&](IntValue row) {
    const auto getBlockView = [&](const Buffer& buffer, IntValue column) {
      const Matrix start = context.scratch.getUnalignedSubmatrix(buffer, row, column);
      return buffer.panelHeight ? start.transposed() : start;
    };
    builder.stripMine(
        targetData.columnCount, builder.laneCount, {},
        [&](IntValue column, int64_t count, ValueRange) {
          const Matrix source = getBlockView(sourceData, column),
                       target = getBlockView(targetData, column);
          Vectors vectors;
          for (int64_t i = 0; i < (sourceData.panelHeight ? count : builder.laneCount); ++i)
            vectors.push_back(
                builder.readLanes(builder.getSubmatrix(source, i, 0), builder.laneCount));
          vectors.resize(builder.laneCount, Value(vectors.back()));
          vectors = builder.transpose(vectors);
          for (int64_t i = 0; i < (targetData.panelHeight ? count : builder.laneCount); ++i)
            builder.write(builder.getSubmatrix(target, i, 0), vectors[i]);
          return Vectors{};
        });
  });
}

void packRowPairs(VectorEmitter& builder, const Buffer& sourceData, const Buffer& targetData) {
  builder.buildStridedLoop(1, builder.i64(targetData.rowCount), [&](IntValue row) {
    builder.stripMine(
        targetData.columnCount, 8 * builder.laneCount, {},
        [&](IntValue first, int64_t count, ValueRange) {
          const Matrix source = builder.getSubmatrix(sourceData.matrix, row * 2, first);
          const Matrix target = builder.getSubmatrix(targetData.matrix, row, first);
          for (int64_t elementOffset = 0; elementOffset < count;
               elementOffset += builder.laneCount) {
            const int64_t activeLaneCount = std::min(builder.laneCount, count - elementOffset);
            Value low =
                builder.readLanes(builder.getSubmatrix(source, 0, elementOffset), activeLaneCount);
            Value high =
                builder.readLanes(builder.getSubmatrix(source, 1, elementOffset), activeLaneCount);
            builder.write(builder.getSubmatrix(target, 0, elementOffset),
                          builder.packPairs(low, high));
          }
          return Vectors{};
        });
  });
}

Buffer asColumnPairs(VectorEmitter& builder, Buffer buffer) {
  buffer.matrix.element = builder.getI32Type();
  buffer.matrix.columnStride = builder.i64(4);
  buffer.columnCount /= 2;
  return buffer;
}

/// Records the adjacent tile for prefetching, assuming that the loop's next iteration loads it.
void recordNextTile(LoweringContext& context, tile::LoadOp load, const Matrix& matrix) {
  auto loop = dyn_cast<scf::ForOp>(load->getParentOp());
  const auto hasLoop = [](scf::ForOp outer) { return !outer.getOps<scf::ForOp>().empty(); };
  if (!loop || hasLoop(loop) || !load.getPages().empty()) return;
  const int64_t rowCount = tile::getRowCount(load), columnCount = tile::getColumnCount(load);
  const bool advancesByColumn =
      dependsOn(load.getIndices().back(), loop.getInductionVar(), loop.getBody());
  const Matrix next = context.builder.getSubmatrix(matrix, advancesByColumn ? 0 : rowCount,
                                                   advancesByColumn ? columnCount : 0);
  // A single row or column is left to the hardware prefetcher.
  if (rowCount == 1 || columnCount == 1) return;
  if (hasContiguousColumns(next))
    context.nextTiles.push_back({next, rowCount, columnCount});
  else if (hasContiguousColumns(next.transposed()))
    context.nextTiles.push_back({next.transposed(), columnCount, rowCount});
}

/// Returns whether `tile` is copied between `view` and its panels by columns, without a transpose.
bool isCopiedByColumns(Value tile, const Matrix& view) {
  return hasLanesAlongRows(tile::getRowCount(tile)) && !tile::elementOf(tile).isBF16() &&
         (tile::getColumnCount(tile) == 1 || hasContiguousColumns(view.transposed()));
}

/// Returns whether `op` writes a tile to memory, directly or through a single-input map.
bool isPassThrough(Operation* op) {
  return isWrite(op) || (isa<tile::MapOp>(op) && op->getNumOperands() == 1 &&
                         llvm::all_of(op->getUsers(), isWrite));
}

/// The layouts in which the users of a loaded tile read it.
struct LayoutRequirements {
  explicit LayoutRequirements(tile::LoadOp load) {
    const bool paired = tile::elementOf(load).isBF16();
    for (OpOperand& use : load->getUses()) {
      auto dot = dyn_cast<tile::DotOp>(use.getOwner());
      const bool isRhs = dot && use.getOperandNumber() == 1;
      if (isRhs && paired && !dot.getTransposed())
        needsRowPairs = true;
      else if (isRhs || isPassThrough(use.getOwner()) || isInAnyReduction(use.getOwner()) ||
               !hasLanesAlongRows(tile::getRowCount(load)))
        needsRowMajor = true;
      else
        needsPanels = true;
      isOnlyRhs &= isRhs;
      isStreamed &=
          isRhs ? !hasLanesAlongRows(tile::getRowCount(dot)) : isInAnyReduction(use.getOwner());
    }
  }

  bool needsRowMajor = false;
  bool needsPanels = false;
  bool needsRowPairs = false;
  bool isOnlyRhs = true;
  /// Each element is read so few times that a copy would cost more than it saves.
  bool isStreamed = true;
};

void writeTile(LoweringContext& context, Operation* op, Value tile, const TileRegion& region,
               WriteMode mode) {
  VectorEmitter& builder = context.builder;
  const Buffer panels = context.tiles[tile].panelMajor;
  if (!panels || !isCopiedByColumns(tile, region.matrix))
    return copyRegion(builder, getRowMajorBuffer(context, tile, op).matrix, region.matrix, region,
                      mode);
  builder.buildStridedLoop(panels.panelHeight, region.rowCount, [&](IntValue row) {
    const TileRegion panelRegion{builder.getSubmatrix(region.matrix, row, builder.i64(0)),
                                 (region.rowCount - row).min(panels.panelHeight),
                                 region.columnCount};
    copyRegion(builder, context.scratch.getSubmatrix(panels, row, builder.i64(0)).transposed(),
               panelRegion.matrix.transposed(), panelRegion.transposed(), mode);
  });
}

} // namespace

void lowerLoad(LoweringContext& context, tile::LoadOp load) {
  VectorEmitter& builder = context.builder;
  ScratchAllocator& scratch = context.scratch;
  const int64_t rowCount = tile::getRowCount(load), columnCount = tile::getColumnCount(load);
  Type element = tile::elementOf(load);
  Operation* until = findLastUse(load);
  const bool isPaged = !load.getPages().empty();
  TileRegion region = isPaged ? getPagedRegion(context, load, until)
                              : getRegion(context, load.getView(), load.getIndices(), load);
  if (!isPaged) region.skippedRows = countSkippedRows(context, load);
  LayoutRequirements requirements(load);
  IntValue isReadOnly = builder(
      arith::ConstantIntOp::create(builder, llvm::none_of(load.getView().getUsers(), isWrite), 1));
  TileBuffers& buffers = context.tiles[load];

  if (requirements.isStreamed) {
    Buffer fallback = scratch.allocateRowMajor(rowCount, columnCount, region.matrix.element, until);
    buffers.rowMajor = aliasOrCopy(builder, region, fallback, isReadOnly);
    return;
  }
  recordNextTile(context, load, region.matrix);
  if (requirements.needsRowPairs) {
    buffers.rowPairs =
        scratch.allocateRowMajor((rowCount + 1) / 2, columnCount, builder.getI32Type(), until);
    buffers.rowPairs.validRowCount = region.rowCount.ceilDiv(2);
    Buffer fallback = scratch.allocateRowMajor(roundUp(rowCount, 2), columnCount, element, load);
    packRowPairs(builder, aliasOrCopy(builder, region, fallback, isReadOnly), buffers.rowPairs);
  }
  const int64_t panelHeight = scratch.getPanelHeight(rowCount);
  if (requirements.needsPanels && !region.skippedRows && isCopiedByColumns(load, region.matrix)) {
    const Buffer transpose =
        scratch.allocateRowMajor(columnCount, roundUp(rowCount, panelHeight), element, until);
    copyAndPad(builder, region.transposed(), transpose, builder.i64(columnCount));
    buffers.panelMajor = scratch.asPanels(transpose.matrix, rowCount, columnCount);
    requirements.needsPanels = false;
  }
  if (!requirements.needsRowMajor && !requirements.needsPanels) return;

  const bool paired = element.isBF16();
  IntValue panelRows = context.getLiveRowCount(load).ceilDiv(panelHeight) * panelHeight;
  Buffer staged = scratch.allocateRowMajor(rowCount, roundUp(columnCount, paired ? 2 : 1), element,
                                           requirements.needsRowMajor ? until : load);
  if (requirements.isOnlyRhs && element == region.matrix.element && !isPaged) {
    // Rows whose stride is a multiple of this cause conflict misses in the L1 cache.
    constexpr int64_t kAliasingStride = 1024;
    IntValue avoidsCacheConflicts =
        builder.i64(0) < (region.matrix.rowStride & (kAliasingStride - 1));
    staged = aliasOrCopy(builder, region, staged, isReadOnly & avoidsCacheConflicts);
  } else {
    staged.validRowCount = region.rowCount;
    copyAndPad(builder, region, staged,
               requirements.needsRowMajor ? builder.i64(roundUp(rowCount, panelHeight))
                                          : panelRows);
  }
  if (paired) staged = asColumnPairs(builder, staged);
  if (requirements.needsRowMajor) buffers.rowMajor = staged;
  if (requirements.needsPanels) {
    buffers.panelMajor =
        scratch.allocatePanels(rowCount, staged.columnCount, staged.matrix.element, until);
    transpose(context, staged, buffers.panelMajor, panelRows);
  }
}

void lowerStore(LoweringContext& context, tile::StoreOp store) {
  Value tile = store.getValue();
  writeTile(context, store, tile, getRegion(context, store.getView(), store.getIndices(), tile),
            WriteMode::Replace);
}

void lowerAccumulate(LoweringContext& context, tile::AccumulateOp accumulate) {
  Value tile = accumulate.getValue();
  writeTile(context, accumulate, tile,
            getRegion(context, accumulate.getView(), accumulate.getIndices(), tile),
            WriteMode::Add);
}

Buffer getRowMajorBuffer(LoweringContext& context, Value tile, Operation* user) {
  const TileBuffers buffers = context.tiles.lookup(tile);
  if (buffers.rowMajor) return buffers.rowMajor;
  const Buffer& panels = buffers.panelMajor;
  Buffer rowMajorBuffer = context.scratch.allocateRowMajor(panels.rowCount, panels.columnCount,
                                                           panels.matrix.element, user);
  transpose(context, panels, rowMajorBuffer, context.getLiveRowCount(tile));
  return rowMajorBuffer;
}

Buffer getPanelBuffer(LoweringContext& context, Value tile, Operation* user) {
  const TileBuffers buffers = context.tiles.lookup(tile);
  if (buffers.panelMajor) return buffers.panelMajor;
  const Buffer& rowMajorBuffer = buffers.rowMajor;
  Buffer panels = context.scratch.allocatePanels(
      rowMajorBuffer.rowCount, rowMajorBuffer.columnCount, rowMajorBuffer.matrix.element, user);
  transpose(context, rowMajorBuffer, panels,
            context.getLiveRowCount(tile).ceilDiv(panels.panelHeight) * panels.panelHeight);
  return panels;
}

} // namespace attnc::cpu
