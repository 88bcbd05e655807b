// Builds a block mask in preprocessing kernels: for arbitrary masks, the list of a loop's tiles
// that are not fully masked. The loop then visits only those tiles, the partial ones first.
//
//     bounds   computes the per-tile minimum and maximum of each row or column vector, such as
//              document ids
//     scan     evaluates opaque masks on whole tiles, where interval analysis is inconclusive
//     list     lists the tiles, classified by interval analysis or by the scan's results
//
// A list holds its partial and total entry counts, then the partial entries from the front and the
// full entries from the back. To keep memory linear in the sequence lengths, an entry represents a
// *group* of several tiles if the loop has more tiles than the maximum group count.
//
// A *vector* is a tile with one row or one column. A mask is *analyzable* if interval analysis
// covers its whole predicate, and *opaque* otherwise.

#include "passes/sparsity/AffineMaskAnalysis.h"
#include "passes/sparsity/EvaluateMaskTiles.h"
#include "passes/sparsity/IntervalAnalysis.h"
#include "passes/sparsity/RewriteLoopBounds.h"
#include "passes/tiling/RaggedIndexing.h"
#include "passes/utils/Paging.h"
#include "passes/utils/Passes.h"
#include "passes/utils/Workspace.h"

using namespace mlir;

namespace attnc {
namespace {

constexpr int kMaxGroups = 1024;
constexpr int kMaxLanes = 32; ///< Maximum number of work tiles per array row.
constexpr int kHeaderSize = 2;
enum TileMaskState : uint8_t { Empty, Partial, Full };

/// Returns an upper bound of `count` over all work tiles, or null if none is known at launch.
Value getLaunchBound(Value count, scf::ForOp loop) {
  if (Dependencies(loop, count).indices.empty()) return count;
  auto minimum = count.getDefiningOp<arith::MinSIOp>();
  return minimum && Dependencies(loop, minimum.getRhs()).indices.empty() ? minimum.getRhs()
                                                                         : nullptr;
}

Value getIndexBound(Value index, scf::ForOp loop) {
  Operation* owner = index.getParentBlock()->getParentOp();
  if (auto grid = dyn_cast<tile::GridOp>(owner))
    return grid.getExtents()[cast<BlockArgument>(index).getArgNumber()];
  return getLaunchBound(cast<scf::ForOp>(owner).getUpperBound(), loop);
}

/// An array in the workspace, with one row per combination of `indices`, which enclose the loop.
struct WorkspaceArray {
  SmallVector<Value> indices{}, bounds{};
  Value base{}, rowBytes{};

  IntValue getRowAddress(IrBuilder& builder, SliceCloner& cloner) const {
    IntValue rowIndex = builder.i64(0);
    for (auto [index, bound] : llvm::zip(indices, bounds)) {
      const IntValue count = cloner.cloneInteger(bound);
      rowIndex = rowIndex * count.toI64() + cloner.cloneInteger(index).min(count - 1).toI64();
    }
    return cloner.cloneInteger(base) + rowIndex * cloner.cloneInteger(rowBytes);
  }
};

class BlockMaskBuilder {
public:
  BlockMaskBuilder(scf::ForOp loop, ArrayRef<tile::MaskOp> masks, const Schedule& schedule,
                   size_t loopIndex)
      : loop(loop), grid(loop->getParentOfType<tile::GridOp>()), masks(masks), builder(grid),
        schedule(schedule), loopIndex(loopIndex) {}

