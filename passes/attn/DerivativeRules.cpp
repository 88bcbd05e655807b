#include "passes/attn/DerivativeRules.h"

#include "ir/import/ImportFloatOps.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/IRMapping.h"
#include "llvm/ADT/TypeSwitch.h"

#include <numbers>

using namespace mlir;

namespace attnc {
namespace {

/// Propagates tangents through scalar ops. A null tangent is 0.
class ScalarRules {
public:
  explicit ScalarRules(IrBuilder& builder) : builder(builder) {}

  LogicalResult apply(Operation* op) {
    Value result = op->getResult(0);
    if (!isa<FloatType>(result.getType()) ||
        llvm::none_of(op->getOperands(), [&](Value x) { return tangents.lookup(x); }))
      return success();
    if (isa<arith::SelectOp, arith::MinimumFOp, arith::MaximumFOp>(op)) {
      tangents[result] = op->hasAttr(kStraightThrough) ? getTangentOrZero(op->getOperand(1))
                                                       : differentiateSelect(op);
      return success();
    }
    Value sum;
    for (OpOperand& operand : op->getOpOperands()) {
      Value tangent = tangents.lookup(operand.get());
      if (!tangent || isa<math::FloorOp>(op)) continue;
      Value contribution = getOperandContribution(op, operand.getOperandNumber(), tangent);
      if (!contribution) return op->emitOpError("has no derivative rule");
      sum = sum ? arith::AddFOp::create(builder, sum, contribution) : contribution;
    }
    tangents[result] = sum;
    return success();
  }

  DenseMap<Value, Value> tangents;
  bool hasVaryingFactor = false; ///< A tangent was scaled by a possibly non-finite value.

private:
  Value getTangentOrZero(Value value) {
    Value tangent = tangents.lookup(value);
    return tangent ? tangent : builder.real(value.getType(), 0);
  }

  Value buildCompare(arith::CmpFPredicate predicate, Value a, Value b) {
    return arith::CmpFOp::create(builder, predicate, a, b);
  }

  Value differentiateSelect(Operation* op) {
    Value a = op->getOperand(op->getNumOperands() - 2), b = op->getOperands().back();
    Value selectsFirst = isa<arith::SelectOp>(op)
                             ? op->getOperand(0)
                             : buildCompare(arith::CmpFPredicate::OEQ, op->getResult(0), a);
    Value tangentA = getTangentOrZero(a), tangentB = getTangentOrZero(b);
    return arith::SelectOp::create(builder, selectsFirst, tangentA, tangentB);
  }

  Value multiply(Value tangent, Value factor) {
    hasVaryingFactor |=
        factor.getParentBlock() == builder.getBlock() && !factor.getDefiningOp<arith::ConstantOp>();
    return arith::MulFOp::create(builder, tangent, factor);
  }

  Value divide(Value tangent, Value divisor) {
    hasVaryingFactor = true;
    return arith::DivFOp::create(builder, tangent, divisor);
  }

  /// Returns the contribution of `operand`'s tangent `t` to the tangent of the result y.
  Value getOperandContribution(Operation* op, unsigned operand, Value t) {
    Value x = op->getOperand(operand), y = op->getResult(0);
    auto getOtherOperand = [&] { return op->getOperand(1 - operand); };
    auto buildConstant = [&](double value) { return builder.real(y.getType(), value); };
    auto negate = [&](Value value) -> Value { return arith::NegFOp::create(builder, value); };
    return llvm::TypeSwitch<Operation*, Value>(op)
        .Case([&](arith::AddFOp) { return t; })
        .Case([&](arith::SubFOp) { return operand == 0 ? t : negate(t); })
        .Case([&](arith::NegFOp) { return negate(t); })
        .Case([&](arith::MulFOp) { return multiply(t, getOtherOperand()); })
        .Case([&](math::FmaOp) { return operand == 2 ? t : multiply(t, getOtherOperand()); })
        .Case([&](arith::DivFOp) {
          return operand == 0 ? divide(t, getOtherOperand()) : divide(multiply(t, negate(y)), x);
        })
        .Case([&](arith::RemFOp) {
          if (operand == 0) return t;
          return divide(multiply(t, arith::SubFOp::create(builder, y, getOtherOperand())), x);
        })
        .Case([&](math::AbsFOp) {
          Value isNegative = buildCompare(arith::CmpFPredicate::OLT, x, buildConstant(0));
          return buildZeroGuard(builder, x,
                                arith::SelectOp::create(builder, isNegative, negate(t), t));
        })
        .Case([&](math::SqrtOp) { return divide(multiply(t, buildConstant(0.5)), y); })
        .Case([&](math::ExpOp) { return multiply(t, y); })
        .Case([&](math::Exp2Op) {
          return multiply(multiply(t, buildConstant(std::numbers::ln2)), y);
        })
        .Case([&](math::LogOp) { return divide(t, x); })
        .Case([&](math::Log2Op) {
          return divide(multiply(t, buildConstant(std::numbers::log2e)), x);
        })
        .Case([&](math::TanhOp) {
          return multiply(t, math::FmaOp::create(builder, negate(y), y, buildConstant(1)));
        })
        .Case([&](math::SinOp) { return multiply(t, math::CosOp::create(builder, x)); })
        .Case([&](math::CosOp) { return multiply(t, negate(math::SinOp::create(builder, x))); })
        .Case([&](math::PowFOp) {
          Value base = op->getOperand(0), exponent = op->getOperand(1);
          if (operand == 1)
            return buildZeroGuard(builder, base,
                                  multiply(multiply(t, y), math::LogOp::create(builder, base)));
          Value decrementedExponent = arith::SubFOp::create(builder, exponent, buildConstant(1));
          return buildZeroGuard(builder, exponent,
                                multiply(multiply(t, exponent),
                                         math::PowFOp::create(builder, base, decrementedExponent)));
        })
        .Default(Value());
  }

