// The expected values here are literal, so that they do not follow a change to a default.
#include "autotune/SearchSpace.h"
#include "runtime/aot/SampleCalls.h"
#include "runtime/storage/KernelVersions.h"
#include "runtime/storage/Serialize.h"
#include "runtime/storage/TuningRecord.h"
#include "schedule/Legality.h"
#include "support/FileUtils.h"
#include "tests/runtime/Support.h"

#include <fstream>

namespace attnc::test {
namespace {

const fs::path kSamples = ATTNC_SAMPLES_DIRECTORY;

Json readSample(const char* name) { return Json::parse(readWholeFile(kSamples / name, 1 << 20)); }

TuningRecord parseVersion1(const Json& members) {
  Json record = readSample("v1-record.json");
  record.update(members);
  return TuningRecord::parse(record);
}

Variant planVariant(const Spec& spec) {
  SampleTensors tensors = makeSampleInputs(spec);
  addResults(spec, tensors, {"out"});
  return planSample(spec, tensors, {.cpu = CpuLevel::Avx2}, Direction::Forward, {}).problem.variant;
}

TEST(Version1, OmittedFieldsHaveTheDefaultsOfVersion1) {
  const TuningRecord record = parseVersion1(Json::parse(R"({
      "target": {}, "shape": {}, "schedule": {},
      "variant": {"head_dim": 8, "value_dim": 8, "mask": {}, "backward": {"d_mask": {}},
                  "tables": [{}], "ragged": {}}})"));
  EXPECT_EQ(record.toJson(), readSample("v2-defaults-record.json"));
}

TEST(Version1, EveryFieldReachesItsMember) {
  const TuningRecord record = parseVersion1(Json::parse(R"({
      "shape": {"heads": 2, "members": 3, "queries": 4, "keys": 5},
      "schedule": {"engine": "mma_sync", "rows": 2, "columns": 3, "granule": 4, "warps": 5,
                   "stages": 6, "outer_stages": 7, "accumulation": "atomic", "width": 8}})"));
  const Schedule& schedule = record.schedule;
  EXPECT_EQ(record.problem.shape, (Shape{.heads = 2, .members = 3, .queries = 4, .keys = 5}));
  EXPECT_EQ((std::array{schedule.blockM, schedule.blockN, schedule.headDimAlignment,
                        schedule.consumerWarpCount, schedule.pipelineStageCount,
                        schedule.stationaryOperandStageCount, schedule.headDimTileSize}),
            (std::array{2, 3, 4, 5, 6, 7, 8}));
  EXPECT_EQ(schedule.mmaKind, MmaKind::MmaSync);
  EXPECT_EQ(schedule.dqReduction, DqReduction::Atomic);

  for (const auto& [key, member] : {std::pair("overlap", &Schedule::overlapSoftmaxWithMma),
                                    {"share_sweeps", &Schedule::fuseDkDv},
                                    {"add_outside", &Schedule::promoteAccumulator},
                                    {"survey", &Schedule::buildBlockMask},
                                    {"in_order", &Schedule::preserveTileOrder},
                                    {"split_keys", &Schedule::splitKv}})
    for (const bool value : {false, true})
      EXPECT_EQ(parseVersion1({{"schedule", {{key, value}}}}).schedule.*member, value) << key;
  for (const auto& [key, member] : {std::pair("band_low", &Variant::hasLeftWindowBound),
                                    {"band_high", &Variant::hasRightWindowBound},
                                    {"statistics", &Variant::statistics},
                                    {"lse", &Variant::lse},
                                    {"long_sums", &Variant::needsAccumulatorPromotion},
                                    {"softcap", &Variant::softcap},
                                    {"folded", &Variant::packGqa},
                                    {"batch_invariant", &Variant::batchInvariant}}) {
    const Json variant{{"head_dim", 1}, {"value_dim", 2}, {key, true}};
    EXPECT_TRUE(parseVersion1({{"variant", variant}}).problem.variant.*member) << key;
  }
}

TEST(Version1, TangentsReachTheirMembers) {
  const TuningRecord record = parseVersion1(Json::parse(R"({"variant": {
      "head_dim": 1, "value_dim": 1,
      "tangents": {"q": "strided", "v": "aligned", "sinks": true, "out": "contiguous"}}})"));
  EXPECT_EQ(record.problem.variant.tangents, (Tangents{.q = LayoutClass::Strided,
                                                       .v = LayoutClass::Aligned,
                                                       .sinks = true,
                                                       .out = LayoutClass::Contiguous}));
}

/// A stored kernel is found by the canonical text of its expressions. If this fails, a function's
/// expansion has changed, and FormatV1.cpp must convert the old text.
TEST(Version1, ExpressionsMatchTheirStoredCanonicalText) {
  std::ifstream samples(kSamples / "v1-expressions.jsonl");
  int sampleCount = 0;
  for (std::string line; std::getline(samples, line); ++sampleCount) {
    const Json sample = Json::parse(line);
    Spec spec = Spec::parse(R"({"dtype": "f32", "heads": 1, "head_dim": 1, "q_len": 4,
                                "tensors": {"x": "f32"}})");
    spec.score = sample["expression"];
    const Json variant{{"head_dim", 1}, {"value_dim", 1}, {"score", sample["canonical"]}};
    EXPECT_EQ(parseVersion1({{"variant", variant}}).problem.variant.score.text(),
              planVariant(spec).score.text())
        << spec.score;
  }
  EXPECT_GT(sampleCount, 30);
}

