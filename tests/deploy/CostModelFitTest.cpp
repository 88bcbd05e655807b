#include "autotune/CostModelFit.h"

#include "autotune/SearchSpace.h"

#include <gtest/gtest.h>

namespace attnc::test {
namespace {

/// Timings of a device that follows the model with other constants.
std::vector<TimedProblem> simulateTimings(const CostParameters& costs,
                                          std::initializer_list<int64_t> lengths) {
  std::vector<TimedProblem> problems;
  for (const int headDim : {64, 128, 256})
    for (const int64_t length : lengths)
      for (const int64_t heads : {4, 64}) {
        Variant variant;
        variant.element = DataType::BF16;
        variant.headDim = variant.valueDim = headDim;
        TimedProblem& timed = problems.emplace_back(
            TimedProblem{{variant, {.sm = 90}, {heads, 1, length, length}}, 132});
        for (const Schedule& schedule : getCandidateSchedules(timed.problem, timed.smCount))
          timed.timings.push_back({schedule, 1e-9 * estimateScheduleCycles(timed.problem, schedule,
                                                                           timed.smCount, costs)});
      }
  return problems;
}

TEST(CostModelFit, PredictsProblemsThatItWasNotFittedTo) {
  CostParameters actual;
  actual.cyclesPerWorkTile *= 8;
  actual.cyclesPerIteration *= 4;
  actual.exposedFractionWithOverlap /= 3;
  const CostParameters fitted = fitCostParameters(simulateTimings(actual, {256, 1024, 8192}));

  const std::vector<TimedProblem> heldOut = simulateTimings(actual, {448, 3072});
  EXPECT_LT(evaluateFit(heldOut, fitted).rmsLogError, evaluateFit(heldOut, {}).rmsLogError / 5);
  EXPECT_LT(evaluateFit(heldOut, fitted).meanSlowdown, 1.005);
  // No candidate on sm_90 uses mma.sync.
  EXPECT_NEAR(fitted.mmaSyncMultiplyAddsPerCycle, CostParameters().mmaSyncMultiplyAddsPerCycle, 1);
}

} // namespace
} // namespace attnc::test
