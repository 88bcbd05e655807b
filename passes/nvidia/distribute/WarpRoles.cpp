// Lowers warp specialization: producer and consumer branches, register reallocation and ping-pong
// barriers.

#include "passes/nvidia/distribute/Lowerings.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace attnc {
namespace {

constexpr int kThreadsPerWarpgroup = kWarpsPerWarpgroup * kWarpSize;

void setMaxRegisters(ThreadBuilder& thread, StringRef direction, int count) {
  thread.ptx({llvm::formatv("setmaxnreg_{0}_{1}", direction, count),
              llvm::formatv("setmaxnreg.{0}.sync.aligned.u32 {1};", direction, count)});
}

void moveOps(ThreadBuilder& thread, Region& role) {
  thread.getBlock()->getOperations().splice(thread.getInsertionPoint(),
                                            role.front().getOperations());
}

/// Returns the named barrier of the warpgroup `offset` after this one. Barrier 0 is block-wide.
IntValue getWarpgroupBarrier(ThreadBuilder& thread, int offset) {
  return (thread.warp / kWarpsPerWarpgroup + offset) % (thread.warpCount / kWarpsPerWarpgroup) + 1;
}

} // namespace

Operation* branchOnRole(ThreadBuilder& thread, nv::RolesOp roles) {
  // At launch, the 65,536 registers are divided equally among the threads, in multiples of 8. With
  // one consumer warpgroup, that is already the per-thread maximum.
  const int consumerCount = thread.warpCount / kWarpsPerWarpgroup;
  const int registerBudget =
      65536 / kThreadsPerWarpgroup / (consumerCount + 1) / 8 * 8 * (consumerCount + 1);
  const int consumerRegisters = (registerBudget - 24) / consumerCount / 8 * 8;
  const bool reallocatesRegisters = consumerCount > 1;
  thread.when(
      thread.warp < thread.warpCount,
      [&] {
        if (reallocatesRegisters) setMaxRegisters(thread, "inc", consumerRegisters);
        moveOps(thread, roles.getConsumer());
      },
      [&] {
        if (reallocatesRegisters)
          setMaxRegisters(thread, "dec", registerBudget - consumerCount * consumerRegisters);
        thread.when(thread.warp.equals(thread.warpCount), [&] {
          const IntValue elected = thread(thread.ptx(
              {"elect_one", "{ .reg .pred p; elect.sync _|p, -1; selp.u32 $r, 1, 0, p; }"}, {},
              thread.getI32Type()));
          thread.when(elected.equals(1), [&] { moveOps(thread, roles.getProducer()); });
        });
      });
  return roles->getPrevNode();
}

void lower(ThreadBuilder& thread, nv::PingpongWaitOp) {
  thread.ptx({"barrier_sync", "bar.sync $0, $1;"},
             {getWarpgroupBarrier(thread, 0), thread.i32(2 * kThreadsPerWarpgroup)});
}

void lower(ThreadBuilder& thread, nv::PingpongArriveOp) {
  thread.ptx({"barrier_arrive", "bar.arrive $0, $1;"},
             {getWarpgroupBarrier(thread, 1), thread.i32(2 * kThreadsPerWarpgroup)});
}

} // namespace attnc
