// Small programs in `tile` IR that pin what the CPU back end does at its edges.

#include "ir/kernel/Philox.h"
#include "tests/cpu/CpuHarness.h"

#include "llvm/Support/FormatVariadic.h"

#include <cmath>
#include <regex>

namespace attnc::test {
namespace {

class TileKernel : public testing::TestWithParam<CpuLevel> {};

TEST_P(TileKernel, WidensEvery16BitFloat) {
  for (const DataType element : {DataType::F16, DataType::BF16}) {
    const TestMatrix a(element, 256, 256), out(DataType::F32, 256, 256);
    for (int bits = 0; bits < 65536; ++bits) std::memcpy(a.at(bits / 256, bits % 256), &bits, 2);
    run(GetParam(), {{"a", &a}, {"out", &out}}, 1, R"(
      %x = tile.load %a[%c0, %c0] : !tile.view<$T> -> tensor<256x256xf32>
      tile.store %x, %out[%c0, %c0] : tensor<256x256xf32> -> !tile.view<f32>)");
    for (int bits = 0; bits < 65536; ++bits)
      ASSERT_PRED2(same, a.get(bits / 256, bits % 256), out.get(bits / 256, bits % 256));
  }
}

TEST_P(TileKernel, StoresRoundToNearestEven) {
  // Powers of two times numbers at, just below and just above a tie of either type.
  const std::vector<double> fractions{0,           0x1p-11,          0x3p-11, 0x1p-11 + 0x1p-23,
                                      0x1p-8,      0x1p-8 + 0x1p-23, 0x3p-8,  0x3p-8 - 0x1p-23,
                                      1 - 0x1p-11, 1 - 0x1p-23,      0.5,     INFINITY,
                                      NAN};
  for (const DataType element : {DataType::F16, DataType::BF16}) {
    const TestMatrix wide(DataType::F32, 48, 26), a(element, 48, 26), expected(element, 48, 26);
    for (int row = 0; row < 48; ++row)
      for (int column = 0; column < 26; ++column) {
        const double value = std::ldexp(1 + fractions[column / 2], row - 28);
        for (const TestMatrix* to : {&wide, &expected})
          to->set(row, column, column % 2 ? -value : value);
      }
    run(GetParam(), {{"a", &a}, {"wide", &wide}}, 1, R"(
      %x = tile.load %wide[%c0, %c0] : !tile.view<f32> -> tensor<64x32xf32>
      tile.store %x, %a[%c0, %c0] : tensor<64x32xf32> -> !tile.view<$T>)");
    for (int row = 0; row < 48; ++row)
      for (int column = 0; column < 26; ++column)
        ASSERT_PRED2(same, expected.get(row, column), a.get(row, column));
  }
}

TEST_P(TileKernel, TheSoftmaxsPowerIsAccurateAndNeverSubnormal) {
  for (const DataType element : {DataType::F32, DataType::F64}) {
    const bool single = element == DataType::F32;
    const double range = single ? 125 : 1021;
    const std::vector<std::pair<double, double>> edges{
        {0, 1}, {-INFINITY, 0}, {-1e30, 0}, {-range - 0.75, 0}, {NAN, NAN}, {-3, 0.125}};
    const TestMatrix a(element, 2, 4001), out(element, 2, 4001);
    for (int i = 0; i < 4001; ++i) {
      a.set(0, i, -range * i / 4000.3);
      a.set(1, i, edges[i % edges.size()].first);
    }
    run(GetParam(), {{"a", &a}, {"out", &out}}, 1, R"(
      %x = tile.load %a[%c0, %c0] : !tile.view<$T> -> tensor<2x4001x$T>
      %y = tile.map %x : (tensor<2x4001x$T>) -> tensor<2x4001x$T> {
      ^bb0(%e: $T):
        %power = math.exp2 %e {tile.nonpositive} : $T
        tile.yield %power : $T
      }
      tile.store %y, %out[%c0, %c0] : tensor<2x4001x$T> -> !tile.view<$T>)");
    for (int i = 0; i < 4001; ++i) {
      ASSERT_NEAR(out.get(0, i) / std::exp2(a.get(0, i)), 1, single ? 3e-7 : 1e-15);
      ASSERT_PRED2(same, edges[i % edges.size()].second, out.get(1, i));
    }
  }
}

TEST_P(TileKernel, DrawsWhatTheHostDraws) {
  for (const auto& [rows, columns] : {std::pair(1, 32), std::pair(48, 32), std::pair(10, 7)})
    for (const bool transposed : {false, true}) {
      const TestMatrix a(DataType::F32, rows, columns);
      run(GetParam(), {{"a", &a}}, 1,
          llvm::formatv(R"(
        %row = arith.constant {2} : i32
        %column = arith.constant {3} : i32
        %high = arith.constant -5 : i32
        %draws = tile.random [%row, %column] of %high, %c7, %c3, %high {4} : tensor<{0}x{1}xi32>
        %reals = tile.map %draws : (tensor<{0}x{1}xi32>) -> tensor<{0}x{1}xf32> {{
        ^bb0(%draw: i32):
          %real = arith.sitofp %draw : i32 to f32
          tile.yield %real : f32
        }
        tile.store %reals, %a[%c0, %c0] : tensor<{0}x{1}xf32> -> !tile.view<f32>)",
                        rows, columns, 1001 * rows, 70001 * columns,
                        transposed ? "transposed" : ""));
      for (int y = 0; y < rows; ++y)
        for (int x = 0; x < columns; ++x) {
          uint32_t i = 1001 * rows + y, j = 70001 * columns + x;
          if (transposed) std::swap(i, j);
          ASSERT_EQ(a.get(y, x), philox::generateRandomValue({-5U, 7, 3, -5U}, i, j))
              << rows << " rows, transposed " << transposed;
        }
    }
}

TEST_P(TileKernel, MultipliesRaggedMatricesInOddTiles) {
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  for (const int rows : {3, 21})
    for (const bool transposed : {false, true}) {
      const int m = 50, n = 19, k = 40;
      const TestMatrix a(DataType::BF16, m, k), out(DataType::F32, m, n);
      const TestMatrix b(DataType::BF16, transposed ? n : k, transposed ? k : n);
      fillWithIntegers(a, random);
      fillWithIntegers(b, random);
      run(GetParam(), {{"a", &a}, {"b", &b}, {"out", &out}}, (m + rows - 1) / rows,
          llvm::formatv(R"(
        %height = arith.constant {0} : i32
        %row = arith.muli %item, %height : i32
        %zero = arith.constant 0.0 : f32
        %zeros = tile.splat %zero : tensor<{0}x23xf32>
        %all = scf.for %k = %c0 to %a.columns step %c9 iter_args(%sum = %zeros)
            -> tensor<{0}x23xf32> : i32 {{
          %x = tile.load %a[%row, %k] : !tile.view<$T> -> tensor<{0}x9x$T>
          %y = tile.load %b[{1}] : !tile.view<$T> -> tensor<{2}x$T>
          %next = tile.dot %x, %y {3} plus %sum
              : (tensor<{0}x9x$T>, tensor<{2}x$T>, tensor<{0}x23xf32>) -> tensor<{0}x23xf32>
          scf.yield %next : tensor<{0}x23xf32>
        }
        tile.store %all, %out[%row, %c0] : tensor<{0}x23xf32> -> !tile.view<f32>)",
                        rows, transposed ? "%c0, %k" : "%k, %c0", transposed ? "23x9" : "9x23",
                        transposed ? "transposed" : ""));
      for (int i = 0; i < m * n; ++i) {
        double sum = 0;
        for (int x = 0; x < k; ++x)
          sum += a.get(i / n, x) * (transposed ? b.get(i % n, x) : b.get(x, i % n));
        ASSERT_EQ(out.get(i / n, i % n), sum) << rows << " rows, transposed " << transposed;
      }
    }
}

TEST_P(TileKernel, AccumulatesAProductOfATransposedLeftFactor) {
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  for (const int depth : {3, 22, 64}) {
    const int m = 29, n = 70, k = std::min(depth, 37);
    const TestMatrix left(DataType::F32, k, m), a(DataType::BF16, k, n), out(DataType::F32, m, n);
    fillWithIntegers(left, random);
    fillWithIntegers(a, random);
    for (int i = 0; i < m * n; ++i) out.set(i / n, i % n, i);
    run(GetParam(), {{"a", &a}, {"left", &left}, {"out", &out}}, 1,
        llvm::formatv(R"(
      %wide = tile.load %left[%c0, %c0] : !tile.view<f32> -> tensor<{0}x40xf32>
      %x = tile.truncf %wide : tensor<{0}x40xf32> -> tensor<{0}x40x$T>
      %y = tile.load %a[%c0, %c0] : !tile.view<$T> -> tensor<{0}x71x$T>
      %product = tile.dot %x transposed, %y
          : (tensor<{0}x40x$T>, tensor<{0}x71x$T>) -> tensor<40x71xf32>
      tile.accumulate %product, %out[%c0, %c0] : tensor<40x71xf32> -> !tile.view<f32>)",
                      depth));
    for (int i = 0; i < m * n; ++i) {
      double sum = i;
      for (int x = 0; x < k; ++x) sum += left.get(x, i / n) * a.get(x, i % n);
      ASSERT_EQ(out.get(i / n, i % n), sum) << "depth " << depth;
    }
  }
}

// (x, y) becomes (x * y, x): a computed right factor, and carried tiles that change places.
TEST_P(TileKernel, CarriesTilesThatDependOnEachOther) {
  constexpr int kSide = 10;
  using Square = std::array<double, kSide * kSide>;
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  const TestMatrix a(DataType::F64, kSide, kSide), out(DataType::F64, 3, kSide);
  fillWithIntegers(a, random);
  run(GetParam(), {{"a", &a}, {"out", &out}}, 1,
      std::regex_replace(R"(
    %one = arith.constant 1.0 : f64
    %ones = tile.splat %one : TILE
    %first = tile.load %a[%c0, %c0] : !tile.view<f64> -> TILE
    %last:2 = scf.for %i = %c0 to %c3 step %c1 iter_args(%x = %first, %y = %ones)
        -> (TILE, TILE) : i32 {
      %product = tile.dot %x, %y : (TILE, TILE) -> TILE
      scf.yield %product, %x : TILE, TILE
    }
    tile.store %last#0, %out[%c0, %c0] : TILE -> !tile.view<f64>)",
                         std::regex("TILE"), "tensor<10x10xf64>"));
  Square x{}, y{};
  y.fill(1);
  for (int i = 0; i < kSide * kSide; ++i) x[i] = a.get(i / kSide, i % kSide);
  for (int step = 0; step < 3; ++step) {
    Square product{};
    for (int i = 0; i < kSide * kSide; ++i)
      for (int k = 0; k < kSide; ++k)
        product[i] += x[i / kSide * kSide + k] * y[k * kSide + i % kSide];
    y = std::exchange(x, product);
  }
  for (int i = 0; i < 3 * kSide; ++i) ASSERT_EQ(out.get(i / kSide, i % kSide), x[i]);
}

INSTANTIATE_TEST_SUITE_P(Cpu, TileKernel, kEveryLevel, nameOfLevel);

} // namespace
} // namespace attnc::test
