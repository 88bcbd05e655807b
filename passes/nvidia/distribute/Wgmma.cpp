// Lowers an MMA to wgmma: one instruction per 16 elements of K, with N equal to the result's width.

#include "passes/nvidia/SharedMemoryLayout.h"
#include "passes/nvidia/distribute/Lowerings.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace attnc {
namespace {

constexpr int kWgmmaK = 16;

/// Orders accesses to `array` relative to the volatile asm statements. Otherwise the C++ compiler
/// may move its last write after a fence, or its first read before a wait.
void fenceRegisters(ThreadBuilder& thread, Value array) {
  const bool isFloat = cast<nv::RegistersType>(array.getType()).getElementType().isF32();
  thread.ptx({llvm::formatv("pin_{0}_{1}", getRegisterCount(array), isFloat ? "floats" : "words"),
              "", "+"},
             array);
}

/// The matrix descriptor of an operand in shared memory. Addresses and offsets are in 16-byte
/// units.
class MatrixDescriptor {
public:
  /// `isMnMajor`: K is the tile's row index, not its column index. `mnOffset` is the first M or N
  /// index.
  MatrixDescriptor(ThreadBuilder& thread, Value slot, bool isMnMajor, IntValue mnOffset)
      : layout(nv::getTileType(slot)), isMnMajor(isMnMajor) {
    const IntValue address =
        thread(thread.registersByValue[slot]) +
        (isMnMajor ? mnOffset * 2 / layout.panelRowBytes * layout.getPanelBytes()
                   : mnOffset * layout.panelRowBytes);
    const int panelOffset = isMnMajor ? layout.getPanelBytes() / 16 : 1;
    const uint32_t swizzle = layout.panelRowBytes == 128 ? 1 : layout.panelRowBytes == 64 ? 2 : 3;
    const uint32_t eightRowOffset = 8 * layout.panelRowBytes / 16;
    low = (address / 16 + (panelOffset << 16)).named(nameOf(slot.getLoc(), "tile") + "_descriptor");
    high = thread.i32(static_cast<int32_t>(swizzle << 30 | eightRowOffset));
  }

  void appendTo(SmallVectorImpl<Value>& operands, int stepIndex) const {
    const int stepsPerPanel = layout.panelRowBytes / (2 * kWgmmaK);
    operands.push_back(low + (isMnMajor
                                  ? stepIndex * layout.panelRowBytes
                                  : stepIndex % stepsPerPanel * 2 +
                                        stepIndex / stepsPerPanel * (layout.getPanelBytes() / 16)));
    operands.push_back(high);
  }

private:
  SharedMemoryLayout layout;
  bool isMnMajor;
  IntValue low, high;
};

Instruction getWgmmaInstruction(nv::MmaOp mma, bool accumulates) {
  const bool isLhsShared = isa<nv::StageType>(mma.getLhs().getType());
  const int64_t columnCount = nv::getTileType(mma).getDimSize(1);
  const StringRef type = getPtxTypeName(nv::getTileType(mma.getRhs()).getElementType());
  const std::string descriptors =
      isLhsShared ? "{ .reg .b64 a, b; mov.b64 a, {$1, $2}; mov.b64 b, {$3, $4}; "
                  : "{ .reg .b64 b; mov.b64 b, {$2, $3}; ";
  return {llvm::formatv("wgmma_n{0}_{1}_{2}{3}{4}", columnCount, type,
                        !isLhsShared             ? "rs"
                        : mma.getLhsTransposed() ? "ts"
                                                 : "ss",
                        mma.getTransposed() ? "" : "_trans", accumulates ? "_add" : ""),
          descriptors +
              llvm::formatv("wgmma.mma_async.sync.aligned.m64n{0}k16.f32.{1}.{1} $0, {2}, b, {3}, "
                            "1, 1, {4}{5}; }",
                            columnCount, type, isLhsShared ? "a" : "$1", accumulates ? 1 : 0,
                            !isLhsShared             ? ""
                            : mma.getLhsTransposed() ? "1, "
                                                     : "0, ",
                            mma.getTransposed() ? 0 : 1)
                  .str(),
          accumulates ? "+" : "="};
}

} // namespace

void lowerWgmma(ThreadBuilder& thread, nv::MmaOp mma) {
  Value lhs = mma.getLhs(), accumulator = mma.getAccumulator();
  Value result = accumulator ? thread.getWritableRegisters(accumulator) : thread.allocateTile(mma);
  thread.registersByValue[mma] = result;
  std::optional<MatrixDescriptor> lhsDescriptor;
  if (isa<nv::StageType>(lhs.getType()))
    lhsDescriptor.emplace(thread, lhs, mma.getLhsTransposed(),
                          thread.warp / kWarpsPerWarpgroup * 64);
  else
    fenceRegisters(thread, thread.registersByValue[lhs]);
  const MatrixDescriptor rhsDescriptor(thread, mma.getRhs(), !mma.getTransposed(), thread.i32(0));
  if (accumulator) fenceRegisters(thread, result);

  thread.ptx({"wgmma_fence", "wgmma.fence.sync.aligned;"});
  // Unrolled here: NVRTC may not unroll a loop that indexes no array, and ptxas then serializes the
  // wgmmas.
  for (int stepIndex = 0;
       stepIndex < nv::getTileType(lhs).getDimSize(!mma.getLhsTransposed()) / kWgmmaK;
       ++stepIndex) {
    SmallVector<Value> operands{result};
    if (lhsDescriptor)
      lhsDescriptor->appendTo(operands, stepIndex);
    else
      operands.push_back(thread.slice(thread.registersByValue[lhs], thread.i32(stepIndex * 4), 4));
    rhsDescriptor.appendTo(operands, stepIndex);
    thread.ptx(getWgmmaInstruction(mma, /*accumulates=*/accumulator || stepIndex > 0), operands);
  }
  thread.ptx({"wgmma_commit", "wgmma.commit_group.sync.aligned;"});
}

void lower(ThreadBuilder& thread, nv::AwaitOp await) {
  Operation* mma = await.getPending().getDefiningOp();
  const auto laterMmaCount =
      std::count_if(std::next(mma->getIterator()), await->getIterator(), llvm::IsaPred<nv::MmaOp>);
  // ptxas hoists a wait to the top of its basic block, above the work that should overlap the MMA.
  // This branch is never taken, but starts a new block. With a second score tile of 64 or more
  // registers live, the overlapped work would spill.
  const bool hasFreeRegisters = cast<nv::MmaOp>(mma).getAccumulator() ||
                                getRegisterCount(thread.registersByValue[await.getPending()]) < 64;
  if (hasFreeRegisters &&
      isa<tile::MapOp, nv::ThreadReduceAddOp, tile::RowSumOp>(await->getPrevNode()))
    thread.ptx({"end_block",
                "{ .reg .pred p; setp.lt.s32 p, $0, 0; AGAIN: @p nanosleep.u32 0; @p bra AGAIN; }"},
               Value(thread.warp));
  thread.ptx({llvm::formatv("wgmma_wait_{0}", laterMmaCount),
              llvm::formatv("wgmma.wait_group.sync.aligned {0};", laterMmaCount)});
  Value result = thread.registersByValue[await.getPending()];
  fenceRegisters(thread, result);
  thread.registersByValue[await] = result;
}

} // namespace attnc
