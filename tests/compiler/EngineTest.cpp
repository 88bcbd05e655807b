#include "tests/compiler/EngineTest.h"

#include "runtime/device/CudaDriver.h"
#include "runtime/device/DeviceQuery.h"
#include "runtime/device/Executor.h"
#include "support/Errors.h"

#include <cmath>

namespace attnc::test {
namespace {

size_t bytesIn(const TestMatrix& matrix) {
  return matrix.at(matrix.rows - 1, matrix.columns - 1) + getByteWidth(matrix.element) -
         matrix.at(0, 0);
}

} // namespace

std::string nameOfEngine(const testing::TestParamInfo<MmaKind>& info) {
  return std::array{"Vector", "MmaSync", "Wgmma"}[static_cast<int>(info.param)];
}

void EngineTest::SetUp() {
  try {
    target = GetParam() == MmaKind::Vector ? getHostTarget() : getGpuTarget(0);
  } catch (const SystemError& error) {
    GTEST_SKIP() << error.what();
  }
  if (GetParam() == MmaKind::Wgmma && target.sm != 90) GTEST_SKIP() << "wgmma needs sm_90";
}

void EngineTest::run(const Artifact& artifact,
                     const std::map<std::string, const TestMatrix*>& matrices,
                     std::map<std::string, int64_t> parameters) const {
  const auto executor = Executor::create(artifact, getLinkedCompiler());
  if (!target.isCuda()) {
    for (const auto& [name, matrix] : matrices) parameters[name] = matrix->address();
    executor->run(parameters);
    return;
  }
  const CudaContextScope scope(CudaDevice::get(0));
  for (const auto& [name, matrix] : matrices) {
    CUdeviceptr copy = 0;
    ATTNC_CUDA(cuMemAlloc, &copy, bytesIn(*matrix));
    ATTNC_CUDA(cuMemcpyHtoD, copy, matrix->at(0, 0), bytesIn(*matrix));
    parameters[name] = static_cast<int64_t>(copy);
  }
  executor->run(parameters);
  for (const auto& [name, matrix] : matrices) {
    ATTNC_CUDA(cuMemcpyDtoH, matrix->at(0, 0), parameters[name], bytesIn(*matrix));
    ATTNC_CUDA(cuMemFree, parameters[name]);
  }
}

testing::AssertionResult EngineTest::usesEngine(const Artifact& artifact) {
  for (const auto& [engine, instruction] :
       {std::pair{MmaKind::MmaSync, "mma.sync.aligned"}, {MmaKind::Wgmma, "wgmma.mma_async"}}) {
    const bool found = artifact.ptx.find(instruction) != std::string::npos;
    if (found != (engine == GetParam()))
      return testing::AssertionFailure()
             << "the PTX " << (found ? "has " : "lacks ") << instruction;
  }
  return testing::AssertionSuccess();
}

int64_t columnsForStride(int64_t stride) {
  const int64_t gap = TestMatrix(DataType::F32, 1, 1).stride - 1;
  return stride - gap;
}

double relativeError(const TestMatrix& actual, const TestMatrix& expected) {
  double error = 0, size = 0;
  for (int64_t row = 0; row < expected.rows; ++row)
    for (int64_t column = 0; column < expected.columns; ++column) {
      const double wanted = expected.get(row, column);
      error += std::pow(actual.get(row, column) - wanted, 2);
      size += wanted * wanted;
    }
  return std::sqrt(error / size);
}

} // namespace attnc::test
