#include "passes/cpu/VectorEmitter.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"

using namespace mlir;

namespace attnc::cpu {
namespace {

int64_t getLaneCount(Value vector) { return cast<VectorType>(vector.getType()).getNumElements(); }

} // namespace

Type getStorageType(Type type) {
  Type element = getElementTypeOrSelf(type);
  if (getByteWidth(element) > 2) return type;
  return replaceElementType(type, IntegerType::get(type.getContext(), 8 * getByteWidth(element)));
}

Type replaceElementType(Type type, Type element) {
  auto vector = dyn_cast<VectorType>(type);
  return vector ? vector.clone(element) : element;
}

Value buildConstant(IrBuilder& builder, Type type, double value) {
  Type element = getElementTypeOrSelf(type);
  TypedAttr scalar = isa<FloatType>(element)
                         ? TypedAttr(builder.getFloatAttr(element, value))
                         : TypedAttr(builder.getIntegerAttr(element, static_cast<int64_t>(value)));
  auto vector = dyn_cast<VectorType>(type);
  return arith::ConstantOp::create(builder,
                                   vector ? DenseElementsAttr::get(vector, scalar) : scalar);
}

Value buildMax(IrBuilder& builder, Value a, Value b) {
  return arith::SelectOp::create(
      builder, arith::CmpFOp::create(builder, arith::CmpFPredicate::OGT, a, b), a, b);
}

Matrix Matrix::transposed() const {
  Matrix result = *this;
  std::swap(result.rowStride, result.columnStride);
  if (indirection != Indirection::None)
    result.indirection =
        indirection == Indirection::Rows ? Indirection::Columns : Indirection::Rows;
  return result;
}

VectorType VectorEmitter::getVectorType(Type element) const {
  return VectorType::get({laneCount}, element);
}

Value VectorEmitter::splat(Value scalar) {
  return createOrFold<vector::BroadcastOp>(getVectorType(scalar.getType()), scalar);
}

Value VectorEmitter::buildLaneIndices() {
  return arith::ConstantOp::create(
      *this, getI32VectorAttr(llvm::to_vector(llvm::seq(static_cast<int32_t>(laneCount)))));
}

Value VectorEmitter::shuffle(Value a, Value b, int64_t count,
                             function_ref<int64_t(int64_t)> source) {
  return vector::ShuffleOp::create(*this, a, b, llvm::map_to_vector(llvm::seq(count), source));
}

Value VectorEmitter::keepLanes(Value vector, int64_t count, Value filler) {
  if (count == laneCount) return vector;
  const int64_t fillerIndex = getLaneCount(vector);
  return shuffle(vector, filler, laneCount, [&](int64_t i) { return i < count ? i : fillerIndex; });
}

Value VectorEmitter::packPairs(Value low, Value high) {
  Type bits = getVectorType(getI16Type());
  Value interleavedPairs =
      shuffle(createOrFold<arith::BitcastOp>(bits, low), createOrFold<arith::BitcastOp>(bits, high),
              2 * laneCount, [&](int64_t i) { return i / 2 + i % 2 * laneCount; });
  return vector::BitCastOp::create(*this, getVectorType(getI32Type()), interleavedPairs);
}

Value VectorEmitter::convert(Value value, Type element) {
  Type sourceType = getElementTypeOrSelf(value);
  if (sourceType == element) return value;
  // Instructions convert only to and from f32.
  if (!sourceType.isF32() && !element.isF32())
    return convert(convert(value, getF32Type()), element);
  Type type = replaceElementType(value.getType(), element);
  if (getByteWidth(element) > getByteWidth(sourceType))
    return arith::ExtFOp::create(*this, type, value);
  return arith::TruncFOp::create(*this, type, value);
}

IntValue VectorEmitter::isAnyBitSet(ValueRange vectors) {
  Type bits =
      getVectorType(getIntegerType(getElementTypeOrSelf(vectors[0]).getIntOrFloatBitWidth()));
  Value zero = buildConstant(*this, bits, 0), combined = zero;
  for (Value vector : vectors)
    combined = createOrFold<arith::OrIOp>(createOrFold<arith::BitcastOp>(bits, vector), combined);
  Value isSet = createOrFold<arith::CmpIOp>(arith::CmpIPredicate::ne, combined, zero);
  return (*this)(vector::ReductionOp::create(*this, vector::CombiningKind::OR, isSet));
}

/// With groups of `distance` lanes: (a0 a1 a2 a3), (b0 b1 b2 b3) -> (a0 b0 a2 b2), (a1 b1 a3 b3).
std::pair<Value, Value> VectorEmitter::exchange(Value a, Value b, int64_t distance) {
  const auto even = [&](int64_t i) { return i & distance ? laneCount + i - distance : i; };
  return {shuffle(a, b, laneCount, even),
          shuffle(a, b, laneCount, [&](int64_t i) { return even(i) + distance; })};
}

Vectors VectorEmitter::transpose(Vectors vectors) {
  // Interleaving is one instruction only within 128 bits, so blocks of that width are transposed by
  // interleaving, and then whole blocks are exchanged.
  const int64_t blockSize =
      std::min(laneCount, 16 / getByteWidth(getElementTypeOrSelf(vectors[0])));
  for (int64_t interleaved = 1; interleaved < blockSize; interleaved *= 2) {
    const Vectors previous = vectors;
    for (int64_t row = 0; row < laneCount; ++row) {
      const int64_t first = row / blockSize * blockSize + row % blockSize / 2;
      vectors[row] =
          shuffle(previous[first], previous[first + blockSize / 2], laneCount, [&](int64_t i) {
            return i % 2 * laneCount + i / blockSize * blockSize + row % 2 * (blockSize / 2) +
                   i % blockSize / 2;
          });
    }
  }
  for (int64_t distance = blockSize; distance < laneCount; distance *= 2)
    for (int64_t row = 0; row < laneCount; ++row)
      if (!(row & distance))
        std::tie(vectors[row], vectors[row + distance]) =
            exchange(vectors[row], vectors[row + distance], distance);
  return vectors;
}

Value VectorEmitter::reduceAddEach(Vectors vectors) {
  for (int64_t distance = 1; distance < laneCount; distance *= 2)
    for (int64_t row = 0; row < laneCount; row += 2 * distance) {
      auto [even, odd] = exchange(vectors[row], vectors[row + distance], distance);
      vectors[row] = arith::AddFOp::create(*this, even, odd);
    }
  return vectors[0];
}

IntValue VectorEmitter::toPointer(Value address) {
  return (*this)(LLVM::IntToPtrOp::create(*this, getType<LLVM::LLVMPointerType>(), address));
}

IntValue VectorEmitter::offsetPointer(Value pointer, Value bytes) {
  if (isZeroInteger(bytes)) return (*this)(pointer);
  return (*this)(
      LLVM::GEPOp::create(*this, pointer.getType(), getI8Type(), pointer, ValueRange{bytes}));
}

Matrix VectorEmitter::getSubmatrix(const Matrix& matrix, IntValue row, IntValue column) {
  if (matrix.indirection == Matrix::Indirection::Columns)
    return getSubmatrix(matrix.transposed(), column, row).transposed();
  Matrix result = matrix;
  result.address = offsetPointer(matrix.address, row * matrix.rowStride);
  if (matrix.indirection == Matrix::Indirection::Rows)
    result.indirectOffset = matrix.indirectOffset + column * matrix.columnStride;
  else
    result.address = offsetPointer(result.address, column * matrix.columnStride);
  return result;
}

Value VectorEmitter::getStartAddress(const Matrix& matrix) {
  Value address = matrix.address;
  if (matrix.indirection == Matrix::Indirection::None) return address;
  return offsetPointer(LLVM::LoadOp::create(*this, address.getType(), address),
                       matrix.indirectOffset);
}

Matrix VectorEmitter::getSubmatrix(const Matrix& matrix, int64_t row, int64_t column) {
  return getSubmatrix(matrix, i64(row), i64(column));
}

Value VectorEmitter::read(const Matrix& matrix, Type type) {
  Value stored = LLVM::LoadOp::create(*this, getStorageType(type), getStartAddress(matrix),
                                      static_cast<unsigned>(getByteWidth(matrix.element)));
  if (matrix.element.isInteger(1)) return arith::TruncIOp::create(*this, type, stored);
  return createOrFold<arith::BitcastOp>(type, stored);
}

Value VectorEmitter::readLanes(const Matrix& matrix, int64_t count) {
  if (count == laneCount) return read(matrix, getVectorType(matrix.element));
  Type type = VectorType::get({count}, matrix.element);
  Value bits = read(matrix, isa<FloatType>(matrix.element) ? getStorageType(type) : type);
  return createOrFold<arith::BitcastOp>(
      getVectorType(matrix.element),
      keepLanes(bits, count, buildConstant(*this, bits.getType(), 0)));
}

void VectorEmitter::write(const Matrix& matrix, Value value) {
  Type type = getStorageType(value.getType());
  Value stored = matrix.element.isInteger(1) ? Value(arith::ExtUIOp::create(*this, type, value))
                                             : createOrFold<arith::BitcastOp>(type, value);
  LLVM::StoreOp::create(*this, stored, getStartAddress(matrix),
                        static_cast<unsigned>(getByteWidth(matrix.element)));
}

void VectorEmitter::prefetch(const Matrix& matrix) {
  constexpr uint32_t kForReading = 0, kSecondLevel = 2, kData = 1;
  LLVM::Prefetch::create(*this, getStartAddress(matrix), kForReading, kSecondLevel, kData);
}

Vectors VectorEmitter::stripMine(int64_t extent, int64_t stripSize, ValueRange initial,
                                 StripBody body, std::optional<IndexRange> stripRange) {
  const int64_t fullStripCount = extent / stripSize;
  Vectors iterArgs = initial;
  if (fullStripCount == 1 && !stripRange) {
    iterArgs = body(i64(0), stripSize, iterArgs);
  } else if (fullStripCount > 0) {
    const IndexRange range = stripRange.value_or(IndexRange{i64(0), i64(fullStripCount)});
    iterArgs = loop(range.begin, range.end.min(fullStripCount), iterArgs,
                    [&](IntValue strip, ValueRange values) {
                      return body(strip * stripSize, stripSize, values);
                    })
                   .getResults();
  }
  return extent % stripSize ? body(i64(fullStripCount * stripSize), extent % stripSize, iterArgs)
                            : iterArgs;
}

void VectorEmitter::buildStridedLoop(int64_t step, Value end, function_ref<void(IntValue)> body) {
  const auto constantEnd = getConstantIntValue(end);
  if (constantEnd && *constantEnd <= 0) return;
  if (constantEnd && *constantEnd <= step) return body(i64(0));
  loop(i64(0), (*this)(end).ceilDiv(step), [&](IntValue index) { body(index * step); });
}

IntValue VectorEmitter::buildWhileLoop(IntValue start, function_ref<IntValue(IntValue)> condition,
                                       function_ref<IntValue(IntValue)> next) {
  const auto buildCondition = [&](OpBuilder&, Location, ValueRange value) {
    scf::ConditionOp::create(*this, condition((*this)(value[0])), value);
  };
  const auto buildBody = [&](OpBuilder&, Location, ValueRange value) {
    scf::YieldOp::create(*this, Value(next((*this)(value[0]))));
  };
  return (*this)(
      scf::WhileOp::create(*this, Value(start).getType(), Value(start), buildCondition, buildBody)
          .getResult(0));
}

} // namespace attnc::cpu
