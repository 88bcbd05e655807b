#include "ir/import/ImportVariant.h"

#include "ir/import/ImportExpression.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <cmath>
#include <numbers>

using namespace mlir;

namespace attnc {
namespace {

constexpr StringRef kScoreAxes = "bgrij";

class Importer {
public:
  Importer(ModuleOp module, const Variant& variant)
      : variant(variant), builder(module, variant),
        elementType(builder.getElementType(variant.element)), computeType(builder.computeType) {}

  void run() {
    declareRagged();
    skipKeysBeforeWindow();
    q = builder.buildInput("q", "bgrid", elementType, elementType, variant.q);
    k = builder.buildInput("k", "bgjd", elementType, elementType, variant.k);
    v = builder.buildInput("v", "bgje", elementType, elementType, variant.v);
    for (int n = 0; n < std::ssize(variant.tables); ++n)
      capturedTensors.push_back(builder.buildCapturedTensor("tensor" + Twine(n), n));
    if (variant.sinks) sinks = variant.packGqa ? buildPackedSinks() : buildSinksInput("sinks");

    Value rawScores = attn::ContractOp::create(builder, builder.getNameLocation("s"),
                                               attn::makeTensorType(kScoreAxes, computeType), q, k);
    Value weights =
        attn::SoftmaxOp::create(builder, builder.getNameLocation("p"), buildLogits(rawScores),
                                sinks, builder.getF64FloatAttr(std::numbers::log2e));
    out = attn::ContractOp::create(builder, builder.getNameLocation("out"),
                                   attn::makeTensorType("bgrie", computeType),
                                   applyDropout(weights), v);

    Type rowType = attn::makeTensorType("bgri", computeType);
    if (variant.lse)
      lse = attn::LogSumExpOp::create(builder, builder.getNameLocation("lse"), rowType, weights);
    if (variant.statistics) {
      auto statistics = attn::StatisticsOp::create(builder, builder.getNameLocation("log_total"),
                                                   rowType, rowType, weights);
      rowMax = statistics.getTop();
      log2RowSum = statistics.getLogTotal();
    }
    if (variant.backward)
      writeGradients(*variant.backward);
    else if (variant.tangents)
      writeTangents(*variant.tangents);
    else
      writeResults();
  }

private:
  //===--- Forward pass ---===//

  void declareRagged() {
    if (!variant.ragged) return;
    auto getNameIf = [&](bool isPresent, StringRef name) {
      return isPresent ? builder.getStringAttr(name) : nullptr;
    };
    const Ragged& ragged = *variant.ragged;
    attn::RaggedOp::create(builder, "i", getNameIf(ragged.queryOffsets, "q_offsets"), nullptr);
    attn::RaggedOp::create(builder, "j", getNameIf(ragged.keyOffsets, "kv_offsets"),
                           getNameIf(ragged.keyLengths, "kv_lens"), ragged.pageSize);
  }

  /// Keys before the first query's window may have been evicted and hold NaN, and 0 * NaN is NaN.
  void skipKeysBeforeWindow() {
    if (!variant.hasLeftWindowBound || (variant.ragged && !variant.ragged->bottomRight)) return;
    Value count = builder.buildParameter("band.low", builder.getI32Type());
    StringAttr plus, minus;
    if (variant.ragged) {
      plus = builder.getStringAttr("j");
      if (variant.packGqa)
        count = arith::SubIOp::create(builder, count, builder.buildQueryLength());
      else
        minus = builder.getStringAttr("i");
    }
    attn::SkipPrefixOp::create(builder, "j", count, plus, minus);
  }