  void run() {
    const IntValue tileCount =
        SliceCloner(builder, grid).cloneInteger(getLaunchBound(loop.getUpperBound(), loop)).max(1);
    if (loop->hasAttr(kPackedLoop)) {
      selectPackedGroups(tileCount);
    } else {
      tilesPerGroup = tileCount.ceilDiv(kMaxGroups).named("tiles_per_group");
      groupCount =
          ((tileCount + builder(tilesPerGroup) - 1) / builder(tilesPerGroup)).named("group_count");
      laneCount = builder(groupCount).min(kMaxLanes);
    }

    SmallVector<Value> dependents;
    for (tile::MaskOp mask : masks) {
      const IntervalRequirements requirements(loop, mask);
      for (Value vector : requirements.vectors)
        vectors[Dependencies(loop, vector).usesInductionVar].insert(vector);
      (requirements.isOpaque ? opaqueMasks : analyzableMasks).push_back(mask);
      dependents.push_back(getYieldedValue(mask));
    }
    for (bool isLoopVariant : {false, true})
      if (!vectors[isLoopVariant].empty()) emitBoundsKernel(isLoopVariant);
    dependents.push_back(loop.getUpperBound());
    if (!opaqueMasks.empty()) emitScanKernel(dependents);
    iterateOverList(emitListKernel(dependents));
  }

private:
  /// The workspace is sized without reading the offsets. One group per tile of the batch in each
  /// row would take sequences x tokens memory, so the group count follows the mean sequence length.
  /// Only a sequence that is far longer than the mean gets groups of several tiles.
  void selectPackedGroups(IntValue batchTileCount) {
    constexpr int kMinGroups = 32, kGroupsPerMeanTile = 8;
    const IntValue sequenceCount = builder(tile::ParameterOp::create(
        builder, builder.named("size.b"), builder.getI32Type(), "size.b"));
    const IntValue meanTileCount = (batchTileCount - 1) / sequenceCount.max(1) + 1;
    groupCount =
        (meanTileCount * kGroupsPerMeanTile).max(kMinGroups).min(kMaxGroups).named("group_count");
    laneCount = meanTileCount.min(kMaxLanes);
    IrBuilder loopBuilder(loop);
    const IntValue tileCount = loopBuilder(loop.getUpperBound()).max(1);
    tilesPerGroup = ((tileCount - 1) / loopBuilder(groupCount) + 1).named("tiles_per_group");
  }

  WorkspaceArray allocate(ValueRange dependents, IntValue entryCount, int entryBytes) {
    Dependencies dependencies(loop, dependents);
    WorkspaceArray array{dependencies.indices.takeVector()};
    IntValue bytes = entryCount.toI64() * entryBytes;
    array.rowBytes = bytes;
    for (Value index : array.indices) {
      IntValue bound = SliceCloner(builder, grid).cloneInteger(getIndexBound(index, loop));
      // A mask that is broadcast with stride 0, for example over heads, is evaluated once.
      if (dependencies.batchStrides.contains(index)) {
        IntValue maxAbsStride = builder.i64(0);
        for (Value stride : dependencies.batchStrides[index])
          maxAbsStride = maxAbsStride.max(builder(stride)).max(builder.i64(0) - builder(stride));
        bound = (bound - 1) * maxAbsStride.min(1).toI32() + 1;
      }
      array.bounds.push_back(bound);
      bytes = bytes * bound.toI64();
    }
    array.base = reserve(builder, bytes);
    return array;
  }

