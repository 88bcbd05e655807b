#include "passes/sparsity/EvaluateMaskTiles.h"

#include "mlir/Transforms/RegionUtils.h"

#include <cmath>

using namespace mlir;

namespace attnc {
namespace {

Value isZero(IrBuilder& builder, Value value) {
  return arith::CmpFOp::create(builder, arith::CmpFPredicate::OEQ, value,
                               builder.real(value.getType(), 0));
}

IntValue buildNot(IntValue condition) { return condition ^ -1; }

/// Whether any element of a tile is kept (if `kept`) or masked out (otherwise). Elements past the
/// end of a mask tensor are ignored.
IntValue buildAnyElement(IrBuilder& builder, SliceCloner& cloner, const Dependencies& dependencies,
                         ArrayRef<tile::MaskOp> masks, bool kept) {
  SmallVector<Value> inputs;
  SmallVector<int64_t> shape(tile::MaskOp(masks.front()).getType().getShape());
  SetVector<Value> used;
  for (tile::MaskOp mask : masks) {
    for (Value input : mask.getInputs()) inputs.push_back(cloner(input));
    getUsedValuesDefinedAbove(mask.getRegion(), used);
  }
  for (int dim : {0, 1})
    if (!dependencies.variesAlong[dim] &&
        llvm::all_of(inputs, [&](Value input) { return tile::typeOf(input).getDimSize(dim) == 1; }))
      shape[dim] = 1;
  IRMapping mapping;
  for (Value scalar : used) mapping.map(scalar, cloner(scalar));
  SmallVector<std::pair<int, IntValue>> limits;
  for (tile::LoadOp load : dependencies.loads)
    for (int dim : {0, 1}) {
      auto getTileDim = [&](ValueRange values) {
        return cloner.cloneInteger(values[values.size() - 2 + dim]);
      };
      const IntValue size = getTileDim(load.getView().getDefiningOp<tile::ViewOp>().getSizes());
      if (load.getType().getDimSize(dim) > 1)
        limits.emplace_back(dim, size - getTileDim(load.getIndices()));
    }

  auto type = RankedTensorType::get(shape, builder.getI32Type());
  Value matches = tile::buildMap(
      builder, builder.named(kept ? "kept" : "dropped"), type, inputs, [&](ValueRange x) {
        IntValue isMatch = builder(arith::ConstantIntOp::create(builder, 1, 1));
        for (tile::MaskOp mask : masks) {
          const ValueRange maskInputs = x.take_front(mask.getInputs().size());
          x = x.drop_front(maskInputs.size());
          isMatch = isMatch & builder(mask.getImplied() && !kept
                                          ? isZero(builder, maskInputs[0])
                                          : tile::inlineScalarRegion(builder, *mask.getBody(),
                                                                     maskInputs, nullptr, mapping));
        }
        if (!kept) isMatch = buildNot(isMatch);
        for (auto [dim, limit] : limits)
          isMatch = isMatch & (builder(tile::PositionOp::create(builder, dim)) < limit);
        return Value(isMatch.select(builder.i32(1), builder.i32(0)));
      });
  return builder(tile::AnyOp::create(builder, matches));
}

/// Whether the first element of `mask`'s bias is neither 0 nor -inf. That indicates a learned bias,
/// which has no tiles to skip and so is not scanned.
IntValue startsWithFiniteBias(IrBuilder& builder, SliceCloner cloner, tile::MaskOp mask) {
  auto load = mask.getInputs()[0].getDefiningOp<tile::LoadOp>();
  const auto indices = llvm::map_to_vector(load.getIndices(), [&](Value x) { return cloner(x); });
  Value first =
      tile::LoadOp::create(builder, load.getType().clone({1, 1}), cloner(load.getView()), indices);
  auto type = tile::typeOf(first).clone(builder.getI32Type());
  Value isBias =
      tile::buildMap(builder, builder.named("is_bias"), type, first, [&](ValueRange x) -> Value {
        const IntValue isKept = builder(arith::CmpFOp::create(
            builder, arith::CmpFPredicate::UNE, x[0], builder.real(x[0].getType(), -INFINITY)));
        return (isKept & buildNot(builder(isZero(builder, x[0]))))
            .select(builder.i32(1), builder.i32(0));
      });
  return builder(tile::AnyOp::create(builder, isBias));
}

} // namespace

Interval evaluateMaskTiles(IrBuilder& builder, const SliceCloner& cloner, scf::ForOp loop,
                           ArrayRef<tile::MaskOp> masks, IntValue first, IntValue count) {
  const Dependencies dependencies(
      loop, llvm::map_to_vector(masks, [](Operation* x) { return getYieldedValue(x); }));
  SmallVector<Value> initialValues{builder.i64(1), builder.i64(0)};
  if (tile::MaskOp mask = masks.front(); masks.size() == 1 && mask.getImplied()) {
    const IntValue isBias =
        startsWithFiniteBias(builder, cloner.withMapping(loop.getInductionVar(), first), mask);
    initialValues = {extendToI64(builder, isBias) ^ 1, extendToI64(builder, isBias)};
    count = isBias.select(builder.i32(0), count);
  }
  auto scanLoop =
      builder.loop(builder.i32(0), count, initialValues, [&](IntValue n, ValueRange carried) {
        SliceCloner tile = cloner.withMapping(loop.getInductionVar(), first + n);
        const IntValue isMasked =
            extendToI64(builder, buildAnyElement(builder, tile, dependencies, masks, false));
        const IntValue isKept =
            extendToI64(builder, buildAnyElement(builder, tile, dependencies, masks, true));
        return SmallVector<Value>{builder(carried[0]).min(isMasked ^ 1),
                                  builder(carried[1]).max(isKept)};
      });
  return {builder(scanLoop.getResult(0)), builder(scanLoop.getResult(1))};
}

} // namespace attnc
