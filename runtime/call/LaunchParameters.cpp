#include "runtime/call/LaunchParameters.h"

#include "runtime/call/GroupedHeadView.h"
#include "runtime/call/RandomState.h"

#include <bit>
#include <cmath>
#include <numeric>
#include <utility>

namespace attnc {
namespace {

constexpr size_t kParametersPerCapturedTensor =
    getParameterIndex("tensor1") - getParameterIndex("tensor0");
static_assert(kLaunchParameterNames.size() ==
              getParameterIndex("tensor0") + kMaxCapturedTensors * kParametersPerCapturedTensor);

/// Returns (low, high) such that query i attends to key j if low <= j - i <= high.
std::pair<int64_t, int64_t> getWindowBounds(const Spec& spec, const ValidatedInputs& inputs) {
  const bool isRagged = inputs.sequences.ragged.has_value();
  const int64_t unbounded = 2 * (isRagged ? kMaxExpressionAxisSize : kMaxSize);
  const int64_t left = std::min(spec.window.left.value_or(unbounded), unbounded);
  const int64_t right =
      spec.causal ? 0 : std::min(spec.window.right.value_or(unbounded), unbounded);
  if (isRagged) return {-left, right};
  const auto clampOffset = [&](int64_t offset) {
    return std::clamp(offset, -inputs.q.shape[kLength], inputs.k.shape[kLength]);
  };
  return {clampOffset(inputs.diagonal - left), clampOffset(inputs.diagonal + right)};
}

int64_t getAddress(const Tensor* tensor) { return tensor ? tensor->address : 0; }

/// Returns a tensor with a null address and zero strides in place of an absent one.
const Tensor& getOrPlaceholder(const Tensor* tensor) {
  static constexpr Tensor placeholder;
  return tensor ? *tensor : placeholder;
}

const Tensor& getOrPlaceholder(const std::optional<Tensor>& tensor) {
  return getOrPlaceholder(tensor ? &*tensor : nullptr);
}

/// Each `write` method fills a contiguous range of parameters, in `kLaunchParameterNames` order.
class ParameterWriter {
public:
  ParameterWriter(const GroupedHeadView& view, LaunchParameters& parameters)
      : view_(view), operands_(view.operands), inputs_(view.inputs), parameters_(parameters) {}

  void writeCommon() {
    const Spec& spec = view_.spec;
    seek(getParameterIndex("size.b"));
    append(inputs_.sequences.count, view_.kvHeadCount, view_.getGroupAxisSize(),
           view_.getRowCount(), inputs_.sequences.maxKeyCount);
    appendQueryTensor(inputs_.q);
    appendKvTensor(inputs_.k);
    appendKvTensor(inputs_.v);
    appendQueryTensor(getOrPlaceholder(inputs_.mask));
    appendQueryTensor(operands_.out);
    const auto [low, high] = getWindowBounds(spec, inputs_);
    append(spec.scale ? *spec.scale : 1 / std::sqrt(inputs_.q.shape[kWidth]), low, high,
           spec.softcap, inputs_.diagonal, view_.queryCount, view_.queryHeadsPerKvHead,
           operands_.workspace.address);
  }

  void writeDropout(const RandomState& random) {
    const double probability = view_.spec.dropout;
    seek(getParameterIndex("dropout.seed"));
    append(random.seed, random.offset, random.seedAt, random.offsetAt,
           getDropoutThreshold(probability), probability < 1 ? 1 / (1 - probability) : 0.0);
  }

  void writeStatistics(const Tensor& statistics) {
    const auto [batch, head, statistic, query] = statistics.strides;
    seek(getParameterIndex("top"));
    for (const int64_t offset : {int64_t{0}, statistic * getByteWidth(statistics.element)})
      appendRowTensor(statistics.address + offset, {batch, head, 1, 0});
  }

  /// One tensor serves as `lse`, `d_lse` and `t_lse`, since no kernel has two of them.
  void writeLse(const Tensor& lse) {
    seek(getParameterIndex("lse"));
    for (int copy = 0; copy < 3; ++copy)
      appendRowTensor(lse.address, GroupedHeadView::getLseStrides(lse));
  }

