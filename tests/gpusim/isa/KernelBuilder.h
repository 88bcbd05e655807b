#pragma once

#include "isa/Decoder.h"

#include <map>

namespace gpusim {

/// Resolves names, lays out memory and inlines calls, so that a Kernel is one flat array of code.
class KernelBuilder {
public:
  struct Symbol {
    Space space;
    uint64_t address;
  };

  KernelBuilder(const ModuleContext& module, const Function& function);
  Kernel build();

  std::optional<Operand> findRegister(const std::string& name);
  std::optional<Symbol> findSymbol(const std::string& name);
  Operand constant(uint64_t bits, uint8_t bytes);
  /// These add targets to the instruction that is being decoded, and return false on a bad name.
  bool branchTo(const std::string& label);
  bool branchTable(const std::string& name);
  bool returnToCaller();
  [[noreturn]] void reject(const std::string& why) const;

  const ModuleContext& module;

private:
  /// One expansion of a function.
  struct Frame {
    const Function& function;
    Frame* caller;
    const Statement* statement = nullptr;
    std::map<std::pair<const Variable*, int64_t>, Operand> registers;
    std::map<const Variable*, Symbol> symbols;
    std::vector<size_t> branches; ///< Instructions whose targets are still statement indices.
  };

  const Variable* findVariable(const std::string& name) const;
  std::optional<Operand> findSpecial(const std::string& name);
  Operand newRegister(uint8_t bytes);
  void layOutShared();
  void expand(Frame& frame);
  void inlineCall(const Statement& call);
  void decode(const Statement& statement);
  void addTarget(int statement);

  const Function& entry;
  Kernel kernel;
  Frame* frame = nullptr;
  std::map<const Variable*, uint32_t> sharedAddresses;
  std::map<std::pair<uint64_t, bool>, Operand> constants;
  std::map<std::string, Operand> builtIns;
};

} // namespace gpusim
