// Promotes 16-bit tiles to f32, except the operands of a dot that can use the bf16 dot product
// instruction. A load extends as it copies, and a truncation is removed, which keeps more
// precision.

#include "ir/dialects/Tile.h"
#include "passes/cpu/Passes.h"
#include "passes/utils/Builder.h"

using namespace mlir;

namespace attnc::cpu {
namespace {

bool isFloat16Tile(Value value) {
  return tile::isTile(value.getType()) && isa<Float16Type, BFloat16Type>(tile::elementOf(value));
}

bool usesBf16Dot(Operation* op, CpuLevel level) {
  auto dot = dyn_cast<tile::DotOp>(op);
  if (!dot || level != CpuLevel::Avx512Bf16 || !tile::elementOf(dot.getLhs()).isBF16())
    return false;
  if (!hasLanesAlongRows(tile::getRowCount(dot)) || !dot.getRhs().getDefiningOp<tile::LoadOp>())
    return false;
  const int64_t reductionSize = tile::getRowCount(dot.getLhs());
  return !dot.getLhsTransposed() || (dot.getLhs().getDefiningOp<tile::TruncFOp>() &&
                                     hasLanesAlongRows(reductionSize) && reductionSize % 2 == 0);
}

Value promoteToF32(Operation* op) {
  if (auto narrow = dyn_cast<tile::TruncFOp>(op)) return narrow.getValue();
  IrBuilder builder(op);
  Value promoted = builder.clone(*op)->getResult(0);
  promoted.setType(tile::typeOf(promoted).clone(builder.getF32Type()));
  return promoted;
}

} // namespace

LogicalResult promoteMatmulOperands(ModuleOp module, CpuLevel level) {
  SmallVector<Operation*> producers;
  module.walk([&](Operation* op) {
    if (llvm::any_of(op->getResults(), isFloat16Tile)) producers.push_back(op);
  });

  DenseSet<Operation*> bf16Dots;
  for (auto dot : collect<tile::DotOp>(module))
    if (usesBf16Dot(dot, level)) bf16Dots.insert(dot);

  for (Operation* op : producers) {
    if (!isa<tile::LoadOp, tile::TruncFOp>(op))
      return op->emitOpError("makes a 16-bit tile, which on the CPU only loads and narrows may");
    if (!llvm::all_of(op->getUsers(), llvm::IsaPred<tile::DotOp, tile::StoreOp>))
      return op->emitOpError("makes a 16-bit tile, which on the CPU only dots and stores may use");
    Value promoted = promoteToF32(op);
    op->getResult(0).replaceUsesWithIf(
        promoted, [&](OpOperand& use) { return !bf16Dots.contains(use.getOwner()); });
    if (op->use_empty()) op->erase();
  }
  simplify(module);
  return success();
}

} // namespace attnc::cpu
