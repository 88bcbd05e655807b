#pragma once

#include "ptx/Numbers.h"

#include <array>
#include <string>
#include <unordered_map>
#include <vector>

namespace gpusim {

enum class Space : uint8_t { Generic, Register, Global, Shared, Local, Param };

/// An operand as written.
struct Expr {
  enum Kind {
    Name,    ///< `name` or `name+value`
    Integer, ///< `value`
    Single,  ///< `value` holds a float's bits
    Double,  ///< `value` holds a double's bits
    List,    ///< `{a, b}`, `(a, b)` or `a|b`
    Address, ///< `[items]`
  };
  Kind kind = Name;
  std::string name;
  int64_t value = 0;
  bool negated = false;
  std::vector<Expr> items;
};

struct Statement {
  int line = 0;
  int scope = 0;
  std::string text;
  std::optional<Expr> guard;
  std::string opcode;
  std::vector<std::string> modifiers;
  std::vector<Expr> operands;
};

struct Variable {
  std::string name;
  Space space = Space::Register;
  Type type;
  uint32_t alignment = 1;
  uint64_t bytes = 0;
  bool isExtern = false;
  int64_t range = 0; ///< N of `%r<N>`.
  std::vector<Expr> initialiser;
};

/// What one pair of braces declares.
struct Scope {
  int parent = -1;
  std::unordered_map<std::string, Variable> variables;
  std::unordered_map<std::string, int> labels; ///< To the index of the next statement.
  std::unordered_map<std::string, std::vector<std::string>> branchTables;
};

struct LaunchBounds {
  std::array<uint32_t, 3> requiredThreads{};
  uint32_t maxThreads = 0;
  uint32_t minBlocksPerSm = 0;
  uint32_t maxRegisters = 0;
};

struct Function {
  std::string name;
  bool isKernel = false;
  LaunchBounds bounds;
  std::vector<Variable> returns;
  std::vector<Variable> parameters;
  std::vector<Scope> scopes;
  std::vector<Statement> statements;
};

struct ModuleSyntax {
  int version = 0; ///< 87 for PTX 8.7.
  int sm = 0;
  bool archSpecific = false; ///< The `a` of sm_90a.
  std::unordered_map<std::string, Variable> variables;
  std::vector<Function> functions;
};

/// Throws a Fault that names the line of anything it cannot read.
ModuleSyntax parsePtx(std::string_view text);

} // namespace gpusim
