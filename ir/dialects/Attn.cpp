#include "ir/dialects/Attn.h"

#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

#include "ir/dialects/Attn.dialect-defs.inc"
#define GET_TYPEDEF_CLASSES
#include "ir/dialects/Attn.typedef-defs.inc"
#define GET_OP_CLASSES
#include "ir/dialects/Attn.op-defs.inc"

using namespace mlir;

namespace attnc::attn {

void AttnDialect::initialize() {
  addTypes<
#define GET_TYPEDEF_LIST
#include "ir/dialects/Attn.typedef-defs.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "ir/dialects/Attn.op-defs.inc"
      >();
}

LogicalResult TensorType::verify(function_ref<InFlightDiagnostic()> emitError, StringRef axes,
                                 Type /*elementType*/) {
  for (char axis : axes)
    if (axes.count(axis) > 1) return emitError() << "axis " << axis << " is named twice";
  return success();
}

std::string without(StringRef axes, StringRef others) {
  std::string difference;
  llvm::copy_if(axes, std::back_inserter(difference),
                [&](char axis) { return !others.contains(axis); });
  return difference;
}

Value buildMap(OpBuilder& builder, Location loc, Type resultType, ValueRange inputs,
               function_ref<Value(ValueRange)> body) {
  auto map = MapOp::create(builder, loc, resultType, inputs);
  OpBuilder::InsertionGuard guard(builder);
  Block* block = builder.createBlock(&map.getRegion());
  for (Value input : inputs) block->addArgument(elementOf(input), loc);
  YieldOp::create(builder, loc, body(block->getArguments()));
  return map;
}

namespace {

LogicalResult verifySoftmaxRowResult(Operation* op) {
  Value softmax = op->getOperand(0);
  if (!softmax.getDefiningOp<SoftmaxOp>() ||
      getAxes(op->getResult(0)) != getAxes(softmax).drop_back())
    return op->emitOpError("must produce one value per row of an attn.softmax");
  return success();
}

LogicalResult verifyScalarRegion(Operation* op, ValueRange inputs, Type yieldType) {
  Block& block = op->getRegion(0).front();
  if (!llvm::equal(block.getArgumentTypes(), llvm::map_range(inputs, elementOf)))
    return op->emitOpError("needs one region argument for each input, of its element type");
  for (Value input : inputs)
    if (std::string droppedAxes = without(getAxes(input), getAxes(op->getResult(0)));
        !droppedAxes.empty())
      return op->emitOpError("drops axes of an input: ") << droppedAxes;
  auto yield = dyn_cast<YieldOp>(block.back());
  if (!yield || yield.getValue().getType() != yieldType)
    return op->emitOpError("must yield ") << yieldType;
  return success();
}

} // namespace

void ParameterOp::getAsmResultNames(OpAsmSetValueNameFn setName) { setName(getResult(), getKey()); }
void InputOp::getAsmResultNames(OpAsmSetValueNameFn setName) { setName(getResult(), getKey()); }
void IndexOp::getAsmResultNames(OpAsmSetValueNameFn setName) { setName(getResult(), getAxis()); }

LogicalResult StatisticsOp::verify() { return verifySoftmaxRowResult(*this); }
LogicalResult LogSumExpOp::verify() { return verifySoftmaxRowResult(*this); }
LogicalResult SinkWeightOp::verify() { return verifySoftmaxRowResult(*this); }

LogicalResult GatherOp::verify() {
  if (!getTable().getDefiningOp<InputOp>() || getAxes(getTable()).size() != 1)
    return emitOpError("requires its source tensor to be an attn.input with one axis");
  if (getAxes(getOffsets()) != getAxes(getResult()) || !elementOf(getOffsets()).isInteger(32))
    return emitOpError("needs an i32 offset for each element of the result");
  return success();
}

LogicalResult ReduceOp::verify() {
  if (getReductionAxes(*this).empty() ||
      !without(getAxes(getResult()), getAxes(getValue())).empty())
    return emitOpError("must reduce at least one axis and add none");
  return success();
}

LogicalResult ContractOp::verify() {
  if (getReductionAxes(*this).empty() ||
      getReductionAxes(*this) != without(getAxes(getRhs()), getAxes(getResult())))
    return emitOpError("must sum over some axes, which both factors have");
  std::string unknownAxes =
      without(without(getAxes(getResult()), getAxes(getLhs())), getAxes(getRhs()));
  if (!unknownAxes.empty()) return emitOpError("has axes that neither factor has: ") << unknownAxes;
  return success();
}

LogicalResult MapOp::verifyRegions() {
  return verifyScalarRegion(*this, getInputs(), elementOf(getResult()));
}

LogicalResult MaskOp::verifyRegions() {
  if (!llvm::all_of(getResult().getUsers(),
                    llvm::IsaPred<MaskOp, SoftmaxOp, SoftmaxFromStatisticsOp>))
    return emitOpError("may be used only by a mask or a softmax");
  return verifyScalarRegion(*this, getInputs(), IntegerType::get(getContext(), 1));
}

LogicalResult IndexOp::verify() {
  if (getAxis().size() != 1 || !getAxes((*this)->getParentOp()->getResult(0)).contains(getAxis()))
    return emitOpError("names no axis of the result: ") << getAxis();
  return success();
}

} // namespace attnc::attn
