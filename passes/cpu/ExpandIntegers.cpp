// Rewrites the integer ops that could trap or produce poison, for example in a lane beyond the
// tile's bounds. Float-to-integer conversion saturates and maps NaN to 0, as on a GPU, and signed
// division wraps on overflow.

#include "ir/dialects/Tile.h"
#include "passes/cpu/FloatValue.h"
#include "passes/cpu/Passes.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

#include <cmath>

using namespace mlir;

namespace attnc::cpu {
namespace {

Value expandSaturatingConversion(arith::FPToSIOp op) {
  using enum arith::CmpFPredicate;
  IrBuilder builder(op);
  const FloatValue x(builder, op.getIn());
  const unsigned width = op.getType().getIntOrFloatBitWidth();
  const double limit = std::ldexp(1, static_cast<int>(width) - 1);
  const FloatValue clamped = x.clampMin(-limit).where(x.compare(OLT, limit), x.like(0));
  IntValue truncated = builder(arith::FPToSIOp::create(builder, op.getType(), clamped));
  return x.compare(OGE, limit).select(truncated.like(llvm::maxIntN(width)), truncated);
}

/// There is no vector integer division, but f64 division is exact enough for 32-bit operands.
IntValue buildQuotient(IrBuilder& builder, IntValue a, IntValue b, bool isSigned) {
  Type type = Value(a).getType(), f64Type = builder.getF64Type();
  if (!type.isInteger(32)) return isSigned ? builder(arith::DivSIOp::create(builder, a, b)) : a / b;
  if (isSigned)
    return builder(arith::FPToSIOp::create(
        builder, type,
        FloatValue(builder, arith::SIToFPOp::create(builder, f64Type, a)) /
            FloatValue(builder, arith::SIToFPOp::create(builder, f64Type, b))));
  return builder(arith::FPToUIOp::create(
      builder, type,
      FloatValue(builder, arith::UIToFPOp::create(builder, f64Type, a)) /
          FloatValue(builder, arith::UIToFPOp::create(builder, f64Type, b))));
}

void expandDivision(Operation* op) {
  const bool isSigned = isa<arith::DivSIOp, arith::RemSIOp>(op);
  const auto constantDivisor = getConstantIntValue(op->getOperand(1));
  if ((constantDivisor && *constantDivisor > 0) ||
      (!isSigned && !isa<tile::MapOp>(op->getParentOp())))
    return;

  IrBuilder builder(op);
  IntValue a = builder(op->getOperand(0)), b = builder(op->getOperand(1));
  IntValue quotient;
  if (isSigned) {
    IntValue isZeroOrMinusOne =
        builder(arith::CmpIOp::create(builder, arith::CmpIPredicate::ule, b + 1, b.like(1)));
    quotient = isZeroOrMinusOne.select(
        b.like(0) - a, buildQuotient(builder, a, isZeroOrMinusOne.select(b.like(1), b), true));
  } else {
    quotient =
        buildQuotient(builder, a, builder(arith::MaxUIOp::create(builder, b, b.like(1))), false);
  }
  replace(op, isa<arith::DivSIOp, arith::DivUIOp>(op) ? quotient : a - quotient * b);
}

} // namespace

LogicalResult expandIntegers(ModuleOp module, CpuLevel) {
  // Ops outside a grid are launch expressions, which the runtime evaluates.
  for (auto grid : collect<tile::GridOp>(module)) {
    for (auto conversion : collect<arith::FPToSIOp>(grid))
      replace(conversion, expandSaturatingConversion(conversion));
    grid.walk([](Operation* op) {
      if (isa<arith::DivSIOp, arith::DivUIOp, arith::RemSIOp, arith::RemUIOp>(op))
        expandDivision(op);
    });
  }
  return success();
}

} // namespace attnc::cpu
