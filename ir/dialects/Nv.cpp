#include "ir/dialects/Nv.h"

#include "mlir/IR/DialectImplementation.h"
#include "llvm/ADT/TypeSwitch.h"

#include "ir/dialects/Nv.dialect-defs.inc"
#define GET_TYPEDEF_CLASSES
#include "ir/dialects/Nv.typedef-defs.inc"
#define GET_OP_CLASSES
#include "ir/dialects/Nv.op-defs.inc"

using namespace mlir;

namespace attnc::nv {

void NvDialect::initialize() {
  addTypes<
#define GET_TYPEDEF_LIST
#include "ir/dialects/Nv.typedef-defs.inc"
      >();
  addOperations<
#define GET_OP_LIST
#include "ir/dialects/Nv.op-defs.inc"
      >();
}

RankedTensorType getTileType(Value value) {
  return llvm::TypeSwitch<Type, RankedTensorType>(value.getType())
      .Case<PipelineType, StageType, PendingType>([](auto wrapper) { return wrapper.getTile(); })
      .Default([](Type type) { return cast<RankedTensorType>(type); });
}

PipelineOp getPipelineOp(Value slot) {
  return slot.getDefiningOp<WaitOp>().getRing().getDefiningOp<PipelineOp>();
}

Operation* getCompletionOp(MmaOp mma) {
  return isa<PendingType>(mma.getType()) && mma->hasOneUse() ? *mma->user_begin() : mma;
}

LogicalResult PipelineOp::verify() {
  if (!getView())
    return getStages() == 2 && !getBulk()
               ? success()
               : emitOpError("has no view, so it requires stages = 2 and cannot use TMA");
  auto view = getView().getDefiningOp<tile::ViewOp>();
  if (!view) return emitOpError("needs a view made by tile.view");
  if (view.getType().getElementType() != getType().getTile().getElementType())
    return emitOpError("cannot convert as it copies");
  if (getBulk() && (!view.getAligned() || view.getSizes().size() > 5))
    return emitOpError("is bulk, which needs an aligned view of at most five dims");
  return success();
}

LogicalResult WaitOp::verify() {
  Block* block = (*this)->getBlock();
  auto releases = llvm::filter_to_vector((*this)->getUsers(), llvm::IsaPred<ReleaseOp>);
  if (releases.size() != 1 || releases[0]->getBlock() != block)
    return emitOpError("must be released exactly once, in its own block");
  for (Operation* user : (*this)->getUsers()) {
    if (user == releases[0]) continue;
    auto mma = dyn_cast<MmaOp>(user);
    if (!mma && !isa<LoadSharedOp>(user))
      return emitOpError("may be used only by products and reads");
    Operation* completion = block->findAncestorOpInBlock(mma ? *getCompletionOp(mma) : *user);
    if (!completion || !completion->isBeforeInBlock(releases[0]))
      return emitOpError("is released before a product that reads it has finished");
  }
  return success();
}

LogicalResult MmaOp::verify() {
  if (isa<PendingType>(getType())) {
    Operation* await = getCompletionOp(*this);
    if (!isa<AwaitOp>(await) || await->getBlock() != (*this)->getBlock())
      return emitOpError("must be awaited exactly once, in its own block");
    if (getTileType(getRhs()).getElementTypeBitWidth() != 16)
      return emitOpError("is asynchronous, which needs 16-bit factors");
  }
  if (getLhsTransposed() &&
      (!isa<StageType>(getLhs().getType()) || getTileType(getLhs()).getElementTypeBitWidth() != 16))
    return emitOpError("can transpose only a 16-bit left factor in shared memory");
  return tile::verifyMatmul(*this, getTileType(getLhs()), getLhsTransposed(), getTileType(getRhs()),
                            getTransposed(), getAccumulator(), getTileType(getResult()));
}

} // namespace attnc::nv
