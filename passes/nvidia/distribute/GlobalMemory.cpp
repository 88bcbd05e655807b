// Loads and stores between a fragment's registers and global memory.

#include "passes/nvidia/distribute/Lowerings.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;

namespace attnc {

GlobalTileAccess::GlobalTileAccess(ThreadBuilder& thread, Value source, ValueRange indices,
                                   ValueRange pages, Value firstLoadedRow)
    : thread(thread), view(source.getDefiningOp<tile::ViewOp>()),
      elementBytes(view.getType().getElementType().getIntOrFloatBitWidth() / 8), pages(pages),
      firstRow(thread(indices[indices.size() - 2])) {
  IntValue offset = thread.i64(0);
  for (auto [dim, index, stride] : llvm::enumerate(indices, view.getStrides()))
    if (pages.empty() || dim != indices.size() - 2)
      offset = offset + thread(index).toI64() * thread(stride);
  origin = (thread(view.getBase()) + offset * elementBytes).named(nameOf(view.getLoc()) + "_tile");
  auto getFromEnd = [&](ValueRange values, int fromEnd) { return thread(values.end()[-fromEnd]); };
  rowBytes = getFromEnd(view.getStrides(), 2) * elementBytes;
  columnBytes = getFromEnd(view.getStrides(), 1) * elementBytes;
  rows = (pages.empty() ? getFromEnd(view.getSizes(), 2) : thread(pages[1])) - firstRow;
  columns = getFromEnd(view.getSizes(), 1) - getFromEnd(indices, 1);
  if (firstLoadedRow) skippedRows = thread(firstLoadedRow) - firstRow;
}

PagedRow GlobalTileAccess::lookUpRow(IntValue row) const {
  tile::ViewOp op = view;
  return lookUpPagedRow(thread, op.getSizes(), pages[0], thread(pages[1]), firstRow + row);
}

IntValue GlobalTileAccess::getAddress(IntValue row, IntValue column) const {
  IntValue start = origin;
  if (!pages.empty()) {
    tile::ViewOp op = view;
    const PagedRow paged = lookUpRow(row);
    start = start + paged.page.toI64() * thread(op.getStrides()[0]) * elementBytes;
    row = paged.row;
  }
  return start + row.toI64() * rowBytes + column.toI64() * columnBytes;
}

IntValue GlobalTileAccess::hasRow(IntValue row) const {
  return skippedRows ? (row < rows) & (*skippedRows - 1 < row) : row < rows;
}

IntValue GlobalTileAccess::isOnInvalidPage(IntValue row) const {
  return hasRow(row) & (lookUpRow(row).isPageValid ^ -1);
}

IntValue GlobalTileAccess::getValidColumnCount(IntValue row) const {
  return hasRow(row).select(columns, thread.i32(0));
}

bool GlobalTileAccess::canVectorize(int length) const {
  tile::ViewOp op = view;
  const auto size = getConstantIntValue(op.getSizes().back());
  return op.getAligned() && size && *size % length == 0;
}

Value GlobalTileAccess::read(IntValue row, IntValue column, int count) const {
  const std::string bits = std::to_string(8 * elementBytes * count);
  const Instruction load{"load_u" + bits + "_if_below",
                         "{ .reg .pred p; setp.lt.s32 p, $1, $2; mov.b32 $r, 0; @p ld.global.nc.u" +
                             bits + " $r, [$0]; }"};
  auto loadIfBelow = [&](IntValue limit) {
    return thread(thread.ptx(load, {getAddress(row, column), column, limit}, thread.getI32Type()));
  };
  if (pages.empty()) return loadIfBelow(getValidColumnCount(row));
  const IntValue isInvalid = isOnInvalidPage(row);
  return isInvalid.select(thread.i32(kNanBits),
                          loadIfBelow(isInvalid.select(thread.i32(0), getValidColumnCount(row))));
}

Value decodeElement(ThreadBuilder& thread, Value bits, Type storedType, Type resultType) {
  if (storedType.isF16())
    return thread.ptx({"widen_f16",
                       "{ .reg .b16 low, high; mov.b32 {low, high}, $0; cvt.f32.f16 $r, low; }", "",
                       /*pure=*/true},
                      bits, resultType);
  if (storedType.isBF16()) bits = arith::ShLIOp::create(thread, bits, thread.i32(16));
  if (resultType.getIntOrFloatBitWidth() < 32)
    return arith::TruncIOp::create(thread, resultType, bits);
  return thread.bitcast(bits, resultType);
}

namespace {

/// Returns the global address of register `index`, as the lane's base address plus warp-uniform
/// offsets. Otherwise the compiler keeps a separate offset register for each element.
IntValue getElementAddress(const GlobalTileAccess& access, const FragmentLayout& fragment,
                           IntValue index) {
  ThreadBuilder& thread = access.thread;
  const IntValue zero = thread.i32(0), column = fragment.getColumn(index);
  return access.getAddress(thread.getTileRow(fragment, zero),
                           thread.getTileColumn(fragment, zero)) +
         (fragment.getRow(index) * 8).toI64() * access.rowBytes +
         (column / 2 * 8 + column % 2).toI64() * access.columnBytes;
}

/// Executes the store or reduction `opcode` on each in-bounds element.
void writeInBounds(ThreadBuilder& thread, const GlobalTileAccess& access,
                   const FragmentLayout& fragment, const std::string& name,
                   const std::string& opcode, function_ref<Value(IntValue)> element) {
  const Instruction write{name + "_if_below",
                          "{ .reg .pred p; setp.lt.s32 p, $2, $3; @p " + opcode + " [$0], $1; }"};
  thread.buildUnrolledLoop(fragment.size(), "n", [&](IntValue n) {
    const IntValue row = thread.getTileRow(fragment, fragment.getRow(n));
    const IntValue column = thread.getTileColumn(fragment, fragment.getColumn(n));
    thread.ptx(write, {getElementAddress(access, fragment, n), element(n), column,
                       access.getValidColumnCount(row)});
  });
}

void storeElements(ThreadBuilder& thread, const GlobalTileAccess& access,
                   const FragmentLayout& fragment, Value values) {
  Type storedType = tile::ViewOp(access.view).getType().getElementType();
  const std::string bits = std::to_string(8 * access.elementBytes);
  writeInBounds(thread, access, fragment, "store_u" + bits, "st.global.u" + bits, [&](IntValue n) {
    Value value = thread.get(values, n);
    return access.elementBytes == 2 ? thread.pack(value, value, storedType)
                                    : thread.bitcast(value, thread.getI32Type());
  });
}

/// Transposes across a group of lanes: lane t sends word i to lane i, and receives that lane's word
/// t.
void transposeWords(ThreadBuilder& thread, MutableArrayRef<Value> words) {
  for (unsigned bit = 1; bit < words.size(); bit *= 2) {
    const IntValue isLow = (thread.lane & bit).equals(0);
    for (unsigned low = 0; low < words.size(); ++low) {
      if (low & bit) continue;
      const IntValue first = thread(words[low]), second = thread(words[low | bit]);
      const IntValue received = thread(thread.shuffleXor(isLow.select(second, first), bit));
      words[low] = isLow.select(first, received);
      words[low | bit] = isLow.select(received, second);
    }
  }
}

/// A lane has only two adjacent columns of each 8-column block. For 16-bit elements, `blockCount`
/// lanes transpose so that each has a longer vector of one block, and stores fill whole 32-byte
/// sectors.
void storeVectors(ThreadBuilder& thread, const GlobalTileAccess& access,
                  const FragmentLayout& fragment, Value values, int blockCount) {
  Type storedType = tile::ViewOp(access.view).getType().getElementType();
  thread.buildUnrolledLoop(fragment.rows, "row", [&](IntValue localRow) {
    const IntValue row = thread.getTileRow(fragment, localRow);
    thread.buildUnrolledLoop(fragment.columns / (2 * blockCount), "run", [&](IntValue vectorIndex) {
      SmallVector<Value> words;
      for (int block = 0; block < blockCount; ++block) {
        const IntValue first =
            fragment.getRegisterIndex(localRow, (vectorIndex * blockCount + block) * 2);
        Value low = thread.get(values, first), high = thread.get(values, first + 1);
        if (storedType.isF32())
          for (Value value : {low, high})
            words.push_back(thread.bitcast(value, thread.getI32Type()));
        else
          words.push_back(thread.pack(low, high, storedType));
      }
      if (blockCount > 1) transposeWords(thread, words);
      const IntValue column = thread.lane % blockCount * 8 +
                              thread.lane % 4 / blockCount * (2 * blockCount) +
                              vectorIndex * (8 * blockCount);
      words.insert(words.begin(), access.getAddress(row, column));
      thread.when(column < access.getValidColumnCount(row), [&] {
        thread.ptx(words.size() == 3
                       ? Instruction{"store_8_bytes", "st.global.v2.b32 [$0], {$1, $2};"}
                       : Instruction{"store_16_bytes", "st.global.v4.b32 [$0], {$1, $2, $3, $4};"},
                   words);
      });
    });
  });
}

} // namespace

void lower(ThreadBuilder& thread, tile::LoadOp load) {
  const GlobalTileAccess access(thread, load.getView(), load.getIndices(), load.getPages(),
                                load.getFirstRow());
  const FragmentLayout fragment = thread.getFragmentLayout(load);
  Value result = thread.allocateTile(load);
  // A lane's two adjacent 16-bit elements can be loaded as one word.
  const int vectorLength =
      access.elementBytes == 2 && fragment.columns > 1 && access.canVectorize(2) ? 2 : 1;
  thread.buildUnrolledLoop(fragment.size() / vectorLength, "n", [&](IntValue n) {
    const IntValue first = n * vectorLength;
    const IntValue bits = thread(
        access.read(thread.getTileRow(fragment, fragment.getRow(first)),
                    thread.getTileColumn(fragment, fragment.getColumn(first)), vectorLength));
    for (int half = 0; half < vectorLength; ++half)
      thread.set(result, first + half,
                 decodeElement(thread, bits / (1 << 16 * half),
                               load.getView().getType().getElementType(), tile::elementOf(load)));
  });
}

void legalizeFloat16Load(ThreadBuilder& thread, tile::LoadScalarOp op) {
  Type storedType = op.getStored();
  if (!storedType.isF16() && !storedType.isBF16()) return;
  OpBuilder::InsertionGuard guard(thread);
  thread.setInsertionPoint(op);
  Value bits = tile::LoadScalarOp::create(thread, thread.getI32Type(), op.getBase(), op.getOffset(),
                                          thread.getI16Type());
  op.replaceAllUsesWith(decodeElement(thread, bits, storedType, op.getType()));
  op.erase();
}

void lower(ThreadBuilder& thread, tile::ScatterAddOp scatter) {
  const FragmentLayout fragment = thread.getFragmentLayout(scatter.getValue());
  // A row or column vector is replicated across threads, and only the first replica adds it.
  IntValue replicaIndex = thread.i32(0);
  if (fragment.rows == 1) replicaIndex = thread.index / 4;
  if (fragment.columns == 1) replicaIndex = replicaIndex + thread.index % 4;
  thread.when(replicaIndex.equals(0), [&] {
    thread.buildUnrolledLoop(fragment.size(), "n", [&](IntValue n) {
      const IntValue offset = thread(thread.get(thread.registersByValue[scatter.getOffsets()], n));
      thread.ptx(
          {"add_unless_zero",
           "{ .reg .pred p; setp.neu.f32 p, $1, 0f00000000; @p red.global.add.f32 [$0], $1; }"},
          {thread(scatter.getBase()) + offset.toI64() * sizeof(float),
           thread.get(thread.registersByValue[scatter.getValue()], n)});
    });
  });
}

void lower(ThreadBuilder& thread, tile::StoreOp store) {
  GlobalTileAccess access(thread, store.getView(), store.getIndices());
  const FragmentLayout fragment = thread.getFragmentLayout(store.getValue());
  Value values = thread.registersByValue[store.getValue()];
  const int blockCount = access.elementBytes == 4 ? 1 : fragment.columns % 8 == 0 ? 4 : 2;
  const bool isVectorizable = access.canVectorize(2 * blockCount) && fragment.rows > 1 &&
                              fragment.columns % (2 * blockCount) == 0;
  if (isVectorizable)
    storeVectors(thread, access, fragment, values, blockCount);
  else
    storeElements(thread, access, fragment, values);
}

void lower(ThreadBuilder& thread, tile::AccumulateOp accumulate) {
  const auto lane = thread.rematerializeLaneId();
  GlobalTileAccess access(thread, accumulate.getView(), accumulate.getIndices());
  Value tile = accumulate.getValue(), values = thread.registersByValue[tile];
  const FragmentLayout fragment = thread.getFragmentLayout(tile);
  const Instruction addScalar{"add_to_global", "red.global.add.f32 [$0], $1;"};
  const IntValue isInBounds = (thread.i32(tile::getRowCount(tile) - 1) < access.rows) &
                              (thread.i32(tile::getColumnCount(tile) - 1) < access.columns);
  auto addUnpredicated = [&] {
    thread.buildUnrolledLoop(fragment.size() / 2, "pair", [&](IntValue pair) {
      const IntValue address = getElementAddress(access, fragment, pair * 2);
      Value first = thread.get(values, pair * 2), second = thread.get(values, pair * 2 + 1);
      if (thread.isHopper && access.view.getAligned()) {
        thread.ptx({"add_pair_to_global", "red.global.add.v2.f32 [$0], {$1, $2};"},
                   {address, first, second});
      } else {
        thread.ptx(addScalar, {address, first});
        thread.ptx(addScalar, {address + access.columnBytes, second});
      }
    });
  };
  thread.when(isInBounds, addUnpredicated, [&] {
    writeInBounds(thread, access, fragment, "add_to_global", "red.global.add.f32",
                  [&](IntValue n) { return thread.get(values, n); });
  });
}

} // namespace attnc