  /// Adds a kernel that runs `body` for each row of `array`, or, if `isPerGroup`, for each group of
  /// each row.
  void addKernel(StringRef namePrefix, const WorkspaceArray& array, bool isPerGroup,
                 function_ref<void(SliceCloner&, IntValue group)> body) {
    OpBuilder::InsertionGuard guard(builder);
    auto kernel = grid->getParentOfType<tile::KernelOp>();
    builder.setInsertionPoint(kernel);
    const std::string name = (namePrefix + "_" + Twine(loopIndex)).str();
    builder.createBlock(&tile::KernelOp::create(builder, name).getRegion());
    IRMapping mapping;
    for (Operation& op : *kernel.getBody())
      if (&op != grid) builder.clone(op, mapping);

    auto extents = llvm::map_to_vector(array.bounds, [&](Value x) { return mapping.lookup(x); });
    const IntValue lanes = isPerGroup ? builder(mapping.lookup(laneCount)) : builder.i32(1);
    extents.push_back(lanes);
    Block* workTile =
        builder.createBlock(&tile::GridOp::create(builder, extents, false).getRegion());
    for (Value index : array.indices)
      mapping.map(index, workTile->addArgument(index.getType(), index.getLoc()));
    SliceCloner cloner(builder, mapping);
    const IntValue lane =
        builder(workTile->addArgument(builder.getI32Type(), builder.named("lane")));
    if (!isPerGroup) return body(cloner, lane);
    const bool isEndAvailable =
        llvm::all_of(Dependencies(loop, loop.getUpperBound()).indices,
                     [&](Value index) { return llvm::is_contained(array.indices, index); });
    const IntValue end =
        isEndAvailable ? getActiveGroupCount(cloner) : cloner.cloneInteger(groupCount);
    builder.loop(builder.i32(0), (end + lanes - 1 - lane) / lanes, [&](IntValue iteration) {
      body(cloner, (iteration * lanes + lane).named("group"));
    });
  }

  /// Returns the number of groups that the loop covers: below `groupCount` for a short sequence.
  IntValue getActiveGroupCount(SliceCloner& cloner) {
    const IntValue tileCount = cloner.cloneInteger(tilesPerGroup);
    return (cloner.cloneInteger(loop.getUpperBound()) + tileCount - 1) / tileCount;
  }

  /// Emits the kernel that bounds either the loop-variant or the loop-invariant vectors.
  void emitBoundsKernel(bool isLoopVariant) {
    const ArrayRef<Value> selectedVectors = vectors[isLoopVariant].getArrayRef();
    const IntValue entryCount =
        (isLoopVariant ? builder(groupCount) : builder.i32(1)) * (2 * std::ssize(selectedVectors));
    SmallVector<Value> dependents(selectedVectors);
    if (isLoopVariant) dependents.push_back(tilesPerGroup);
    const WorkspaceArray& array = bounds[isLoopVariant] =
        allocate(dependents, entryCount, sizeof(int64_t));
    addKernel(
        isLoopVariant ? "bound_columns" : "bound_rows", array, isLoopVariant,
        [&](SliceCloner& cloner, IntValue group) {
          const IntValue rowAddress = array.getRowAddress(builder, cloner);
          const IntValue tileCount =
              isLoopVariant ? cloner.cloneInteger(tilesPerGroup) : builder.i32(1);
          for (auto [vectorIndex, vector] : llvm::enumerate(selectedVectors)) {
            const int64_t length = tile::typeOf(vector).getNumElements();
            auto updateBounds = [&](IntValue n, ValueRange carried) {
              SliceCloner element =
                  cloner.withMapping(loop.getInductionVar(), group * tileCount + n / length);
              element.position = {n % tile::getRowCount(vector), n % tile::getColumnCount(vector)};
              const IntValue x =
                  extendToI64(builder, element(getYieldedValue(vector.getDefiningOp())));
              return SmallVector<Value>{x.min(builder(carried[0])), x.max(builder(carried[1]))};
            };
            const SmallVector<Value> emptyInterval{builder.i64(INT64_MAX), builder.i64(INT64_MIN)};
            for (auto [side, bound] : llvm::enumerate(
                     builder.loop(builder.i32(0), tileCount * length, emptyInterval, updateBounds)
                         .getResults()))
              tile::StoreScalarOp::create(builder, bound, rowAddress,
                                          (group * selectedVectors.size() + vectorIndex) * 2 +
                                              side);
          }
        });
  }

