#include "passes/tiling/RaggedIndexing.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace attnc {

IntValue RaggedIndexing::getSegmentCount() { return arguments.getSize('b') + 2; }

IntValue RaggedIndexing::loadOffset(attn::RaggedOp axis, IntValue index) {
  return fetch(builder, arguments.getI64Parameter(*axis.getOffsets()), index, builder.getI32Type());
}

IntValue RaggedIndexing::isInRange(attn::RaggedOp axis, IntValue offset) {
  return offset.min(arguments.getSize(axis.getAxis()[0])).max(0).equals(offset);
}

IntValue RaggedIndexing::areOffsetsOrdered() {
  const Value flag = arguments.getOffsetsFlagAddress();
  if (!flag) return builder(arith::ConstantIntOp::create(builder, 1, 1));
  return fetch(builder, flag, builder.i32(0), builder.getI32Type()).equals(0).named("is_ordered");
}

/// The result never decreases with `index`, so the segments cover the axis without overlap. An
/// offset out of range is replaced by its predecessor. If the offsets are out of order, the first
/// sequence covers the whole axis.
IntValue RaggedIndexing::getValidatedOffset(attn::RaggedOp axis, IntValue index) {
  const IntValue loaded = loadOffset(axis, index), size = arguments.getSize(axis.getAxis()[0]);
  if (!arguments.getOffsetsFlagAddress()) return loaded.min(size).max(0);
  const IntValue isFirst = index.equals(0);
  const IntValue previous = loadOffset(axis, (index - 1).max(0));
  const IntValue substitute =
      isFirst.select(builder.i32(0), index.equals(arguments.getSize('b')).select(size, previous));
  return areOffsetsOrdered().select(isInRange(axis, loaded).select(loaded, substitute),
                                    isFirst.select(builder.i32(0), size));
}

IntValue RaggedIndexing::areOffsetsValid(attn::RaggedOp axis, IntValue batch) {
  return areOffsetsOrdered() & isInRange(axis, loadOffset(axis, batch)) &
         isInRange(axis, loadOffset(axis, batch + 1));
}

/// Whether the offset after `batch` is below the last one in range before it. Two consecutive
/// offsets out of range count too, since the comparison looks back only that far.
IntValue RaggedIndexing::isOutOfOrder(attn::RaggedOp axis, IntValue batch) {
  const IntValue start = loadOffset(axis, batch), end = loadOffset(axis, batch + 1);
  const IntValue previous = loadOffset(axis, (batch - 1).max(0));
  const IntValue isStartInRange = isInRange(axis, start);
  const IntValue lowerBound =
      isStartInRange.select(start, batch.equals(0).select(builder.i32(0), previous));
  return isInRange(axis, end).select(end < lowerBound, isStartInRange ^ -1);
}

void RaggedIndexing::emitOffsetsCheck(int rowCount) {
  constexpr int kColumnCount = 16;
  SmallVector<attn::RaggedOp> packedAxes;
  llvm::copy_if(arguments.getRaggedAxes(), std::back_inserter(packedAxes),
                [](attn::RaggedOp axis) { return axis.getOffsets().has_value(); });
  const IntValue sequenceCount = arguments.getSize('b');
  const int tileSize = rowCount * kColumnCount;
  const auto type = RankedTensorType::get({rowCount, kColumnCount}, builder.getI32Type());
  Block* workTile = builder.createBlock(
      &tile::GridOp::create(builder, ValueRange{Value(builder.i32(1))}, false).getRegion());
  workTile->addArgument(builder.getI32Type(), builder.named("work_tile"));

  auto checkTile = [&](IntValue tileIndex, ValueRange carried) {
    const IntValue first = tileIndex * tileSize;
    Value violations = tile::buildMap(
        builder, builder.named("is_out_of_order"), type, {}, [&](ValueRange) -> Value {
          const IntValue position = builder(tile::PositionOp::create(builder, 0)) * kColumnCount +
                                    builder(tile::PositionOp::create(builder, 1));
          const IntValue batch = (first + position).min(sequenceCount - 1);
          IntValue violation = builder.i32(0);
          for (attn::RaggedOp axis : packedAxes)
            violation = isOutOfOrder(axis, batch).select(builder.i32(1), violation);
          return violation;
        });
    return SmallVector<Value>{builder(tile::AnyOp::create(builder, violations))
                                  .select(builder.i32(1), builder(carried[0]))};
  };
  const IntValue zero = builder.i32(0);
  auto loop = builder.loop(zero, sequenceCount.ceilDiv(tileSize), Value(zero), checkTile);
  tile::StoreScalarOp::create(builder, loop.getResult(0), arguments.getOffsetsFlagAddress(), zero);
}

