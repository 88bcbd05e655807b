#include "ir/expression/TypedValue.h"

#include "ir/expression/Parser.h"
#include "support/StringUtils.h"

#include <algorithm>
#include <cmath>

namespace attnc::parsing {
namespace {

bool anyHasType(const std::vector<TypedValue>& values, Type type) {
  return std::ranges::any_of(values, [&](const TypedValue& value) { return value->type == type; });
}

bool anyHasUnknownType(const std::vector<TypedValue>& values) {
  return std::ranges::any_of(values, [](const TypedValue& value) { return value->hasUnknownType; });
}

std::vector<TypedValue> convertAll(std::vector<TypedValue> values, Type type) {
  for (TypedValue& value : values) value = convert(value, type);
  return values;
}

Type getPromotedType(const std::vector<TypedValue>& values) {
  return anyHasType(values, Type::Real) ? Type::Real : Type::IntValue;
}

TypedValue buildIntegerPower(const TypedValue& base, int exponent) {
  if (exponent <= 1) return exponent == 1 ? base : convert(1, base->type);
  const TypedValue halfPower = buildIntegerPower(base, exponent / 2);
  return exponent % 2 ? halfPower * halfPower * base : halfPower * halfPower;
}

} // namespace

TypedValue::TypedValue(Op op, Type type, std::vector<TypedValue> operands, int64_t integer,
                       double real, bool hasUnknownType) {
  Node node{op, type, std::move(operands), integer, real, hasUnknownType};
  node.hasUnknownType = hasUnknownType || anyHasUnknownType(node.operands);
  // Python accepts no float as an index or in a bitwise operation, so those imply `//`.
  const bool isArithmetic = (op >= Op::Negate && op <= Op::Max) || op == Op::Select;
  for (const TypedValue& operand : node.operands) {
    node.sourceDepth = std::max(node.sourceDepth, operand->sourceDepth);
    if (isArithmetic && node.integerDivision.empty())
      node.integerDivision = operand->integerDivision;
  }
  node_ = std::make_shared<const Node>(std::move(node));
}

TypedValue TypedValue::markSourceOperation() const {
  if (node_->isSourceOperation) return *this;
  Node node = *node_;
  node.isSourceOperation = true;
  if (++node.sourceDepth > kMaxExpressionDepth)
    fail<ExpressionError>("this is nested deeper than the limit of ", kMaxExpressionDepth);
  return TypedValue(std::move(node));
}

TypedValue TypedValue::withIntegerDivision(std::string_view token) const {
  Node node = *node_;
  node.integerDivision = token;
  return TypedValue(std::move(node));
}

void rejectIntegerDivision(const TypedValue& x, std::string_view usage) {
  if (x->integerDivision.empty()) return;
  ExpressionError error(
      concat("this / divides two integers and its result ", usage,
             ", which is ambiguous. Write x // y for floor division, or float(x) / y "
             "for true division"));
  error.token = x->integerDivision;
  throw ExpressionError(error);
}

TypedValue convert(const TypedValue& x, Type type) {
  if (x->type == type) return x;
  if (type == Type::Real) rejectIntegerDivision(x, "becomes a float");
  if (x->op != Op::Constant || x->type == Type::Real) return {Op::Convert, type, {x}};
  if (type == Type::Real) return static_cast<double>(x->integer);
  return {Op::Constant, type, {}, x->integer != 0};
}

TypedValue convertToCondition(const TypedValue& x) {
  if (x->type == Type::Real && !x->hasUnknownType)
    fail<ExpressionError>("a real number is no condition. Compare it, as in x != 0");
  return convert(x, Type::Bool);
}

TypedValue convertToInteger(const TypedValue& x, std::string_view role) {
  if (x->type == Type::Real && !x->hasUnknownType)
    fail<ExpressionError>(role,
                          " must be an integer, but this is a real number. Convert it with int()");
  return convert(x, Type::IntValue);
}

TypedValue buildArithmeticOp(Op op, std::vector<TypedValue> operands) {
  const Type type = getPromotedType(operands);
  return {op, type, convertAll(std::move(operands), type)};
}

TypedValue buildFloatOp(Op op, std::vector<TypedValue> operands) {
  return {op, Type::Real, convertAll(std::move(operands), Type::Real)};
}

TypedValue compare(Op op, const TypedValue& x, const TypedValue& y) {
  return {op, Type::Bool, convertAll({x, y}, getPromotedType({x, y}))};
}

TypedValue buildBitwiseOp(Op op, std::vector<TypedValue> operands) {
  const Type type = anyHasType(operands, Type::Bool) ? Type::Bool : Type::IntValue;
  if (!anyHasUnknownType(operands)) {
    if (anyHasType(operands, Type::Real))
      fail<ExpressionError>("this works on bools or integers, but is given a real number",
                            op == Op::Xor ? ". A power is written **" : "");
    // Most often that is `x & 1 == 0`, which C reads as `x & (1 == 0)`.
    if (type == Type::Bool && anyHasType(operands, Type::IntValue))
      fail<ExpressionError>("this takes two bools or two integers, but is given one of each. Add "
                            "parentheses, since comparisons bind more tightly, or use && or ||");
  }
  return {op, type, convertAll(std::move(operands), type)};
}

TypedValue select(const TypedValue& predicate, const TypedValue& trueValue,
                  const TypedValue& falseValue) {
  const Type type = trueValue->type == falseValue->type ? trueValue->type
                                                        : getPromotedType({trueValue, falseValue});
  return {Op::Select,
          type,
          {convertToCondition(predicate), convert(trueValue, type), convert(falseValue, type)}};
}

// Expands small constant exponents to multiplications: exact for integers, and cheaper for floats.
TypedValue power(const TypedValue& base, const TypedValue& exponent) {
  constexpr int kMaxExpandedExponent = 16;
  const double exponentValue =
      exponent->type == Type::Real ? exponent->real : static_cast<double>(exponent->integer);
  if (exponent->op != Op::Constant || exponentValue != std::trunc(exponentValue) ||
      exponentValue < 0 || exponentValue > kMaxExpandedExponent)
    return buildFloatOp(Op::Power, {base, exponent});
  return buildIntegerPower(convert(base, getPromotedType({base, exponent})),
                           static_cast<int>(exponentValue));
}

TypedValue floor(const TypedValue& x) {
  if (x->type == Type::Real) return buildFloatOp(Op::Floor, {x});
  // floor(x / y) is the same with either meaning of its `/`.
  if (x->op == Op::Divide && std::ranges::all_of(x->operands, [](const TypedValue& operand) {
        return operand->integerDivision.empty();
      }))
    return x.withIntegerDivision({});
  return convert(x, Type::IntValue);
}

TypedValue operator-(const TypedValue& x) {
  if (x->op != Op::Constant) return buildArithmeticOp(Op::Negate, {x});
  // A constant is never INT64_MIN, so the negation cannot overflow.
  return x->type == Type::Real ? TypedValue(-x->real)
                               : TypedValue(Op::Constant, Type::IntValue, {}, -x->integer);
}

} // namespace attnc::parsing
