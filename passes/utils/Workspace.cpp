#include "passes/utils/Workspace.h"

using namespace mlir;

namespace attnc {

IntValue reserve(IrBuilder& builder, IntValue bytes) {
  IntValue usedBytes = builder.i64(0);
  for (auto previous : llvm::make_early_inc_range(builder.getBlock()->getOps<tile::ReserveOp>())) {
    usedBytes = builder(previous.getBytes());
    previous.erase();
  }
  // Pad by addition: rounding by division would bring an overflowed size back into range.
  tile::ReserveOp::create(builder, usedBytes + bytes + 16);
  Value workspaceBase = tile::ParameterOp::create(builder, builder.named("workspace"),
                                                  builder.getI64Type(), "workspace");
  return builder(workspaceBase) + usedBytes.ceilDiv(16) * 16;
}

} // namespace attnc
