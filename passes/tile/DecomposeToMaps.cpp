// Decomposes `tile.mask`, `tile.exp` and `tile.normalize` into maps, after the last pass that
// matches on these ops.

#include "ir/dialects/Tile.h"
#include "passes/utils/Builder.h"
#include "passes/utils/Passes.h"

#include "mlir/Dialect/Math/IR/Math.h"

#include <cmath>

using namespace mlir;

namespace attnc {
namespace {

/// Builds a map with the shape and element type of `inputs[0]`.
Value buildMapLike(IrBuilder& builder, Location location, ValueRange inputs,
                   function_ref<Value(ValueRange)> body) {
  return tile::buildMap(builder, location, inputs[0].getType(), inputs, body);
}

Value buildNonPositiveExp2(IrBuilder& builder, Value exponent) {
  auto power = math::Exp2Op::create(builder, exponent);
  power->setAttr("tile.nonpositive", builder.getUnitAttr());
  return power;
}

Value decompose(tile::MaskOp mask, IrBuilder& builder) {
  if (mask.getImplied()) return mask.getValue();
  Value minusInfinity = builder.real(tile::elementOf(mask), -INFINITY);
  return buildMapLike(builder, mask.getLoc(), mask.getOperands(), [&](ValueRange x) -> Value {
    Value keep = tile::inlineScalarRegion(builder, *mask.getBody(), x.drop_front());
    return arith::SelectOp::create(builder, keep, x[0], minusInfinity);
  });
}

/// If k = `log2Base` is a power of two, k * shift is exact, so fma(x, k, -k * shift) is exactly 0
/// at the maximum. Where k * shift could overflow, k is replaced by 1: adjacent floats of that
/// magnitude are so far apart that every other exponential underflows to 0 with either k.
Value decomposeWithFma(tile::ExpOp exp, double log2Base, IrBuilder& builder) {
  Type computeType = tile::elementOf(exp);
  Value threshold = builder.real(computeType, 0x1p100), one = builder.real(computeType, 1),
        k = builder.real(computeType, log2Base);
  Value slope =
      buildMapLike(builder, builder.named("slope"), exp.getShift(), [&](ValueRange x) -> Value {
        Value magnitude = math::AbsFOp::create(builder, x[0]);
        Value exceedsThreshold =
            arith::CmpFOp::create(builder, arith::CmpFPredicate::OGT, magnitude, threshold);
        return arith::SelectOp::create(builder, exceedsThreshold, one, k);
      });
  Value offset = buildMapLike(
      builder, builder.named("offset"), {exp.getShift(), slope}, [&](ValueRange x) -> Value {
        return arith::MulFOp::create(builder, arith::NegFOp::create(builder, x[0]), x[1]);
      });
  return buildMapLike(builder, exp.getLoc(), {exp.getValue(), slope, offset}, [&](ValueRange x) {
    return buildNonPositiveExp2(builder, math::FmaOp::create(builder, x[0], x[1], x[2]));
  });
}

Value decompose(tile::ExpOp exp, IrBuilder& builder) {
  const double log2Base = exp.getLog2Base().convertToDouble();
  if (exp.getLog2Base().getExactLog2() >= 0 && tile::getColumnCount(exp) > 1)
    return decomposeWithFma(exp, log2Base, builder);
  Value k = builder.real(tile::elementOf(exp), log2Base);
  return buildMapLike(builder, exp.getLoc(), exp.getOperands(), [&](ValueRange x) {
    Value difference = arith::SubFOp::create(builder, x[0], x[1]);
    return buildNonPositiveExp2(builder, arith::MulFOp::create(builder, difference, k));
  });
}

Value decompose(tile::NormalizeOp normalize, IrBuilder& builder) {
  Value zero = builder.real(tile::elementOf(normalize), 0);
  Value one = builder.real(tile::elementOf(normalize), 1);
  Value reciprocal = buildMapLike(
      builder, builder.named("inverse"), normalize.getTotal(),
      [&](ValueRange x) -> Value { return arith::DivFOp::create(builder, one, x[0]); });
  return buildMapLike(
      builder, normalize.getLoc(), {normalize.getValue(), normalize.getTotal(), reciprocal},
      [&](ValueRange x) -> Value {
        Value isEmpty = arith::CmpFOp::create(builder, arith::CmpFPredicate::OEQ, x[1], zero);
        Value quotient = arith::MulFOp::create(builder, x[0], x[2]);
        return arith::SelectOp::create(builder, isEmpty, zero, quotient);
      });
}

template <typename Op> void decomposeAll(ModuleOp module) {
  for (Op op : collect<Op>(module)) {
    IrBuilder builder(op);
    op.replaceAllUsesWith(decompose(op, builder));
    op.erase();
  }
}

} // namespace

LogicalResult decomposeToMaps(ModuleOp module, const Schedule&) {
  decomposeAll<tile::MaskOp>(module);
  decomposeAll<tile::ExpOp>(module);
  decomposeAll<tile::NormalizeOp>(module);
  return success();
}

} // namespace attnc
