#include "passes/cpu/vectorize/LiveRows.h"

using namespace mlir;

namespace attnc::cpu {
namespace {

template <typename Range> Value getRowDimension(Range dims) { return dims[dims.size() - 2]; }

/// Returns whether the scalar `value` can be computed at the start of `block`.
bool isComputableOnEntry(Value value, Block* block) {
  return value.getParentRegion()->isAncestor(block->getParent()) &&
         llvm::all_of(collectBackwardSlice(value, block),
                      [](Operation* op) { return !op->getNumRegions() && !isa<tile::AnyOp>(op); });
}

} // namespace

IntValue countInBounds(IrBuilder& builder, Value index, Value size, int64_t extent) {
  return (builder(size).toI64() - builder(index).toI64()).max(0).min(extent);
}

void LiveRows::mergeClasses(Value tile, Value operand) {
  if (!tile::isTile(tile.getType())) return;
  tileClasses.insert(tile);
  // One splat may initialize many unrelated accumulators.
  if (tile::isTile(operand.getType()) && !operand.getDefiningOp<tile::SplatOp>() &&
      tile::getRowCount(operand) == tile::getRowCount(tile))
    tileClasses.unionSets(tile, operand);
}

/// Returns the bound on the rows that `use` reads, or nullopt if the user's result determines it.
std::optional<LiveRows::RowBound> LiveRows::getRowBound(OpOperand& use) {
  const auto getAccessBound = [](auto access) {
    auto view = access.getView().template getDefiningOp<tile::ViewOp>();
    return RowBound{getRowDimension(access.getIndices()), getRowDimension(view.getSizes())};
  };
  if (auto store = dyn_cast<tile::StoreOp>(use.getOwner())) return getAccessBound(store);
  if (auto accumulate = dyn_cast<tile::AccumulateOp>(use.getOwner()))
    return getAccessBound(accumulate);
  if (isa<tile::AnyOp, tile::ScatterAddOp>(use.getOwner())) return RowBound{};
  auto dot = dyn_cast<tile::DotOp>(use.getOwner());
  if (!dot) return std::nullopt;
  auto rhsLoad = dot.getRhs().getDefiningOp<tile::LoadOp>();
  if (use.getOperandNumber() == 1) return rhsLoad ? std::nullopt : std::optional(RowBound{});
  if (use.getOperandNumber() == 2 || !dot.getLhsTransposed()) return std::nullopt;
  // A dot stops at the bound only if its reduction size is a multiple of the strip size.
  return rhsLoad && rhsLoad.getPages().empty() && tile::getRowCount(rhsLoad) % 8 == 0
             ? getAccessBound(rhsLoad)
             : RowBound{};
}

LiveRows::LiveRows(tile::GridOp grid) {
  SmallVector<Value> tiles;
  grid.walk([&](Operation* op) {
    if (auto loop = dyn_cast<scf::ForOp>(op)) {
      for (auto [result, initial, iterArg, yielded] :
           llvm::zip(loop.getResults(), loop.getInitArgs(), loop.getRegionIterArgs(),
                     loop.getYieldedValues()))
        for (Value other : {initial, Value(iterArg), yielded}) mergeClasses(result, other);
      llvm::append_range(tiles, loop.getRegionIterArgs());
    } else if (auto dot = dyn_cast<tile::DotOp>(op)) {
      mergeClasses(dot, dot.getLhsTransposed() ? dot.getResult() : dot.getLhs());
      if (dot.getAccumulator()) mergeClasses(dot, dot.getAccumulator());
    } else if (op->getNumResults() == 1 && !isa<tile::SplatOp>(op)) {
      for (Value operand : op->getOperands()) mergeClasses(op->getResult(0), operand);
    }
    llvm::append_range(tiles, op->getResults());
  });

  for (Value tile : tiles) {
    if (!tileClasses.contains(tile)) continue;
    TileClass& tileClass = classesByLeader[tileClasses.getLeaderValue(tile)];
    if (!tileClass.block || tile.getParentRegion()->isAncestor(tileClass.block->getParent()))
      tileClass.block = tile.getParentBlock();
    for (OpOperand& use : tile.getUses())
      if (const auto bound = getRowBound(use)) tileClass.bounds.push_back(*bound);
  }
}

void LiveRows::emitRowCounts(Block& block, IrBuilder& builder, IRMapping& scalars) {
  const auto isComputable = [&](const RowBound& bound) {
    return bound.row && isComputableOnEntry(bound.row, &block);
  };
  for (auto& [leader, tileClass] : classesByLeader) {
    if (tileClass.block != &block || tileClass.bounds.empty() ||
        !llvm::all_of(tileClass.bounds, isComputable))
      continue;
    IntValue count = builder.i64(0);
    for (const RowBound& bound : tileClass.bounds) {
      for (Operation* op : collectBackwardSlice(bound.row, &block)) builder.clone(*op, scalars);
      Value row = scalars.lookupOrDefault(bound.row);
      count = count.max(countInBounds(builder, row, bound.size, tile::getRowCount(leader)));
    }
    tileClass.count = count;
  }
}

IntValue LiveRows::getRowCount(Value tile, IrBuilder& builder) const {
  if (tileClasses.contains(tile))
    if (const auto& count = classesByLeader.find(tileClasses.getLeaderValue(tile))->second.count)
      return *count;
  return builder.i64(tile::getRowCount(tile));
}

} // namespace attnc::cpu
