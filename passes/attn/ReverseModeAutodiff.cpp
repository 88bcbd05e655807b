// Replaces each `attn.gradient` by reverse-mode differentiation.
//
// A tensor's gradient is the sum of the vector-Jacobian products of its uses. Gradients are built
// on demand, so only the requested ones are computed. With d for the gradient of an op's result:
//
//     contract    contract d with the other operand
//     map         differentiate the region; a broadcast becomes a reduction
//     gather      scatter-add d at the same indices
//     mask        d, which the softmax has already made 0 where masked
//     softmax     ln(base) * p * (d - (sum of p * d) + gradient of the log-sum-exp)
//     its sink    the same, with d = 0

#include "passes/attn/DerivativeRules.h"
#include "passes/utils/Passes.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace attnc {
namespace {

using attn::getAxes;

class VjpBuilder {
public:
  explicit VjpBuilder(attn::ProgramOp program) : builder(program) {
    for (Operation& op : *program.getBody()) forwardOps.insert(&op);
  }

  LogicalResult replaceGradientOp(attn::GradientOp request) {
    builder.setInsertionPoint(request);
    computeType = attn::elementOf(request);
    Value gradient = getOrBuildGradient(request.getValue());
    if (hasFailed) return failure();
    if (!gradient) gradient = buildZeroTensor(builder, request.getLoc(), request.getType());
    request.replaceAllUsesWith(reduceToAxes(getAxes(request), gradient, request.getLoc()));
    forwardOps.erase(request);
    request.erase();
    return success();
  }

private:
  Location getDerivativeName(Value tensor) {
    return builder.named("d_" + nameOf(tensor.getLoc(), "tensor"));
  }

  /// Builds a map of `computeType` with the axes of `inputs[0]`.
  Value buildFloatMap(Location name, ValueRange inputs, function_ref<Value(ValueRange)> body) {
    return attn::buildMap(builder, name, attn::makeTensorType(getAxes(inputs[0]), computeType),
                          inputs, body);
  }

  template <typename Op> Value buildBinaryMap(Location name, Value a, Value b) {
    return buildFloatMap(name, {a, b},
                         [&](ValueRange x) -> Value { return Op::create(builder, x[0], x[1]); });
  }

  Value reduceToAxes(StringRef axes, Value tensor, Location name) {
    if (getAxes(tensor) == axes) return tensor;
    if (auto innerReduce = tensor.getDefiningOp<attn::ReduceOp>()) tensor = innerReduce.getValue();
    return attn::ReduceOp::create(builder, name, attn::makeTensorType(axes, computeType), tensor);
  }

  /// Returns null if the loss does not depend on `tensor`.
  Value getOrBuildGradient(Value tensor) {
    if (!isa<FloatType>(attn::elementOf(tensor))) return nullptr;
    if (auto cached = gradients.find(tensor); cached != gradients.end()) return cached->second;
    Value sum;
    for (OpOperand* use : llvm::to_vector(llvm::make_pointer_range(tensor.getUses()))) {
      if (!forwardOps.contains(use->getOwner())) continue;
      if (Value contribution = buildVjp(*use))
        sum = sum ? buildBinaryMap<arith::AddFOp>(getDerivativeName(tensor), sum, contribution)
                  : contribution;
    }
    return gradients[tensor] = sum;
  }

