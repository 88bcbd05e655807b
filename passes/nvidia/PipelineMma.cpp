// Software-pipelines a main loop, so that the tensor cores run during the softmax.
//
// An iteration is a first MMA, elementwise work on its result, and a second MMA that adds to a
// loop-carried accumulator. The second MMA is delayed by one iteration, to overlap the next
// iteration's elementwise work:
//
//     first(0)   work(0)   prepare(0)
//     for t > 0:   issue first(t)   issue second(t - 1)
//                  await first(t)   work(t)   await second(t - 1)   prepare(t)
//     second(last)
//
// "Prepare" writes the registers that the second MMA uses while in flight: its A operand and its
// accumulator. Warpgroups also issue their MMAs in ping-pong order, so that one runs its softmax
// during the MMAs of another.

#include "ir/dialects/Nv.h"
#include "passes/nvidia/Passes.h"
#include "passes/utils/Builder.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace attnc {
namespace {

using Ops = SmallVector<Operation*>;

struct Phases {
  nv::MmaOp second;
  unsigned accumulatorIndex = 0; ///< The iter_arg that the second MMA accumulates into.
  Ops issueFirst{}, work{}, prepare{}, issueSecond{}, awaitSecond{};
};

std::optional<Phases> partitionIntoPhases(scf::ForOp loop) {
  Block* body = loop.getBody();
  auto mmas = llvm::to_vector(loop.getOps<nv::MmaOp>());
  if (!loop->hasAttr(tile::kNonEmpty) || mmas.size() != 2) return std::nullopt;
  nv::MmaOp first = mmas[0], second = mmas[1];
  Operation* await = nv::getCompletionOp(second);
  Operation* lhsProducer = second.getLhs().getDefiningOp();
  Operation* wait = second.getRhs().getDefiningOp();
  if (!second.getAccumulator() || !await->hasOneUse() ||
      *await->user_begin() != body->getTerminator() || !lhsProducer ||
      lhsProducer->getBlock() != body || !lhsProducer->hasOneUse() ||
      !dependsOn(second.getLhs(), first, body) || wait->getBlock() != body ||
      !second.getRhs().hasNUses(2))
    return std::nullopt;

  Phases phases{second, await->use_begin()->getOperandNumber()};
  phases.issueSecond = {wait, second};
  phases.awaitSecond = {await};
  llvm::copy_if(wait->getUsers(), std::back_inserter(phases.awaitSecond),
                llvm::IsaPred<nv::ReleaseOp>);
  for (Operation& op : body->without_terminator()) {
    if (llvm::is_contained(phases.issueSecond, &op) || llvm::is_contained(phases.awaitSecond, &op))
      continue;
    const bool readsAccumulator = llvm::any_of(op.getOperands(), [&](Value operand) {
      return dependsOn(operand, loop.getRegionIterArg(phases.accumulatorIndex), body);
    });
    if (readsAccumulator && !first->isBeforeInBlock(&op)) return std::nullopt;
    if (&op == lhsProducer || readsAccumulator)
      phases.prepare.push_back(&op);
    else
      (first->isBeforeInBlock(&op) ? phases.work : phases.issueFirst).push_back(&op);
  }
  return phases;
}

void rotateLoop(scf::ForOp loop, Phases& phases, bool usePingPong) {
  IrBuilder builder(loop);
  IRMapping mapping;
  auto cloneOps = [&](ArrayRef<Operation*> ops) {
    for (Operation* op : ops) {
      // clone() omits a block argument that is already mapped.
      op->walk([&](Block* block) {
        for (Value argument : block->getArguments()) mapping.erase(argument);
      });
      builder.clone(*op, mapping);
    }
  };
  // The new loop carries the original iter_args, with the accumulator prepared, then the A operand.
  auto getCarriedValues = [&] {
    SmallVector<Value> values(loop.getYieldedValues());
    values[phases.accumulatorIndex] = phases.second.getAccumulator();
    values.push_back(phases.second.getLhs());
    for (Value& value : values) value = mapping.lookupOrDefault(value);
    return values;
  };
  auto issueSecond = [&](ValueRange carriedValues) {
    mapping.map(phases.second.getAccumulator(), carriedValues[phases.accumulatorIndex]);
    mapping.map(phases.second.getLhs(), carriedValues.back());
    cloneOps(phases.issueSecond);
  };
  auto awaitSecond = [&] {
    cloneOps(phases.awaitSecond);
    return mapping.lookup(loop.getYieldedValues()[phases.accumulatorIndex]);
  };

  mapping.map(loop.getInductionVar(), loop.getLowerBound());
  mapping.map(loop.getRegionIterArgs(), loop.getInitArgs());
  cloneOps(phases.issueFirst);
  cloneOps(phases.work);
  cloneOps(phases.prepare);

  auto steadyStateLoop =
      builder.loop(builder(loop.getLowerBound()) + 1, loop.getUpperBound(), getCarriedValues(),
                   [&](IntValue iteration, ValueRange iterArgs) {
                     mapping.map(loop.getInductionVar(), Value(iteration));
                     mapping.map(loop.getRegionIterArgs(), iterArgs);
                     cloneOps(ArrayRef(phases.issueFirst).drop_back());
                     if (usePingPong) nv::PingpongWaitOp::create(builder);
                     cloneOps(phases.issueFirst.back());
                     issueSecond(iterArgs);
                     if (usePingPong) nv::PingpongArriveOp::create(builder);
                     cloneOps(phases.work);
                     mapping.map(loop.getRegionIterArg(phases.accumulatorIndex), awaitSecond());
                     cloneOps(phases.prepare);
                     return getCarriedValues();
                   });

  // The last MMA does not read the stationary operands, so the next work tile's copy can start.
  while (auto release = dyn_cast_if_present<nv::ReleaseOp>(loop->getNextNode()))
    release->moveBefore(loop);
  issueSecond(steadyStateLoop.getResults());
  SmallVector<Value> results(steadyStateLoop.getResults().drop_back());
  results[phases.accumulatorIndex] = awaitSecond();
  loop->replaceAllUsesWith(results);
  loop.erase();
}

/// A tiled head dim nests the first MMA in a loop, and a promoted accumulator is not the second
/// MMA's. A split of split-KV may be empty, and so has no first iteration to peel.
bool mustOverlap(scf::ForOp loop, const Schedule& schedule) {
  return !loop.getOps<tile::RowMaxOp>().empty() && !schedule.headDimTileSize &&
         !schedule.promoteAccumulator && !schedule.splitKv;
}

/// The last warpgroup arrives on the first one's barrier to start the ping-pong, and the first
/// consumes the arrival that remains at the end.
void buildPingPongPrologueAndEpilogue(nv::RolesOp roles, int warpgroupCount) {
  IrBuilder builder(roles);
  auto isWarpgroup = [&](int warpgroup) {
    return (builder(nv::WarpOp::create(builder)) / kWarpsPerWarpgroup).equals(warpgroup);
  };
  builder.setInsertionPointToStart(&roles.getConsumer().front());
  builder.when(isWarpgroup(warpgroupCount - 1), [&] { nv::PingpongArriveOp::create(builder); });
  builder.setInsertionPointToEnd(&roles.getConsumer().front());
  builder.when(isWarpgroup(0), [&] { nv::PingpongWaitOp::create(builder); });
}

} // namespace

LogicalResult pipelineMma(ModuleOp module, const Schedule& schedule) {
  const int warpgroupCount = schedule.consumerWarpCount / kWarpsPerWarpgroup;
  for (auto roles : collect<nv::RolesOp>(module)) {
    const auto loops = collect<scf::ForOp>(roles);
    for (auto loop : loops)
      if (mustOverlap(loop, schedule) && !partitionIntoPhases(loop))
        return loop.emitOpError("is an online softmax that the schedule asks to overlap, but it is "
                                "not two MMAs of which the second accumulates the first's result");
    for (auto loop : loops)
      if (auto phases = partitionIntoPhases(loop)) rotateLoop(loop, *phases, warpgroupCount > 1);
    if (!collect<nv::PingpongWaitOp>(roles).empty())
      buildPingPongPrologueAndEpilogue(roles, warpgroupCount);
  }
  return success();
}

} // namespace attnc
