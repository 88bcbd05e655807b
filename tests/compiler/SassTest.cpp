// What can be read from Hopper's machine code without a GPU. It catches regressions, and does not
// predict time.

#include "tests/compiler/Sass.h"
#include "codegen/cuda/Nvrtc.h"
#include "ir/expression/Parser.h"
#include "jit/Lowering.h"
#include "schedule/Heuristics.h"

#include <gmock/gmock.h>

namespace attnc::test {
namespace {

struct HopperKernel {
  const char* name;
  Variant variant;
  /// The most instructions in the unmasked loop for each score that a thread holds.
  double instructionsPerScore = INFINITY;
  /// Whether the exponentials are meant to run while a product is in flight.
  bool overlaps = true;
};

void PrintTo(const HopperKernel& kernel, std::ostream* out) { *out << kernel.name; }

Variant full(int headDim) {
  Variant variant;
  variant.element = DataType::BF16;
  variant.headDim = variant.valueDim = headDim;
  return variant;
}

Variant causal(int headDim) {
  Variant variant = full(headDim);
  variant.hasRightWindowBound = true;
  return variant;
}

Variant backward(Variant variant) {
  constexpr auto aligned = LayoutClass::Aligned;
  variant.statistics = true;
  variant.backward = {.dQ = aligned, .dK = aligned, .dV = aligned};
  return variant;
}

Variant packed(Variant variant) {
  variant.ragged = {.queryOffsets = true, .keyOffsets = true};
  return variant;
}

Variant alibiInDocuments() {
  using enum Expression::Type;
  const Programs programs = parseScoreAndKeep("s + slope[h] * (j - i)", "doc[i] == doc[j]",
                                              TensorTypes{{"slope", Real}, {"doc", IntValue}});
  Variant variant = causal(128);
  variant.score = programs.score;
  variant.keep = programs.keep;
  variant.tables = {{DataType::F32, 1}, {DataType::I32, 1}};
  return variant;
}

Variant biased(Variant variant) {
  variant.mask = {.element = DataType::BF16, .layout = LayoutClass::Aligned};
  return variant;
}

Variant withDropout(Variant variant) {
  variant.dropout = Dropout::Immediate;
  return variant;
}

const std::array kKernels{
    HopperKernel{"D128Bias", biased(full(128))},
    HopperKernel{"D128DropoutBackward", backward(withDropout(full(128))), INFINITY, false},
    HopperKernel{"D128PackedPrograms", packed(alibiInDocuments())},
    HopperKernel{"D128ProgramsBackward", backward(alibiInDocuments()), INFINITY, false},
    HopperKernel{"D128PackedBackward", backward(packed(causal(128))), INFINITY, false},
    HopperKernel{"D64Backward", backward(full(64)), INFINITY, false},
    HopperKernel{"D64CausalBackward", backward(causal(64)), INFINITY, false},
    HopperKernel{"D128Backward", backward(full(128))},
    HopperKernel{"D128CausalBackward", backward(causal(128))},
    HopperKernel{"D64", full(64)},
    HopperKernel{"D64Causal", causal(64)},
    HopperKernel{"D128", full(128), 8.5},
    HopperKernel{"D128Causal", causal(128), 8.5},
    HopperKernel{"D256", full(256)},
    HopperKernel{"D256Causal", causal(256)},
};

/// The benchmark's other rows, of which only local memory and ptxas's messages are checked. The f32
/// backward is missing, since it reloads some addresses from local memory.
std::vector<HopperKernel> otherRows() {
  using enum Expression::Type;
  const auto with = [](Variant variant, auto member, auto value) {
    variant.*member = value;
    return variant;
  };
  const auto programmed = [](Variant variant, const char* score, const char* keep, Table table) {
    const Programs programs = parseScoreAndKeep(
        score, keep, TensorTypes{{"t", table.element == DataType::I32 ? IntValue : Real}});
    variant.score = programs.score;
    variant.keep = programs.keep;
    variant.tables = {table};
    return variant;
  };
  const Variant padding =
      with(full(128), &Variant::mask, MaskOperand{.layout = LayoutClass::Contiguous});
  const Variant window = with(causal(128), &Variant::hasLeftWindowBound, true);
  const Variant softcap = with(causal(128), &Variant::softcap, true);
  const Variant documents = programmed(causal(128), "", "t[i] == t[j]", {DataType::I32, 1});
  const Variant alibi = programmed(causal(128), "s + t[h] * (j - i)", "", {DataType::F32, 1});
  const Variant relative =
      programmed(full(128), "s + t[h, clamp(j - i, -128, 128) + 128]", "", {DataType::F32, 2});

  Variant biasGradient = backward(biased(full(128))), tableGradient = backward(relative);
  biasGradient.backward->dMask = {.batch = false};
  tableGradient.tables[0].derivative = true;
  constexpr auto aligned = LayoutClass::Aligned;
  const Variant tangent = with(with(full(128), &Variant::statistics, true), &Variant::tangents,
                               Tangents{aligned, aligned, aligned});
  return {{"D40", full(40)},
          {"D40Backward", backward(full(40))},
          {"D256Backward", backward(full(256))},
          {"D256CausalBackward", backward(causal(256))},
          {"Padding", padding},
          {"PaddingBackward", backward(padding)},
          {"Window", window},
          {"WindowBackward", backward(window)},
          {"Documents", documents},
          {"DocumentsBackward", backward(documents)},
          {"Dropout", withDropout(full(128))},
          {"Softcap", softcap},
          {"SoftcapBackward", backward(softcap)},
          {"Alibi", alibi},
          {"AlibiBackward", backward(alibi)},
          {"BiasBackward", biasGradient},
          {"Relative", relative},
          {"RelativeBackward", tableGradient},
          {"Wide", full(512)},
          {"WideBackward", backward(full(512))},
          {"F32", with(full(64), &Variant::element, DataType::F32)},
          {"Paged", with(full(128), &Variant::ragged, Ragged{.keyLengths = true, .pageSize = 16})},
          {"Tangent", tangent}};
}

auto is(const char* opcode) {
  return [=](const std::string& instruction) { return instruction.starts_with(opcode); };
}

constexpr Target kHopper{.sm = 90};

class Sass : public testing::TestWithParam<HopperKernel> {
protected:
  void SetUp() override {
    binary = compileCuda(Lowering(kernel.variant, schedule, kHopper).emit(Stage::Cuda), kHopper);
    // ptxas reports serialised products and a dropped setmaxnreg as information, and succeeds.
    ASSERT_THAT(binary.log, testing::HasSubstr("ptxas info"));
    EXPECT_THAT(binary.log, testing::Not(testing::HasSubstr("(C75")));
    loops = mainLoopsOf(binary.cubin);
    ASSERT_FALSE(loops.empty());
  }

