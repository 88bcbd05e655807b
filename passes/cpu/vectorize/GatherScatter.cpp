#include "passes/cpu/vectorize/GatherScatter.h"

#include "passes/cpu/Passes.h"
#include "passes/cpu/vectorize/LoadStore.h"

using namespace mlir;

namespace attnc::cpu {
namespace {

Matrix getElementView(VectorEmitter& builder, Value base, Type element, Value offset) {
  const Matrix array{builder.toPointer(base), element, builder.i64(0),
                     builder.i64(getByteWidth(element))};
  return builder.getSubmatrix(array, builder.i64(0), builder(offset).toI64());
}

} // namespace

Value gather(LoweringContext& context, tile::LoadScalarOp fetch, Value offsets, Value count) {
  VectorEmitter& builder = context.builder;
  Type element = fetch.getStored(), stored = getStorageType(element);
  IntValue base = builder.toPointer(context.getScalar(fetch.getBase()));
  Value addresses = LLVM::GEPOp::create(builder, builder.getVectorType(Value(base).getType()),
                                        stored, Value(base), ValueRange{offsets});
  Value gathered = LLVM::masked_gather::create(
      builder, builder.getVectorType(stored), addresses,
      builder(builder.buildLaneIndices()) < builder(builder.splat(count)),
      ValueRange{buildConstant(builder, builder.getVectorType(stored), 0)},
      builder.getI32IntegerAttr(static_cast<int32_t>(getByteWidth(element))));
  return builder.convert(
      builder.createOrFold<arith::BitcastOp>(builder.getVectorType(element), gathered),
      fetch.getType());
}

void lowerScatterAdd(LoweringContext& context, tile::ScatterAddOp scatter) {
  VectorEmitter& builder = context.builder;
  const int64_t rowCount = tile::getRowCount(scatter.getValue());
  const int64_t columnCount = tile::getColumnCount(scatter.getValue());
  const bool lanesAlongRows = hasLanesAlongRows(rowCount);
  const auto getDefaultBuffer = [&](Value tile) {
    return lanesAlongRows ? getPanelBuffer(context, tile, scatter)
                          : getRowMajorBuffer(context, tile, scatter);
  };
  const Buffer values = getDefaultBuffer(scatter.getValue()),
               offsets = getDefaultBuffer(scatter.getOffsets());
  Type floatType = values.matrix.element;

  // Adds the `count` consecutive elements of one vector, skipping zeros.
  const auto addVector = [&](IntValue row, IntValue column, IntValue count) {
    const auto getVectorView = [&](const Buffer& buffer) {
      const Matrix start = context.scratch.getUnalignedSubmatrix(buffer, row, column);
      return lanesAlongRows ? start.transposed() : start;
    };
    const Matrix addends = getVectorView(values), indices = getVectorView(offsets);
    const auto addElement = [&](IntValue lane) {
      Value addend = builder.read(builder.getSubmatrix(addends, builder.i64(0), lane), floatType);
      builder.when(
          arith::CmpFOp::create(builder, arith::CmpFPredicate::UNE, addend,
                                builder.real(floatType, 0)),
          [&] {
            Value offset =
                builder.read(builder.getSubmatrix(indices, builder.i64(0), lane), indices.element);
            const Matrix destination =
                getElementView(builder, context.getScalar(scatter.getBase()), floatType, offset);
            builder.write(destination, arith::AddFOp::create(
                                           builder, builder.read(destination, floatType), addend));
          });
    };
    builder.when(builder.isAnyBitSet(builder.readLanes(addends, builder.laneCount)),
                 [&] { builder.buildStridedLoop(1, count, addElement); });
  };
  builder.buildStridedLoop(
      lanesAlongRows ? builder.laneCount : 1, builder.i64(rowCount), [&](IntValue row) {
        builder.buildStridedLoop(
            lanesAlongRows ? 1 : builder.laneCount, builder.i64(columnCount), [&](IntValue column) {
              IntValue remaining =
                  lanesAlongRows ? builder.i64(rowCount) - row : builder.i64(columnCount) - column;
              addVector(row, column, remaining.min(builder.laneCount));
            });
      });
}

void lowerScalarAccesses(VectorEmitter& builder, Operation* root) {
  for (auto fetch : collect<tile::LoadScalarOp>(root)) {
    builder.setInsertionPoint(fetch);
    const Matrix source =
        getElementView(builder, fetch.getBase(), fetch.getStored(), fetch.getOffset());
    replace(fetch, builder.convert(builder.read(source, source.element), fetch.getType()));
  }
  for (auto put : collect<tile::StoreScalarOp>(root)) {
    builder.setInsertionPoint(put);
    Value value = put.getValue();
    builder.write(getElementView(builder, put.getBase(), value.getType(), put.getOffset()), value);
    put.erase();
  }
}

} // namespace attnc::cpu
