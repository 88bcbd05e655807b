#include "ir/import/ExpressionAnalysis.h"

#include <algorithm>
#include <bit>

namespace attnc {
namespace {

using Op = Expression::Op;
using Int128 = __int128;

/// Includes the padding by which the last tile extends past the end of an axis.
constexpr int64_t kMaxPosition = kMaxExpressionAxisSize + kMaxExpressionAxisSize / 256;

std::string_view getLeafAxes(Op op, const Variant& variant) {
  const bool isRagged = variant.ragged.has_value();
  switch (op) {
  case Op::Score: return "bgrij";
  case Op::Batch: return "b";
  case Op::Head: return variant.packGqa ? "gi" : "gr";
  case Op::Query: return "i";
  case Op::Key: return "j";
  case Op::Diagonal: return isRagged ? "bi" : "i";
  case Op::Queries:
  case Op::Keys: return isRagged ? "b" : "";
  default: return "";
  }
}

/// Returns values whose minimum and maximum bound an integer expression, or none if it is
/// unbounded.
std::vector<Int128> computeBounds(const Expression& expression, const Variant& variant,
                                  const std::vector<ExpressionInfo>& operands) {
  switch (expression.op) {
  case Op::Constant: return {expression.integer};
  case Op::Diagonal: return {-kMaxPosition, 2 * kMaxPosition};
  case Op::DataType:
    if (variant.tables[expression.integer].element == DataType::I64) return {};
    return {INT32_MIN, INT32_MAX};
  case Op::Convert:
    if (expression.operands[0].type == Expression::Type::Real) return {};
    return {0, 1};
  default:
    if (operands.empty()) return {0, kMaxPosition};
  }

  const ExpressionInfo& first = operands[expression.op == Op::Select];
  const Int128 a = first.minValue, b = first.maxValue, c = operands.back().minValue,
               d = operands.back().maxValue;
  switch (expression.op) {
  case Op::Negate: return {-a, -b};
  case Op::Abs: return {0, std::max(-a, b)};
  case Op::Not: return {~a, ~b};
  case Op::Add: return {a + c, b + d};
  case Op::Subtract: return {a - d, b - c};
  case Op::Multiply: return {a * c, a * d, b * c, b * d};
  case Op::Divide:
    if (c > 0) return {0, a / c - (a < 0), b / c};
    return c == 0 ? std::vector<Int128>{0, a, b} : std::vector<Int128>{a, b, -a, -b};
  case Op::Remainder: return {0, std::min<Int128>(c + 1, 0), std::max<Int128>(d - 1, 0)};
  case Op::Min: return {std::min(a, c), std::min(b, d)};
  case Op::Max: return {std::max(a, c), std::max(b, d)};
  case Op::Select: return {a, b, c, d};
  case Op::ShiftRight: return {0, a, b};
  case Op::ShiftLeft: {
    const Int128 multiplier = Int128{1} << std::clamp<Int128>(d, 0, 63);
    return {a, b, a * multiplier, b * multiplier};
  }
  default: {
    if (expression.op == Op::And && (a >= 0 || c >= 0)) return {0, a >= 0 ? b : d};
    const Int128 limit = Int128{1}
                         << std::bit_width(static_cast<uint64_t>(std::max({~a, b, ~c, d})));
    return {a >= 0 && c >= 0 ? 0 : -limit, limit - 1};
  }
  }
}

std::optional<int64_t> computeDiagonalStride(const Expression& expression,
                                             const std::vector<ExpressionInfo>& operands) {
  const Op op = expression.op;
  if (op == Op::Query || op == Op::Key || op == Op::Diagonal) return 1;
  if (op == Op::Score ||
      !std::ranges::all_of(operands, [](auto& x) { return bool(x.diagonalStride); }))
    return std::nullopt;
  if (std::ranges::all_of(operands, [](auto& x) { return x.diagonalStride == 0; })) return 0;

  const Int128 left = *operands.front().diagonalStride, right = *operands.back().diagonalStride;
  Int128 diagonalStride = 0;
  if (op == Op::Add)
    diagonalStride = left + right;
  else if (op == Op::Negate)
    diagonalStride = -left;
  else if (op == Op::Subtract || (op >= Op::Less && op <= Op::NotEqual && left == right))
    diagonalStride = left - right;
  else if (op == Op::Multiply && expression.operands[0].op == Op::Constant)
    diagonalStride = expression.operands[0].integer * right;
  else if (op == Op::Multiply && expression.operands[1].op == Op::Constant)
    diagonalStride = expression.operands[1].integer * left;
  else
    return std::nullopt;
  return diagonalStride == static_cast<int64_t>(diagonalStride)
             ? std::optional<int64_t>(diagonalStride)
             : std::nullopt;
}

bool preservesAffinity(const Expression& expression) {
  switch (expression.op) {
  case Op::Negate:
  case Op::Add:
  case Op::Subtract:
  case Op::Less:
  case Op::LessEqual: return true;
  case Op::Multiply:
    return std::ranges::any_of(expression.operands, [](auto& x) { return x.op == Op::Constant; });
  default: return expression.operands.empty() && expression.op != Op::DataType;
  }
}

} // namespace

ExpressionInfo::ExpressionInfo(const Expression& expression, const Variant& variant,
                               const std::vector<ExpressionInfo>& operands)
    : diagonalStride(computeDiagonalStride(expression, operands)),
      readsCapturedTensor(expression.op == Op::DataType ||
                          std::ranges::any_of(operands, &ExpressionInfo::readsCapturedTensor)),
      readsScore(expression.op == Op::Score ||
                 std::ranges::any_of(operands, &ExpressionInfo::readsScore)),
      isAffine(preservesAffinity(expression) &&
               std::ranges::all_of(operands, [](const ExpressionInfo& x) {
                 // An integer that varies along no axis acts as a constant term.
                 return x.isAffine || (x.axes.empty() && x.fitsInInt32());
               })) {
  for (const char axis : std::string_view("bgrij"))
    if (getLeafAxes(expression.op, variant).find(axis) != std::string_view::npos ||
        std::ranges::any_of(operands, [&](const ExpressionInfo& x) { return x.variesAlong(axis); }))
      axes += axis;
  if (expression.type != Expression::Type::IntValue) return;
  const std::vector<Int128> bounds = computeBounds(expression, variant, operands);
  if (bounds.empty()) return;
  const auto [low, high] = std::ranges::minmax(bounds);
  if (low < INT64_MIN || high > INT64_MAX) return;
  minValue = static_cast<int64_t>(low);
  maxValue = static_cast<int64_t>(high);
}

bool ExpressionInfo::fitsInInt32() const { return minValue >= INT32_MIN && maxValue <= INT32_MAX; }

} // namespace attnc
