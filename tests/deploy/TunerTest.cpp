// Each test runs on the CPU, and on whichever GPU the driver gives.
#include "autotune/Search.h"
#include "autotune/SearchSpace.h"
#include "runtime/aot/SampleCalls.h"
#include "runtime/device/DeviceQuery.h"
#include "runtime/storage/FormatKernelKey.h"
#include "tests/runtime/Support.h"

namespace attnc::test {
namespace {

/// Gives the same real kernel for every schedule, but spoilt for all except the first.
class FaultInjectingCompiler final : public Compiler {
public:
  explicit FaultInjectingCompiler(std::function<void(Artifact&)> spoil)
      : spoil_(std::move(spoil)) {}

  Artifact compile(const Variant& variant, const Schedule& schedule,
                   const Target& target) const override {
    static std::optional<Artifact> real;
    if (!real || real->target != target)
      real = getLinkedCompiler()->compile(variant, schedule, target);
    Artifact artifact = *real;
    if (compiles_++ > 0) spoil_(artifact);
    return artifact;
  }

  std::string emit(const Variant&, const Schedule&, const Target&, Stage) const override {
    return {};
  }
  std::string toolVersion(const Target&) const override { return {}; }
  std::unique_ptr<CpuCode> load(const Artifact& artifact) const override {
    return getLinkedCompiler()->load(artifact);
  }

private:
  std::function<void(Artifact&)> spoil_;
  mutable int compiles_ = 0;
};

class Tuner : public testing::TestWithParam<int> {
protected:
  void SetUp() override {
    if (GetParam() >= 0 && !supports({}, "cuda")) GTEST_SKIP() << "no GPU";
  }
  void TearDown() override { setThreads(0); }

  static TuningProblem subjectOf(const std::string& json, Direction direction) {
    TuningProblem subject{
        .spec = Spec::parse(json), .tensors = {}, .direction = direction, .gpu = GetParam()};
    subject.tensors = makeSampleInputs(subject.spec);
    addResults(subject.spec, subject.tensors, {"out", "statistics"});
    if (direction == Direction::Backward) addTrainingResults(subject.spec, subject.tensors);
    return subject;
  }

  /// The default's own results are held to the reference by the conformance tests.
  void expectEveryCandidateRight(const std::string& json, Direction direction) {
    const TuningProblem subject = subjectOf(json, direction);
    Dispatcher cache(getLinkedCompiler());
    CandidateRunner trial(subject, cache);
    // Those of a large shape, which the model rules out fewest of.
    Problem problem = trial.call().problem;
    problem.shape = quantizeProblemSize({64, 1, 4096, 4096}, subject.spec.deterministic);
    const std::vector<Schedule> schedules = getCandidateSchedules(problem, 4);
    EXPECT_TRUE(schedules.size() > 1 || subject.spec.deterministic);
    for (const Schedule& schedule : schedules) {
      const KernelKey key{problem.variant, schedule, problem.target};
      SCOPED_TRACE(describe(key));
      const LoadedKernel kernel(cache.loadOrCompile(subject.spec, key), getLinkedCompiler());
      if (schedule == schedules[0]) trial.setReference(kernel);
      EXPECT_TRUE(trial.matchesReference(kernel));
    }
  }

  Tuned searchWith(const std::function<void(Artifact&)>& spoil, const Progress& progress = {}) {
    setThreads(1); // So that the default is compiled first.
    const FaultInjectingCompiler compiler(spoil);
    Dispatcher cache(&compiler);
    const ScopedVariable noDisk("ATTNC_CACHE_LIMIT_MB", "0");
    const char* spec = R"({"dtype": "f16", "heads": 2, "q_len": 40, "kv_len": 96, "head_dim": 32})";
    return search(cache, subjectOf(spec, Direction::Forward), 600, progress);
  }

  ScopedCache disk;
  ScopedVariable records{"ATTNC_TUNING_DIR", disk.folder() / "records"};
};

TEST_P(Tuner, EveryForwardCandidateIsRight) {
  expectEveryCandidateRight(R"({"dtype": "bf16", "heads": 1, "q_len": 260, "head_dim": 64,
                                "causal": true})",
                            Direction::Forward);
}

