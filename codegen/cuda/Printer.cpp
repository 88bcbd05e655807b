#include "codegen/cuda/Printer.h"

#include "codegen/cuda/Prelude.h"
#include "ir/dialects/Attn.h"
#include "support/Errors.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using llvm::formatv;

namespace attnc {
namespace {

bool isMinOrMax64(Operation* op) {
  return isa_and_present<arith::MinSIOp, arith::MaxSIOp>(op) &&
         op->getResult(0).getType().isInteger(64);
}

/// Returns the C++ template of an op's result. `$0`, `$1`, ... are its operands, `$T` is its result
/// type, and `$S` is the stored type of a scalar load.
StringRef getExpressionTemplate(Operation* op) {
  static const llvm::StringMap<StringRef> templates{
      {"arith.addi", "$0 + $1"},
      {"arith.subi", "$0 - $1"},
      {"arith.muli", "$0 * $1"},
      {"arith.divui", "udiv($0, $1)"},
      {"arith.remui", "urem($0, $1)"},
      {"arith.divsi", "$0 / $1"},
      {"arith.remsi", "$0 % $1"},
      {"arith.andi", "$0 & $1"},
      {"arith.ori", "$0 | $1"},
      {"arith.xori", "$0 ^ $1"},
      {"arith.shli", "$0 << $1"},
      {"arith.shrsi", "$0 >> $1"},
      {"arith.minsi", "min($0, $1)"},
      {"arith.maxsi", "max($0, $1)"},
      {"arith.addf", "$0 + $1"},
      {"arith.subf", "$0 - $1"},
      {"arith.mulf", "$0 * $1"},
      {"arith.divf", "$0 / $1"},
      {"arith.remf", "fmodf($0, $1)"},
      {"arith.negf", "-$0"},
      {"arith.maxnumf", "fmaxf($0, $1)"},
      {"arith.minimumf", "min_or_nan($0, $1)"},
      {"arith.maximumf", "max_or_nan($0, $1)"},
      {"arith.select", "$0 ? $1 : $2"},
      {"arith.extsi", "static_cast<$T>($0)"},
      {"arith.trunci", "static_cast<$T>($0)"},
      {"arith.extui", "static_cast<$T>($0)"},
      {"arith.sitofp", "static_cast<$T>($0)"},
      {"arith.fptosi", "static_cast<$T>($0)"},
      {"math.ctlz", "__clz($0)"},
      {"math.floor", "floorf($0)"},
      {"math.sqrt", "sqrtf($0)"},
      {"math.exp", "expf($0)"},
      {"math.exp2", "exp2f($0)"},
      {"math.log", "logf($0)"},
      {"math.log2", "log2f($0)"},
      {"math.tanh", "tanhf($0)"},
      {"math.sin", "sinf($0)"},
      {"math.cos", "cosf($0)"},
      {"math.powf", "powf($0, $1)"},
      {"math.absf", "fabsf($0)"},
      {"math.fma", "fmaf($0, $1, $2)"},
      {"tile.load_scalar", "fetch<$S>($0, $1)"},
      {"tile.store_scalar", "put($0, $1, $2)"},
      {"nv.get", "$0[$1]"},
      {"nv.slice", "$0 + $1"},
      {"nv.thread", "int(threadIdx.x)"},
      {"nv.shared", "int(__cvta_generic_to_shared(shared_memory))"}};
  static const llvm::StringMap<StringRef> comparisons{
      {"eq", "$0 == $1"},  {"ne", "$0 != $1"},  {"slt", "$0 < $1"},  {"sle", "$0 <= $1"},
      {"sgt", "$0 > $1"},  {"sge", "$0 >= $1"}, {"oeq", "$0 == $1"}, {"ogt", "$0 > $1"},
      {"oge", "$0 >= $1"}, {"olt", "$0 < $1"},  {"ole", "$0 <= $1"}, {"une", "$0 != $1"}};
  // Signed overflow is undefined in C++, which would let NVRTC remove the clamp of an index.
  static const llvm::StringMap<StringRef> wrapping{{"arith.addi", "wrapping_add($0, $1)"},
                                                   {"arith.subi", "wrapping_sub($0, $1)"},
                                                   {"arith.muli", "wrapping_mul($0, $1)"}};
  if (const StringRef pattern = wrapping.lookup(op->getName().getStringRef());
      !pattern.empty() && op->hasAttr(attn::kExact) && op->getResult(0).getType().isInteger(64))
    return pattern;
  // NVRTC's loop analysis takes exponential time on nested min and max, unless they are opaque.
  if (isMinOrMax64(op) && llvm::any_of(op->getOperands(), [](Value operand) {
        return isMinOrMax64(operand.getDefiningOp());
      }))
    return isa<arith::MinSIOp>(op) ? "opaque_min($0, $1)" : "opaque_max($0, $1)";
  static const llvm::StringMap<StringRef> calls{{"math.sin", "call_sinf($0)"},
                                                {"math.cos", "call_cosf($0)"},
                                                {"math.powf", "call_powf($0, $1)"}};
  if (op->hasAttr(nv::kNoInline)) return calls.lookup(op->getName().getStringRef());
  if (auto compare = dyn_cast<arith::CmpIOp>(op))
    return comparisons.lookup(stringifyEnum(compare.getPredicate()));
  if (auto compare = dyn_cast<arith::CmpFOp>(op))
    return comparisons.lookup(stringifyEnum(compare.getPredicate()));
  if (auto bitcast = dyn_cast<arith::BitcastOp>(op))
    return bitcast.getType().isF32() ? "__int_as_float($0)" : "__float_as_int($0)";
  return templates.lookup(op->getName().getStringRef());
}

struct Expression {
  std::string text;
  bool isCompound = false; ///< Needs parentheses as the operand of an operator.

