// The scalar ops of a map's region, against the host's, over their whole range.

#include "tests/cpu/CpuHarness.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/FormatVariadic.h"

#include <bit>
#include <cmath>

namespace attnc::test {
namespace {

class ScalarOps : public testing::TestWithParam<CpuLevel> {};

/// A work item for each 64 columns. Row n of `%out` is `bodies[n]`, which makes %r of %x and %y,
/// the two rows of `%in`.
std::string mapEach(const std::string& type, const std::vector<std::string>& bodies) {
  const std::string tile = "tensor<1x64x" + type + ">", view = "!tile.view<" + type + ">";
  std::string text = llvm::formatv(R"(
    %width = arith.constant 64 : i32
    %column = arith.muli %item, %width : i32
    %xs = tile.load %in[%c0, %column] : {1} -> {0}
    %ys = tile.load %in[%c1, %column] : {1} -> {0})",
                                   tile, view);
  for (const auto& [row, body] : llvm::enumerate(bodies))
    text += llvm::formatv(R"(
      %row{3} = arith.constant {3} : i32
      %result{3} = tile.map %xs, %ys : ({0}, {0}) -> {0} {{
      ^bb0(%x: {2}, %y: {2}):
        {4} {2}
        tile.yield %r : {2}
      }
      tile.store %result{3}, %out[%row{3}, %column] : {0} -> {1})",
                          tile, view, type, row, body);
  return text;
}

template <typename T> using Pairs = std::vector<std::array<T, 2>>;

/// Gives a row of results for each body.
template <typename T>
std::vector<T> apply(CpuLevel level, const std::string& type, const Pairs<T>& pairs,
                     const std::vector<std::string>& bodies) {
  std::vector<T> in, out(pairs.size() * bodies.size());
  for (const int side : {0, 1})
    for (const auto& pair : pairs) in.push_back(pair[side]);
  std::string views = llvm::formatv(R"(
    %rows = arith.constant 99 : i32
    %count = arith.constant {0} : i32
    %stride = arith.constant {0} : i64)",
                                    pairs.size());
  for (const auto& [name, data] : {std::pair("in", in.data()), std::pair("out", out.data())})
    views += llvm::formatv(R"(
      %{0}.base = arith.constant {1} : i64
      %{0} = tile.view %{0}.base sizes[%rows, %count] strides[%stride, %unit] : !tile.view<{2}>)",
                           name, reinterpret_cast<int64_t>(data), type);
  const TestMatrix unused(DataType::F32, 1, 1);
  run(level, {{"a", &unused}}, static_cast<int>(pairs.size() + 63) / 64, mapEach(type, bodies),
      views);
  return out;
}

template <typename T> Pairs<T> everyPairOf(const std::vector<T>& edges) {
  Pairs<T> pairs;
  for (const T x : edges)
    for (const T y : edges) pairs.push_back({x, y});
  return pairs;
}

template <typename T> Pairs<T> realSamples() {
  using Limits = std::numeric_limits<T>;
  std::vector<T> edges{Limits::quiet_NaN()};
  for (const T size : {T(0), Limits::denorm_min(), Limits::min(), T(0.5), T(1), T(2), T(3),
                       T(0x1p31), T(0x1p63), Limits::max(), Limits::infinity()})
    edges.insert(edges.end(), {size, -size});
  Pairs<T> pairs = everyPairOf(edges);

  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  std::uniform_real_distribution<T> unit(-1, 1);
  for (int exponent = Limits::min_exponent - Limits::digits; exponent < Limits::max_exponent;
       ++exponent)
    for (const T x : {std::ldexp(T(1), exponent), std::ldexp(unit(random), exponent),
                      exponent + unit(random), 1 + unit(random) / exponent, 5 * unit(random)})
      pairs.push_back({x, 4 * unit(random)});
  return pairs;
}

template <typename Integer> long double saturated(long double x) {
  using Limits = std::numeric_limits<Integer>;
  if (std::isnan(x)) return 0;
  return static_cast<Integer>(std::clamp<long double>(x, Limits::min(), Limits::max()));
}

