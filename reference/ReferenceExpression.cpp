#include "reference/ReferenceExpression.h"

#include "ir/expression/Definitions.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace attnc::cli {
namespace {

using Op = Expression::Op;
using Type = Expression::Type;

template <typename Number> bool compare(Op op, Number x, Number y) {
  if (op == Op::Less) return x < y;
  if (op == Op::LessEqual) return x <= y;
  return op == Op::Equal ? x == y : x != y;
}

int64_t evaluateIntegerOp(Op op, int64_t x, int64_t y) {
  const uint64_t left = x, right = y; // Unsigned, so that overflow wraps.
  const int shiftCount = std::clamp<int64_t>(y, 0, 63);
  switch (op) {
  case Op::Negate: return -left;
  case Op::Abs: return x < 0 ? -left : left;
  case Op::Add: return left + right;
  case Op::Subtract: return left - right;
  case Op::Multiply: return left * right;
  case Op::Divide:
    if (y == 0 || y == -1) return left * right;
    return x / y - (x % y != 0 && (x < 0) != (y < 0));
  case Op::Remainder: return y == 0 ? 0 : left - right * evaluateIntegerOp(Op::Divide, x, y);
  case Op::Min: return std::min(x, y);
  case Op::Max: return std::max(x, y);
  case Op::Not: return ~x;
  case Op::And: return x & y;
  case Op::Or: return x | y;
  case Op::Xor: return x ^ y;
  case Op::ShiftLeft: return left << shiftCount;
  case Op::ShiftRight: return x >> shiftCount;
  default: return compare(op, x, y);
  }
}

struct DualNumber {
  double value;
  double partialX = 0;
  double partialY = 0;
};

DualNumber evaluateFloatOp(Op op, double x, double y) {
  using std::numbers::ln2;
  const auto selectOperand = [&](bool selectsX) {
    return selectsX || std::isnan(x) ? DualNumber{x, 1, 0} : DualNumber{y, 0, 1};
  };
  switch (op) {
  case Op::Negate: return {-x, -1};
  case Op::Abs: return {std::abs(x), 1.0 * (x > 0) - (x < 0)};
  case Op::Add: return {x + y, 1, 1};
  case Op::Subtract: return {x - y, 1, -1};
  case Op::Multiply: return {x * y, y, x};
  case Op::Divide: return {x / y, 1 / y, -x / y / y};
  case Op::Remainder: {
    const double remainder = std::fmod(x, y);
    const bool hasOppositeSign = remainder != 0 && (remainder < 0) != (y < 0);
    return {std::copysign(hasOppositeSign ? remainder + y : remainder, y), 1,
            (remainder - x) / y + hasOppositeSign};
  }
  case Op::Min: return x == y ? DualNumber{x, 0.5, 0.5} : selectOperand(x < y);
  case Op::Max: return x == y ? DualNumber{x, 0.5, 0.5} : selectOperand(x > y);
  case Op::Floor: return {std::floor(x)};
  case Op::Sqrt: return {std::sqrt(x), 0.5 / std::sqrt(x)};
  case Op::Exp: return {std::exp(x), std::exp(x)};
  case Op::Exp2: return {std::exp2(x), std::exp2(x) * ln2};
  case Op::Log: return {std::log(x), 1 / x};
  case Op::Log2: return {std::log2(x), 1 / (x * ln2)};
  case Op::Tanh: return {std::tanh(x), std::pow(std::cosh(x), -2)};
  case Op::Sin: return {std::sin(x), std::cos(x)};
  case Op::Cos: return {std::cos(x), -std::sin(x)};
  default: return {std::pow(x, y), y * std::pow(x, y - 1), std::pow(x, y) * std::log(x)};
  }
}

/// Rounds `x` to the nearest bf16, f16 or f32, which have 8, 11 and 24 `significandBits`.
double roundToPrecision(double x, int significandBits) {
  if (x == 0 || !std::isfinite(x)) return x;
  const int maxExponent = significandBits == 11 ? 15 : 127;
  const double ulp = std::ldexp(1, std::max(std::ilogb(x), 1 - maxExponent) + 1 - significandBits);
  const double rounded = std::nearbyint(x / ulp) * ulp;
  return std::abs(rounded) < std::ldexp(2, maxExponent) ? rounded : x * INFINITY;
}

int64_t truncateToInteger(double x) {
  if (std::abs(x) < 0x1p63) return static_cast<int64_t>(x);
  return std::isnan(x) ? 0 : x > 0 ? INT64_MAX : INT64_MIN;
}

} // namespace

