// Reorders a loop body with more than two MMAs, so that independent MMAs are in flight together and
// each is awaited only when its result is needed. For the backward:
//
//     issue s, d_p    await s    p    await d_p    d_s
//     issue d_v, d_q, d_k        await d_q    add it to memory    await d_k
//
// A batch starts with one MMA whose result is only yielded, to hide the wait for operands in shared
// memory. The MMAs whose results this iteration uses come next, so that the rest overlap those
// uses.

#include "ir/dialects/Nv.h"
#include "passes/nvidia/Passes.h"
#include "passes/utils/Builder.h"

using namespace mlir;

namespace attnc {
namespace {

using Batch = SmallVector<nv::MmaOp>;

bool isOnlyYielded(nv::MmaOp mma) {
  return llvm::all_of(nv::getCompletionOp(mma)->getUsers(), llvm::IsaPred<scf::YieldOp>);
}

/// Returns the op that stores a register tile into the slot `operand`, or null.
nv::StoreSharedOp findSharedStore(Value operand) {
  if (!isa<nv::StageType>(operand.getType())) return nullptr;
  for (Operation* user : nv::getPipelineOp(operand)->getUsers())
    if (auto store = dyn_cast<nv::StoreSharedOp>(user)) return store;
  return nullptr;
}

SmallVector<Value> getRegisterOperands(nv::MmaOp mma) {
  SmallVector<Value> tiles;
  for (Value operand : mma->getOperands()) {
    if (nv::StoreSharedOp store = findSharedStore(operand))
      tiles.push_back(store.getValue());
    else if (tile::isTile(operand.getType()))
      tiles.push_back(operand);
  }
  return tiles;
}

SmallVector<Batch> partitionIntoBatches(Block* body) {
  SmallVector<Batch> batches;
  DenseMap<Operation*, size_t> batchIndexByOp;
  for (auto mma : body->getOps<nv::MmaOp>()) {
    size_t batch = 0;
    for (Operation* op : collectBackwardSlice(getRegisterOperands(mma), body))
      if (isa<nv::MmaOp>(op)) batch = std::max(batch, batchIndexByOp[op] + 1);
    batchIndexByOp[mma] = batch;
    if (batch == batches.size()) batches.emplace_back();
    batches[batch].push_back(mma);
  }
  for (Batch& batch : batches) stableMoveToEnd(MutableArrayRef(batch).drop_front(), isOnlyYielded);
  return batches;
}

/// Reorders a block by moving ops to its end, each after its dependencies.
class BlockScheduler {
public:
  explicit BlockScheduler(Block* body) : body(body) {}

  void schedule(Value value) {
    for (Operation* op : collectBackwardSlice(value, body)) append(op);
  }

  void schedule(Operation* op) {
    op->walk([&](Operation* inner) {
      for (Value operand : inner->getOperands()) schedule(operand);
    });
    append(op);
  }

private:
  void append(Operation* op) {
    if (scheduledOps.insert(op).second) op->moveBefore(body->getTerminator());
  }

  Block* body;
  DenseSet<Operation*> scheduledOps;
};

void reorderLoopBody(Block* body) {
  const auto originalOrder = llvm::to_vector(llvm::make_pointer_range(body->without_terminator()));
  const SmallVector<Batch> batches = partitionIntoBatches(body);
  // Backward slices are in block order, which changes as ops move, so compute them first.
  SmallVector<SmallVector<Operation*>> operandSlices;
  for (const Batch& batch : batches) {
    SmallVector<Value> operands;
    for (nv::MmaOp mma : batch) llvm::append_range(operands, getRegisterOperands(mma));
    operandSlices.push_back(collectBackwardSlice(operands, body));
    // Truncate last, or a 16-bit copy would be live alongside its source while other tiles are
    // computed.
    stableMoveToEnd(MutableArrayRef(operandSlices.back()), llvm::IsaPred<tile::TruncFOp>);
  }

  BlockScheduler scheduler(body);
  for (auto [batch, operandSlice] : llvm::zip(batches, operandSlices)) {
    for (Operation* op : operandSlice) scheduler.schedule(op);
    for (nv::MmaOp mma : batch)
      for (Value operand : mma->getOperands())
        if (nv::StoreSharedOp store = findSharedStore(operand)) scheduler.schedule(store);
    // Releasing a stage after ld.shared needs a fence, which would later wait for the atomics.
    if (&batch == &batches.back())
      for (Operation* op : operandSlice)
        if (auto load = dyn_cast<nv::LoadSharedOp>(op))
          for (Operation* user : load.getSlot().getUsers()) scheduler.schedule(user);
    for (nv::MmaOp mma : batch) scheduler.schedule(mma.getOperation());
    // A wait ends a basic block, and ptxas schedules only within one.
    for (Operation* op : originalOrder)
      if (auto load = dyn_cast<nv::LoadSharedOp>(op)) scheduler.schedule(load.getSlot());
  }
  for (nv::MmaOp mma : batches.back()) {
    Operation* await = nv::getCompletionOp(mma);
    scheduler.schedule(await);
    if (!isOnlyYielded(mma) && await->hasOneUse()) scheduler.schedule(*await->user_begin());
  }
  for (Operation* op : originalOrder) scheduler.schedule(op);
}

} // namespace

LogicalResult reorderAsyncMma(ModuleOp module, const Schedule&) {
  for (auto loop : collect<scf::ForOp>(module))
    if (llvm::range_size(loop.getOps<nv::MmaOp>()) > 2 && loop.getOps<scf::ForOp>().empty())
      reorderLoopBody(loop.getBody());
  return success();
}

} // namespace attnc
