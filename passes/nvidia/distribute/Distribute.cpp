// Lowers block-level tile ops to per-thread code. A tile becomes a register array
// (ThreadBuilder.h), and a tile yielded by a loop or branch becomes an array that is assigned in
// place.

#include "passes/nvidia/distribute/Lowerings.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace attnc {
namespace {

/// Rejects tiles that FragmentLayout cannot represent.
LogicalResult verifyTiles(nv::LaunchOp launch, const Schedule& schedule) {
  const bool isWgmma = schedule.mmaKind == MmaKind::Wgmma;
  if (schedule.consumerWarpCount < 1 ||
      (isWgmma && schedule.consumerWarpCount % kWarpsPerWarpgroup != 0))
    return launch.emitOpError("has ")
           << schedule.consumerWarpCount
           << " consumer warps; expected at least 1, and a multiple of 4 for wgmma";
  auto verifyOp = [&](Operation* op) -> WalkResult {
    if (auto accumulate = dyn_cast<tile::AccumulateOp>(op);
        accumulate && std::min(tile::getRowCount(accumulate.getValue()),
                               tile::getColumnCount(accumulate.getValue())) == 1)
      return op->emitOpError(
          "cannot accumulate a row or column vector, which is replicated across threads");
    for (Value result : op->getResults()) {
      if (!tile::isTile(result.getType())) continue;
      const int64_t rows = tile::getRowCount(result), columns = tile::getColumnCount(result);
      const int64_t rowMultiple = 16 * schedule.consumerWarpCount;
      if ((rows != 1 && (isWgmma ? rows != rowMultiple : rows % rowMultiple != 0)) ||
          (columns != 1 && columns % 16 != 0))
        return op->emitOpError("has a shape that ")
               << schedule.consumerWarpCount << " warps cannot share";
      Type element = tile::elementOf(result);
      if (element.isF64() ||
          (element.getIntOrFloatBitWidth() == 16 && !isa<tile::TruncFOp, scf::ForOp>(op)))
        return op->emitOpError("has a result of element type ")
               << element << ", which is unsupported in GPU registers";
    }
    return success();
  };
  return failure(launch.walk(verifyOp).wasInterrupted());
}

class Distributor {
public:
  Distributor(nv::LaunchOp launch, const Schedule& schedule)
      : thread(launch, schedule), pipelines(thread, launch) {
    for (auto load : collect<tile::LoadScalarOp>(launch)) legalizeFloat16Load(thread, load);
    distribute(*launch.getBody());
    llvm::append_range(replacedOps, collect<nv::PipelineOp>(launch->getParentOp()));
    for (Operation* op : replacedOps) op->dropAllReferences();
    for (Operation* op : replacedOps) op->erase();
  }

private:
  void distribute(Block& block) {
    for (Operation* op : llvm::to_vector(llvm::make_pointer_range(block))) {
      thread.setInsertionPoint(op);
      if (tryLower(op)) replacedOps.push_back(op);
    }
  }

  bool tryLower(Operation* operation) {
    bool isReplaced = true;
    llvm::TypeSwitch<Operation*>(operation)
        .Case<tile::SplatOp, tile::MapOp, tile::TruncFOp, tile::RowMaxOp, tile::RowSumOp,
              tile::LoadOp, tile::StoreOp, tile::AccumulateOp, tile::ScatterAddOp, tile::AnyOp,
              tile::RandomOp, nv::ThreadReduceAddOp, nv::QuadReduceAddOp, nv::AwaitOp,
              nv::PingpongWaitOp, nv::PingpongArriveOp>([&](auto op) { lower(thread, op); })
        .Case<nv::CopyAsyncOp, nv::StoreSharedOp, nv::LoadSharedOp, nv::WaitOp, nv::ReleaseOp,
              nv::BarrierOp>([&](auto op) { pipelines.lower(op); })
        .Case([&](nv::MmaOp mma) {
          (isa<nv::PendingType>(mma.getType()) ? lowerWgmma : lowerMmaSync)(thread, mma);
        })
        .Case([&](nv::WarpOp warp) { warp.replaceAllUsesWith(Value(thread.warp)); })
        .Case([&](nv::RolesOp roles) { distributeRegions(branchOnRole(thread, roles)); })
        .Default([&](Operation* op) {
          isReplaced = op->getNumRegions() > 0 && op->getNumResults() > 0;
          if (!isReplaced)
            distributeRegions(op);
          else if (auto loop = dyn_cast<scf::ForOp>(op))
            replaceLoop(loop);
          else
            replaceBranch(cast<scf::IfOp>(op));
        });
    return isReplaced;
  }

