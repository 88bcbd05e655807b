#include "ir/dialects/Tile.h"

#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

#include "ir/dialects/Tile.dialect-defs.inc"
#define GET_TYPEDEF_CLASSES
#include "ir/dialects/Tile.typedef-defs.inc"
#define GET_OP_CLASSES
#include "ir/dialects/Tile.op-defs.inc"

using namespace mlir;

namespace attnc::tile {

void TileDialect::initialize() {
  addTypes<
#define GET_TYPEDEF_LIST
#include "ir/dialects/Tile.typedef-defs.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "ir/dialects/Tile.op-defs.inc"
      >();
}

bool isTile(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor && tensor.getRank() == 2 && tensor.hasStaticShape();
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

Value inlineScalarRegion(OpBuilder& builder, Block& region, ValueRange elements,
                         function_ref<Value(int)> getPosition, IRMapping mapping) {
  mapping.map(region.getArguments(), elements);
  for (Operation& op : region.without_terminator()) {
    if (auto positionOp = dyn_cast<PositionOp>(op); positionOp && getPosition)
      mapping.map(positionOp.getResult(), getPosition(positionOp.getDim()));
    else
      builder.clone(op, mapping);
  }
  return mapping.lookupOrDefault(region.getTerminator()->getOperand(0));
}

LogicalResult verifyMatmul(Operation* op, RankedTensorType lhs, bool lhsTransposed,
                           RankedTensorType rhs, bool rhsTransposed, Value accumulator,
                           RankedTensorType result) {
  if (lhsTransposed) lhs = lhs.clone({lhs.getDimSize(1), lhs.getDimSize(0)});
  const int64_t reductionSize = rhs.getDimSize(rhsTransposed ? 1 : 0);
  if (lhs.getDimSize(1) != reductionSize)
    return op->emitOpError("sums over ")
           << lhs.getDimSize(1) << " elements on the left but " << reductionSize << " on the right";
  if (lhs.getElementType() != rhs.getElementType())
    return op->emitOpError("multiplies ") << lhs.getElementType() << " by " << rhs.getElementType();
  Type accumulatorType =
      lhs.getElementType().isF64() ? lhs.getElementType() : Float32Type::get(op->getContext());
  auto expected = RankedTensorType::get({lhs.getDimSize(0), rhs.getDimSize(rhsTransposed ? 0 : 1)},
                                        accumulatorType);
  if (result != expected || (accumulator && accumulator.getType() != expected))
    return op->emitOpError("must accumulate in ") << expected;
  return success();
}

namespace {

LogicalResult verifyAccess(Operation* op, Value view, ValueRange indices, Value tile) {
  auto viewOp = view.getDefiningOp<ViewOp>();
  if (!viewOp) return op->emitOpError("needs a view made by tile.view");
  if (viewOp.getSizes().size() != indices.size())
    return op->emitOpError("has ")
           << indices.size() << " indices for a view of " << viewOp.getSizes().size() << " dims";
  Type storedType = viewOp.getType().getElementType(), computeType = elementOf(tile);
  const bool isExtension = isa<FloatType>(storedType) && isa<FloatType>(computeType) &&
                           storedType.getIntOrFloatBitWidth() < computeType.getIntOrFloatBitWidth();
  if (storedType != computeType && !isExtension)
    return op->emitOpError("cannot hold a view's ") << storedType << " as " << computeType;
  return success();
}

LogicalResult verifyScalarRegion(Operation* op, ValueRange inputs, Type yieldType) {
  Value result = op->getResult(0);
  Block& block = op->getRegion(0).front();
  if (!llvm::equal(block.getArgumentTypes(), llvm::map_range(inputs, elementOf)))
    return op->emitOpError("needs one region argument for each input, of its element type");
  for (Value input : inputs)
    for (auto [size, resultSize] : llvm::zip(typeOf(input).getShape(), typeOf(result).getShape()))
      if (size != 1 && size != resultSize)
        return op->emitOpError("cannot broadcast ")
               << input.getType() << " to " << result.getType();
  auto yield = dyn_cast<YieldOp>(block.back());
  if (!yield || yield.getValue().getType() != yieldType)
    return op->emitOpError("must yield ") << yieldType;
  return success();
}

LogicalResult verifyRowValues(Operation* op, Value tile, Value rowValues) {
  auto expected = typeOf(tile).clone({getRowCount(tile), 1});
  if (rowValues.getType() != expected)
    return op->emitOpError("needs one value a row, ")
           << expected << ", not " << rowValues.getType();
  return success();
}

} // namespace

void ParameterOp::getAsmResultNames(OpAsmSetValueNameFn setName) { setName(getResult(), getKey()); }

LogicalResult GridOp::verify() {
  if (!llvm::equal(getBody()->getArgumentTypes(), getExtents().getTypes()))
    return emitOpError("needs one i32 index for each extent");
  return success();
}

LogicalResult ViewOp::verify() {
  if (getSizes().size() < 2) return emitOpError("needs at least two dims");
  return success();
}

LogicalResult LoadOp::verify() { return verifyAccess(*this, getView(), getIndices(), getResult()); }
LogicalResult StoreOp::verify() { return verifyAccess(*this, getView(), getIndices(), getValue()); }

LogicalResult AccumulateOp::verify() {
  if (getView().getType().getElementType() != elementOf(getValue()))
    return emitOpError("cannot convert as it adds");
  return verifyAccess(*this, getView(), getIndices(), getValue());
}

LogicalResult DotOp::verify() {
  return verifyMatmul(*this, getLhs().getType(), getLhsTransposed(), getRhs().getType(),
                      getTransposed(), getAccumulator(), getType());
}

LogicalResult TruncFOp::verify() {
  Type resultType = elementOf(getResult());
  if (!elementOf(getValue()).isF32() || !(resultType.isF16() || resultType.isBF16()))
    return emitOpError("rounds f32 to f16 or bf16");
  return success();
}

LogicalResult MapOp::verifyRegions() {
  return verifyScalarRegion(*this, getInputs(), elementOf(getResult()));
}
LogicalResult MaskOp::verifyRegions() {
  return verifyScalarRegion(*this, getInputs(), IntegerType::get(getContext(), 1));
}

LogicalResult RowMaxOp::verify() { return verifyRowValues(*this, getValue(), getInitial()); }
LogicalResult RowSumOp::verify() { return verifyRowValues(*this, getValue(), getInitial()); }
LogicalResult ExpOp::verify() { return verifyRowValues(*this, getValue(), getShift()); }
LogicalResult NormalizeOp::verify() { return verifyRowValues(*this, getValue(), getTotal()); }

} // namespace attnc::tile
