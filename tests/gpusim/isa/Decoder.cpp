#include "isa/KernelBuilder.h"

#include <algorithm>
#include <charconv>

namespace gpusim {
namespace {

uint64_t bitsOfLiteral(const Expr& literal, Type type) {
  if (type.kind == Type::Predicate) return literal.value != 0;
  if (literal.kind == Expr::Integer || !type.isFloat()) return literal.value;
  const Format written = literal.kind == Expr::Single ? Format::F32 : Format::F64;
  if (written == type.format) return literal.value;
  return encodeFloat(type.format, decodeFloat(written, literal.value));
}

} // namespace

Decoder::Decoder(KernelBuilder& builder, const Statement& statement, Instruction& instruction)
    : instruction(instruction), builder(builder), statement(statement),
      modifiers(statement.modifiers.begin(), statement.modifiers.end()) {}

void Decoder::reject(const std::string& why) const { builder.reject(why); }

void Decoder::finish() const {
  if (!modifiers.empty())
    reject("unknown modifier ." + std::string(modifiers.front()) + " of " + opcode());
}

void Decoder::requireSm(int sm) const {
  if (builder.module.syntax.sm < sm) reject(format("this instruction needs .target sm_%d", sm));
}

bool Decoder::targetIsArchSpecific() const { return builder.module.syntax.archSpecific; }

void Decoder::requireSm90a() const {
  if (builder.module.syntax.sm != 90 || !targetIsArchSpecific())
    reject("this instruction needs .target sm_90a");
}

bool Decoder::take(std::string_view modifier) {
  const auto found = std::ranges::find(modifiers, modifier);
  if (found == modifiers.end()) return false;
  modifiers.erase(found);
  return true;
}

void Decoder::expect(std::string_view modifier) { expectOneOf({modifier}); }

int Decoder::takeOneOf(std::initializer_list<std::string_view> choices) {
  for (const std::string_view& choice : choices)
    if (take(choice)) return static_cast<int>(&choice - choices.begin());
  return -1;
}

int Decoder::expectOneOf(std::initializer_list<std::string_view> choices) {
  const int choice = takeOneOf(choices);
  if (choice >= 0) return choice;
  std::string known;
  for (const std::string_view name : choices) known.append(" .").append(name);
  reject("unknown form of " + opcode() + "; expected one of" + known);
}

std::optional<Type> Decoder::maybeType() {
  for (const std::string_view modifier : modifiers) {
    if (const std::optional<Type> type = typeNamed(modifier)) {
      take(modifier);
      return type;
    }
  }
  return std::nullopt;
}

Type Decoder::takeType() {
  const std::optional<Type> type = maybeType();
  if (!type) reject("missing or unknown type for " + opcode());
  return *type;
}

Space Decoder::takeSpace() {
  // Without clusters, a block's part of the cluster's shared memory is all of it.
  constexpr std::pair<std::string_view, Space> spaces[] = {
      {"global", Space::Global},    {"const", Space::Global},
      {"shared", Space::Shared},    {"shared::cta", Space::Shared},
      {"local", Space::Local},      {"shared::cluster", Space::Shared},
      {"param", Space::Param},      {"param::entry", Space::Param},
      {"param::func", Space::Param}};
  for (const std::string_view modifier : modifiers)
    for (const auto& [name, space] : spaces)
      if (modifier == name && take(name)) return space;
  return Space::Generic;
}

std::optional<Rounding> Decoder::takeRounding() {
  const int choice = takeOneOf({"rn", "rz", "rm", "rp", "rna"});
  if (choice < 0) return std::nullopt;
  return static_cast<Rounding>(choice);
}

std::array<int, 3> Decoder::takeShape() {
  for (const std::string_view modifier : modifiers) {
    std::array<int, 3> shape{};
    const char *next = modifier.data(), *end = next + modifier.size();
    for (int i = 0; i < 3 && next != end && *next == "mnk"[i]; ++i)
      next = std::from_chars(next + 1, end, shape[i]).ptr;
    if (next == end && shape[1] > 0 && take(modifier)) return shape;
  }
  reject("missing shape");
}

void Decoder::skipHints() {
  constexpr std::string_view hints[] = {"cta", "cluster", "gpu", "sys", "weak", "nc", "ca",
                                        "cg",  "cs",      "lu",  "cv",  "wb",   "wt"};
  std::erase_if(modifiers, [&](std::string_view modifier) {
    return modifier.starts_with("L1::") || modifier.starts_with("L2::") ||
           std::ranges::count(hints, modifier) > 0;
  });
}

const Expr& Decoder::operand(int i) const {
  if (i >= operandCount()) reject("too few operands");
  return statement.operands[i];
}

std::vector<Expr> Decoder::elements(int i) const {
  return operand(i).kind == Expr::List ? operand(i).items : std::vector{operand(i)};
}

int64_t Decoder::literal(int i) const {
  if (operand(i).kind != Expr::Integer) reject(format("operand %d must be a constant", i + 1));
  return operand(i).value;
}

Operand Decoder::resolve(const Expr& expr, Type type, bool mayBeWider) {
  if (expr.kind == Expr::List && expr.items.size() == 1)
    return resolve(expr.items[0], type, mayBeWider);
  if (expr.kind == Expr::List || expr.kind == Expr::Address) reject("expected a scalar operand");
  if (expr.kind != Expr::Name) return builder.constant(bitsOfLiteral(expr, type), type.bytes);
  if (std::optional<Operand> found = builder.findRegister(expr.name)) {
    found->negated = expr.negated;
    if (expr.name == "_") found->bytes = type.bytes;
    const bool fits =
        found->bytes >= type.bytes && (mayBeWider || found->wide() == (type.bytes == 8));
    if (!fits) reject("register " + expr.name + " has the wrong size");
    return *found;
  }
  if (const auto symbol = builder.findSymbol(expr.name))
    return builder.constant(symbol->address + expr.value, type.bytes);
  reject("unknown name " + expr.name);
}

int Decoder::result(const Expr& expr, Type type, bool mayBeWider) {
  const Expr& scalar = expr.kind == Expr::List && expr.items.size() == 1 ? expr.items[0] : expr;
  if (scalar.kind != Expr::Name || builder.findSymbol(scalar.name))
    reject("the destination must be a register");
  instruction.results.push_back(resolve(scalar, type, mayBeWider));
  return static_cast<int>(instruction.results.size()) - 1;
}

int Decoder::source(const Expr& expr, Type type, bool mayBeWider) {
  instruction.sources.push_back(resolve(expr, type, mayBeWider));
  return static_cast<int>(instruction.sources.size()) - 1;
}

int Decoder::payload(const Expr& expr, Type type) {
  const int index = source(expr, type, true);
  instruction.sources[index].payload = true;
  return index;
}

Address Decoder::address(int i, Space space) {
  if (operand(i).kind != Expr::Address || operand(i).items.empty()) reject("expected an address");
  const Expr& base = operand(i).items[0];
  if (base.kind == Expr::Name && builder.findRegister(base.name))
    return {source(base, b32, true), space, base.value};
  // A variable knows its own space, even where the instruction is generic.
  if (const auto symbol = builder.findSymbol(base.name)) space = symbol->space;
  return {source(base, b64), space, 0};
}

void Decoder::memberMask(int i) {
  source(i, b32);
  instruction.gather = Gather::Named;
}

void Decoder::branchTo(const std::string& label) {
  if (!builder.branchTo(label)) reject("unknown label " + label);
}

void Decoder::branchTable(const std::string& name) {
  if (!builder.branchTable(name)) reject("bad branch table " + name);
}

bool Decoder::returnToCaller() { return builder.returnToCaller(); }

} // namespace gpusim
