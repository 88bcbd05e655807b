// Attention on every CPU level, whichever the host has, against a plain float64 reference.

#include "ir/kernel/Philox.h"
#include "jit/Lowering.h"
#include "schedule/Heuristics.h"
#include "tests/cpu/CpuHarness.h"

#include <Eigen/Core>

#include <bit>
#include <cmath>

namespace attnc::test {
namespace {

using Eigen::MatrixXd;

constexpr int64_t kSeed = 0x123456789abcdef;
constexpr int64_t kDropped = 16384; ///< Of 65536.
constexpr double kDropoutScale = 4.0 / 3;

MatrixXd valuesOf(const TestMatrix& matrix) {
  return MatrixXd::NullaryExpr(matrix.rows, matrix.columns, [&](int64_t row, int64_t column) {
    return matrix.get(row, column);
  });
}

double toleranceOf(DataType element) {
  if (element == DataType::F16) return 1e-3;
  if (element == DataType::BF16) return 8e-3;
  return element == DataType::F32 ? 1e-5 : 1e-12;
}

/// Random inputs of one head, its outputs, and what they should hold.
class Head {
public:
  Head(const Variant& variant, int64_t queries, int64_t keys, std::mt19937& random)
      : variant(variant), scale(1 / std::sqrt(variant.headDim)),
        parameters{{"size.b", 1},
                   {"size.g", 1},
                   {"size.r", 1},
                   {"size.i", queries},
                   {"size.j", keys},
                   {"band.high", keys - queries},
                   {"scale", std::bit_cast<int64_t>(scale)},
                   {"dropout.seed", kSeed},
                   {"dropout.threshold", kDropped},
                   {"dropout.scale", std::bit_cast<int64_t>(kDropoutScale)}} {
    const MaskOperand masking = variant.mask.value_or(MaskOperand{});
    const DataType element = variant.element, sum = std::max(element, DataType::F32);
    for (const char* prefix : {"", "d_"}) {
      const std::string name = prefix;
      add(name + "q", "id", {element, queries, variant.headDim, stepOf(variant.q)});
      add(name + "k", "jd", {element, keys, variant.headDim, stepOf(variant.k)});
      add(name + "v", "je", {element, keys, variant.valueDim, stepOf(variant.v)});
      add(name + "out", "ie", {element, queries, variant.valueDim, stepOf(variant.out)});
    }
    for (const char* name : {"top", "log_total"}) add(name, "ri", {sum, 1, queries});
    add("mask", "ij",
        {masking.element, masking.perQuery ? queries : 1, keys, stepOf(masking.layout)});
    for (const char* name : {"q", "k", "v", "d_out", "mask"}) tensors.at(name).randomize(random);

    // Half of the masks hide whole runs of keys, at either end and in the middle.
    const TestMatrix& mask = tensors.at("mask");
    const int64_t run = random() % 2 ? 1 + random() % 50 : 0, shift = random() % 50;
    for (int64_t i = 0; run && i < mask.rows; ++i)
      for (int64_t j = 0; j < keys; ++j)
        if ((j + shift + i / 40 * 9) / run % 2) mask.set(i, j, -INFINITY);
    computeReference();
  }

  void run(const TestKernel& kernel) const { kernel.run(parameters); }

  /// Relative to the expected tensor, or to dO where that vanishes.
  double errorOf(const std::string& name) const {
    const double norm = expected.at(name).norm();
    return (valuesOf(tensors.at(name)) - expected.at(name)).norm() /
           (norm > 1e-9 ? norm : valuesOf(tensors.at("d_out")).norm());
  }

private:
  static int64_t stepOf(LayoutClass layout) { return layout == LayoutClass::Strided ? 2 : 1; }

  void add(const std::string& name, const char* axes, const TestMatrix& matrix) {
    tensors.emplace(name, matrix);
    parameters[name] = matrix.address();
    parameters[name + "." + axes[0]] = matrix.rows > 1 ? matrix.stride : 0;
    parameters[name + "." + axes[1]] = matrix.step;
  }

