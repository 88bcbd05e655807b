#include "ir/kernel/Artifact.h"

#include <algorithm>

namespace attnc {

int64_t LaunchExpression::evaluate(std::span<const int64_t> parameters) const {
  if (op == Op::Constant) return value;
  if (op == Op::Parameter) return parameters[value];
  const int64_t left = operands[0].evaluate(parameters);
  const int64_t right = operands[1].evaluate(parameters);
  // Saturate on overflow, so that the caller's range check rejects the result.
  int64_t result = 0;
  switch (op) {
  case Op::Add: return __builtin_add_overflow(left, right, &result) ? INT64_MAX : result;
  case Op::Subtract: return left - right;
  case Op::Multiply: return __builtin_mul_overflow(left, right, &result) ? INT64_MAX : result;
  case Op::Divide: return left / right;
  case Op::Min: return std::min(left, right);
  default: return std::max(left, right);
  }
}

} // namespace attnc
