// Programs in `tile` IR whose addresses and loop bounds come from memory.

#include "tests/cpu/CpuHarness.h"

#include "llvm/Support/FormatVariadic.h"

#include <cmath>

namespace attnc::test {
namespace {

class Indexing : public testing::TestWithParam<CpuLevel> {};

std::string addressOf(const char* name, const void* data) {
  return llvm::formatv("%{0} = arith.constant {1} : i64\n", name, reinterpret_cast<int64_t>(data));
}

constexpr std::pair<int, int> kShapes[] = {{1, 1}, {1, 19}, {21, 1}, {3, 19}, {21, 7}, {32, 16}};

// The table ends at a fence, and the offsets are in range only within the tile.
TEST_P(Indexing, GathersEveryFloat) {
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  const DataType elements[] = {DataType::F16, DataType::BF16, DataType::F32, DataType::F64};
  for (const auto& [turn, shape] : llvm::enumerate(kShapes)) {
    const auto [rows, columns] = shape;
    const TestMatrix a(elements[turn % 4], 1, rows + columns - 1);
    const DataType real = std::max(a.element, DataType::F32);
    const TestMatrix out(real, rows, columns), tops(real, rows, 1);
    a.randomize(random);
    run(GetParam(), {{"a", &a}, {"out", &out}, {"tops", &tops}}, 1,
        llvm::formatv(R"(
      %got = tile.map : () -> tensor<{0}x{1}x{2}> {{
        %y = tile.position 0
        %x = tile.position 1
        %offset = arith.addi %y, %x : i32
        %element = tile.load_scalar %a.base[%offset] stored $T -> {2}
        %first = tile.load_scalar %a.base[%c0] stored $T -> {2}
        %larger = arith.maximumf %element, %first : {2}
        tile.yield %larger : {2}
      }
      %zero = arith.constant 0.0 : {2}
      %zeros = tile.splat %zero : tensor<{0}x1x{2}>
      %top = tile.row_max %got, %zeros : tensor<{0}x{1}x{2}> -> tensor<{0}x1x{2}>
      tile.store %top, %tops[%c0, %c0] : tensor<{0}x1x{2}> -> !tile.view<{2}>
      tile.store %got, %out[%c0, %c0] : tensor<{0}x{1}x{2}> -> !tile.view<{2}>)",
                      rows, columns, typeOf(real)));
    for (int y = 0; y < rows; ++y) {
      double top = 0;
      for (int x = 0; x < columns; ++x) {
        ASSERT_EQ(out.get(y, x), std::max(a.get(0, y + x), a.get(0, 0))) << rows << "x" << columns;
        top = std::max(top, out.get(y, x));
      }
      ASSERT_EQ(tops.get(y, 0), top);
    }
  }
}

// The first fetch is shared along each diagonal, and the second must not be.
TEST_P(Indexing, GathersByDistance) {
  constexpr int kRows = 64, kColumns = 9;
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  const TestMatrix a(DataType::F32, 1, kRows + kColumns - 1), out(DataType::F32, kRows, kColumns);
  fillWithIntegers(a, random);
  run(GetParam(), {{"a", &a}, {"out", &out}}, 1, R"(
    %starts = tile.splat %c8 : tensor<1x1xi32>
    %got = tile.map %starts : (tensor<1x1xi32>) -> tensor<64x9xf32> {
    ^bb0(%start: i32):
      %y = tile.position 0
      %x = tile.position 1
      %shifted = arith.addi %y, %start : i32
      %distance = arith.subi %shifted, %x : i32
      %across = arith.addi %y, %x : i32
      %first = tile.load_scalar %a.base[%distance] stored f32 -> f32
      %second = tile.load_scalar %a.base[%across] stored f32 -> f32
      %difference = arith.subf %first, %second : f32
      tile.yield %difference : f32
    }
    tile.store %got, %out[%c0, %c0] : tensor<64x9xf32> -> !tile.view<f32>)");
  for (int y = 0; y < kRows; ++y)
    for (int x = 0; x < kColumns; ++x)
      ASSERT_EQ(out.get(y, x), a.get(0, y + 8 - x) - a.get(0, y + x));
}

TEST_P(Indexing, ScansATransposedView) {
  const TestMatrix a(DataType::Bool, 3, 40);
  for (int i = 0; i < 3 * 40; ++i) a.set(i / 40, i % 40, i == 2 * 40 + 7);
  std::vector<int32_t> found(10, -1), expected(10, 0);
  expected[5] = 1;
  run(GetParam(), {{"a", &a}}, 10, R"(
    %mask = tile.load %turned[%c2, %c1] : !tile.view<i8> -> tensor<36x8xi8>
    %kept = tile.map %mask : (tensor<36x8xi8>) -> tensor<36x8xi32> {
    ^bb0(%e: i8):
      %y = tile.position 0
      %isOwn = arith.cmpi eq, %y, %item : i32
      %word = arith.extui %e : i8 to i32
      %own = arith.select %isOwn, %word, %c0 : i32
      tile.yield %own : i32
    }
    %any = tile.any %kept : tensor<36x8xi32>
    %flag = arith.extui %any : i1 to i32
    tile.store_scalar %flag, %found[%item] : i32)",
      addressOf("found", found.data()) + R"(
    %turned = tile.view %a.base sizes[%a.columns, %a.rows] strides[%unit, %a.stride]
        : !tile.view<i8>)");
  EXPECT_EQ(found, expected);
}

TEST_P(Indexing, BroadcastsIntegerTiles) {
  for (const auto& [rows, columns] : kShapes) {
    std::vector<int64_t> wide(rows);
    std::vector<int32_t> narrow(columns);
    std::vector<int8_t> flags(rows * columns);
    for (int y = 0; y < rows; ++y) wide[y] = (int64_t{1} << 40) + y * y;
    for (int x = 0; x < columns; ++x) narrow[x] = -3 * x;
    for (int i = 0; i < rows * columns; ++i) flags[i] = static_cast<int8_t>(i % 5);
    const TestMatrix a(DataType::F32, rows, columns), twice(DataType::F32, rows, columns);
    run(GetParam(), {{"a", &a}, {"twice", &twice}}, 1,
        llvm::formatv(R"(
      %byRow = tile.map : () -> tensor<{0}x1xi64> {{
        %y = tile.position 0
        %element = tile.load_scalar %wide[%y] stored i64 -> i64
        tile.yield %element : i64
      }
      %byColumn = tile.map : () -> tensor<1x{1}xi32> {{
        %x = tile.position 1
        %element = tile.load_scalar %narrow[%x] stored i32 -> i32
        tile.yield %element : i32
      }
      %first = tile.load_scalar %wide[%c0] stored i64 -> i64
      %firsts = tile.splat %first : tensor<1x1xi64>
      %sums = tile.map %byRow, %byColumn, %firsts
          : (tensor<{0}x1xi64>, tensor<1x{1}xi32>, tensor<1x1xi64>) -> tensor<{0}x{1}xi64> {{
      ^bb0(%p: i64, %q: i32, %r: i64):
        %long = arith.extsi %q : i32 to i64
        %sum = arith.addi %p, %long : i64
        %rest = arith.subi %sum, %r : i64
        tile.yield %rest : i64
      }
      %plain = tile.map %sums : (tensor<{0}x{1}xi64>) -> tensor<{0}x{1}xf32> {{
      ^bb0(%n: i64):
        %real = arith.sitofp %n : i64 to f32
        tile.yield %real : f32
      }
      %scaled = tile.map %sums : (tensor<{0}x{1}xi64>) -> tensor<{0}x{1}xf32> {{
      ^bb0(%n: i64):
        %y = tile.position 0
        %x = tile.position 1
        %start = arith.muli %y, %a.columns : i32
        %offset = arith.addi %start, %x : i32
        %flag = tile.load_scalar %flags[%offset] stored i8 -> i8
        %factor = arith.extui %flag : i8 to i64
        %product = arith.muli %n, %factor : i64
        %real = arith.sitofp %product : i64 to f32
        tile.yield %real : f32
      }
      tile.store %plain, %a[%c0, %c0] : tensor<{0}x{1}xf32> -> !tile.view<f32>
      tile.store %scaled, %twice[%c0, %c0] : tensor<{0}x{1}xf32> -> !tile.view<f32>)",
                      rows, columns),
        addressOf("wide", wide.data()) + addressOf("narrow", narrow.data()) +
            addressOf("flags", flags.data()));
    for (int y = 0; y < rows; ++y)
      for (int x = 0; x < columns; ++x) {
        ASSERT_EQ(a.get(y, x), y * y - 3 * x) << rows << "x" << columns;
        ASSERT_EQ(twice.get(y, x), (y * y - 3 * x) * flags[y * columns + x]);
      }
  }
}

TEST_P(Indexing, RunsScalarItems) {
  const std::array<int32_t, 4> starts{0, 2, 2, 5};
  const std::array<int64_t, 5> terms{1, 20, 300, 4000, int64_t{5} << 40};
  std::array<int64_t, 3> sums{-1, -1, -1};
  const TestMatrix unused(DataType::F32, 1, 1);
  run(GetParam(), {{"a", &unused}}, 3, R"(
    %following = arith.addi %item, %c1 : i32
    %begin = tile.load_scalar %starts[%item] stored i32 -> i32
    %end = tile.load_scalar %starts[%following] stored i32 -> i32
    %zero = arith.constant 0 : i64
    %total = scf.for %i = %begin to %end step %c1 iter_args(%sum = %zero) -> i64 : i32 {
      %term = tile.load_scalar %terms[%i] stored i64 -> i64
      %next = arith.addi %sum, %term : i64
      scf.yield %next : i64
    }
    tile.store_scalar %total, %sums[%item] : i64)",
      addressOf("starts", starts.data()) + addressOf("terms", terms.data()) +
          addressOf("sums", sums.data()));
  EXPECT_EQ(sums, (std::array<int64_t, 3>{21, 0, 4300 + terms[4]}));
}

// Each item has a tile of its own with one element set, or none in the last.
TEST_P(Indexing, FindsAnyOneElement) {
  for (const DataType element : {DataType::Bool, DataType::BF16, DataType::F32})
    for (const auto& [rows, columns] : {std::pair(1, 5), std::pair(9, 70)}) {
      const int items = rows * columns + 1;
      const TestMatrix a(element, int64_t{items} * rows - rows / 2, columns);
      for (int y = 0; y < a.rows; ++y) std::memset(a.at(y, 0), 0, columns * getByteWidth(element));
      for (int i = 0; i + 1 < items; ++i) a.set(i * rows + i / columns, i % columns, 1);
      std::vector<int32_t> found(items, -1), expected(items, 1);
      expected.back() = 0;
      const bool isBool = element == DataType::Bool;
      run(GetParam(), {{"a", &a}}, items,
          llvm::formatv(R"(
        %height = arith.constant {0} : i32
        %row = arith.muli %item, %height : i32
        %flag = scf.for %i = %c0 to %c1 step %c1 iter_args(%old = %c0) -> i32 : i32 {{
          %mask = tile.load %a[%row, %c0] : !tile.view<$T> -> tensor<{0}x{1}x{2}>
          %kept = tile.map %mask : (tensor<{0}x{1}x{2}>) -> tensor<{0}x{1}xi32> {{
          ^bb0(%e: {2}):
            %zero = arith.constant {3} : {2}
            %isSet = {4}, %e, %zero : {2}
            %word = arith.extui %isSet : i1 to i32
            tile.yield %word : i32
          }
          %any = tile.any %kept : tensor<{0}x{1}xi32>
          %next = arith.extui %any : i1 to i32
          scf.yield %next : i32
        }
        tile.store_scalar %flag, %found[%item] : i32)",
                        rows, columns, isBool ? "i8" : "f32", isBool ? "0" : "0.0",
                        isBool ? "arith.cmpi ne" : "arith.cmpf une"),
          addressOf("found", found.data()));
      ASSERT_EQ(found, expected) << typeOf(element) << ", " << rows << " rows";
    }
}

TEST_P(Indexing, ScattersToRepeatedOffsets) {
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  for (const auto& [turn, shape] : llvm::enumerate(kShapes)) {
    const auto [rows, columns] = shape;
    const DataType element = turn % 2 ? DataType::F32 : DataType::F64;
    const TestMatrix a(element, rows, columns), sums(element, 1, 10);
    fillWithIntegers(a, random);
    std::array<double, 10> expected{};
    for (int i = 0; i < 10; ++i) sums.set(0, i, expected[i] = i);
    for (int y = 0; y < rows; ++y)
      for (int x = 0; x < columns; ++x) expected[std::clamp(y - x + 3, 0, 9)] += a.get(y, x);
    run(GetParam(), {{"a", &a}, {"sums", &sums}}, 1,
        llvm::formatv(R"(
      %terms = tile.load %a[%c0, %c0] : !tile.view<$T> -> tensor<{0}x{1}x$T>
      %offsets = tile.map : () -> tensor<{0}x{1}xi32> {{
        %y = tile.position 0
        %x = tile.position 1
        %distance = arith.subi %y, %x : i32
        %shifted = arith.addi %distance, %c3 : i32
        %high = arith.maxsi %shifted, %c0 : i32
        %offset = arith.minsi %high, %c9 : i32
        tile.yield %offset : i32
      }
      tile.scatter_add %terms, %sums.base[%offsets] : tensor<{0}x{1}x$T>, tensor<{0}x{1}xi32>)",
                      rows, columns));
    for (int i = 0; i < 10; ++i) ASSERT_EQ(sums.get(0, i), expected[i]) << rows << "x" << columns;
  }
}

// The pages are in reverse order, and the rows past the length lie behind the fence.
TEST_P(Indexing, MultipliesPagedFactors) {
  constexpr int kLength = 45, kWidth = 24, kFirst = 7, kKeys = 48;
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  for (const auto& [rows, pageSize] :
       {std::pair(1, 1), std::pair(4, 16), std::pair(16, 7), std::pair(3, 100)}) {
    const int pages = (kLength + pageSize - 1) / pageSize;
    const TestMatrix a(DataType::BF16, kLength, kWidth), left(DataType::BF16, rows, kWidth);
    const TestMatrix scores(DataType::F32, rows, kKeys), out(DataType::F32, rows, kWidth);
    fillWithIntegers(a, random);
    for (int i = 0; i < rows * kWidth; ++i) left.set(i / kWidth, i % kWidth, i % 3 - 1);
    const FencedBytes listed(int64_t{4} * pages);
    auto* table = reinterpret_cast<int32_t*>(listed.data());
    for (int page = 0; page < pages; ++page)
      table[page] = page + 1 < pages ? pages - 2 - page : page;
    run(GetParam(), {{"a", &a}, {"left", &left}, {"scores", &scores}, {"out", &out}}, 1,
        llvm::formatv(R"(
      %q = tile.load %left[%c0, %c0] : !tile.view<$T> -> tensor<{0}x24x$T>
      %k = tile.load %paged[%c0, %c7, %c0] pages(%table, %a.rows : i64, i32)
          : !tile.view<$T> -> tensor<48x24x$T>
      %s = tile.dot %q, %k transposed
          : (tensor<{0}x24x$T>, tensor<48x24x$T>) -> tensor<{0}x48xf32>
      tile.store %s, %scores[%c0, %c0] : tensor<{0}x48xf32> -> !tile.view<f32>
      %p = tile.truncf %s : tensor<{0}x48xf32> -> tensor<{0}x48x$T>
      %o = tile.dot %p, %k : (tensor<{0}x48x$T>, tensor<48x24x$T>) -> tensor<{0}x24xf32>
      tile.store %o, %out[%c0, %c0] : tensor<{0}x24xf32> -> !tile.view<f32>)",
                      rows),
        addressOf("table", table) + llvm::formatv(R"(
      %pages = arith.constant {0} : i32
      %size = arith.constant {1} : i32
      %width = arith.constant 24 : i32
      %step = arith.constant {2} : i64
      %paged = tile.view %a.base sizes[%pages, %size, %width] strides[%step, %a.stride, %unit]
          : !tile.view<bf16>)",
                                                  pages, pageSize, pageSize * a.stride)
                                        .str());
    const auto element = [&](int key, int x) {
      const int row = kFirst + key;
      return row < kLength ? a.get(table[row / pageSize] * pageSize + row % pageSize, x) : 0;
    };
    for (int y = 0; y < rows; ++y) {
      std::array<double, kWidth> sums{};
      for (int key = 0; key < kKeys; ++key) {
        double score = 0;
        for (int x = 0; x < kWidth; ++x) score += left.get(y, x) * element(key, x);
        ASSERT_EQ(scores.get(y, key), score) << "pages of " << pageSize;
        for (int x = 0; x < kWidth; ++x) sums[x] += score * element(key, x);
      }
      for (int x = 0; x < kWidth; ++x) ASSERT_EQ(out.get(y, x), sums[x]) << "pages of " << pageSize;
    }
  }
}

// Each item takes the steps that memory tells it, in tiles that start anywhere, even past the view.
TEST_P(Indexing, SweepsFromAnyRowAndColumn) {
  const std::array<int32_t, 8> plan{5, 2, 13, 0, 27, 1, 75, 2}; // Each item's start and steps.
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  const TestMatrix a(DataType::F32, 40, 40), out(DataType::F32, 40, 16);
  fillWithIntegers(a, random);
  for (int i = 0; i < 40 * 16; ++i) out.set(i / 16, i % 16, 0);
  run(GetParam(), {{"a", &a}, {"out", &out}}, 4, R"(
    %even = arith.muli %item, %c2 : i32
    %odd = arith.addi %even, %c1 : i32
    %start = tile.load_scalar %plan[%even] stored i32 -> i32
    %steps = tile.load_scalar %plan[%odd] stored i32 -> i32
    %one = arith.constant 1.0 : f32
    %ones = tile.splat %one : tensor<32x16xf32>
    %all = scf.for %i = %c0 to %steps step %c1 iter_args(%sum = %ones) -> tensor<32x16xf32> : i32 {
      %skipped = arith.muli %i, %c8 : i32
      %k = arith.addi %start, %skipped : i32
      %x = tile.load %a[%start, %k] : !tile.view<f32> -> tensor<32x8xf32>
      %y = tile.load %a[%k, %c0] : !tile.view<f32> -> tensor<8x16xf32>
      %next = tile.dot %x, %y plus %sum
          : (tensor<32x8xf32>, tensor<8x16xf32>, tensor<32x16xf32>) -> tensor<32x16xf32>
      scf.yield %next : tensor<32x16xf32>
    }
    tile.accumulate %all, %out[%start, %c0] : tensor<32x16xf32> -> !tile.view<f32>)",
      addressOf("plan", plan.data()));
  for (int y = 0; y < 40; ++y)
    for (int x = 0; x < 16; ++x) {
      double sum = 0;
      for (size_t item = 0; item < plan.size(); item += 2) {
        const int start = plan[item], end = std::min(40, start + 8 * plan[item + 1]);
        if (y < start || y >= start + 32) continue;
        ++sum;
        for (int k = start; k < end; ++k) sum += a.get(y, k) * a.get(k, x);
      }
      ASSERT_EQ(out.get(y, x), sum);
    }
}

INSTANTIATE_TEST_SUITE_P(Cpu, Indexing, kEveryLevel, nameOfLevel);

} // namespace
} // namespace attnc::test
