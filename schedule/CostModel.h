#pragma once

#include "schedule/Heuristics.h"

namespace attnc {

/// The problem sizes that affect the choice of schedule.
struct Shape {
  int64_t heads = 1;   ///< batch * kv_heads, or 0 if the schedule must not depend on it.
  int64_t members = 1; ///< Query heads per KV head.
  int64_t queries = 1;
  int64_t keys = 1;

  auto operator<=>(const Shape&) const = default;
};

/// The inputs of schedule selection, except for the processor count.
struct Problem {
  Variant variant;
  Target target;
  Shape shape{};

  bool operator==(const Problem&) const = default;
};

/// Rounds the sizes up to four values per power of two, so that similar calls share a schedule.
/// With `deterministic`, the schedule depends on neither the batch size nor the processor count.
Shape quantizeProblemSize(const Shape& exact, bool deterministic);

/// `processorCount` is the SM count of a GPU, or the thread count on the CPU.
QueryLengthClass classifyProblem(const Problem& problem, int processorCount);

/// Whether the schedule may depend on the processor count. Tile sizes affect rounding, and the CPU
/// forward must be bitwise identical for every thread count.
bool dependsOnProcessorCount(const Problem& problem);

/// An approximate cycle count, valid only for ranking the schedules of one problem.
double estimateScheduleCycles(const Problem& problem, const Schedule& schedule, int processorCount);

/// Uses `costs` instead of the defaults in CostParameters.h, for fitting them.
struct CostParameters;
double estimateScheduleCycles(const Problem& problem, const Schedule& schedule, int processorCount,
                              const CostParameters& costs);

/// Selects the schedule of an untuned call, from a small set per variant.
Schedule selectSchedule(const Problem& problem, int processorCount);

} // namespace attnc
