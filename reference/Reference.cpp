#include "reference/Reference.h"

#include "ir/spec/Spec.h"
#include "reference/ReferenceExpression.h"
#include "reference/ReferenceRows.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <numeric>
#include <random>
#include <unordered_map>
#include <utility>

namespace attnc::cli {
namespace {

constexpr double kMultiplyAddBudget = 4e9;

/// One sparse accumulator per gradient: maps a row index to that row's values along the last dim.
template <typename Float>
using Gradients = std::vector<std::unordered_map<int64_t, std::vector<Float>>>;

/// Computes attention one row at a time. With `Float` = float, it also rounds the weights and the
/// result to the tensors' dtype, as any fused kernel must.
template <typename Float> class ReferenceAttention {
public:
  explicit ReferenceAttention(const Workload& workload)
      : workload_(workload), rows_(workload), programs_(parseSpecExpressions(workload.spec)),
        sinks_(workload.find(kSinks)),
        score_(programs_.score, programs_, workload, std::is_same_v<Float, float>),
        keep_(programs_.keep, programs_, workload, std::is_same_v<Float, float>) {
    for (const Programs::Indexed& capturedTensor : programs_.tables)
      capturedGradientIndices_.push_back(workload.getGradientIndex(capturedTensor.name));
  }

  /// `row` is a flat index over all dims of q except the last.
  std::vector<Float> computeOutputRow(int64_t row) {
    computeWeights(row);
    std::vector<Float> out(workload_.v.size(3));
    for (const Weight& weight : weights_) {
      const Float effectiveWeight = roundToStorageType(weight.value) * weight.dropoutScale;
      for (size_t e = 0; e < out.size(); ++e)
        out[e] += effectiveWeight * values_[weight.key * out.size() + e];
    }
    for (Float& value : out) value = weights_.empty() ? 0 : roundToStorageType(value / rowSum_);
    return out;
  }

  /// Adds the contribution of output row `row` to each gradient in `accumulators`.
  void accumulateGradients(int64_t row, Gradients<Float>& accumulators) {
    const std::vector<Float> out = computeOutputRow(row);
    const std::vector<Float> q = readRow(workload_.q, row, workload_.q.size(3));
    const std::vector<Float> dOut = readRow(*workload_.dOut, row, out.size());
    const Float delta = std::transform_reduce(dOut.begin(), dOut.end(), out.begin(), Float{});
    const auto getAccumulator = [&](size_t gradient, int64_t index) -> Float& {
      const int64_t lastDimSize = workload_.gradients[gradient].size(3);
      return accumulators[gradient]
          .try_emplace(index / lastDimSize, lastDimSize)
          .first->second[index % lastDimSize];
    };
    Float* dQ = &getAccumulator(0, row * q.size());
    if (!row_) return;
    for (auto key = std::ssize(kvGradientRows_); key < row_->keyCount; ++key) {
      const int64_t keyRowIndex = rows_.getKeyRowIndex(*row_, key);
      kvGradientRows_.emplace_back(&getAccumulator(1, keyRowIndex * q.size()),
                                   &getAccumulator(2, keyRowIndex * out.size()));
    }
    if (sinks_)
      getAccumulator(workload_.getGradientIndex(kSinks), row_->head) -=
          sinkWeight_ / rowSum_ * delta;
    const size_t maskGradient = workload_.getGradientIndex("mask");
    for (const auto& [key, value, scaledDot, dropoutScale] : weights_) {
      const Float p = value / rowSum_;
      const Float dP =
          dropoutScale * std::transform_reduce(dOut.begin(), dOut.end(),
                                               values_.begin() + key * dOut.size(), Float{});
      Float dScore = p * (dP - delta);
      if (workload_.hasAdditiveMask()) getAccumulator(maskGradient, getMaskIndex(key)) += dScore;
      if (programs_.score) {
        score_.evaluate(*row_, key, applySoftcap(scaledDot));
        dScore = score_.backpropagate(
            dScore, [&](size_t tensorIndex, int64_t index, double contribution) {
              getAccumulator(capturedGradientIndices_[tensorIndex], index) += contribution;
            });
      }
      if (const Float cap = workload_.spec.softcap; cap != 0)
        dScore /= std::pow(std::cosh(scaledDot / cap), 2);
      const Float effectiveWeight = roundToStorageType(p) * dropoutScale,
                  dDot = roundToStorageType(dScore) * getScale();
      const auto [dK, dV] = kvGradientRows_[key];
      for (size_t e = 0; e < dOut.size(); ++e) dV[e] += effectiveWeight * dOut[e];
      for (size_t d = 0; d < q.size(); ++d) {
        dQ[d] += dDot * keys_[key * q.size() + d];
        dK[d] += dDot * q[d];
      }
    }
  }

  /// Returns the largest float32 ULP of the maximum biased score of any row computed so far.
  double getMaxScoreUlp() const { return maxScoreUlp_; }

private:
  struct Weight {
    int64_t key;
    Float value;            ///< Unnormalized: not divided by `rowSum_`.
    Float scaledDot;        ///< scale * dot(q, k).
    Float dropoutScale = 1; ///< 0 if dropped, otherwise 1 / (1 - dropout).
  };

  void computeWeights(int64_t row) {
    weights_.clear();
    row_ = rows_.at(row);
    if (!row_) return;
    loadKvHead();
    const std::vector<Float> q = readRow(workload_.q, row, workload_.q.size(3));
    const Float sink = sinks_ ? sinks_->get(row_->head) : -INFINITY;

    Float rowMax = sink;
    for (int64_t key = row_->firstVisible; key < row_->endVisible; ++key) {
      const Float scaledDot =
          getScale() *
          std::transform_reduce(q.begin(), q.end(), keys_.begin() + key * q.size(), Float{});
      const Float score = applyScoreModifiers(applySoftcap(scaledDot), key);
      if (score == -INFINITY) continue;
      weights_.push_back({key, score, scaledDot});
      rowMax = std::max(rowMax, score);
    }
    // If ulp > 1, adding the bias absorbs the score entirely, so rounding cannot differ.
    if (const double ulp = std::abs(rowMax) * FLT_EPSILON; roundsBias() && ulp <= 1)
      maxScoreUlp_ = std::max(maxScoreUlp_, ulp);
    sinkWeight_ = sink == -INFINITY ? 0 : std::exp(sink - rowMax);
    rowSum_ = weights_.empty() ? 1 : sinkWeight_;
    for (Weight& weight : weights_) rowSum_ += weight.value = std::exp(weight.value - rowMax);
    if (workload_.spec.dropout > 0) applyDropout();
  }

  void applyDropout() {
    const HostTensor keep("keep", kBoolDataType, {row_->keyCount});
    const DLTensor view = keep.view();
    dropoutMask(workload_.spec, workload_.randomState, &view,
                {row_->sequence, row_->head, row_->query, 0});
    for (Weight& weight : weights_)
      weight.dropoutScale = keep.bytes()[weight.key] ? 1 / (1 - workload_.spec.dropout) : 0;
  }

  static std::vector<Float> readRow(const HostTensor& tensor, int64_t index, int64_t size) {
    std::vector<Float> values(size);
    for (int64_t i = 0; i < size; ++i) values[i] = tensor.get(index * size + i);
    return values;
  }

  void loadKvHead() {
    const std::pair head(row_->sequence, row_->kvHead);
    if (std::exchange(loadedKvHead_, head) == head) return;
    kvGradientRows_.clear();
    for (auto [tensor, values] : {std::pair(&workload_.k, &keys_), {&workload_.v, &values_}}) {
      values->clear();
      for (int64_t key = 0; key < row_->keyCount; ++key)
        std::ranges::copy(readRow(*tensor, rows_.getKeyRowIndex(*row_, key), tensor->size(3)),
                          std::back_inserter(*values));
    }
  }

  Float getScale() const {
    return workload_.spec.scale.value_or(1 / std::sqrt(workload_.q.size(3)));
  }

  int64_t getMaskIndex(int64_t key) const {
    const std::array position{row_->sequence, row_->head, row_->query, key};
    int64_t index = 0;
    for (int dim = 0; dim < 4; ++dim) {
      const int64_t size = workload_.mask->size(dim);
      index = index * size + (size == 1 ? 0 : position[dim]);
    }
    return index;
  }

  Float applySoftcap(Float score) const {
    const Float cap = workload_.spec.softcap;
    return cap == 0 ? score : cap * std::tanh(score / cap);
  }

  Float applyScoreModifiers(Float score, int64_t key) {
    if (programs_.keep && keep_.evaluate(*row_, key, score) == 0) return -INFINITY;
    if (programs_.score) score = score_.evaluate(*row_, key, score);
    if (!workload_.mask) return score;
    const Float mask = workload_.mask->get(getMaskIndex(key));
    if (!workload_.hasAdditiveMask()) return mask != 0 ? score : -INFINITY;
    return roundsBias() ? static_cast<float>(score + mask) : score + mask;
  }

  bool roundsBias() const {
    return (workload_.hasAdditiveMask() || programs_.score) && workload_.q.dtype().bits < 64;
  }

  Float roundToStorageType(Float value) const {
    return std::is_same_v<Float, float> ? roundToDataType(workload_.q.dtype(), value) : value;
  }

  const Workload& workload_;
  ReferenceRows rows_;
  Programs programs_;
  const HostTensor* sinks_;
  ReferenceExpression score_;
  ReferenceExpression keep_;
  std::vector<size_t> capturedGradientIndices_;
  std::optional<QueryRow> row_;
  /// The (sequence, KV head) that `keys_`, `values_` and `kvGradientRows_` belong to.
  std::pair<int64_t, int64_t> loadedKvHead_{-1, -1};
  std::vector<Float> keys_;
  std::vector<Float> values_;
  std::vector<std::pair<Float*, Float*>> kvGradientRows_; ///< Each key's rows of dK and dV.
  std::vector<Weight> weights_;
  Float sinkWeight_ = 0; ///< The sink's contribution to `rowSum_`.
  Float rowSum_ = 0;
  double maxScoreUlp_ = 0;
};

class RelativeError {
public:
  void add(double actual, double expected) {
    if (!std::isfinite(expected) && !std::isfinite(actual)) return;
    const long double difference = actual - expected; // Its square may overflow a double.
    squaredError_ += std::isfinite(difference) ? difference * difference : INFINITY;
    if (std::isfinite(expected)) squaredNorm_ += static_cast<long double>(expected) * expected;
  }

