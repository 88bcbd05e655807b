// What the backward and dropout check and plan. No kernel runs here.
#include "ir/kernel/Philox.h"
#include "tests/runtime/FakeTensor.h"

namespace attnc::test {
namespace {

struct FakeBackward : FakeCall {
  FakeTensor statistics{{2, 4, 2, 8}, {}, 6 * kApart, dataTypeOf(Dtype::F32)};
  FakeTensor dOut{out.shape, {}, 7 * kApart};
  FakeTensor dK{k.shape, {}, 8 * kApart};
  std::optional<FakeTensor> dMask;
  int64_t workspace = 10 * kApart;
  std::optional<RandomState> random;

  BackwardArgs backwardArgs() {
    return {.q = q.view(),
            .k = k.view(),
            .v = v.view(),
            .mask = mask ? mask->view() : nullptr,
            .out = out.view(),
            .statistics = statistics.view(),
            .random = random,
            .dOut = dOut.view(),
            .dK = dK.view(),
            .dMask = dMask ? dMask->view() : nullptr,
            .workspace = reinterpret_cast<void*>(workspace),
            .workspaceBytes = 4096};
  }

  KernelKey key(const Target& target) {
    return keyOf(planCall(spec, ValidatedOperands(spec, backwardArgs()), {}, target));
  }
};

void expectRefusal(const std::function<void(FakeBackward&)>& spoil, const std::string& message) {
  FakeBackward call;
  spoil(call);
  expectError([&] { backward(call.spec, call.backwardArgs()); }, {message});
}

TEST(Backward, RefusesTensorsThatDoNotFit) {
  using CallPlan = FakeBackward;
  expectRefusal([](CallPlan& c) { c.dOut.shape[kLength] = 6; }, "d_out has shape (2, 4, 6, 16)");
  expectRefusal([](CallPlan& c) { c.dK.dtype.bits = 32; }, "d_k has dtype f32, but must have f16");
  expectRefusal([](CallPlan& c) { c.dK.strides = {0, 56, 8, 1}; }, "elements overlap");
  expectRefusal([](CallPlan& c) { c.dK.address = c.dOut.address; }, "d_k overlaps d_out");
  expectRefusal([](CallPlan& c) { c.workspace = c.out.address - 16; }, "workspace overlaps out");
  expectRefusal([](CallPlan& c) { c.workspace += 8; }, "multiple of 16");
  expectRefusal([](CallPlan& c) { c.workspace = 0; }, "null data pointer");
  expectRefusal([](CallPlan& c) { c.statistics.address += 4; }, "multiple of 16");
  expectRefusal([](CallPlan& c) { c.statistics.strides = {16, 32, 8, 1}; },
                "must have (64, 16, 8, 1)");
  expectRefusal([](CallPlan& c) { c.dMask = c.dK; }, "mask is missing");
  expectRefusal([](CallPlan& c) { c.spec.dropout = 0.5; }, "random is missing");
  expectRefusal([](CallPlan& c) { c.spec.dropout = NAN; }, "dropout is nan");
  const uint64_t seed = 0;
  expectRefusal([&](CallPlan& c) { c.random = {.seedAt = &seed}; }, "both addresses or neither");
}

TEST(Backward, CompilesInOnlyWhatIsAskedFor) {
  FakeBackward call;
  call.spec.deterministic = true;
  call.addMask({4, 1, 7}, dataTypeOf(Dtype::F32));
  call.dMask = call.mask;
  const Variant variant = call.key({.sm = 90}).variant;
  EXPECT_EQ(variant.backward, (Backward{.dK = LayoutClass::Aligned,
                                        .dMask = MaskGradient{false, true, false, true},
                                        .deterministic = true}));
  EXPECT_EQ(variant.dropout, Dropout::None);
}

TEST(Backward, DeterministicCpuKernelsIgnoreTheThreadCount) {
  FakeBackward call;
  call.spec.deterministic = true;
  setThreads(1);
  const KernelKey alone = call.key({});
  setThreads(64);
  EXPECT_EQ(call.key({}), alone);
  setThreads(0);
}

TEST(Dropout, DrawsAFreshSeedOnlyWhenItNeedsOne) {
  const ScopedCache disk;
  FakeCall call;
  EXPECT_EQ(forward({}, call.args()), RandomState{});
  EXPECT_EQ(forward({.dropout = 0.5, .seed = 7}, call.args()), RandomState{.seed = 7});
  EXPECT_NE(forward({.dropout = 0.5}, call.args()), forward({.dropout = 0.5}, call.args()));
}

TEST(Dropout, SpecKeysAreCheckedAndWrittenBack) {
  const Spec spec{.dropout = 0.25, .seed = UINT64_MAX, .deterministic = true};
  EXPECT_EQ(Spec::parse(spec.toJson()), spec);
  expectError([] { Spec::parse(R"({"dropout": 1.5})"); }, {"dropout is 1.5", "0 to 1"});
  expectError([] { Spec::parse(R"({"seed": -1})"); }, {"seed is -1"});
  expectError([] { Spec::parse(R"({"seed": 18446744073709551616})"); }, {"2^64 - 1"});
}

// The known answers for seven rounds that the authors of Philox publish with Random123.
TEST(Dropout, UsesPhilox) {
  using Words = philox::Words<uint32_t>;
  EXPECT_EQ(philox::generate<uint32_t>({}, {}),
            (Words{0x5f6fb709, 0x0d893f64, 0x4f121f81, 0x4f730a48}));
  EXPECT_EQ(philox::generate<uint32_t>({~0U, ~0U, ~0U, ~0U}, {~0U, ~0U}),
            (Words{0x5207ddc2, 0x45165e59, 0x4d8ee751, 0x8c52f662}));
  EXPECT_EQ(philox::generate<uint32_t>({0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344},
                                       {0xa4093822, 0x299f31d0}),
            (Words{0x4dfccaba, 0x190a87f0, 0xc47362ba, 0xb6b5242a}));
}

} // namespace
} // namespace attnc::test