TEST(Version1, TheSchedulesThatItsTunerCouldRecordAreLegal) {
  std::ifstream samples(kSamples / "v1-schedules.jsonl");
  int scheduleCount = 0;
  for (std::string line; std::getline(samples, line);) {
    Json sample = Json::parse(line);
    for (const Json& schedule : Json(sample["schedules"])) {
      sample["schedule"] = schedule;
      const TuningRecord record = parseVersion1(sample);
      EXPECT_EQ(findScheduleViolation(record.problem, record.schedule), std::nullopt)
          << sample["variant"] << schedule;
      ++scheduleCount;
    }
  }
  EXPECT_GT(scheduleCount, 100);
}

TEST(Version1, ARecordAppliesAlthoughItsScheduleIsNoCandidate) {
  const ScopedCache scratch;
  const ScopedVariable directory("ATTNC_TUNING_DIR", scratch.folder());
  Json stored = readSample("v1-record.json");
  stored["schedule"].update({{"columns", 16}, {"stages", 4}});
  fs::create_directory(scratch.folder());
  std::ofstream(scratch.folder() / "record.json") << stored;

  const TuningRecord record = TuningRecord::parse(stored);
  ASSERT_THAT(getCandidateSchedules(record.problem, record.machine.units),
              testing::Not(testing::Contains(record.schedule)));
  EXPECT_EQ(getTunedSchedule(readRecords(), record.problem, record.machine), record.schedule);
}

TEST(Version1, TuningAgainOverridesTheRecordAndKeepsItsFile) {
  const ScopedCache scratch;
  const ScopedVariable directory("ATTNC_TUNING_DIR", scratch.folder());
  TuningRecord record = TuningRecord::load(kSamples / "v1-record.json");
  record.schedule.blockN = 96;
  record.save({});
  for (const char* name : {"0.json", "z.json"})
    fs::copy_file(kSamples / "v1-record.json", scratch.folder() / name);
  EXPECT_EQ(readRecords().size(), 3);
  EXPECT_EQ(getTunedSchedule(readRecords(), record.problem, record.machine), record.schedule);
}

TEST(Version2, RoundTripsAndRequiresEveryField) {
  const Json stored = readSample("v2-defaults-record.json");
  EXPECT_EQ(TuningRecord::parse(stored).toJson(), stored);
  for (const char* section : {"target", "variant", "problem_size", "schedule"})
    for (const auto& field : stored[section].items()) {
      Json incomplete = stored;
      incomplete[section].erase(field.key());
      expectError([&] { TuningRecord::parse(incomplete); },
                  {std::string(section) + "." + field.key() + " is missing"});
    }
}

TEST(Version2, ErrorsNameTheFieldAndItsValue) {
  const auto expectRejected = [](const char* patch, const char* message) {
    Json stored = readSample("v2-defaults-record.json");
    stored.merge_patch(Json::parse(patch));
    expectError([&] { TuningRecord::parse(stored); }, {message});
  };
  expectRejected(R"({"schedule": {"block_m": "64"}})", R"(schedule.block_m is "64")");
  expectRejected(R"({"schedule": {"rows": 64}})", R"(schedule has the unknown key "rows")");
  expectRejected(R"({"variant": {"mask": {"layout": "x"}}})", R"(variant.mask.layout is "x")");
  expectRejected(R"({"variant": {"head_dim": 8192}})", "head_dim is 8192; expected 1 to 4096");
  expectRejected(R"({"problem_size": {"kv_len": -1}})", "problem_size.kv_len is -1");
  expectRejected(R"({"version": 3})", "format version 3");
}

TEST(Version2, StoresLaunchParametersUnderTheirStandardNames) {
  const Artifact artifact{.target = {},
                          .parameters = {"top", "top.i", "log_total.g", "band.low", "fold.queries",
                                         "fold.members", "units", "size.j"}};
  const std::string bytes = serialize(artifact);
  EXPECT_EQ(Json::from_msgpack(bytes)["parameters"],
            Json({"row_max", "row_max.i", "log2_row_sum.g", "window.low", "pack_gqa.q_len",
                  "pack_gqa.query_heads_per_kv_head", "processor_count", "size.j"}));
  EXPECT_EQ(deserializeArtifact(bytes).value().parameters, artifact.parameters);
}

TEST(KnownDefects, AffectOnlyTheListedKernelsOfRevision1) {
  const auto hasDefect = [](const char* keys, const Target& target) {
    Json spec{{"dtype", "f32"}, {"heads", 1}, {"head_dim", 4}, {"align", "top_left"}};
    spec.update(Json::parse(keys));
    const KernelKey key{planVariant(Spec::parse(spec.dump())), {}, target};
    EXPECT_EQ(findKnownDefect(key, KernelVersions().compilerRevision), "") << keys;
    return !findKnownDefect(key, 1).empty();
  };
  for (const Target& target : {Target{}, Target{.sm = 80}}) {
    EXPECT_EQ(hasDefect(R"({"tensors": {"kv_lens": "i32"}})", target), target.isCuda());
    EXPECT_EQ(hasDefect(R"({"tensors": {"q_offsets": "i32"}})", target), target.isCuda());
    EXPECT_TRUE(hasDefect(R"({"window": [3, null]})", target));
    EXPECT_TRUE(hasDefect(R"({"score": "s % 3"})", target));
    EXPECT_TRUE(hasDefect(R"json({"keep": "1 < fmod(0.5 * j, 3)"})json", target));
    EXPECT_FALSE(hasDefect(R"({"window": [null, 3]})", target));
    EXPECT_FALSE(hasDefect(R"({"causal": true, "keep": "j % 3 == 0"})", target));
  }
}

} // namespace
} // namespace attnc::test
