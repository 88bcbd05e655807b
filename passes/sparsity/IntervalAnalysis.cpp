#include "passes/sparsity/IntervalAnalysis.h"

#include "passes/utils/Paging.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace attnc {
namespace {

bool hasRule(Operation* op) {
  if (isa<arith::AndIOp, arith::OrIOp, arith::XOrIOp>(op))
    return op->getResult(0).getType().isInteger(1);
  return isa<tile::PositionOp, tile::LoadScalarOp, arith::AddIOp, arith::SubIOp, arith::MulIOp,
             arith::MinSIOp, arith::MaxSIOp, arith::CmpIOp, arith::SelectOp, arith::ExtSIOp,
             arith::ExtUIOp, arith::TruncIOp>(op);
}

bool isVector(Value tile) {
  return (tile::getRowCount(tile) == 1) != (tile::getColumnCount(tile) == 1);
}

/// Bounds an addition, subtraction or multiplication that does not overflow.
Interval boundByCorners(Operation* op, Interval a, Interval b) {
  if (isa<arith::AddIOp>(op)) return {a.lower + b.lower, a.upper + b.upper};
  if (isa<arith::SubIOp>(op)) return {a.lower - b.upper, a.upper - b.lower};
  const IntValue first = a.lower * b.lower;
  Interval result{first, first};
  for (const IntValue corner : {a.lower * b.upper, a.upper * b.lower, a.upper * b.upper})
    result = {result.lower.min(corner), result.upper.max(corner)};
  return result;
}

} // namespace

IntValue extendToI64(IrBuilder& builder, Value integer) {
  if (integer.getType().isInteger(1))
    return builder(integer).select(builder.i64(1), builder.i64(0));
  return integer.getType().isInteger(64) ? builder(integer) : builder(integer).toI64();
}

IntervalRequirements::IntervalRequirements(scf::ForOp loop, tile::MaskOp mask) {
  SetVector<Value> worklist;
  worklist.insert(getYieldedValue(mask));
  for (size_t next = 0; next < worklist.size(); ++next) {
    Value value = worklist[next], tile = getSourceTile(value);
    if (value == loop.getInductionVar() || Dependencies(loop, value).isInvariant()) continue;
    Operation* op = (tile ? tile : value).getDefiningOp();
    if (!tile && hasRule(op))
      worklist.insert_range(op->getOperands());
    else if (isa<tile::MapOp>(op) && isVector(tile) && Dependencies(loop, tile).loads.empty())
      vectors.insert(tile);
    else if (isa<tile::MapOp>(op))
      worklist.insert(getYieldedValue(op));
    else
      isOpaque = true;
    isOpaque |= isa<tile::LoadScalarOp>(op);
  }
}

IntervalAnalysis::IntervalAnalysis(IrBuilder& builder, SliceCloner& cloner, scf::ForOp loop,
                                   Interval tiles, const DenseMap<Value, Interval>& vectors)
    : builder(builder), cloner(cloner), loop(loop), cache(vectors) {
  cache[loop.getInductionVar()] = tiles;
}

Interval IntervalAnalysis::getInterval(tile::MaskOp mask) {
  return getInterval(getYieldedValue(mask));
}

Interval IntervalAnalysis::getFullRange(Type type) {
  const unsigned bits = type.getIntOrFloatBitWidth();
  if (bits == 1) return {builder.i64(0), builder.i64(1)};
  return {builder.i64(llvm::minIntN(bits)), builder.i64(llvm::maxIntN(bits))};
}

Interval IntervalAnalysis::getInterval(Value value) {
  Value tile = getSourceTile(value);
  if (const auto found = cache.find(tile ? tile : value); found != cache.end())
    return found->second;
  Interval bounds;
  Operation* op = (tile ? tile : value).getDefiningOp();
  if (Dependencies(loop, value).isInvariant())
    bounds.lower = bounds.upper = extendToI64(builder, cloner(value));
  else if (isa<tile::MapOp>(op))
    bounds = getInterval(getYieldedValue(op));
  else
    bounds = !tile && hasRule(op) ? applyRule(op) : getFullRange(value.getType());
  return cache[value] = bounds;
}

