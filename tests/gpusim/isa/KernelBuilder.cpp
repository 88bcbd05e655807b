#include "isa/KernelBuilder.h"

#include <algorithm>
#include <set>

namespace gpusim {
namespace {

/// Returns the aligned start of `variable`, and moves `end` past it.
uint32_t place(const Variable& variable, uint32_t& end) {
  const uint32_t start = (end + variable.alignment - 1) / variable.alignment * variable.alignment;
  end = start + variable.bytes;
  return start;
}

using SpecialValue = uint32_t (*)(const ThreadPlace&, int axis);

SpecialValue specialNamed(std::string_view name) {
  using P = const ThreadPlace&;
  static const std::map<std::string_view, SpecialValue> specials{
      {"%tid", [](P p, int axis) { return p.thread[axis]; }},
      {"%ntid", [](P p, int axis) { return p.blockSize[axis]; }},
      {"%ctaid", [](P p, int axis) { return p.block[axis]; }},
      {"%nctaid", [](P p, int axis) { return p.gridSize[axis]; }},
      {"%laneid", [](P p, int) { return p.linearThread % warpSize; }},
      {"%warpid", [](P p, int) { return p.linearThread / warpSize; }},
      {"%smid", [](P p, int) { return p.sm; }},
      {"%nsmid", [](P p, int) { return p.sms; }},
      {"%dynamic_smem_size", [](P p, int) { return p.dynamicShared; }},
      {"%lanemask_eq", [](P p, int) { return laneBit(p.linearThread % warpSize); }},
      {"%lanemask_lt", [](P p, int) { return laneBit(p.linearThread % warpSize) - 1; }},
      {"%lanemask_le", [](P p, int) { return 2 * laneBit(p.linearThread % warpSize) - 1; }},
      {"%lanemask_ge", [](P p, int) { return -laneBit(p.linearThread % warpSize); }},
      {"%lanemask_gt", [](P p, int) { return -(2 * laneBit(p.linearThread % warpSize)); }},
      {"%cluster_ctarank", [](P, int) { return 0U; }},
      {"%cluster_nctarank", [](P, int) { return 1U; }},
      {"WARP_SZ", [](P, int) { return uint32_t{warpSize}; }}};
  const auto found = specials.find(name);
  return found == specials.end() ? nullptr : found->second;
}

void collectNames(const Expr& expr, std::set<std::string>& names) {
  if (expr.kind == Expr::Name && !expr.name.starts_with('%')) names.insert(expr.name);
  for (const Expr& item : expr.items) collectNames(item, names);
}

/// Whether the statement is a wait, a fence or a barrier.
bool synchronises(const Statement& statement) {
  const auto contains = [&](std::string_view word) {
    return std::ranges::any_of(statement.modifiers,
                               [&](const std::string& m) { return m.find(word) != m.npos; });
  };
  const std::string& opcode = statement.opcode;
  return opcode == "bar" || opcode == "barrier" || opcode == "fence" || opcode == "membar" ||
         contains("wait") || contains("fence");
}

/// A deleted wait succeeds at once.
void passAtOnce(Warp& warp) {
  for (size_t i = 0; i < warp.instruction->results.size(); ++i) warp.writePredicate(i, allLanes);
}

} // namespace

Kernel decodeKernel(const ModuleContext& module, const Function& function) {
  return KernelBuilder(module, function).build();
}

KernelBuilder::KernelBuilder(const ModuleContext& module, const Function& function)
    : module(module), entry(function) {}

Kernel KernelBuilder::build() {
  kernel.name = entry.name;
  kernel.bounds = entry.bounds;
  Frame top{entry, nullptr};
  for (const Variable& parameter : entry.parameters) {
    const uint32_t offset = place(parameter, kernel.parameterBytes);
    kernel.parameters.push_back({offset, static_cast<uint32_t>(parameter.bytes)});
    top.symbols[&parameter] = {Space::Param, offset};
  }
  layOutShared();
  expand(top);
  Instruction& end = kernel.code.emplace_back();
  end.run = [](Warp& warp) { warp.exit(); };
  end.opcode = end.text = "ret";
  return std::move(kernel);
}

// Static variables come first; every `extern` one names the dynamic part that follows.
void KernelBuilder::layOutShared() {
  std::vector<const Function*> reached{&entry};
  std::set<std::string> names;
  std::map<std::string, const Variable*> variables;
  for (size_t i = 0; i < reached.size(); ++i) {
    for (const Statement& statement : reached[i]->statements)
      for (const Expr& operand : statement.operands) collectNames(operand, names);
    for (const Scope& scope : reached[i]->scopes)
      for (const auto& [name, variable] : scope.variables)
        if (variable.space == Space::Shared) variables[reached[i]->name + name] = &variable;
    for (const Function& callee : module.syntax.functions)
      if (names.contains(callee.name) && std::ranges::count(reached, &callee) == 0)
        reached.push_back(&callee);
  }
  for (const auto& [name, variable] : module.syntax.variables)
    if (variable.space == Space::Shared && names.contains(name)) variables[name] = &variable;

  uint32_t end = sharedBase;
  Variable dynamic{.alignment = 1};
  for (const auto& [name, variable] : variables) {
    if (variable->isExtern)
      dynamic.alignment = std::max(dynamic.alignment, variable->alignment);
    else
      sharedAddresses[variable] = place(*variable, end);
  }
  const uint32_t dynamicStart = place(dynamic, end);
  for (const auto& [name, variable] : variables) sharedAddresses.emplace(variable, dynamicStart);
  kernel.staticShared = dynamicStart - sharedBase;
}

void KernelBuilder::expand(Frame& expansion) {
  frame = &expansion;
  std::vector<int> starts;
  for (const Statement& statement : expansion.function.statements) {
    starts.push_back(static_cast<int>(kernel.code.size()));
    expansion.statement = &statement;
    if (statement.opcode == "call")
      inlineCall(statement);
    else
      decode(statement);
  }
  starts.push_back(static_cast<int>(kernel.code.size()));
  for (const size_t branch : expansion.branches)
    for (int& target : kernel.code[branch].targets) target = starts[target];
  frame = expansion.caller;
}

void KernelBuilder::decode(const Statement& statement) {
  Instruction& instruction = kernel.code.emplace_back();
  instruction.line = statement.line;
  instruction.text = statement.text;
  instruction.opcode = statement.opcode;
  if (statement.guard) {
    instruction.guard = findRegister(statement.guard->name);
    if (!instruction.guard) reject("unknown predicate " + statement.guard->name);
    instruction.guard->negated = statement.guard->negated;
  }
  Decoder decoder(*this, statement, instruction);
  constexpr bool (*families[])(Decoder&) = {
      decodeMove,    decodeFloating, decodeInteger,  decodeCompare, decodeMemory,
      decodeControl, decodeBarrier,  decodeMbarrier, decodeCopy,    decodeMatrix};
  if (std::ranges::none_of(families, [&](auto family) { return family(decoder); }))
    reject("unknown instruction " + statement.opcode);
  decoder.finish();
  if (synchronises(statement) && module.dropsSync(kernel.name, statement)) {
    instruction.run = passAtOnce;
    instruction.gather = Gather::None;
  }
}

void KernelBuilder::inlineCall(const Statement& call) {
  const auto name = std::ranges::find(call.operands, Expr::Name, &Expr::kind);
  if (name == call.operands.end() || call.guard) reject("only plain, direct calls are simulated");
  const auto callee = std::ranges::find(module.syntax.functions, name->name, &Function::name);
  if (callee == module.syntax.functions.end())
    reject("the module does not define function " + name->name);
  for (const Frame* outer = frame; outer; outer = outer->caller)
    if (&outer->function == &*callee) reject("recursion is not simulated");

  Frame inner{*callee, frame};
  const auto bind = [&](const std::vector<Variable>& formals, const std::vector<Expr>& actuals) {
    if (formals.size() != actuals.size()) reject("wrong number of arguments");
    for (size_t i = 0; i < formals.size(); ++i) {
      const std::optional<Symbol> actual = findSymbol(actuals[i].name);
      if (!actual) reject("arguments must be .param variables");
      inner.symbols[&formals[i]] = *actual;
    }
  };
  const std::vector<Expr> none;
  bind(callee->returns, name == call.operands.begin() ? none : call.operands.front().items);
  bind(callee->parameters, name + 1 == call.operands.end() ? none : name[1].items);
  expand(inner);
}

void KernelBuilder::reject(const std::string& why) const {
  throw Fault(Rule::Unsupported,
              format("in kernel %s, PTX line %d: %s", kernel.name.c_str(), frame->statement->line,
                     frame->statement->text.c_str()),
              why);
}

const Variable* KernelBuilder::findVariable(const std::string& name) const {
  const Function& function = frame->function;
  const size_t digits = name.find_last_not_of("0123456789") + 1;
  const std::string family = name.substr(0, digits) + "<>";
  for (int i = frame->statement->scope; i >= 0; i = function.scopes[i].parent) {
    const auto& variables = function.scopes[i].variables;
    if (const auto found = variables.find(name); found != variables.end()) return &found->second;
    if (const auto found = variables.find(family); found != variables.end() && digits < name.size())
      if (std::stoll(name.substr(digits)) < found->second.range) return &found->second;
  }
  for (const auto* list : {&function.parameters, &function.returns})
    if (const auto found = std::ranges::find(*list, name, &Variable::name); found != list->end())
      return &*found;
  const auto found = module.syntax.variables.find(name);
  return found == module.syntax.variables.end() ? nullptr : &found->second;
}

Operand KernelBuilder::newRegister(uint8_t bytes) {
  const Operand operand{kernel.slots, bytes};
  kernel.slots += operand.wide() ? 2 : 1;
  return operand;
}

std::optional<Operand> KernelBuilder::findSpecial(const std::string& name) {
  if (const auto found = builtIns.find(name); found != builtIns.end()) return found->second;
  if (name == "_") return builtIns[name] = newRegister(8);
  if (name == "%carry") return builtIns[name] = newRegister(1);
  const size_t dot = name.find('.');
  const SpecialValue value = specialNamed(name.substr(0, dot));
  const int axis = dot == name.npos ? 0 : name.back() - 'x';
  if (!value || axis < 0 || axis > 2) return std::nullopt;
  kernel.specials.push_back({newRegister(4), value, axis});
  return builtIns[name] = kernel.specials.back().operand;
}

std::optional<Operand> KernelBuilder::findRegister(const std::string& name) {
  const Variable* variable = findVariable(name);
  if (!variable) return findSpecial(name);
  if (variable->space != Space::Register) return std::nullopt;
  const int64_t index = variable->range ? std::stoll(name.substr(variable->name.size())) : 0;
  const auto [found, added] = frame->registers.try_emplace({variable, index});
  if (added) found->second = newRegister(variable->type.bytes);
  return found->second;
}

std::optional<KernelBuilder::Symbol> KernelBuilder::findSymbol(const std::string& name) {
  const Variable* variable = findVariable(name);
  if (!variable || variable->space == Space::Register) return std::nullopt;
  if (variable->space == Space::Global) return Symbol{Space::Global, module.addressOf(*variable)};
  if (variable->space == Space::Shared) return Symbol{Space::Shared, sharedAddresses.at(variable)};
  // The arguments of calls live in local memory too.
  const auto [found, added] = frame->symbols.try_emplace(variable);
  if (added) found->second = {Space::Local, place(*variable, kernel.localBytes)};
  return found->second;
}

Operand KernelBuilder::constant(uint64_t bits, uint8_t bytes) {
  const auto [found, added] = constants.try_emplace({bits, bytes == 8});
  if (added) {
    found->second = newRegister(bytes);
    kernel.constants.push_back({found->second, bits});
  }
  return {found->second.slot, bytes};
}

void KernelBuilder::addTarget(int statement) {
  if (kernel.code.back().targets.empty()) frame->branches.push_back(kernel.code.size() - 1);
  kernel.code.back().targets.push_back(statement);
}

bool KernelBuilder::branchTo(const std::string& label) {
  const std::vector<Scope>& scopes = frame->function.scopes;
  for (int i = frame->statement->scope; i >= 0; i = scopes[i].parent) {
    if (const auto found = scopes[i].labels.find(label); found != scopes[i].labels.end()) {
      addTarget(found->second);
      return true;
    }
  }
  return false;
}

bool KernelBuilder::branchTable(const std::string& name) {
  const std::vector<Scope>& scopes = frame->function.scopes;
  for (int i = frame->statement->scope; i >= 0; i = scopes[i].parent)
    if (const auto found = scopes[i].branchTables.find(name); found != scopes[i].branchTables.end())
      return std::ranges::all_of(found->second, [&](auto& label) { return branchTo(label); });
  return false;
}

bool KernelBuilder::returnToCaller() {
  if (frame->caller) addTarget(static_cast<int>(frame->function.statements.size()));
  return frame->caller != nullptr;
}

} // namespace gpusim
