// The ops of the CUDA provider against those of the CPU, which the Python tests hold to the
// reference.
#include "runtime/device/CudaDriver.h"
#include "tests/onnx/FakeRuntime.h"

#include <gtest/gtest.h>

#include <deque>
#include <random>

namespace attnc::test {
namespace {

using Shape = std::vector<int64_t>;

/// Tensors on one device, with the same random values on every device.
class Tensors {
public:
  // NOLINTNEXTLINE(bugprone-random-generator-seed)
  explicit Tensors(int gpu) : gpu_(gpu) {}

  OrtValue* floats(const Shape& shape) {
    std::vector<float> values(OrtTensorTypeAndShapeInfo{{}, shape}.count());
    for (float& value : values) value = normal_(random_);
    return place(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT, shape, values, gpu_);
  }

  OrtValue* integers(const std::vector<int64_t>& values, int gpu) {
    return place(ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64, {std::ssize(values)}, values, gpu);
  }

  static std::vector<float> read(const OrtValue& tensor) {
    std::vector<float> values(tensor.count());
    const size_t bytes = values.size() * sizeof(float);
    if (tensor.memory.gpu < 0)
      std::memcpy(values.data(), tensor.data, bytes);
    else
      ATTNC_CUDA(cuMemcpyDtoH, values.data(), reinterpret_cast<CUdeviceptr>(tensor.data), bytes);
    return values;
  }

private:
  template <typename DataType>
  OrtValue* place(ONNXTensorElementDataType type, const Shape& shape,
                  const std::vector<DataType>& values, int gpu) {
    const size_t bytes = values.size() * sizeof(DataType);
    void* data = std::memcpy(host_.emplace_back(bytes).data(), values.data(), bytes);
    if (gpu >= 0) {
      CUdeviceptr address = 0;
      ATTNC_CUDA(cuMemAlloc, &address, bytes);
      ATTNC_CUDA(cuMemcpyHtoD, address, data, bytes);
      data = reinterpret_cast<void*>(address);
    }
    return &values_.emplace_back(OrtValue{{type, shape}, {gpu}, data});
  }

  int gpu_;
  std::mt19937 random_;
  std::normal_distribution<float> normal_;
  std::deque<std::vector<std::byte>> host_;
  std::deque<OrtValue> values_;
};

/// Runs nodes, and lists their results.
struct Graph {
  std::function<void(void* stream)> run;
  std::vector<OrtValue*> results;
};

/// The GPU's results come from a replay, so all of the work went to the node's stream. It is the
/// last GPU, so the nodes followed their tensors.
void expectSameOnBothProviders(const std::function<Graph(Tensors&, int gpu)>& build) {
  Tensors onHost(-1);
  const Graph expected = build(onHost, -1);
  expected.run(nullptr);

  const int gpu = CudaDevice::count() - 1;
  const CudaContextScope context(CudaDevice::get(gpu));
  CUstream stream = nullptr;
  ATTNC_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  Tensors forWarmUp(gpu);
  build(forWarmUp, gpu).run(stream);

  Tensors onGpu(gpu);
  const Graph actual = build(onGpu, gpu);
  CUgraph captured = nullptr;
  CUgraphExec replay = nullptr;
  ATTNC_CUDA(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
  actual.run(stream);
  ATTNC_CUDA(cuStreamEndCapture, stream, &captured);
  EXPECT_NE(Tensors::read(*actual.results[0])[0], Tensors::read(*expected.results[0])[0]);
  ATTNC_CUDA(cuGraphInstantiateWithFlags, &replay, captured, 0);
  ATTNC_CUDA(cuGraphLaunch, replay, stream);
  ATTNC_CUDA(cuStreamSynchronize, stream);

  for (size_t index = 0; index < actual.results.size(); ++index) {
    const std::vector<float> values = Tensors::read(*actual.results[index]);
    double error = 0;
    double norm = 0;
    for (size_t place = 0; const double wanted : Tensors::read(*expected.results[index])) {
      error = std::hypot(error, values[place++] - wanted);
      norm = std::hypot(norm, wanted);
    }
    EXPECT_LT(error, 1e-5 * norm) << "result " << index;
  }
  EXPECT_EQ(buffersInUse, 0);
}

TEST(OnnxCuda, AttentionWithMergedHeadsAPastAndAShortMask) {
  expectSameOnBothProviders([](Tensors& make, int /*gpu*/) {
    const OrtKernelInfo info{{"q_num_heads", 4}, {"is_causal", 1}, {"left_window_size", 20}};
    OrtKernelContext node{{make.floats({2, 9, 64}), make.floats({2, 2, 50, 16}),
                           make.floats({2, 2, 50, 8}), make.floats({9, 47}),
                           make.integers({41}, -1)},
                          {make.floats({2, 9, 32})}};
    OrtValue* const scratch = make.floats({1 << 16});
    const auto run = [=](void* stream) {
      runNode("Attention", info, {node.inputs, node.outputs, stream, scratch});
    };
    return Graph{run, node.outputs};
  });
}

TEST(OnnxCuda, ATrainingStepWithABiasAndDropout) {
  expectSameOnBothProviders([](Tensors& make, int gpu) {
    const OrtKernelInfo info{{"spec", R"({"causal": true, "dropout": 0.25})"},
                             {"names", "mask,random"},
                             {"wrt", "q,k,v,mask"}};
    const Shape shape{1, 2, 40, 16};
    const auto tensor = [&] { return make.floats(shape); };
    const auto [q, k, v, out, dOut] = std::array{tensor(), tensor(), tensor(), tensor(), tensor()};
    OrtValue* const bias = make.floats({40, 40});
    OrtValue* const random = make.integers({7, 3}, gpu);
    OrtValue* const statistics = make.floats({1, 2, 2, 40});
    OrtValue* const scratch = make.floats({1 << 16});
    const std::vector gradients{tensor(), tensor(), tensor(), make.floats({40, 40})};
    const auto run = [=](void* stream) {
      runNode("Forward", info,
              {{q, k, v, bias, random}, {out, nullptr, statistics}, stream, scratch});
      runNode("Backward", info,
              {{q, k, v, out, statistics, dOut, bias, random}, gradients, stream, scratch});
    };
    return Graph{run, {out, gradients[0], gradients[1], gradients[2], gradients[3]}};
  });
}

} // namespace
} // namespace attnc::test
