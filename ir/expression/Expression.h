#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace attnc {

/// A type-checked `score` or `keep` expression. Conversions are explicit, so an op's operands have
/// the types listed in its comment. Integers are 64-bit and wrap on overflow. Floats are f32, or
/// f64 for f64 inputs.
struct Expression {
  enum class Type { Bool, IntValue, Real };
  enum class Op {
    // No operands.
    Constant, ///< `integer`, or `real` for a float.
    Score,
    Batch,
    Head,
    Query,
    Key,
    Diagonal,
    Queries, ///< The per-sequence q_len.
    Keys,    ///< The per-sequence kv_len.
    /// An element of captured tensor `integer`, with one integer index per dim. A negative index
    /// wraps once, and every index is then clamped.
    DataType,
    /// To bool is `!= 0`. Float to integer truncates and saturates; NaN converts to 0.
    Convert, ///< Float to float rounds to `integer` significand bits: bf16, f16 or f32.
    // Integers or floats. Integer division and both remainders floor. An integer divisor of 0
    // yields 0.
    Negate,
    Abs,
    Add,
    Subtract,
    Multiply,
    Divide,
    Remainder,
    Min, ///< Propagates NaN, as does Max.
    Max,
    // Two integers or two floats. The result is a bool.
    Less,
    LessEqual,
    Equal,
    NotEqual,
    // Logical on bools, bitwise on integers.
    Not,
    And,
    Or,
    Xor,
    // Integers. The shift amount is clamped to [0, 63].
    ShiftLeft,
    ShiftRight,
    Select, ///< A bool condition, and two values of the result type.
    // Floats.
    Floor,
    Sqrt,
    Exp,
    Exp2,
    Log,
    Log2,
    Tanh,
    Sin,
    Cos,
    Power,
  };

  Op op = Op::Constant;
  Type type = Type::IntValue;
  int64_t integer = 0;
  double real = 0;
  std::vector<Expression> operands{};
  /// Nodes of one expression with the same id are equal. See ExpressionDefinitions for `operands`.
  int id = 0;
};

/// An optional expression that is cheap to copy and to compare.
class Program {
public:
  Program() = default;
  /// `text` must identify `root` uniquely, and must not contain user-defined names.
  Program(Expression root, std::string text)
      : body(std::make_shared<const Body>(Body{std::move(root), std::move(text)})) {}

  explicit operator bool() const { return body != nullptr; }
  const Expression& root() const { return body->root; }
  /// The canonical text, or empty if there is no expression.
  std::string_view text() const { return body ? std::string_view(body->text) : ""; }

  bool operator==(const Program& other) const {
    return body == other.body || text() == other.text();
  }
  std::strong_ordering operator<=>(const Program& other) const { return text() <=> other.text(); }

private:
  struct Body {
    Expression root;
    std::string text;
  };

  std::shared_ptr<const Body> body;
};

} // namespace attnc
