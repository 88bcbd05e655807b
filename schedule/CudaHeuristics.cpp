#include "schedule/CudaHeuristics.h"

#include <algorithm>
#include <array>

namespace attnc {
namespace {

int alignTo(int size, int alignment) { return (size + alignment - 1) / alignment * alignment; }

int getMaxHeadDim(const Variant& variant, int alignment) {
  return alignTo(std::max(variant.headDim, variant.valueDim), alignment);
}

/// Returns the head dim tile size, or 0 if a whole accumulator row fits in registers. Forward-mode
/// differentiation needs two accumulators, which halves the limit.
int getHeadDimTileSize(const Variant& variant) {
  const int maxHeadDim = getMaxHeadDim(variant, 1);
  if (maxHeadDim <= (variant.tangents ? 128 : 256)) return 0;
  return variant.tangents || getByteWidth(variant.element) == 4 ? 128
                                                                : alignTo(maxHeadDim, 128) / 2;
}

/// With a tiled head dim, each matmul has its own shared memory buffers.
int getTiledHeadDimSharedBytes(const Variant& variant, const Schedule& schedule) {
  const auto getRowBytes = [&](int size, int tileSize) {
    return (size > schedule.headDimTileSize ? tileSize : alignTo(size, schedule.headDimAlignment)) *
           getByteWidth(variant.element);
  };
  const bool isWgmma = schedule.mmaKind == MmaKind::Wgmma;
  const int stages = isWgmma ? schedule.pipelineStageCount : 2,
            stationaryOperandStageCount = isWgmma ? schedule.stationaryOperandStageCount : 2;
  const int contractedRowBytes =
      getRowBytes(variant.headDim, schedule.headDimTileSize / 2) *
          (variant.tangents ? 2 + (variant.headDim > schedule.headDimTileSize) : 1) +
      (variant.backward ? getRowBytes(variant.valueDim, schedule.headDimTileSize / 2) : 0);
  const int outputRowBytes =
      getRowBytes(variant.backward ? getMaxHeadDim(variant, 1) : variant.valueDim,
                  schedule.headDimTileSize) *
      (variant.tangents ? 2 : 1);
  return (stationaryOperandStageCount * schedule.blockM + stages * schedule.blockN) *
             contractedRowBytes +
         schedule.pipelineStageCount * schedule.blockN * outputRowBytes;
}

/// An upper bound on the shared memory of every kernel of the variant.
int computeSharedBytes(const Variant& variant, const Schedule& schedule) {
  const int headRowBytes =
      alignTo(variant.headDim, schedule.headDimAlignment) * getByteWidth(variant.element);
  const int valueRowBytes =
      alignTo(variant.valueDim, schedule.headDimAlignment) * getByteWidth(variant.element);
  const bool isWgmma = schedule.mmaKind == MmaKind::Wgmma;
  const bool isBiasInSharedMemory =
      isWgmma && variant.mask && variant.mask->layout == LayoutClass::Aligned;
  const int biasBytes = isBiasInSharedMemory
                            ? schedule.pipelineStageCount * schedule.blockM * schedule.blockN * 2
                            : 0;
  const int barrierBytes = isWgmma ? 256 : 0;
  const int extraBytes = biasBytes + barrierBytes;
  const int statisticsBytes = isWgmma ? 3 * schedule.pipelineStageCount * 1024 : 0;
  if (schedule.headDimTileSize)
    return getTiledHeadDimSharedBytes(variant, schedule) + statisticsBytes + extraBytes + 4096;

  const int streamedBytes =
      schedule.pipelineStageCount * schedule.blockN * (headRowBytes + valueRowBytes);
  const int doubleBufferBytes = isWgmma ? 0 : schedule.blockN * headRowBytes;
  const int forwardBytes = schedule.stationaryOperandStageCount * schedule.blockM * headRowBytes +
                           streamedBytes + extraBytes;
  if (variant.tangents) return 2 * forwardBytes + doubleBufferBytes + 4096;
  if (!variant.backward) return forwardBytes;

  const int stationaryBytes =
      schedule.stationaryOperandStageCount * schedule.blockM * (headRowBytes + valueRowBytes);
  const int scoreBytes =
      schedule.dqReduction == DqReduction::Separate ? 0 : 2 * 2 * schedule.blockM * schedule.blockN;
  return stationaryBytes + streamedBytes + doubleBufferBytes + statisticsBytes + scoreBytes +
         extraBytes + 2048; // Stage padding.
}

bool fitsSharedMemory(const Variant& variant, const Schedule& schedule, const Target& target) {
  return computeSharedBytes(variant, schedule) <= target.sharedBytes();
}

/// Mask values, captured tensor elements and dropout bits occupy registers alongside the scores.
bool hasPerScoreOperands(const Variant& variant) {
  return variant.mask || !variant.tables.empty() || variant.dropout != Dropout::None;
}

bool hasScoreExpression(const Variant& variant) {
  return variant.score || variant.keep || variant.softcap;
}

bool isPaged(const Variant& variant) { return variant.ragged && variant.ragged->pageSize; }

int getWgmmaBlockN(const Variant& variant, int maxHeadDim) {
  if (variant.tangents) return maxHeadDim <= 64 && !hasPerScoreOperands(variant) ? 64 : 32;
  if (hasPerScoreOperands(variant)) return maxHeadDim <= 128 ? 96 : 48;
  if (hasScoreExpression(variant)) return maxHeadDim <= 128 ? 128 : 64;
  // A larger blockN computes more masked scores at the window's boundary.
  const bool hasWindow = variant.hasLeftWindowBound || variant.hasRightWindowBound;
  if (maxHeadDim <= 96) return 128;
  if (maxHeadDim <= 128) return hasWindow ? 128 : 176;
  return maxHeadDim <= 192 ? 112 : 80;
}

Schedule shrinkWgmmaToFit(const Variant& variant, Schedule schedule, const Target& target) {
  if (!fitsSharedMemory(variant, schedule, target)) schedule.stationaryOperandStageCount = 1;
  while (!fitsSharedMemory(variant, schedule, target)) schedule.blockN -= 16;
  return schedule;
}

Schedule getWgmmaForward(const Variant& variant, const Target& target, QueryLengthClass shape) {
  constexpr int alignment = 32; // Rows of at least 64 bytes keep TMA efficient.
  const int maxHeadDim = getMaxHeadDim(variant, alignment);
  const bool hasLowRegisterPressure = maxHeadDim <= 64 && !hasPerScoreOperands(variant) &&
                                      !hasScoreExpression(variant) && !variant.tangents;
  const int warpgroupCount = shape != QueryLengthClass::Long ? 1 : hasLowRegisterPressure ? 3 : 2;
  Schedule schedule{.mmaKind = MmaKind::Wgmma,
                    .blockM = 64 * warpgroupCount,
                    .blockN = getWgmmaBlockN(variant, maxHeadDim),
                    .headDimAlignment = alignment,
                    .consumerWarpCount = 4 * warpgroupCount,
                    .stationaryOperandStageCount = 2,
                    .headDimTileSize = getHeadDimTileSize(variant)};
  return shrinkWgmmaToFit(variant, schedule, target);
}

/// Halves blockN or blockM of an mma.sync schedule until it fits in shared memory.
Schedule shrinkMmaSyncToFit(const Variant& variant, Schedule schedule, const Target& target) {
  while (!fitsSharedMemory(variant, schedule, target)) {
    if (schedule.blockN > 32 || (schedule.blockN == 32 && schedule.blockM == 32)) {
      schedule.blockN /= 2;
    } else {
      schedule.blockM /= 2;
      schedule.consumerWarpCount = std::min(schedule.consumerWarpCount, schedule.blockM / 16);
    }
  }
  return schedule;
}

Schedule getMmaSyncForward(const Variant& variant, const Target& target, QueryLengthClass shape) {
  constexpr int alignment = 16;
  const int maxHeadDim = getMaxHeadDim(variant, alignment);
  const bool is16Bit = getByteWidth(variant.element) == 2;
  Schedule schedule{.mmaKind = MmaKind::MmaSync,
                    .blockM = 64,
                    .headDimAlignment = alignment,
                    .consumerWarpCount = 4,
                    .pipelineStageCount = 1,
                    .headDimTileSize = getHeadDimTileSize(variant)};
  if (shape == QueryLengthClass::Long && is16Bit && !variant.tangents) {
    // 32 rows per warp halve the shared memory reads, if the register budget allows.
    schedule.blockM = 128;
    const bool hasUnmodifiedScores = !hasPerScoreOperands(variant) && !hasScoreExpression(variant);
    schedule.consumerWarpCount =
        maxHeadDim <= 128 && hasUnmodifiedScores && !isPaged(variant) ? 4 : 8;
    if (maxHeadDim <= 64 && hasUnmodifiedScores) schedule.blockN = 128;
  }
  if ((!is16Bit && maxHeadDim > 64) || variant.tangents) schedule.blockN = 32;

  return shrinkMmaSyncToFit(variant, schedule, target);
}

/// The largest head dim at which the dK and dV accumulators both fit in registers.
constexpr int kMaxFusedDkDvHeadDim = 128;

bool allowsAtomicDq(const Variant& variant, QueryLengthClass shape) {
  return shape == QueryLengthClass::Long && !variant.backward->deterministic &&
         getByteWidth(variant.element) == 2 && getMaxHeadDim(variant, 1) <= kMaxFusedDkDvHeadDim;
}

/// Returns the largest query tile size at which ptxas does not spill in the backward main loop, for
/// a head dim above 64 with a mask, expression, softcap, dropout or ragged batch.
int getSpillFreeBackwardBlockN(const Variant& variant, int maxHeadDim) {
  if (variant.mask || variant.ragged || maxHeadDim > kMaxFusedDkDvHeadDim) return 32;
  const std::array features{bool(variant.score), bool(variant.keep), variant.softcap,
                            variant.dropout != Dropout::None};
  return std::ranges::count(features, true) > 1 ? 32 : 48;
}

Schedule getWgmmaBackward(const Variant& variant, const Target& target, QueryLengthClass shape) {
  const int maxHeadDim = getMaxHeadDim(variant, 1);
  const bool hasHighRegisterPressure =
      hasPerScoreOperands(variant) || hasScoreExpression(variant) || variant.ragged;
  Schedule schedule{.mmaKind = MmaKind::Wgmma,
                    .blockM = 128,
                    .blockN = hasHighRegisterPressure && maxHeadDim > 64
                                  ? getSpillFreeBackwardBlockN(variant, maxHeadDim)
                                  : 64,
                    .headDimAlignment = 32,
                    .consumerWarpCount = 8,
                    .stationaryOperandStageCount = 2,
                    .fuseDkDv = maxHeadDim <= kMaxFusedDkDvHeadDim,
                    .headDimTileSize = getHeadDimTileSize(variant)};
  // Two warpgroups partition the dQ tile, which needs 128 rows: queries or, transposed, head dim.
  if (allowsAtomicDq(variant, shape) &&
      (variant.headDim > 64 || (maxHeadDim <= 64 && !hasHighRegisterPressure))) {
    schedule.dqReduction = DqReduction::Atomic;
    if (maxHeadDim <= 64)
      schedule.blockN = 128;
    else
      schedule.headDimAlignment = 64;
  }
  return shrinkWgmmaToFit(variant, schedule, target);
}

Schedule getMmaSyncBackward(const Variant& variant, const Target& target, QueryLengthClass shape) {
  const int maxHeadDim = getMaxHeadDim(variant, 1);
  Schedule schedule{.mmaKind = MmaKind::MmaSync,
                    .blockM = 64,
                    .blockN = 64,
                    .headDimAlignment = 16,
                    .consumerWarpCount = 4,
                    .pipelineStageCount = 1,
                    .dqReduction = DqReduction::Atomic,
                    .fuseDkDv = maxHeadDim <= kMaxFusedDkDvHeadDim,
                    .headDimTileSize = getHeadDimTileSize(variant)};
  if (allowsAtomicDq(variant, shape) && fitsSharedMemory(variant, schedule, target))
    return schedule;
  schedule.dqReduction = DqReduction::Separate;
  if (maxHeadDim > 64 || getByteWidth(variant.element) == 4) schedule.blockN = 32;
  return shrinkMmaSyncToFit(variant, schedule, target);
}

} // namespace

std::string_view findWgmmaRestriction(const Variant& variant, const Target& target) {
  constexpr LayoutClass aligned = LayoutClass::Aligned;
  const Tangents tangents = variant.tangents.value_or(Tangents{});
  if (target.sm != 90) return "which requires sm_90";
  // wgmma can transpose only 16-bit operands.
  if (getByteWidth(variant.element) != 2) return "which requires f16 or bf16";
  if (isPaged(variant)) return "whose TMA loads cannot follow a page table";
  if (variant.hasLeftWindowBound && variant.ragged && variant.ragged->bottomRight)
    return "whose TMA loads cannot clip each sequence at both its window's start and its end";
  if (std::min({variant.q, variant.k, variant.v, variant.backward.value_or(Backward{}).dOut,
                tangents.q.value_or(aligned), tangents.k.value_or(aligned),
                tangents.v.value_or(aligned)}) != aligned)
    return "whose TMA loads require inputs that are aligned to 16 bytes";
  return {};
}

int getGpuSharedBytes(const Variant& variant, const Schedule& schedule) {
  return computeSharedBytes(variant, schedule);
}

QueryLengthClass classifyGpuShape(int64_t queries) {
  return queries <= 64 ? QueryLengthClass::Short : QueryLengthClass::Long;
}

Schedule getGpuSchedule(const Variant& variant, const Target& target, QueryLengthClass shape) {
  // wgmma and mma.sync round differently, and only mma.sync supports every call.
  const bool isWgmma = !variant.batchInvariant && findWgmmaRestriction(variant, target).empty();
  const auto getSchedule = variant.backward ? (isWgmma ? getWgmmaBackward : getMmaSyncBackward)
                                            : (isWgmma ? getWgmmaForward : getMmaSyncForward);
  if (!variant.needsAccumulatorPromotion) return getSchedule(variant, target, shape);
  // Promotion doubles each accumulator, and only the Short schedules have enough free registers.
  Schedule schedule = getSchedule(variant, target, QueryLengthClass::Short);
  schedule.blockN = std::min(schedule.blockN, 64);
  schedule.fuseDkDv = false;
  schedule.promoteAccumulator = true;
  return schedule;
}

} // namespace attnc