  Value buildVjp(OpOperand& use) {
    Operation* user = use.getOwner();
    if (auto cotangent = dyn_cast<attn::CotangentOp>(user)) return cotangent.getGiven();
    // The softmax's rule includes the gradient of its log-sum-exp, and a predicate has none.
    if (isa<attn::LogSumExpOp>(user)) return nullptr;
    if (auto mask = dyn_cast<attn::MaskOp>(user); mask && &use != &mask.getValueMutable())
      return nullptr;
    Value d;
    for (Value result : user->getResults())
      if (Value gradient = getOrBuildGradient(result)) d = gradient;
    if (auto softmax = dyn_cast<attn::SoftmaxOp>(user);
        softmax && !d && hasLogSumExpGradient(softmax))
      d = buildZeroTensor(builder, getDerivativeName(softmax), softmax.getType());
    if (!d) return nullptr;
    return llvm::TypeSwitch<Operation*, Value>(user)
        .Case([&](attn::ContractOp) -> Value {
          return attn::ContractOp::create(builder, getDerivativeName(use.get()),
                                          attn::makeTensorType(getAxes(use.get()), computeType), d,
                                          user->getOperand(1 - use.getOperandNumber()));
        })
        .Case([&](attn::MapOp op) { return buildMapVjp(op, use.getOperandNumber(), d); })
        .Case([&](attn::MaskOp) { return d; })
        .Case([&](attn::GatherOp op) -> Value {
          return attn::ScatterAddOp::create(builder, getDerivativeName(use.get()),
                                            use.get().getType(), d, op.getPlaces(),
                                            op.getDiagonal());
        })
        .Case([&](attn::SoftmaxOp op) { return buildSoftmaxVjp(op, use, d); })
        .Default([&](Operation*) {
          user->emitOpError("has no derivative rule");
          hasFailed = true;
          return nullptr;
        });
  }

  bool hasLogSumExpGradient(attn::SoftmaxOp softmax) {
    return llvm::any_of(llvm::to_vector(softmax->getUsers()), [&](Operation* user) {
      return isa<attn::LogSumExpOp>(user) && getOrBuildGradient(user->getResult(0));
    });
  }

  Value buildMapVjp(attn::MapOp op, unsigned input, Value d) {
    SmallVector<Value> tangents(op.getInputs().size());
    tangents[input] = d;
    const Location name = getDerivativeName(op.getInputs()[input]);
    const FailureOr<Value> gradient =
        buildMapDerivative(builder, name, op, tangents, /*guardZeros=*/true);
    hasFailed |= failed(gradient);
    return hasFailed ? nullptr : reduceToAxes(getAxes(op.getInputs()[input]), *gradient, name);
  }

  Value getOrBuildDelta(attn::SoftmaxOp p, Value d) {
    if (Value cached = deltas.lookup(p)) return cached;
    const Location name = builder.named("delta");
    Value delta =
        reduceToAxes(getAxes(p).drop_back(), buildBinaryMap<arith::MulFOp>(name, p, d), name);
    for (Operation* user : llvm::to_vector(p->getUsers()))
      if (Value dLse =
              isa<attn::LogSumExpOp>(user) ? getOrBuildGradient(user->getResult(0)) : nullptr)
        delta = buildBinaryMap<arith::SubFOp>(name, delta, dLse);
    return deltas[p] = delta;
  }

  Value buildSoftmaxVjp(attn::SoftmaxOp p, OpOperand& logits, Value d) {
    const Location name = getDerivativeName(logits.get());
    Value delta = getOrBuildDelta(p, d), gradient;
    if (logits.getOperandNumber() == 0) {
      gradient = buildFloatMap(name, {p, d, delta}, [&](ValueRange x) -> Value {
        return arith::MulFOp::create(builder, x[0], arith::SubFOp::create(builder, x[1], x[2]));
      });
    } else {
      Value weight = attn::SinkWeightOp::create(builder, name, delta.getType(), p);
      gradient = buildFloatMap(name, {weight, delta}, [&](ValueRange x) -> Value {
        return arith::MulFOp::create(builder, x[0], arith::NegFOp::create(builder, x[1]));
      });
    }
    return reduceToAxes(getAxes(logits.get()), scaleByLogBase(builder, p, gradient), name);
  }

  IrBuilder builder;
  Type computeType;
  bool hasFailed = false;
  DenseSet<Operation*> forwardOps;
  DenseMap<Value, Value> gradients, deltas;
};

} // namespace

LogicalResult reverseModeAutodiff(ModuleOp module, const Schedule&) {
  for (auto program : collect<attn::ProgramOp>(module)) {
    VjpBuilder vjpBuilder(program);
    for (auto request : collect<attn::GradientOp>(program))
      if (failed(vjpBuilder.replaceGradientOp(request))) return failure();
  }
  return success();
}

} // namespace attnc
