// Contexts, streams and graphs. These use the simulator's driver or a real one alike.
#include "reference/DeviceTensors.h"
#include "reference/Reference.h"
#include "runtime/device/CudaDriver.h"
#include "tests/runtime/Support.h"

#include <thread>

namespace attnc::test {
namespace {

/// Random inputs on a GPU.
struct Problem {
  explicit Problem(int device) : tensors(work, {kDLCUDA, device}) {}

  void launch(CUstream stream = nullptr) const {
    ForwardArgs args = tensors.args();
    args.stream = stream;
    forward(work.spec, args);
  }

  bool isSolved() const {
    tensors.copyResultsToHost();
    return cli::checkAgainstReference(work).passed();
  }

  cli::Workload work = cli::Workload::random(
      {.dtype = Dtype::BF16, .heads = 2, .qLen = 100, .headDim = 64, .causal = true});
  cli::DeviceTensors tensors;
};

struct Stream {
  explicit Stream(int device) {
    const CudaContextScope context(CudaDevice::get(device));
    ATTNC_CUDA(cuStreamCreate, &handle, CU_STREAM_NON_BLOCKING);
  }
  Stream(const Stream&) = delete;
  ~Stream() { destroy(handle); }

  CUstream handle = nullptr;
  decltype(&cuStreamDestroy) destroy = ATTNC_CUDA_FUNCTION(cuStreamDestroy);
};

CUcontext currentContext() {
  CUcontext context = nullptr;
  ATTNC_CUDA(cuCtxGetCurrent, &context);
  return context;
}

struct Cuda : testing::Test {
  void SetUp() override {
    if (!supports({}, "cuda")) GTEST_SKIP() << "no GPU";
  }

