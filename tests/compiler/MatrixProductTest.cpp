// The `tile` dialect knows nothing of attention: a plain matrix product compiles for every engine.

#include "jit/Lowering.h"
#include "tests/compiler/EngineTest.h"

#include <regex>

namespace attnc::test {
namespace {

/// c = a b. $T is the factors' element type.
constexpr const char* kProduct = R"(
tile.kernel "product" {
  %zero = arith.constant 0 : i32
  %one = arith.constant 1 : i32
  %c31 = arith.constant 31 : i32
  %c32 = arith.constant 32 : i32
  %c63 = arith.constant 63 : i32
  %c64 = arith.constant 64 : i32
  %unit = arith.constant 1 : i64
  %nothing = arith.constant 0.0 : f32

  %m = tile.parameter "m" : i32
  %n = tile.parameter "n" : i32
  %k = tile.parameter "k" : i32
  %a.base = tile.parameter "a" : i64
  %b.base = tile.parameter "b" : i64
  %c.base = tile.parameter "c" : i64
  %a.row = tile.parameter "a.row" : i64
  %b.row = tile.parameter "b.row" : i64
  %c.row = tile.parameter "c.row" : i64
  %a = tile.view %a.base sizes [%m, %k] strides [%a.row, %unit] $ALIGNED : !tile.view<$T>
  %b = tile.view %b.base sizes [%k, %n] strides [%b.row, %unit] $ALIGNED : !tile.view<$T>
  %c = tile.view %c.base sizes [%m, %n] strides [%c.row, %unit] : !tile.view<f32>

  %m.up = arith.addi %m, %c63 : i32
  %n.up = arith.addi %n, %c63 : i32
  %k.up = arith.addi %k, %c31 : i32
  %m.tiles = arith.divui %m.up, %c64 : i32
  %n.tiles = arith.divui %n.up, %c64 : i32
  %k.tiles = arith.divui %k.up, %c32 : i32
  tile.grid (%m.tiles, %n.tiles) {
  ^bb0(%y: i32, %x: i32):
    %row = arith.muli %y, %c64 : i32
    %column = arith.muli %x, %c64 : i32
    %zeros = tile.splat %nothing : tensor<64x64xf32>
    %total = scf.for %step = %zero to %k.tiles step %one iter_args(%sum = %zeros)
        -> tensor<64x64xf32> : i32 {
      %depth = arith.muli %step, %c32 : i32
      %left = tile.load %a[%row, %depth] : !tile.view<$T> -> tensor<64x32x$T>
      %right = tile.load %b[%depth, %column] : !tile.view<$T> -> tensor<32x64x$T>
      %next = tile.dot %left, %right plus %sum
          : (tensor<64x32x$T>, tensor<32x64x$T>, tensor<64x64xf32>) -> tensor<64x64xf32>
      scf.yield %next : tensor<64x64xf32>
    }
    tile.store %total, %c[%row, %column] : tensor<64x64xf32> -> !tile.view<f32>
  }
})";

TestMatrix productOf(const TestMatrix& a, const TestMatrix& b) {
  const auto valuesOf = [](const TestMatrix& matrix) {
    std::vector<double> values(matrix.rows * matrix.columns);
    for (int64_t n = 0; n < std::ssize(values); ++n)
      values[n] = matrix.get(n / matrix.columns, n % matrix.columns);
    return values;
  };
  const std::vector<double> left = valuesOf(a), right = valuesOf(b);
  TestMatrix product(DataType::F64, a.rows, b.columns);
  for (int64_t m = 0; m < a.rows; ++m)
    for (int64_t n = 0; n < b.columns; ++n) {
      double sum = 0;
      for (int64_t k = 0; k < a.columns; ++k)
        sum += left[m * a.columns + k] * right[k * b.columns + n];
      product.set(m, n, sum);
    }
  return product;
}

class MatrixProduct : public EngineTest {};

TEST_P(MatrixProduct, IsRightWithRaggedSizes) {
  const int64_t m = 150, n = columnsForStride(136), k = columnsForStride(168);
  for (const auto& [element, type] :
       {std::pair{DataType::F16, "f16"}, {DataType::BF16, "bf16"}, {DataType::F32, "f32"}}) {
    if (element == DataType::F32 && GetParam() == MmaKind::Wgmma) continue;
    SCOPED_TRACE(type);
    std::string text = std::regex_replace(kProduct, std::regex("\\$T"), type);
    text = std::regex_replace(text, std::regex("\\$ALIGNED"), target.isCuda() ? "aligned" : "");
    const Artifact artifact =
        Lowering(text, LoweringStage::Tile, {.mmaKind = GetParam(), .consumerWarpCount = 4}, target)
            .compile();
    EXPECT_TRUE(usesEngine(artifact));

    std::mt19937 random(1); // NOLINT(bugprone-random-generator-seed)
    const TestMatrix a(element, m, k), b(element, k, n), c(DataType::F32, m, n);
    a.randomize(random);
    b.randomize(random);
    run(artifact, {{"a", &a}, {"b", &b}, {"c", &c}},
        {{"m", m},
         {"n", n},
         {"k", k},
         {"a.row", a.stride},
         {"b.row", b.stride},
         {"c.row", c.stride}});
    EXPECT_LT(relativeError(c, productOf(a, b)), 1e-5);
    for (int64_t row = 0; row + 1 < m; ++row)
      ASSERT_TRUE(std::isnan(c.get(row, n))) << "a store went past the end of row " << row;
  }
}

INSTANTIATE_TEST_SUITE_P(, MatrixProduct, kEveryEngine, nameOfEngine);

} // namespace
} // namespace attnc::test
