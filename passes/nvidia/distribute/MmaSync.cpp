// Lowers an MMA to mma.sync. Each K step covers 32 bytes, and loads B 16 columns at a time.

#include "passes/nvidia/SharedMemoryLayout.h"
#include "passes/nvidia/distribute/Lowerings.h"

#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace attnc {
namespace {

const Instruction kLoadMatrices{"ldmatrix", "ldmatrix.sync.aligned.m8n8.x4.shared.b16 $0, [$1];",
                                "="};
const Instruction kLoadTransposed{"ldmatrix_trans",
                                  "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 $0, [$1];", "="};

/// Equals `cvt.rna.satfinite.tf32.f32` for non-NaN inputs, in four SASS instructions instead of
/// six.
const Instruction kRoundToTf32{
    "round_to_tf32",
    "{ .reg .b32 x; max.f32 x, $0, 0fFF7FE000; min.f32 x, x, 0f7F7FE000; "
    "add.u32 x, x, 0x1000; and.b32 $r, x, 0xffffe000; }",
    "", /*pure=*/true};

IntValue getSharedAddress(ThreadBuilder& thread, Value slot, IntValue laneRow, IntValue laneByte,
                          IntValue row, IntValue byte) {
  const SharedMemoryLayout layout(nv::getTileType(slot));
  return thread(thread.registersByValue[slot]) +
         layout.advanceOffset(layout.getSwizzledOffset(laneRow, laneByte), row, byte);
}

class MmaSyncLowering {
public:
  MmaSyncLowering(ThreadBuilder& thread, nv::MmaOp mma)
      : thread(thread), mma(mma), element(nv::getTileType(mma.getRhs()).getElementType()),
        isLhsShared(isa<nv::StageType>(mma.getLhs().getType())),
        stripCount(thread.getFragmentLayout(mma).rows / 2),
        blockCount(nv::getTileType(mma).getDimSize(1) / 8),
        stepCount(nv::getTileType(mma.getLhs()).getDimSize(!mma.getLhsTransposed()) *
                  element.getIntOrFloatBitWidth() / 256) {}

  void run() {
    Value accumulator = mma.getAccumulator() ? thread.getWritableRegisters(mma.getAccumulator())
                                             : fillZeros(thread.allocateTile(mma));
    thread.registersByValue[mma] = accumulator;
    thread.buildUnrolledLoop(stepCount, "step", [&](IntValue stepIndex) {
      const Operand a = splitTf32(loadLhs(stepIndex));
      thread.buildUnrolledLoop(blockCount / 2, "pair", [&](IntValue pair) {
        const Operand b = splitTf32(loadRhs(stepIndex, pair));
        thread.buildUnrolledLoop(2 * stripCount, "n", [&](IntValue n) {
          const IntValue strip = n / 2, half = n % 2;
          buildMma(thread.slice(accumulator, (strip * blockCount + pair * 2 + half) * 4, 4),
                   sliceOperand(a, strip * 4, 4), sliceOperand(b, half * 2, 2));
        });
      });
    });
  }

private:
  /// An f32 operand is the sum of two tf32 values (3xTF32). For a 16-bit operand, `low` is null.
  struct Operand {
    Value high, low;
  };

  Value fillZeros(Value array) {
    thread.buildUnrolledLoop(getRegisterCount(array), "n", [&](IntValue n) {
      thread.set(array, n, thread.real(thread.getF32Type(), 0));
    });
    return array;
  }

  Operand sliceOperand(Operand operand, IntValue start, int size) {
    return {thread.slice(operand.high, start, size),
            operand.low ? thread.slice(operand.low, start, size) : nullptr};
  }

  /// Four registers for each strip.
  Value loadLhs(IntValue stepIndex) {
    Value lhs = mma.getLhs(), a = thread.allocate(4 * stripCount, thread.getI32Type(), "left");
    if (isLhsShared) {
      thread.buildUnrolledLoop(stripCount, "strip", [&](IntValue strip) {
        loadMatrixFragment(thread, thread.slice(a, strip * 4, 4), lhs, mma.getLhsTransposed(),
                           thread.warp * (16 * stripCount), strip, stepIndex);
      });
      return a;
    }
    thread.buildUnrolledLoop(4 * stripCount, "n", [&](IntValue n) {
      // tf32 expects K indices t and t + 4, but the lane has columns 2t and 2t + 1. The reduction
      // allows any permutation of K, so use those columns; loadRhs applies the same permutation.
      const IntValue indexInBlock = element.isF32() ? n % 2 * 2 + n / 2 % 2 : n % 4;
      Value value = thread.get(thread.registersByValue[lhs],
                               (n / 4 * stepCount + stepIndex) * 4 + indexInBlock);
      thread.set(a, n, thread.bitcast(value, thread.getI32Type()));
    });
    return a;
  }

