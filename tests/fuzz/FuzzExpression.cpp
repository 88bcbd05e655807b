// Any text is refused with an InputError, or gives programs that keep Expression.h's promises.
// An "@" parts `score` from `keep`.
#include "ir/expression/Definitions.h"
#include "ir/expression/Parser.h"
#include "support/Errors.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

namespace {

using attnc::Expression;
using attnc::Programs;
using Op = Expression::Op;
using enum Expression::Type;

void require(bool holds) {
  if (!holds) std::abort();
}

bool isWellTyped(const Expression& x, const Programs& programs) {
  const auto takes = [&](size_t count, Expression::Type type) {
    return x.operands.size() == count &&
           std::cmp_equal(std::ranges::count(x.operands, type, &Expression::type), count);
  };
  if (x.op == Op::Constant) return x.operands.empty();
  if (x.op <= Op::Keys)
    return x.operands.empty() && x.type == (x.op == Op::Score ? Real : IntValue);
  if (x.op == Op::DataType) return takes(programs.tables.at(x.integer).indices.size(), IntValue);
  if (x.op == Op::Convert)
    return x.integer ? x.type == Real && takes(1, Real)
                     : x.operands.size() == 1 && x.operands[0].type != x.type;
  if (x.op <= Op::Max) return x.type != Bool && takes(x.op <= Op::Abs ? 1 : 2, x.type);
  if (x.op <= Op::NotEqual) return x.type == Bool && (takes(2, IntValue) || takes(2, Real));
  if (x.op <= Op::Xor) return x.type != Real && takes(x.op == Op::Not ? 1 : 2, x.type);
  if (x.op <= Op::ShiftRight) return x.type == IntValue && takes(2, IntValue);
  if (x.op == Op::Select)
    return x.operands.size() == 3 && x.operands[0].type == Bool && x.operands[1].type == x.type &&
           x.operands[2].type == x.type;
  return x.type == Real && takes(x.op == Op::Power ? 2 : 1, Real);
}

void check(const Expression& x, const Programs& programs, bool mayReadScore) {
  require(isWellTyped(x, programs) && (mayReadScore || x.op != Op::Score));
  for (const Expression& operand : x.operands) require(operand.id > 0 && operand.id < x.id);
}

void check(const attnc::Program& program, const Programs& programs, Expression::Type type) {
  if (!program) return;
  require(program.root().type == type);
  const attnc::ExpressionDefinitions definitions(program);
  for (const Expression* definition : definitions.getAll())
    check(*definition, programs, type == Real);
  // The tensors' names are the only ones here with capitals.
  require(std::ranges::none_of(program.text(), [](char x) { return x >= 'A' && x <= 'Z'; }));
}

} // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  static const attnc::TensorTypes tensors{{"B", Bool}, {"I", IntValue}, {"R", Real}, {"W", Real}};
  const std::string_view text(reinterpret_cast<const char*>(data), size);
  const std::string_view score = text.substr(0, text.find('@'));
  const std::string_view keep = text.substr(std::min(score.size() + 1, size));
  Programs programs;
  try {
    programs = attnc::parseScoreAndKeep(score, keep, tensors);
  } catch (const attnc::InputError& error) {
    const auto isPlain = [](char x) { return x == '\n' || (x >= ' ' && x <= '~'); };
    require(std::ranges::all_of(std::string_view(error.what()), isPlain));
    return 0;
  }
  check(programs.score, programs, Real);
  check(programs.keep, programs, Bool);
  // What is right with the types known must not be refused before they are.
  attnc::parseScoreAndKeep(score, keep, std::nullopt);
  return 0;
}
