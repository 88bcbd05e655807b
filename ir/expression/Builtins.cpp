// The built-in functions. Those without an `Expression::Op` are expanded so that neither branch of
// a select overflows, because 0 times an infinite derivative would be NaN.
#include "ir/expression/TypedValue.h"

#include <array>
#include <numbers>
#include <numeric>

namespace attnc::parsing {
namespace {

TypedValue convertToFloat(const TypedValue& x) { return convert(x, Type::Real); }
TypedValue abs(const TypedValue& x) { return buildArithmeticOp(Op::Abs, {x}); }
TypedValue exp(const TypedValue& x) { return buildFloatOp(Op::Exp, {x}); }
TypedValue log(const TypedValue& x) { return buildFloatOp(Op::Log, {x}); }
TypedValue ceil(const TypedValue& x) {
  return x->type == Type::Real ? -floor(-x) : convert(x, Type::IntValue);
}
TypedValue trunc(const TypedValue& x) { return select(x < 0, ceil(x), floor(x)); }
TypedValue sign(const TypedValue& x) {
  return select(0 < x, 1, select(x < 0, -1, convert(0, x->type)));
}
TypedValue rsqrt(const TypedValue& x) { return 1 / buildFloatOp(Op::Sqrt, {x}); }
TypedValue log10(const TypedValue& x) { return log(x) * std::numbers::log10e; }
TypedValue tan(const TypedValue& x) {
  return buildFloatOp(Op::Sin, {x}) / buildFloatOp(Op::Cos, {x});
}
TypedValue isNan(const TypedValue& x) { return compare(Op::NotEqual, x, x); }

/// Rounds to nearest, with ties to even.
TypedValue round(const TypedValue& x) {
  TypedValue floored = floor(x);
  if (x->type != Type::Real) return floored;
  const TypedValue fraction = x - floored;
  return floored + select(compare(Op::Equal, fraction, 0.5), 0 < floored % 2, 0.5 < fraction);
}

TypedValue relu(const TypedValue& x) {
  // The derivative at 0 is 0, and NaN propagates.
  return x->type == Type::Real ? select(compare(Op::LessEqual, x, 0), 0, x)
                               : buildArithmeticOp(Op::Max, {x, 0});
}

/// Compensates for the rounding error of 1 + x.
TypedValue log1p(const TypedValue& x) {
  const TypedValue small = select(abs(x) < 0.5, convertToFloat(x), 0);
  const TypedValue rounded = 1 + small;
  return log(1.0 + x) + (small - (rounded - 1)) / rounded;
}

TypedValue expm1(const TypedValue& x) {
  const TypedValue isSmall = abs(x) < 0.5;
  const TypedValue half = buildFloatOp(Op::Tanh, {select(isSmall, x, 0) * 0.5});
  return select(isSmall, 2 * half / (1 - half), exp(x) - 1);
}

/// exp(-|x|), with the right-hand derivative at 0.
TypedValue expNegativeAbs(const TypedValue& x) { return exp(select(x < 0, x, -x)); }
TypedValue sigmoid(const TypedValue& x) {
  return select(x < 0, expNegativeAbs(x), 1) / (1 + expNegativeAbs(x));
}
TypedValue softplus(const TypedValue& x) { return select(x < 0, 0, x) + log1p(expNegativeAbs(x)); }

using Arguments = std::span<const TypedValue>;

template <TypedValue (*Body)(const TypedValue&)> TypedValue applyUnary(Arguments x) {
  return Body(x[0]);
}
template <Op Opcode> TypedValue applyFloatOp(Arguments x) { return buildFloatOp(Opcode, {x[0]}); }
template <Type To> TypedValue cast(Arguments x) { return convert(x[0], To); }

/// On a quotient that has already been floored, these would silently do nothing.
template <TypedValue (*Body)(const TypedValue&)> TypedValue roundToInteger(Arguments x) {
  rejectIntegerDivision(x[0], "is rounded");
  return Body(x[0]);
}

template <int SignificandBits> TypedValue roundToPrecision(Arguments x) {
  return {Op::Convert, Type::Real, {convertToFloat(x[0])}, SignificandBits};
}

TypedValue divide(Arguments x) { return x[0] / x[1]; }

template <Op Opcode> TypedValue reduceMinMax(Arguments x) {
  return std::accumulate(x.begin() + 1, x.end(), x[0],
                         [](const TypedValue& left, const TypedValue& right) {
                           return buildArithmeticOp(Opcode, {left, right}).markSourceOperation();
                         });
}

TypedValue clamp(Arguments x) {
  return buildArithmeticOp(Op::Min, {buildArithmeticOp(Op::Max, {x[0], x[1]}), x[2]});
}
TypedValue where(Arguments x) { return select(x[0], x[1], x[2]); }
TypedValue pow(Arguments x) { return power(x[0], x[1]); }
/// Has the dividend's sign, as in C.
TypedValue fmod(Arguments x) { return select(x[0] < 0, -(-x[0] % abs(x[1])), x[0] % abs(x[1])); }

constexpr auto kFunctions = std::to_array<BuiltinFunction>({
    {"abs", 1, applyUnary<abs>},
    {"bf16", 1, roundToPrecision<8>},
    {"bool", 1, cast<Type::Bool>},
    {"ceil", 1, roundToInteger<ceil>},
    {"clamp", 3, clamp},
    {"cos", 1, applyFloatOp<Op::Cos>},
    {"div", 2, divide},
    {"exp", 1, applyFloatOp<Op::Exp>},
    {"exp2", 1, applyFloatOp<Op::Exp2>},
    {"expm1", 1, applyUnary<expm1>},
    {"f16", 1, roundToPrecision<11>},
    {"f32", 1, roundToPrecision<24>},
    {"float", 1, cast<Type::Real>},
    {"floor", 1, applyUnary<floor>},
    {"fmod", 2, fmod},
    {"int", 1, cast<Type::IntValue>},
    {"isnan", 1, applyUnary<isNan>},
    {"log", 1, applyFloatOp<Op::Log>},
    {"log10", 1, applyUnary<log10>},
    {"log1p", 1, applyUnary<log1p>},
    {"log2", 1, applyFloatOp<Op::Log2>},
    {"max", 2, reduceMinMax<Op::Max>, true},
    {"min", 2, reduceMinMax<Op::Min>, true},
    {"pow", 2, pow},
    {"relu", 1, applyUnary<relu>},
    {"round", 1, roundToInteger<round>},
    {"rsqrt", 1, applyUnary<rsqrt>},
    {"sigmoid", 1, applyUnary<sigmoid>},
    {"sign", 1, applyUnary<sign>},
    {"sin", 1, applyFloatOp<Op::Sin>},
    {"softplus", 1, applyUnary<softplus>},
    {"sqrt", 1, applyFloatOp<Op::Sqrt>},
    {"tan", 1, applyUnary<tan>},
    {"tanh", 1, applyFloatOp<Op::Tanh>},
    {"trunc", 1, applyUnary<trunc>},
    {"where", 3, where},
});

} // namespace

std::span<const BuiltinFunction> getBuiltinFunctions() { return kFunctions; }

} // namespace attnc::parsing