  Value buildLogits(Value rawScores) {
    const bool isBooleanMask = variant.mask && variant.mask->element == DataType::Bool;
    if (variant.mask && !isBooleanMask) bias = buildMaskInput("mask", computeType);
    Value scale = builder.buildParameter("scale", computeType);
    // Without a softcap or score modifier, scaling and adding the bias fuse into one FMA.
    const bool fusesBias = bias && !variant.softcap && !variant.score;
    Value scores = builder.buildMap("score", kScoreAxes, [&]() -> Value {
      Value x = builder.getInputElement(rawScores);
      if (!fusesBias) return arith::MulFOp::create(builder, x, scale);
      return math::FmaOp::create(builder, x, scale, builder.getInputElement(bias));
    });
    if (variant.softcap) scores = applySoftcap(scores);

    ExpressionImporter score(builder, variant.score, capturedTensors, scores);
    ExpressionImporter keep(builder, variant.keep, capturedTensors, nullptr);
    if (variant.score)
      scores = builder.buildMap("score", kScoreAxes, [&] {
        // Register the scores as an input even if unused, so that q and k have gradients.
        builder.getInputElement(scores);
        return score.import(variant.score.root());
      });
    if (bias && !fusesBias)
      scores = builder.buildMap("biased", kScoreAxes, [&]() -> Value {
        Value x = builder.getInputElement(scores);
        return arith::AddFOp::create(builder, x, builder.getInputElement(bias));
      });

    if (variant.mask) scores = isBooleanMask ? applyBooleanMask(scores) : addImpliedMask(scores);
    if (variant.keep) scores = applyKeepMask(scores, variant.keep.root(), keep);
    if (variant.hasLeftWindowBound)
      scores = applyWindowMask(scores, "band.low", arith::CmpIPredicate::sge);
    if (variant.hasRightWindowBound)
      scores = applyWindowMask(scores, "band.high", arith::CmpIPredicate::sle);
    return scores;
  }

  Value applySoftcap(Value scores) {
    Value cap = builder.buildParameter("softcap", computeType);
    Value inverse = arith::DivFOp::create(builder, builder.buildFloat(1), cap);
    return builder.buildMap("capped", kScoreAxes, [&]() -> Value {
      Value ratio = arith::MulFOp::create(builder, builder.getInputElement(scores), inverse);
      auto tanh = math::TanhOp::create(builder, ratio);
      if (!builder.allowsApproximateMath()) tanh->setAttr(attn::kExact, builder.getUnitAttr());
      return arith::MulFOp::create(builder, tanh, cap);
    });
  }

  Value applyBooleanMask(Value scores) {
    Value booleanMask = buildMaskInput("mask", builder.getI8Type());
    return builder.buildMask(scores, [&]() -> Value {
      return arith::CmpIOp::create(builder, arith::CmpIPredicate::ne,
                                   builder.getInputElement(booleanMask),
                                   builder.buildInteger(0, 8));
    });
  }

  Value addImpliedMask(Value scores) {
    attn::MaskOp mask = builder.buildMask(scores, [&]() -> Value {
      return arith::CmpFOp::create(builder, arith::CmpFPredicate::UNE,
                                   builder.getInputElement(bias), builder.buildFloat(-INFINITY));
    });
    mask.setImplied(true);
    return mask;
  }

  /// Emits a separate mask for each term of a conjunction, so that each is analyzed separately.
  Value applyKeepMask(Value scores, const Expression& keep, ExpressionImporter& importer) {
    if (keep.op != Expression::Op::And || keep.operands.empty())
      return builder.buildMask(scores, [&] { return importer.import(keep); });
    return applyKeepMask(applyKeepMask(scores, keep.operands[0], importer), keep.operands[1],
                         importer);
  }

  Value applyWindowMask(Value scores, StringRef key, arith::CmpIPredicate predicate) {
    Value bound = builder.buildParameter(key, builder.getI32Type());
    auto applyMask = [&](function_ref<Value()> buildQuery) {
      return builder.buildMask(scores, [&]() -> Value {
        Value i = buildQuery(),
              distance = arith::SubIOp::create(builder, builder.buildIndex('j'), i);
        if (Value diagonalOffset = builder.buildDiagonalOffset())
          distance = arith::SubIOp::create(builder, distance, diagonalOffset);
        return arith::CmpIOp::create(builder, predicate, distance, bound);
      });
    };
    // With GQA packing the query index is not affine in the row, so an extra mask for the first or
    // last query provides the KV loop bounds.
    if (variant.packGqa)
      scores = applyMask([&]() -> Value {
        if (predicate == arith::CmpIPredicate::sge) return builder.buildInteger(0);
        return arith::SubIOp::create(builder, builder.buildQueryLength(), builder.buildInteger(1));
      });
    return applyMask([&] { return builder.buildQueryIndex(); });
  }

