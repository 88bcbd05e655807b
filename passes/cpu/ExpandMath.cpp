// Replaces exponentials, logarithms and tanh, which LLVM would turn into a library call for each
// lane, with arithmetic. Nothing here needs a fused multiply-add to be accurate.

#include "passes/cpu/FloatValue.h"
#include "passes/cpu/Passes.h"

#include <cmath>
#include <numbers>

using namespace mlir;

namespace attnc::cpu {
namespace {

using enum arith::CmpFPredicate;
using std::numbers::ln2;
using std::numbers::log2e;

/// Rounds `x`, whose magnitude must be small, to the nearest integer `n`.
struct Rounded {
  /// Adding `magicNumber` leaves the biased exponent of 2^(n + shift) in the low bits of `sum`.
  explicit Rounded(FloatValue x, int shift = 0)
      : magicNumber(std::ldexp(1.5, x.getFractionBits()) + 1 - x.getMinExponent() + shift),
        sum(x + magicNumber), n(sum - magicNumber) {}

  /// Returns 2^(n + shift) if that is a normal number, and 0 for the next smaller n.
  FloatValue buildPowerOfTwo() const {
    return sum.convertFrom<arith::BitcastOp>(sum.toBits() * (int64_t{1} << sum.getFractionBits()));
  }

