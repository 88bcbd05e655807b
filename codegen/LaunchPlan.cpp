#include "codegen/LaunchPlan.h"

#include "support/Errors.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;

namespace attnc {
namespace {

LaunchExpression::Op getBinaryOp(Operation* op) {
  using enum LaunchExpression::Op;
  if (isa_and_present<arith::AddIOp>(op)) return Add;
  if (isa_and_present<arith::SubIOp>(op)) return Subtract;
  if (isa_and_present<arith::MulIOp>(op)) return Multiply;
  if (isa_and_present<arith::DivUIOp, arith::DivSIOp>(op)) return Divide;
  if (isa_and_present<arith::MinSIOp>(op)) return Min;
  if (isa_and_present<arith::MaxSIOp>(op)) return Max;
  throw CompilerError("a launch expression must be integer arithmetic on parameters and constants");
}

} // namespace

LaunchExpression LaunchPlan::buildExpression(Value value) {
  if (auto constant = getConstantIntValue(value))
    return {LaunchExpression::Op::Constant, *constant};
  Operation* op = value.getDefiningOp();
  if (auto parameter = dyn_cast_if_present<tile::ParameterOp>(op)) {
    auto& names = artifact.parameters;
    const int64_t index = llvm::find(names, parameter.getKey()) - names.begin();
    if (index == std::ssize(names)) names.push_back(parameter.getKey().str());
    return {LaunchExpression::Op::Parameter, index};
  }
  if (isa_and_present<arith::ExtSIOp, arith::TruncIOp>(op))
    return buildExpression(op->getOperand(0));
  return {
      getBinaryOp(op), 0, {buildExpression(op->getOperand(0)), buildExpression(op->getOperand(1))}};
}

void LaunchPlan::reserveWorkspace(tile::KernelOp kernel) {
  for (auto op : llvm::make_early_inc_range(kernel.getOps<tile::ReserveOp>())) {
    LaunchExpression& maxBytes = artifact.workspaceBytes;
    LaunchExpression bytes = buildExpression(op.getBytes());
    if (maxBytes == LaunchExpression{})
      maxBytes = std::move(bytes);
    else if (!(maxBytes == bytes) &&
             (maxBytes.op != LaunchExpression::Op::Max || !(maxBytes.operands[1] == bytes)))
      maxBytes = {LaunchExpression::Op::Max, 0, {std::move(maxBytes), std::move(bytes)}};
    op.erase();
  }
}

Argument LaunchPlan::buildArgument(tile::ParameterOp parameter) {
  using enum Argument::Kind;
  Type type = parameter.getType();
  const auto kind = type.isF32() ? F32 : type.isF64() ? F64 : type.isInteger(32) ? I32 : I64;
  return {kind, buildExpression(parameter)};
}

} // namespace attnc
