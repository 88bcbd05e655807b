// A row is distributed over four lanes, so a row sum ends in two shuffles. If a loop only adds to
// and scales the accumulator, each lane keeps a partial sum, and the shuffles run once after the
// loop.

#include "ir/dialects/Nv.h"
#include "passes/nvidia/Passes.h"
#include "passes/utils/Builder.h"

#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attnc {
namespace {

/// Returns the input that `value` scales, if it is a map that only multiplies; otherwise `value`.
Value stripScaling(Value value) {
  auto map = value.getDefiningOp<tile::MapOp>();
  if (!map || !value.hasOneUse() || map.getInputs().size() != 2) return value;
  return isLinearIn(*map.getBody(), 0) ? map.getInputs()[0] : value;
}

} // namespace

LogicalResult deferLaneReductions(ModuleOp module, const Schedule&) {
  for (auto rowSum : collect<tile::RowSumOp>(module)) {
    auto loop = dyn_cast<scf::ForOp>(rowSum->getParentOp());
    auto iterArg = dyn_cast<BlockArgument>(stripScaling(rowSum.getInitial()));
    if (!loop || !iterArg || iterArg.getOwner() != loop.getBody() || !iterArg.hasOneUse() ||
        !rowSum->hasOneUse() || loop.getTiedLoopYieldedValue(iterArg)->get() != rowSum)
      continue;
    auto initial = loop.getTiedLoopInit(iterArg)->get().getDefiningOp<tile::SplatOp>();
    if (!initial || !matchPattern(initial.getValue(), m_AnyZeroFloat())) continue;

    IrBuilder builder(rowSum);
    rowSum.replaceAllUsesWith(
        nv::ThreadReduceAddOp::create(builder, rowSum.getValue(), rowSum.getInitial()).getResult());
    rowSum.erase();
    builder.setInsertionPointAfter(loop);
    Value partialSums = loop.getTiedLoopResult(iterArg);
    auto quadSum = nv::QuadReduceAddOp::create(builder, partialSums);
    partialSums.replaceAllUsesExcept(quadSum, quadSum);
  }
  return success();
}

} // namespace attnc