  Value applyDropout(Value weights) {
    if (variant.dropout == Dropout::None) return weights;
    const bool inMemory = variant.dropout == Dropout::InMemory;
    Type i32 = builder.getI32Type(), i64 = builder.getI64Type();
    Value seed =
        builder.buildParameter(inMemory ? "dropout.seed_at" : "dropout.seed", i64, inMemory);
    Value offset = builder.buildParameter("dropout.offset", i64);
    if (inMemory)
      offset = arith::AddIOp::create(builder, offset,
                                     builder.buildParameter("dropout.offset_at", i64, true));
    Value threshold = builder.buildParameter("dropout.threshold", i32);
    Value scale = builder.buildParameter("dropout.scale", computeType),
          zero = builder.buildFloat(0);
    Value randomBits = attn::RandomOp::create(builder, builder.getNameLocation("random_bits"),
                                              attn::makeTensorType(kScoreAxes, i32), seed, offset);
    Value keptWeights = builder.buildMap("kept", kScoreAxes, [&]() -> Value {
      Value weight = builder.getInputElement(weights);
      Value keep = arith::CmpIOp::create(builder, arith::CmpIPredicate::sge,
                                         builder.getInputElement(randomBits), threshold);
      return arith::SelectOp::create(builder, keep, weight, zero);
    });
    return builder.buildMap("rescaled", kScoreAxes, [&]() -> Value {
      return arith::MulFOp::create(builder, builder.getInputElement(keptWeights), scale);
    });
  }

  Value buildMaskInput(StringRef key, Type valueType) {
    // A mask that is broadcast along the queries (stride 0) may still have a per-query derivative.
    const bool isTangent = key != "mask";
    const bool perQuery =
        variant.mask->perQuery || (variant.tangents && variant.tangents->mask) ||
        (variant.backward && variant.backward->dMask && variant.backward->dMask->queries);
    return builder.buildInput(key, perQuery ? kScoreAxes : "bgrj",
                              builder.getElementType(variant.mask->element), valueType,
                              isTangent ? LayoutClass::Strided : variant.mask->layout);
  }

  Value buildSinksInput(StringRef key, StringRef axes = "gr") {
    return builder.buildInput(key, axes, builder.getElementType(*variant.sinks), computeType,
                              LayoutClass::Strided);
  }

  Value buildPackedSinks() {
    Value offsets = builder.buildMap("offset", "gi", [&]() -> Value {
      auto buildOffset = [&](Value index, StringRef stride) -> Value {
        return arith::MulIOp::create(builder, index,
                                     builder.buildParameter(stride, index.getType()));
      };
      Value groupOffset = buildOffset(builder.buildIndex('g'), "sinks.g");
      return arith::AddIOp::create(builder, groupOffset,
                                   buildOffset(builder.buildHeadInGroup(), "sinks.r"));
    });
    return builder.buildGather(buildSinksInput("sinks", "h"), offsets, offsets, false);
  }

  //===--- Outputs ---===//

  void buildOutput(const Twine& key, Value value, Type storedType, LayoutClass layout) {
    attn::OutputOp::create(builder, builder.getNameLocation(key), value, key.str(), storedType,
                           layout >= LayoutClass::Contiguous, layout == LayoutClass::Aligned);
  }

  void writeResults() {
    buildOutput("out", out, elementType, variant.out);
    if (lse) buildOutput("lse", lse, computeType, LayoutClass::Strided);
    if (rowMax) buildOutput("top", rowMax, computeType, LayoutClass::Aligned);
    if (rowMax) buildOutput("log_total", log2RowSum, computeType, LayoutClass::Aligned);
  }

