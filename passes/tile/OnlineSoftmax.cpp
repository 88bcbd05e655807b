// Fuses the loop that computes a row maximum with the later loops that subtract it (online
// softmax).
//
// First, the normalization moves after its loop, since the divisor is the same for every tile of a
// row:
//
//     sum of (p / rowSum) . v  =  (sum of p . v) / rowSum
//
// Then each reduction that is linear in p = exp(x - rowMax) uses the running maximum. When that
// increases from old to new, the accumulator is rescaled:
//
//     acc = acc * exp(old - new) + term(exp(x - new))

#include "ir/dialects/Tile.h"
#include "passes/utils/Builder.h"
#include "passes/utils/Passes.h"

#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Matchers.h"

using namespace mlir;

namespace attnc {
namespace {

/// Returns the loop that contains `term`, if it only accumulates, from zero, a function of `term`
/// that is linear in each row. Otherwise returns null.
scf::ForOp findLinearReductionLoop(Value term) {
  auto loop = dyn_cast<scf::ForOp>(term.getParentBlock()->getParentOp());
  if (!loop || loop.getNumResults() != 1 || !term.hasOneUse()) return nullptr;
  OpOperand& use = *term.use_begin();
  if (auto truncation = dyn_cast<tile::TruncFOp>(use.getOwner()))
    return findLinearReductionLoop(truncation);
  if (auto map = dyn_cast<tile::MapOp>(use.getOwner()))
    return isLinearIn(*map.getBody(), use.getOperandNumber()) ? findLinearReductionLoop(map)
                                                              : nullptr;
  if (!isa<tile::DotOp, tile::RowSumOp>(use.getOwner()) || use.getOperandNumber() != 0)
    return nullptr;

  Value accumulator = loop.getRegionIterArg(0);
  auto initial = loop.getInitArgs()[0].getDefiningOp<tile::SplatOp>();
  const bool accumulates = accumulator.hasOneUse() &&
                           use.getOwner()->getOperands().back() == accumulator &&
                           loop.getYieldedValues()[0] == use.getOwner()->getResult(0);
  return accumulates && initial && matchPattern(initial.getValue(), m_AnyZeroFloat()) ? loop
                                                                                      : nullptr;
}

void sinkNormalization(tile::NormalizeOp normalize) {
  scf::ForOp loop = findLinearReductionLoop(normalize);
  if (!loop || !loop.isDefinedOutsideOfLoop(normalize.getTotal())) return;
  Value accumulator = loop.getResult(0);
  IrBuilder builder(loop->getNextNode());
  auto finalNormalize = tile::NormalizeOp::create(builder, loop.getInitArgs()[0].getLoc(),
                                                  accumulator, normalize.getTotal());
  accumulator.replaceAllUsesExcept(finalNormalize, finalNormalize);
  normalize.replaceAllUsesWith(normalize.getValue());
  normalize.erase();
}

struct DependentReduction {
  scf::ForOp loop;
  tile::ExpOp exp;
};

/// Returns the loops that use `maxLoop`'s result, in block order, or none if any of them cannot be
/// fused with `maxLoop`.
SmallVector<DependentReduction> findDependentReductions(scf::ForOp maxLoop) {
  SmallVector<DependentReduction> reductions;
  for (Operation* user : maxLoop->getUsers()) {
    if (user->getBlock() == maxLoop->getBlock()) continue;
    auto exp = dyn_cast<tile::ExpOp>(user);
    scf::ForOp loop = exp ? findLinearReductionLoop(exp) : nullptr;
    if (!loop || loop->getBlock() != maxLoop->getBlock() ||
        loop.getOperands().take_front(3) != maxLoop.getOperands().take_front(3))
      return {};
    reductions.push_back({loop, exp});
  }
  llvm::sort(reductions, [](auto& a, auto& b) { return a.loop->isBeforeInBlock(b.loop); });
  return reductions;
}

/// The fused loop replaces the last loop, so ops that use a loop result must move after it. Fails
/// if such an op is one of the loops or has memory effects.
bool moveUsersAfterLoops(scf::ForOp maxLoop, MutableArrayRef<DependentReduction> reductions) {
  DenseSet<Operation*> loops{maxLoop}, exps, users;
  for (DependentReduction& reduction : reductions) {
    loops.insert(reduction.loop);
    exps.insert(reduction.exp);
  }
  Operation* lastLoop = reductions.back().loop;
  SmallVector<Operation*> moved;
  for (Operation& op :
       llvm::make_range(maxLoop->getIterator(), std::next(lastLoop->getIterator()))) {
    const bool usesLoopResult =
        op.walk([&](Operation* inner) {
            return WalkResult(failure(llvm::any_of(inner->getOperands(), [&](Value x) {
              Operation* source = x.getDefiningOp();
              return users.contains(source) ||
                     (loops.contains(source) && !(source == maxLoop && exps.contains(inner)));
            })));
          }).wasInterrupted();
    if (!usesLoopResult) continue;
    if (loops.contains(&op) || !isMemoryEffectFree(&op)) return false;
    users.insert(&op);
    moved.push_back(&op);
  }
  for (Operation* op : llvm::reverse(moved)) op->moveAfter(lastLoop);
  return true;
}

void fuseLoops(scf::ForOp maxLoop, MutableArrayRef<DependentReduction> reductions) {
  SmallVector<Value> initial(maxLoop.getInitArgs());
  for (DependentReduction& reduction : reductions)
    initial.push_back(reduction.loop.getInitArgs()[0]);

  IrBuilder builder(reductions.back().loop);
  auto buildIteration = [&](IntValue index, ValueRange carried) {
    IRMapping mapping;
    auto cloneBody = [&](scf::ForOp loop, Value accumulator) {
      mapping.map(loop.getInductionVar(), Value(index));
      mapping.map(loop.getRegionIterArg(0), accumulator);
      for (Operation& op : loop.getBody()->without_terminator()) builder.clone(op, mapping);
      return mapping.lookup(loop.getYieldedValues()[0]);
    };
    Value rowMax = cloneBody(maxLoop, carried[0]);
    mapping.map(maxLoop.getResult(0), rowMax);
    SmallVector<Value> next{rowMax};
    for (auto [reduction, accumulator] : llvm::zip(reductions, carried.drop_front())) {
      Value rescaleFactor =
          tile::ExpOp::create(builder, builder.named("rescale_factor"), carried[0], rowMax,
                              reduction.exp.getLog2BaseAttr());
      Value scaled =
          tile::buildMap(builder, reduction.loop.getInitArgs()[0].getLoc(), accumulator.getType(),
                         {accumulator, rescaleFactor}, [&](ValueRange x) -> Value {
                           return arith::MulFOp::create(builder, x[0], x[1]);
                         });
      next.push_back(cloneBody(reduction.loop, scaled));
      // Rescale just before the use, so that the old and new accumulators are not live together.
      scaled.getDefiningOp()->moveBefore(next.back().getDefiningOp());
    }
    return next;
  };
  scf::ForOp fused =
      builder.loop(maxLoop.getLowerBound(), maxLoop.getUpperBound(), initial, buildIteration);

  bool isSkippable = maxLoop->hasAttr(tile::kSkippable);
  for (auto [reduction, result] : llvm::zip(reductions, fused.getResults().drop_front())) {
    isSkippable &= reduction.loop->hasAttr(tile::kSkippable);
    reduction.loop.getResult(0).replaceAllUsesWith(result);
    reduction.loop.erase();
  }
  if (isSkippable) fused->setDiscardableAttrs(maxLoop->getDiscardableAttrDictionary());
  maxLoop.getResult(0).replaceAllUsesWith(fused.getResult(0));
  maxLoop.erase();
}

} // namespace

LogicalResult onlineSoftmax(ModuleOp module, const Schedule&) {
  for (auto normalize : collect<tile::NormalizeOp>(module)) sinkNormalization(normalize);
  for (auto rowMaxOp : collect<tile::RowMaxOp>(module)) {
    auto loop = dyn_cast<scf::ForOp>(rowMaxOp->getParentOp());
    if (!loop || loop.getNumResults() != 1 || loop.getYieldedValues()[0] != rowMaxOp ||
        rowMaxOp.getInitial() != loop.getRegionIterArg(0))
      continue;
    auto reductions = findDependentReductions(loop);
    // Left unfused, each loop would compute the scores again.
    if (reductions.empty() || !moveUsersAfterLoops(loop, reductions))
      return rowMaxOp.emitOpError("cannot be fused with the loops that subtract it: each needs the "
                                  "same bounds, and must accumulate from zero a term that is "
                                  "linear in the exponential");
    fuseLoops(loop, reductions);
  }
  // Deduplicate the logits, which each of the original loops computed.
  simplify(module);
  return success();
}

} // namespace attnc
