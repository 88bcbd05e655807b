// Fits the constants of the GPU cost model to the tuner's timings.
#pragma once

#include "schedule/CostModel.h"
#include "schedule/CostParameters.h"
#include "support/Json.h"

#include <span>

namespace attnc {

struct ScheduleTiming {
  Schedule schedule;
  double seconds = 0;
};

struct TimedProblem {
  Problem problem;
  int smCount = 0;
  std::vector<ScheduleTiming> timings{};
};

/// Reads a tuning record with its `notes.timings`. Throws InputError.
TimedProblem parseTimedProblem(const Json& record);

struct FittedParameter {
  const char* name;
  double CostParameters::* member;
};

#define ATTNC_FITTED(name)                                                                         \
  FittedParameter { #name, &CostParameters::name }
inline constexpr std::array kFittedParameters{ATTNC_FITTED(mmaSyncMultiplyAddsPerCycle),
                                              ATTNC_FITTED(sharedMemoryBytesPerCycle),
                                              ATTNC_FITTED(l2BytesPerCycle),
                                              ATTNC_FITTED(instructionsPerScore),
                                              ATTNC_FITTED(instructionsPerAccumulator),
                                              ATTNC_FITTED(exposedFractionWithOverlap),
                                              ATTNC_FITTED(exposedFractionWithoutOverlap),
                                              ATTNC_FITTED(cyclesPerIteration),
                                              ATTNC_FITTED(cyclesPerWorkTile),
                                              ATTNC_FITTED(cyclesPerOutputElement),
                                              ATTNC_FITTED(splitKvMergeCycles)};
#undef ATTNC_FITTED
static_assert(sizeof(CostParameters) == kFittedParameters.size() * sizeof(double));

/// The model only ranks the schedules of one problem, so only their time ratios are fitted. A
/// constant that the timings do not determine keeps its present value.
CostParameters fitCostParameters(std::span<const TimedProblem> problems);

struct FitQuality {
  double rmsLogError = 0;
  /// The time of the model's top-ranked schedule divided by that of the fastest schedule: the
  /// geometric mean and the maximum over all problems.
  double meanSlowdown = 1;
  double maxSlowdown = 1;
};

FitQuality evaluateFit(std::span<const TimedProblem> problems, const CostParameters& costs);

} // namespace attnc
