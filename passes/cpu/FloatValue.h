#pragma once

#include "passes/utils/Builder.h"

#include "mlir/Dialect/Math/IR/Math.h"

namespace attnc::cpu {

/// An f32 or f64 scalar whose operators build ops at the builder's insertion point.
class FloatValue {
public:
  FloatValue(IrBuilder& builder, mlir::Value value) : builder(&builder), value(value) {}

  operator mlir::Value() const { return value; }
  mlir::FloatType getType() const { return llvm::cast<mlir::FloatType>(value.getType()); }
  int getFractionBits() const { return static_cast<int>(getType().getFPMantissaWidth()) - 1; }
  /// Returns the exponent of the smallest normal number.
  int getMinExponent() const {
    return llvm::APFloat::semanticsMinExponent(getType().getFloatSemantics());
  }

  /// A constant of this value's type.
  FloatValue like(double constant) const { return {*builder, builder->real(getType(), constant)}; }
  IntValue toBits() const {
    return (*builder)(mlir::arith::BitcastOp::create(
        *builder, builder->getIntegerType(getType().getWidth()), value));
  }
  /// Converts with `Op` to this value's type.
  template <typename Op> FloatValue convertFrom(mlir::Value other) const {
    return {*builder, Op::create(*builder, getType(), other)};
  }

  FloatValue operator+(FloatValue other) const { return applyBinary<mlir::arith::AddFOp>(other); }
  FloatValue operator-(FloatValue other) const { return applyBinary<mlir::arith::SubFOp>(other); }
  FloatValue operator*(FloatValue other) const { return applyBinary<mlir::arith::MulFOp>(other); }
  FloatValue operator/(FloatValue other) const { return applyBinary<mlir::arith::DivFOp>(other); }
  FloatValue operator+(double other) const { return *this + like(other); }
  FloatValue operator-(double other) const { return *this - like(other); }
  FloatValue operator*(double other) const { return *this * like(other); }
  /// Returns this * multiplier + addend, fused or unfused.
  FloatValue multiplyAdd(FloatValue multiplier, FloatValue addend) const {
    return {*builder, mlir::math::FmaOp::create(*builder, value, multiplier, addend)};
  }

  IntValue compare(mlir::arith::CmpFPredicate predicate, double bound) const {
    return (*builder)(mlir::arith::CmpFOp::create(*builder, predicate, value, like(bound)));
  }
  FloatValue where(mlir::Value condition, FloatValue otherwise) const {
    return {*builder, mlir::arith::SelectOp::create(*builder, condition, value, otherwise)};
  }
  /// Each compiles to one instruction and propagates NaN.
  FloatValue clampMin(double bound) const {
    return applyBound(mlir::arith::CmpFPredicate::OGT, bound);
  }
  FloatValue clampMax(double bound) const {
    return applyBound(mlir::arith::CmpFPredicate::OLT, bound);
  }

  /// Horner's method. `coefficients` are ordered by increasing degree.
  FloatValue evaluatePolynomial(llvm::ArrayRef<double> coefficients) const {
    FloatValue sum = like(coefficients.back());
    for (const double coefficient : llvm::reverse(coefficients.drop_back()))
      sum = sum.multiplyAdd(*this, like(coefficient));
    return sum;
  }

private:
  template <typename Op> FloatValue applyBinary(FloatValue other) const {
    return {*builder, Op::create(*builder, value, other)};
  }
  FloatValue applyBound(mlir::arith::CmpFPredicate predicate, double bound) const {
    const FloatValue limit = like(bound);
    return limit.where(mlir::arith::CmpFOp::create(*builder, predicate, limit, value), *this);
  }

  IrBuilder* builder;
  mlir::Value value;
};

} // namespace attnc::cpu
