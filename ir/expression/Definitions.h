#pragma once

#include "ir/expression/Expression.h"

namespace attnc {

/// Finds the operands of an expression's values. A value that is used several times lists its
/// operands only at its first use; the other uses have the same `id` and no operands.
class ExpressionDefinitions {
public:
  /// Points into `program`, which may be empty.
  explicit ExpressionDefinitions(const Program& program)
      : definitions_(program ? program.root().id : 0) {
    if (program) addDefinitions(program.root());
  }

  const Expression& getDefinition(const Expression& use) const { return *definitions_[use.id - 1]; }
  /// In the order of their ids, so each follows its operands.
  const std::vector<const Expression*>& getAll() const { return definitions_; }

private:
  void addDefinitions(const Expression& expression) {
    const Expression*& definition = definitions_[expression.id - 1];
    if (!definition) definition = &expression;
    for (const Expression& operand : expression.operands) addDefinitions(operand);
  }

  std::vector<const Expression*> definitions_;
};

} // namespace attnc
