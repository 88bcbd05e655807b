#include "passes/tiling/ZeroAnalysis.h"

#include "passes/utils/Builder.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace attnc {
namespace {

/// Whether `scalar` is 0 when all block arguments of `region` are 0.
bool preservesZero(Value scalar, Block& region) {
  if (auto element = dyn_cast<BlockArgument>(scalar)) return element.getOwner() == &region;
  Operation* op = scalar.getDefiningOp();
  const bool isMultiply = isa<arith::MulFOp, math::FmaOp>(op);
  if (!isMultiply && !isa<arith::AddFOp, math::TanhOp>(op)) return false;
  return llvm::all_of(op->getOpOperands(), [&](OpOperand& use) {
    return isMultiply && use.getOperandNumber() == 1 ? use.get().getParentBlock() != &region
                                                     : preservesZero(use.get(), region);
  });
}

} // namespace

bool isZeroWhereMasked(Value tensor) {
  Operation* op = tensor.getDefiningOp();
  if (isa<attn::SoftmaxOp, attn::SoftmaxFromStatisticsOp>(op)) return true;
  auto map = dyn_cast<attn::MapOp>(op);
  if (!map && !isa<attn::ContractOp, attn::ReduceOp>(op)) return false;
  return llvm::any_of(op->getOpOperands(), [&](OpOperand& use) {
    return (!map || isZeroPreserving(*map.getBody(), use.getOperandNumber())) &&
           isZeroWhereMasked(use.get());
  });
}

bool isZeroOutOfBounds(char axis, Value logits) {
  Operation* op = logits.getDefiningOp();
  if (auto mask = dyn_cast<attn::MaskOp>(op)) return isZeroOutOfBounds(axis, mask.getValue());
  auto map = dyn_cast<attn::MapOp>(op);
  if (!map) return attn::getAxes(logits).contains(axis) && !isa<attn::GatherOp>(op);
  return preservesZero(map.getBody()->getTerminator()->getOperand(0), *map.getBody()) &&
         llvm::all_of(map.getInputs(), [&](Value input) { return isZeroOutOfBounds(axis, input); });
}

} // namespace attnc