  /// If the expected norm is below 1e-9 * `fallbackNorm`, the error is relative to `fallbackNorm`.
  double value(double fallbackNorm = 0) const {
    const double norm = std::sqrt(squaredNorm_);
    return squaredError_ == 0
               ? 0
               : std::sqrt(squaredError_) / (norm < 1e-9 * fallbackNorm ? fallbackNorm : norm);
  }

private:
  long double squaredError_ = 0;
  long double squaredNorm_ = 0;
};

double getBaseTolerance(DLDataType dtype) {
  if (dtype.bits == 16) return dtype.code == kDLBfloat ? 8e-3 : 1e-3;
  return dtype.bits == 32 ? 1e-5 : 1e-12;
}

/// Returns the estimated number of multiply-adds per output row.
double estimateRowCost(const Workload& workload) {
  const double expressionCost = 4.0 * (workload.spec.score.size() + workload.spec.keep.size());
  return ReferenceRows(workload).estimateKeyCount() *
             (workload.q.size(3) + workload.v.size(3) + 32 + expressionCost) +
         1;
}

/// Stratified sampling: returns one row from each interval of `stride` rows, in ascending order.
/// The stride keeps the total cost near kMultiplyAddBudget.
std::vector<int64_t> sampleOutputRows(const Workload& workload, int64_t rowCount) {
  const double costPerRow = estimateRowCost(workload);
  const auto stride = static_cast<int64_t>(std::ceil(rowCount * costPerRow / kMultiplyAddBudget));
  std::minstd_rand generator; // NOLINT(bugprone-random-generator-seed): reproducible..
  std::vector<int64_t> sampledRows;
  for (int64_t first = 0; first < rowCount; first += stride)
    sampledRows.push_back(first + generator() % std::min(stride, rowCount - first));
  return sampledRows;
}

/// A gradient is a reduction over many rows, so this samples entire KV heads, as many as
/// kMultiplyAddBudget allows. Heads that share elements of an additive mask or of a named tensor
/// are all included.
std::vector<int64_t> sampleGradientRows(const Workload& workload) {
  if (workload.out.getElementCount() == 0) return {};
  const int64_t batchCount = workload.q.size(0), kvHeadCount = workload.k.size(1);
  const int64_t rowsPerHead = workload.q.size(1) / kvHeadCount * workload.q.size(2);
  const double costPerHead = 3 * rowsPerHead * estimateRowCost(workload);
  const bool hasNamedGradients = workload.gradients.size() > (workload.hasAdditiveMask() ? 4 : 3);
  const auto computeStride = [&](int dim, int64_t size, double cost) -> int64_t {
    if (hasNamedGradients || (workload.hasAdditiveMask() && workload.mask->size(dim) == 1))
      return 1;
    return std::clamp<double>(std::ceil(size * cost / kMultiplyAddBudget), 1, size);
  };
  const int64_t batchStride = computeStride(0, batchCount, kvHeadCount * costPerHead);
  const int64_t sampledBatchCount = batchCount / batchStride;
  const int64_t headStride = computeStride(1, kvHeadCount, sampledBatchCount * costPerHead);
  std::vector<int64_t> sampledRows;
  for (int64_t batch = batchStride - 1; batch < batchCount; batch += batchStride)
    for (int64_t head = headStride - 1; head < kvHeadCount; head += headStride)
      for (int64_t row = 0; row < rowsPerHead; ++row)
        sampledRows.push_back((batch * kvHeadCount + head) * rowsPerHead + row);
  return sampledRows;
}

} // namespace

Accuracy checkAgainstReference(const Workload& workload) {
  const int64_t lastDimSize = workload.out.size(3);
  const int64_t rowCount = lastDimSize == 0 ? 0 : workload.out.getElementCount() / lastDimSize;
  const std::vector<int64_t> sampledRows = sampleOutputRows(workload, rowCount);
  const bool isDouble = workload.q.dtype().bits == 64;

  ReferenceAttention<double> exact(workload);
  ReferenceAttention<float> rounded(workload);
  RelativeError error;
  RelativeError baselineError;
  for (const int64_t row : sampledRows) {
    const std::vector<double> expected = exact.computeOutputRow(row);
    const std::vector<float> baseline =
        isDouble ? std::vector<float>() : rounded.computeOutputRow(row);
    for (int64_t e = 0; e < lastDimSize; ++e) {
      error.add(workload.out.get(row * lastDimSize + e), expected[e]);
      if (!isDouble && std::isfinite(baseline[e])) baselineError.add(baseline[e], expected[e]);
    }
  }
  const double tolerance =
      std::max(getBaseTolerance(workload.q.dtype()), 2 * baselineError.value());
  return {.error = error.value(),
          .tolerance = tolerance + exact.getMaxScoreUlp(),
          .checkedRowCount = std::ssize(sampledRows),
          .rowCount = rowCount};
}

std::vector<Accuracy> checkGradients(const Workload& workload) {
  const std::vector<int64_t> sampledRows = sampleGradientRows(workload);
  const bool isDouble = workload.q.dtype().bits == 64;
  ReferenceAttention<double> exact(workload);
  ReferenceAttention<float> rounded(workload);
  Gradients<double> expected(workload.gradients.size());
  Gradients<float> baseline(workload.gradients.size());
  double dOutNorm = 0;
  for (const int64_t row : sampledRows) {
    exact.accumulateGradients(row, expected);
    if (!isDouble) rounded.accumulateGradients(row, baseline);
    for (int64_t e = 0, lastDimSize = workload.out.size(3); e < lastDimSize; ++e)
      dOutNorm = std::hypot(dOutNorm, workload.dOut->get(row * lastDimSize + e));
  }

  std::vector<Accuracy> accuracies;
  for (size_t gradientIndex = 0; gradientIndex < workload.gradients.size(); ++gradientIndex) {
    const HostTensor& actual = workload.gradients[gradientIndex];
    // If every row was sampled, elements with no contribution must be zero.
    const int64_t lastDimSize = actual.size(3);
    if (std::ssize(sampledRows) * workload.out.size(3) == workload.out.getElementCount())
      for (int64_t slice = 0; slice * lastDimSize < actual.getElementCount(); ++slice)
        expected[gradientIndex].try_emplace(slice, lastDimSize);
    RelativeError error;
    RelativeError baselineError;
    for (const auto& [slice, values] : expected[gradientIndex]) {
      const std::vector<float>& baselineValues = baseline[gradientIndex][slice];
      for (size_t i = 0; i < values.size(); ++i) {
        error.add(actual.get(slice * values.size() + i), values[i]);
        if (i < baselineValues.size() && std::isfinite(baselineValues[i]))
          baselineError.add(roundToDataType(actual.dtype(), baselineValues[i]), values[i]);
      }
    }
    // An f32 mask has an f32 gradient even if q, k and v are f64.
    const double baseTolerance =
        std::max(getBaseTolerance(workload.q.dtype()), getBaseTolerance(actual.dtype()));
    accuracies.push_back(
        {.error = error.value(dOutNorm),
         .tolerance =
             2 * (std::max(baseTolerance, baselineError.value(dOutNorm)) + exact.getMaxScoreUlp()),
         .checkedRowCount = std::ssize(sampledRows),
         .rowCount =
             sampledRows.empty() ? 0 : workload.out.getElementCount() / workload.out.size(3)});
  }
  return accuracies;
}

double countForwardFlops(const Workload& workload) {
  if (workload.out.getElementCount() == 0) return 0;
  const ReferenceRows rows(workload);
  double scoreCount = 0;
  for (int64_t batch = 0; batch < workload.q.size(0); ++batch)
    for (int64_t query = 0; query < workload.q.size(2); ++query)
      if (const auto row = rows.at(batch * workload.q.size(1) * workload.q.size(2) + query))
        scoreCount += row->endVisible - row->firstVisible;
  return 2 * scoreCount * workload.q.size(1) * (workload.q.size(3) + workload.v.size(3));
}

} // namespace attnc::cli
