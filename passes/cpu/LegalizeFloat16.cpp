// Expands the 16-bit float instructions that a CpuLevel lacks into integer and f32 arithmetic:
// conversions, for which LLVM would emit a library call per lane, and the bf16 dot product.

#include "passes/cpu/Passes.h"
#include "passes/cpu/VectorEmitter.h"
#include "passes/utils/Builder.h"

#include "mlir/Dialect/Arith/Transforms/Passes.h"
#include "mlir/Transforms/WalkPatternRewriteDriver.h"

using namespace mlir;

namespace attnc::cpu {
namespace {

/// Builds bit manipulation on f32 scalars or vectors of one shape.
struct BitBuilder {
  BitBuilder(Operation* op, Type floatType)
      : builder(op), floatType(floatType),
        integerType(replaceElementType(floatType, builder.getI32Type())) {}

  IntValue buildInteger(int32_t value) {
    return builder(buildConstant(builder, integerType, value));
  }
  IntValue toBits(Value value) {
    return builder(arith::BitcastOp::create(builder, integerType, value));
  }
  Value toFloat(Value bits) { return arith::BitcastOp::create(builder, floatType, bits); }
  IntValue shiftLeft(Value bits, int amount) {
    return builder(arith::ShLIOp::create(builder, bits, buildInteger(amount)));
  }
  IntValue shiftRight(Value bits, int amount) {
    return builder(arith::ShRUIOp::create(builder, bits, buildInteger(amount)));
  }

  IrBuilder builder;
  Type floatType;
  Type integerType;
};

constexpr int32_t kRebias = (127 - 15) << 23;    ///< From f16's exponent to f32's.
constexpr int32_t kMinNormal = (127 - 14) << 23; ///< f16's minimum normal, as f32 bits.

Value expandF16Extension(arith::ExtFOp op) {
  BitBuilder b(op, op.getType());
  Type halfBitsType = replaceElementType(b.floatType, b.builder.getI16Type());
  IntValue half = b.builder(arith::ExtUIOp::create(
      b.builder, b.integerType, arith::BitcastOp::create(b.builder, halfBitsType, op.getIn())));
  IntValue magnitude = half & b.buildInteger(0x7fff);
  IntValue normal = b.shiftLeft(magnitude, 13) + b.buildInteger(kRebias);
  // Give a subnormal an implicit leading 1, then subtract that to normalize it.
  IntValue subnormal =
      b.toBits(arith::SubFOp::create(b.builder, b.toFloat(normal + b.buildInteger(1 << 23)),
                                     b.toFloat(b.buildInteger(kMinNormal))));
  IntValue finite = (magnitude < b.buildInteger(0x400)).select(subnormal, normal);
  IntValue unsignedBits =
      (magnitude < b.buildInteger(0x7c00)).select(finite, normal + b.buildInteger(kRebias));
  return b.toFloat(unsignedBits ^ b.shiftLeft(half ^ magnitude, 16));
}

Value expandF16Truncation(arith::TruncFOp op) {
  BitBuilder b(op, op.getIn().getType());
  IntValue bits = b.toBits(op.getIn());
  IntValue magnitude = bits & b.buildInteger(0x7fffffff);
  IntValue lowestKeptBit = b.shiftRight(magnitude, 13) & b.buildInteger(1);
  IntValue normal = b.shiftRight(magnitude + b.buildInteger(0xfff - kRebias) + lowestKeptBit, 13)
                        .min(b.buildInteger(0x7c00));
  // The ULP of 0.5 equals f16's minimum subnormal, so adding 0.5 performs the rounding.
  Value half = buildConstant(b.builder, b.floatType, 0.5);
  IntValue subnormal =
      b.toBits(arith::AddFOp::create(b.builder, b.toFloat(magnitude), half)) - b.toBits(half);
  IntValue finiteOrInfinite = (magnitude < b.buildInteger(kMinNormal)).select(subnormal, normal);
  IntValue unsignedBits =
      (b.buildInteger(0x7f800000) < magnitude).select(b.buildInteger(0x7e00), finiteOrInfinite);
  Value result =
      arith::TruncIOp::create(b.builder, replaceElementType(b.floatType, b.builder.getI16Type()),
                              unsignedBits ^ b.shiftRight(bits ^ magnitude, 16));
  return arith::BitcastOp::create(b.builder, op.getType(), result);
}

Value expandBf16Dot(LLVM::CallIntrinsicOp op) {
  Value accumulator = op.getArgs()[0];
  BitBuilder b(op, accumulator.getType());
  const auto getPackedOperand = [&](int operand) {
    return b.builder(vector::BitCastOp::create(b.builder, b.integerType, op.getArgs()[operand]));
  };
  IntValue x = getPackedOperand(1), y = getPackedOperand(2), highMask = b.buildInteger(~0xffff);
  accumulator = vector::FMAOp::create(b.builder, b.toFloat(x & highMask), b.toFloat(y & highMask),
                                      accumulator);
  return vector::FMAOp::create(b.builder, b.toFloat(b.shiftLeft(x, 16)),
                               b.toFloat(b.shiftLeft(y, 16)), accumulator);
}

} // namespace

LogicalResult legalizeFloat16(ModuleOp module, CpuLevel level) {
  if (level < CpuLevel::Avx2) {
    for (auto op : collect<arith::ExtFOp>(module))
      if (getElementTypeOrSelf(op.getIn()).isF16()) replace(op, expandF16Extension(op));
    for (auto op : collect<arith::TruncFOp>(module))
      if (getElementTypeOrSelf(op.getType()).isF16()) replace(op, expandF16Truncation(op));
  }
  if (level < CpuLevel::Avx512Bf16) {
    for (auto op : collect<LLVM::CallIntrinsicOp>(module))
      if (op.getIntrin() == kBf16DotIntrinsic) replace(op, expandBf16Dot(op));
    RewritePatternSet patterns(module.getContext());
    arith::populateExpandBFloat16Patterns(patterns);
    walkAndApplyPatterns(module, std::move(patterns));
  }
  return success();
}

} // namespace attnc::cpu