IntValue RaggedIndexing::getSegmentStart(attn::RaggedOp axis, IntValue segment) {
  const IntValue sequenceStart =
      getValidatedOffset(axis, (segment - 1).min(arguments.getSize('b')).max(0));
  const IntValue start =
      (segment < getSegmentCount()).select(sequenceStart, arguments.getSize(axis.getAxis()[0]));
  return segment.equals(0).select(builder.i32(0), start);
}

RaggedIndexing::Sequence
RaggedIndexing::buildSequence(IntValue batch,
                              function_ref<IntValue(attn::RaggedOp, int)> getBoundary) {
  Sequence sequence{batch, builder(arith::ConstantIntOp::create(builder, 1, 1))};
  for (attn::RaggedOp ragged : arguments.getRaggedAxes()) {
    const char axis = ragged.getAxis()[0];
    IntValue start = builder.i32(0), extent = arguments.getSize(axis);
    if (ragged.getOffsets()) {
      start = getBoundary(ragged, 0).named(Twine(axis) + "_start");
      extent = (getBoundary(ragged, 1) - start).max(0).named(Twine(axis) + "_extent");
      sequence.isValid = sequence.isValid & areOffsetsValid(ragged, batch);
    }
    IntValue length = extent;
    if (const auto key = ragged.getLengths()) {
      const IntValue loaded =
          fetch(builder, arguments.getI64Parameter(*key), batch, builder.getI32Type());
      length = loaded.min(extent).max(0);
      sequence.isValid = sequence.isValid & length.equals(loaded);
    }
    sequence.spans[axis] = {start, length, extent};
  }
  sequence.isValid = sequence.isValid.named("is_valid");
  for (attn::RaggedOp ragged : arguments.getRaggedAxes()) {
    if (!ragged.getOffsets() && !ragged.getLengths()) continue;
    IntValue& length = sequence.spans[ragged.getAxis()[0]].length;
    length = sequence.isValid.select(length, builder.i32(0)).named(ragged.getAxis() + "_length");
  }
  return sequence;
}

RaggedIndexing::Sequence RaggedIndexing::getSequenceAtBatch(IntValue batch) {
  return buildSequence(batch, [&](attn::RaggedOp axis, int delta) {
    return getValidatedOffset(axis, batch + delta);
  });
}

RaggedIndexing::Sequence RaggedIndexing::getSequenceAtSegment(IntValue segment) {
  const IntValue batch = (segment - 1).min(arguments.getSize('b') - 1).max(0).named("b");
  Sequence sequence = buildSequence(batch, [&](attn::RaggedOp axis, int delta) {
    return getSegmentStart(axis, segment + delta);
  });
  const IntValue isSequence = batch.equals(segment - 1);
  for (attn::RaggedOp ragged : arguments.getRaggedAxes()) {
    IntValue& length = sequence.spans[ragged.getAxis()[0]].length;
    length = isSequence.select(length, builder.i32(0)).named(ragged.getAxis() + "_length");
  }
  return sequence;
}

IntValue RaggedIndexing::getWorkTileCount(const WorkTileNumbering& numbering) {
  IntValue count = getSegmentCount() * numbering.extraTileCount;
  for (char axis : numbering.axes) count = count + arguments.getSize(axis) / numbering.tileSize;
  return count;
}

RaggedIndexing::WorkTileLocation RaggedIndexing::locateWorkTile(const WorkTileNumbering& numbering,
                                                                IntValue workTile) {
  auto getFirstWorkTile = [&](IntValue segment) {
    IntValue first = segment * numbering.extraTileCount;
    for (char axis : numbering.axes)
      first = first + getSegmentStart(arguments.findRaggedOp(axis), segment) / numbering.tileSize;
    return first;
  };
  // Binary search, from the most significant bit of the last segment index down.
  const IntValue last = getSegmentCount() - 1;
  const IntValue bitCount =
      builder.i32(32) - builder(math::CountLeadingZerosOp::create(builder, Value(last)));
  auto search = builder.loop(
      builder.i32(0), bitCount, Value(builder.i32(0)), [&](IntValue iteration, ValueRange carried) {
        const IntValue bit =
            builder(arith::ShLIOp::create(builder, builder.i32(1), bitCount - iteration - 1));
        const IntValue probe = (builder(carried[0]) + bit).min(last);
        return SmallVector<Value>{
            (workTile < getFirstWorkTile(probe)).select(builder(carried[0]), probe)};
      });
  const IntValue segment = builder(search.getResult(0)).named("segment");
  return {segment, workTile - getFirstWorkTile(segment)};
}

} // namespace attnc
