#include "passes/sparsity/SliceCloner.h"

#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;

namespace attnc {
namespace {

/// An op's operands, and the outer values that its regions use.
SetVector<Value> collectInputs(Operation* op) {
  SetVector<Value> inputs(op->operand_begin(), op->operand_end());
  getUsedValuesDefinedAbove(op->getRegions(), inputs);
  return inputs;
}

} // namespace

Value getYieldedValue(Operation* op) {
  return op->getRegion(0).front().getTerminator()->getOperand(0);
}

Value getSourceTile(Value scalar) {
  auto element = dyn_cast<BlockArgument>(scalar);
  Operation* owner = element ? element.getOwner()->getParentOp() : nullptr;
  if (!isa_and_present<tile::MapOp, tile::MaskOp>(owner)) return nullptr;
  return owner->getOperand(element.getArgNumber() + isa<tile::MaskOp>(owner));
}

Dependencies::Dependencies(scf::ForOp loop, ValueRange values) {
  SetVector<Value> worklist(values.begin(), values.end());
  for (size_t next = 0; next < worklist.size(); ++next) {
    Value value = worklist[next];
    Operation* op = value.getDefiningOp();
    if (Value tile = getSourceTile(value)) {
      worklist.insert(tile);
    } else if (value == loop.getInductionVar()) {
      usesInductionVar = true;
    } else if (auto position = dyn_cast_if_present<tile::PositionOp>(op)) {
      variesAlong[position.getDim()] = true;
    } else if (isa_and_present<tile::MapOp>(op)) {
      worklist.insert(getYieldedValue(op));
    } else if (auto load = dyn_cast_if_present<tile::LoadOp>(op)) {
      loads.push_back(load);
      for (int dim : {0, 1}) variesAlong[dim] |= load.getType().getDimSize(dim) > 1;
      const ValueRange strides = load.getView().getDefiningOp<tile::ViewOp>().getStrides();
      for (auto [dim, index] : llvm::enumerate(load.getIndices())) {
        if (dim + 2 < strides.size() && isa<BlockArgument>(index) &&
            index != loop.getInductionVar()) {
          indices.insert(index);
          batchStrides[index].push_back(strides[dim]);
        } else {
          worklist.insert(index);
        }
      }
    } else if (tile::isTile(value.getType())) {
      hasOpaqueTile = true;
    } else if (!op) {
      indices.insert(value);
    } else {
      worklist.insert_range(collectInputs(op));
    }
  }
  for (Value value : worklist) batchStrides.erase(value);
}

bool SliceCloner::isAvailable(Value value) const {
  return insertionPoint && value.getParentRegion()->isAncestor(insertionPoint->getParentRegion());
}

Value SliceCloner::operator()(Value value) {
  if (Value copy = mapping.lookupOrNull(value)) return copy;
  if (isAvailable(value)) return value;
  if (Value tile = getSourceTile(value)) return (*this)(getYieldedValue(tile.getDefiningOp()));
  Operation* op = value.getDefiningOp();
  if (auto positionOp = dyn_cast<tile::PositionOp>(op)) return position[positionOp.getDim()];

  // Values defined in a region stay out of `mapping`, since they are valid only inside the clone.
  IRMapping inputs;
  for (Value input : collectInputs(op)) inputs.map(input, (*this)(input));
  mapping.map(op->getResults(), builder->clone(*op, inputs)->getResults());
  return mapping.lookup(value);
}

SliceCloner SliceCloner::withMapping(Value index, Value value) const {
  SliceCloner copy = *this;
  copy.mapping.map(index, value);
  return copy;
}

} // namespace attnc