  void distributeRegions(Operation* op) {
    for (Region& region : op->getRegions())
      for (Block& block : region) distribute(block);
  }

  /// Moves the ops of `from` to the insertion point, and assigns the yielded values to `results`.
  void moveBody(Block& from, ArrayRef<Value> results) {
    Operation* end = &*thread.getInsertionPoint();
    Operation* yield = from.getTerminator();
    end->getBlock()->getOperations().splice(end->getIterator(), from.getOperations(), from.begin(),
                                            yield->getIterator());
    distribute(*end->getBlock());
    thread.setInsertionPoint(end);
    SmallVector<Value> next;
    for (auto [value, result] : llvm::zip(yield->getOperands(), results)) {
      if (!tile::isTile(value.getType())) {
        thread.set(result, thread.i32(0), value);
        next.push_back(result);
        continue;
      }
      Value array = thread.registersByValue[value];
      const bool isOverwritten = array != result && llvm::is_contained(results, array);
      next.push_back(isOverwritten ? thread.copyRegisters(array, "next") : array);
    }
    for (auto [result, array] : llvm::zip(results, next)) thread.assign(result, array);
  }

  void replaceLoop(scf::ForOp loop) {
    SmallVector<Value> carried;
    for (auto [initial, iterArg, result] :
         llvm::zip(loop.getInitArgs(), loop.getRegionIterArgs(), loop.getResults())) {
      if (tile::isTile(initial.getType())) {
        carried.push_back(thread.getWritableRegisters(initial));
      } else {
        carried.push_back(thread.allocate(1, initial.getType(), "carried"));
        thread.set(carried.back(), thread.i32(0), initial);
      }
      thread.registersByValue[iterArg] = carried.back();
      thread.registersByValue[result] = carried.back();
    }
    auto readScalars = [&](ValueRange values) {
      for (auto [value, array] : llvm::zip(values, carried))
        if (!tile::isTile(value.getType()))
          value.replaceAllUsesWith(thread.get(array, thread.i32(0)));
    };
    thread
        .loop(loop.getLowerBound(), loop.getUpperBound(),
              [&](IntValue iteration) {
                loop.getInductionVar().replaceAllUsesWith(iteration);
                readScalars(loop.getRegionIterArgs());
                moveBody(*loop.getBody(), carried);
              })
        .setStep(loop.getStep());
    readScalars(loop.getResults());
  }

  void replaceBranch(scf::IfOp branch) {
    auto results = llvm::map_to_vector(branch.getResults(),
                                       [&](Value result) { return thread.allocateTile(result); });
    thread.when(
        branch.getCondition(), [&] { moveBody(*branch.thenBlock(), results); },
        [&] { moveBody(*branch.elseBlock(), results); });
  }

  ThreadBuilder thread;
  AsyncPipelines pipelines;
  SmallVector<Operation*> replacedOps;
};

} // namespace

LogicalResult distribute(ModuleOp module, const Schedule& schedule) {
  for (auto launch : collect<nv::LaunchOp>(module)) {
    if (failed(verifyTiles(launch, schedule))) return failure();
    const Distributor distributor(launch, schedule);
  }
  simplify(module);
  return success();
}

} // namespace attnc
