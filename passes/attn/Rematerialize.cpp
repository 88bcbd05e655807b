// Rewrites a derivative so that each score tile can be computed independently, from the values that
// the forward pass saved. A softmax is recomputed from its saved statistics. If an output is linear
// in each row of p, the delta that the softmax's derivative subtracts needs no scores:
//
//     sum over j of p * d_p  =  sum over e of out * d_out

#include "passes/attn/DerivativeRules.h"
#include "passes/utils/Passes.h"

using namespace mlir;

namespace attnc {
namespace {

void computeDeltaFromOutput(attn::ProgramOp program, attn::SoftmaxOp p) {
  auto cotangents =
      llvm::filter_to_vector(collect<attn::CotangentOp>(program), [](attn::CotangentOp cotangent) {
        return !cotangent.getValue().getDefiningOp<attn::LogSumExpOp>();
      });
  if (cotangents.size() != 1 || !isLinearInRows(cotangents[0].getValue(), p)) return;
  Value out = findPairedValue<attn::SavedOp>(cotangents[0].getValue());
  auto dOut = cotangents[0].getGiven().getDefiningOp<attn::InputOp>();
  if (!out || !dOut) return;

  // Of the multiplications by p, only the one that `reverseModeAutodiff` built for delta has two
  // inputs.
  for (auto delta : collect<attn::ReduceOp>(program)) {
    auto terms = delta.getValue().getDefiningOp<attn::MapOp>();
    if (!terms || terms.getInputs().size() != 2 || terms.getInputs()[0] != p ||
        !isa<arith::MulFOp>(terms.getBody()->front()) ||
        attn::getAxes(delta) != attn::getAxes(p).drop_back())
      continue;
    IrBuilder builder(delta);
    Value promotedDOut = builder.clone(*dOut)->getResult(0);
    promotedDOut.setType(out.getType());
    delta.getValueMutable().set(attn::buildMap(
        builder, delta.getLoc(), out.getType(), {out, promotedDOut},
        [&](ValueRange x) -> Value { return arith::MulFOp::create(builder, x[0], x[1]); }));
  }
}

void recomputeFromStatistics(attn::SoftmaxOp p, attn::StatisticsOp statistics) {
  Value rowMax = findPairedValue<attn::SavedOp>(statistics.getTop());
  Value log2RowSum = findPairedValue<attn::SavedOp>(statistics.getLogTotal());
  if (!rowMax || !log2RowSum) return;
  for (Value saved : {rowMax, log2RowSum}) saved.getDefiningOp()->moveBefore(p);
  IrBuilder builder(p);
  auto buildWeights = [&](Value logits) -> Value {
    return attn::SoftmaxFromStatisticsOp::create(builder, logits, rowMax, log2RowSum,
                                                 p.getLog2BaseAttr());
  };
  for (Operation* user : llvm::filter_to_vector(p->getUsers(), llvm::IsaPred<attn::SinkWeightOp>))
    user->getResult(0).replaceAllUsesWith(
        buildWeights(attn::buildMap(builder, user->getLoc(), rowMax.getType(), p.getSink(),
                                    [](ValueRange x) { return x[0]; })));
  p.replaceAllUsesWith(buildWeights(p.getValue()));
}

} // namespace

LogicalResult rematerialize(ModuleOp module, const Schedule&) {
  for (auto program : collect<attn::ProgramOp>(module)) {
    for (auto p : collect<attn::SoftmaxOp>(program)) computeDeltaFromOutput(program, p);
    for (auto statistics : collect<attn::StatisticsOp>(program))
      if (auto p = statistics.getSoftmax().getDefiningOp<attn::SoftmaxOp>())
        recomputeFromStatistics(p, statistics);
    const auto savedOps = collect<attn::SavedOp>(program);
    for (auto saved : savedOps) saved.erase();
    for (auto cotangent : collect<attn::CotangentOp>(program)) cotangent.erase();
    simplify(program);
    if (const auto remaining = collect<attn::SoftmaxOp>(program);
        !savedOps.empty() && !remaining.empty())
      return remaining[0]->emitOpError(
          "would be computed again, since its statistics are not saved");
  }
  return success();
}

} // namespace attnc