  /// Returns the bounds over `group` of the conjunction of the analyzable masks, and of the opaque
  /// masks.
  std::array<Interval, 2> classifyTileGroup(SliceCloner& cloner, IntValue group) {
    DenseMap<Value, Interval> vectorBounds;
    for (bool isLoopVariant : {false, true})
      for (auto [vectorIndex, vector] : llvm::enumerate(vectors[isLoopVariant])) {
        const IntValue rowAddress = bounds[isLoopVariant].getRowAddress(builder, cloner);
        const IntValue offset =
            ((isLoopVariant ? group * vectors[isLoopVariant].size() : builder.i32(0)) +
             vectorIndex) *
            2;
        vectorBounds[vector] = {fetch(builder, rowAddress, offset, builder.getI64Type()),
                                fetch(builder, rowAddress, offset + 1, builder.getI64Type())};
      }
    const IntValue tileCount = cloner.cloneInteger(tilesPerGroup).toI64(),
                   first = group.toI64() * tileCount;
    IntervalAnalysis intervals(builder, cloner, loop, {first, first + tileCount - 1}, vectorBounds);
    auto boundConjunction = [&](ArrayRef<tile::MaskOp> maskSubset) {
      Interval conjunction{builder.i64(1), builder.i64(1)};
      for (tile::MaskOp mask : maskSubset) {
        const Interval interval = intervals.getInterval(mask);
        conjunction = {conjunction.lower.min(interval.lower),
                       conjunction.upper.min(interval.upper)};
      }
      return conjunction;
    };
    return {boundConjunction(analyzableMasks), boundConjunction(opaqueMasks)};
  }

  static IntValue getMaskState(Interval a, Interval b) {
    const IntValue any = a.upper.min(b.upper);
    return (any + any.min(a.lower).min(b.lower)).toI32();
  }

  void emitScanKernel(ValueRange dependents) {
    maskStates = allocate(dependents, builder(groupCount), sizeof(int32_t));
    addKernel("scan", maskStates, /*isPerGroup=*/true, [&](SliceCloner& cloner, IntValue group) {
      const IntValue rowAddress = maskStates.getRowAddress(builder, cloner),
                     tileCount = cloner.cloneInteger(tilesPerGroup);
      const auto [analyzableBounds, opaqueBounds] = classifyTileGroup(cloner, group);
      const IntValue needsScan =
          opaqueBounds.lower < analyzableBounds.upper.min(opaqueBounds.upper);
      const Interval scannedBounds =
          evaluateMaskTiles(builder, cloner, loop, opaqueMasks, group * tileCount,
                            needsScan.select(tileCount, builder.i32(0)));
      const Interval resolvedBounds{needsScan.select(scannedBounds.lower, opaqueBounds.lower),
                                    needsScan.select(scannedBounds.upper, opaqueBounds.upper)};
      tile::StoreScalarOp::create(builder, getMaskState(analyzableBounds, resolvedBounds),
                                  rowAddress, group);
    });
  }

  WorkspaceArray emitListKernel(ValueRange dependents) {
    const WorkspaceArray list =
        allocate(dependents, builder(groupCount) + kHeaderSize, sizeof(int32_t));
    addKernel("list", list, /*isPerGroup=*/false, [&](SliceCloner& cloner, IntValue) {
      const IntValue rowAddress = list.getRowAddress(builder, cloner),
                     count = getActiveGroupCount(cloner), zero = builder.i32(0);
      const IntValue last = cloner.cloneInteger(groupCount) - 1;
      // If every group is empty, the loop still visits the first entry, so it must be valid.
      tile::StoreScalarOp::create(builder, zero, rowAddress, builder.i32(kHeaderSize));
      auto append = [&](IntValue group, ValueRange carried) {
        SliceCloner inner = cloner;
        IntValue state;
        if (opaqueMasks.empty()) {
          const auto [analyzableBounds, opaqueBounds] = classifyTileGroup(inner, group);
          state = getMaskState(analyzableBounds, opaqueBounds);
        } else {
          state =
              fetch(builder, maskStates.getRowAddress(builder, inner), group, builder.getI32Type());
        }
        if (schedule.preserveTileOrder) state = state.min(Partial);
        const IntValue partialCount = builder(carried[0]), fullCount = builder(carried[1]);
        // An empty group is written too, at the index that the next partial group overwrites.
        tile::StoreScalarOp::create(builder, group, rowAddress,
                                    state.equals(Full).select(last - fullCount, partialCount) +
                                        kHeaderSize);
        return SmallVector<Value>{partialCount + state % Full, fullCount + state / Full};
      };
      ValueRange counts =
          builder.loop(zero, count, {Value(zero), Value(zero)}, append).getResults();
      const IntValue fullCount = builder(counts[1]),
                     entryCount = (builder(counts[0]) + fullCount).max(1);
      tile::StoreScalarOp::create(builder, entryCount - fullCount, rowAddress, zero);
      tile::StoreScalarOp::create(builder, entryCount, rowAddress, builder.i32(1));
    });
    return list;
  }

