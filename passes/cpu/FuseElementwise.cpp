// Marks the maps and dots that are fused into their user's loop. A map of a matmul result then runs
// on the accumulators while they are in registers, as does a map that produces a dot's accumulator
// operand.

#include "ir/dialects/Tile.h"
#include "passes/cpu/Passes.h"

using namespace mlir;

namespace attnc::cpu {
namespace {

/// Whether each element of the user's result needs only the same element of this operand.
bool isElementwise(OpOperand& use) {
  if (auto map = dyn_cast<tile::MapOp>(use.getOwner()))
    return map.getType().getShape() == tile::typeOf(use.get()).getShape();
  if (isa<tile::AnyOp>(use.getOwner())) return isa<tile::MapOp>(use.get().getDefiningOp());
  auto dot = dyn_cast<tile::DotOp>(use.getOwner());
  return dot && use.get() == dot.getAccumulator();
}

/// Such a matmul is vectorized along the other axis, so it cannot be fused with another op.
bool hasTransposedLhs(Operation* op) {
  auto dot = dyn_cast<tile::DotOp>(op);
  return dot && dot.getLhsTransposed();
}

/// A `tile.any` loop is vectorized in row-major order, which does not match a matmul's blocking.
bool feedsAnyReduction(Operation* op) {
  return isa<tile::MapOp>(op) && llvm::any_of(op->getUsers(), llvm::IsaPred<tile::AnyOp>);
}

} // namespace

LogicalResult fuseElementwise(ModuleOp module, CpuLevel) {
  module.walk([](Operation* op) {
    if (!isa<tile::MapOp, tile::DotOp>(op) || !op->hasOneUse()) return;
    OpOperand& use = *op->use_begin();
    if (hasTransposedLhs(op) || hasTransposedLhs(use.getOwner()) ||
        feedsAnyReduction(use.getOwner()))
      return;
    if (use.getOwner()->getBlock() == op->getBlock() && isElementwise(use))
      op->setAttr(kFused, UnitAttr::get(op->getContext()));
  });
  return success();
}

} // namespace attnc::cpu