  void declareSavedResults() {
    attn::SavedOp::create(
        builder, out, builder.buildInput("out", "bgrie", elementType, computeType, variant.out));
    for (auto [key, statistic] : {std::pair("top", rowMax), std::pair("log_total", log2RowSum)})
      attn::SavedOp::create(
          builder, statistic,
          builder.buildInput(key, "bgri", computeType, computeType, LayoutClass::Aligned));
  }

  void writeGradients(const Backward& backward) {
    auto writeGradient = [&](const Twine& key, Value primal, StringRef axes, LayoutClass layout) {
      buildOutput(key,
                  attn::GradientOp::create(builder, builder.getNameLocation(key),
                                           attn::makeTensorType(axes, computeType), primal),
                  primal.getDefiningOp<attn::InputOp>().getStored(), layout);
    };
    declareSavedResults();
    attn::CotangentOp::create(
        builder, out,
        builder.buildInput("d_out", "bgrie", elementType, elementType, backward.dOut));
    if (lse)
      attn::CotangentOp::create(
          builder, lse,
          builder.buildInput("d_lse", "bgri", computeType, computeType, LayoutClass::Strided));
    if (backward.dV) writeGradient("d_v", v, "bgje", *backward.dV);
    if (backward.dK) writeGradient("d_k", k, "bgjd", *backward.dK);
    if (backward.dQ) writeGradient("d_q", q, "bgrid", *backward.dQ);
    if (const auto& maskAxes = backward.dMask)
      writeGradient("d_mask", bias,
                    std::string(maskAxes->batch ? "b" : "") + (maskAxes->heads ? "gr" : "") +
                        (maskAxes->queries ? "i" : "") + (maskAxes->keys ? "j" : ""),
                    LayoutClass::Strided);
    if (backward.dSinks) writeGradient("d_sinks", sinks, "gr", LayoutClass::Strided);
    for (auto [n, tensor] : llvm::enumerate(capturedTensors))
      if (variant.tables[n].derivative)
        writeGradient("d_tensor" + Twine(n), tensor, attn::getAxes(tensor),
                      LayoutClass::Contiguous);
  }

  void writeTangents(const Tangents& tangents) {
    auto declareTangent = [&](Value primal, Value tangent) {
      attn::InputTangentOp::create(builder, primal, tangent);
    };
    auto declareOperandTangent = [&](StringRef key, Value primal,
                                     std::optional<LayoutClass> layout) {
      if (layout)
        declareTangent(primal, builder.buildInput(key, attn::getAxes(primal), elementType,
                                                  elementType, *layout));
    };
    declareSavedResults();
    declareOperandTangent("t_q", q, tangents.q);
    declareOperandTangent("t_k", k, tangents.k);
    declareOperandTangent("t_v", v, tangents.v);
    if (tangents.mask) declareTangent(bias, buildMaskInput("t_mask", computeType));
    if (tangents.sinks) declareTangent(sinks, buildSinksInput("t_sinks"));
    for (int n = 0; n < std::ssize(capturedTensors); ++n)
      if (variant.tables[n].derivative)
        declareTangent(capturedTensors[n], builder.buildCapturedTensor("t_tensor" + Twine(n), n));
    buildOutput("t_out", attn::TangentOp::create(builder, builder.getNameLocation("t_out"), out),
                elementType, tangents.out);
    if (lse)
      buildOutput("t_lse", attn::TangentOp::create(builder, builder.getNameLocation("t_lse"), lse),
                  computeType, LayoutClass::Strided);
  }

  const Variant& variant;
  ProgramBuilder builder;
  Type elementType, computeType;
  Value q, k, v, bias, sinks, out, lse, rowMax, log2RowSum;
  SmallVector<Value> capturedTensors;
};

} // namespace

OwningOpRef<ModuleOp> importVariant(MLIRContext& context, const Variant& variant) {
  context.loadDialect<attn::AttnDialect, arith::ArithDialect, math::MathDialect>();
  OwningOpRef<ModuleOp> module = ModuleOp::create(UnknownLoc::get(&context));
  Importer(*module, variant).run();
  return module;
}

} // namespace attnc
