#pragma once

#include "ir/kernel/Target.h"
#include "ir/kernel/Variant.h"

namespace attnc {

/// The instructions that implement matmuls.
enum class MmaKind { Vector, MmaSync, Wgmma };

/// How to reduce an output along the axis that is partitioned into work tiles, such as dQ along KV.
enum class DqReduction {
  Atomic,   ///< Work tiles add atomically to one buffer, in any order.
  Serial,   ///< One work tile covers the whole axis, which reduces parallelism.
  Separate, ///< A separate kernel, which recomputes its intermediate values.
};

/// The parameters that affect a kernel's performance but not its semantics.
struct Schedule {
  MmaKind mmaKind = MmaKind::Vector;
  int blockM = 64;            ///< Output rows per work tile.
  int blockN = 64;            ///< Tile size of the main loop along the reduction axis.
  int headDimAlignment = 1;   ///< Static axes (the head dims) are padded to a multiple of this.
  int consumerWarpCount = 0;  ///< GPU consumer warps. Each owns an equal number of rows.
  int pipelineStageCount = 2; ///< Wgmma: pipeline stages per tile loaded inside the main loop.
  int stationaryOperandStageCount =
      1; ///< Wgmma: pipeline stages per tile loaded once per work tile.
  bool overlapSoftmaxWithMma =
      true; ///< Wgmma: overlap the softmax with the previous iteration's MMA.
  DqReduction dqReduction = DqReduction::Separate;
  bool fuseDkDv = true; ///< One kernel computes outputs with the same rows (dK and dV).
  /// GPU: each iteration's MMA starts from 0, and its result is then added to the accumulator.
  bool promoteAccumulator = false;
  /// If nonzero, a larger head dim is tiled by this size: it is partitioned across work tiles, and
  /// a reduction over it becomes a loop.
  int headDimTileSize = 0;
  bool buildBlockMask = false; ///< Preprocessing kernels build a block mask to skip masked tiles.
  bool preserveTileOrder = false; ///< The main loop visits tiles in order and masks every tile.
  bool splitKv = false;           ///< Split-KV: a second kernel merges the partial results.

  /// Whether each GPU block processes several work tiles, and prefetches the next work tile while
  /// it computes the current one.
  bool isPersistent() const { return mmaKind == MmaKind::Wgmma; }

  auto operator<=>(const Schedule&) const = default;
};

} // namespace attnc
