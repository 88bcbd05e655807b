// The whole library, with real kernels, on the CPU and on a GPU.
#include "reference/DeviceTensors.h"
#include "reference/Reference.h"
#include "tests/runtime/Support.h"

#include <atomic>
#include <thread>

namespace {
std::atomic<int64_t> allocations = 0;
} // namespace

// libattnc.so allocates through these too.
void* operator new(size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes ? bytes : 1)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }

namespace attnc::test {
namespace {

using cli::Workload;

constexpr DLDevice kCpu{kDLCPU, 0};

/// The process keeps its kernels, so a test that counts compiles needs a head dim of its own.
Spec sample(int64_t headDim, int64_t length = 70) {
  return {.dtype = Dtype::F16, .heads = 2, .qLen = length, .headDim = headDim};
}

bool matchesReference(const Spec& spec, DLDevice device) {
  Workload work = Workload::random(spec);
  const cli::DeviceTensors tensors(work, device);
  forward(spec, tensors.args());
  tensors.copyResultsToHost();
  return cli::checkAgainstReference(work).passed();
}

struct Library : testing::TestWithParam<std::string> {
  void SetUp() override {
    if (GetParam() == "Cuda" && !supports({}, "cuda")) GTEST_SKIP() << "no GPU";
  }

  static DLDevice device() { return GetParam() == "Cuda" ? DLDevice{kDLCUDA, 0} : kCpu; }

  ScopedCache disk;
};

INSTANTIATE_TEST_SUITE_P(On, Library, testing::Values("Cpu", "Cuda"),
                         [](const auto& test) { return test.param; });

TEST_P(Library, CallsThatDifferInOneFieldEachGetTheirOwnResult) {
  const std::vector<std::function<void(Spec&)>> changes{
      [](Spec&) {},
      [](Spec& spec) { spec.scale = -0.5; },
      [](Spec& spec) { spec.batch = 2; },
      [](Spec& spec) { spec.kvHeads = 1; },
      [](Spec& spec) { spec.kvLen = 33; },
      [](Spec& spec) { spec.align = Align::BottomRight; },
      [](Spec& spec) { spec.dtype = Dtype::BF16; },
      [](Spec& spec) { spec.vHeadDim = 16; },
      [](Spec& spec) { spec.causal = false; },
      [](Spec& spec) { spec.window.left = 5; },
      [](Spec& spec) { spec.window.left = 9; },
      [](Spec& spec) { spec.mask = MaskKind::Bool; }};
  for (const auto& change : changes) {
    Spec spec = sample(32);
    spec.kvLen = 90;
    spec.causal = true;
    spec.align = Align::TopLeft;
    change(spec);
    EXPECT_TRUE(matchesReference(spec, device())) << spec.toJson();
  }
}

TEST_P(Library, NewLengthsCompileAtMostSixKernels) {
  const Stats before = stats();
  const std::array lengths{1, 2, 3, 4, 5, 8, 9, 16, 17, 33, 64, 65, 128, 129, 257, 1025, 4096};
  for (const int64_t length : lengths) {
    Spec spec = sample(16, length);
    spec.heads = 1;
    spec.window = {3, 0};
    EXPECT_TRUE(matchesReference(spec, device())) << length;
  }
  EXPECT_LE(stats().compiles - before.compiles, 6);
  EXPECT_EQ(stats().launches - before.launches, std::ssize(lengths));
}

TEST_P(Library, ThreadsShareOneCompile) {
  const int64_t compiles = stats().compiles;
  std::array<std::jthread, 6> callers;
  for (std::jthread& caller : callers)
    caller = std::jthread([] { EXPECT_TRUE(matchesReference(sample(48), device())); });
  callers = {};
  EXPECT_EQ(stats().compiles, compiles + 1);
}

TEST_P(Library, TooManyTilesAreRefusedBeforeAnyLaunch) {
  constexpr int64_t batch = 1 << 16, heads = 1 << 15;
  std::array<int64_t, 4> shape{batch, heads, 1, 8}, repeated{0, 0, 8, 1};
  const auto at = [&](int64_t address, int64_t* strides) {
    return DLTensor{reinterpret_cast<void*>(address),
                    device(),
                    4,
                    dataTypeOf(Dtype::BF16),
                    shape.data(),
                    strides,
                    0};
  };
  const DLTensor input = at(4096, repeated.data()), out = at(8192, nullptr);
  expectError<UnsupportedError>([&] { forward({}, {&input, &input, &input, nullptr, &out}); },
                                {"2147483648 tiles"});
}

struct Processes : testing::Test {
  ScopedCache disk;
};

TEST_F(Processes, EightRaceOnAColdCacheAndRebuildATruncatedEntry) {
  const auto race = [] {
    std::array<pid_t, 8> children{};
    for (pid_t& child : children)
      child = startChild([] { return matchesReference(sample(8), kCpu); });
    for (const pid_t child : children) EXPECT_EQ(waitFor(child), 0);
  };
  race();
  ASSERT_EQ(disk.files().size(), 1U);
  fs::resize_file(disk.files()[0], 1000);
  race();
  const Stats before = stats();
  EXPECT_TRUE(matchesReference(sample(8), kCpu));
  EXPECT_EQ(stats().compiles, before.compiles);
  EXPECT_EQ(stats().diskHits, before.diskHits + 1);
}

TEST_F(Processes, AChildRunsAndCompilesAfterItsParentUsedThePool) {
  setThreads(4);
  ASSERT_TRUE(matchesReference(sample(32, 400), kCpu));
  const auto child = [] {
    return matchesReference(sample(32, 400), kCpu) && matchesReference(sample(24, 400), kCpu);
  };
  EXPECT_EQ(waitFor(startChild(child)), 0);
  setThreads(0);
}

TEST_F(Processes, AWarmCpuCallAllocatesNothing) {
  for (const int64_t length : {16, 400}) {
    Workload work = Workload::random(sample(32, length));
    const cli::DeviceTensors tensors(work, kCpu);
    forward(work.spec, tensors.args());
    const int64_t before = allocations;
    ASSERT_GT(before, 0);
    for (int call = 0; call < 20; ++call) forward(work.spec, tensors.args());
    EXPECT_EQ(allocations, before) << length;
  }
}

} // namespace
} // namespace attnc::test
