// Assigns each output to a kernel, and materializes the values that pass between kernels.
//
// Outputs with the same axes share a kernel, and therefore its score tiles. A reduction that is
// reused is stored in the workspace. For the backward pass, with | between kernels, that gives
//
//     delta, d_q | d_v, d_k
//
// The five matmuls have no parallel axis in common, so two of them are computed twice. Unless the
// schedule keeps the kernels separate, the kernel that is parallel over keys accumulates d_q
// instead:
//
//     delta, acc = 0 | d_v, d_k, acc += partial | d_q = acc * scale
//
// The accumulator aliases d_q if d_q is stored in the accumulator's data type.

#include "passes/tiling/AxisInfo.h"
#include "passes/utils/Builder.h"
#include "passes/utils/Passes.h"

using namespace mlir;

namespace attnc {
namespace {

using attn::getAxes;

/// Storage for a value between kernels: the workspace, or an output that is overwritten later.
struct Memory {
  std::string key;
  bool contiguous = true, aligned = true, temporary = true;
};

attn::OutputOp createOutput(IrBuilder& builder, const Memory& destination, Value value,
                            bool accumulate = false) {
  return attn::OutputOp::create(builder, builder.named(destination.key), value, destination.key,
                                attn::elementOf(value), destination.contiguous, destination.aligned,
                                destination.temporary, accumulate);
}

Value createInput(IrBuilder& builder, const Memory& source, Type type) {
  return attn::InputOp::create(builder, builder.named(source.key), type, source.key,
                               cast<attn::TensorType>(type).getElementType(), source.contiguous,
                               source.aligned, source.temporary);
}

/// Splits `reduce` so that score tiles are first reduced along one of their own axes. The partial
/// result is linear in the sequence lengths, and is computed in parallel over all other axes.
void splitReduction(attn::ReduceOp reduce, const AxisInfo& axes) {
  const StringRef source = getAxes(reduce.getValue());
  const std::string reducedAxes = attn::getReductionAxes(reduce),
                    tiledAxes = axes.filterTiledAxes(reducedAxes);
  if (axes.filterTiledAxes(source).size() < 2 || tiledAxes.empty() || reducedAxes.size() == 1)
    return;
  IrBuilder builder(reduce);
  Type partialType = attn::makeTensorType(attn::without(source, StringRef(tiledAxes).take_back()),
                                          attn::elementOf(reduce));
  reduce.getValueMutable().set(attn::ReduceOp::create(builder, partialType, reduce.getValue()));
}

void materializeIfReused(attn::ReduceOp reduce, int id, const AxisInfo& axes) {
  Value value = reduce;
  while (value.hasOneUse() && isa<attn::MapOp>(*value.user_begin()) &&
         value.user_begin()->getResult(0).getType() == value.getType())
    value = value.user_begin()->getResult(0);
  if (llvm::all_of(value.getUsers(), llvm::IsaPred<attn::OutputOp>)) return;
  // A scatter consumes score tiles directly, since storing them would take quadratic memory.
  if (axes.filterTiledAxes(getAxes(value)).size() == 2) return;
  IrBuilder builder(value.getDefiningOp()->getNextNode());
  const Memory buffer{(nameOf(value.getLoc(), "sum") + "." + Twine(id)).str()};
  Operation* output = createOutput(builder, buffer, value);
  value.replaceAllUsesExcept(createInput(builder, buffer, value.getType()), output);
}

/// Accumulates `value` into the zero-initialized `accumulator`. Other users of `value` get the
/// total, transformed by `finalize`.
void accumulateFromZero(Value value, const Memory& accumulator,
                        function_ref<Value(IrBuilder&, Value)> finalize) {
  IrBuilder builder(&value.getParentBlock()->front());
  createOutput(builder, accumulator,
               buildZeroTensor(builder, builder.named("zeros"), value.getType()));
  builder.setInsertionPointAfterValue(value);
  attn::OutputOp accumulateOp = createOutput(builder, accumulator, value, /*accumulate=*/true);
  value.replaceAllUsesExcept(finalize(builder, createInput(builder, accumulator, value.getType())),
                             accumulateOp);
}

/// A GPU adds atomically. The CPU adds in a fixed order, to one copy per partition.
void scatterIntoWorkspace(attn::ScatterAddOp scatter, int id, const Schedule& schedule) {
  const attn::TensorType resultType = scatter.getType();
  const bool isPartitioned = schedule.mmaKind == MmaKind::Vector;
  if (isPartitioned)
    scatter.getResult().setType(attn::makeTensorType(kPartitionAxis + resultType.getAxes().str(),
                                                     resultType.getElementType()));
  const std::string key = (nameOf(scatter.getLoc(), "sum") + ".part" + Twine(id)).str();
  accumulateFromZero(scatter, {key}, [&](IrBuilder& builder, Value reductions) -> Value {
    return isPartitioned ? attn::ReduceOp::create(builder, scatter.getLoc(), resultType, reductions)
                         : reductions;
  });
}

/// Returns the only contraction from which maps compute `output`, or null.
attn::ContractOp findSourceMatmul(attn::OutputOp output) {
  const auto reductions = findSourceReductions(output.getValue());
  return reductions.size() == 1 ? dyn_cast<attn::ContractOp>(reductions[0]) : nullptr;
}

/// Makes the kernel of `owner` accumulate `output`, if `output` reduces over `owner`'s row axis.
void accumulateIn(attn::OutputOp owner, attn::OutputOp output, const AxisInfo& axes,
                  const Schedule& schedule) {
  attn::ContractOp matmul = findSourceMatmul(output);
  if (!matmul || !findSourceMatmul(owner) || matmul == output.getValue().getDefiningOp() ||
      attn::getReductionAxes(matmul) != std::string(1, axes.getRowAxis(owner.getValue())))
    return;
  // Tile rows are distributed over warps, so transpose the accumulator if blockN != blockM.
  std::string order = getAxes(matmul).str();
  if (schedule.mmaKind != MmaKind::Vector && schedule.blockN != schedule.blockM)
    std::swap(order.end()[-1], order.end()[-2]);
  Type type = attn::makeTensorType(order, attn::elementOf(matmul));
  matmul.getResult().setType(cast<attn::TensorType>(type));

  Memory accumulator{output.getKey().str() + ".sum"};
  if (output.getValue().getType() == type && output.getStored() == attn::elementOf(matmul))
    accumulator = {output.getKey().str(), output.getContiguous(), output.getAligned(),
                   /*temporary=*/false};
  accumulateFromZero(matmul, accumulator, [](IrBuilder&, Value total) { return total; });
}

struct KernelGroup {
  std::string gridAxes; ///< The dynamic axes of its outputs.
  bool hasMatmul = false;
  bool isScatter = false; ///< One scatter output; the grid covers the scattered values.
};

void assignKernels(attn::ProgramOp program, const AxisInfo& axes, const Schedule& schedule) {
  SmallVector<KernelGroup> groups;
  llvm::StringMap<size_t> firstReader; // The earliest kernel that can read each output.
  // Kernels run in creation order, so assign the outputs that other kernels read first.
  auto outputs = collect<attn::OutputOp>(program);
  stableMoveToEnd(MutableArrayRef(outputs), [](attn::OutputOp output) {
    return !output.getTemporary() || output.getAccumulate();
  });
  for (attn::OutputOp output : outputs) {
    size_t kernel = 0;
    for (Operation* op : collectBackwardSlice(output.getValue(), program.getBody()))
      if (auto input = dyn_cast<attn::InputOp>(op))
        kernel = std::max(kernel, firstReader.lookup(input.getKey()));

    const bool isScatter = output.getValue().getDefiningOp<attn::ScatterAddOp>();
    const KernelGroup required{axes.filterDynamicAxes(getAxes(output.getValue())),
                               bool(findSourceMatmul(output)), isScatter};
    auto isCompatible = [&](const KernelGroup& group) {
      if (isScatter || group.isScatter) return false;
      if (output.getAccumulate())
        return group.hasMatmul && StringRef(group.gridAxes)
                                      .ends_with(attn::getReductionAxes(findSourceMatmul(output)));
      return group.gridAxes == required.gridAxes &&
             (schedule.fuseDkDv || !group.hasMatmul || !required.hasMatmul);
    };
    while (kernel < groups.size() && !isCompatible(groups[kernel])) ++kernel;
    if (kernel == groups.size()) groups.push_back(required);
    groups[kernel].hasMatmul |= required.hasMatmul;
    output.setKernel(kernel);
    // A kernel can read its own outputs, unless other work tiles accumulate into them.
    firstReader[output.getKey()] = kernel + output.getAccumulate();
  }
}

} // namespace

LogicalResult partitionKernels(ModuleOp module, const Schedule& schedule) {
  for (auto program : collect<attn::ProgramOp>(module)) {
    const AxisInfo axes(program);
    for (auto reduce : collect<attn::ReduceOp>(program)) splitReduction(reduce, axes);
    for (auto [id, reduce] : llvm::enumerate(collect<attn::ReduceOp>(program)))
      materializeIfReused(reduce, id, axes);
    for (auto [id, scatter] : llvm::enumerate(collect<attn::ScatterAddOp>(program)))
      scatterIntoWorkspace(scatter, id, schedule);
    if (schedule.dqReduction != DqReduction::Separate) {
      const auto outputs = collect<attn::OutputOp>(program);
      for (auto [index, owner] : llvm::enumerate(outputs))
        for (attn::OutputOp later : ArrayRef(outputs).drop_front(index + 1))
          accumulateIn(owner, later, axes, schedule);
    }
    assignKernels(program, axes, schedule);
  }
  return success();
}

} // namespace attnc
