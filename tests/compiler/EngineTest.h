#pragma once

#include "tests/cpu/CpuHarness.h"

namespace attnc::test {

inline const auto kEveryEngine = testing::Values(MmaKind::Vector, MmaKind::MmaSync, MmaKind::Wgmma);

std::string nameOfEngine(const testing::TestParamInfo<MmaKind>& info);

/// Runs on the CPU or on GPU 0, real or simulated, and is skipped where the engine is missing.
class EngineTest : public testing::TestWithParam<MmaKind> {
protected:
  void SetUp() override;

  /// Each matrix's name is the parameter for its address. A GPU works on copies, which come back.
  void run(const Artifact& artifact, const std::map<std::string, const TestMatrix*>& matrices,
           std::map<std::string, int64_t> parameters) const;

  /// Whether the code has the matrix instruction of this engine, and not that of another.
  static testing::AssertionResult usesEngine(const Artifact& artifact);

  Target target;
};

/// The most columns, up to `stride`, that give a `TestMatrix` that stride. Its rows are then
/// aligned although their length is odd.
int64_t columnsForStride(int64_t stride);

/// In the Frobenius norm. NaN if `actual` has one, or if both are all zeros.
double relativeError(const TestMatrix& actual, const TestMatrix& expected);

} // namespace attnc::test
