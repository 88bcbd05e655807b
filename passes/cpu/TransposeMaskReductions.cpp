// Transposes the operand of a `tile.any` whose inputs are column-major, as in the backward pass.

#include "ir/dialects/Tile.h"
#include "passes/cpu/Passes.h"
#include "passes/utils/Builder.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;

namespace attnc::cpu {
namespace {

bool isColumnMajorLoad(Value tile) {
  auto load = tile.getDefiningOp<tile::LoadOp>();
  if (!load || !load.getPages().empty()) return false;
  const ValueRange strides = load.getView().getDefiningOp<tile::ViewOp>().getStrides();
  return isOneInteger(strides.drop_back().back()) && !isOneInteger(strides.back());
}

void swapLastTwo(MutableOperandRange dims) {
  SmallVector<Value> values(dims.getAsOperandRange());
  std::swap(values[values.size() - 2], values.back());
  dims.assign(values);
}

/// Inserts a clone before `op` whose result has the transposed shape.
template <typename Op> Op cloneTransposed(Op op) {
  auto copy = cast<Op>(OpBuilder(op).clone(*op));
  copy.getResult().setType(op.getType().clone({tile::getColumnCount(op), tile::getRowCount(op)}));
  return copy;
}

Value transposeLoad(tile::LoadOp load) {
  Operation* originalView = load.getView().getDefiningOp();
  auto view = cast<tile::ViewOp>(OpBuilder(originalView).clone(*originalView));
  swapLastTwo(view.getSizesMutable());
  swapLastTwo(view.getStridesMutable());
  tile::LoadOp copy = cloneTransposed(load);
  copy.getViewMutable().assign(view);
  swapLastTwo(copy.getIndicesMutable());
  return copy;
}

} // namespace

LogicalResult transposeMaskReductions(ModuleOp module, CpuLevel) {
  for (auto any : collect<tile::AnyOp>(module)) {
    auto map = any.getValue().getDefiningOp<tile::MapOp>();
    if (!map || map.getInputs().empty() || !llvm::all_of(map.getInputs(), isColumnMajorLoad))
      continue;
    tile::MapOp copy = cloneTransposed(map);
    for (OpOperand& input : copy->getOpOperands())
      input.set(transposeLoad(input.get().getDefiningOp<tile::LoadOp>()));
    for (auto position : copy.getOps<tile::PositionOp>()) position.setDim(1 - position.getDim());
    any.getValueMutable().assign(copy);
  }
  simplify(module);
  return success();
}

} // namespace attnc::cpu
