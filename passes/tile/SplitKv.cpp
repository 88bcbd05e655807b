// Split-KV: distributes the iterations of an online softmax loop over several work tiles, when
// there are too few work tiles to occupy the device. One kernel writes each split's row maximum and
// accumulators to the workspace. A second kernel merges them with the online softmax update, then
// runs the epilogue:
//
//     acc = acc * exp(old - new) + partial * exp(partial maximum - new)

#include "ir/kernel/Artifact.h"
#include "passes/utils/Passes.h"
#include "passes/utils/Workspace.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/IRMapping.h"

using namespace mlir;

namespace attnc {
namespace {

/// Returns the op that computes `loop`'s rescale factor, or null if `loop` is not an online
/// softmax.
tile::ExpOp findRescaleOp(scf::ForOp loop) {
  if (!isa<tile::GridOp>(loop->getParentOp()) || loop.getNumResults() < 2 ||
      !loop.getYieldedValues()[0].getDefiningOp<tile::RowMaxOp>())
    return nullptr;
  for (Operation* user : loop.getRegionIterArg(0).getUsers())
    if (auto rescaleFactor = dyn_cast<tile::ExpOp>(user)) return rescaleFactor;
  return nullptr;
}

/// The workspace is sized for this count, which depends only on the problem size. The CPU always
/// uses this count, so its results do not depend on the thread count.
IntValue getMaxSplitCount(IrBuilder& builder, IntValue workTileCount, const Schedule& schedule) {
  constexpr int kCpuTargetWorkTiles = 32, kGpuTargetWorkTiles = 512, kMaxSplits = 32;
  const int targetWorkTileCount =
      schedule.mmaKind == MmaKind::Vector ? kCpuTargetWorkTiles : kGpuTargetWorkTiles;
  return (builder.i32(targetWorkTileCount) / workTileCount).min(kMaxSplits).max(1);
}

/// On a GPU, the split count is limited so that all work tiles run concurrently.
IntValue getSplitCount(IrBuilder& builder, IntValue workTileCount, IntValue maxSplitCount,
                       const Schedule& schedule) {
  if (schedule.mmaKind == MmaKind::Vector) return maxSplitCount;
  const IntValue smCount =
      builder(tile::ParameterOp::create(builder, builder.named(kProcessorCountParameter),
                                        builder.getI32Type(), kProcessorCountParameter));
  return (smCount * (schedule.isPersistent() ? 1 : 2) / workTileCount).min(maxSplitCount).max(1);
}

/// Returns a [work tile, split, row, column] view for each loop-carried value of `loop`.
SmallVector<Value> allocatePartialResults(IrBuilder& builder, scf::ForOp loop,
                                          IntValue workTileCount, IntValue splitCount) {
  auto output = collect<tile::StoreOp>(loop->getParentOp()).front().getView();
  const ValueRange outputSizes = output.getDefiningOp<tile::ViewOp>().getSizes();
  const IntValue rowCount =
      builder(outputSizes[outputSizes.size() - 2]).min(tile::getRowCount(loop.getResult(0)));
  return llvm::map_to_vector(loop.getInitArgs(), [&](Value tile) -> Value {
    Type element = tile::elementOf(tile);
    const int64_t columnCount = tile::getColumnCount(tile),
                  elementBytes = element.getIntOrFloatBitWidth() / 8;
    const IntValue splitStride = rowCount.toI64() * columnCount,
                   workTileStride = splitStride * splitCount.toI64();
    Value base = reserve(builder, workTileStride * workTileCount.toI64() * elementBytes);
    const SmallVector<Value> sizes{workTileCount, splitCount, rowCount, builder.i32(columnCount)};
    const SmallVector<Value> strides{workTileStride, splitStride, builder.i64(columnCount),
                                     builder.i64(1)};
    return tile::ViewOp::create(builder, builder.named(nameOf(tile.getLoc(), "sum") + "_splits"),
                                tile::ViewType::get(builder.getContext(), element), base, sizes,
                                strides, /*aligned=*/columnCount * elementBytes % 16 == 0);
  });
}

void restrictToSplit(scf::ForOp loop, Value workTileIndex, Value splitCount, ValueRange views) {
  auto grid = cast<tile::GridOp>(loop->getParentOp());
  IrBuilder builder(loop);
  grid.getExtentsMutable().append(splitCount);
  grid.setUneven(false);
  const IntValue splitIndex =
      builder(grid.getBody()->addArgument(builder.getI32Type(), builder.named("split")));
  const IntValue tripCount = builder(loop.getUpperBound());
  const IntValue iterationsPerSplit = (tripCount + builder(splitCount) - 1) / builder(splitCount);
  loop.setLowerBound((splitIndex * iterationsPerSplit).min(tripCount).named("first"));
  loop.setUpperBound(((splitIndex + 1) * iterationsPerSplit).min(tripCount).named("last"));
  loop->removeAttr(tile::kNonEmpty);

  for (auto store : collect<tile::StoreOp>(grid)) store.erase();
  builder.setInsertionPointAfter(loop);
  Value zero = builder.i32(0);
  for (auto [result, view] : llvm::zip(loop.getResults(), views))
    tile::StoreOp::create(builder, result, view, ValueRange{workTileIndex, splitIndex, zero, zero});
}

void mergeSplits(scf::ForOp loop, Value workTileIndex, Value splitCount, ValueRange views) {
  IrBuilder builder(loop);
  Value zero = builder.i32(0);
  const FloatAttr log2Base = findRescaleOp(loop).getLog2BaseAttr();
  auto merge = builder.loop(
      zero, splitCount, loop.getInitArgs(), [&](IntValue splitIndex, ValueRange accumulators) {
        SmallVector<Value> next;
        for (auto [tile, view] : llvm::zip(accumulators, views))
          next.push_back(tile::LoadOp::create(builder, view.getLoc(), tile.getType(), view,
                                              ValueRange{workTileIndex, splitIndex, zero, zero}));
        Value rowMax = tile::buildMap(builder, builder.named("row_max"), accumulators[0].getType(),
                                      {accumulators[0], next[0]}, [&](ValueRange x) -> Value {
                                        return arith::MaxNumFOp::create(builder, x[0], x[1]);
                                      });
        Value rescaleFactor = tile::ExpOp::create(builder, builder.named("rescale_factor"),
                                                  accumulators[0], rowMax, log2Base);
        Value weight =
            tile::ExpOp::create(builder, builder.named("weight"), next[0], rowMax, log2Base);
        next[0] = rowMax;
        for (size_t n = 1; n < next.size(); ++n)
          next[n] = tile::buildMap(
              builder, loop.getInitArgs()[n].getLoc(), accumulators[n].getType(),
              {accumulators[n], rescaleFactor, next[n], weight}, [&](ValueRange x) -> Value {
                Value rescaled = arith::MulFOp::create(builder, x[0], x[1]);
                return math::FmaOp::create(builder, x[2], x[3], rescaled);
              });
        return next;
      });
  loop->replaceAllUsesWith(merge);
  loop.erase();
}

void splitLoop(scf::ForOp loop, const Schedule& schedule) {
  auto grid = cast<tile::GridOp>(loop->getParentOp());
  IrBuilder builder(grid);
  IntValue workTileCount = builder.i32(1);
  for (Value extent : grid.getExtents()) workTileCount = workTileCount * builder(extent);
  const IntValue maxSplitCount = getMaxSplitCount(builder, workTileCount, schedule);
  Value splitCount =
      getSplitCount(builder, workTileCount, maxSplitCount, schedule).named("split_count");
  const SmallVector<Value> views =
      allocatePartialResults(builder, loop, workTileCount, maxSplitCount);
  builder.setInsertionPoint(loop);
  IntValue workTileIndex = builder.i32(0);
  for (auto [index, extent] : llvm::zip(grid.getBody()->getArguments(), grid.getExtents()))
    workTileIndex = workTileIndex * builder(extent) + builder(index);

  auto kernel = cast<tile::KernelOp>(grid->getParentOp());
  builder.setInsertionPoint(kernel);
  IRMapping mapping;
  builder.clone(*kernel, mapping);
  restrictToSplit(cast<scf::ForOp>(mapping.lookup(loop.getOperation())),
                  mapping.lookup(Value(workTileIndex)), mapping.lookup(splitCount),
                  llvm::map_to_vector(views, [&](Value view) { return mapping.lookup(view); }));
  kernel.setKernelName((kernel.getKernelName() + "_merge").str());
  mergeSplits(loop, workTileIndex, splitCount, views);
}

} // namespace

LogicalResult splitKv(ModuleOp module, const Schedule& schedule) {
  const auto loops = llvm::filter_to_vector(collect<scf::ForOp>(module), findRescaleOp);
  if (loops.empty())
    return module.emitError("the schedule asks for split-KV, but no loop is an online softmax");
  for (auto loop : loops) splitLoop(loop, schedule);
  simplify(module);
  return success();
}

} // namespace attnc
