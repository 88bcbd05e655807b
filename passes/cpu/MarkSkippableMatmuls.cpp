// Marks the dots that may skip work in a partially masked tile. The loop bounds already skip fully
// masked tiles. The remaining cases, such as half of a diagonal tile or a range of padding, are
// detected from the values at run time.

#include "ir/dialects/Tile.h"
#include "passes/cpu/Passes.h"
#include "passes/utils/Builder.h"

using namespace mlir;

namespace attnc::cpu {
namespace {

/// Follows the fused input through `map`, and marks each select that can discard everything
/// computed from it.
void markGuards(tile::MapOp map) {
  const auto isFused = [&](BlockArgument argument) {
    Operation* input = map.getInputs()[argument.getArgNumber()].getDefiningOp();
    return input && input->hasAttr(kFused);
  };
  const auto fused = llvm::filter_to_vector(map.getBody()->getArguments(), isFused);
  if (fused.size() != 1) return;

  for (Value value = fused.front(); value.hasOneUse();) {
    OpOperand& use = *value.use_begin();
    Operation* user = use.getOwner();
    if (user->getNumResults() != 1) return;
    if (isa<arith::SelectOp>(user) && use.getOperandNumber() == 1)
      user->setAttr(kGuard, UnitAttr::get(map.getContext()));
    value = user->getResult(0);
  }
}

/// Returns whether `op` is a map that depends on element positions or on a loaded tile.
bool mayApplyMask(Operation* op) {
  auto map = dyn_cast<tile::MapOp>(op);
  return map &&
         (!map.getOps<tile::PositionOp>().empty() || llvm::any_of(map.getInputs(), [](Value input) {
           return input.getDefiningOp<tile::LoadOp>() != nullptr;
         }));
}

} // namespace

LogicalResult markSkippableMatmuls(ModuleOp module, CpuLevel) {
  for (tile::MapOp map : collect<tile::MapOp>(module)) markGuards(map);
  for (tile::DotOp dot : collect<tile::DotOp>(module))
    if (!dot.getLhsTransposed() &&
        llvm::any_of(collectBackwardSlice(dot.getLhs(), dot->getBlock()), mayApplyMask))
      dot->setAttr(kSparse, UnitAttr::get(module.getContext()));
  return success();
}

} // namespace attnc::cpu