  void expectNoLocalMemory() const {
    for (const Instructions& loop : loops)
      EXPECT_EQ(llvm::count_if(loop, is("LDL")) + llvm::count_if(loop, is("STL")), 0)
          << "in a loop of " << loop.size() << " instructions";
  }

  const HopperKernel& kernel = GetParam();
  const Schedule schedule = defaultSchedule(kernel.variant, kHopper, QueryLengthClass::Long);
  CudaBinary binary;
  std::vector<Instructions> loops;
};

TEST_P(Sass, HasTightMainLoops) {
  expectNoLocalMemory();
  const int scores = schedule.blockM * schedule.blockN / (32 * schedule.consumerWarpCount);
  for (const Instructions& loop : loops) {
    const auto powers = llvm::count_if(loop, is("MUFU.EX2"));
    EXPECT_GE(powers, scores) << "the loop is not a whole step";
    if (!kernel.overlaps) continue;
    const auto lastWait = std::find_if(loop.rbegin(), loop.rend(), is("WARPGROUP.DEPBAR"));
    EXPECT_GE(std::count_if(lastWait, loop.rend(), is("MUFU.EX2")), 0.75 * powers);
  }

  const Instructions& unmasked = *std::ranges::min_element(loops, {}, &Instructions::size);
  const double perScore = static_cast<double>(unmasked.size()) / scores;
  std::cout << unmasked.size() << " instructions, " << perScore << " a score\n";
  EXPECT_LE(perScore, kernel.instructionsPerScore);
}

INSTANTIATE_TEST_SUITE_P(, Sass, testing::ValuesIn(kKernels), testing::PrintToStringParamName());

class RowSass : public Sass {};

TEST_P(RowSass, KeepsMainLoopsInRegisters) { expectNoLocalMemory(); }

INSTANTIATE_TEST_SUITE_P(, RowSass, testing::ValuesIn(otherRows()),
                         testing::PrintToStringParamName());

} // namespace
} // namespace attnc::test
