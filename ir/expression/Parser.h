// Parses `score` and `keep`. docs/expressions.md describes the language.
#pragma once

#include "ir/expression/Expression.h"

#include <map>
#include <optional>
#include <string_view>

namespace attnc {

inline constexpr size_t kMaxExpressionBytes = 1 << 16;
inline constexpr int kMaxExpressionDepth = 256;
inline constexpr size_t kMaxOperations = 2000;
inline constexpr size_t kMaxCapturedTensors = 16;
inline constexpr size_t kMaxCapturedTensorRank = 4;

/// The result of parsing a spec's two expressions.
struct Programs {
  struct Indexed {
    std::string name;
    /// For each dim, the op at the root of its index in the first access: `Head` for slope[h].
    std::vector<Expression::Op> indices{};
    bool inScore = false;
  };

  Program score{};
  Program keep{};                ///< A predicate that reads the score is merged into `score`.
  std::vector<Indexed> tables{}; ///< Captured tensors, in the expressions' index order.
  bool usesDiagonal = false;
};

using TensorTypes = std::map<std::string, Expression::Type, std::less<>>;

/// An empty string means no expression. If `tensors` is nullopt, any unknown name is accepted as a
/// tensor, and the result is usable only for validation. Throws InputError with the column number.
Programs parseScoreAndKeep(std::string_view score, std::string_view keep,
                           const std::optional<TensorTypes>& tensors);

/// Whether `name` is an identifier that is neither a keyword nor a built-in value.
bool isUnreservedName(std::string_view name);

} // namespace attnc
