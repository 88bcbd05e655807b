// Routes each loaded matmul operand through a shared memory pipeline, and lowers the matmul to an
// MMA. A tile's wait is directly before its first MMA, and its release directly after its last.

#include "ir/dialects/Nv.h"
#include "passes/nvidia/Passes.h"
#include "passes/utils/Builder.h"

using namespace mlir;

namespace attnc {
namespace {

Value createPipeline(IrBuilder& builder, RankedTensorType tile, Value view, int stageCount,
                     bool usesTma) {
  OpBuilder::InsertionGuard guard(builder);
  builder.setInsertionPoint(builder.getBlock()->getParent()->getParentOfType<tile::GridOp>());
  return nv::PipelineOp::create(builder, nv::PipelineType::get(builder.getContext(), tile), view,
                                stageCount, usesTma, nullptr, nullptr);
}

bool isMatmulOperand(OpOperand& use) {
  return isa<tile::DotOp>(use.getOwner()) && use.getOperandNumber() < 2;
}

/// Whether the load's row or column index, rather than only its head index, varies in its loop.
bool isStreamed(tile::LoadOp load) {
  auto loop = dyn_cast<scf::ForOp>(load->getParentOp());
  return loop && llvm::any_of(load.getIndices().take_back(2), [&](Value index) {
           return dependsOn(index, loop.getInductionVar(), loop.getBody());
         });
}

/// TMA fills negative coordinates with zeros, so the tensor map starts at the load's first row.
void moveFirstRowIntoView(tile::LoadOp load) {
  IrBuilder builder(load->getParentOfType<tile::GridOp>());
  auto view = cast<tile::ViewOp>(builder.clone(*load.getView().getDefiningOp()));
  builder.setInsertionPoint(view);
  const size_t rowDim = view.getSizes().size() - 2;
  const IntValue rowCount = builder(view.getSizes()[rowDim]);
  const IntValue firstRow = builder(load.getFirstRow()).min(rowCount - 1).max(0).named("first_row");
  const int elementBytes = view.getType().getElementType().getIntOrFloatBitWidth() / 8;
  const IntValue rowBytes = builder(view.getStrides()[rowDim]) * elementBytes;
  view.getBaseMutable().set(builder(view.getBase()) + firstRow.toI64() * rowBytes);
  view.getSizesMutable()[rowDim].set(rowCount - firstRow);
  builder.setInsertionPoint(load);
  load.getViewMutable().set(view);
  load.getIndicesMutable()[rowDim].set(builder(load.getIndices()[rowDim]) - firstRow);
  load.getFirstRowMutable().clear();
}

/// The matmuls temporarily have a slot as their operand, until `lowerMatmul` replaces them.
void promoteOperand(tile::LoadOp load, const Schedule& schedule) {
  Block* block = load->getBlock();
  SmallVector<Operation*> readers;
  for (OpOperand& use : load->getUses())
    if (isMatmulOperand(use)) readers.push_back(block->findAncestorOpInBlock(*use.getOwner()));
  if (readers.empty()) return;
  llvm::sort(readers, [](Operation* a, Operation* b) { return a->isBeforeInBlock(b); });

  IrBuilder builder(load);
  const bool usesTma = schedule.mmaKind == MmaKind::Wgmma;
  // An untransposed A operand has blockM rows, so it is the larger tile even if it is streamed.
  const bool isLhs = llvm::any_of(load->getUses(), [](OpOperand& use) {
    return isMatmulOperand(use) && use.getOperandNumber() == 0;
  });
  const int stageCount = !usesTma                     ? 1
                         : isStreamed(load) && !isLhs ? schedule.pipelineStageCount
                                                      : schedule.stationaryOperandStageCount;
  if (usesTma && load.getFirstRow()) moveFirstRowIntoView(load);
  Value pipeline = createPipeline(builder, load.getType(), load.getView(), stageCount, usesTma);
  nv::CopyAsyncOp::create(builder, pipeline, load.getIndices(), load.getPages(),
                          load.getFirstRow());
  builder.setInsertionPoint(readers.front());
  Value slot = nv::WaitOp::create(builder, pipeline);
  builder.setInsertionPointAfter(readers.back());
  nv::ReleaseOp::create(builder, slot);
  load->replaceUsesWithIf(ValueRange(slot), isMatmulOperand);
  if (load->use_empty()) load.erase();
}

/// A row vector takes one register per four columns in every thread. If it were loaded from global
/// memory, all of them would be live during the MMAs, to hide the latency.
bool shouldPromoteRowVector(tile::LoadOp load) {
  auto view = load.getView().getDefiningOp<tile::ViewOp>();
  auto loop = dyn_cast<scf::ForOp>(load->getParentOp());
  return loop && !loop.getOps<tile::DotOp>().empty() && tile::getRowCount(load) == 1 &&
         view.getAligned() && view.getType().getElementType().isF32();
}

void promoteRowVector(tile::LoadOp load, const Schedule& schedule) {
  IrBuilder builder(load);
  Value pipeline = createPipeline(builder, load.getType(), load.getView(),
                                  schedule.pipelineStageCount, /*usesTma=*/true);
  nv::CopyAsyncOp::create(builder, pipeline, load.getIndices(), load.getPages(), nullptr);
  Value slot = nv::WaitOp::create(builder, pipeline);
  load.replaceAllUsesWith(nv::LoadSharedOp::create(builder, load.getType(), slot).getResult());
  builder.setInsertionPoint(load->getBlock()->getTerminator());
  nv::ReleaseOp::create(builder, slot);
  load.erase();
}

/// A bias tile has one element per score. From global memory, each element would need a separate
/// load instruction, and the latency would be exposed.
bool shouldPromoteBias(tile::LoadOp load) {
  auto view = load.getView().getDefiningOp<tile::ViewOp>();
  auto loop = load->getParentOfType<scf::ForOp>();
  return loop && !loop.getOps<tile::DotOp>().empty() && tile::elementOf(load).isF32() &&
         view.getType().getElementType().getIntOrFloatBitWidth() == 16 &&
         std::min(tile::getRowCount(load), tile::getColumnCount(load)) > 1 &&
         (view.getAligned() || view.getAlignedTransposed());
}

SmallVector<Value> swapLastTwo(ValueRange values) {
  SmallVector<Value> swapped(values);
  std::swap(swapped.end()[-1], swapped.end()[-2]);
  return swapped;
}

void promoteBias(tile::LoadOp load, const Schedule& schedule) {
  auto view = load.getView().getDefiningOp<tile::ViewOp>();
  const bool transposed = !view.getAligned();
  SmallVector<Value> indices(load.getIndices());
  RankedTensorType storedType = load.getType().clone(view.getType().getElementType());
  if (transposed) {
    IrBuilder viewBuilder(view);
    view = tile::ViewOp::create(viewBuilder, view.getType(), view.getBase(),
                                swapLastTwo(view.getSizes()), swapLastTwo(view.getStrides()),
                                /*aligned=*/true);
    indices = swapLastTwo(indices);
    storedType = storedType.clone({tile::getColumnCount(load), tile::getRowCount(load)});
  }
  IrBuilder builder(load);
  Value pipeline =
      createPipeline(builder, storedType, view, schedule.pipelineStageCount, /*usesTma=*/true);
  nv::CopyAsyncOp::create(builder, pipeline, indices, ValueRange{}, nullptr);
  Value slot = nv::WaitOp::create(builder, pipeline);
  load.replaceAllUsesWith(
      nv::LoadSharedOp::create(builder, load.getType(), slot, transposed).getResult());
  nv::ReleaseOp::create(builder, slot);
  load.erase();
}

void lowerMatmul(tile::DotOp dot, const Schedule& schedule) {
  IrBuilder builder(dot);
  // A warp has only its own rows of a register tile, which is usable only as an untransposed A
  // operand.
  SmallVector<Value> operands(dot->getOperands().take_front(2)), sharedSlots;
  for (auto [index, operand] : llvm::enumerate(operands)) {
    if (isa<nv::StageType>(operand.getType()) || (index == 0 && !dot.getLhsTransposed())) continue;
    IrBuilder operandBuilder(dot);
    operandBuilder.setLoc(operand.getLoc());
    Value pipeline =
        createPipeline(operandBuilder, tile::typeOf(operand), nullptr, 2, /*usesTma=*/false);
    nv::StoreSharedOp::create(operandBuilder, operand, pipeline);
    sharedSlots.push_back(operand = nv::WaitOp::create(operandBuilder, pipeline));
  }

  const bool isAsync = schedule.mmaKind == MmaKind::Wgmma;
  Type type =
      isAsync ? Type(nv::PendingType::get(builder.getContext(), dot.getType())) : dot.getType();
  Value accumulator = dot.getAccumulator();
  Value result = nv::MmaOp::create(builder, type, operands[0], operands[1],
                                   schedule.promoteAccumulator ? nullptr : accumulator,
                                   dot.getTransposed(), dot.getLhsTransposed());
  if (isAsync) result = nv::AwaitOp::create(builder, result);
  for (Value slot : sharedSlots) nv::ReleaseOp::create(builder, slot);
  if (accumulator && schedule.promoteAccumulator)
    result = tile::buildMap(
        builder, dot.getLoc(), dot.getType(), {accumulator, result},
        [&](ValueRange x) -> Value { return arith::AddFOp::create(builder, x[0], x[1]); });
  dot.replaceAllUsesWith(result);
  dot.erase();
}

} // namespace

LogicalResult promoteToSharedMemory(ModuleOp module, const Schedule& schedule) {
  for (auto load : collect<tile::LoadOp>(module)) {
    if (schedule.mmaKind == MmaKind::Wgmma && load.getFirstRow() &&
        !isa<tile::KernelOp>(load.getFirstRow().getParentBlock()->getParentOp()))
      return load.emitOpError("has a first row that varies within the grid, which TMA cannot skip");
    if (schedule.mmaKind == MmaKind::Wgmma && shouldPromoteRowVector(load))
      promoteRowVector(load, schedule);
    else if (schedule.mmaKind == MmaKind::Wgmma && shouldPromoteBias(load))
      promoteBias(load, schedule);
    else
      promoteOperand(load, schedule);
  }
  for (auto dot : collect<tile::DotOp>(module)) lowerMatmul(dot, schedule);
  return success();
}

} // namespace attnc