  void writeDerivatives() {
    const bool isBackward = operands_.direction == Direction::Backward;
    seek(isBackward ? getParameterIndex("d_out") : getParameterIndex("t_out"));
    appendQueryTensor(*operands_.dOut);
    appendQueryTensor(getOrPlaceholder(operands_.dQ));
    appendKvTensor(getOrPlaceholder(operands_.dK));
    appendKvTensor(getOrPlaceholder(operands_.dV));
    appendQueryTensor(getOrPlaceholder(operands_.dMask));
    appendPerHeadTensor(getOrPlaceholder(operands_.findDerivative(inputs_.named.find(kSinks))));
  }

  void writeNamed() {
    const SequenceLayout& sequences = inputs_.sequences;
    seek(getParameterIndex("sinks"));
    appendPerHeadTensor(getOrPlaceholder(inputs_.named.find(kSinks)));
    // Even a sequence with no keys loads its first page table entry, so an empty page table is
    // replaced by the address of kv_lens.
    const Tensor& pageTable = getOrPlaceholder(sequences.pageTable);
    const int64_t lengths = getAddress(sequences.keyLengths);
    append(getAddress(sequences.queryOffsets), getAddress(sequences.keyOffsets), lengths,
           pageTable.empty() ? lengths : pageTable.address,
           pageTable.empty() ? 0 : pageTable.strides[kLength], sequences.pageCount);
    size_t firstIndex = getParameterIndex("tensor0");
    for (const Tensor* captured : inputs_.named.getCapturedTensors()) {
      seek(std::exchange(firstIndex, firstIndex + kParametersPerCapturedTensor));
      const int64_t derivative = getAddress(operands_.findDerivative(captured));
      append(captured->address, derivative, derivative,
             std::reduce(captured->shape.begin(), captured->shape.end(), int64_t{1},
                         std::multiplies()));
      for (int dim = ATTNC_MAX_RANK - captured->rank; dim < ATTNC_MAX_RANK; ++dim)
        append(captured->shape[dim], captured->strides[dim]);
    }
  }

private:
  void seek(size_t index) { next_ = &parameters_[index]; }

  template <typename... Values> void append(Values... values) {
    ((*next_++ = std::bit_cast<int64_t>(values)), ...);
  }

  /// [b, g, r, i]
  void appendRowTensor(int64_t address, const Sizes& strides) {
    const auto [batch, kvHead, headInGroup, row, last] = view_.getGroupedStrides(strides);
    append(address, batch, kvHead, headInGroup, row);
  }

  /// [b, g, r, i, last axis]
  void appendQueryTensor(const Tensor& tensor) {
    appendRowTensor(tensor.address, tensor.strides);
    append(tensor.strides[kWidth]);
  }

  /// [b, g, j, last axis]
  void appendKvTensor(const Tensor& tensor) {
    const auto& [batch, head, key, last] = tensor.strides;
    append(tensor.address, batch, head, key, last);
  }

  /// [g, r], with or without GQA packing.
  void appendPerHeadTensor(const Tensor& tensor) {
    const int64_t head = tensor.strides[kWidth];
    append(tensor.address, view_.kvHeadCount == 1 ? 0 : head * view_.queryHeadsPerKvHead,
           view_.queryHeadsPerKvHead == 1 ? 0 : head);
  }

  const GroupedHeadView& view_;
  const ValidatedOperands& operands_;
  const ValidatedInputs& inputs_;
  LaunchParameters& parameters_;
  int64_t* next_ = nullptr;
};

} // namespace

void writeParameters(const GroupedHeadView& view, const RandomState& random,
                     LaunchParameters& parameters) {
  const ValidatedOperands& operands = view.operands;
  ParameterWriter writer(view, parameters);
  writer.writeCommon();
  if (view.spec.dropout > 0) writer.writeDropout(random);
  if (operands.statistics) writer.writeStatistics(*operands.statistics);
  if (operands.lse) writer.writeLse(*operands.lse);
  if (operands.dOut) writer.writeDerivatives();
  if (!view.inputs.named.getTensors().empty()) writer.writeNamed();
}

} // namespace attnc
