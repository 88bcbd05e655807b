// Moves the copies to a producer warpgroup, which runs ahead as far as the pipeline stages allow.
// The producer gets only the loops and index arithmetic that the copies need.

#include "ir/dialects/Nv.h"
#include "passes/nvidia/Passes.h"
#include "passes/utils/Builder.h"

#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace attnc {
namespace {

void cloneCopies(Block& block, IrBuilder& builder, IRMapping& mapping) {
  for (Operation& op : block) {
    auto loop = dyn_cast<scf::ForOp>(op);
    if (loop && !collect<nv::CopyAsyncOp>(loop).empty()) {
      auto clone =
          builder.loop(mapping.lookupOrDefault(loop.getLowerBound()),
                       mapping.lookupOrDefault(loop.getUpperBound()), [&](IntValue iteration) {
                         mapping.map(loop.getInductionVar(), Value(iteration));
                         cloneCopies(*loop.getBody(), builder, mapping);
                       });
      builder.setInsertionPointAfter(clone);
      clone.setStep(mapping.lookupOrDefault(loop.getStep()));
    } else if (auto branch = dyn_cast<scf::IfOp>(op);
               branch && !collect<nv::CopyAsyncOp>(branch).empty()) {
      builder.when(mapping.lookupOrDefault(branch.getCondition()),
                   [&] { cloneCopies(*branch.thenBlock(), builder, mapping); });
    } else if (isa<nv::CopyAsyncOp>(op) || (op.getNumResults() > 0 && isScalarOnly(&op))) {
      builder.clone(op, mapping);
    }
  }
}

} // namespace

LogicalResult specializeWarps(ModuleOp module, const Schedule&) {
  for (auto launch : collect<nv::LaunchOp>(module)) {
    if (collect<nv::CopyAsyncOp>(launch).empty()) continue;
    IrBuilder builder(launch);
    Block* body = launch.getBody();
    builder.setInsertionPointToEnd(body);
    auto roles = nv::RolesOp::create(builder);
    Block* consumer = builder.createBlock(&roles.getConsumer());
    consumer->getOperations().splice(consumer->end(), body->getOperations(), body->begin(),
                                     roles->getIterator());
    builder.createBlock(&roles.getProducer());
    IRMapping mapping;
    cloneCopies(*consumer, builder, mapping);
    for (auto copy : collect<nv::CopyAsyncOp>(launch))
      if (roles.getConsumer().isAncestor(copy->getParentRegion())) copy.erase();
    launch.setThreads(launch.getThreads() + kWarpsPerWarpgroup * kWarpSize);
  }
  simplify(module);
  return success();
}

} // namespace attnc
