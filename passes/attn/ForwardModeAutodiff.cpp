// Replaces each `attn.tangent` by forward-mode differentiation. With t for a tangent:
//
//     contract    t(a) . b + a . t(b)
//     map         the scalar rules of DerivativeRules.h
//     gather      gather the captured tensor's tangent at the same indices
//     softmax     p * t(x) - delta * p, where delta = sum of p * t(x) = t(log-sum-exp)
//
// delta is known only after a whole row. If a result y is linear in each row of p, the epilogue
// can subtract `delta * y` from t(y), so one KV loop accumulates both delta and the rest of t(y).

#include "passes/attn/DerivativeRules.h"
#include "passes/utils/Passes.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace attnc {
namespace {

using attn::getAxes;

class JvpBuilder {
public:
  explicit JvpBuilder(attn::ProgramOp program) : builder(program) {}

  LogicalResult replaceTangentOp(attn::TangentOp request) {
    builder.setInsertionPoint(request);
    Value y = request.getValue(), tangent = getOrBuildTangent(y);
    if (hasFailed) return failure();
    if (!tangent) tangent = buildZeroTensor(builder, request.getLoc(), y.getType());
    for (auto [p, delta] : deltas) {
      if (y.getDefiningOp<attn::LogSumExpOp>()) break;
      if (!isLinearInRows(y, p)) return request.emitOpError("must be linear in a softmax's rows");
      Value saved = findPairedValue<attn::SavedOp>(y);
      tangent = attn::buildMap(builder, request.getLoc(), y.getType(),
                               {tangent, delta, saved ? saved : y}, [&](ValueRange x) -> Value {
                                 Value correction = arith::MulFOp::create(builder, x[1], x[2]);
                                 return arith::SubFOp::create(builder, x[0], correction);
                               });
    }
    request.replaceAllUsesWith(tangent);
    request.erase();
    return success();
  }

private:
  Location getDerivativeName(Value tensor) {
    return builder.named("t_" + nameOf(tensor.getLoc(), "tensor"));
  }

  Value addTangents(Value a, Value b) {
    if (!a || !b) return a ? a : b;
    return attn::buildMap(builder, a.getLoc(), a.getType(), {a, b}, [&](ValueRange x) -> Value {
      return arith::AddFOp::create(builder, x[0], x[1]);
    });
  }

  /// Returns null for a zero tangent. Downstream of a softmax, the result omits the delta term.
  Value getOrBuildTangent(Value tensor) {
    if (!isa<FloatType>(attn::elementOf(tensor))) return nullptr;
    if (Value inputTangent = findPairedValue<attn::InputTangentOp>(tensor)) return inputTangent;
    if (auto cached = tangents.find(tensor); cached != tangents.end()) return cached->second;
    Value result = llvm::TypeSwitch<Operation*, Value>(tensor.getDefiningOp())
                       .Case<attn::ContractOp, attn::MapOp, attn::GatherOp, attn::SoftmaxOp>(
                           [&](auto op) { return buildJvp(op); })
                       .Case([&](attn::InputOp) { return nullptr; })
                       .Case([&](attn::MaskOp op) { return getOrBuildTangent(op.getValue()); })
                       .Case([&](attn::LogSumExpOp op) {
                         getOrBuildTangent(op.getSoftmax());
                         return deltas.lookup(op.getSoftmax());
                       })
                       .Default([&](Operation* op) {
                         op->emitOpError("has no derivative rule");
                         hasFailed = true;
                         return nullptr;
                       });
    return tangents[tensor] = result;
  }

  Value buildJvp(attn::ContractOp op) {
    auto buildContraction = [&](Value a, Value b) -> Value {
      return a && b ? attn::ContractOp::create(builder, getDerivativeName(op), op.getType(), a, b)
                    : Value();
    };
    Value first = buildContraction(getOrBuildTangent(op.getLhs()), op.getRhs());
    return addTangents(first, buildContraction(op.getLhs(), getOrBuildTangent(op.getRhs())));
  }

  Value buildJvp(attn::MapOp op) {
    const auto inputs =
        llvm::map_to_vector(op.getInputs(), [&](Value x) { return getOrBuildTangent(x); });
    if (llvm::none_of(inputs, [](Value tangent) { return bool(tangent); })) return nullptr;
    const FailureOr<Value> tangent =
        buildMapDerivative(builder, getDerivativeName(op), op, inputs, /*guardZeros=*/false);
    hasFailed |= failed(tangent);
    return tangent.value_or(nullptr);
  }

  Value buildJvp(attn::GatherOp op) {
    Value capturedTangent = getOrBuildTangent(op.getTable());
    if (!capturedTangent) return nullptr;
    return attn::GatherOp::create(builder, getDerivativeName(op), op.getType(), capturedTangent,
                                  op.getPlaces(), op.getPlaces(), op.getDiagonal());
  }

  Value buildJvp(attn::SoftmaxOp p) {
    auto applyWeights = [&](Value weights, Value tangent) {
      return attn::buildMap(builder, getDerivativeName(p), weights.getType(),
                            {weights, scaleByLogBase(builder, p, tangent)}, [&](ValueRange x) {
                              return buildZeroGuard(builder, x[0],
                                                    arith::MulFOp::create(builder, x[0], x[1]));
                            });
    };
    Type rowType = attn::makeTensorType(getAxes(p).drop_back(), attn::elementOf(p));
    Value terms, delta;
    if (Value tangent = getOrBuildTangent(p.getValue())) {
      terms = applyWeights(p, tangent);
      delta = attn::ReduceOp::create(builder, builder.named("delta"), rowType, terms);
    }
    if (Value tangent = p.getSink() ? getOrBuildTangent(p.getSink()) : nullptr)
      delta = addTangents(
          delta, applyWeights(attn::SinkWeightOp::create(builder, getDerivativeName(p), rowType, p),
                              tangent));
    if (delta) deltas[p] = delta;
    return terms;
  }

  IrBuilder builder;
  bool hasFailed = false;
  DenseMap<Value, Value> tangents;
  llvm::MapVector<Value, Value> deltas;
};

} // namespace

LogicalResult forwardModeAutodiff(ModuleOp module, const Schedule&) {
  for (auto program : collect<attn::ProgramOp>(module)) {
    JvpBuilder jvpBuilder(program);
    for (auto request : collect<attn::TangentOp>(program))
      if (failed(jvpBuilder.replaceTangentOp(request))) return failure();
    for (auto inputTangentOp : collect<attn::InputTangentOp>(program)) inputTangentOp.erase();
  }
  return success();
}

} // namespace attnc
