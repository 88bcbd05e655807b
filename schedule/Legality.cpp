#include "schedule/Legality.h"

#include "schedule/CudaHeuristics.h"
#include "support/StringUtils.h"

#include <algorithm>

namespace attnc {
namespace {

/// The row count of one warp's MMA, and the lane count of the widest CPU vector.
constexpr int kTileAlignment = 16;
constexpr int kMaxCpuTileSize = 512;
/// The largest N of a wgmma, and the widest accumulator that fits in a thread's registers.
constexpr int kMaxGpuTileSize = 256;
/// CPU tiles with at most this many rows vectorize QK^T along the head dim.
constexpr int kMaxCpuDecodeRows = 4;
constexpr int kWarpsPerWarpgroup = 4;

/// Keeps the first violation, so a later rule need not repeat the conditions of an earlier one.
class Checker {
public:
  template <typename... Parts> void require(bool condition, const Parts&... reason) {
    if (!condition && !violation) violation = concat(reason...);
  }

  void requireRange(const char* key, int value, int min, int max, int multiple = 1) {
    if (value >= min && value <= max && value % multiple == 0) return;
    require(false, key, " is ", value, "; expected ",
            multiple > 1 ? concat("a multiple of ", multiple, " from ") : "", min,
            min == max ? "" : concat(" to ", max));
  }

