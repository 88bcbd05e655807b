#include "passes/nvidia/distribute/ThreadBuilder.h"

using namespace mlir;

namespace attnc {

FragmentLayout::FragmentLayout(RankedTensorType tile, int warpCount)
    : rows(tile.getDimSize(0) == 1 ? 1 : tile.getDimSize(0) / (8 * warpCount)),
      columns(tile.getDimSize(1) == 1 ? 1 : tile.getDimSize(1) / 4) {}

IntValue FragmentLayout::getRow(IntValue index) const {
  if (rows == 1) return index.like(0);
  if (columns == 1) return index;
  return rows == 2 ? index / 2 % 2 : index / (2 * columns) * 2 + index / 2 % 2;
}

IntValue FragmentLayout::getColumn(IntValue index) const {
  if (columns == 1) return index.like(0);
  if (rows == 1) return index;
  return (rows == 2 ? index : index % (2 * columns)) / 4 * 2 + index % 2;
}

IntValue FragmentLayout::getRegisterIndex(IntValue row, IntValue column) const {
  if (rows == 1) return columns == 1 ? row.like(0) : column;
  if (columns == 1) return row;
  const IntValue indexInStrip = column / 2 * 4 + column % 2;
  return rows == 2 ? indexInStrip + row * 2 : indexInStrip + row / 2 * (2 * columns) + row % 2 * 2;
}

ThreadBuilder::ThreadBuilder(nv::LaunchOp launch, const Schedule& schedule)
    : IrBuilder(launch), warpCount(schedule.consumerWarpCount),
      isHopper(schedule.mmaKind == MmaKind::Wgmma) {
  launch.walk([&](Operation* op) {
    for (Value operand : op->getOperands())
      if (operand.hasOneUse() && operand.getParentBlock() == op->getBlock())
        singleUseValues.insert(operand);
  });
  setLoc(getUnknownLoc());
  setInsertionPointToStart(launch.getBody());
  index = (*this)(nv::ThreadOp::create(*this)).named("thread");
  lane = (index % kWarpSize).named("lane");
  // The broadcast tells ptxas that the value is warp-uniform, so that it uses uniform registers.
  warp = (*this)(ptx({"from_lane_0", "shfl.sync.idx.b32 $r, $0, 0, 31, -1;"},
                     Value(index / kWarpSize), getI32Type()))
             .named("warp");
  shared = (*this)(nv::SharedOp::create(*this)).named("shared");
}

IntValue ThreadBuilder::getTileRow(const FragmentLayout& fragment, IntValue row) {
  return fragment.rows == 1 ? i32(0) : warp * (8 * fragment.rows) + lane / 4 + row * 8;
}

IntValue ThreadBuilder::getTileColumn(const FragmentLayout& fragment, IntValue column) {
  return fragment.columns == 1 ? i32(0) : lane % 4 * 2 + (column / 2 * 8 + column % 2);
}

llvm::SaveAndRestore<IntValue> ThreadBuilder::rematerializeLaneId() {
  return {lane, (*this)(ptx({"lane_now", "mov.u32 $r, %%laneid;"}, {}, getI32Type()))};
}

Value ThreadBuilder::allocate(int size, Type element, const Twine& name) {
  return nv::AllocateOp::create(*this, named(name),
                                nv::RegistersType::get(getContext(), size, element));
}

Value ThreadBuilder::allocateTile(Value tile) {
  Type element = nv::getTileType(tile).getElementType();
  const int size = getFragmentLayout(tile).size();
  const StringRef name = nameOf(tile.getLoc(), "tile");
  const bool isPacked = element.isF16() || element.isBF16();
  return registersByValue[tile] = isPacked ? allocate(size / 2, getI32Type(), name + "_packed")
                                           : allocate(size, element, name);
}

void ThreadBuilder::assign(Value to, Value from) {
  if (to != from)
    buildUnrolledLoop(getRegisterCount(to), "n", [&](IntValue n) { set(to, n, get(from, n)); });
}

Value ThreadBuilder::copyRegisters(Value array, const Twine& name) {
  Value copy = allocate(getRegisterCount(array),
                        cast<nv::RegistersType>(array.getType()).getElementType(), name);
  assign(copy, array);
  return copy;
}

Value ThreadBuilder::getWritableRegisters(Value tile) {
  return singleUseValues.contains(tile)
             ? registersByValue[tile]
             : copyRegisters(registersByValue[tile], nameOf(tile.getLoc(), "tile"));
}

Value ThreadBuilder::get(Value array, Value registerIndex) {
  return nv::GetOp::create(*this, array, registerIndex);
}
void ThreadBuilder::set(Value array, Value registerIndex, Value value) {
  nv::SetOp::create(*this, array, registerIndex, value);
}

Value ThreadBuilder::slice(Value array, Value start, int size) {
  Type element = cast<nv::RegistersType>(array.getType()).getElementType();
  return nv::SliceOp::create(*this, nv::RegistersType::get(getContext(), size, element), array,
                             start);
}

void ThreadBuilder::buildUnrolledLoop(int count, StringRef name,
                                      function_ref<void(IntValue)> body) {
  if (count == 1) return body(i32(0));
  scf::ForOp forOp = loop(i32(0), i32(count), body);
  forOp.getInductionVar().setLoc(named(name));
  forOp->setAttr(nv::kUnrolled, getUnitAttr());
}

Value ThreadBuilder::ptx(const Instruction& instruction, ValueRange operands, Type result) {
  return nv::PtxOp::create(*this, result, instruction.name, instruction.text, operands,
                           instruction.writes, instruction.pure)
      .getResult();
}

Value ThreadBuilder::bitcast(Value value, Type to) {
  return createOrFold<arith::BitcastOp>(to, value);
}

Value ThreadBuilder::shuffleXor(Value value, int mask) {
  return ptx({value.getType().isF32() ? "exchange" : "exchange_bits",
              "shfl.sync.bfly.b32 $r, $0, $1, 31, -1;"},
             {value, i32(mask)}, value.getType());
}

Value ThreadBuilder::pack(Value low, Value high, Type element) {
  const std::string type = getPtxTypeName(element).str();
  return ptx({"pack_" + type, "cvt.rn." + type + "x2.f32 $r, $1, $0;", "", /*pure=*/true},
             {low, high}, getI32Type());
}

int getRegisterCount(Value array) { return cast<nv::RegistersType>(array.getType()).getSize(); }

StringRef getPtxTypeName(Type element) { return element.isBF16() ? "bf16" : "f16"; }

} // namespace attnc
