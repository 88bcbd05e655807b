#include "passes/utils/Builder.h"

#include "ir/dialects/Attn.h"

#include "mlir/IR/Dominance.h"
#include "mlir/IR/Matchers.h"
#include "mlir/IR/PatternMatch.h"
#include "mlir/Transforms/CSE.h"
#include "mlir/Transforms/RegionUtils.h"

using namespace mlir;

namespace attnc {

IntValue IntValue::like(int64_t constant) const {
  return {*builder, arith::ConstantIntOp::create(*builder, value.getType(), constant)};
}
IntValue IntValue::toI64() const {
  return {*builder, builder->createOrFold<arith::ExtSIOp>(builder->getI64Type(), value)};
}
IntValue IntValue::toI32() const {
  return {*builder, builder->createOrFold<arith::TruncIOp>(builder->getI32Type(), value)};
}
std::array<IntValue, 2> IntValue::multiplyWide(int64_t factor) const {
  auto product = arith::MulUIExtendedOp::create(*builder, value, like(factor));
  return {IntValue(*builder, product.getHigh()), IntValue(*builder, product.getLow())};
}
IntValue IntValue::select(IntValue ifTrue, IntValue ifFalse) const {
  return {*builder, builder->createOrFold<arith::SelectOp>(value, ifTrue.value, ifFalse.value)};
}
IntValue IntValue::named(const Twine& name) const {
  Operation* op = value.getDefiningOp();
  if (op && !isa<NameLoc>(op->getLoc())) op->setLoc(NameLoc::get(builder->getStringAttr(name)));
  return *this;
}

#define ATTNC_INT_OPERATOR(name, Op, ...)                                                          \
  IntValue IntValue::name(IntValue other) const {                                                  \
    return {*builder,                                                                              \
            builder->createOrFold<arith::Op>(__VA_ARGS__ __VA_OPT__(, ) value, other.value)};      \
  }
ATTNC_INT_OPERATOR(operator+, AddIOp)
ATTNC_INT_OPERATOR(operator-, SubIOp)
ATTNC_INT_OPERATOR(operator*, MulIOp)
ATTNC_INT_OPERATOR(operator/, DivUIOp)
ATTNC_INT_OPERATOR(operator%, RemUIOp)
ATTNC_INT_OPERATOR(operator&, AndIOp)
ATTNC_INT_OPERATOR(operator^, XOrIOp)
ATTNC_INT_OPERATOR(operator<, CmpIOp, arith::CmpIPredicate::slt)
ATTNC_INT_OPERATOR(equals, CmpIOp, arith::CmpIPredicate::eq)
ATTNC_INT_OPERATOR(min, MinSIOp)
ATTNC_INT_OPERATOR(max, MaxSIOp)
#undef ATTNC_INT_OPERATOR

IntValue IrBuilder::i32(int64_t value) {
  return {*this, arith::ConstantIntOp::create(*this, value, 32)};
}
IntValue IrBuilder::i64(int64_t value) {
  return {*this, arith::ConstantIntOp::create(*this, value, 64)};
}

Value IrBuilder::real(Type type, double value) {
  return arith::ConstantOp::create(*this, getFloatAttr(type, value));
}

Location IrBuilder::named(const Twine& name) { return NameLoc::get(getStringAttr(name)); }

scf::ForOp IrBuilder::loop(Value begin, Value end, ValueRange initial,
                           function_ref<SmallVector<Value>(IntValue, ValueRange)> body) {
  auto forOp = scf::ForOp::create(*this, begin, end, (*this)(begin).like(1), initial,
                                  [](OpBuilder&, Location, Value, ValueRange) {});
  InsertionGuard guard(*this);
  setInsertionPointToStart(forOp.getBody());
  auto yield = scf::YieldOp::create(*this);
  setInsertionPoint(yield);
  yield->setOperands(body((*this)(forOp.getInductionVar()), forOp.getRegionIterArgs()));
  return forOp;
}

scf::ForOp IrBuilder::loop(Value begin, Value end, function_ref<void(IntValue)> body) {
  return loop(begin, end, {}, [&](IntValue index, ValueRange) {
    body(index);
    return SmallVector<Value>{};
  });
}

void IrBuilder::when(Value condition, function_ref<void()> buildThen,
                     function_ref<void()> buildElse) {
  auto branch = scf::IfOp::create(*this, condition, static_cast<bool>(buildElse));
  InsertionGuard guard(*this);
  setInsertionPoint(branch.thenYield());
  buildThen();
  if (!buildElse) return;
  setInsertionPoint(branch.elseYield());
  buildElse();
}

Value buildZeroTensor(IrBuilder& builder, Location name, Type type) {
  return attn::buildMap(builder, name, type, {}, [&](ValueRange) {
    return builder.real(cast<attn::TensorType>(type).getElementType(), 0);
  });
}

StringRef nameOf(Location location, StringRef fallback) {
  auto name = dyn_cast<NameLoc>(location);
  return name ? name.getName().getValue() : fallback;
}

bool isScalarOnly(Operation* root) {
  auto isScalar = [](Type type) { return type.isIntOrFloat(); };
  auto check = [&](Operation* op) -> WalkResult {
    return success(llvm::all_of(op->getOperandTypes(), isScalar) &&
                   llvm::all_of(op->getResultTypes(), isScalar));
  };
  return !root->walk(check).wasInterrupted();
}

SmallVector<Operation*> collectBackwardSlice(ValueRange values, Block* block) {
  DenseSet<Operation*> visited;
  SmallVector<Value> worklist(values);
  while (!worklist.empty()) {
    Operation* op = worklist.pop_back_val().getDefiningOp();
    if (op && op->getBlock() == block && visited.insert(op).second)
      op->walk([&](Operation* inner) { llvm::append_range(worklist, inner->getOperands()); });
  }
  SmallVector<Operation*> slice;
  for (Operation& op : *block)
    if (visited.contains(&op)) slice.push_back(&op);
  return slice;
}

bool dependsOn(Value value, Value source, Block* block) {
  if (value == source) return true;
  const SmallVector<Operation*> slice = collectBackwardSlice(value, block);
  return llvm::any_of(source.getUsers(), [&](Operation* user) {
    return llvm::is_contained(slice, block->findAncestorOpInBlock(*user));
  });
}

static bool isLinear(Value value, Value element, Block& region) {
  if (value == element) return true;
  auto isIndependent = [&](Value other) { return !dependsOn(other, element, &region); };
  if (auto product = value.getDefiningOp<arith::MulFOp>())
    return (isIndependent(product.getRhs()) && isLinear(product.getLhs(), element, region)) ||
           (isIndependent(product.getLhs()) && isLinear(product.getRhs(), element, region));
  auto selectOp = value.getDefiningOp<arith::SelectOp>();
  return selectOp && isIndependent(selectOp.getCondition()) &&
         isLinear(selectOp.getTrueValue(), element, region) &&
         matchPattern(selectOp.getFalseValue(), m_AnyZeroFloat());
}

bool isLinearIn(Block& region, unsigned argument) {
  return isLinear(region.getTerminator()->getOperand(0), region.getArgument(argument), region);
}

bool isZeroPreserving(Block& region, unsigned argument) {
  if (isLinearIn(region, argument)) return true;
  auto selectOp = region.getTerminator()->getOperand(0).getDefiningOp<arith::SelectOp>();
  auto comparison = selectOp ? selectOp.getCondition().getDefiningOp<arith::CmpFOp>() : nullptr;
  return comparison && comparison.getPredicate() == arith::CmpFPredicate::UNE &&
         comparison.getLhs() == region.getArgument(argument) &&
         matchPattern(comparison.getRhs(), m_AnyZeroFloat()) &&
         matchPattern(selectOp.getFalseValue(), m_AnyZeroFloat());
}

Value getScaleFactor(Block& region) {
  auto product = region.getTerminator()->getOperand(0).getDefiningOp<arith::MulFOp>();
  const bool isScaling = product && region.getNumArguments() == 1 &&
                         product.getLhs() == region.getArgument(0) &&
                         product.getRhs().getParentBlock() != &region;
  return isScaling ? product.getRhs() : nullptr;
}

void simplify(Operation* root) {
  IRRewriter rewriter(root->getContext());
  DominanceInfo dominance;
  eliminateCommonSubExpressions(rewriter, dominance, root);
  (void)runRegionDCE(rewriter, root->getRegions());
}

} // namespace attnc
