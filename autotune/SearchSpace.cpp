#include "autotune/SearchSpace.h"

#include "schedule/CudaHeuristics.h"

#include <algorithm>
#include <set>

namespace attnc {
namespace {

struct TileSizes {
  std::vector<std::pair<int, int>> rowsAndWarps;
  std::vector<int> columns;
};

/// CPU tiles with at most this many rows accumulate each score in a different order.
constexpr int kMaxSmallBlockM = 4;

TileSizes getTileSizes(const Variant& variant, const Schedule& baseSchedule) {
  if (baseSchedule.mmaKind == MmaKind::Wgmma && variant.backward)
    return {{{128, 8}}, {32, 48, 64, 80}};
  if (baseSchedule.mmaKind == MmaKind::Wgmma)
    return {{{64, 4}, {128, 8}, {192, 12}}, {64, 80, 96, 128, 176, 192}};
  if (baseSchedule.mmaKind == MmaKind::MmaSync && variant.backward)
    return {{{64, 4}, {128, 8}}, {32, 64}};
  if (baseSchedule.mmaKind == MmaKind::MmaSync)
    return {{{64, 4}, {128, 4}, {128, 8}}, {32, 64, 128}};
  if (variant.backward) return {{{32, 0}, {64, 0}, {128, 0}}, {32, 64, 128}};
  if (baseSchedule.blockM <= kMaxSmallBlockM)
    return {{{baseSchedule.blockM, 0}}, {32, 64, 128, 256}};
  return {{{16, 0}, {32, 0}, {64, 0}, {128, 0}, {256, 0}}, {32, 64, 128, 256}};
}

/// Returns the cost model's selection and the default schedule of each applicable shape class.
std::vector<Schedule> getBaseSchedules(const Problem& problem, int processorCount) {
  const auto& [variant, target, shape] = problem;
  std::vector<Schedule> schedules{
      selectSchedule(problem, processorCount),
      defaultSchedule(variant, target, classifyProblem(problem, processorCount))};
  // `deterministic` excludes the other classes, whose reduction order may differ.
  if (shape.heads && (target.isCuda() || variant.backward))
    for (const QueryLengthClass shapeClass : {QueryLengthClass::Short, QueryLengthClass::Long})
      schedules.push_back(defaultSchedule(variant, target, shapeClass));
  return schedules;
}

std::set<Schedule> getVariations(const Variant& variant, const Schedule& baseSchedule) {
  std::set<Schedule> schedules{baseSchedule};
  const auto add = [&](auto member, auto value) {
    Schedule schedule = baseSchedule;
    schedule.*member = value;
    schedules.insert(schedule);
  };
  if (baseSchedule.mmaKind == MmaKind::Wgmma) {
    add(&Schedule::pipelineStageCount, 3);
    add(&Schedule::stationaryOperandStageCount, 1);
    add(&Schedule::overlapSoftmaxWithMma, false);
  }
  if (variant.mask && !variant.keep) add(&Schedule::buildBlockMask, !baseSchedule.buildBlockMask);
  if (!variant.backward && !variant.tangents) add(&Schedule::splitKv, !baseSchedule.splitKv);
  // The warp layout of the atomic dQ reduction is valid only for the base schedule's tile size.
  if (baseSchedule.dqReduction == DqReduction::Atomic) return schedules;
  if (variant.backward && baseSchedule.mmaKind != MmaKind::Vector) add(&Schedule::fuseDkDv, false);

  const TileSizes tileSizes = getTileSizes(variant, baseSchedule);
  for (const auto& [rows, warps] : tileSizes.rowsAndWarps)
    for (const int columns : tileSizes.columns) {
      Schedule schedule = resizeTile(baseSchedule, rows, columns);
      schedule.consumerWarpCount = warps;
      schedules.insert(schedule);
      // If this tile exceeds sm_90's shared memory, also try one stage for the stationary operand.
      if (baseSchedule.mmaKind != MmaKind::Wgmma) continue;
      if (getGpuSharedBytes(variant, schedule) <= Target{.sm = 90}.sharedBytes()) continue;
      schedule.stationaryOperandStageCount = 1;
      schedules.insert(schedule);
    }
  return schedules;
}

/// Returns the fraction of a thread's registers used by accumulators, scores and 16-bit
/// probabilities.
double estimateRegisterUtilization(const Variant& variant, const Schedule& schedule) {
  const int threadCount = 32 * schedule.consumerWarpCount;
  const int accumulatorColumns = schedule.headDimTileSize ? schedule.headDimTileSize
                                 : !variant.backward      ? variant.valueDim
                                 : schedule.fuseDkDv ? variant.headDim + variant.valueDim
                                                     : std::max(variant.headDim, variant.valueDim);
  const double scoreColumns = (variant.backward ? 2.5 : 1.5) * schedule.blockN;
  const double registersPerThread = schedule.consumerWarpCount > 8 ? 160 : 240;
  return schedule.blockM *
         (accumulatorColumns * (schedule.promoteAccumulator ? 2 : 1) + scoreColumns) / threadCount /
         registersPerThread;
}

bool fitsResources(const Problem& problem, const Schedule& schedule, const Schedule& baseSchedule) {
  if (!problem.target.isCuda()) return true;
  const Variant& variant = problem.variant;
  return getGpuSharedBytes(variant, schedule) <= problem.target.sharedBytes() &&
         estimateRegisterUtilization(variant, schedule) <=
             std::max(0.85, estimateRegisterUtilization(variant, baseSchedule));
}

std::set<Schedule> getLegalSchedules(const Problem& problem, int processorCount) {
  std::set<Schedule> schedules;
  for (const Schedule& baseSchedule : getBaseSchedules(problem, processorCount)) {
    schedules.insert(baseSchedule);
    for (const Schedule& schedule : getVariations(problem.variant, baseSchedule)) {
      // These fields determine the reduction order, and therefore the rounding.
      const bool requiresSameOrder = !problem.shape.heads || baseSchedule.promoteAccumulator;
      const bool hasSameOrder = schedule.blockM == baseSchedule.blockM &&
                                schedule.blockN == baseSchedule.blockN &&
                                schedule.buildBlockMask == baseSchedule.buildBlockMask &&
                                schedule.splitKv == baseSchedule.splitKv;
      if (fitsResources(problem, schedule, baseSchedule) && (hasSameOrder || !requiresSameOrder))
        schedules.insert(schedule);
    }
  }
  return schedules;
}

} // namespace

std::vector<Schedule> getCandidateSchedules(const Problem& problem, int processorCount) {
  const Schedule selected = selectSchedule(problem, processorCount);
  const auto estimateCycles = [&](const Schedule& schedule) {
    return estimateScheduleCycles(problem, schedule, processorCount);
  };
  std::vector<Schedule> schedules;
  for (const Schedule& schedule : getLegalSchedules(problem, processorCount))
    if (schedule != selected && estimateCycles(schedule) <= 2 * estimateCycles(selected) &&
        (!schedule.splitKv || problem.shape.queries <= schedule.blockM))
      schedules.push_back(schedule);
  std::ranges::sort(schedules, {}, [&](const Schedule& schedule) {
    return std::pair(estimateCycles(schedule), schedule);
  });
  schedules.insert(schedules.begin(), selected);
  return schedules;
}

} // namespace attnc