  /// Two registers for each of two blocks.
  Value loadRhs(IntValue stepIndex, IntValue pair) {
    Value rhs = mma.getRhs(), b = thread.allocate(4, thread.getI32Type(), "right");
    const IntValue lane = thread.lane;
    if (mma.getTransposed() && (!element.isF32() || isLhsShared)) {
      thread.ptx(kLoadMatrices,
                 {b, getSharedAddress(thread, rhs, lane % 8 + lane / 16 * 8, lane / 8 % 2 * 16,
                                      pair * 16, stepIndex * 32)});
    } else if (!element.isF32()) {
      thread.ptx(kLoadTransposed, {b, getSharedAddress(thread, rhs, lane % 16, lane / 16 * 16,
                                                       stepIndex * 16, pair * 32)});
    } else {
      thread.buildUnrolledLoop(4, "n", [&](IntValue n) {
        const IntValue reductionIndex = isLhsShared ? lane % 4 + n % 2 * 4 : lane % 4 * 2 + n % 2;
        const IntValue block = pair * 2 + n / 2;
        Value source = mma.getTransposed()
                           ? getSharedAddress(thread, rhs, lane / 4, reductionIndex * 4, block * 8,
                                              stepIndex * 32)
                           : getSharedAddress(thread, rhs, reductionIndex, lane / 4 * 4,
                                              stepIndex * 8, block * 32);
        thread.set(
            b, n,
            thread.ptx({"load_shared", "ld.shared.b32 $r, [$0];"}, source, thread.getI32Type()));
      });
    }
    return b;
  }

  Operand splitTf32(Value words) {
    if (!element.isF32()) return {words, nullptr};
    Type i32 = thread.getI32Type();
    const Operand result{thread.allocate(getRegisterCount(words), i32, "high"),
                         thread.allocate(getRegisterCount(words), i32, "low")};
    thread.buildUnrolledLoop(getRegisterCount(words), "n", [&](IntValue n) {
      Value value = thread.bitcast(thread.get(words, n), element);
      Value high = thread.ptx(kRoundToTf32, value, i32);
      Value low = arith::SubFOp::create(thread, value, thread.bitcast(high, element));
      thread.set(result.high, n, high);
      thread.set(result.low, n, thread.bitcast(low, i32));
    });
    return result;
  }

  void buildMma(Value accumulator, Operand a, Operand b) {
    const StringRef type = element.isF32() ? "tf32" : getPtxTypeName(element);
    const Instruction mmaSync{
        ("mma_" + type).str(),
        llvm::formatv("mma.sync.aligned.m16n8k{0}.row.col.f32.{1}.{1}.f32 $0, $1, $2, $0;",
                      element.isF32() ? 8 : 16, type),
        "+", /*pure=*/true};
    if (!element.isF32()) {
      thread.ptx(mmaSync, {accumulator, a.high, b.high});
      return;
    }
    // Tensor cores truncate when they accumulate, so add to `accumulator` with f32 instructions.
    Value partial = fillZeros(thread.allocate(4, element, "term"));
    auto add = [&](Value destination, Value source) {
      thread.buildUnrolledLoop(4, "n", [&](IntValue n) {
        thread.set(
            destination, n,
            arith::AddFOp::create(thread, thread.get(destination, n), thread.get(source, n)));
      });
    };
    thread.ptx(mmaSync, {partial, a.low, b.high});
    if (mma.getTransposed()) {
      // The backward swaps the operands of this matmul, and must be bitwise identical.
      Value crossTerm = fillZeros(thread.allocate(4, element, "other"));
      thread.ptx(mmaSync, {crossTerm, a.high, b.low});
      add(partial, crossTerm);
    } else {
      thread.ptx(mmaSync, {partial, a.high, b.low});
    }
    thread.ptx(mmaSync, {partial, a.high, b.high});
    add(accumulator, partial);
  }

  ThreadBuilder& thread;
  nv::MmaOp mma;
  Type element;
  bool isLhsShared;
  int stripCount, blockCount, stepCount;
};

} // namespace

void loadMatrixFragment(ThreadBuilder& thread, Value destination, Value slot, bool transposed,
                        IntValue warpRow, IntValue strip, IntValue stepIndex) {
  const IntValue lane = thread.lane;
  if (transposed)
    thread.ptx(
        kLoadTransposed,
        {destination, getSharedAddress(thread, slot, lane % 8 + lane / 16 * 8, lane / 8 % 2 * 16,
                                       stepIndex * 16, (warpRow + strip * 16) * 2)});
  else
    thread.ptx(kLoadMatrices,
               {destination, getSharedAddress(thread, slot, warpRow + lane % 16, lane / 16 * 16,
                                              strip * 16, stepIndex * 32)});
}

void lowerMmaSync(ThreadBuilder& thread, nv::MmaOp mma) {
  if (!nv::getTileType(mma.getRhs()).getElementType().isF32())
    return MmaSyncLowering(thread, mma).run();
  // The high and low operands leave no registers for hoisted addresses.
  const auto lane = thread.rematerializeLaneId();
  MmaSyncLowering(thread, mma).run();
}

} // namespace attnc
