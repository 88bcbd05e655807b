#pragma once

#include "machine/Block.h"

#include <functional>
#include <initializer_list>

namespace gpusim {

/// What decoding needs from the module that is being loaded.
struct ModuleContext {
  const ModuleSyntax& syntax;
  /// Gives the address of a `.global` or `.const` variable.
  std::function<uint64_t(const Variable&)> addressOf;
  /// Sees each wait, fence and barrier once, in order; returns true to delete it.
  std::function<bool(const std::string& kernel, const Statement&)> dropsSync;
};

/// Throws a Fault that names any instruction or modifier that the simulator does not know.
Kernel decodeKernel(const ModuleContext& module, const Function& function);

/// A memory operand: a source register plus an offset.
struct Address {
  int source;
  Space space;
  int64_t offset;

  uint64_t of(const Warp& warp, int lane) const {
    const uint64_t sum = warp.value(source, lane) + offset;
    // Addresses in these spaces have 32 bits, and compilers let sums wrap.
    return space == Space::Shared || space == Space::Local ? static_cast<uint32_t>(sum) : sum;
  }
};

class KernelBuilder;

/// Turns one statement into an Instruction. A decoding function takes the modifiers that it
/// understands, in any order; one that is left over is an error.
class Decoder {
public:
  Decoder(KernelBuilder& builder, const Statement& statement, Instruction& instruction);

  const std::string& opcode() const { return statement.opcode; }
  bool take(std::string_view modifier);
  void expect(std::string_view modifier);
  /// The position in `choices` of the modifier that was taken, or -1.
  int takeOneOf(std::initializer_list<std::string_view> choices);
  int expectOneOf(std::initializer_list<std::string_view> choices);
  std::optional<Type> maybeType();
  Type takeType();
  Space takeSpace();
  /// Takes `.rn`, `.rz`, `.rm`, `.rp` or `.rna`.
  std::optional<Rounding> takeRounding();
  /// Takes a shape such as `.m16n8k16`.
  std::array<int, 3> takeShape();
  /// Takes scopes and cache hints, which change no result within one block.
  void skipHints();

  int operandCount() const { return static_cast<int>(statement.operands.size()); }
  const Expr& operand(int i) const;
  /// The elements of operand `i`, or the operand alone if it is no list.
  std::vector<Expr> elements(int i) const;
  int64_t literal(int i) const;
  /// These return the index of the new result or source. With `mayBeWider`, as in ld, st and cvt,
  /// the register may be larger than the type.
  int result(const Expr& expr, Type type, bool mayBeWider = false);
  int source(const Expr& expr, Type type, bool mayBeWider = false);
  int result(int i, Type type) { return result(operand(i), type); }
  int source(int i, Type type) { return source(operand(i), type); }
  /// A source that is only carried to memory, and so may be uninitialised.
  int payload(const Expr& expr, Type type);
  Address address(int i, Space space);
  /// Adds the lanes named by operand `i` as the last source, and waits for them.
  void memberMask(int i);
  void branchTo(const std::string& label);
  void branchTable(const std::string& name);
  /// In a called function, branches to its end and returns true.
  bool returnToCaller();

  void requireSm(int sm) const;
  void requireSm90a() const;
  bool targetIsArchSpecific() const;
  [[noreturn]] void reject(const std::string& why) const;
  void finish() const;

  Instruction& instruction;

private:
  Operand resolve(const Expr& expr, Type type, bool mayBeWider);

  KernelBuilder& builder;
  const Statement& statement;
  std::vector<std::string_view> modifiers;
};

// One function for each family. Each returns false if the opcode is not its own.
bool decodeInteger(Decoder& d);
bool decodeFloating(Decoder& d);
bool decodeCompare(Decoder& d);
bool decodeMove(Decoder& d);
bool decodeMemory(Decoder& d);
bool decodeControl(Decoder& d);
bool decodeBarrier(Decoder& d);
bool decodeMbarrier(Decoder& d);
bool decodeCopy(Decoder& d);
bool decodeMatrix(Decoder& d);

} // namespace gpusim
