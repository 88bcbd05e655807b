// Software-pipelines the cp.async copies, which the compute threads issue themselves.
//
// The tiles that one MMA waits for form a group. Each group's wait has one barrier, after which the
// next group's copies are issued. The last group issues the first group of the next iteration:
//
//     copy K(0)
//     for t:   barrier   copy V(t)       use K(t)
//              barrier   copy K(t + 1)   use V(t)
//
// The barrier makes this group's data visible and guarantees that the next group's buffers are
// free. Only a tile of the first group that is still live at the last barrier is double-buffered.

#include "ir/dialects/Nv.h"
#include "passes/nvidia/Passes.h"
#include "passes/utils/Builder.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace attnc {
namespace {

using WaitGroup = SmallVector<nv::WaitOp>;

SmallVector<WaitGroup> collectWaitGroups(Block& block) {
  SmallVector<WaitGroup> groups;
  for (auto wait : block.getOps<nv::WaitOp>()) {
    if (!nv::getPipelineOp(wait).getView()) continue;
    if (groups.empty() || wait->getPrevNode() != groups.back().back()) groups.emplace_back();
    groups.back().push_back(wait);
  }
  return groups;
}

template <typename User> User getUser(Value value) {
  return cast<User>(*llvm::find_if(value.getUsers(), llvm::IsaPred<User>));
}

void pipelineLoop(scf::ForOp loop, MutableArrayRef<WaitGroup> groups) {
  DenseMap<Operation*, nv::CopyAsyncOp> copies;
  for (WaitGroup& group : groups)
    for (nv::WaitOp wait : group) copies[wait] = getUser<nv::CopyAsyncOp>(wait.getRing());

  IrBuilder builder(loop);
  auto issueGroup = [&](WaitGroup& group, Value iteration) {
    IRMapping mapping;
    mapping.map(loop.getInductionVar(), iteration);
    for (nv::WaitOp wait : group) {
      for (Operation* op : collectBackwardSlice(copies[wait].getOperands(), loop.getBody()))
        builder.clone(*op, mapping);
      builder.clone(*copies[wait], mapping);
    }
  };
  auto issueFirstGroup = [&](IntValue iteration) {
    builder.when(iteration < builder(loop.getUpperBound()),
                 [&] { issueGroup(groups.front(), iteration); });
  };

  // Issue before any wait that directly precedes the loop, so that the first copies overlap.
  Operation* insertionPoint = loop;
  while (isa_and_present<nv::WaitOp>(insertionPoint->getPrevNode()))
    insertionPoint = insertionPoint->getPrevNode();
  builder.setInsertionPoint(insertionPoint);
  // The previous iteration of the enclosing loop may still be reading the buffers.
  if (loop->getParentOfType<scf::ForOp>()) nv::BarrierOp::create(builder);
  issueFirstGroup(builder(loop.getLowerBound()));

  for (auto [index, group] : llvm::enumerate(groups)) {
    builder.setInsertionPoint(group.front());
    nv::BarrierOp::create(builder);
    if (index + 1 < groups.size())
      issueGroup(groups[index + 1], loop.getInductionVar());
    else
      issueFirstGroup(builder(loop.getInductionVar()) + builder(loop.getStep()));
  }
  for (nv::WaitOp wait : groups.front())
    if (!getUser<nv::ReleaseOp>(wait)->isBeforeInBlock(groups.back().front()))
      nv::getPipelineOp(wait).setStages(2);
  for (auto& [wait, copy] : copies) copy.erase();
}

void insertBarriers(Block& block) {
  for (WaitGroup& group : collectWaitGroups(block)) {
    IrBuilder builder(group.front());
    nv::BarrierOp::create(builder);
  }
}

} // namespace

LogicalResult pipelineCpAsync(ModuleOp module, const Schedule&) {
  for (auto loop : collect<scf::ForOp>(module)) {
    auto groups = collectWaitGroups(*loop.getBody());
    if (groups.empty()) continue;
    if (loop.getOps<scf::ForOp>().empty()) {
      pipelineLoop(loop, groups);
      continue;
    }
    // Copies in an outer loop are too infrequent to justify double buffering.
    IrBuilder builder(*loop.getOps<nv::CopyAsyncOp>().begin());
    nv::BarrierOp::create(builder);
    insertBarriers(*loop.getBody());
  }
  for (auto launch : collect<nv::LaunchOp>(module)) insertBarriers(*launch.getBody());
  simplify(module);
  return success();
}

} // namespace attnc