  std::optional<std::string> violation;
};

int alignTo(int size, int alignment) { return (size + alignment - 1) / alignment * alignment; }

void checkCpuSchedule(Checker& checker, const Schedule& schedule) {
  checker.require(schedule.mmaKind == MmaKind::Vector, "mma_kind must be vector on the CPU");
  if (schedule.blockM != 1 && schedule.blockM != kMaxCpuDecodeRows)
    checker.requireRange("block_m", schedule.blockM, kTileAlignment, kMaxCpuTileSize,
                         kTileAlignment);
  checker.requireRange("block_n", schedule.blockN, kTileAlignment, kMaxCpuTileSize, kTileAlignment);
  checker.requireRange("head_dim_alignment", schedule.headDimAlignment, 1, 1);
  checker.requireRange("consumer_warp_count", schedule.consumerWarpCount, 0, 0);
  checker.requireRange("head_dim_tile_size", schedule.headDimTileSize, 0, 0);
  checker.require(schedule.dqReduction != DqReduction::Atomic,
                  "dq_reduction is atomic, which requires a GPU");
  checker.require(!schedule.promoteAccumulator, "promote_accumulator requires a GPU");
}

void checkWgmmaSchedule(Checker& checker, const Problem& problem, const Schedule& schedule) {
  const std::string_view restriction = findWgmmaRestriction(problem.variant, problem.target);
  checker.require(restriction.empty(), "mma_kind is wgmma, ", restriction);
  checker.requireRange("consumer_warp_count", schedule.consumerWarpCount, kWarpsPerWarpgroup,
                       3 * kWarpsPerWarpgroup, kWarpsPerWarpgroup);
  if (checker.violation) return;
  checker.require(schedule.blockM == kTileAlignment * schedule.consumerWarpCount, "block_m is ",
                  schedule.blockM, "; expected ", kTileAlignment * schedule.consumerWarpCount,
                  " for wgmma with ", schedule.consumerWarpCount, " warps");
  checker.requireRange("head_dim_alignment", schedule.headDimAlignment, 32, 64, 32);
  // With softmax overlap, two iterations' operands are live at once.
  checker.requireRange("pipeline_stage_count", schedule.pipelineStageCount, 2, 4);
}

void checkMmaSyncSchedule(Checker& checker, const Schedule& schedule) {
  checker.requireRange("consumer_warp_count", schedule.consumerWarpCount, 1, 8);
  if (checker.violation) return;
  checker.require((schedule.consumerWarpCount & (schedule.consumerWarpCount - 1)) == 0,
                  "consumer_warp_count is ", schedule.consumerWarpCount,
                  "; expected a power of two for mma_sync");
  const int rowsPerMma = kTileAlignment * schedule.consumerWarpCount;
  checker.requireRange("block_m", schedule.blockM, rowsPerMma, 2 * rowsPerMma, rowsPerMma);
  checker.requireRange("head_dim_alignment", schedule.headDimAlignment, 16, 64, 16);
  checker.requireRange("pipeline_stage_count", schedule.pipelineStageCount, 1, 4);
}

/// The warps divide the rows of dQ's tile, which is transposed unless the tile of scores is square.
void checkAtomicReduction(Checker& checker, const Variant& variant, const Schedule& schedule) {
  checker.require(getByteWidth(variant.element) == 2 && schedule.fuseDkDv &&
                      !schedule.headDimTileSize && !schedule.promoteAccumulator,
                  "dq_reduction is atomic, which requires f16 or bf16, fuse_dk_dv, no "
                  "head_dim_tile_size and no promote_accumulator");
  const int paddedHeadDim = alignTo(variant.headDim, schedule.headDimAlignment);
  checker.require(schedule.blockN == schedule.blockM || paddedHeadDim == schedule.blockM,
                  "dq_reduction is atomic, so block_n (", schedule.blockN,
                  ") or the padded head dim (", paddedHeadDim, ") must equal block_m (",
                  schedule.blockM, ")");
}

void checkGpuSchedule(Checker& checker, const Problem& problem, const Schedule& schedule) {
  const Variant& variant = problem.variant;
  checker.require(schedule.mmaKind != MmaKind::Vector,
                  "mma_kind is vector, which requires the CPU");
  checker.require(schedule.dqReduction != DqReduction::Serial,
                  "dq_reduction is serial, which requires the CPU");
  if (schedule.mmaKind == MmaKind::Wgmma)
    checkWgmmaSchedule(checker, problem, schedule);
  else
    checkMmaSyncSchedule(checker, schedule);
  checker.requireRange("block_n", schedule.blockN, kTileAlignment, kMaxGpuTileSize, kTileAlignment);
  checker.requireRange("stationary_operand_stage_count", schedule.stationaryOperandStageCount, 1,
                       2);
  // Tiling the head dim is optional only where a whole row of the accumulator fits.
  const int maxHeadDim = std::max(variant.headDim, variant.valueDim);
  if (schedule.headDimTileSize || maxHeadDim > kMaxGpuTileSize) {
    checker.requireRange("head_dim_tile_size", schedule.headDimTileSize, 128, kMaxGpuTileSize, 64);
    checker.require(schedule.headDimTileSize < maxHeadDim, "head_dim_tile_size is ",
                    schedule.headDimTileSize, "; expected 0 or less than the head dim, ",
                    maxHeadDim);
  }
  // The remaining rules compute with the fields, so those must be in range.
  if (checker.violation) return;
  if (schedule.dqReduction == DqReduction::Atomic) checkAtomicReduction(checker, variant, schedule);
  const int sharedBytes = getGpuSharedBytes(variant, schedule);
  checker.require(sharedBytes <= problem.target.sharedBytes(), "it needs ", sharedBytes,
                  " bytes of shared memory, but the target has ", problem.target.sharedBytes());
}

/// Paged, packed and dense calls have different variants but must be bitwise identical. They agree
/// only if all of them reduce in the order of the default schedule.
void checkBatchInvariance(Checker& checker, const Problem& problem, const Schedule& schedule) {
  const auto& [variant, target, shape] = problem;
  const Schedule expected =
      defaultSchedule(variant, target, classifyProblem(problem, /*processorCount=*/1));
  checker.require(schedule.preserveTileOrder, "batch_invariant requires preserve_tile_order");
  checker.require(schedule.mmaKind == expected.mmaKind && schedule.blockM == expected.blockM &&
                      schedule.blockN == expected.blockN &&
                      schedule.headDimTileSize == expected.headDimTileSize,
                  "batch_invariant requires the mma_kind and the tile of the default schedule, ",
                  expected.blockM, "x", expected.blockN);
}

} // namespace

std::optional<std::string> findNumericsViolation(const Problem& problem, const Schedule& schedule) {
  const auto& [variant, target, shape] = problem;
  Checker checker;
  checker.require(!variant.needsAccumulatorPromotion || schedule.promoteAccumulator,
                  "a reduction of this length requires promote_accumulator");
  checker.require(target.isCuda() || !variant.statistics || schedule.blockM > kMaxCpuDecodeRows,
                  "block_m is ", schedule.blockM, "; expected at least ", kTileAlignment,
                  ", so that a derivative recomputes the scores of its forward exactly");
  const bool isDeterministic =
      !shape.heads || (variant.backward && variant.backward->deterministic);
  checker.require(!isDeterministic || schedule.dqReduction == DqReduction::Separate,
                  "deterministic requires dq_reduction to be separate");
  checker.require(!isDeterministic || !schedule.splitKv,
                  "deterministic excludes split_kv, whose split count depends on the batch");
  if (variant.batchInvariant) checkBatchInvariance(checker, problem, schedule);
  return checker.violation;
}

std::optional<std::string> findScheduleViolation(const Problem& problem, const Schedule& schedule) {
  const Variant& variant = problem.variant;
  Checker checker;
  checker.require(variant.backward || schedule.dqReduction == DqReduction::Separate,
                  "dq_reduction must be separate outside the backward");
  checker.require(!schedule.splitKv || (!variant.backward && !variant.tangents),
                  "split_kv applies only to the forward");
  if (problem.target.isCuda())
    checkGpuSchedule(checker, problem, schedule);
  else
    checkCpuSchedule(checker, schedule);
  return checker.violation ? checker.violation : findNumericsViolation(problem, schedule);
}

} // namespace attnc
