#pragma once

#include "runtime/call/CallPlan.h"
#include "tests/runtime/Support.h"

namespace attnc::test {

/// Describes a tensor at an address that nothing reads.
struct FakeTensor {
  std::vector<int64_t> shape;
  std::vector<int64_t> strides{}; ///< Empty for row-major.
  int64_t address = 0;
  DLDataType dtype = dataTypeOf(Dtype::F16);
  DLDevice device{kDLCPU, 0};
  std::optional<DLTensor> described{};

  const DLTensor* view() {
    described = DLTensor{reinterpret_cast<void*>(address),
                         device,
                         static_cast<int>(shape.size()),
                         dtype,
                         shape.data(),
                         strides.empty() ? nullptr : strides.data(),
                         0};
    return &*described;
  }
};

/// The kernel of a call that has not been tuned.
inline KernelKey keyOf(const CallPlan& call) {
  const auto& [variant, target, shape] = call.problem;
  return {variant, selectSchedule(call.problem, target.isCuda() ? 132 : threads()), target};
}

/// A valid call, for a test to change one thing in.
struct FakeCall {
  static constexpr int64_t kApart = int64_t{1} << 40;

  Spec spec;
  FakeTensor q{{2, 4, 5, 8}, {}, 1 * kApart};
  FakeTensor k{{2, 2, 7, 8}, {}, 2 * kApart};
  FakeTensor v{{2, 2, 7, 16}, {}, 3 * kApart};
  FakeTensor out{{2, 4, 5, 16}, {}, 4 * kApart};
  std::optional<FakeTensor> mask;

  void addMask(std::vector<int64_t> shape, DLDataType dtype = kBoolDataType) {
    mask = FakeTensor{std::move(shape), {}, 5 * kApart, dtype};
  }

  void setLengths(int64_t queries, int64_t keys) {
    q.shape[kLength] = out.shape[kLength] = queries;
    k.shape[kLength] = v.shape[kLength] = keys;
  }

  void setDtype(Dtype dtype) { q.dtype = k.dtype = v.dtype = out.dtype = dataTypeOf(dtype); }

  ForwardArgs args() {
    return {q.view(), k.view(), v.view(), mask ? mask->view() : nullptr, out.view()};
  }

  CallPlan plan(const Target& target = {.sm = 90}) {
    const ValidatedOperands operands(spec, args());
    operands.checkMemory(spec);
    return planCall(spec, operands, {}, target);
  }
};

} // namespace attnc::test
