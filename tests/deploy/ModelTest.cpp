#include "autotune/SearchSpace.h"
#include "runtime/storage/FormatKernelKey.h"
#include "schedule/CudaHeuristics.h"
#include "schedule/Legality.h"

#include <gtest/gtest.h>

namespace attnc::test {
namespace {

constexpr Target kAmpere{.sm = 80}, kHopper{.sm = 90}, kCpu{.cpu = CpuLevel::Avx2};

Variant halves(int headDim, bool causal = false) {
  Variant variant;
  variant.element = DataType::BF16;
  variant.headDim = variant.valueDim = headDim;
  variant.hasRightWindowBound = causal;
  return variant;
}

Schedule choice(const Variant& variant, const Target& target, const Shape& shape, int units) {
  return selectSchedule({variant, target, quantizeProblemSize(shape, false)}, units);
}

TEST(Model, KeepsTheKnownSchedulesOnLargeShapes) {
  for (const auto& [target, units] : {std::pair(kAmpere, 108), {kHopper, 132}, {kCpu, 16}})
    for (const int headDim : {64, 128, 256})
      for (const bool causal : {false, true})
        for (const int64_t length : {4096, 16384}) {
          const Variant variant = halves(headDim, causal);
          const Shape shape{16384 / length * 2048 / headDim, 1, length, length};
          EXPECT_EQ(describe(choice(variant, target, shape, units)),
                    describe(defaultSchedule(variant, target, QueryLengthClass::Long)))
              << "sm " << target.sm << ", head dim " << headDim << ", length " << length;
        }
}

TEST(Model, TakesSmallerTilesWhereLargeOnesWouldLeaveTheDeviceIdle) {
  const Shape shape{4, 1, 512, 512};
  for (const Target& target : {kAmpere, kHopper})
    EXPECT_LT(choice(halves(128), target, shape, 128).blockM,
              choice(halves(128), target, shape, 2).blockM)
        << "sm " << target.sm;
}

TEST(Model, TheCpuForwardIgnoresTheThreadCount) {
  for (const int64_t heads : {1, 3, 64})
    for (const int64_t length : {1, 300, 512, 4096})
      EXPECT_EQ(choice(halves(64), kCpu, {heads, 1, length, length}, 1),
                choice(halves(64), kCpu, {heads, 1, length, length}, 256));
}

TEST(Model, AvoidsPadding) {
  EXPECT_EQ(choice(halves(40), kHopper, {64, 1, 4096, 77}, 132).blockN, 80);
  EXPECT_EQ(choice(halves(40), kCpu, {8, 1, 4096, 77}, 2).blockN, 80);
  EXPECT_EQ(choice(halves(24), kCpu, {24, 1, 21, 21}, 2).blockN, 32);
  EXPECT_EQ(choice(halves(64), kHopper, {4096, 1, 256, 256}, 132).blockM, 128) << "not 2 x 192";
}

TEST(Model, TheCpuDecodesEightHeadsOfAGroupInTilesOfFour) {
  const Schedule schedule = choice(halves(128), kCpu, {1, 1, 8, 8192}, 2);
  EXPECT_EQ(schedule.blockM, 4);
  EXPECT_TRUE(schedule.splitKv);
}

TEST(Model, UnderDeterministicIgnoresBatchAndDevice) {
  const auto chosen = [](int64_t heads, int units) {
    return selectSchedule({halves(64), kHopper, quantizeProblemSize({heads, 1, 512, 512}, true)},
                          units);
  };
  EXPECT_EQ(chosen(1, 132), chosen(4096, 4));
}

TEST(Candidates, FitAndKeepThePromisesOfTheDefault) {
  constexpr auto aligned = LayoutClass::Aligned;
  for (const Target& target : {kCpu, kAmpere, Target{.sm = 86}, kHopper})
    for (const int headDim : {16, 64, 96, 128, 192, 256})
      for (const int64_t queries : {1, 100, 4096})
        for (const bool isBackward : {false, true})
          for (const bool deterministic : {false, true}) {
            Variant variant = halves(headDim);
            variant.statistics = true;
            if (isBackward)
              variant.backward = {.dQ = aligned, .dK = aligned, .deterministic = deterministic};
            const Problem problem{variant, target,
                                  quantizeProblemSize({8, 1, queries, 4096}, deterministic)};
            const std::vector<Schedule> schedules = getCandidateSchedules(problem, 8);
            ASSERT_EQ(schedules.at(0), selectSchedule(problem, 8));
            for (const Schedule& schedule : schedules) {
              SCOPED_TRACE(describe(KernelKey{variant, schedule, target}));
              EXPECT_EQ(findScheduleViolation(problem, schedule), std::nullopt);
              EXPECT_EQ(schedule.mmaKind, schedules[0].mmaKind);
              if (target.isCuda())
                EXPECT_LE(getGpuSharedBytes(variant, schedule), target.sharedBytes());
              else
                EXPECT_GT(schedule.blockM, 4) << "fewer rows sum a score in another order";
              EXPECT_TRUE(!deterministic || schedule.dqReduction == DqReduction::Separate);
            }
          }
}

} // namespace
} // namespace attnc::test
