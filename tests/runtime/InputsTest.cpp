#include "tests/runtime/FakeTensor.h"

#include <random>
#include <set>

namespace attnc::test {
namespace {

using Ints = std::vector<int64_t>;

template <typename Error = InputError>
void expectRefusal(const std::function<void(FakeCall&)>& spoil,
                   const std::vector<std::string>& parts) {
  FakeCall call;
  spoil(call);
  const int64_t launches = stats().launches;
  expectError<Error>([&] { forward(call.spec, call.args()); }, parts);
  EXPECT_EQ(stats().launches, launches);
}

Ints outputStrides(Ints shape, Ints strides) {
  FakeCall call;
  call.k.shape = call.v.shape = shape;
  call.q = {std::move(shape), std::move(strides)};
  const Layout layout = outputLayout({}, call.args());
  return {layout.strides.begin(), layout.strides.begin() + layout.ndim};
}

TEST(ValidatedInputs, MismatchedShapesNameBothValues) {
  expectRefusal([](FakeCall& c) { c.v.shape[kLength] = 6; }, {"v has kv_len 6", "k has 7"});
  expectRefusal([](FakeCall& c) { c.k.shape[kBatch] = 1; }, {"k has batch 1", "q has 2"});
  expectRefusal([](FakeCall& c) { c.v.shape[kBatch] = 3; }, {"v has batch 3", "k has 2"});
  expectRefusal([](FakeCall& c) { c.k.shape[kWidth] = 4; }, {"k has head_dim 4", "q has 8"});
  expectRefusal([](FakeCall& c) { c.v.shape[kHeads] = 4; }, {"v has kv_heads 4", "k has 2"});
  for (const int heads : {0, 3, 8})
    expectRefusal([&](FakeCall& c) { c.k.shape[kHeads] = c.v.shape[kHeads] = heads; },
                  {"k has " + std::to_string(heads) + " heads", "q's 4"});
  expectRefusal([](FakeCall& c) { c.k.shape = {2, 7, 8}; }, {"k has 3 dims", "q has 4"});
  expectRefusal([](FakeCall& c) { c.q.shape = {8}; }, {"q has shape (8)", "2 to 4 dims"});
  expectRefusal([](FakeCall& c) { c.q.shape = {1, 2, 4, 5, 8}; }, {"q has 5 dims"});
  expectRefusal([](FakeCall& c) { c.out.shape[kWidth] = 8; }, {"(2, 4, 5, 8)", "(2, 4, 5, 16)"});
}

TEST(ValidatedInputs, MustAgreeWithWhatTheSpecCompilesIn) {
  expectRefusal([](FakeCall& c) { c.spec.dtype = Dtype::BF16; }, {"dtype f16", "says bf16"});
  expectRefusal([](FakeCall& c) { c.spec.headDim = 64; }, {"head_dim 8", "says 64"});
  expectRefusal([](FakeCall& c) { c.spec.vHeadDim = 8; }, {"v_head_dim 16", "says 8"});
  expectRefusal([](FakeCall& c) { c.spec.mask = MaskKind::Bool; }, {"mask is missing"});
  expectRefusal([](FakeCall& c) { c.spec.scale = NAN; }, {"scale is nan"});
  expectRefusal([](FakeCall& c) { c.spec.causal = true; }, {"align", "(5)", "(7)", "bottom_right"});
  expectRefusal([](FakeCall& c) { c.spec.window.left = 2; }, {"align is missing", "window"});

  FakeCall call;
  call.spec = {.batch = 9, .heads = 9, .qLen = 9, .kvLen = 9};
  EXPECT_NO_THROW(call.plan()) << "the sample shape does not bind a call";
}

TEST(ValidatedInputs, RefusesOtherDtypesAndDevices) {
  expectRefusal([](FakeCall& c) { c.k.dtype.bits = 32; }, {"k has dtype f32", "q has f16"});
  expectRefusal([](FakeCall& c) { c.out.dtype.code = kDLBfloat; }, {"out has dtype bf16"});
  expectRefusal<UnsupportedError>([](FakeCall& c) { c.q.dtype = {kDLInt, 32, 1}; }, {"i32"});
  expectRefusal<UnsupportedError>([](FakeCall& c) { c.q.dtype.lanes = 4; }, {"float16x4"});
  expectRefusal<UnsupportedError>([](FakeCall& c) { c.q.dtype = kBoolDataType; }, {"dtype bool"});
  expectRefusal([](FakeCall& c) { c.v.device = {kDLCUDA, 1}; }, {"v is on device cuda:1", "cpu"});
  expectRefusal<UnsupportedError>([](FakeCall& c) { c.q.device = {kDLROCM, 0}; }, {"ROCm device"});
  expectRefusal<UnsupportedError>([](FakeCall& c) { c.q.device = {kDLMetal, 0}; }, {"type 8"});
  expectRefusal<UnsupportedError>([](FakeCall& c) { c.q.shape[3] = c.k.shape[3] = 513; },
                                  {"head_dim is 513", "512"});
}

TEST(ValidatedInputs, RefusesMalformedTensors) {
  expectError([] { forward({}, {}); }, {"q is missing"});
  expectRefusal([](FakeCall& c) { c.q.shape[kLength] = -1; }, {"(2, 4, -1, 8)", "from 0"});
  expectRefusal([](FakeCall& c) { c.k.address = 0; }, {"k has shape", "null data pointer"});
  expectRefusal([](FakeCall& c) { c.v.address += 1; }, {"v starts at", "multiple of 2"});
  expectRefusal([](FakeCall& c) { c.q.strides = {INT64_MIN, 40, 8, 1}; }, {"q has shape", "2^56"});
  expectRefusal([](FakeCall& c) { c.q.shape = {1 << 30, 1 << 30, 1 << 30, 8}; }, {"2^56"});
}

TEST(ValidatedInputs, MasksBroadcastFromTheRight) {
  for (const Ints& shape : {Ints{}, {7}, {1}, {5, 7}, {5, 1}, {4, 1, 7}, {2, 1, 1, 7}}) {
    FakeCall call;
    call.addMask(shape);
    EXPECT_NO_THROW(call.plan());
  }
  expectRefusal([](FakeCall& c) { c.addMask({2, 7}); }, {"shape (2, 7)", "(2, 4, 5, 7)"});
  expectRefusal([](FakeCall& c) { c.addMask({2, 2, 5, 7}); }, {"mask has shape (2, 2, 5, 7)"});
  expectRefusal([](FakeCall& c) { c.addMask({7}, dataTypeOf(Dtype::F64)); }, {"dtype f64", "f16"});
  expectRefusal(
      [](FakeCall& c) {
        c.addMask({7});
        c.spec.mask = MaskKind::Additive;
      },
      {"mask has dtype bool", "says additive"});
}

TEST(OutputLayout, IsDenseInTheOrderOfQ) {
  const Ints shape{2, 3, 5, 8};
  EXPECT_EQ(outputStrides(shape, {}), (Ints{120, 40, 8, 1}));
  EXPECT_EQ(outputStrides(shape, {120, 8, 24, 1}), (Ints{120, 8, 24, 1})) << "BSHD";
  EXPECT_EQ(outputStrides(shape, {24, 8, 48, 1}), (Ints{24, 8, 48, 1})) << "SBHD";
  EXPECT_EQ(outputStrides(shape, {360, 8, 72, 1}), (Ints{120, 8, 24, 1})) << "packed QKV";
  EXPECT_EQ(outputStrides(shape, {0, 40, 8, 1}), (Ints{120, 40, 8, 1})) << "expanded";
  EXPECT_EQ(outputStrides(shape, {0, 8, 24, 1}), (Ints{120, 8, 24, 1})) << "expanded BSHD";
  EXPECT_EQ(outputStrides(shape, {120, 40, 1, 5}), (Ints{120, 40, 8, 1})) << "transposed";
  EXPECT_EQ(outputStrides(shape, {-120, 40, -8, 1}), (Ints{120, 40, 8, 1})) << "reversed";
  EXPECT_EQ(outputStrides({1, 3, 5, 8}, {1, 8, 24, 1}), (Ints{120, 8, 24, 1})) << "size 1";
  EXPECT_EQ(outputStrides({3, 5, 8}, {8, 24, 1}), (Ints{8, 24, 1})) << "rank 3";
}

TEST(OutputLayout, AnEmptyOutputLaunchesNothing) {
  for (const Dim dim : {kBatch, kHeads, kLength}) {
    FakeCall call;
    for (FakeTensor* tensor : {&call.q, &call.k, &call.v, &call.out}) {
      tensor->shape[dim] = 0;
      tensor->address = 0;
      tensor->device = {kDLCUDA, 0};
    }
    const int64_t launches = stats().launches;
    EXPECT_EQ(outputLayout({}, call.args()).bytes, 0);
    forward({}, call.args());
    EXPECT_EQ(stats().launches, launches);
  }
}

TEST(Overlap, OutNeedsMemoryOfItsOwn) {
  expectRefusal([](FakeCall& c) { c.out.strides = {0, 80, 16, 1}; }, {"elements overlap"});
  expectRefusal([](FakeCall& c) { c.out.strides = {320, 80, 15, 1}; }, {"elements overlap"});
  expectRefusal([](FakeCall& c) { c.out.address = c.q.address; }, {"out overlaps q"});
  expectRefusal([](FakeCall& c) { c.out.address = c.v.address - 2; }, {"out overlaps v"});
}

TEST(Overlap, SlicesOfOnePackedBufferAreApart) {
  FakeCall call; // Of a (batch, length, 4, heads, dim) buffer.
  int64_t address = FakeCall::kApart;
  for (FakeTensor* tensor : {&call.q, &call.k, &call.v, &call.out}) {
    *tensor = {{2, 3, 5, 8}, {480, 8, 96, 1}, address};
    address += 2 * 24;
  }
  EXPECT_NO_THROW(call.plan());
  call.out.address += 2;
  expectError([&] { call.plan(); }, {"out overlaps q"});
}

TEST(Overlap, NeverMissesASharedElement) {
  std::mt19937 random(1); // NOLINT(bugprone-random-generator-seed)
  const auto draw = [&](std::multiset<int64_t>& addresses) {
    FakeTensor fake{{}, {}, 4096 + 2 * static_cast<int64_t>(random() % 40)};
    for (int dim = 0; dim < 3; ++dim) {
      fake.shape.push_back(1 + random() % 3);
      fake.strides.push_back(static_cast<int64_t>(random() % 31) - 10);
    }
    for (int64_t i = 0; i < fake.shape[0]; ++i)
      for (int64_t j = 0; j < fake.shape[1]; ++j)
        for (int64_t k = 0; k < fake.shape[2]; ++k)
          addresses.insert(fake.address +
                           2 * (i * fake.strides[0] + j * fake.strides[1] + k * fake.strides[2]));
    return Tensor::from("t", fake.view());
  };
  for (int trial = 0; trial < 5000; ++trial) {
    std::multiset<int64_t> first, second;
    const Tensor one = draw(first), other = draw(second);
    for (const int64_t address : first) {
      ASSERT_TRUE(first.count(address) == 1 || hasInternalOverlap(one)) << trial;
      ASSERT_TRUE(!second.contains(address) || overlap(one, other)) << trial;
    }
  }
}

} // namespace
} // namespace attnc::test
