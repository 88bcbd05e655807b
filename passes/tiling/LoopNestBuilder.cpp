#include "passes/tiling/LoopNestBuilder.h"

#include <numeric>

using namespace mlir;

namespace attnc {

using attn::getAxes;

//===--- Shapes ---===//

std::string LoopNestBuilder::filterChunkedAxes(StringRef candidateAxes) const {
  std::string chunkedAxes;
  llvm::copy_if(candidateAxes, std::back_inserter(chunkedAxes), [&](char axis) {
    return schedule.headDimTileSize && axes.getStaticSize(axis) > schedule.headDimTileSize;
  });
  return chunkedAxes;
}

int64_t LoopNestBuilder::getTileExtent(char axis, const LoopScope& scope) const {
  if (!axes.isTiled(axis)) return 1;
  // A reduction iteration keeps a tile of both operands live, so it uses half the tile size.
  if (!filterChunkedAxes(StringRef(&axis, 1)).empty())
    return StringRef(scope.reducedAxes).contains(axis) ? schedule.headDimTileSize / 2
                                                       : schedule.headDimTileSize;
  if (axes.getStaticSize(axis))
    return llvm::alignTo(axes.getStaticSize(axis), schedule.headDimAlignment);
  return axis == rowAxis ? schedule.blockM : schedule.blockN;
}

Orientation LoopNestBuilder::getOrientation(Value tensor) const {
  const std::string tiled = axes.filterTiledAxes(getAxes(tensor));
  Orientation orientation{tiled.size() > 1 ? tiled[0] : '\0', tiled.empty() ? '\0' : tiled.back()};
  if (rowAxis && orientation[1] == rowAxis) std::swap(orientation[0], orientation[1]);
  return orientation;
}

RankedTensorType LoopNestBuilder::getTileType(Value tensor, const LoopScope& scope) const {
  const auto [rows, columns] = getOrientation(tensor);
  return RankedTensorType::get({getTileExtent(rows, scope), getTileExtent(columns, scope)},
                               attn::elementOf(tensor));
}

//===--- Positions ---===//

IntValue LoopNestBuilder::getStart(char axis, const LoopScope& scope) {
  Value start = scope.starts.lookup(axis);
  return start ? builder(start) : builder.i32(0);
}

IntValue LoopNestBuilder::getLength(char axis, const LoopScope& scope) const {
  return scope.spans.contains(axis) ? scope.spans.at(axis).length : arguments.getSize(axis);
}

IntValue LoopNestBuilder::getElementIndex(char axis, Value tensor, const LoopScope& scope) {
  const IntValue start = getStart(axis, scope);
  if (!axes.isTiled(axis)) return start;
  return start +
         builder(tile::PositionOp::create(builder, getOrientation(tensor)[0] == axis ? 0 : 1));
}

LoopNestBuilder::Access LoopNestBuilder::buildAccess(const Storage& storage, Value tensor,
                                                     const LoopScope& scope, bool isWrite) {
  const Orientation orientation = getOrientation(tensor);
  const char packedAxis = arguments.getPackedAxis(storage.axes);
  attn::RaggedOp ragged = arguments.findRaggedOp(orientation[0]);
  // Memory past a sequence's length may hold NaN or infinity, which a zero weight does not cancel.
  const bool isClippedToLength =
      ragged && ragged.getLengths() && !isWrite && axes.getStaticSize(orientation[1]);
  const int pageSize = isClippedToLength ? ragged.getPageSize() : 0;
  const char clippedAxis =
      packedAxis || pageSize || !isClippedToLength ? packedAxis : orientation[0];

  Access access{pageSize ? arguments.buildPagedView(storage, orientation, pageSize)
                         : arguments.buildView(storage, orientation, clippedAxis)};
  for (char axis : storage.axes)
    if (!axes.isTiled(axis) && (axis != 'b' || !packedAxis))
      access.indices.push_back(getStart(axis, scope));
  IntValue shift = builder.i32(0);
  if (clippedAxis) {
    const Span& span = scope.spans.at(clippedAxis);
    const IntValue length = isWrite ? span.extent : span.length;
    access.indices.push_back(span.start + length);
    shift = arguments.getSize(clippedAxis) - length;
  }
  for (char axis : orientation)
    access.indices.push_back(axis == clippedAxis ? getStart(axis, scope) + shift
                                                 : getStart(axis, scope));
  if (auto prefix = arguments.findSkipPrefix(orientation[0]);
      prefix && !isWrite && !storage.temporary && axes.getStaticSize(orientation[1])) {
    IntValue first = builder(arguments.scalars.lookup(prefix.getCount()));
    if (const auto axis = prefix.getPlus()) first = first + getLength(axis->front(), scope);
    if (const auto axis = prefix.getMinus()) first = first - getLength(axis->front(), scope);
    access.firstRow = clippedAxis == orientation[0] ? first + shift : first;
  }
  if (pageSize) {
    const IntValue row = getStart('b', scope).toI64() * arguments.getI64Parameter("page_table.b");
    access.pages = {arguments.getI64Parameter("page_table") + row * sizeof(int32_t),
                    getLength(orientation[0], scope)};
    access.indices[0] = builder.i32(0);
  }
  return access;
}

void LoopNestBuilder::updateCoordinates(LoopScope& scope,
                                        const RaggedIndexing::Sequence& sequence) {
  scope.starts['b'] = sequence.batch;
  scope.spans = sequence.spans;
  scope.isValid = sequence.isValid;
}

void LoopNestBuilder::updateCoordinates(LoopScope& scope, char axis, IntValue index) {
  if (axis == 'b' && !arguments.getRaggedAxes().empty())
    return updateCoordinates(scope, sequences.getSequenceAtBatch(index));
  if (axis != kDiagonal) {
    const IntValue start = (index * getTileExtent(axis, scope)).named(Twine(axis) + "0");
    scope.starts[axis] = start;
    if (axis == rowAxis && scope.spans.contains(axis))
      scope.isIdle = getLength(axis, scope) - 1 < start;
    return;
  }
  // A work tile starts at the corner of its diagonal. `starts[kDiagonal]` is j - i.
  if (!scope.outer) {
    const IntValue lastRow = (getLength('i', scope).ceilDiv(schedule.blockM) - 1) * schedule.blockM;
    scope.starts[axis] = (index * schedule.blockN - lastRow).named("distance");
  }
  const IntValue diagonalOffset = getStart(axis, scope);
  const IntValue row = scope.outer ? (getDiagonalRowRange(scope)[0] + index) * schedule.blockM
                                   : (diagonalOffset * -1).max(0);
  scope.starts['i'] = row.named("i0");
  scope.starts['j'] = (row + diagonalOffset).named("j0");
}

/// Returns the range of row tiles that the work tile's diagonal crosses.
std::array<IntValue, 2> LoopNestBuilder::getDiagonalRowRange(const LoopScope& scope) {
  const IntValue diagonalOffset = getStart(kDiagonal, scope);
  const IntValue end = getLength('i', scope).min(getLength('j', scope) - diagonalOffset);
  return {(diagonalOffset * -1).max(0).ceilDiv(schedule.blockM),
          end.max(0).ceilDiv(schedule.blockM)};
}

//===--- Loops ---===//

IntValue LoopNestBuilder::getTileCount(char axis, const LoopScope& scope) {
  if (axis != kDiagonal) return arguments.getSize(axis).ceilDiv(getTileExtent(axis, scope));
  return (getTileCount('i', scope) - 1) * (schedule.blockM / schedule.blockN) +
         getTileCount('j', scope);
}

/// A trip count that varies by work tile is a minimum whose second operand is a launch-wide bound.
IntValue LoopNestBuilder::getTripCount(char axis, const LoopScope& scope) {
  if (axis == kDiagonal) {
    const auto [first, end] = getDiagonalRowRange(scope);
    return (end - first).max(0).min(getTileCount('i', scope));
  }
  if (!scope.spans.contains(axis)) return getTileCount(axis, scope);
  IntValue tripCount = getLength(axis, scope).ceilDiv(getTileExtent(axis, scope));
  if (scope.isIdle) tripCount = builder(scope.isIdle).select(builder.i32(0), tripCount);
  return tripCount.min(getTileCount(axis, scope));
}

ValueRange LoopNestBuilder::buildLoop(StringRef loopAxes, ValueRange initialValues,
                                      bool isSkippable, LoopScope& outer, LoopBody body) {
  const char axis = loopAxes.front();
  LoopScope scope{
      TileCoordinates(outer), &outer, {}, axis == kDiagonal ? "ij" : std::string(1, axis)};
  scope.reducedAxes += filterChunkedAxes(scope.axes);
  auto loop = builder.loop(builder.i32(0), getTripCount(axis, scope), initialValues,
                           [&](IntValue index, ValueRange accumulators) {
                             scope.loop = cast<scf::ForOp>(builder.getBlock()->getParentOp());
                             updateCoordinates(scope, axis, index);
                             if (loopAxes.size() == 1) return body(scope, accumulators);
                             return SmallVector<Value>(buildLoop(
                                 loopAxes.drop_front(), accumulators, isSkippable, scope, body));
                           });
  if (isSkippable && loopAxes.size() == 1) {
    loop->setAttr(tile::kSkippable, builder.getUnitAttr());
    if (axes.isTiled(scope.axes.front()))
      loop->setAttr(tile::kOutOfBoundsIsMasked, builder.getUnitAttr());
    if (arguments.getPackedAxis("b" + scope.axes))
      loop->setAttr(kPackedLoop, builder.getUnitAttr());
  }
  return loop.getResults();
}

void LoopNestBuilder::buildGrid(ValueRange extents, StringRef names,
                                function_ref<void(ValueRange)> body) {
  Block* block = builder.createBlock(&tile::GridOp::create(builder, extents, false).getRegion());
  for (char name : names)
    block->addArgument(builder.getI32Type(),
                       builder.named(name == kDiagonal ? Twine("diagonal") : Twine(name)));
  body(block->getArguments());
}

void LoopNestBuilder::buildPartitionedGrid(ValueRange extents, LoopScope& workTile,
                                           function_ref<void(ValueRange)> body) {
  const IntValue partitionCount = arguments.getSize(kPartitionAxis);
  IntValue count = builder.i32(1);
  for (Value extent : extents) count = count * builder(extent);
  buildGrid(Value(partitionCount), StringRef(&kPartitionAxis, 1), [&](ValueRange partition) {
    workTile.starts[kPartitionAxis] = partition[0];
    builder.loop(builder.i32(0), (count + partitionCount - 1) / partitionCount,
                 [&](IntValue iteration) {
                   const IntValue linearIndex = iteration * partitionCount + builder(partition[0]);
                   // Clamp the index even in idle iterations, since build-block-mask evaluates all
                   // of them.
                   IntValue remaining = linearIndex.min(count - 1);
                   SmallVector<Value> indices(extents.size());
                   for (size_t dim = extents.size(); dim-- > 0;) {
                     indices[dim] = remaining % builder(extents[dim]);
                     remaining = remaining / builder(extents[dim]);
                   }
                   builder.loop(builder.i32(0), (count - linearIndex).max(0).min(1),
                                [&](IntValue) { body(indices); });
                 });
  });
}

void LoopNestBuilder::forEachWorkTile(StringRef loopAxes, WorkDistribution distribution,
                                      function_ref<void(LoopScope&)> body) {
  // The tiles of a diagonal must start at multiples of their width.
  if (loopAxes.contains(kDiagonal)) schedule.blockN = std::gcd(schedule.blockM, schedule.blockN);
  const bool isSerial = distribution == WorkDistribution::SerialRows;
  const char lastAxis = loopAxes.contains(kDiagonal) ? kDiagonal : rowAxis;
  const bool isPacked =
      rowAxis && arguments.getPackedAxis(lastAxis == kDiagonal ? loopAxes.str() + rowAxis
                                                               : loopAxes.str()) == rowAxis;
  const std::string parallelAxes =
      isSerial ? loopAxes.drop_back().str() : attn::without(loopAxes, isPacked ? "b" : "");
  const char segmentAxis = !isPacked ? '\0' : isSerial ? 'b' : lastAxis;

  LoopScope workTile;
  RaggedIndexing::WorkTileNumbering numbering{{rowAxis}, schedule.blockM, builder.i32(1)};
  if (segmentAxis == kDiagonal) {
    // Rounding starts down and lengths up adds at most three diagonals per segment.
    numbering = arguments.findRaggedOp('j').getOffsets()
                    ? RaggedIndexing::WorkTileNumbering{"ij", schedule.blockN, builder.i32(3)}
                    : RaggedIndexing::WorkTileNumbering{"i", schedule.blockN,
                                                        getTileCount('j', workTile) + 3};
  }
  const auto extents = llvm::map_to_vector(parallelAxes, [&](char axis) -> Value {
    if (axis != segmentAxis) return getTileCount(axis, workTile);
    return isSerial ? sequences.getSegmentCount() : sequences.getWorkTileCount(numbering);
  });
  auto buildWorkTile = [&](ValueRange indices) {
    for (auto [axis, index] : llvm::zip(parallelAxes, indices)) {
      if (axis != segmentAxis) {
        updateCoordinates(workTile, axis, builder(index));
      } else if (isSerial) {
        updateCoordinates(workTile, sequences.getSequenceAtSegment(builder(index)));
      } else {
        const auto [segment, indexInSegment] = sequences.locateWorkTile(numbering, builder(index));
        updateCoordinates(workTile, sequences.getSequenceAtSegment(segment));
        updateCoordinates(workTile, axis, indexInSegment);
      }
    }
    if (!isSerial) return body(workTile);
    IntValue tileCount = getTileCount(rowAxis, workTile);
    if (isPacked)
      tileCount = workTile.spans[rowAxis].extent.ceilDiv(schedule.blockM).min(tileCount);
    builder.loop(builder.i32(0), tileCount, [&](IntValue index) {
      updateCoordinates(workTile, rowAxis, index);
      body(workTile);
    });
  };
  if (distribution == WorkDistribution::Partitioned)
    buildPartitionedGrid(extents, workTile, buildWorkTile);
  else
    buildGrid(extents, parallelAxes, buildWorkTile);
}

} // namespace attnc
