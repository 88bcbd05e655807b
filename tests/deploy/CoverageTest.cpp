// Whatever way a spec is called, a bundle has a kernel for it. Nothing is compiled here.
#include "runtime/aot/EnumerateKernels.h"
#include "runtime/aot/SampleCalls.h"
#include "runtime/storage/Serialize.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace attnc::test {
namespace {

class RandomCalls {
public:
  RandomCalls(Spec spec, Target target) : spec_(std::move(spec)), target_(target) {}

  Problem next(bool ordinaryLayout) {
    Spec spec = spec_;
    spec.align = Align::BottomRight;
    spec.batch = pick({1, 3, 500});
    spec.kvHeads = pick({1, 2, 8});
    spec.heads = *spec.kvHeads * pick({1, 4});
    spec.qLen = pick({1, 2, 7, 64, 77, 300, 5000, 1 << 21});
    spec.kvLen = pick({0, 1, 5, 77, 5000, 1 << 21});
    spec.deterministic = flip();
    const bool isBackward = spec.kvLen != 0 && flip();
    const bool isTraining = isBackward || flip();
    if (!isTraining && flip()) spec.dropout = 0;

    SampleTensors tensors = makeSampleInputs(spec);
    if (spec.mask) {
      SampleTensor& mask = tensors.at("mask");
      mask.shape[kHeads] = *spec.heads;
      for (const Dim dim : {kBatch, kHeads, kLength})
        if (flip()) mask.shape[dim] = 1;
      if (spec.mask == MaskKind::Additive && flip()) mask.dtype = dataTypeOf(Dtype::F32);
    }
    std::vector<std::string> results{"out"};
    if (isTraining) results.emplace_back("statistics");
    const bool hasLse = flip();
    if (hasLse) results.emplace_back(isBackward ? "d_lse" : "lse");
    if (isBackward) {
      std::vector<std::string> gradients = gradientNames(tensors);
      if (hasLse) std::erase(gradients, "d_mask");
      std::ranges::shuffle(gradients, generator_);
      results.insert(results.end(), gradients.begin(),
                     gradients.begin() + 1 + generator_() % gradients.size());
      results.emplace_back("d_out");
    }
    addResults(spec, tensors, results);
    for (const char* name : {"q", "k", "v", "out", "d_out", "d_q", "d_k", "d_v"})
      if (tensors.contains(name) && !ordinaryLayout) scramble(tensors.at(name));

    static constexpr uint64_t counter = 0;
    const RandomState inMemory{.seedAt = &counter, .offsetAt = &counter};
    return planSample(spec, tensors, target_, isBackward ? Direction::Backward : Direction::Forward,
                      target_.isCuda() && flip() ? inMemory : RandomState{})
        .problem;
  }

private:
  int64_t pick(std::initializer_list<int64_t> values) {
    return values.begin()[generator_() % values.size()];
  }
  bool flip() { return generator_() % 2; }

  void scramble(SampleTensor& tensor) {
    std::array order{kBatch, kHeads, kLength, kWidth};
    std::ranges::shuffle(order, generator_);
    tensor.strides.resize(order.size());
    int64_t stride = pick({1, 1, 2});
    for (const Dim dim : order) {
      tensor.strides[dim] = stride;
      stride *= tensor.shape[dim] + pick({0, 1});
    }
  }

  Spec spec_;
  Target target_;
  std::mt19937 generator_{1}; // NOLINT(bugprone-random-generator-seed)
};

class Coverage : public testing::TestWithParam<const char*> {};

TEST_P(Coverage, ServesEveryCall) {
  const Spec spec = Spec::parse(GetParam());
  for (const Target& target : {Target{.cpu = CpuLevel::Avx2}, Target{.sm = 80}, Target{.sm = 90}}) {
    std::vector<KernelKey> kernels;
    enumerateKernels(spec, target, /*backward=*/true, kernels);
    std::cout << kernels.size() << " kernels for sm " << target.sm << '\n';
    RandomCalls calls(spec, target);
    int refused = 0;
    for (int call = 0; call < 2000; ++call) {
      try {
        const Problem problem = calls.next(call % 2);
        ASSERT_TRUE(hasCompatibleKernel(kernels, problem))
            << toJson(problem.variant) << " on sm " << target.sm;
      } catch (const InputError&) {
        ++refused;
      }
    }
    EXPECT_LT(refused, 1200);
  }
}

INSTANTIATE_TEST_SUITE_P(
    , Coverage,
    testing::Values(
        R"({"dtype": "bf16", "heads": 8, "head_dim": 128, "causal": true})",
        R"({"dtype": "f16", "heads": 8, "head_dim": 20, "mask": "bool"})",
        R"({"dtype": "f32", "heads": 1, "head_dim": 1, "window": [8, 8]})",
        R"({"dtype": "f16", "heads": 8, "head_dim": 64, "mask": "additive",
                        "dropout": 0.1})",
        R"({"dtype": "bf16", "heads": 8, "head_dim": 64, "softcap": 30,
                        "score": "s + slope[h] * (j - i) + near[j - i]", "keep": "doc[b, i] == doc[b, j]",
                        "tensors": {"slope": "f32", "near": "bf16", "doc": "i32", "sinks": "f32"}})",
        R"({"dtype": "f16", "heads": 8, "head_dim": 64, "causal": true, "align": "bottom_right",
                        "tensors": {"q_offsets": "i32", "kv_offsets": "i32"}})",
        R"({"dtype": "bf16", "heads": 8, "head_dim": 64, "page_size": 16, "mask": "bool",
                        "align": "bottom_right", "tensors": {"kv_lens": "i32", "page_table": "i32"}})",
        R"({"dtype": "bf16", "heads": 8, "head_dim": 64, "batch_invariant": true})"));

} // namespace
} // namespace attnc::test