Interval IntervalAnalysis::applyRule(Operation* op) {
  Type type = op->getResult(0).getType();
  return llvm::TypeSwitch<Operation*, Interval>(op)
      .Case([&](tile::PositionOp position) -> Interval {
        const int64_t size =
            tile::typeOf(op->getParentOp()->getResult(0)).getDimSize(position.getDim());
        return {builder.i64(0), builder.i64(size - 1)};
      })
      .Case([&](tile::LoadScalarOp element) -> Interval {
        const auto [first, last] = getInterval(element.getOffset());
        const IntValue isSingleOffset = first.equals(last);
        const IntValue loaded =
            extendToI64(builder, fetch(builder, cloner(element.getBase()),
                                       isSingleOffset.select(first.toI32(), builder.i32(0)), type));
        const auto [lower, upper] = getFullRange(type);
        return {isSingleOffset.select(loaded, lower), isSingleOffset.select(loaded, upper)};
      })
      .Case([&](arith::CmpIOp compare) { return boundComparison(compare); })
      .Case([&](arith::SelectOp selectOp) -> Interval {
        const Interval condition = getInterval(selectOp.getCondition());
        const Interval a = getInterval(selectOp.getTrueValue()),
                       b = getInterval(selectOp.getFalseValue());
        const IntValue always = condition.lower.equals(1), never = condition.upper.equals(0);
        return {always.select(a.lower, never.select(b.lower, a.lower.min(b.lower))),
                always.select(a.upper, never.select(b.upper, a.upper.max(b.upper)))};
      })
      .Default([&](Operation*) {
        const Interval a = getInterval(op->getOperand(0)),
                       b = getInterval(op->getOperands().back());
        const Interval exact = boundArithmetic(op, a, b);
        if (!type.isInteger(32)) return exact;
        const Interval limit = getFullRange(type);
        // A 32-bit op is only generated where its result fits in 32 bits.
        return Interval{exact.lower.max(limit.lower).min(limit.upper),
                        exact.upper.min(limit.upper).max(limit.lower)};
      });
}

Interval IntervalAnalysis::boundArithmetic(Operation* op, Interval a, Interval b) {
  if (op->getNumOperands() == 1) return a;
  if (isa<arith::MinSIOp, arith::AndIOp>(op)) return {a.lower.min(b.lower), a.upper.min(b.upper)};
  if (isa<arith::MaxSIOp, arith::OrIOp>(op)) return {a.lower.max(b.lower), a.upper.max(b.upper)};
  if (isa<arith::XOrIOp>(op)) {
    const IntValue isUnknown = (a.upper - a.lower).max(b.upper - b.lower), low = a.lower ^ b.lower;
    return {low & (isUnknown ^ 1), low.max(isUnknown)};
  }

  if (!op->getResult(0).getType().isInteger(64)) return boundByCorners(op, a, b);
  // If the 64-bit operation can wrap, the corner values are not bounds.
  const int64_t safeMagnitude = int64_t{1} << (isa<arith::MulIOp>(op) ? 31 : 61);
  const IntValue fits = (builder.i64(-safeMagnitude - 1) < a.lower.min(b.lower)) &
                        (a.upper.max(b.upper) < safeMagnitude + 1);
  for (IntValue* bound : {&a.lower, &a.upper, &b.lower, &b.upper})
    *bound = fits.select(*bound, builder.i64(0));
  const Interval result = boundByCorners(op, a, b), limit = getFullRange(builder.getI64Type());
  return {fits.select(result.lower, limit.lower), fits.select(result.upper, limit.upper)};
}

Interval IntervalAnalysis::boundComparison(arith::CmpIOp op) {
  Interval a = getInterval(op.getLhs()), b = getInterval(op.getRhs());
  using enum arith::CmpIPredicate;
  const auto predicate = op.getPredicate();
  if (predicate == sgt || predicate == sle) std::swap(a, b);
  Interval result{extendToI64(builder, a.upper < b.lower), extendToI64(builder, a.lower < b.upper)};
  if (predicate == eq || predicate == ne)
    result = {result.lower.max(extendToI64(builder, b.upper < a.lower)),
              result.upper.max(extendToI64(builder, b.lower < a.upper))};
  if (predicate == slt || predicate == sgt || predicate == ne) return result;
  return {result.upper ^ 1, result.lower ^ 1};
}

} // namespace attnc
