// Classifies the tiles of a loop as empty, partial or full from its affine mask predicates.
//
// A comparison that is affine in the tile index and the element position takes its extrema at the
// tile's corners. The maximum determines whether a tile may keep any element, and the minimum
// whether it keeps all. The loop skips the empty tiles and visits the partial ones first, by
// starting after the full ones and wrapping around:
//
//     tile       0 1 2 3 4 5 6 7        . empty   / partial   # full
//                . / # # # / / .
//     iteration    2 3 4 5 0 1
//
// These masks then apply only if `iteration < partialCount`. Other masks apply to every tile.

#include "passes/sparsity/AffineMaskAnalysis.h"
#include "passes/sparsity/RewriteLoopBounds.h"
#include "passes/sparsity/SliceCloner.h"
#include "passes/utils/Passes.h"

using namespace mlir;

namespace attnc {
namespace {

/// A half-open range of tiles, within [0, count].
struct TileRange {
  IntValue begin, end;

  /// Keeps the tiles where perTile * tile + offset >= 0.
  void intersectWithConstraint(int64_t perTile, IntValue offset, IntValue tileCount) {
    auto clampToCount = [&](IntValue tile) { return tile.min(tileCount.toI64()).toI32(); };
    if (perTile > 0)
      begin = begin.max(clampToCount((offset * -1).max(0).ceilDiv(perTile)));
    else if (perTile == 0)
      end = (offset < 0).select(end.like(0), end);
    else
      end = end.min(clampToCount((offset - perTile).max(0) / -perTile));
  }
};

void specializeLoop(scf::ForOp loop, const Schedule& schedule) {
  IrBuilder builder(loop);
  SliceCloner cloner(builder, loop);
  const IntValue tileCount = builder(loop.getUpperBound());
  TileRange nonEmptyTiles{builder.i32(0), tileCount}, fullTiles = nonEmptyTiles;
  SmallVector<tile::MaskOp> affineMasks;
  for (auto mask : loop.getOps<tile::MaskOp>()) {
    std::optional<AffineConstraint> constraint = getAffineConstraint(mask, loop);
    if (!constraint) continue;
    affineMasks.push_back(mask);
    IntValue origin = builder.i64(constraint->constant);
    for (auto [value, coefficient] : constraint->invariants)
      origin = origin + cloner.cloneInteger(value).toI64() * coefficient;
    annotateCostOrder(*constraint, loop);
    int64_t maxOffset = 0, minOffset = 0;
    for (auto [coefficient, size] : llvm::zip(constraint->perPosition, mask.getType().getShape()))
      (coefficient > 0 ? maxOffset : minOffset) += coefficient * (size - 1);
    nonEmptyTiles.intersectWithConstraint(constraint->perTile, origin + maxOffset, tileCount);
    fullTiles.intersectWithConstraint(constraint->perTile, origin + minOffset, tileCount);
  }
  if (affineMasks.empty()) return;

  // Visiting one empty tile does not change the result, and pipelining needs no zero-trip case.
  const IntValue tripCount = (nonEmptyTiles.end - nonEmptyTiles.begin).max(1).named("trip_count");
  // That tile must be in range, unless the loop is over a tiled axis, which the view clips.
  if (!loop->hasAttr(tile::kOutOfBoundsIsMasked))
    nonEmptyTiles.begin = nonEmptyTiles.begin.min(tileCount - 1);
  if (schedule.preserveTileOrder)
    return rewriteLoopBounds(
        loop, tripCount, nullptr, affineMasks,
        [&](IrBuilder&, IntValue iteration) { return iteration + nonEmptyTiles.begin; });
  const IntValue fullCount = (fullTiles.end - fullTiles.begin).max(0).named("full");
  const IntValue partialCount = (tripCount - fullCount).named("partial");
  const IntValue end = (nonEmptyTiles.begin + tripCount).named("end");
  const IntValue start = (fullTiles.begin + fullCount).min(end).named("start");
  rewriteLoopBounds(loop, tripCount, partialCount, affineMasks,
                    [&](IrBuilder& bodyBuilder, IntValue iteration) {
                      const IntValue unwrapped = bodyBuilder(start) + iteration;
                      return (unwrapped < end).select(unwrapped, unwrapped - tripCount);
                    });
}

} // namespace

LogicalResult specializeMasks(ModuleOp module, const Schedule& schedule) {
  for (auto loop : collectSkippableLoops(module)) specializeLoop(loop, schedule);
  return success();
}

} // namespace attnc
