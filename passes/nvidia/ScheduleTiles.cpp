// The tile scheduler: assigns one work tile to each thread block, or several to each persistent
// block. In a grid with only scalar ops, each grid index gets one thread.
//
// Persistent blocks take adjacent work tiles in pairs, since linearize-grid alternates long and
// short ones. The remainder after the last full wave of pairs is assigned singly, in zigzag order:
//
//     tile    0 1 2 3 4 5 | 6 7 8 9 10
//     block   0 0 1 1 2 2 | 0 1 2 2 1

#include "ir/dialects/Nv.h"
#include "ir/kernel/Artifact.h"
#include "passes/nvidia/Passes.h"
#include "passes/utils/Builder.h"

using namespace mlir;

namespace attnc {

LogicalResult scheduleTiles(ModuleOp module, const Schedule& schedule) {
  for (auto grid : collect<tile::GridOp>(module)) {
    if (grid.getExtents().size() != 1) return grid.emitOpError("must have one extent");
    IrBuilder builder(grid);
    const IntValue workTileCount = builder(grid.getExtents()[0]);
    // Persistence only helps by prefetching the next work tile, so it requires asynchronous copies.
    const bool isPersistent = schedule.isPersistent() && !collect<nv::CopyAsyncOp>(grid).empty();
    const bool isPerThread = isScalarOnly(grid);
    const int threadCount = schedule.consumerWarpCount * kWarpSize;
    IntValue blockCount = isPerThread ? workTileCount.ceilDiv(threadCount) : workTileCount;
    if (isPersistent)
      blockCount = workTileCount
                       .min(builder(tile::ParameterOp::create(
                           builder, builder.named(kProcessorCountParameter), builder.getI32Type(),
                           kProcessorCountParameter)))
                       .named("blocks");
    auto launch = nv::LaunchOp::create(builder, blockCount, threadCount);
    const IntValue block = builder(builder.createBlock(&launch.getRegion())
                                       ->addArgument(builder.getI32Type(), builder.named("block")));

    auto inlineGridBody = [&](Value workTileIndex) {
      grid.getBody()->getArgument(0).replaceAllUsesWith(workTileIndex);
      builder.getBlock()->getOperations().splice(builder.getInsertionPoint(),
                                                 grid.getBody()->getOperations());
    };
    if (isPersistent) {
      const IntValue waveSize = (blockCount * 2).named("round_size");
      const IntValue fullWaveCount = (workTileCount / waveSize).named("rounds");
      const IntValue remainder = (workTileCount % waveSize).named("left");
      const IntValue reversedBlock = (waveSize - 1 - block).named("mirrored");
      auto boolToInt = [&](IntValue condition) {
        return condition.select(builder.i32(1), builder.i32(0));
      };
      const IntValue tripCount =
          fullWaveCount * 2 + boolToInt(block < remainder) + boolToInt(reversedBlock < remainder);
      builder.loop(builder.i32(0), tripCount.named("turns"), [&](IntValue iteration) {
        const IntValue remainderIndex = (iteration % 2).equals(0).select(block, reversedBlock);
        const IntValue indexInWave =
            (iteration / 2 < fullWaveCount).select(block * 2 + iteration % 2, remainderIndex);
        inlineGridBody((iteration / 2 * waveSize + indexInWave).named("work_tile"));
      });
    } else if (isPerThread) {
      const IntValue workTileIndex =
          (block * threadCount + builder(nv::ThreadOp::create(builder))).named("work_tile");
      builder.when(workTileIndex < workTileCount, [&] { inlineGridBody(workTileIndex); });
    } else {
      inlineGridBody(block);
    }
    grid.erase();
  }
  return success();
}

} // namespace attnc