  IrBuilder& builder;
};

/// Removes the unused inputs of `map`. Returns its input instead if `map` is the identity.
Value pruneMap(attn::MapOp map) {
  Block* body = map.getBody();
  const auto ops = llvm::to_vector(llvm::make_pointer_range(body->without_terminator()));
  for (Operation* op : llvm::reverse(ops))
    if (op->use_empty()) op->erase();
  for (int input = body->getNumArguments() - 1; input >= 0; --input) {
    if (!body->getArgument(input).use_empty()) continue;
    body->eraseArgument(input);
    map.getInputsMutable().erase(input);
  }
  auto copied = dyn_cast<BlockArgument>(body->getTerminator()->getOperand(0));
  if (!copied || copied.getOwner() != body) return map;
  Value input = map.getInputs()[copied.getArgNumber()];
  return input.getType() == map.getType() ? input : map;
}

} // namespace

FailureOr<Value> buildMapDerivative(IrBuilder& builder, Location name, attn::MapOp map,
                                    ValueRange tangents, bool guardZeros) {
  Block& body = *map.getBody();
  auto inputs = llvm::to_vector_of<Value>(
      llvm::make_filter_range(tangents, [](Value tangent) { return bool(tangent); }));
  const size_t tangentCount = inputs.size();
  llvm::append_range(inputs, map.getInputs());
  bool hasFailed = false;
  Value derivative = attn::buildMap(builder, name, map.getType(), inputs, [&](ValueRange x) {
    IRMapping mapping;
    mapping.map(body.getArguments(), x.drop_front(tangentCount));
    ScalarRules rules(builder);
    for (size_t input = 0, next = 0; input < tangents.size(); ++input)
      if (tangents[input]) rules.tangents[x[tangentCount + input]] = x[next++];
    for (Operation& scalar : body.without_terminator())
      hasFailed |= failed(rules.apply(builder.clone(scalar, mapping)));

    Value result =
        rules.tangents.lookup(mapping.lookupOrDefault(body.getTerminator()->getOperand(0)));
    if (!result) return buildZeroGuard(builder, x[0], builder.real(x[0].getType(), 0));
    return guardZeros && rules.hasVaryingFactor ? buildZeroGuard(builder, x[0], result) : result;
  });
  if (hasFailed) return failure();
  return pruneMap(derivative.getDefiningOp<attn::MapOp>());
}

Value buildZeroGuard(IrBuilder& builder, Value factor, Value product) {
  Value zero = builder.real(product.getType(), 0);
  Value isNonZero = arith::CmpFOp::create(builder, arith::CmpFPredicate::UNE, factor, zero);
  return arith::SelectOp::create(builder, isNonZero, product, zero);
}

Value scaleByLogBase(IrBuilder& builder, attn::SoftmaxOp softmax, Value tensor) {
  const double log2Base = softmax.getLog2Base().convertToDouble();
  if (log2Base == std::numbers::log2e) return tensor;
  Value factor = builder.real(attn::elementOf(tensor), log2Base * std::numbers::ln2);
  return attn::buildMap(
      builder, tensor.getLoc(), tensor.getType(), tensor,
      [&](ValueRange x) -> Value { return arith::MulFOp::create(builder, x[0], factor); });
}

bool isLinearInRows(Value tensor, Value p) {
  if (tensor == p) return true;
  if (attn::getAxes(tensor).drop_back() != attn::getAxes(p).drop_back()) return false;
  Operation* op = tensor.getDefiningOp();
  auto dependentUses =
      llvm::filter_to_vector(llvm::make_pointer_range(op->getOpOperands()),
                             [&](auto* use) { return dependsOn(use->get(), p, op->getBlock()); });
  if (dependentUses.size() != 1 || !isLinearInRows(dependentUses[0]->get(), p)) return false;
  auto map = dyn_cast<attn::MapOp>(op);
  return map ? isLinearIn(*map.getBody(), dependentUses[0]->getOperandNumber())
             : isa<attn::ContractOp>(op);
}

} // namespace attnc
