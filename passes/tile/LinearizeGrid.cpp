// Flattens a grid to one dimension, with the work tiles in launch order.
//
// The last index varies fastest, so work tiles that read the same memory run concurrently. If the
// cost varies along it, the longest work tiles start first, which shortens the tail. Persistent
// blocks take fixed pairs of work tiles instead, so there long and short alternate: 7 0 6 1 5 2 4
// 3.

#include "ir/dialects/Tile.h"
#include "passes/utils/Builder.h"
#include "passes/utils/Passes.h"

using namespace mlir;

namespace attnc {

LogicalResult linearizeGrid(ModuleOp module, const Schedule& schedule) {
  for (auto grid : collect<tile::GridOp>(module)) {
    IrBuilder builder(grid);
    const SmallVector<Value> extents(grid.getExtents());
    IntValue workTileCount = builder.i32(1);
    for (Value extent : extents) workTileCount = workTileCount * builder(extent);
    grid.getExtentsMutable().assign(Value(workTileCount.named("work_tile_count")));

    Block* body = grid.getBody();
    builder.setInsertionPointToStart(body);
    IntValue remaining =
        builder(body->addArgument(builder.getI32Type(), builder.named("work_tile")));
    for (int dim = extents.size() - 1; dim >= 0; --dim) {
      const IntValue extent = builder(extents[dim]);
      IntValue index = dim ? remaining % extent : remaining;
      if (dim) remaining = remaining / extent;
      if (grid.getUneven() && dim + 1 == std::ssize(extents)) {
        if (schedule.isPersistent())
          index = (index % 2).equals(0).select(index / 2, extent - 1 - index / 2);
        if (!grid.getFalling()) index = extent - 1 - index;
      }
      BlockArgument oldIndex = body->getArgument(dim);
      oldIndex.replaceAllUsesWith(index.named(nameOf(oldIndex.getLoc(), "index")));
    }
    body->eraseArguments(0, extents.size());
    grid.setUneven(false);
    grid.setFalling(false);
  }
  return success();
}

} // namespace attnc
