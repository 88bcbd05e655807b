#include "schedule/CostModel.h"

#include "schedule/CostParameters.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <vector>

namespace attnc {
namespace {

constexpr int kNominalThreadCount = 8;
/// The CPU model uses only these parameters, which are not fitted.
constexpr CostParameters kCpuCosts{
    .cyclesPerWorkTile = 500, .cyclesPerOutputElement = 0.125, .splitKvMergeCycles = 4000};

/// Rounds `size` up to three significant bits.
int64_t quantizeSize(int64_t size) {
  const int64_t alignment = std::max<int64_t>(std::bit_floor<uint64_t>(size) / 4, 1);
  return (size + alignment - 1) & -alignment;
}

double countTiles(double size, int tile) { return std::ceil(size / tile); }

/// One kernel: work tiles partition one axis of the score matrix, and each loops over the other.
struct KernelWorkload {
  double matrixCount;     ///< Score matrices that are partitioned into work tiles.
  double parallelLength;  ///< The length of the axis that work tiles partition.
  double reductionLength; ///< The length of the axis that the main loop reduces.
  double repeatCount;     ///< Executions of the main loop per work tile.
  int matmulCount;        ///< Matmuls per iteration.
};

double estimateGpuIterationCycles(const Variant& variant, const Schedule& schedule, int matmulCount,
                                  double meanHeadDim, const CostParameters& costs) {
  const bool isWgmma = schedule.mmaKind == MmaKind::Wgmma;
  const int elementBytes = getByteWidth(variant.element);
  const double scoreCount = static_cast<double>(schedule.blockM) * schedule.blockN;
  const double multiplyAddsPerCycle =
      (isWgmma ? 2048.0 : costs.mmaSyncMultiplyAddsPerCycle) / (elementBytes == 4 ? 6 : 1);
  const double mmaCycles = matmulCount * scoreCount * meanHeadDim / multiplyAddsPerCycle;
  constexpr int kLanesPerSm = 128;
  const double softmaxCycles = (costs.instructionsPerScore * scoreCount +
                                costs.instructionsPerAccumulator * schedule.blockM * meanHeadDim) /
                               kLanesPerSm;
  const double tileBytes = 2 * schedule.blockN * meanHeadDim * elementBytes;
  // With mma.sync every warp reads the whole tile from shared memory.
  const double sharedLoadCycles = isWgmma ? 0
                                          : schedule.consumerWarpCount * tileBytes * matmulCount /
                                                2 / costs.sharedMemoryBytesPerCycle;
  // Warpgroups or blocks on the same SM hide each other's softmax latency.
  const double exposedFraction =
      isWgmma && (schedule.consumerWarpCount == 4 || !schedule.overlapSoftmaxWithMma)
          ? costs.exposedFractionWithoutOverlap
          : costs.exposedFractionWithOverlap;
  const double matmulCycles = std::max(mmaCycles, sharedLoadCycles);
  const double computeCycles = std::max(matmulCycles, softmaxCycles) +
                               exposedFraction * std::min(matmulCycles, softmaxCycles);
  return std::max(computeCycles, tileBytes / costs.l2BytesPerCycle) + costs.cyclesPerIteration;
}

double estimateCpuIterationCycles(const Schedule& schedule, int matmulCount, double meanHeadDim) {
  constexpr double kCacheFloats = 64 * 1024;
  const double scoreCount = static_cast<double>(schedule.blockM) * schedule.blockN;
  const double workingSetFloats =
      matmulCount * (schedule.blockM + schedule.blockN) * meanHeadDim / 2 + scoreCount;
  const double computeCycles = scoreCount * (matmulCount * meanHeadDim + 24) / 16;
  const double memoryCycles = (schedule.blockM + 2 * schedule.blockN) * meanHeadDim / 8;
  return (computeCycles + memoryCycles + 100) * (workingSetFloats > kCacheFloats ? 1.1 : 1);
}

double estimateKernelCycles(const Problem& problem, const Schedule& schedule,
                            const KernelWorkload& workload, int processorCount,
                            const CostParameters& costs) {
  const Variant& variant = problem.variant;
  const double meanHeadDim = schedule.headDimAlignment *
                             (countTiles(variant.headDim, schedule.headDimAlignment) +
                              countTiles(variant.valueDim, schedule.headDimAlignment)) /
                             2;
  const double iterationCycles =
      problem.target.isCuda()
          ? estimateGpuIterationCycles(variant, schedule, workload.matmulCount, meanHeadDim, costs)
          : estimateCpuIterationCycles(schedule, workload.matmulCount, meanHeadDim);
  const double setupCycles =
      costs.cyclesPerWorkTile + schedule.blockM * meanHeadDim * costs.cyclesPerOutputElement;
  const auto estimateWorkTileCycles = [&](double tripCount) {
    return setupCycles + workload.repeatCount * tripCount * iterationCycles;
  };

  const double tileCount = countTiles(workload.parallelLength, schedule.blockM);
  const double tripCount = countTiles(workload.reductionLength, schedule.blockN);
  const bool isSerial = schedule.dqReduction == DqReduction::Serial;
  const double workTileCount = workload.matrixCount * (isSerial ? 1 : tileCount);
  if (schedule.splitKv) {
    const double splitCount =
        std::max(std::min(std::floor(processorCount / workTileCount), tripCount), 1.0);
    return countTiles(workTileCount * splitCount, processorCount) *
               (estimateWorkTileCycles(tripCount / splitCount) + setupCycles) +
           costs.splitKvMergeCycles;
  }
  if (isSerial || !(variant.hasLeftWindowBound || variant.hasRightWindowBound))
    return countTiles(workTileCount, processorCount) * (isSerial ? tileCount : 1) *
           estimateWorkTileCycles(tripCount);

  // A window bound masks out a triangle, except for the tiles on its diagonal. Long work tiles are
  // scheduled first, which balances the last wave.
  const double meanMaskedLength = (std::min(workload.parallelLength, workload.reductionLength) -
                                   schedule.blockM - schedule.blockN) /
                                  2;
  const double meanTripCount =
      std::min(tripCount, (workload.reductionLength - meanMaskedLength) / schedule.blockN);
  return std::max(workTileCount / processorCount * estimateWorkTileCycles(meanTripCount),
                  estimateWorkTileCycles(tripCount));
}

/// Returns alternatives to the tile size of `baseSchedule`, for problems that it would pad or that
/// would underutilize the device. The list is short, since each may be another kernel to compile.
std::vector<Schedule> getAlternativeTileSizes(const Problem& problem, const Schedule& baseSchedule,
                                              QueryLengthClass shapeClass) {
  const auto& [variant, target, shape] = problem;
  std::vector<Schedule> schedules;
  const bool isLong = shapeClass == QueryLengthClass::Long;
  constexpr int kTextEncoderBlockN = 80; // For the 77 tokens of a text encoder.
  if (!target.isCuda()) {
    if (isLong) schedules.push_back(defaultSchedule(variant, target, QueryLengthClass::Medium));
    if (shapeClass >= QueryLengthClass::Medium && shape.keys <= 32)
      schedules.push_back(resizeTile(baseSchedule, baseSchedule.blockM, 32));
    if (isLong && shape.keys <= kTextEncoderBlockN)
      schedules.push_back(resizeTile(baseSchedule, baseSchedule.blockM, kTextEncoderBlockN));
    return schedules;
  }
  if (isLong) schedules.push_back(defaultSchedule(variant, target, QueryLengthClass::Short));
  if (isLong && baseSchedule.blockM > 128)
    schedules.push_back(resizeTile(baseSchedule, 128, baseSchedule.blockN));
  if (const int smallBlockN = isLong ? kTextEncoderBlockN : 64;
      shape.keys <= smallBlockN && baseSchedule.blockN > smallBlockN)
    schedules.push_back(resizeTile(baseSchedule, baseSchedule.blockM, smallBlockN));
  return schedules;
}

/// Whether the query and head counts are too small to occupy the device, and the KV sequence is
/// long. On the CPU this ignores `processorCount`, because results must not depend on it.
bool shouldSplitKv(const Problem& problem, const Schedule& schedule, int processorCount) {
  constexpr int kMinKeyCount = 1024, kMaxCpuWorkTiles = 16, kMaxCpuQueries = 16;
  const auto& [variant, target, shape] = problem;
  const int64_t workTileCount = shape.heads * shape.members;
  return !variant.tangents && shape.keys >= kMinKeyCount &&
         (target.isCuda() ? 2 * workTileCount <= processorCount && shape.queries <= schedule.blockM
                          : workTileCount <= kMaxCpuWorkTiles && shape.queries <= kMaxCpuQueries);
}

} // namespace

Shape quantizeProblemSize(const Shape& exact, bool deterministic) {
  return {deterministic ? 0 : quantizeSize(exact.heads), exact.members, quantizeSize(exact.queries),
          quantizeSize(exact.keys)};
}

QueryLengthClass classifyProblem(const Problem& problem, int processorCount) {
  const auto& [variant, target, shape] = problem;
  if (variant.backward) {
    // The classes have different reduction orders, and the CPU's class depends on its thread count.
    if (!shape.heads && !target.isCuda()) return QueryLengthClass::Short;
    return classifyBackward(target, shape.queries, shape.heads, processorCount);
  }
  // The backward must recompute identical scores, and smaller classes use another reduction order.
  const QueryLengthClass shapeClass = classifyShape(target, shape.queries);
  return variant.statistics ? std::max(shapeClass, QueryLengthClass::Short) : shapeClass;
}

bool dependsOnProcessorCount(const Problem& problem) {
  return problem.shape.heads && (problem.target.isCuda() || problem.variant.backward);
}

double estimateScheduleCycles(const Problem& problem, const Schedule& schedule,
                              int processorCount) {
  return estimateScheduleCycles(problem, schedule, processorCount,
                                problem.target.isCuda() ? CostParameters{} : kCpuCosts);
}

double estimateScheduleCycles(const Problem& problem, const Schedule& schedule, int processorCount,
                              const CostParameters& costs) {
  const Shape& shape = problem.shape;
  if (!dependsOnProcessorCount(problem)) processorCount = shape.heads ? kNominalThreadCount : 1;
  const double heads = std::max<int64_t>(shape.heads, 1), queryHeadsPerKvHead = shape.members;
  const double queries = shape.queries, keys = shape.keys;
  const auto estimateKernel = [&](const KernelWorkload& workload) {
    return estimateKernelCycles(problem, schedule, workload, processorCount, costs);
  };
  if (!problem.variant.backward)
    return estimateKernel({heads * queryHeadsPerKvHead, queries, keys, 1, 2});
  const int recomputedMatmulCount = schedule.fuseDkDv ? 0 : 1;
  if (schedule.dqReduction != DqReduction::Separate)
    return estimateKernel({heads, keys, queries, queryHeadsPerKvHead, 5 + recomputedMatmulCount});
  return estimateKernel({heads, keys, queries, queryHeadsPerKvHead, 4 + recomputedMatmulCount}) +
         estimateKernel({heads * queryHeadsPerKvHead, queries, keys, 1, 3});
}

Schedule selectSchedule(const Problem& problem, int processorCount) {
  const QueryLengthClass shapeClass = classifyProblem(problem, processorCount);
  Schedule best = defaultSchedule(problem.variant, problem.target, shapeClass);
  if (problem.variant.backward || !problem.shape.heads) return best;
  const bool needsBlockMask = best.buildBlockMask;
  // The default schedule is more reliable than the model, so an alternative must be 10% faster.
  double minCycles = 0.9 * estimateScheduleCycles(problem, best, processorCount);
  for (const Schedule& schedule : getAlternativeTileSizes(problem, best, shapeClass))
    if (const double cycles = estimateScheduleCycles(problem, schedule, processorCount);
        cycles < minCycles)
      std::tie(minCycles, best) = std::pair(cycles, schedule);
  best.buildBlockMask = needsBlockMask;
  best.splitKv = shouldSplitKv(problem, best, processorCount);
  return best;
}

} // namespace attnc
