// The probabilities of a very long row underflow in f16, but scaling all of them up could overflow.
// The small values therefore get a separate, scaled matmul:
//
//     x . y  =  large(x) . y  +  (small(x) * 2^20) . y / 2^20

#include "ir/dialects/Tile.h"
#include "passes/nvidia/Passes.h"
#include "passes/utils/Builder.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace attnc {

LogicalResult rescaleF16Underflow(ModuleOp module, const Schedule&) {
  for (auto dot : collect<tile::DotOp>(module)) {
    auto truncation = dot.getLhs().getDefiningOp<tile::TruncFOp>();
    if (!truncation || !tile::elementOf(truncation).isF16()) continue;
    IrBuilder builder(dot);
    Value source = truncation.getValue();
    auto buildConstant = [&](double value) { return builder.real(builder.getF32Type(), value); };
    Value zero = buildConstant(0), threshold = buildConstant(0x1p-8), scale = buildConstant(0x1p20),
          inverseScale = buildConstant(0x1p-20);

    auto buildPartialMatmul = [&](bool selectsLarge, Value accumulator) -> Value {
      Value selected = tile::buildMap(
          builder, truncation.getLoc(), source.getType(), source, [&](ValueRange x) -> Value {
            Value isLarge = arith::CmpFOp::create(builder, arith::CmpFPredicate::OGT,
                                                  math::AbsFOp::create(builder, x[0]), threshold);
            if (selectsLarge) return arith::SelectOp::create(builder, isLarge, x[0], zero);
            return arith::SelectOp::create(builder, isLarge, zero,
                                           arith::MulFOp::create(builder, x[0], scale));
          });
      return tile::DotOp::create(
          builder, dot.getType(), tile::TruncFOp::create(builder, truncation.getType(), selected),
          dot.getRhs(), accumulator, dot.getTransposed(), dot.getLhsTransposed());
    };
    Value large = buildPartialMatmul(true, dot.getAccumulator()),
          small = buildPartialMatmul(false, nullptr);
    dot.replaceAllUsesWith(tile::buildMap(
        builder, dot.getLoc(), dot.getType(), {small, large}, [&](ValueRange x) -> Value {
          return math::FmaOp::create(builder, x[0], inverseScale, x[1]);
        }));
    dot.erase();
  }
  simplify(module);
  return success();
}

} // namespace attnc