  ScopedCache disk;
};

TEST_F(Cuda, AFreshThreadNeedsNoContextAndIsLeftWithNone) {
  const Stream stream(0);
  for (CUstream chosen : {CUstream{}, CU_STREAM_PER_THREAD, stream.handle}) {
    const Problem problem(0);
    std::thread([&] {
      problem.launch(chosen);
      EXPECT_EQ(currentContext(), nullptr);
    }).join();
    EXPECT_TRUE(problem.isSolved());
  }
}

TEST_F(Cuda, FollowsTheTensorsToASecondDevice) {
  if (CudaDevice::count() < 2) GTEST_SKIP() << "one GPU";
  const CudaContextScope first(CudaDevice::get(0));
  CUcontext before = currentContext();
  for (const int device : {0, 1, 0}) {
    const Problem problem(device);
    problem.launch();
    EXPECT_EQ(currentContext(), before);
    EXPECT_TRUE(problem.isSolved()) << device;
  }
  const Stream wrong(0);
  expectError([&] { Problem(1).launch(wrong.handle); }, {"stream belongs to cuda:0", "cuda:1"});
  EXPECT_EQ(currentContext(), before);
}

TEST_F(Cuda, RunsInTheCallersOwnContextEvenAfterAnotherWasDestroyed) {
  for (int round = 0; round < 2; ++round) {
    CUcontext own = nullptr;
    ATTNC_CUDA(cuCtxCreate, &own, nullptr, 0, CudaDevice::get(0).handle);
    {
      const Problem problem(0);
      problem.launch();
      EXPECT_EQ(currentContext(), own);
      EXPECT_TRUE(problem.isSolved());
    }
    ATTNC_CUDA(cuCtxDestroy, own);
  }
}

// The driver refuses allocation, synchronisation and the default stream during a global capture.
TEST_F(Cuda, AWarmCallIsOneNodeOfAGraph) {
  const Problem warmUp(0);
  warmUp.launch();
  ASSERT_TRUE(warmUp.isSolved());

  const Problem problem(0);
  const Stream stream(0);
  const CudaContextScope context(CudaDevice::get(0));
  CUgraph graph = nullptr;
  ATTNC_CUDA(cuStreamBeginCapture, stream.handle, CU_STREAM_CAPTURE_MODE_GLOBAL);
  problem.launch(stream.handle);
  ATTNC_CUDA(cuStreamEndCapture, stream.handle, &graph);
  size_t nodes = 0;
  ATTNC_CUDA(cuGraphGetNodes, graph, nullptr, &nodes);
  EXPECT_EQ(nodes, 1U);
  EXPECT_FALSE(problem.isSolved()) << "capturing runs nothing";

  CUgraphExec replay = nullptr;
  ATTNC_CUDA(cuGraphInstantiateWithFlags, &replay, graph, 0);
  for (int round = 0; round < 2; ++round) {
    ATTNC_CUDA(cuMemsetD8Async, reinterpret_cast<CUdeviceptr>(problem.tensors.args().out->data),
               0xFF, problem.work.out.bytes().size(), stream.handle);
    ATTNC_CUDA(cuGraphLaunch, replay, stream.handle);
    EXPECT_TRUE(problem.isSolved());
  }
  ATTNC_CUDA(cuGraphExecDestroy, replay);
  ATTNC_CUDA(cuGraphDestroy, graph);
}

TEST_F(Cuda, ReplaysOfATrainingStepFollowTheRandomStateInMemory) {
  cli::Workload work = cli::Workload::random(
      {.dtype = Dtype::BF16, .heads = 2, .qLen = 100, .headDim = 64, .dropout = 0.5});
  work.addRandomBackward();
  cli::DeviceTensors tensors(work, {kDLCUDA, 0});
  const Stream stream(0);
  const CudaContextScope context(CudaDevice::get(0));
  std::array<uint64_t, 2> state{};
  CUdeviceptr address = 0;
  ATTNC_CUDA(cuMemAlloc, &address, sizeof state);
  ATTNC_CUDA(cuMemcpyHtoD, address, state.data(), sizeof state);
  const auto* words = reinterpret_cast<const uint64_t*>(address);
  work.randomState = {.offset = 3, .seedAt = words, .offsetAt = words + 1};
  ForwardArgs forwards = tensors.args();
  BackwardArgs backwards = tensors.backwardArgs();
  forwards.stream = backwards.stream = stream.handle;
  const auto step = [&] {
    forward(work.spec, forwards);
    backward(work.spec, backwards);
  };
  step();
  tensors.wait();

  CUgraph graph = nullptr;
  CUgraphExec replay = nullptr;
  ATTNC_CUDA(cuStreamBeginCapture, stream.handle, CU_STREAM_CAPTURE_MODE_GLOBAL);
  step();
  ATTNC_CUDA(cuStreamEndCapture, stream.handle, &graph);
  ATTNC_CUDA(cuGraphInstantiateWithFlags, &replay, graph, 0);
  for (const uint64_t offset : {uint64_t{1}, uint64_t{1} << 40}) {
    state = {7, offset};
    ATTNC_CUDA(cuMemcpyHtoD, address, state.data(), sizeof state);
    tensors.wait();
    ATTNC_CUDA(cuGraphLaunch, replay, stream.handle);
    tensors.copyResultsToHost();
    work.randomState = {.seed = 7, .offset = offset + 4};
    EXPECT_FALSE(cli::checkGradients(work)[0].passed()) << "another mask";
    work.randomState = {.seed = 7, .offset = offset + 3};
    EXPECT_TRUE(cli::checkAgainstReference(work).passed());
    for (const cli::Accuracy& accuracy : cli::checkGradients(work)) EXPECT_TRUE(accuracy.passed());
  }
  ATTNC_CUDA(cuGraphExecDestroy, replay);
  ATTNC_CUDA(cuGraphDestroy, graph);
  ATTNC_CUDA(cuMemFree, address);
}

TEST_F(Cuda, ADeviceThatIsNotThereIsRefused) {
  EXPECT_THAT(supports({}, "cuda:99").reason, testing::HasSubstr("cuda:99"));
}

} // namespace
} // namespace attnc::test
