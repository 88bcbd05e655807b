#include "tests/runtime/FakeCompiler.h"
#include "tests/runtime/FakeTensor.h"

#include <thread>

namespace attnc {

const Compiler* getLinkedCompiler() {
  static const test::FakeCompiler compiler;
  return &compiler;
}

namespace test {
namespace {

using testing::HasSubstr;

struct CApi : testing::Test {
  CApi() { EXPECT_EQ(attnc_spec_create(R"({"scale": 2, "head_dim": 8})", &spec), ATTNC_OK); }
  ~CApi() override { attnc_spec_destroy(spec); }

  attnc_forward_args args() {
    const ForwardArgs given = call.args();
    attnc_forward_args args{};
    args.size = sizeof args;
    std::tie(args.q, args.k, args.v, args.out) = std::tie(given.q, given.k, given.v, given.out);
    return args;
  }

  ScopedCache disk;
  FakeCall call;
  attnc_spec* spec = nullptr;
};

TEST_F(CApi, DescribesTheOutputLaunchesAndCounts) {
  const attnc_forward_args given = args();
  attnc_layout layout{};
  layout.size = sizeof layout;
  ASSERT_EQ(attnc_output_layout(spec, &given, &layout), ATTNC_OK);
  EXPECT_THAT(layout.shape, testing::ElementsAre(2, 4, 5, 16));
  EXPECT_THAT(layout.strides, testing::ElementsAre(320, 80, 16, 1));
  EXPECT_EQ(std::tie(layout.ndim, layout.dtype.bits, layout.bytes), std::tuple(4, 16, 1280));

  const int64_t launches = stats().launches;
  ASSERT_EQ(attnc_forward(spec, &given), ATTNC_OK);
  EXPECT_EQ(FakeCompiler::lastScale, 2);
  attnc_stats counts{};
  counts.size = sizeof counts;
  ASSERT_EQ(attnc_get_stats(&counts), ATTNC_OK);
  EXPECT_EQ(counts.launches, launches + 1);
}

TEST_F(CApi, PassesNamedTensorsAndTheirTangents) {
  attnc_spec_destroy(spec);
  ASSERT_EQ(attnc_spec_create(R"({"scale": 3, "score": "s + x[h, j]"})", &spec), ATTNC_OK);
  FakeTensor x{{4, 7}, {1, 4}, 5 * FakeCall::kApart};
  const attnc_named_tensor named{"x", x.view()};
  attnc_forward_args given = args();
  EXPECT_EQ(attnc_forward(spec, &given), ATTNC_INVALID_INPUT);
  EXPECT_THAT(attnc_last_error(), HasSubstr("column 5: unknown name \"x\""));
  given.tensor_count = 1;
  EXPECT_EQ(attnc_forward(spec, &given), ATTNC_INVALID_INPUT);
  EXPECT_THAT(attnc_last_error(), HasSubstr("tensors is null"));
  given.tensors = &named;
  attnc_layout layout{};
  layout.size = sizeof layout;
  ASSERT_EQ(attnc_gradient_layout(spec, &given, "x", &layout), ATTNC_OK);
  EXPECT_THAT(layout.strides, testing::ElementsAre(7, 1, 0, 0));

  FakeTensor statistics{{2, 4, 2, 8}, {}, 6 * FakeCall::kApart, dataTypeOf(Dtype::F32)};
  FakeTensor tX{x.shape, {}, 7 * FakeCall::kApart};
  FakeTensor tOut{call.out.shape, {}, 8 * FakeCall::kApart};
  const attnc_named_tensor tangent{"x", tX.view()};
  attnc_jvp_args moved{};
  moved.size = sizeof moved;
  std::tie(moved.q, moved.k, moved.v, moved.out) = std::tie(given.q, given.k, given.v, given.out);
  moved.statistics = statistics.view();
  moved.tensors = &named;
  moved.tangents = &tangent;
  moved.tensor_count = moved.tangent_count = 1;
  moved.t_out = tOut.view();
  ASSERT_EQ(attnc_jvp(spec, &moved), ATTNC_OK) << attnc_last_error();
  EXPECT_EQ(FakeCompiler::lastScale, 3);
  moved.t_out = moved.out;
  EXPECT_EQ(attnc_jvp(spec, &moved), ATTNC_INVALID_INPUT);
  EXPECT_THAT(attnc_last_error(), HasSubstr("t_out overlaps out"));
}

TEST_F(CApi, RunsTheBackwardWithTheForwardsRandomState) {
  attnc_spec_destroy(spec);
  ASSERT_EQ(attnc_spec_create(R"({"dropout": 0.5, "seed": 18446744073709551615})", &spec),
            ATTNC_OK);
  FakeTensor statistics{{2, 4, 2, 8}, {}, 6 * FakeCall::kApart, dataTypeOf(Dtype::F32)};
  FakeTensor dK{call.k.shape, {}, 7 * FakeCall::kApart};
  attnc_random_state random{};
  attnc_forward_args given = args();
  given.statistics = statistics.view();
  given.random_used = &random;
  given.size = offsetof(attnc_forward_args, lse);
  ASSERT_EQ(attnc_forward(spec, &given), ATTNC_OK);
  EXPECT_EQ(random.seed, 0U) << "fields beyond the size are not the caller's";
  given.size = sizeof given;
  ASSERT_EQ(attnc_forward(spec, &given), ATTNC_OK);
  EXPECT_EQ(random.seed, UINT64_MAX);

  attnc_backward_args back{};
  back.size = sizeof back;
  std::tie(back.q, back.k, back.v, back.out) = std::tie(given.q, given.k, given.v, given.out);
  back.statistics = given.statistics;
  back.random = &random;
  back.d_out = given.out;
  back.d_k = dK.view();
  EXPECT_EQ(attnc_backward(spec, &back), ATTNC_OK) << "with a workspace of its own";
  back.workspace = reinterpret_cast<void*>(8 * FakeCall::kApart);
  back.workspace_bytes = 16;
  EXPECT_EQ(attnc_backward(spec, &back), ATTNC_INVALID_INPUT);
  EXPECT_THAT(attnc_last_error(), HasSubstr("workspace has 16 bytes, but this call needs 4096"));
  ASSERT_EQ(attnc_workspace_bytes(spec, &back, &back.workspace_bytes), ATTNC_OK);
  EXPECT_EQ(attnc_backward(spec, &back), ATTNC_OK);
  EXPECT_EQ(attnc_supports_backward(spec, "sm_75"), ATTNC_UNSUPPORTED);
}

TEST_F(CApi, EachKindOfFailureHasItsStatus) {
  attnc_spec* bad = spec;
  EXPECT_EQ(attnc_spec_create(R"({"heads": -1})", &bad), ATTNC_INVALID_INPUT);
  EXPECT_EQ(bad, nullptr);
  EXPECT_THAT(attnc_last_error(), HasSubstr("heads is -1"));

  EXPECT_EQ(attnc_supports(spec, "sm_90a"), ATTNC_OK);
  EXPECT_EQ(attnc_supports(spec, "sm_75"), ATTNC_UNSUPPORTED);
  EXPECT_THAT(attnc_last_error(), HasSubstr("sm_80 or newer"));

  const ScopedVariable noJit("ATTNC_NO_JIT", "1");
  call.setDtype(Dtype::F64);
  const attnc_forward_args given = args();
  EXPECT_EQ(attnc_forward(spec, &given), ATTNC_SYSTEM_ERROR);
  std::thread([] { EXPECT_STREQ(attnc_last_error(), ""); }).join();
}

TEST_F(CApi, NullPointersAreErrors) {
  const attnc_forward_args given = args();
  attnc_spec* made = nullptr;
  for (const attnc_status status :
       {attnc_spec_create(nullptr, &made), attnc_spec_create("{}", nullptr),
        attnc_supports(nullptr, "cpu"), attnc_supports(spec, nullptr),
        attnc_forward(nullptr, &given), attnc_forward(spec, nullptr),
        attnc_output_layout(spec, &given, nullptr), attnc_get_stats(nullptr)})
    EXPECT_EQ(status, ATTNC_INVALID_INPUT);
  attnc_spec_destroy(nullptr);
}

TEST_F(CApi, ALaterReleasesStructWorksUnlessItsNewFieldsAreSet) {
  struct {
    attnc_forward_args known;
    const void* added;
  } later{args(), nullptr};
  later.known.size = sizeof later;
  EXPECT_EQ(attnc_forward(spec, &later.known), ATTNC_OK);
  later.added = &later;
  EXPECT_EQ(attnc_forward(spec, &later.known), ATTNC_UNSUPPORTED);
  later.known.size = 0;
  EXPECT_EQ(attnc_forward(spec, &later.known), ATTNC_INVALID_INPUT);
  EXPECT_THAT(attnc_last_error(), HasSubstr("args->size is 0"));
}

} // namespace
} // namespace test
} // namespace attnc
