#pragma once

#include "ir/kernel/Compiler.h"

#include <gtest/gtest.h>

#include <map>
#include <random>

namespace attnc::test {

inline const auto kEveryLevel =
    testing::Values(CpuLevel::Portable, CpuLevel::Avx2, CpuLevel::Avx512, CpuLevel::Avx512Bf16);

std::string nameOfLevel(const testing::TestParamInfo<CpuLevel>& info);

/// Bytes that end at an inaccessible page, so that a kernel that goes past them faults. They start
/// as 0xff, which is a NaN of every type.
class FencedBytes {
public:
  explicit FencedBytes(int64_t size);
  char* data() const { return start; }

private:
  std::shared_ptr<void> mapping;
  char* start = nullptr;
};

/// A matrix with a gap after each row but the last, and `step` elements from column to column.
struct TestMatrix {
  TestMatrix(DataType element, int64_t rows, int64_t columns, int64_t step = 1);

  double get(int64_t row, int64_t column) const;
  /// Rounds to nearest even.
  void set(int64_t row, int64_t column, double value) const;
  void randomize(std::mt19937& random) const;
  char* at(int64_t row, int64_t column) const;
  int64_t address() const { return reinterpret_cast<int64_t>(bytes.data()); }

  DataType element;
  int64_t rows;
  int64_t columns;
  int64_t step;
  int64_t stride;
  FencedBytes bytes;
};

/// A program blocked for any level. LLVM splits vectors that are wider than the host's, and the
/// instructions that the host lacks are spelled out, so every level's code runs on every host.
class TestKernel {
public:
  TestKernel(const Variant& variant, const Schedule& schedule, CpuLevel level);
  /// From `tile` IR.
  TestKernel(const std::string& text, CpuLevel level);

  /// Parameters that are not given are 0.
  void run(std::map<std::string, int64_t> parameters) const;

private:
  Artifact artifact;
  std::unique_ptr<CpuCode> code;
};

using Operands = std::map<std::string, const TestMatrix*>;

/// Runs `body` in `items` work items. It has a view of each operand, `%item`, `%c0` to `%c9`, and
/// what `prelude` defines. In its text, $T stands for the element type of the operand named "a".
void run(CpuLevel level, const Operands& operands, int items, const std::string& body,
         const std::string& prelude = "");

std::string typeOf(DataType element);
/// Tells the zeros apart, but not the NaNs.
bool same(double a, double b);
/// Small integers, whose products and sums are exact in every type.
void fillWithIntegers(const TestMatrix& matrix, std::mt19937& random);

} // namespace attnc::test