  void iterateOverList(const WorkspaceArray& list) {
    builder.setInsertionPoint(loop);
    SliceCloner cloner(builder, loop);
    const IntValue rowAddress = list.getRowAddress(builder, cloner).named("list"),
                   tileCount = builder(tilesPerGroup);
    const IntValue partialCount = fetch(builder, rowAddress, builder.i32(0), builder.getI32Type());
    const IntValue tripCount =
        fetch(builder, rowAddress, builder.i32(1), builder.getI32Type()) * tileCount;
    Value maskedTripCount =
        schedule.preserveTileOrder ? Value() : (partialCount * tileCount).named("partial");
    rewriteLoopBounds(
        loop, tripCount.named("trip_count"), maskedTripCount, masks,
        [&](IrBuilder& bodyBuilder, IntValue iteration) {
          const IntValue entry = iteration / tileCount;
          const IntValue listIndex =
              (entry < partialCount)
                  .select(entry, bodyBuilder(groupCount) - 1 - (entry - partialCount));
          return fetch(bodyBuilder, rowAddress, listIndex + kHeaderSize, bodyBuilder.getI32Type()) *
                     tileCount +
                 (iteration - entry * tileCount);
        });
  }

  scf::ForOp loop;
  tile::GridOp grid;
  ArrayRef<tile::MaskOp> masks;
  IrBuilder builder;
  const Schedule& schedule;
  size_t loopIndex;
  Value tilesPerGroup; ///< Along a packed axis, this depends on the sequence.
  Value groupCount, laneCount;
  SmallVector<tile::MaskOp> analyzableMasks, opaqueMasks;
  std::array<SetVector<Value>, 2> vectors;
  std::array<WorkspaceArray, 2> bounds;
  WorkspaceArray maskStates;
};

} // namespace

LogicalResult buildBlockMask(ModuleOp module, const Schedule& schedule) {
  for (auto [loopIndex, loop] : llvm::enumerate(collectSkippableLoops(module))) {
    const auto masks = llvm::filter_to_vector(loop.getOps<tile::MaskOp>(), [&](tile::MaskOp mask) {
      return !Dependencies(loop, getYieldedValue(mask)).hasOpaqueTile;
    });
    auto dependents =
        llvm::map_to_vector(masks, [](tile::MaskOp mask) { return getYieldedValue(mask); });
    dependents.push_back(loop.getUpperBound());
    const bool isBounded = getLaunchBound(loop.getUpperBound(), loop) &&
                           llvm::all_of(Dependencies(loop, dependents).indices,
                                        [&](Value index) { return getIndexBound(index, loop); });
    // Affine masks need no block mask; specialize-masks handles them.
    if (!loop->hasAttr(tile::kOutOfBoundsIsMasked) || !isBounded ||
        llvm::all_of(
            masks, [&](tile::MaskOp mask) { return getAffineConstraint(mask, loop).has_value(); }))
      continue;
    for (tile::MaskOp mask : masks)
      if (const auto constraint = getAffineConstraint(mask, loop))
        annotateCostOrder(*constraint, loop);
    BlockMaskBuilder(loop, masks, schedule, loopIndex).run();
  }
  simplify(module);
  return success();
}

} // namespace attnc