template <typename T> void checkReals(CpuLevel level, const std::string& type) {
  using Wide = long double;
  struct Case {
    std::string body;
    Wide (*expected)(Wide, Wide);
    int ulps = 0;
  };
  const auto through = [&](const std::string& integer) {
    return llvm::formatv("%n = arith.fptosi %x : {0} to {1}\n%r = arith.sitofp %n : {1} to", type,
                         integer);
  };
  const std::vector<Case> cases{
      {"%r = math.exp %x :", [](Wide x, Wide) { return std::exp(x); }, 2},
      {"%r = math.exp2 %x :", [](Wide x, Wide) { return std::exp2(x); }, 2},
      {"%r = math.log %x :", [](Wide x, Wide) { return std::log(x); }, 4},
      {"%r = math.log2 %x :", [](Wide x, Wide) { return std::log2(x); }, 4},
      {"%r = math.tanh %x :", [](Wide x, Wide) { return std::tanh(x); }, 4},
      {"%r = math.sin %x :", [](Wide x, Wide) { return std::sin(x); }, 1},
      {"%r = math.cos %x :", [](Wide x, Wide) { return std::cos(x); }, 1},
      {"%r = math.powf %x, %y :",
       [](Wide x, Wide y) -> Wide { return std::pow(double(x), double(y)); }, 1},
      {"%r = math.sqrt %x :", [](Wide x, Wide) -> Wide { return std::sqrt(T(x)); }},
      {"%r = math.floor %x :", [](Wide x, Wide) { return std::floor(x); }},
      {"%r = math.absf %x :", [](Wide x, Wide) { return std::abs(x); }},
      {"%r = arith.divf %x, %y :", [](Wide x, Wide y) -> Wide { return T(x) / T(y); }},
      {"%r = arith.minimumf %x, %y :",
       [](Wide x, Wide y) {
         return std::isnan(x) || x < y || (x == y && std::signbit(x)) ? x : y;
       }},
      {"%r = arith.maximumf %x, %y :",
       [](Wide x, Wide y) {
         return std::isnan(x) || x > y || (x == y && std::signbit(y)) ? x : y;
       }},
      {"%c = arith.cmpf une, %x, %y : " + type + "\n%r = arith.uitofp %c : i1 to",
       [](Wide x, Wide y) -> Wide { return x != y; }},
      {through("i32"), [](Wide x, Wide) { return saturated<int32_t>(x); }},
      {through("i64"), [](Wide x, Wide) { return saturated<int64_t>(x); }},
  };

  const Pairs<T> pairs = realSamples<T>();
  std::vector<std::string> bodies;
  bodies.reserve(cases.size());
  for (const Case& each : cases) bodies.push_back(each.body);
  const std::vector<T> results = apply(level, type, pairs, bodies);
  for (const auto& [index, got] : llvm::enumerate(results)) {
    const Case& each = cases[index / pairs.size()];
    const auto [x, y] = pairs[index % pairs.size()];
    const Wide exact = each.expected(x, y);
    const T rounded = static_cast<T>(exact), size = std::abs(rounded);
    const bool isExactPower = each.body.find("log2") != std::string::npos && std::isfinite(x) &&
                              x > 0 && x == std::ldexp(T(1), std::ilogb(x));
    const int ulps = isExactPower || size == 0 ? 0 : each.ulps;
    ASSERT_TRUE(same(got, rounded) ||
                (std::isfinite(size) && size > 0 &&
                 std::abs(got - exact) <= Wide(ulps) * (size - std::nextafter(size, T(0)))))
        << each.body << " " << type << " of " << x << ", " << y << " is " << got << ", off by "
        << got - exact;
  }
}

TEST_P(ScalarOps, OnF32) { checkReals<float>(GetParam(), "f32"); }
TEST_P(ScalarOps, OnF64) { checkReals<double>(GetParam(), "f64"); }

template <typename T> void checkIntegers(CpuLevel level, const std::string& type) {
  using U = std::make_unsigned_t<T>;
  using Limits = std::numeric_limits<T>;
  const std::vector<std::pair<std::string, T (*)(T, T)>> cases{
      {"arith.divsi %x, %y", [](T x, T y) -> T { return y == -1 ? -U(x) : x / y; }},
      {"arith.remsi %x, %y", [](T x, T y) -> T { return y == -1 ? 0 : x % y; }},
      {"arith.divui %x, %y", [](T x, T y) -> T { return U(x) / U(y); }},
      {"arith.remui %x, %y", [](T x, T y) -> T { return U(x) % U(y); }},
      {"arith.muli %x, %y", [](T x, T y) -> T { return U(x) * U(y); }},
      {"arith.minsi %x, %y", [](T x, T y) { return std::min(x, y); }},
      {"math.absi %x", [](T x, T) -> T { return x < 0 ? -U(x) : x; }},
      {"math.ctlz %x", [](T x, T) -> T { return std::countl_zero(U(x)); }},
  };
  Pairs<T> pairs = everyPairOf<T>(
      {0, 1, -1, 3, -7, 46341, Limits::min(), Limits::min() + 1, Limits::max() - 1, Limits::max()});
  std::mt19937_64 random(GTEST_FLAG_GET(random_seed));
  for (int i = 0; i < 1000; ++i)
    pairs.push_back({T(random()), T(T(random()) >> i % Limits::digits)});
  // Lanes past the end of the view still divide by 0.
  std::erase_if(pairs, [](const auto& pair) { return pair[1] == 0; });

  std::vector<std::string> bodies;
  bodies.reserve(cases.size());
  for (const auto& each : cases) bodies.push_back("%r = " + each.first + " :");
  const std::vector<T> results = apply(level, type, pairs, bodies);
  for (const auto& [index, got] : llvm::enumerate(results)) {
    const auto& [op, expected] = cases[index / pairs.size()];
    const auto [x, y] = pairs[index % pairs.size()];
    ASSERT_EQ(got, expected(x, y)) << op << " of " << x << ", " << y;
  }
}

TEST_P(ScalarOps, OnI32) { checkIntegers<int32_t>(GetParam(), "i32"); }
TEST_P(ScalarOps, OnI64) { checkIntegers<int64_t>(GetParam(), "i64"); }

INSTANTIATE_TEST_SUITE_P(Cpu, ScalarOps,
                         testing::Values(CpuLevel::Portable, CpuLevel::Avx2, CpuLevel::Avx512),
                         nameOfLevel);

} // namespace
} // namespace attnc::test