  void computeReference() {
    const auto input = [&](const char* name) { return valuesOf(tensors.at(name)); };
    const MatrixXd q = input("q"), k = input("k"), v = input("v"), dOut = input("d_out");
    const MatrixXd mask = input("mask");
    const auto stream =
        philox::createHeadStream<uint32_t>({kSeed & UINT32_MAX, kSeed >> 32}, {}, 0, 0);
    MatrixXd p = (scale * q.lazyProduct(k.transpose())).array().exp();
    MatrixXd kept = MatrixXd::Ones(p.rows(), p.cols());
    for (int64_t i = 0; i < p.rows(); ++i) {
      for (int64_t j = 0; j < p.cols(); ++j) {
        const double entry = mask(i % mask.rows(), j);
        if (variant.mask)
          p(i, j) *= variant.mask->element == DataType::Bool ? entry : std::exp(entry);
        if (variant.hasRightWindowBound && j - i > p.cols() - p.rows()) p(i, j) = 0;
        if (variant.dropout != Dropout::None)
          kept(i, j) = philox::generateRandomValue(stream, i, j) < kDropped ? 0 : kDropoutScale;
      }
      if (const double total = p.row(i).sum(); total != 0) p.row(i) /= total;
    }
    const MatrixXd weights = p.cwiseProduct(kept);
    MatrixXd dS = weights.cwiseProduct(dOut.lazyProduct(v.transpose()));
    for (int64_t i = 0; i < p.rows(); ++i) dS.row(i) -= dS.row(i).sum() * p.row(i);
    expected["out"] = weights.lazyProduct(v);
    expected["d_q"] = scale * dS.lazyProduct(k);
    expected["d_k"] = scale * dS.transpose().lazyProduct(q);
    expected["d_v"] = weights.transpose().lazyProduct(dOut);
  }

  Variant variant;
  double scale;
  std::map<std::string, int64_t> parameters;
  std::map<std::string, TestMatrix> tensors;
  std::map<std::string, MatrixXd> expected;
};

class Attention : public testing::TestWithParam<CpuLevel> {
protected:
  bool oneIn(unsigned odds) { return random() % odds == 0; }

  Variant randomVariant(DataType element) {
    const auto dim = [&] { return std::array{1, 7, 16, 33, 40, 64, 128, 255}[random() % 8]; };
    const auto layout = [&] { return oneIn(5) ? LayoutClass::Strided : LayoutClass::Contiguous; };
    // The top level differs from the one below only in bf16, so it spends its cases there.
    Variant variant{.element = target.cpu == CpuLevel::Avx512Bf16 ? DataType::BF16 : element,
                    .headDim = dim(),
                    .valueDim = dim(),
                    .hasRightWindowBound = oneIn(2),
                    .mask = std::nullopt,
                    .q = layout(),
                    .k = layout(),
                    .v = layout(),
                    .out = layout(),
                    .dropout = oneIn(4) ? Dropout::Immediate : Dropout::None};
    if (oneIn(2)) variant.mask = {oneIn(2) ? DataType::Bool : variant.element, layout(), !oneIn(3)};
    return variant;
  }

  TestKernel compile(const Variant& variant, QueryLengthClass shape) const {
    return {variant, defaultSchedule(variant, target, shape), target.cpu};
  }

  std::string describe(const Variant& variant) const {
    return Lowering(variant, {}, target).print(LoweringStage::Attn);
  }

  Target target{.cpu = GetParam()};
  /// Other cases are drawn with --gtest_random_seed.
  std::mt19937 random{4U * GTEST_FLAG_GET(random_seed) + static_cast<unsigned>(GetParam())};
};

TEST_P(Attention, MatchesTheReferenceInEveryShapeClass) {
  for (const DataType element : {DataType::F16, DataType::BF16, DataType::F32, DataType::F64})
    for (const int64_t queries : {1, 3, 13, oneIn(2) ? 70 : 261}) {
      const Variant variant = randomVariant(element);
      const TestKernel kernel = compile(variant, classifyShape(target, queries));
      for (const int64_t keys : {0, 1, 77, 192}) {
        const Head head(variant, queries, keys, random);
        head.run(kernel);
        EXPECT_LE(head.errorOf("out"), toleranceOf(variant.element))
            << queries << " queries, " << keys << " keys\n"
            << describe(variant);
      }
    }
}

TEST_P(Attention, GradientsMatchTheReferenceInBothShapeClasses) {
  bool serial = oneIn(2);
  for (const DataType element : {DataType::F16, DataType::BF16, DataType::F32, DataType::F64}) {
    Variant variant = randomVariant(element);
    variant.statistics = true;
    const TestKernel forward = compile(variant, QueryLengthClass::Medium);
    variant.backward = {.dOut = variant.out, .dQ = variant.q, .dK = variant.k, .dV = variant.v};
    serial = !serial;
    const TestKernel backward =
        compile(variant, serial ? QueryLengthClass::Long : QueryLengthClass::Short);
    for (const auto& [queries, keys] : {std::pair(5, 141), std::pair(150, 77)}) {
      const Head head(variant, queries, keys, random);
      head.run(forward);
      head.run(backward);
      for (const char* name : {"d_q", "d_k", "d_v"})
        EXPECT_LE(head.errorOf(name), 2 * toleranceOf(variant.element))
            << name << ", " << queries << " queries, " << keys << " keys, serial " << serial << "\n"
            << describe(variant);
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, Attention, kEveryLevel, nameOfLevel);

} // namespace
} // namespace attnc::test
