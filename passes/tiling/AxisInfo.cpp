#include "passes/tiling/AxisInfo.h"

using namespace mlir;

namespace attnc {

AxisInfo::AxisInfo(attn::ProgramOp program) : staticSizes(program.getFixed()) {
  for (auto contract : program.getOps<attn::ContractOp>())
    for (Value operand : contract.getOperands())
      for (char axis : attn::getAxes(operand).take_back(2)) tiledAxes.insert(axis);
  for (auto input : program.getOps<attn::InputOp>())
    if (const StringRef innerAxes = attn::getAxes(input).take_back(2);
        !innerAxes.empty() && getStaticSize(innerAxes.back()))
      tiledAxes.insert_range(innerAxes);
  if (DictionaryAttr capturedTensors = program.getTablesAttr())
    for (NamedAttribute captured : capturedTensors)
      tiledAxes.insert(captured.getName().getValue().front());
  for (NamedAttribute size : staticSizes) tiledAxes.insert(size.getName().getValue().front());
}

int64_t AxisInfo::getStaticSize(char axis) const {
  auto size = staticSizes.getAs<IntegerAttr>(StringRef(&axis, 1));
  return size ? size.getInt() : 0;
}

std::string AxisInfo::filterTiledAxes(StringRef axes) const {
  std::string filtered;
  llvm::copy_if(axes, std::back_inserter(filtered), [&](char axis) { return isTiled(axis); });
  return filtered;
}

std::string AxisInfo::filterDynamicAxes(StringRef axes) const {
  std::string filtered;
  llvm::copy_if(axes, std::back_inserter(filtered),
                [&](char axis) { return !getStaticSize(axis); });
  return filtered;
}

char AxisInfo::getRowAxis(Value tensor) const {
  return filterDynamicAxes(filterTiledAxes(attn::getAxes(tensor)))[0];
}

SmallVector<Operation*> findSourceReductions(Value tensor) {
  Operation* op = tensor.getDefiningOp();
  if (isa<attn::ContractOp, attn::ReduceOp>(op)) return {op};
  SmallVector<Operation*> reductions;
  if (isa<attn::MapOp>(op))
    for (Value input : op->getOperands())
      llvm::append_range(reductions, findSourceReductions(input));
  return reductions;
}

} // namespace attnc
