#include "ir/import/ImportFloatOps.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <cmath>

using namespace mlir;

namespace attnc {
namespace {

using arith::CmpFPredicate;
using arith::CmpIPredicate;

template <typename Op, typename... Arguments>
Value createOp(ProgramBuilder& builder, Arguments... arguments) {
  return Op::create(builder, arguments...);
}

/// The exact remainder, with either sign. `remf` is a library call or a loop, which a constant
/// divisor of 1, 2, 4, ... does not need: the quotient is then exact and cannot overflow.
Value buildExactRemainder(ProgramBuilder& builder, Value dividend, Value divisor) {
  auto constant = divisor.getDefiningOp<arith::ConstantFloatOp>();
  if (!constant || constant.value().getExactLog2() < 0)
    return createOp<arith::RemFOp>(builder, dividend, divisor);
  Value reciprocal = builder.buildFloat(std::ldexp(1, -constant.value().getExactLog2()));
  Value quotient =
      createOp<math::FloorOp>(builder, createOp<arith::MulFOp>(builder, dividend, reciprocal));
  return createOp<math::FmaOp>(builder, createOp<arith::NegFOp>(builder, quotient), divisor,
                               dividend);
}

Value markStraightThrough(ProgramBuilder& builder, Value selection) {
  selection.getDefiningOp()->setAttr(kStraightThrough, builder.getUnitAttr());
  return selection;
}

} // namespace

Value buildFloorRemainder(ProgramBuilder& builder, Value dividend, Value divisor) {
  Value remainder = buildExactRemainder(builder, dividend, divisor), zero = builder.buildFloat(0);
  const auto compareWithZero = [&](CmpFPredicate predicate, Value x) {
    return builder.createOrFold<arith::CmpFOp>(predicate, x, zero);
  };
  const auto select = [&](Value condition, Value trueValue, Value falseValue) {
    return builder.createOrFold<arith::SelectOp>(condition, trueValue, falseValue);
  };
  Value isDivisorNegative = compareWithZero(CmpFPredicate::OLT, divisor);
  Value hasOppositeSign = select(isDivisorNegative, compareWithZero(CmpFPredicate::OGT, remainder),
                                 compareWithZero(CmpFPredicate::OLT, remainder));
  Value result =
      select(hasOppositeSign, createOp<arith::AddFOp>(builder, remainder, divisor), remainder);
  Value signedZero = select(isDivisorNegative, builder.buildFloat(-0.0), zero);
  Value isNonzero = compareWithZero(CmpFPredicate::UNE, result);
  return markStraightThrough(builder,
                             createOp<arith::SelectOp>(builder, isNonzero, result, signedZero));
}

// Integer arithmetic on the bits gives the same result on every target, and needs no 16-bit type.
Value buildRoundToPrecision(ProgramBuilder& builder, Value x, int significandBits) {
  auto floatType = cast<FloatType>(x.getType());
  const unsigned width = floatType.getWidth();
  const int droppedBits = static_cast<int>(floatType.getFPMantissaWidth()) - significandBits;
  if (droppedBits == 0) return x;
  const int maxExponent = significandBits == 11 ? 15 : 127;

  const auto buildInteger = [&](int64_t value) { return builder.buildInteger(value, width); };
  const auto getBits = [&](Value value) {
    return builder.createOrFold<arith::BitcastOp>(builder.getIntegerType(width), value);
  };
  Value bits = getBits(x);
  Value magnitude = createOp<arith::AndIOp>(builder, bits, buildInteger(llvm::maxIntN(width)));
  // Adding the last kept bit and just under half of its unit rounds ties to even.
  Value lastKeptBit = createOp<arith::AndIOp>(
      builder, createOp<arith::ShRSIOp>(builder, magnitude, buildInteger(droppedBits)),
      buildInteger(1));
  Value increment = createOp<arith::AddIOp>(builder, lastKeptBit,
                                            buildInteger((int64_t{1} << (droppedBits - 1)) - 1));
  Value rounded =
      createOp<arith::AndIOp>(builder, createOp<arith::AddIOp>(builder, magnitude, increment),
                              buildInteger(-(int64_t{1} << droppedBits)));

  if (maxExponent < APFloat::semanticsMaxExponent(floatType.getFloatSemantics())) {
    const auto isBelow = [&](Value magnitudeBits, int exponent) {
      return createOp<arith::CmpIOp>(builder, CmpIPredicate::slt, magnitudeBits,
                                     getBits(builder.buildFloat(std::ldexp(1, exponent))));
    };
    rounded = createOp<arith::SelectOp>(builder, isBelow(rounded, maxExponent + 1), rounded,
                                        getBits(builder.buildFloat(INFINITY)));
    // The last bit of `offset` equals the smallest subnormal, so the addition rounds to a multiple
    // of it.
    Value offset = builder.buildFloat(std::ldexp(1, 1 - maxExponent + droppedBits));
    Value sum = createOp<arith::AddFOp>(
        builder, createOp<arith::BitcastOp>(builder, floatType, magnitude), offset);
    Value subnormal = getBits(createOp<arith::SubFOp>(builder, sum, offset));
    rounded =
        createOp<arith::SelectOp>(builder, isBelow(magnitude, 1 - maxExponent), subnormal, rounded);
  }
  Value sign = createOp<arith::XOrIOp>(builder, bits, magnitude);
  Value result = createOp<arith::BitcastOp>(builder, floatType,
                                            createOp<arith::OrIOp>(builder, rounded, sign));
  Value isNan = createOp<arith::CmpFOp>(builder, CmpFPredicate::UNE, x, x);
  return markStraightThrough(builder, createOp<arith::SelectOp>(builder, isNan, x, result));
}

} // namespace attnc
