#include "schedule/Legality.h"
#include "autotune/CandidateRunner.h"
#include "autotune/SearchSpace.h"
#include "runtime/aot/SampleCalls.h"
#include "runtime/storage/FormatKernelKey.h"
#include "runtime/storage/Serialize.h"
#include "tests/runtime/Support.h"

#include <random>

namespace attnc::test {
namespace {

constexpr Target kCpu{.cpu = CpuLevel::Avx2}, kSm80{.sm = 80}, kSm90{.sm = 90};

TuningProblem makeSubject(const std::string& spec, Direction direction, int gpu = -1) {
  TuningProblem subject{
      .spec = Spec::parse(spec), .tensors = {}, .direction = direction, .gpu = gpu};
  subject.tensors = makeSampleInputs(subject.spec);
  addResults(subject.spec, subject.tensors, {"out"});
  if (direction == Direction::Backward) {
    addResults(subject.spec, subject.tensors, {"statistics"});
    addTrainingResults(subject.spec, subject.tensors);
  }
  return subject;
}

Problem planProblem(const Json& keys, const Target& target, Direction direction) {
  Json spec{{"dtype", "bf16"}, {"heads", 8}, {"head_dim", 128}, {"q_len", 2048}};
  spec.update(keys);
  const TuningProblem subject = makeSubject(spec.dump(), direction);
  return planSample(subject.spec, subject.tensors, target, direction, {}).problem;
}

/// Applies `changes` to the default schedule, and expects a violation that contains `reason`.
void expectViolation(const Target& target, Direction direction, const char* keys,
                     const char* changes, const char* reason) {
  const Problem problem = planProblem(Json::parse(keys), target, direction);
  Json stored{{"schedule", toJson(selectSchedule(problem, 8))}};
  stored["schedule"].update(Json::parse(changes));
  EXPECT_THAT(findScheduleViolation(problem, readMember<Schedule>(stored, "schedule")),
              testing::Optional(testing::HasSubstr(reason)))
      << keys << changes;
}

TEST(Legality, GivesTheReasonForEachViolation) {
  constexpr Direction forward = Direction::Forward, backward = Direction::Backward;
  expectViolation(kCpu, forward, "{}", R"({"block_n": 257})", "expected a multiple of 16");
  expectViolation(kCpu, forward, "{}", R"({"block_m": 0})", "block_m is 0");
  expectViolation(kCpu, forward, "{}", R"({"mma_kind": "wgmma"})", "must be vector");
  expectViolation(kCpu, backward, "{}", R"({"block_m": 4})", "recomputes the scores");
  expectViolation(kCpu, backward, "{}", R"({"split_kv": true})", "only to the forward");
  expectViolation(kSm80, forward, "{}", R"({"mma_kind": "wgmma"})", "requires sm_90");
  expectViolation(kSm80, forward, "{}", R"({"consumer_warp_count": 0})", "warp_count is 0");
  expectViolation(kSm80, forward, "{}", R"({"block_m": 48, "consumer_warp_count": 4})",
                  "multiple of 64");
  expectViolation(kSm80, forward, R"({"head_dim": 512})", R"({"head_dim_tile_size": 0})",
                  "head_dim_tile_size is 0");
  expectViolation(kSm90, forward, R"({"dtype": "f32"})", R"({"mma_kind": "wgmma"})", "f16 or bf16");
  expectViolation(kSm90, forward, "{}",
                  R"({"mma_kind": "wgmma", "block_n": 256, "pipeline_stage_count": 4})",
                  "bytes of shared memory");
  expectViolation(kSm90, forward, R"({"kv_len": 4194304})", R"({"promote_accumulator": false})",
                  "requires promote_accumulator");
  expectViolation(kSm90, forward, R"({"deterministic": true})", R"({"split_kv": true})",
                  "deterministic");
  expectViolation(kCpu, backward, R"({"deterministic": true})", R"({"dq_reduction": "serial"})",
                  "deterministic");
  expectViolation(kSm90, forward, R"({"batch_invariant": true})", R"({"block_n": 16})",
                  "batch_invariant");
  for (const char* key :
       {"block_m", "block_n", "head_dim_alignment", "consumer_warp_count", "head_dim_tile_size"})
    for (const int value : {INT32_MIN, -16, INT32_MAX - 15})
      for (const Target& target : {kCpu, kSm80, kSm90})
        expectViolation(target, forward, "{}", Json{{key, value}}.dump().c_str(), key);
}

TEST(Legality, AcceptsEveryDefaultAndEveryCandidate) {
  const Json features = Json::parse(R"([
      {}, {"dtype": "f32"}, {"mask": "additive"}, {"deterministic": true}, {"v_head_dim": 32},
      {"batch_invariant": true}, {"keep": "j % 3 == 0", "dropout": 0.1}, {"kv_len": 4194304},
      {"align": "top_left", "tensors": {"q_offsets": "i32", "kv_offsets": "i32"}}])");
  for (const Target& target : {kCpu, kSm80, Target{.sm = 86}, kSm90})
    for (const int headDim : {1, 20, 64, 96, 128, 192, 256, 320, 512})
      for (const int queryCount : {1, 4, 100, 4096})
        for (const Direction direction : {Direction::Forward, Direction::Backward})
          for (const Json& feature : features) {
            Json keys{{"head_dim", headDim}, {"q_len", queryCount}, {"kv_len", 2048}};
            keys.update(feature);
            const Problem problem = planProblem(keys, target, direction);
            for (const Schedule& schedule : getCandidateSchedules(problem, 32))
              ASSERT_EQ(findScheduleViolation(problem, schedule), std::nullopt)
                  << describe(KernelKey{problem.variant, schedule, target});
          }
}

/// Draws schedules from all legal ones, most of which the tuner would never try.
Schedule drawLegalSchedule(const Problem& problem, std::mt19937& generator) {
  const auto draw = [&](int min, int max) {
    return std::uniform_int_distribution(min, max)(generator);
  };
  const bool isCuda = problem.target.isCuda();
  while (true) {
    const Schedule schedule{.mmaKind = static_cast<MmaKind>(draw(0, 2)),
                            .blockM = 16 * draw(1, 12),
                            .blockN = 16 * draw(1, isCuda ? 8 : 12),
                            .headDimAlignment = isCuda ? 16 * draw(1, 4) : 1,
                            .consumerWarpCount = isCuda ? draw(1, 12) : 0,
                            .pipelineStageCount = draw(1, 4),
                            .stationaryOperandStageCount = draw(1, 2),
                            .overlapSoftmaxWithMma = draw(0, 1) != 0,
                            .dqReduction = static_cast<DqReduction>(draw(0, 2)),
                            .fuseDkDv = draw(0, 1) != 0,
                            .promoteAccumulator = draw(0, 3) == 0,
                            .buildBlockMask = draw(0, 1) != 0,
                            .preserveTileOrder = draw(0, 3) == 0,
                            .splitKv = draw(0, 1) != 0};
    if (!findScheduleViolation(problem, schedule)) return schedule;
  }
}

class LegalSchedules : public testing::TestWithParam<int> {};

// --gtest_shuffle with --gtest_repeat draws other schedules.
TEST_P(LegalSchedules, GiveTheResultOfTheDefault) {
  if (GetParam() >= 0 && !supports({}, "cuda")) GTEST_SKIP() << "no GPU";
  const ScopedCache diskCache;
  Dispatcher cache(getLinkedCompiler());
  std::mt19937 generator(GTEST_FLAG_GET(shuffle) ? testing::UnitTest::GetInstance()->random_seed()
                                                 : 1);
  for (const Direction direction : {Direction::Forward, Direction::Backward}) {
    const TuningProblem subject = makeSubject(
        R"({"dtype": "f16", "heads": 2, "kv_heads": 1, "q_len": 130, "kv_len": 200, "head_dim": 24,
            "causal": true, "align": "bottom_right", "keep": "j // 50 != 1"})",
        direction, GetParam());
    CandidateRunner trial(subject, cache);
    const Problem& problem = trial.call().problem;
    for (int index = 0; index < 4; ++index) {
      const KernelKey key{problem.variant,
                          index ? drawLegalSchedule(problem, generator)
                                : selectSchedule(problem, 4),
                          problem.target};
      SCOPED_TRACE(toJson(key.schedule).dump());
      const LoadedKernel kernel(cache.loadOrCompile(subject.spec, key), getLinkedCompiler());
      if (index == 0) trial.setReference(kernel);
      EXPECT_TRUE(trial.matchesReference(kernel));
    }
  }
}

INSTANTIATE_TEST_SUITE_P(, LegalSchedules, testing::Values(-1, 0),
                         [](const auto& info) { return info.param < 0 ? "Cpu" : "Gpu"; });

} // namespace
} // namespace attnc::test
