#include "passes/sparsity/RewriteLoopBounds.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;

namespace attnc {
namespace {

/// Runs `op` only if `condition` holds. Otherwise `buildFallback` provides its result.
void runOnlyIf(Value condition, Operation* op, function_ref<Value(IrBuilder&)> buildFallback) {
  IrBuilder builder(op);
  auto branch =
      scf::IfOp::create(builder, op->getResultTypes(), condition, /*withElseRegion=*/true);
  op->replaceAllUsesWith(branch);
  op->moveBefore(branch.thenBlock(), branch.thenBlock()->end());
  builder.setInsertionPointToEnd(branch.thenBlock());
  scf::YieldOp::create(builder, op->getResults());
  builder.setInsertionPointToEnd(branch.elseBlock());
  scf::YieldOp::create(builder, buildFallback(builder));
}

void applyOnlyIf(Value condition, tile::MaskOp mask) {
  if (!mask.getImplied())
    return runOnlyIf(condition, mask, [&](IrBuilder&) { return mask.getValue(); });
  // An implied mask is full where its bias tile is all zeros, so the load can be skipped.
  Operation* biasOp = mask.getInputs()[0].getDefiningOp();
  if (biasOp->getBlock() != mask->getBlock()) return;
  runOnlyIf(condition, biasOp, [&](IrBuilder& builder) -> Value {
    Value tile = biasOp->getResult(0);
    return tile::SplatOp::create(builder, tile.getType(), builder.real(tile::elementOf(tile), 0));
  });
}

} // namespace

SmallVector<scf::ForOp> collectSkippableLoops(Operation* root) {
  return llvm::filter_to_vector(collect<scf::ForOp>(root), [](scf::ForOp loop) {
    return loop->hasAttr(tile::kSkippable) && isZeroInteger(loop.getLowerBound()) &&
           isOneInteger(loop.getStep());
  });
}

void rewriteLoopBounds(scf::ForOp loop, Value tripCount, Value partialCount,
                       ArrayRef<tile::MaskOp> masks,
                       function_ref<IntValue(IrBuilder&, IntValue)> getTileIndex) {
  IrBuilder builder(loop);
  loop.setUpperBound(tripCount);
  loop->setAttr(tile::kNonEmpty, builder.getUnitAttr());
  loop->removeAttr(tile::kSkippable);
  loop->removeAttr(tile::kOutOfBoundsIsMasked);

  const auto uses = llvm::to_vector(llvm::make_pointer_range(loop.getInductionVar().getUses()));
  builder.setInsertionPointToStart(loop.getBody());
  const IntValue iteration = builder(loop.getInductionVar());
  Value index = getTileIndex(builder, iteration).named("tile");
  for (OpOperand* use : uses) use->set(index);
  if (!partialCount) return;
  Value isPartial = iteration < builder(partialCount);
  for (tile::MaskOp mask : masks) applyOnlyIf(isPartial, mask);
}

} // namespace attnc
