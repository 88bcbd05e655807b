// Cache keys, tuning records and bundles store the canonical text generated here, so it must not
// change.
#include "ir/expression/CanonicalForm.h"

#include "support/Errors.h"
#include "support/StringUtils.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <set>

namespace attnc::parsing {
namespace {

// In the order of Op.
constexpr auto kOpNames = std::to_array<std::string_view>(
    {"constant", "s",       "b",   "h",      "i",     "j",    "diag", "q_len", "kv_len",
     "tensor",   "convert", "neg", "abs",    "add",   "sub",  "mul",  "div",   "rem",
     "min",      "max",     "lt",  "le",     "eq",    "ne",   "not",  "and",   "or",
     "xor",      "shl",     "shr", "select", "floor", "sqrt", "exp",  "exp2",  "log",
     "log2",     "tanh",    "sin", "cos",    "pow"});
static_assert(kOpNames.size() == static_cast<size_t>(Op::Power) + 1);
constexpr std::array kTypeNames{"bool", "int", "real"};

bool containsOp(const TypedValue& root, Op op) {
  std::set<const TypedValue::Node*> visited;
  for (std::vector worklist{root.node()}; !worklist.empty();) {
    const TypedValue::Node* node = worklist.back();
    worklist.pop_back();
    if (node->op == op) return true;
    for (const TypedValue& operand : node->operands)
      if (visited.insert(operand.node()).second) worklist.push_back(operand.node());
  }
  return false;
}

std::string formatShortest(double value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr};
}

/// Numbers the distinct values, and the captured tensors, in order of first use. The text has one
/// entry per value, such as "3=int sub 1 2;".
class CanonicalWriter {
public:
  CanonicalWriter(std::string_view key, const std::vector<std::string_view>& names,
                  Programs& programs)
      : key_(key), names_(names), programs_(programs) {}

  Program write(const TypedValue& root) {
    Expression expression = expand(root);
    return {std::move(expression), std::move(text_)};
  }

private:
  Expression expand(const TypedValue& value) {
    Expression result{
        .op = value->op, .type = value->type, .integer = value->integer, .real = value->real};
    int& id = idByNode_[value.node()];
    // Expanding a node at each use would take time and memory exponential in the depth.
    if (!id)
      for (const TypedValue& operand : value->operands) result.operands.push_back(expand(operand));
    if (value->op == Op::DataType) result.integer = getOrAddTensorIndex(value);
    if (!id) id = getOrAssignId(result);
    result.id = id;
    if (value->isSourceOperation) sourceOperations_.insert(id);
    if (sourceOperations_.size() > kMaxOperations)
      fail<InputError>(key_, " has more distinct operations than the limit of ", kMaxOperations);
    return result;
  }

  int getOrAssignId(const Expression& value) {
    std::string line = kTypeNames.at(static_cast<size_t>(value.type));
    (line += ' ') += kOpNames.at(static_cast<size_t>(value.op));
    if (value.op == Op::Constant && value.type == Type::Real)
      line += ' ' + formatShortest(value.real);
    else if (value.op == Op::Constant || value.op == Op::DataType)
      line += (value.op == Op::Constant ? " " : "") + std::to_string(value.integer);
    else if (value.op == Op::Convert && value.integer != 0)
      line += std::to_string(value.integer);
    for (const Expression& operand : value.operands) line += ' ' + std::to_string(operand.id);

    const auto [entry, isNew] = idByLine_.emplace(line, idByLine_.size() + 1);
    if (isNew) text_ += std::to_string(entry->second) + '=' + line + ';';
    return entry->second;
  }

  int64_t getOrAddTensorIndex(const TypedValue& element) {
    std::vector<Programs::Indexed>& capturedTensors = programs_.tables;
    const std::string_view name = names_[element->integer];
    const size_t tensorIndex = std::ranges::find(capturedTensors, name, &Programs::Indexed::name) -
                               capturedTensors.begin();
    if (tensorIndex < capturedTensors.size()) return tensorIndex;
    if (tensorIndex == kMaxCapturedTensors)
      fail<InputError>("score and keep use more tensors than the limit of ", kMaxCapturedTensors);
    capturedTensors.push_back({.name = std::string(name), .inScore = key_ == "score"});
    for (const TypedValue& index : element->operands)
      capturedTensors.back().indices.push_back(index->op);
    return tensorIndex;
  }

  std::string_view key_;
  const std::vector<std::string_view>& names_;
  Programs& programs_;
  std::map<const TypedValue::Node*, int> idByNode_;
  std::map<std::string, int> idByLine_;
  std::set<int> sourceOperations_;
  std::string text_;
};

} // namespace

Programs canonicalizeExpressions(std::optional<TypedValue> score, std::optional<TypedValue> keep,
                                 const std::vector<std::string_view>& names) {
  if (keep && containsOp(*keep, Op::Score)) {
    score = select(*keep, score.value_or(TypedValue(Op::Score, Type::Real)), -double{INFINITY});
    keep.reset();
  }
  Programs programs;
  if (score && (*score)->op != Op::Score)
    programs.score = CanonicalWriter("score", names, programs).write(*score);
  if (keep) programs.keep = CanonicalWriter("keep", names, programs).write(*keep);
  programs.usesDiagonal =
      (score && containsOp(*score, Op::Diagonal)) || (keep && containsOp(*keep, Op::Diagonal));
  return programs;
}

} // namespace attnc::parsing
