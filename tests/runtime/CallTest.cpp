#include "runtime/storage/Serialize.h"
#include "tests/runtime/FakeTensor.h"

#include <bit>
#include <set>

namespace attnc::test {
namespace {

using Ints = std::vector<int64_t>;
const std::array<Target, 4> kTargets{
    {{.cpu = CpuLevel::Avx2}, {.cpu = CpuLevel::Avx512Bf16}, {.sm = 80}, {.sm = 90}}};

Ints valuesOf(const CallPlan& call, const std::vector<std::string_view>& names) {
  Ints values;
  for (const std::string_view name : names)
    values.push_back(call.parameters.at(std::ranges::find(kLaunchParameterNames, name) -
                                        kLaunchParameterNames.begin()));
  return values;
}

Ints bandOf(const Spec& spec, int64_t queries, int64_t keys) {
  FakeCall call;
  call.spec = spec;
  call.setLengths(queries, keys);
  return valuesOf(call.plan(), {"band.low", "band.high"});
}

LayoutClass classOfK(Ints strides, int offsetBytes = 0, int64_t keys = 7) {
  FakeCall call;
  call.setLengths(5, keys);
  call.k.strides = std::move(strides);
  call.k.address += offsetBytes;
  return call.plan().problem.variant.k;
}

TEST(CallPlan, SplitsHeadsIntoGroups) {
  FakeCall fake;
  fake.addMask({4, 1, 7});
  const CallPlan call = fake.plan();
  EXPECT_EQ(valuesOf(call, {"size.b", "size.g", "size.r", "size.i", "size.j"}),
            (Ints{2, 2, 2, 5, 7}));
  EXPECT_EQ(valuesOf(call, {"q", "q.b", "q.g", "q.r", "q.i", "q.d"}),
            (Ints{fake.q.address, 160, 80, 40, 8, 1}));
  EXPECT_EQ(valuesOf(call, {"k", "k.b", "k.g", "k.j", "k.d"}),
            (Ints{fake.k.address, 112, 56, 8, 1}));
  EXPECT_EQ(valuesOf(call, {"v", "v.b", "v.g", "v.j", "v.e"}),
            (Ints{fake.v.address, 224, 112, 16, 1}));
  EXPECT_EQ(valuesOf(call, {"mask", "mask.b", "mask.g", "mask.r", "mask.i", "mask.j"}),
            (Ints{fake.mask->address, 0, 14, 7, 0, 1}));
  EXPECT_EQ(valuesOf(call, {"out", "out.b", "out.g", "out.r", "out.i", "out.e"}),
            (Ints{fake.out.address, 320, 160, 80, 16, 1}));
  EXPECT_EQ(std::bit_cast<double>(valuesOf(call, {"scale"})[0]), 1 / std::sqrt(8.0));
}

TEST(CallPlan, FoldsGroupedHeadsWhereTheStridesAllowIt) {
  const std::vector<std::string_view> names{"size.r", "size.i", "q.g", "q.r", "q.i"};
  FakeCall fake;
  EXPECT_EQ(valuesOf(fake.plan(), names), (Ints{1, 10, 80, 0, 8}));
  EXPECT_EQ(valuesOf(fake.plan(), {"fold.queries", "fold.members"}), (Ints{5, 2}));
  fake.q.strides = {160, 8, 32, 1};
  EXPECT_EQ(valuesOf(fake.plan(), names), (Ints{2, 5, 16, 8, 32})) << "heads inside queries";
  fake.setLengths(1, 7);
  EXPECT_EQ(valuesOf(fake.plan(), names), (Ints{1, 2, 16, 0, 8})) << "one query";
  fake.spec.batchInvariant = true;
  EXPECT_FALSE(fake.plan().problem.variant.packGqa);
}

TEST(CallPlan, NoSizeChangesABatchInvariantProblem) {
  for (const Target& target : kTargets) {
    for (const int64_t headDim : {7, 64}) {
      FakeCall call;
      call.spec.batchInvariant = true;
      call.q.shape[kWidth] = call.k.shape[kWidth] = headDim;
      const auto problemOf = [&](int64_t batch, int64_t queries, int64_t keys) {
        for (FakeTensor* x : {&call.q, &call.k, &call.v, &call.out}) x->shape[kBatch] = batch;
        call.setLengths(queries, keys);
        call.addMask({queries, keys});
        return call.plan(target).problem;
      };
      EXPECT_EQ(problemOf(1, 1, 1), problemOf(300, 4096, 200'000));
      EXPECT_EQ(problemOf(1, 8, 8), problemOf(2, 3, 1));
    }
  }
}

TEST(CallPlan, AddsTheByteOffset) {
  FakeTensor fake{{4}, {}, 4096};
  DLTensor tensor = *fake.view();
  tensor.byte_offset = 6;
  EXPECT_EQ(Tensor::from("t", &tensor).address, 4102);
}

TEST(CallPlan, CausalityAndWindowsBecomeABand) {
  EXPECT_EQ(bandOf({}, 5, 7), (Ints{-5, 7}));
  EXPECT_EQ(bandOf({.causal = true}, 5, 5), (Ints{-5, 0}));
  EXPECT_EQ(bandOf({.causal = true, .align = Align::TopLeft}, 2, 5), (Ints{-2, 0}));
  EXPECT_EQ(bandOf({.causal = true, .align = Align::BottomRight}, 2, 5), (Ints{-2, 3}));
  EXPECT_EQ(bandOf({.causal = true, .align = Align::BottomRight}, 5, 2), (Ints{-5, -3}));
  EXPECT_EQ(bandOf({.align = Align::BottomRight, .window = {1, 2}}, 4, 9), (Ints{4, 7}));
  EXPECT_EQ(bandOf({.causal = true, .window = {1, 2}}, 9, 9), (Ints{-1, 0}));
  EXPECT_EQ(bandOf({.align = Align::BottomRight, .window = {INT64_MAX, INT64_MAX}}, 4, 9),
            (Ints{-4, 9}));
  EXPECT_EQ(bandOf({.causal = true}, 4, 0), (Ints{-4, 0})) << "no keys need no alignment";
}

TEST(CallPlan, ClassifiesLayouts) {
  using enum LayoutClass;
  EXPECT_EQ(classOfK({}), Aligned);
  EXPECT_EQ(classOfK({0, 0, 8, 1}), Aligned) << "broadcast batch and heads";
  EXPECT_EQ(classOfK({16, 8, 3, 1}, 0, 1), Aligned) << "a dim of size 1 takes no part";
  EXPECT_EQ(classOfK({}, 2), Contiguous) << "base";
  EXPECT_EQ(classOfK({224, 112, 9, 1}), Contiguous) << "odd rows";
  EXPECT_EQ(classOfK({112, 56, 0, 1}), Contiguous) << "repeated rows";
  EXPECT_EQ(classOfK({-112, 56, 8, 1}), Contiguous) << "reversed";
  EXPECT_EQ(classOfK({int64_t{1} << 42, 56, 8, 1}), Contiguous) << "too far for a tensor map";
  EXPECT_EQ(classOfK({}, 0, 0), Contiguous) << "empty";
  EXPECT_EQ(classOfK({224, 112, 16, 2}), Strided);
}

TEST(CallPlan, ClassifiesMasks) {
  const auto operandOf = [](Ints shape) {
    FakeCall call;
    call.addMask(std::move(shape));
    return *call.plan().problem.variant.mask;
  };
  EXPECT_EQ(operandOf({5, 7}), (MaskOperand{DataType::Bool, LayoutClass::Contiguous, true}));
  EXPECT_EQ(operandOf({2, 1, 1, 7}), (MaskOperand{DataType::Bool, LayoutClass::Contiguous, false}));
  EXPECT_EQ(operandOf({5, 1}), (MaskOperand{DataType::Bool, LayoutClass::Strided, true}));
}

TEST(CallPlan, ALengthSweepNeedsAtMostSixKernels) {
  for (const Target& target : kTargets) {
    for (const int64_t headDim : {7, 64}) {
      std::set<std::string> keys;
      KernelKey last{};
      FakeCall call;
      call.spec = {.causal = true, .window = {.left = 100}};
      call.q.shape[kWidth] = call.k.shape[kWidth] = headDim;
      for (int64_t length = 1; length <= 4096; ++length) {
        call.setLengths(length, length);
        call.addMask({length, length});
        const KernelKey key = keyOf(call.plan(target));
        if (std::exchange(last, key) != key) keys.insert(serialize(key));
      }
      EXPECT_LE(keys.size(), 6U) << "sm " << target.sm << ", head dim " << headDim;
    }
  }
}

TEST(CallPlan, WhatIsPassedAtLaunchLeavesTheKeyAlone) {
  for (const Target& target : kTargets) {
    FakeCall call;
    call.spec = {.align = Align::TopLeft, .window = {2, 2}};
    call.setLengths(5, 100);
    const KernelKey key = keyOf(call.plan(target));
    call.spec = {.scale = -3, .align = Align::BottomRight, .window = {5000, 0}};
    call.setLengths(5, 3000);
    for (FakeTensor* tensor : {&call.q, &call.k, &call.v, &call.out}) tensor->shape[kBatch] = 70000;
    EXPECT_EQ(keyOf(call.plan(target)), key);
  }
}

TEST(CallPlan, EverythingCompiledInChangesTheKey) {
  const auto strided = [](FakeTensor& tensor) { tensor.strides = {4096, 512, 64, 2}; };
  const std::vector<std::function<void(FakeCall&)>> changes{
      [](FakeCall&) {},
      [](FakeCall& c) { c.setDtype(Dtype::BF16); },
      [](FakeCall& c) { c.setDtype(Dtype::F32); },
      [](FakeCall& c) { c.q.shape[kWidth] = c.k.shape[kWidth] = 16; },
      [](FakeCall& c) { c.v.shape[kWidth] = c.out.shape[kWidth] = 8; },
      [](FakeCall& c) { c.spec.causal = true; },
      [](FakeCall& c) { c.spec.window.left = 1; },
      [](FakeCall& c) { c.addMask({7}); },
      [](FakeCall& c) { c.addMask({5, 7}); },
      [](FakeCall& c) { c.addMask({5, 1}); },
      [](FakeCall& c) { c.addMask({5, 7}, dataTypeOf(Dtype::F16)); },
      [](FakeCall& c) { c.addMask({5, 7}, dataTypeOf(Dtype::F32)); },
      [&](FakeCall& c) { strided(c.q); },
      [&](FakeCall& c) { strided(c.k); },
      [&](FakeCall& c) { strided(c.v); },
      [&](FakeCall& c) { strided(c.out); }};
  std::set<std::string> keys;
  for (const Target& target : kTargets) {
    for (const auto& change : changes) {
      FakeCall call;
      call.spec.align = Align::TopLeft;
      change(call);
      keys.insert(serialize(keyOf(call.plan(target))));
    }
  }
  EXPECT_EQ(keys.size(), kTargets.size() * changes.size());
}

TEST(CallPlan, TinyCallsStayOnOneThread) {
  FakeCall call;
  EXPECT_EQ(call.plan().usefulThreadCount, 1);
  call.setLengths(2048, 2048);
  EXPECT_GE(call.plan().usefulThreadCount, 256);
}

} // namespace
} // namespace attnc::test
