// (x * c) . y  =  (x . y) * c
//
// Scales a contraction's result once, instead of every score. This also prevents a small scale from
// underflowing an f16 operand, and a large scale from overflowing it.

#include "ir/dialects/Attn.h"
#include "passes/utils/Builder.h"
#include "passes/utils/Passes.h"

using namespace mlir;

namespace attnc {

LogicalResult hoistScalars(ModuleOp module, const Schedule&) {
  for (auto contract : collect<attn::ContractOp>(module))
    for (OpOperand& operand : contract->getOpOperands())
      while (auto map = operand.get().getDefiningOp<attn::MapOp>()) {
        Value scale = getScaleFactor(*map.getBody());
        if (!scale || map.getInputs()[0].getType() != map.getType()) break;
        operand.set(map.getInputs()[0]);
        IrBuilder builder(contract->getNextNode());
        Value scaled = attn::buildMap(
            builder, contract.getLoc(), contract.getType(), contract.getResult(),
            [&](ValueRange x) -> Value { return arith::MulFOp::create(builder, x[0], scale); });
        contract.getResult().replaceAllUsesExcept(scaled, scaled.getDefiningOp());
      }
  simplify(module);
  return success();
}

} // namespace attnc
