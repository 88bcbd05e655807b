#include "passes/sparsity/AffineMaskAnalysis.h"

#include "passes/sparsity/SliceCloner.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;

namespace attnc {

bool AffineConstraint::add(Value value, int64_t coefficient, scf::ForOp loop) {
  if (auto constantValue = getConstantIntValue(value))
    constant += coefficient * *constantValue;
  else if (value == loop.getInductionVar())
    perTile += coefficient;
  else if (loop.isDefinedOutsideOfLoop(value) || Dependencies(loop, value).isInvariant())
    invariants.emplace_back(value, coefficient);
  else if (auto position = value.getDefiningOp<tile::PositionOp>())
    perPosition[position.getDim()] += coefficient;
  else if (auto sum = value.getDefiningOp<arith::AddIOp>())
    return add(sum.getLhs(), coefficient, loop) && add(sum.getRhs(), coefficient, loop);
  else if (auto difference = value.getDefiningOp<arith::SubIOp>())
    return add(difference.getLhs(), coefficient, loop) &&
           add(difference.getRhs(), -coefficient, loop);
  else if (auto product = value.getDefiningOp<arith::MulIOp>()) {
    auto multiplier = getConstantIntValue(product.getRhs());
    return multiplier && add(product.getLhs(), coefficient * *multiplier, loop);
  } else
    return false;
  return true;
}

std::optional<AffineConstraint> getAffineConstraint(tile::MaskOp mask, scf::ForOp loop) {
  auto comparison = getYieldedValue(mask).getDefiningOp<arith::CmpIOp>();
  if (!comparison || !comparison.getLhs().getType().isInteger(32)) return std::nullopt;
  using enum arith::CmpIPredicate;
  const auto predicate = comparison.getPredicate();
  if (!llvm::is_contained({slt, sle, sgt, sge}, predicate)) return std::nullopt;

  const int64_t sign = predicate == sgt || predicate == sge ? 1 : -1;
  AffineConstraint constraint;
  constraint.constant = predicate == slt || predicate == sgt ? -1 : 0;
  if (!constraint.add(comparison.getLhs(), sign, loop) ||
      !constraint.add(comparison.getRhs(), -sign, loop))
    return std::nullopt;
  return constraint;
}

void annotateCostOrder(const AffineConstraint& constraint, scf::ForOp loop) {
  auto grid = loop->getParentOfType<tile::GridOp>();
  if (!grid || constraint.perTile == 0) return;
  for (auto [value, coefficient] : constraint.invariants)
    if (Dependencies(loop, value).indices.contains(grid.getBody()->getArguments().back())) {
      grid.setUneven(true);
      grid.setFalling(coefficient < 0);
    }
}

} // namespace attnc
