// Typed values, from which the parser builds an expression. The operators here convert their
// operands as the language does, and throw ExpressionError for invalid operands.
#pragma once

#include "ir/expression/Expression.h"

#include <span>
#include <stdexcept>

namespace attnc::parsing {

using Op = Expression::Op;
using Type = Expression::Type;

/// The parser adds the source location.
struct ExpressionError : std::runtime_error {
  using runtime_error::runtime_error;

  std::string_view token{}; ///< If not empty, the source token to report instead of the operator.
};

/// Copies share their operands.
class TypedValue {
public:
  struct Node {
    Op op;
    Type type;
    std::vector<TypedValue> operands;
    int64_t integer;
    double real;
    bool hasUnknownType; ///< It depends on a tensor of unknown type, so type checks are skipped.
    /// It is the result of an operation in the source text. The limits count only such nodes, and
    /// not the conversions and the expansions of functions between them.
    bool isSourceOperation = false;
    int sourceDepth = 0;
    /// The `/` token of an integer division that this integer is computed from. Python's `/` would
    /// produce a different value, so this integer must not be converted to a float.
    std::string_view integerDivision{};
  };

  TypedValue(Op op, Type type, std::vector<TypedValue> operands = {}, int64_t integer = 0,
             double real = 0, bool hasUnknownType = false);
  // NOLINTBEGIN(google-explicit-constructor): allows literals as operands.
  TypedValue(int value) : TypedValue(Op::Constant, Type::IntValue, {}, value) {}
  TypedValue(double value) : TypedValue(Op::Constant, Type::Real, {}, 0, value) {}
  // NOLINTEND(google-explicit-constructor)

  /// Throws ExpressionError if the depth exceeds kMaxExpressionDepth.
  TypedValue markSourceOperation() const;
  TypedValue withIntegerDivision(std::string_view token) const;

  const Node* operator->() const { return node_.get(); }
  const Node* node() const { return node_.get(); }

private:
  explicit TypedValue(Node node) : node_(std::make_shared<const Node>(std::move(node))) {}

  std::shared_ptr<const Node> node_;
};

/// Throws ExpressionError if `x` is computed from an integer `/`. `usage` completes "its result
/// ...".
void rejectIntegerDivision(const TypedValue& x, std::string_view usage);

TypedValue convert(const TypedValue& x, Type type);
/// Converts `x` to a bool: a nonzero integer is true. Rejects a float.
TypedValue convertToCondition(const TypedValue& x);
/// Rejects a float. `role` describes `x` in the error message.
TypedValue convertToInteger(const TypedValue& x, std::string_view role);

/// Builds an arithmetic op. Promotes bools to integers, and all operands to float if any is a
/// float.
TypedValue buildArithmeticOp(Op op, std::vector<TypedValue> operands);
/// Builds a float op, and converts `operands` to float.
TypedValue buildFloatOp(Op op, std::vector<TypedValue> operands);
TypedValue compare(Op op, const TypedValue& x, const TypedValue& y);
/// For Not, And, Or and Xor, on bools or on integers.
TypedValue buildBitwiseOp(Op op, std::vector<TypedValue> operands);
TypedValue select(const TypedValue& predicate, const TypedValue& trueValue,
                  const TypedValue& falseValue);
TypedValue power(const TypedValue& base, const TypedValue& exponent);
/// Returns an integer unchanged.
TypedValue floor(const TypedValue& x);

TypedValue operator-(const TypedValue& x);
inline TypedValue operator+(const TypedValue& x, const TypedValue& y) {
  return buildArithmeticOp(Op::Add, {x, y});
}
inline TypedValue operator-(const TypedValue& x, const TypedValue& y) {
  return buildArithmeticOp(Op::Subtract, {x, y});
}
inline TypedValue operator*(const TypedValue& x, const TypedValue& y) {
  return buildArithmeticOp(Op::Multiply, {x, y});
}
inline TypedValue operator/(const TypedValue& x, const TypedValue& y) {
  return buildArithmeticOp(Op::Divide, {x, y});
}
inline TypedValue operator%(const TypedValue& x, const TypedValue& y) {
  return buildArithmeticOp(Op::Remainder, {x, y});
}
inline TypedValue operator<(const TypedValue& x, const TypedValue& y) {
  return compare(Op::Less, x, y);
}

struct BuiltinFunction {
  std::string_view name;
  size_t argumentCount;
  TypedValue (*apply)(std::span<const TypedValue>);
  bool isVariadic = false;
};

std::span<const BuiltinFunction> getBuiltinFunctions();

} // namespace attnc::parsing