ReferenceExpression::ReferenceExpression(const Program& program, const Programs& programs,
                                         const Workload& workload, bool roundToFloat32)
    : roundToFloat32_(roundToFloat32) {
  const ExpressionDefinitions definitions(program);
  for (const Expression* definition : definitions.getAll())
    nodes_.push_back({definition, definition->integer, definition->real});
  for (const Programs::Indexed& capturedTensor : programs.tables)
    capturedTensors_.push_back(workload.find(capturedTensor.name));
}

double ReferenceExpression::evaluate(const QueryRow& row, int64_t key, double score) {
  // In the order of Op.
  const std::array positions{row.sequence, row.head,       row.query,   key,
                             row.diagonal, row.queryCount, row.keyCount};
  for (Node& node : nodes_) {
    const Op op = node.expression->op;
    if (op == Op::Score) node.real = score;
    if (op >= Op::Batch && op <= Op::Keys)
      node.integer = positions[static_cast<size_t>(op) - static_cast<size_t>(Op::Batch)];
    if (op == Op::DataType) loadTensorElement(node);
    if (op > Op::DataType) evaluateOperation(node);
    if (roundToFloat32_) node.real = static_cast<float>(node.real);
  }
  const Node& result = nodes_.back();
  return result.expression->type == Type::Real ? result.real : result.integer;
}

void ReferenceExpression::loadTensorElement(Node& node) {
  const HostTensor& capturedTensor = *capturedTensors_[node.expression->integer];
  int64_t index = 0;
  for (size_t dim = 0; dim < capturedTensor.shape().size(); ++dim) {
    const int64_t size = capturedTensor.shape()[dim], rawIndex = getOperand(node, dim).integer;
    index =
        index * size + std::clamp<int64_t>(rawIndex < 0 ? rawIndex + size : rawIndex, 0, size - 1);
  }
  node.real = capturedTensor.get(index);
  if (node.expression->type == Type::Real)
    node.integer = index;
  else if (capturedTensor.dtype().bits == 64) // Converting to double would lose precision.
    node.integer = reinterpret_cast<const int64_t*>(capturedTensor.bytes().data())[index];
  else
    node.integer =
        node.expression->type == Type::Bool ? node.real != 0 : truncateToInteger(node.real);
}

void ReferenceExpression::evaluateOperation(Node& node) {
  const Op op = node.expression->op;
  const bool returnsBool = node.expression->type == Type::Bool;
  const Node &x = getOperand(node, 0), &y = getOperand(node, node.expression->operands.size() - 1);
  if (op == Op::Select) {
    const Node& selected = getOperand(node, x.integer ? 1 : 2);
    node.integer = selected.integer;
    node.real = selected.real;
  } else if (x.expression->type != Type::Real) {
    node.integer = op == Op::Convert ? x.integer : evaluateIntegerOp(op, x.integer, y.integer);
    if (returnsBool) node.integer = op == Op::Not ? !x.integer : node.integer != 0;
    node.real = node.integer;
  } else if (op == Op::Convert && node.expression->type == Type::Real) {
    node.real = roundToPrecision(x.real, static_cast<int>(node.expression->integer));
  } else if (op == Op::Convert) {
    node.integer = returnsBool ? x.real != 0 : truncateToInteger(x.real);
  } else if (returnsBool) {
    node.integer = compare(op, x.real, y.real);
  } else {
    node.real = evaluateFloatOp(op, x.real, y.real).value;
  }
}

double
ReferenceExpression::backpropagate(double gradient,
                                   const std::function<void(size_t, int64_t, double)>& accumulate) {
  for (Node& node : nodes_) node.gradient = 0;
  nodes_.back().gradient = gradient;
  double scoreGradient = 0;
  for (size_t index = nodes_.size(); index-- > 0;) {
    const Node& node = nodes_[index];
    const Op op = node.expression->op;
    if (node.gradient == 0 || op == Op::Constant) continue;
    if (op == Op::Convert) {
      if (getOperand(node, 0).expression->type == Type::Real)
        getOperand(node, 0).gradient += node.gradient;
    } else if (op == Op::Score) {
      scoreGradient = node.gradient;
    } else if (op == Op::DataType) {
      accumulate(node.expression->integer, node.integer, node.gradient);
    } else if (op == Op::Select) {
      getOperand(node, getOperand(node, 0).integer ? 1 : 2).gradient += node.gradient;
    } else {
      Node &x = getOperand(node, 0), &y = getOperand(node, node.expression->operands.size() - 1);
      const DualNumber result = evaluateFloatOp(op, x.real, y.real);
      x.gradient += node.gradient * result.partialX;
      y.gradient += node.gradient * result.partialY;
    }
  }
  return scoreGradient;
}

} // namespace attnc::cli
