// Splits a loop that branches on `iteration < limit` into the iterations below `limit` and the
// rest, so that neither loop contains the branch.

#include "passes/utils/Builder.h"
#include "passes/utils/Passes.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace attnc {
namespace {

arith::CmpIOp findSplitCondition(scf::ForOp loop) {
  for (auto branch : loop.getOps<scf::IfOp>()) {
    auto condition = branch.getCondition().getDefiningOp<arith::CmpIOp>();
    if (condition && branch.getNumResults() > 0 &&
        condition.getPredicate() == arith::CmpIPredicate::slt &&
        condition.getLhs() == loop.getInductionVar() &&
        loop.isDefinedOutsideOfLoop(condition.getRhs()))
      return condition;
  }
  return nullptr;
}

} // namespace

LogicalResult splitMaskedLoops(ModuleOp module, const Schedule&) {
  for (auto loop : collect<scf::ForOp>(module)) {
    arith::CmpIOp condition = findSplitCondition(loop);
    if (!condition || !isOneInteger(loop.getStep())) continue;
    IrBuilder builder(loop);
    Value splitPoint = builder(condition.getRhs())
                           .min(builder(loop.getUpperBound()))
                           .max(builder(loop.getLowerBound()))
                           .named("middle");
    Value trueValue = arith::ConstantIntOp::create(builder, 1, 1);
    Value falseValue = arith::ConstantIntOp::create(builder, 0, 1);
    loop->setDiscardableAttrs(builder.getDictionaryAttr({}));

    IRMapping mapping;
    auto firstLoop = cast<scf::ForOp>(builder.clone(*loop, mapping));
    firstLoop.setUpperBound(splitPoint);
    mapping.lookup(condition.getResult()).replaceAllUsesWith(trueValue);
    loop.setLowerBound(splitPoint);
    loop.getInitArgsMutable().assign(firstLoop.getResults());
    condition.replaceAllUsesWith(falseValue);
  }
  return success();
}

} // namespace attnc
