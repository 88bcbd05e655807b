// The IR before the online-softmax pass is a program in its own right, and gives the same result.

#include "jit/Lowering.h"
#include "schedule/Heuristics.h"
#include "tests/compiler/EngineTest.h"

#include <bit>

namespace attnc::test {
namespace {

class OnlineSoftmax : public EngineTest {
protected:
  static constexpr int64_t kQueries = 200, kKeys = 300;

  void compare(Variant variant) const {
    // Only wgmma has no f32, whose tolerance is the sharper test.
    const bool isHalf = GetParam() == MmaKind::Wgmma;
    variant.element = isHalf ? DataType::F16 : DataType::F32;
    variant.headDim = variant.valueDim = static_cast<int>(columnsForStride(32));
    if (!target.isCuda()) variant.q = variant.k = variant.v = variant.out = LayoutClass::Contiguous;
    Schedule schedule = defaultSchedule(variant, target, QueryLengthClass::Long);
    schedule.buildBlockMask = false; // It would add loops and kernels of its own.

    const std::string unfused = Lowering(variant, schedule, target).print(LoweringStage::Tiled);
    const std::string fused = Lowering(variant, schedule, target).print(LoweringStage::Tile);
    ASSERT_EQ(llvm::StringRef(unfused).count("scf.for"), 3);
    ASSERT_EQ(llvm::StringRef(fused).count("scf.for"), 1);
    Schedule unfusedSchedule = schedule;
    unfusedSchedule.overlapSoftmaxWithMma = false; // It requires the fused loop.
    const TestMatrix before = attend(unfused, variant, unfusedSchedule);
    const TestMatrix after = attend(fused, variant, schedule);
    EXPECT_LT(relativeError(after, before), isHalf ? 1e-3 : 1e-5);
  }

private:
  /// Takes `text` as it is: from LoweringStage::Tile on, no pass fuses loops.
  TestMatrix attend(const std::string& text, const Variant& variant,
                    const Schedule& schedule) const {
    const Artifact artifact = Lowering(text, LoweringStage::Tile, schedule, target).compile();
    EXPECT_TRUE(usesEngine(artifact));

    const TestMatrix q(variant.element, kQueries, variant.headDim);
    const TestMatrix k(variant.element, kKeys, variant.headDim);
    const TestMatrix v(variant.element, kKeys, variant.valueDim);
    const TestMatrix mask(DataType::F32, kQueries, kKeys);
    TestMatrix out(variant.element, kQueries, variant.valueDim);
    std::mt19937 random(2); // NOLINT(bugprone-random-generator-seed)
    for (const TestMatrix* input : {&q, &k, &v, &mask}) input->randomize(random);

    // One head, whose first 20 queries see no key under the band.
    std::map<std::string, int64_t> parameters{{"size.b", 1},
                                              {"size.g", 1},
                                              {"size.r", 1},
                                              {"size.i", kQueries},
                                              {"size.j", kKeys},
                                              {"q.i", q.stride},
                                              {"k.j", k.stride},
                                              {"v.j", v.stride},
                                              {"mask.i", mask.stride},
                                              {"out.i", out.stride},
                                              {"band.low", -170},
                                              {"band.high", -20},
                                              {"scale", std::bit_cast<int64_t>(0.4)}};
    for (const std::string& name : artifact.parameters) parameters.emplace(name, 0);
    run(artifact, {{"q", &q}, {"k", &k}, {"v", &v}, {"mask", &mask}, {"out", &out}}, parameters);
    return out;
  }
};

TEST_P(OnlineSoftmax, KeepsTheResult) { compare({}); }

TEST_P(OnlineSoftmax, KeepsTheResultUnderABandAndABias) {
  Variant variant;
  variant.hasLeftWindowBound = variant.hasRightWindowBound = true;
  variant.mask = {.element = DataType::F32, .layout = LayoutClass::Contiguous};
  compare(variant);
}

INSTANTIATE_TEST_SUITE_P(, OnlineSoftmax, kEveryEngine, nameOfEngine);

} // namespace
} // namespace attnc::test
