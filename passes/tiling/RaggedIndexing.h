#pragma once

#include "passes/tiling/KernelArguments.h"

namespace attnc {

/// Marks an `scf.for` along a packed axis. Its trip count bound covers the whole batch.
inline constexpr llvm::StringLiteral kPackedLoop = "tile.packed";

/// The range of a ragged axis that belongs to one sequence.
struct Span {
  IntValue start;  ///< Offset in a packed tensor.
  IntValue length; ///< Number of positions that are read and can be attended to.
  IntValue extent; ///< Number of positions written. Those past `length` are zeros.
};

/// Computes the sequences of a ragged batch from its offsets and lengths, validating both.
///
/// A packed axis is divided into *segments*: the padding before the first sequence, each sequence,
/// and the padding after the last. The padding segments have length 0, so their outputs are zeros.
class RaggedIndexing {
public:
  RaggedIndexing(IrBuilder& builder, KernelArguments& arguments)
      : builder(builder), arguments(arguments) {}

  struct Sequence {
    IntValue batch;
    /// Whether its offsets and lengths are valid. If they are not, it reads no key.
    IntValue isValid{};
    llvm::DenseMap<char, Span> spans{};
  };

  Sequence getSequenceAtBatch(IntValue batch);
  Sequence getSequenceAtSegment(IntValue segment);
  IntValue getSegmentCount();

  /// Emits the grid of a kernel that sets the offsets flag if any offsets are out of order. A work
  /// tile cannot detect that from its own offsets, and a scan per work tile would take quadratic
  /// time.
  void emitOffsetsCheck(int rowCount);

  /// Work tiles are numbered across all segments. No prefix sum is needed: segment s starts at work
  /// tile `start / tileSize + s * extraTileCount`, with one `start` term for each of `axes`. Some
  /// work tiles are idle.
  struct WorkTileNumbering {
    std::string axes;
    int tileSize;
    IntValue extraTileCount;
  };
  IntValue getWorkTileCount(const WorkTileNumbering& numbering);
  struct WorkTileLocation {
    IntValue segment, index;
  };
  WorkTileLocation locateWorkTile(const WorkTileNumbering& numbering, IntValue workTile);

private:
  Sequence buildSequence(IntValue batch,
                         llvm::function_ref<IntValue(attn::RaggedOp, int)> getBoundary);
  IntValue isInRange(attn::RaggedOp axis, IntValue offset);
  IntValue isOutOfOrder(attn::RaggedOp axis, IntValue batch);
  IntValue areOffsetsOrdered();
  IntValue areOffsetsValid(attn::RaggedOp axis, IntValue batch);
  IntValue loadOffset(attn::RaggedOp axis, IntValue index);
  IntValue getValidatedOffset(attn::RaggedOp axis, IntValue index);
  IntValue getSegmentStart(attn::RaggedOp axis, IntValue segment);

  IrBuilder& builder;
  KernelArguments& arguments;
};

} // namespace attnc
