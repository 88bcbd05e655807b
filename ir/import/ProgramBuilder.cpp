#include "ir/import/ProgramBuilder.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "llvm/Support/SaveAndRestore.h"

using namespace mlir;

namespace attnc {
namespace {

std::string getCapturedTensorAxis(int tensorIndex) {
  return {static_cast<char>('A' + tensorIndex)};
}

} // namespace

ProgramBuilder::ProgramBuilder(ModuleOp module, const Variant& variant)
    : ImplicitLocOpBuilder(module.getLoc(), module.getBodyRegion()), variant(variant),
      computeType(
          getElementType(variant.element == DataType::F64 ? DataType::F64 : DataType::F32)) {
  auto staticAxisSizes =
      getDictionaryAttr({getNamedAttr("d", getI32IntegerAttr(variant.headDim)),
                         getNamedAttr("e", getI32IntegerAttr(variant.valueDim))});
  NamedAttrList capturedAxisSizes;
  for (int n = 0; n < std::ssize(variant.tables); ++n)
    capturedAxisSizes.append(getCapturedTensorAxis(n),
                             getStringAttr("tensor" + Twine(n) + ".count"));
  auto op = attn::ProgramOp::create(
      *this, "attention", staticAxisSizes,
      capturedAxisSizes.empty() ? nullptr : getDictionaryAttr(capturedAxisSizes));
  programBlock = createBlock(&op.getRegion());
}

Location ProgramBuilder::getNameLocation(const Twine& name) {
  return NameLoc::get(getStringAttr(name));
}

Type ProgramBuilder::getElementType(DataType dtype) {
  switch (dtype) {
  case DataType::F16: return getF16Type();
  case DataType::BF16: return getBF16Type();
  case DataType::F32: return getF32Type();
  case DataType::F64: return getF64Type();
  default: return getIntegerType(8 * getByteWidth(dtype));
  }
}

Value ProgramBuilder::buildInteger(int64_t value, unsigned bits) {
  return arith::ConstantIntOp::create(*this, value, bits);
}

Value ProgramBuilder::buildFloat(double value) {
  return arith::ConstantOp::create(*this, getFloatAttr(computeType, value));
}

template <typename Op, typename... Arguments>
Op ProgramBuilder::createInProgram(Arguments&&... arguments) {
  OpBuilder programBuilder = OpBuilder::atBlockEnd(programBlock);
  return Op::create(programBuilder, std::forward<Arguments>(arguments)...);
}

Value ProgramBuilder::buildParameter(const Twine& key, Type type, bool indirect) {
  return createInProgram<attn::ParameterOp>(getNameLocation(key), type, key.str(), indirect);
}

Value ProgramBuilder::buildInput(const Twine& key, StringRef axes, Type storedType, Type valueType,
                                 LayoutClass layout) {
  return createInProgram<attn::InputOp>(getNameLocation(key), attn::makeTensorType(axes, valueType),
                                        key.str(), storedType, layout >= LayoutClass::Contiguous,
                                        layout == LayoutClass::Aligned);
}

Value ProgramBuilder::buildCapturedTensor(const Twine& key, int tensorIndex) {
  Type storedType = getElementType(variant.tables[tensorIndex].element);
  return buildInput(key, getCapturedTensorAxis(tensorIndex), storedType,
                    isa<FloatType>(storedType) ? computeType : storedType, LayoutClass::Strided);
}

Value ProgramBuilder::buildGather(Value tensor, Value offsets, Value indices, bool diagonal) {
  return createInProgram<attn::GatherOp>(
      tensor.getLoc(), attn::makeTensorType(attn::getAxes(offsets), attn::elementOf(tensor)),
      tensor, offsets, indices, diagonal);
}

ProgramBuilder::Body ProgramBuilder::buildBody(function_ref<Value()> body) {
  Body newBody;
  const llvm::SaveAndRestore<Body*> bodyGuard(currentBody, &newBody);
  InsertionGuard guard(*this);
  setInsertionPointToEnd(newBody.block.get());
  newBody.yieldType = attn::YieldOp::create(*this, body()).getValue().getType();
  return newBody;
}

Value ProgramBuilder::buildMap(const Twine& name, StringRef axes, function_ref<Value()> body) {
  Body newBody = buildBody(body);
  auto op = createInProgram<attn::MapOp>(
      getNameLocation(name), attn::makeTensorType(axes, newBody.yieldType), newBody.inputs);
  op.getRegion().push_back(newBody.block.release());
  return op;
}

attn::MaskOp ProgramBuilder::buildMask(Value scores, function_ref<Value()> predicate) {
  Body newBody = buildBody(predicate);
  auto op = createInProgram<attn::MaskOp>(getNameLocation("masked"), scores, newBody.inputs);
  op.getRegion().push_back(newBody.block.release());
  return op;
}

Value ProgramBuilder::getInputElement(Value tensor) {
  const size_t inputIndex = llvm::find(currentBody->inputs, tensor) - currentBody->inputs.begin();
  if (inputIndex < currentBody->inputs.size()) return currentBody->block->getArgument(inputIndex);
  currentBody->inputs.push_back(tensor);
  return currentBody->block->addArgument(attn::elementOf(tensor), getLoc());
}

Value ProgramBuilder::buildIndex(char axis) {
  return attn::IndexOp::create(*this, StringRef(&axis, 1));
}

/// Unpacks a GQA-packed row index into the head index within its group or the query index. It is a
/// separate map, so that the division runs once per row.
Value ProgramBuilder::buildUnpackedIndex(StringRef name, bool isHeadIndex) {
  return getInputElement(buildMap(name, "i", [&]() -> Value {
    Value row = buildIndex('i');
    if (!isHeadIndex) return arith::RemUIOp::create(*this, row, buildQueryLength());
    // Clamp, so that out-of-bounds rows do not index past the last head.
    Value lastHead =
        arith::SubIOp::create(*this, buildParameter("fold.members", getI32Type()), buildInteger(1));
    return arith::MinSIOp::create(*this, arith::DivUIOp::create(*this, row, buildQueryLength()),
                                  lastHead);
  }));
}

Value ProgramBuilder::buildHeadInGroup() {
  return variant.packGqa ? buildUnpackedIndex("head_in_group", true) : buildIndex('r');
}
Value ProgramBuilder::buildQueryIndex() {
  return variant.packGqa ? buildUnpackedIndex("query", false) : buildIndex('i');
}

Value ProgramBuilder::buildHeadIndex() {
  Value queryHeadsPerKvHead =
      buildParameter(variant.packGqa ? "fold.members" : "size.r", getI32Type());
  Value firstHead = arith::MulIOp::create(*this, buildIndex('g'), queryHeadsPerKvHead);
  return arith::AddIOp::create(*this, firstHead, buildHeadInGroup());
}

Value ProgramBuilder::buildQueryLength() {
  if (variant.packGqa) return buildParameter("fold.queries", getI32Type());
  return attn::LengthOp::create(*this, "i");
}

Value ProgramBuilder::buildKvLength() { return attn::LengthOp::create(*this, "j"); }

Value ProgramBuilder::buildDiagonalOffset() {
  if (!variant.ragged || !variant.ragged->bottomRight) return nullptr;
  Value kvLength = buildKvLength();
  return arith::SubIOp::create(*this, kvLength, buildQueryLength());
}

} // namespace attnc
