#include "passes/cpu/vectorize/HoistInvariants.h"

using namespace mlir;

namespace attnc::cpu {
namespace {

/// On a map that computes one value per diagonal: the column count of the original tile.
constexpr StringLiteral kDiagonalColumnCount = "cpu.diagonals_of";

/// Computes how much each value of a map increases when row and column both increase by 1, where
/// that is known. The stride is 0 for a value that is constant along each diagonal.
class DiagonalStrideAnalysis {
public:
  explicit DiagonalStrideAnalysis(tile::MapOp map) : body(map.getBody()) {
    for (auto [argument, input] : llvm::zip(body->getArguments(), map.getInputs()))
      if (tile::typeOf(input).getNumElements() == 1) strides[argument] = 0;
    for (Operation& op : body->without_terminator())
      if (const auto stride = inferStride(op))
        for (Value result : op.getResults()) strides[result] = *stride;
  }

  bool isDiagonalInvariant(Value value) const { return getStride(value) == 0; }

private:
  std::optional<int64_t> getStride(Value value) const {
    if (value.getParentBlock() != body) return 0;
    const auto found = strides.find(value);
    return found == strides.end() ? std::nullopt : std::optional(found->second);
  }

  std::optional<int64_t> inferStride(Operation& op) const {
    if (isa<tile::PositionOp>(op)) return 1;
    if (llvm::all_of(op.getOperands(), [&](Value x) { return isDiagonalInvariant(x); })) return 0;
    if (!isa<arith::AddIOp, arith::SubIOp>(op)) return std::nullopt;
    const auto a = getStride(op.getOperand(0)), b = getStride(op.getOperand(1));
    if (!a || !b) return std::nullopt;
    return isa<arith::AddIOp>(op) ? *a + *b : *a - *b;
  }

  Block* body;
  DenseMap<Value, int64_t> strides;
};

bool isCostlierThanLoad(Value value, Block* body) {
  const SmallVector<Operation*> slice = collectBackwardSlice(value, body);
  return slice.size() >= (value.getType().isInteger(1) ? 12 : 6) ||
         llvm::any_of(slice, llvm::IsaPred<tile::LoadScalarOp>);
}

/// Row n of the result is `value` at row n of the last column of `map`, extended to one row per
/// diagonal.
Value buildDiagonalMap(tile::MapOp map, Value value) {
  IrBuilder builder(map);
  const int64_t columnCount = tile::getColumnCount(map);
  IRMapping mapping;
  SmallVector<Value> inputs, arguments;
  for (auto [argument, input] : llvm::zip(map.getBody()->getArguments(), map.getInputs()))
    if (dependsOn(value, argument, map.getBody())) {
      inputs.push_back(input);
      arguments.push_back(argument);
    }
  Value lastColumn = builder.i32(columnCount - 1);
  Type type = RankedTensorType::get({tile::getRowCount(map) + columnCount - 1, 1}, value.getType());
  Value diagonals = tile::buildMap(builder, map.getLoc(), type, inputs, [&](ValueRange elements) {
    mapping.map(arguments, elements);
    for (Operation* op : collectBackwardSlice(value, map.getBody())) {
      if (auto position = dyn_cast<tile::PositionOp>(op); position && position.getDim() == 1)
        mapping.map(position.getResult(), lastColumn);
      else
        builder.clone(*op, mapping);
    }
    return mapping.lookup(value);
  });
  diagonals.getDefiningOp()->setAttr(kDiagonalColumnCount, builder.getI64IntegerAttr(columnCount));
  hoistUniforms(diagonals.getDefiningOp<tile::MapOp>());
  return diagonals;
}

} // namespace

void hoistUniforms(tile::MapOp map) {
  const auto varies = [&](Value value) { return value.getParentBlock() == map.getBody(); };
  for (Operation& op : llvm::make_early_inc_range(map.getBody()->without_terminator()))
    if (!isa<tile::PositionOp>(op) && llvm::none_of(op.getOperands(), varies)) op.moveBefore(map);
}

void hoistDiagonals(tile::MapOp map) {
  // Require whole panels at every CpuLevel, so that no lane reads beyond the last diagonal.
  constexpr int64_t kMaxPanelHeight = 32;
  if (tile::getRowCount(map) % kMaxPanelHeight || tile::getColumnCount(map) == 1 ||
      isInAnyReduction(map))
    return;
  const DiagonalStrideAnalysis analysis(map);
  Block* body = map.getBody();
  SmallVector<Value> invariants;
  for (Operation& op : *body)
    if (op.getNumResults() == 0 || !analysis.isDiagonalInvariant(op.getResult(0)))
      for (Value operand : op.getOperands())
        if (analysis.isDiagonalInvariant(operand) && !llvm::is_contained(invariants, operand) &&
            isCostlierThanLoad(operand, body))
          invariants.push_back(operand);

  const auto inputs =
      llvm::map_to_vector(invariants, [&](Value x) { return buildDiagonalMap(map, x); });
  map.getInputsMutable().append(inputs);
  for (Value value : invariants)
    value.replaceAllUsesWith(body->addArgument(value.getType(), value.getLoc()));
  for (Operation* op : llvm::to_vector(llvm::make_pointer_range(llvm::reverse(*body))))
    if (op->getNumResults() && op->use_empty()) op->erase();
}

Buffer getToeplitzView(VectorEmitter& builder, Operation* op, Buffer computed) {
  const auto columnCountAttr = op->getAttrOfType<IntegerAttr>(kDiagonalColumnCount);
  if (!columnCountAttr) return computed;
  const int64_t columnCount = columnCountAttr.getInt();
  Matrix matrix = builder.getSubmatrix(computed.matrix, columnCount - 1, 0);
  matrix.columnStride = matrix.rowStride * -1;
  return {matrix, computed.rowCount - columnCount + 1, columnCount, computed.panelHeight};
}

} // namespace attnc::cpu
