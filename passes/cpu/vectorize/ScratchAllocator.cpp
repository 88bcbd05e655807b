#include "passes/cpu/vectorize/ScratchAllocator.h"

#include "ir/dialects/Tile.h"
#include "passes/cpu/Passes.h"

using namespace mlir;

namespace attnc::cpu {

Buffer& TileBuffers::getDefault(int64_t rowCount) {
  return hasLanesAlongRows(rowCount) ? panelMajor : rowMajor;
}

ScratchAllocator::ScratchAllocator(VectorEmitter& builder)
    : builder(builder),
      memory(LLVM::AllocaOp::create(builder, builder.getType<LLVM::LLVMPointerType>(),
                                    builder.getI8Type(), Value(builder.i64(0)),
                                    static_cast<unsigned>(kCacheLineBytes))) {}

int64_t ScratchAllocator::getPanelHeight(int64_t rowCount) const {
  if (!hasLanesAlongRows(rowCount)) return rowCount;
  return rowCount <= builder.laneCount ? builder.laneCount : 2 * builder.laneCount;
}

IntValue ScratchAllocator::allocate(int64_t bytes, Operation* until) {
  bytes = roundUp(bytes, kCacheLineBytes);
  int64_t start = 0;
  for (const auto& [offset, allocation] : allocations) {
    if (offset - start >= bytes) break;
    start = offset + allocation.bytes;
  }
  allocations[start] = {bytes, until};
  totalBytes = std::max(totalBytes, start + bytes);
  return builder.offsetPointer(memory, builder.i64(start));
}

Buffer ScratchAllocator::allocateRowMajor(int64_t rowCount, int64_t columnCount, Type element,
                                          Operation* until) {
  int64_t stride =
      roundUp(roundUp(columnCount, builder.laneCount) * getByteWidth(element), kCacheLineBytes);
  // Pad the stride to an odd number of cache lines, so that a column maps to all cache sets.
  if (stride % (4 * kCacheLineBytes) == 0) stride += kCacheLineBytes;
  IntValue address = allocate(roundUp(rowCount, getPanelHeight(rowCount)) * stride, until);
  return {{address, element, builder.i64(stride), builder.i64(getByteWidth(element))},
          rowCount,
          columnCount};
}

Buffer ScratchAllocator::allocatePanels(int64_t rowCount, int64_t columnCount, Type element,
                                        Operation* until) {
  const int64_t panelHeight = getPanelHeight(rowCount), bytes = getByteWidth(element);
  IntValue address = allocate(roundUp(rowCount, panelHeight) * columnCount * bytes, until);
  return {{address, element, builder.i64(bytes), builder.i64(panelHeight * bytes)},
          rowCount,
          columnCount,
          panelHeight,
          columnCount};
}

Buffer ScratchAllocator::allocateDefault(Value tile, Operation* until) {
  const int64_t rowCount = tile::getRowCount(tile), columnCount = tile::getColumnCount(tile);
  return hasLanesAlongRows(rowCount)
             ? allocatePanels(rowCount, columnCount, tile::elementOf(tile), until)
             : allocateRowMajor(rowCount, columnCount, tile::elementOf(tile), until);
}

Buffer ScratchAllocator::asPanels(const Matrix& transpose, int64_t rowCount,
                                  int64_t columnCount) const {
  return {transpose.transposed(), rowCount, columnCount, getPanelHeight(rowCount)};
}

void ScratchAllocator::release(Operation* lowered) {
  std::erase_if(allocations, [&](const auto& entry) { return entry.second.until == lowered; });
}

Matrix ScratchAllocator::getSubmatrix(const Buffer& buffer, IntValue row, IntValue column) {
  return builder.getSubmatrix(buffer.matrix, row * buffer.panelStep, column);
}

Matrix ScratchAllocator::getUnalignedSubmatrix(const Buffer& buffer, IntValue row,
                                               IntValue column) {
  if (buffer.panelStep == 1) return getSubmatrix(buffer, row, column);
  return builder.getSubmatrix(
      getSubmatrix(buffer, row / buffer.panelHeight * buffer.panelHeight, column),
      row % buffer.panelHeight, builder.i64(0));
}

void ScratchAllocator::finalizeSize() {
  IrBuilder allocaBuilder(memory);
  memory.getArraySizeMutable().assign(allocaBuilder.i64(totalBytes));
}

Operation* getFusionRoot(Operation* op) {
  while (op->hasAttr(kFused)) op = *op->user_begin();
  return op;
}

bool isInAnyReduction(Operation* op) { return isa<tile::AnyOp>(getFusionRoot(op)); }

Operation* findLastUse(Value tile) {
  Operation* lastUser = tile.getDefiningOp();
  for (Operation* user : tile.getUsers()) {
    Operation* reader = tile.getParentBlock()->findAncestorOpInBlock(*getFusionRoot(user));
    if (!lastUser || lastUser->isBeforeInBlock(reader)) lastUser = reader;
  }
  return lastUser;
}

} // namespace attnc::cpu