  std::string parenthesize() const { return isCompound ? "(" + text + ")" : text; }
};

Expression printLiteral(TypedAttr constant) {
  if (auto floatConstant = dyn_cast<FloatAttr>(constant)) {
    const APFloat value = floatConstant.getValue();
    if (!value.isFinite())
      return {formatv("__int_as_float({0:x})", value.bitcastToAPInt().getZExtValue())};
    SmallString<24> digits;
    value.toString(digits, /*FormatPrecision=*/9);
    const bool isIntegerLiteral = digits.find_first_of(".E") == StringRef::npos;
    return {(digits + (isIntegerLiteral ? ".0f" : "f")).str(), value.isNegative()};
  }
  const int64_t value = cast<IntegerAttr>(constant).getValue().getSExtValue();
  if (constant.getType().isInteger(1)) return {value ? "true" : "false"};
  const std::string suffix = constant.getType().isInteger(64) ? "ll" : "";
  // C++ has no literal for the minimum value of a signed type.
  if (cast<IntegerAttr>(constant).getValue().isMinSignedValue())
    return {std::to_string(value + 1) + suffix + " - 1", true};
  return {std::to_string(value) + suffix, value < 0};
}

class KernelPrinter {
public:
  explicit KernelPrinter(std::string& out) : out(out) {}

  void print(tile::KernelOp kernel) {
    SmallVector<std::string> parameters;
    for (Operation& op : *kernel.getBody()) {
      if (auto parameter = dyn_cast<tile::ParameterOp>(op)) {
        parameters.push_back(formatv("{0} {1}", getCudaTypeName(parameter.getType()),
                                     declare(parameter, parameter.getKey())));
      } else if (auto map = dyn_cast<nv::TensorMapOp>(op)) {
        const std::string name = declare(map, "map");
        parameters.push_back("const __grid_constant__ TensorMap " + name);
        expressions[map] = {"reinterpret_cast<long long>(&" + name + ")"};
      }
    }
    auto launch = *kernel.getOps<nv::LaunchOp>().begin();
    // ptxas honours setmaxnreg only if the second bound is given.
    printLine(formatv("\nextern \"C\" __global__ void __launch_bounds__({0}, 1) {1}(\n    {2}) {{",
                      launch.getThreads(), kernel.getKernelName(),
                      llvm::join(parameters, ",\n    ")));
    printBlock(*kernel.getBody());
    printLine("}");
  }

private:
  void printLine(const Twine& text) { out += std::string(2 * depth, ' ') + text.str() + "\n"; }

  /// Assigns `value` a name that is unique in the current scope.
  std::string declare(Value value, StringRef fallback) {
    auto location = dyn_cast<NameLoc>(value.getLoc());
    std::string baseName = (location ? location.getName().getValue() : fallback).str();
    std::ranges::replace_if(baseName, [](char c) { return !llvm::isAlnum(c); }, '_');
    std::string name = baseName;
    for (int n = 2; llvm::is_contained(namesInScope, name); ++n)
      name = baseName + "_" + std::to_string(n);
    namesInScope.push_back(name);
    expressions[value] = {name};
    return name;
  }

  /// Finds the unnamed values that can be inlined into their only user. A register read is inlined
  /// only if there is no write between it and the user's statement.
  void findInlinableOps(Block& block) {
    DenseMap<Operation*, int> writesAfterStatement;
    int writes = 0;
    for (Operation& op : llvm::reverse(block)) {
      auto ptx = dyn_cast<nv::PtxOp>(op);
      const bool isValue = ptx ? ptx.getPure() && ptx.getResult()
                               : op.getNumResults() && !getExpressionTemplate(&op).empty();
      Operation* user = op.hasOneUse() ? *op.user_begin() : nullptr;
      // An inlined loop bound would be reevaluated in every iteration.
      if (isValue && user && user->getBlock() == &block && !isa<NameLoc>(op.getLoc()) &&
          !isa<scf::ForOp>(user) && (!isa<nv::GetOp>(op) || writesAfterStatement[user] == writes)) {
        inlinedOps.insert(&op);
        const int statement = writesAfterStatement[user];
        writesAfterStatement[&op] = statement;
        continue;
      }
      if (!isValue && !isMemoryEffectFree(&op)) ++writes;
      writesAfterStatement[&op] = writes;
    }
  }

  std::string getText(Value value) { return expressions[value].text; }

