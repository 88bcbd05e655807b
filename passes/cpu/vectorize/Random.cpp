#include "passes/cpu/vectorize/Random.h"

#include "ir/kernel/Philox.h"
#include "passes/cpu/Passes.h"

using namespace mlir;

namespace attnc::cpu {
namespace {

/// Philox.h assigns its calls to square blocks of positions with this side length.
constexpr uint32_t kBlockSize = 16;
constexpr int64_t kCallsPerBlock = kBlockSize * kBlockSize / 8;

/// One 32-bit word of several Philox calls. The lanes are i64, as the widening multiply requires,
/// and their high halves are unspecified.
struct Word {
  IrBuilder* builder = nullptr;
  Value values;

  template <typename Op> Word apply(Value other) const {
    return {builder, Op::create(*builder, values, other)};
  }
  template <typename Op> Word apply(uint32_t other) const {
    return apply<Op>(buildConstant(*builder, values.getType(), other));
  }
  Word operator^(Word other) const { return apply<arith::XOrIOp>(other.values); }
  Word operator+(Word other) const { return apply<arith::AddIOp>(other.values); }
  Word operator+(uint32_t other) const { return apply<arith::AddIOp>(other); }
  Word operator*(uint32_t other) const { return apply<arith::MulIOp>(other); }
  // Only positions are divided, and their high halves are zero.
  Word operator/(uint32_t other) const { return apply<arith::DivUIOp>(other); }
  Word operator%(uint32_t other) const { return apply<arith::RemUIOp>(other); }
};

philox::Pair<Word> multiplyWide(Word word, uint32_t multiplier) {
  const Word product = word.apply<arith::AndIOp>(UINT32_MAX) * multiplier;
  return {product.apply<arith::ShRUIOp>(32), product};
}

/// Generates whole lines of a block, one vector of Philox calls at a time. A line is 16 random
/// values that are contiguous in memory, along either Philox.h's j or its i.
class BlockGenerator {
public:
  BlockGenerator(VectorEmitter& builder, ValueRange stream, bool alongJ)
      : builder(builder), alongJ(alongJ),
        callsPerVector(std::max<int64_t>(8, builder.vectorBytes / 4)) {
    for (auto [word, scalar] : llvm::zip(this->stream, stream))
      word = broadcast(arith::ExtUIOp::create(builder, builder.getI64Type(), scalar));
  }

  /// Fills the block at the start of `destination`, whose first value is at (`line`, `lineOffset`).
  void fillBlock(const Matrix& destination, IntValue line, IntValue lineOffset) const {
    // The calls of one iteration fill this many lines in each half of the block.
    const int64_t linesPerIteration = 8 * callsPerVector / kCallsPerBlock;
    builder.buildStridedLoop(linesPerIteration, builder.i64(8), [&](IntValue first) {
      const auto words = generateWords(line + first, lineOffset);
      const Matrix start = builder.getSubmatrix(destination, first, builder.i64(0));
      for (const int64_t half : {0, 8})
        for (int64_t y = half; y < half + linesPerIteration; ++y)
          builder.write(builder.getSubmatrix(start, y, 0), gatherLine(words, y));
    });
  }

private:
  Word broadcast(Value scalar) const {
    Type type = VectorType::get({callsPerVector}, builder.getI64Type());
    return {&builder, vector::BroadcastOp::create(builder, type, scalar)};
  }

  /// Returns the lane whose call covers (`i`, `j`), relative to the iteration's first position.
  int64_t getLane(int64_t i, int64_t j) const {
    return alongJ ? i % 8 * 4 + j % 8 / 2 : j % 8 / 2 * 8 + i % 8;
  }

