#include "passes/tiling/KernelArguments.h"

#include "passes/utils/Workspace.h"

using namespace mlir;

namespace attnc {
namespace {

int64_t getByteWidth(Type element) { return element.getIntOrFloatBitWidth() / 8; }

} // namespace

bool needsOffsetsCheck(attn::ProgramOp program, const Schedule& schedule) {
  return schedule.mmaKind != MmaKind::Vector &&
         llvm::any_of(program.getOps<attn::RaggedOp>(),
                      [](attn::RaggedOp op) { return op.getOffsets().has_value(); });
}

KernelArguments::KernelArguments(IrBuilder& builder, attn::ProgramOp program, const AxisInfo& axes,
                                 const Schedule& schedule)
    : builder(builder), axes(axes), kernel(builder.getBlock()),
      raggedOps(program.getOps<attn::RaggedOp>()),
      skipPrefixOps(program.getOps<attn::SkipPrefixOp>()) {
  declareSizes(program);
  for (Operation& op : *program.getBody()) {
    if (auto scalar = dyn_cast<attn::ParameterOp>(op)) {
      Value value = createParameter(scalar.getKey(), scalar.getType());
      if (scalar.getIndirect()) value = fetch(builder, value, builder.i32(0), scalar.getType());
      scalars.map(scalar.getResult(), value);
    } else if (!isa<attn::AttnDialect>(op.getDialect())) {
      builder.clone(op, scalars);
    }
  }
  allocateTemporaries(program);
  if (needsOffsetsCheck(program, schedule))
    offsetsFlagAddress = reserve(builder, builder.i64(sizeof(int32_t)));
}

void KernelArguments::declareSizes(attn::ProgramOp program) {
  if (DictionaryAttr capturedTensors = program.getTablesAttr()) {
    IntValue elementCount = builder.i64(1);
    for (NamedAttribute captured : capturedTensors) {
      Value size =
          createParameter(cast<StringAttr>(captured.getValue()).getValue(), builder.getI32Type());
      sizes[captured.getName().getValue().front()] = size;
      elementCount = elementCount.max(builder(size).toI64());
    }
    // Each partition has a copy of a captured tensor's gradient. The partition count is independent
    // of the thread count, so that the results are too.
    constexpr int64_t kMaxPartitions = 16, kMaxElements = 1 << 22;
    sizes[kPartitionAxis] =
        (builder.i64(kMaxElements) / elementCount).min(kMaxPartitions).max(1).toI32();
  }
  std::string usedAxes;
  for (attn::RaggedOp op : raggedOps) usedAxes += ("b" + op.getAxis()).str();
  for (Operation& op : *program.getBody())
    for (Type result : op.getResultTypes())
      if (auto tensor = dyn_cast<attn::TensorType>(result)) usedAxes += tensor.getAxes();
  for (char axis : usedAxes)
    if (!sizes.contains(axis))
      sizes[axis] = axes.getStaticSize(axis)
                        ? builder.i32(axes.getStaticSize(axis))
                        : createParameter("size." + Twine(axis), builder.getI32Type());
}

Value KernelArguments::createParameter(const Twine& key, Type type) {
  return tile::ParameterOp::create(builder, builder.named(key), type, key.str());
}

void KernelArguments::insertBeforeGrid() { builder.setInsertionPoint(&kernel->back()); }

IntValue KernelArguments::getI64Parameter(const Twine& key) {
  OpBuilder::InsertionGuard guard(builder);
  insertBeforeGrid();
  return builder(createParameter(key, builder.getI64Type()));
}

IntValue KernelArguments::getSliceAddress(const Storage& temporary, IntValue index) {
  const MemoryLayout layout = temporaries.lookup(temporary.key);
  return builder(layout.base) +
         index.toI64() * builder(layout.strides[0]) * getByteWidth(temporary.element);
}

attn::RaggedOp KernelArguments::findRaggedOp(char axis) const {
  for (attn::RaggedOp op : raggedOps)
    if (op.getAxis()[0] == axis) return op;
  return nullptr;
}

attn::SkipPrefixOp KernelArguments::findSkipPrefix(char axis) const {
  for (attn::SkipPrefixOp op : skipPrefixOps)
    if (op.getAxis()[0] == axis) return op;
  return nullptr;
}

char KernelArguments::getPackedAxis(StringRef tensorAxes) const {
  for (attn::RaggedOp op : raggedOps)
    if (op.getOffsets() && tensorAxes.contains('b') && tensorAxes.contains(op.getAxis()))
      return op.getAxis()[0];
  return 0;
}

/// Allocates temporaries consecutively in the workspace, dense except that rows are padded to 16
/// bytes.
void KernelArguments::allocateTemporaries(attn::ProgramOp program) {
  for (auto output : program.getOps<attn::OutputOp>()) {
    if (!output.getTemporary() || temporaries.contains(output.getKey())) continue;
    MemoryLayout& layout = temporaries[output.getKey()];
    const StringRef tensorAxes = attn::getAxes(output.getValue());
    const int64_t elementBytes = getByteWidth(output.getStored()), alignment = 16 / elementBytes;
    IntValue elementCount = builder.i64(1);
    for (char axis : llvm::reverse(tensorAxes)) {
      layout.strides.insert(layout.strides.begin(), elementCount);
      if (axis != 'b' || !getPackedAxis(tensorAxes))
        elementCount = elementCount * getSize(axis).toI64();
      if (layout.strides.size() == 1) elementCount = elementCount.ceilDiv(alignment) * alignment;
    }
    layout.base = reserve(builder, elementCount * elementBytes);
  }
}

Value KernelArguments::buildView(const Storage& storage, Orientation orientation,
                                 char clippedAxis) {
  OpBuilder::InsertionGuard guard(builder);
  insertBeforeGrid();
  MemoryLayout layout = temporaries.lookup(storage.key);
  if (!storage.temporary) {
    layout = {getI64Parameter(storage.key)};
    for (char axis : storage.axes)
      layout.strides.push_back(axis == storage.axes.back() && storage.contiguous
                                   ? builder.i64(1)
                                   : getI64Parameter(storage.key + "." + Twine(axis)));
  }

  SmallVector<Value> extents, strides;
  auto addDim = [&](char axis, int extraSize = 0) {
    extents.push_back(axis ? getSize(axis) + extraSize : builder.i32(1));
    strides.push_back(axis ? layout.strides[storage.axes.find(axis)] : builder.i64(0));
  };
  for (char axis : storage.axes)
    if (!axes.isTiled(axis) && (axis != 'b' || !getPackedAxis(storage.axes))) addDim(axis);
  if (clippedAxis) {
    addDim(clippedAxis, 1);
    layout.base = builder(layout.base) - getSize(clippedAxis).toI64() * builder(strides.back()) *
                                             getByteWidth(storage.element);
  }
  for (char axis : orientation) addDim(axis);
  const bool aligned =
      storage.aligned && storage.axes.ends_with(orientation[1]) && clippedAxis != orientation[1];
  const bool alignedTransposed =
      storage.aligned && !clippedAxis && orientation[1] && storage.axes.ends_with(orientation[0]);
  return tile::ViewOp::create(builder, builder.named(storage.key),
                              tile::ViewType::get(builder.getContext(), storage.element),
                              layout.base, extents, strides, aligned, alignedTransposed);
}

Value KernelArguments::buildPagedView(const Storage& storage, Orientation orientation,
                                      int pageSize) {
  auto viewOp = buildView(storage, orientation).getDefiningOp<tile::ViewOp>();
  OpBuilder::InsertionGuard guard(builder);
  builder.setInsertionPoint(viewOp);
  MutableOperandRange extents = viewOp.getSizesMutable();
  extents[0].set(createParameter("pages", builder.getI32Type()));
  extents[extents.size() - 2].set(builder.i32(pageSize));
  return viewOp;
}

} // namespace attnc