  Expression buildExpression(Operation* op) {
    if (auto ptx = dyn_cast<nv::PtxOp>(op)) {
      auto arguments =
          llvm::map_range(ptx.getInputs(), [&](Value input) { return getText(input); });
      return {formatv("{0}({1})", ptx.getMnemonic(), llvm::join(arguments, ", "))};
    }
    StringRef rest = getExpressionTemplate(op);
    if (rest.empty())
      throw CompilerError("CUDA has no rule for " + op->getName().getStringRef().str());
    Expression result{"", !rest.ends_with(")") && !rest.ends_with("]")};
    while (!rest.empty()) {
      auto [before, after] = rest.split('$');
      result.text += before;
      if (after.starts_with("T")) {
        result.text += getCudaTypeName(op->getResultTypes()[0]);
      } else if (after.starts_with("S")) {
        result.text += getCudaTypeName(cast<tile::LoadScalarOp>(op).getStored());
      } else if (!after.empty()) {
        const Expression& operand = expressions[op->getOperand(after.front() - '0')];
        result.text +=
            result.isCompound || after.substr(1, 1) == "[" ? operand.parenthesize() : operand.text;
      }
      rest = after.substr(1);
    }
    return result;
  }

  void printBlock(Block& block) {
    const size_t outerNameCount = namesInScope.size();
    ++depth;
    findInlinableOps(block);
    for (Operation& op : block) printStatement(&op);
    --depth;
    namesInScope.truncate(outerNameCount);
  }

  void printStatement(Operation* op) {
    if (isa<tile::ParameterOp, tile::ReserveOp, nv::TensorMapOp, scf::YieldOp>(op)) return;
    if (auto constant = dyn_cast<arith::ConstantOp>(op)) {
      expressions[constant] = printLiteral(constant.getValue());
    } else if (auto launch = dyn_cast<nv::LaunchOp>(op)) {
      printLine("const int " + declare(launch.getBody()->getArgument(0), "block") +
                " = blockIdx.x;");
      --depth;
      printBlock(*launch.getBody());
      ++depth;
    } else if (auto loop = dyn_cast<scf::ForOp>(op)) {
      printLoop(loop);
    } else if (auto branch = dyn_cast<scf::IfOp>(op)) {
      printLine("if (" + getText(branch.getCondition()) + ") {");
      printBlock(*branch.thenBlock());
      if (branch.elseBlock()) {
        printLine("} else {");
        printBlock(*branch.elseBlock());
      }
      printLine("}");
    } else if (auto array = dyn_cast<nv::AllocateOp>(op)) {
      printLine(formatv("{0} {1}[{2}];", getCudaTypeName(array.getType().getElementType()),
                        declare(array, "registers"), array.getType().getSize()));
    } else if (auto set = dyn_cast<nv::SetOp>(op)) {
      printLine(formatv("{0}[{1}] = {2};", expressions[set.getArray()].parenthesize(),
                        getText(set.getIndex()), getText(set.getValue())));
    } else if (auto multiply = dyn_cast<arith::MulUIExtendedOp>(op)) {
      const std::string name = declare(multiply.getLow(), "wide");
      printLine(formatv("const unsigned long long {0} = 1ull * unsigned({1}) * unsigned({2});",
                        name, getText(multiply.getLhs()), getText(multiply.getRhs())));
      expressions[multiply.getLow()] = {"int(" + name + ")"};
      expressions[multiply.getHigh()] = {"int(" + name + " >> 32)"};
    } else {
      printValue(op);
    }
  }

  void printValue(Operation* op) {
    Expression expression = buildExpression(op);
    if (op->getNumResults() == 0) return printLine(expression.text + ";");
    Value result = op->getResult(0);
    if (inlinedOps.contains(op) || isa<nv::SliceOp>(op))
      expressions[result] = std::move(expression);
    else
      printLine(formatv("const {0} {1} = {2};", getCudaTypeName(result.getType()),
                        declare(result, "t"), expression.text));
  }

  void printLoop(scf::ForOp loop) {
    // By default NVRTC would also unroll the main loop, which causes register spills.
    const bool hasConstantUpperBound = loop.getUpperBound().getDefiningOp<arith::ConstantOp>();
    printLine(loop->hasAttr(nv::kUnrolled) ? "#pragma unroll"
              : hasConstantUpperBound      ? "#pragma unroll 8"
                                           : "#pragma unroll 1");
    const std::string step = getText(loop.getStep()),
                      index = declare(loop.getInductionVar(), "iteration");
    printLine(formatv("for (int {0} = {1}; {0} < {2}; {3}) {{", index,
                      getText(loop.getLowerBound()), getText(loop.getUpperBound()),
                      step == "1" ? "++" + index : index + " += " + step));
    printBlock(*loop.getBody());
    printLine("}");
    namesInScope.pop_back();
  }

  std::string& out;
  int depth = 0;
  SmallVector<std::string> namesInScope;
  DenseMap<Value, Expression> expressions;
  DenseSet<Operation*> inlinedOps;
};

} // namespace

std::string printCuda(ModuleOp module) {
  std::string source = printPrelude(module);
  for (auto kernel : module.getOps<tile::KernelOp>()) KernelPrinter(source).print(kernel);
  return source;
}

} // namespace attnc