TEST_P(Tuner, EveryBackwardCandidateIsRight) {
  expectEveryCandidateRight(R"({"dtype": "f16", "heads": 2, "kv_heads": 1, "q_len": 90,
                                "kv_len": 150, "head_dim": 32})",
                            Direction::Backward);
}

TEST_P(Tuner, UnderDeterministicEveryCandidateGivesTheSameBits) {
  expectEveryCandidateRight(R"({"dtype": "f16", "heads": 1, "q_len": 270, "head_dim": 24,
                                "mask": "bool", "window": [100, 7], "deterministic": true})",
                            Direction::Forward);
}

// For trying other specs by hand, with --gtest_also_run_disabled_tests.
TEST_P(Tuner, DISABLED_EveryCandidateOfAGivenSpecIsRight) {
  const char* spec = std::getenv("ATTNC_TEST_SPEC");
  ASSERT_TRUE(spec);
  for (const Direction direction : {Direction::Forward, Direction::Backward})
    expectEveryCandidateRight(spec, direction);
}

TEST_P(Tuner, AWrongCandidateIsRejectedHoweverFast) {
  const auto replace = [](Artifact& artifact, std::string_view from, const char* to) {
    *std::ranges::find(artifact.parameters, from) = to;
  };
  const std::vector<std::function<void(Artifact&)>> faults{
      [](Artifact& artifact) { artifact.kernels.clear(); },
      [&](Artifact& artifact) { replace(artifact, "size.j", "size.i"); }, // Skips the last keys.
      [&](Artifact& artifact) { replace(artifact, "k", "v"); },
      [](Artifact&) { throw CompilerError("no"); }};
  for (const auto& fault : faults) {
    const Tuned tuned = searchWith(fault);
    EXPECT_GT(tuned.rejected, 0);
    EXPECT_EQ(tuned.rejected, tuned.candidates - 1);
    EXPECT_EQ(tuned.bestSchedule, tuned.defaultSchedule);
  }
}

TEST_P(Tuner, AStoppedSearchKeepsWhatItCompared) {
  const auto stoppedAfter = [&](int tried) {
    return searchWith([](Artifact&) {}, [&](const Tuned& tuned) { return tuned.tried < tried; });
  };
  EXPECT_EQ(stoppedAfter(1).record, "");
  const Tuned tuned = stoppedAfter(2);
  EXPECT_EQ(std::pair(tuned.tried, tuned.rejected), std::pair(2, 0));
  EXPECT_LE(tuned.bestSeconds, tuned.defaultSeconds);
  EXPECT_EQ(TuningRecord::load(tuned.record).machine.model, getDeviceModelName(GetParam()));
}

TEST_P(Tuner, ReportsThroughTheCApi) {
  attnc_spec* spec = nullptr;
  ASSERT_EQ(
      attnc_spec_create(R"({"dtype": "f16", "q_len": 1, "kv_len": 200, "head_dim": 16})", &spec),
      ATTNC_OK);
  std::string record;
  attnc_tune_args args{};
  args.size = sizeof args;
  args.device = GetParam() < 0 ? "cpu" : "cuda";
  args.context = &record;
  args.progress = [](const attnc_tuned* tuned, void* context) -> int32_t {
    *static_cast<std::string*>(context) = tuned->record;
    return tuned->tried < 2;
  };
  EXPECT_EQ(attnc_tune(spec, &args), ATTNC_OK) << attnc_last_error();
  EXPECT_EQ(fs::path(record).parent_path(), getTuningDirectory());
  args.budget_seconds = -1;
  EXPECT_EQ(attnc_tune(spec, &args), ATTNC_INVALID_INPUT);
  attnc_spec_destroy(spec);
}

INSTANTIATE_TEST_SUITE_P(, Tuner, testing::Values(-1, 0),
                         [](const auto& info) { return info.param < 0 ? "Cpu" : "Gpu"; });

} // namespace
} // namespace attnc::test