  /// The four words of each call, as pairs of i16.
  std::array<Value, 4> generateWords(IntValue line, IntValue lineOffset) const {
    SmallVector<int64_t> iOffsets(callsPerVector), jOffsets(callsPerVector);
    for (int64_t i = 0; i < 8; ++i)
      for (int64_t j = 0; j < 8; j += 2)
        if (const int64_t lane = getLane(i, j); lane < callsPerVector)
          std::tie(iOffsets[lane], jOffsets[lane]) = std::pair(i, j);
    const auto buildPositions = [&](IntValue start, ArrayRef<int64_t> offsets) {
      return broadcast(start) +
             Word{&builder, arith::ConstantOp::create(builder, builder.getI64VectorAttr(offsets))};
    };
    const philox::Words<Word> words =
        philox::generateAtPosition(stream, buildPositions(alongJ ? line : lineOffset, iOffsets),
                                   buildPositions(alongJ ? lineOffset : line, jOffsets));
    std::array<Value, 4> halves;
    for (auto [result, word] : llvm::zip(halves, words)) {
      Value low = arith::TruncIOp::create(
          builder, replaceElementType(word.values.getType(), builder.getI32Type()), word.values);
      result = vector::BitCastOp::create(
          builder, VectorType::get({2 * callsPerVector}, builder.getI16Type()), low);
    }
    return halves;
  }

  Value gatherLine(const std::array<Value, 4>& words, int64_t line) const {
    const auto getPosition = [&](int64_t x) {
      return alongJ ? std::pair(line, x) : std::pair(x, line);
    };
    const auto getWord = [&](int64_t x) {
      return words[std::apply(philox::getOutputWordIndex<int64_t>, getPosition(x))];
    };
    Value randomBits = builder.shuffle(getWord(0), getWord(8), kBlockSize, [&](int64_t x) {
      const auto [i, j] = getPosition(x);
      return x / 8 * 2 * callsPerVector + 2 * getLane(i, j) + j % 2;
    });
    return arith::ExtUIOp::create(
        builder, replaceElementType(randomBits.getType(), builder.getI32Type()), randomBits);
  }

  VectorEmitter& builder;
  bool alongJ;
  int64_t callsPerVector;
  philox::Words<Word> stream;
};

/// One axis of a tile, extended to whole blocks.
struct AlignedRange {
  AlignedRange(IntValue start, int64_t size, int64_t paddedSize)
      : offset(size % kBlockSize ? start % kBlockSize : start.like(0)), first(start - offset),
        length(roundUp(paddedSize + (size % kBlockSize ? kBlockSize - 1 : 0), kBlockSize)) {}

  IntValue offset;
  IntValue first;
  int64_t length;
};

} // namespace

void lowerRandom(LoweringContext& context, tile::RandomOp random) {
  VectorEmitter& builder = context.builder;
  const int64_t rowCount = tile::getRowCount(random), columnCount = tile::getColumnCount(random);
  const int64_t panelHeight = context.scratch.getPanelHeight(rowCount);
  const bool lanesAlongRows = hasLanesAlongRows(rowCount);
  const AlignedRange rowRange(builder(context.getScalar(random.getRow())).toI64(), rowCount,
                              roundUp(rowCount, panelHeight));
  const AlignedRange columnRange(builder(context.getScalar(random.getColumn())).toI64(),
                                 columnCount, columnCount);
  const AlignedRange &outerRange = lanesAlongRows ? columnRange : rowRange,
                     &innerRange = lanesAlongRows ? rowRange : columnRange;

  const Matrix storage = context.scratch
                             .allocateRowMajor(outerRange.length, innerRange.length,
                                               builder.getI32Type(), findLastUse(random))
                             .matrix;
  const BlockGenerator generator(
      builder,
      llvm::map_to_vector(random.getStream(), [&](Value word) { return context.getScalar(word); }),
      lanesAlongRows == random.getTransposed());
  IntValue requiredLength =
      lanesAlongRows
          ? (context.getLiveRowCount(random).ceilDiv(panelHeight) * panelHeight + innerRange.offset)
          : builder.i64(innerRange.length);
  builder.buildStridedLoop(kBlockSize, builder.i64(outerRange.length), [&](IntValue y) {
    builder.buildStridedLoop(kBlockSize, requiredLength, [&](IntValue x) {
      generator.fillBlock(builder.getSubmatrix(storage, y, x), outerRange.first + y,
                          innerRange.first + x);
    });
  });

  const Matrix start = builder.getSubmatrix(storage, outerRange.offset, innerRange.offset);
  context.tiles[random].getDefault(rowCount) =
      lanesAlongRows ? context.scratch.asPanels(start, rowCount, columnCount)
                     : Buffer{start, rowCount, columnCount};
}

} // namespace attnc::cpu
