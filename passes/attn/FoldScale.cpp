// Moves a softmax's base into the scale of its logits:
//
//     softmax base e of (x * c)  =  softmax base 4 of (x * (c * log2(e) / 2))
//
// This saves one multiplication per logit. Base 2 would too, but its factor log2(e) > 1 can
// overflow finite logits. Logits with a bias keep their base, to preserve the rounding of the
// addition.

#include "ir/dialects/Attn.h"
#include "passes/utils/Builder.h"
#include "passes/utils/Passes.h"

using namespace mlir;

namespace attnc {

LogicalResult foldScale(ModuleOp module, const Schedule&) {
  constexpr double log2OfBase = 2;
  for (auto softmax : collect<attn::SoftmaxOp>(module)) {
    Value logits = softmax.getValue();
    while (logits.hasOneUse() && logits.getDefiningOp<attn::MaskOp>())
      logits = logits.getDefiningOp<attn::MaskOp>().getValue();
    auto map = logits.getDefiningOp<attn::MapOp>();
    if (!map || !logits.hasOneUse()) continue;
    auto product = map.getBody()->getTerminator()->getOperand(0).getDefiningOp<arith::MulFOp>();
    if (!product || product.getRhs().getParentBlock() == map.getBody()) continue;

    IrBuilder builder(map);
    Value ratio =
        builder.real(product.getType(), softmax.getLog2Base().convertToDouble() / log2OfBase);
    product.getRhsMutable().set(
        arith::MulFOp::create(builder, builder.named("factor"), product.getRhs(), ratio));
    if (Value sink = softmax.getSink()) {
      builder.setInsertionPoint(softmax);
      softmax.getSinkMutable().assign(
          attn::buildMap(builder, sink.getLoc(), sink.getType(), sink, [&](ValueRange x) -> Value {
            return arith::MulFOp::create(builder, x[0], ratio);
          }));
    }
    softmax.setLog2BaseAttr(builder.getF64FloatAttr(log2OfBase));
  }
  return success();
}

} // namespace attnc