  double magicNumber;
  FloatValue sum;
  FloatValue n;
};

/// Returns polynomial coefficients that approximate (2^f - 1) / f on [-1/2, 1/2].
SmallVector<double> getExp2Coefficients(FloatType floatType) {
  // A Chebyshev fit, with a relative error below 3e-8.
  if (floatType.isF32())
    return {0.693147188, 0.240226508, 0.0555035711, 0.00961808256, 0.00133908634, 0.000154531629};
  SmallVector<double> taylor{ln2};
  for (int degree = 2; degree <= 13; ++degree) taylor.push_back(taylor.back() * ln2 / degree);
  return taylor;
}

/// The softmax exponential: 2^x = 2^(n - 1) * p(x - n), where p(f) ~ 2 * 2^f. p is in [1.4, 2.9],
/// so the result is never subnormal: it is exactly 0 once n reaches the minimum exponent, as it
/// does for -inf. p(0) is exactly 2, and p propagates NaN.
FloatValue buildExp2OfNonPositive(FloatValue exponent) {
  // A minimax fit of one degree less, with a relative error below 1e-7.
  SmallVector<double> coefficients{0.693146978, 0.240222421, 0.0555073375, 0.00967151297,
                                   0.00132647274};
  if (!exponent.getType().isF32()) coefficients = getExp2Coefficients(exponent.getType());
  coefficients.insert(coefficients.begin(), 1);
  for (double& coefficient : coefficients) coefficient *= 2;

  const FloatValue x = exponent.clampMin(exponent.getMinExponent());
  const Rounded rounded(x, -1);
  const FloatValue p = (x - rounded.n).evaluatePolynomial(coefficients);
  return p * rounded.buildPowerOfTwo();
}

/// Builds 2^(n + f). Scales in two steps, so that overflow and underflow are correct.
FloatValue buildExp2FromParts(FloatValue n, FloatValue f) {
  const FloatValue fractionPower =
      f.evaluatePolynomial(getExp2Coefficients(f.getType())).multiplyAdd(f, f.like(1));
  const Rounded half(n * 0.5);
  return fractionPower * half.buildPowerOfTwo() * Rounded(n - half.n).buildPowerOfTwo();
}

/// Clamps `x` to bounds at which (2^log2Base)^x is already 0 or infinite.
FloatValue clampExponent(FloatValue x, double log2Base) {
  const double bound = (x.getFractionBits() + 4 - x.getMinExponent()) / log2Base;
  return x.clampMin(-bound).clampMax(bound);
}

FloatValue buildExp2(FloatValue exponent) {
  const FloatValue x = clampExponent(exponent, 1), n = Rounded(x).n;
  return buildExp2FromParts(n, x - n);
}

FloatValue buildExp(FloatValue exponent) {
  // Cody-Waite range reduction: kLn2High has so few bits that kLn2High * n is exact.
  constexpr double kLn2High = 0x1.62ep-1, kLn2Low = 3.1946184945309417232e-5;
  const FloatValue x = clampExponent(exponent, log2e), n = Rounded(x * log2e).n;
  const FloatValue reduced = n.multiplyAdd(x.like(-kLn2High), x);
  return buildExp2FromParts(n, n.multiplyAdd(x.like(-kLn2Low), reduced) * log2e);
}

/// tanh x = e / (e + 2), where e = exp(2x) - 1 = 2^n * (2^f - 1) - (1 - 2^n).
FloatValue buildTanh(FloatValue x) {
  // Beyond `bound`, the additions round so that the result is exactly 1 or -1.
  const double bound = x.getFractionBits() + 4;
  const FloatValue y = (x * (2 * log2e)).clampMin(-bound).clampMax(bound);
  const Rounded rounded(y);
  const FloatValue f = y - rounded.n, scale = rounded.buildPowerOfTwo();
  const FloatValue slope = f.evaluatePolynomial(getExp2Coefficients(f.getType()));
  const FloatValue e = slope.multiplyAdd(scale * f, (x.like(1) - scale) * -1);
  return e / (e + 2);
}

/// Builds `scale` * log2(x), using log2(2^n * m) = n + 2 / ln 2 * atanh((m - 1) / (m + 1)), where m
/// is in [1/sqrt 2, sqrt 2).
FloatValue buildLog(IrBuilder& builder, FloatValue x, double scale) {
  // Small arguments are scaled up, so that none is subnormal.
  constexpr double kSubnormalScale = 0x1p64;
  IntValue isSmall = x.compare(OLT, 1 / kSubnormalScale);
  IntValue bits = (x * x.like(kSubnormalScale).where(isSmall, x.like(1))).toBits();
  IntValue n = builder(arith::ShRSIOp::create(
      builder, bits - x.like(1 / std::numbers::sqrt2).toBits(), bits.like(x.getFractionBits())));
  const FloatValue m =
      x.convertFrom<arith::BitcastOp>(bits - n * (int64_t{1} << x.getFractionBits()));
  const FloatValue exponent =
      x.convertFrom<arith::SIToFPOp>(n) - x.like(64).where(isSmall, x.like(0));

  SmallVector<double> series;
  for (int power = 1; power <= (x.getType().isF32() ? 9 : 21); power += 2)
    series.push_back(2 * scale / ln2 / power);
  const FloatValue z = (m - 1) / (m + 1);
  const FloatValue finite = (z * z).evaluatePolynomial(series).multiplyAdd(z, exponent * scale);
  return x.where(x.compare(OEQ, INFINITY), finite)
      .where(x.compare(OGT, 0), x.like(-INFINITY).where(x.compare(OEQ, 0), x.like(NAN)));
}

std::optional<FloatValue> expandMathOp(Operation* op, IrBuilder& builder) {
  const FloatValue x(builder, op->getOperand(0));
  if (isa<math::Exp2Op>(op))
    return op->hasAttr("tile.nonpositive") ? buildExp2OfNonPositive(x) : buildExp2(x);
  if (isa<math::ExpOp>(op)) return buildExp(x);
  if (isa<math::TanhOp>(op)) return buildTanh(x);
  if (isa<math::Log2Op>(op)) return buildLog(builder, x, 1);
  if (isa<math::LogOp>(op)) return buildLog(builder, x, ln2);
  return std::nullopt;
}

} // namespace

LogicalResult expandMath(ModuleOp module, CpuLevel) {
  module.walk([](Operation* op) {
    if (!isa<math::MathDialect>(op->getDialect())) return;
    IrBuilder builder(op);
    if (const auto expanded = expandMathOp(op, builder)) replace(op, *expanded);
  });
  return success();
}

} // namespace attnc::cpu
