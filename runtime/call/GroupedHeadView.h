#pragma once

#include "runtime/call/ValidatedOperands.h"

namespace attnc {

/// A view of a call's tensors over the kernel's axes: batch (b), KV head (g), query head in its GQA
/// group (r) and row (i).
struct GroupedHeadView {
  /// The strides of a tensor with one row per query.
  struct Strides {
    int64_t batch, kvHead, headInGroup, row, last;
  };

  const Spec& spec;
  const ValidatedOperands& operands;
  const ValidatedInputs& inputs;
  int64_t kvHeadCount;
  int64_t queryHeadsPerKvHead;
  int64_t queryCount;
  bool packGqa = false; ///< The query heads of a GQA group are packed into the row axis.

  /// The output must not be empty.
  GroupedHeadView(const Spec& spec, const ValidatedOperands& operands);

  /// The launch parameters size.r and size.i.
  int64_t getGroupAxisSize() const { return packGqa ? 1 : queryHeadsPerKvHead; }
  int64_t getRowCount() const { return packGqa ? queryHeadsPerKvHead * queryCount : queryCount; }

  /// Converts strides over (batch, heads, q_len, last dim) to the kernel's axes.
  Strides getGroupedStrides(const Sizes& strides) const {
    const auto& [batch, head, query, last] = strides;
    return {batch, kvHeadCount == 1 ? 0 : head * queryHeadsPerKvHead,
            getGroupAxisSize() == 1 ? 0 : head, packGqa && queryCount == 1 ? head : query, last};
  }

  /// Returns the strides of `lse`, whose shape is (1, batch, heads, q_len), in the order that
  /// `getGroupedStrides` expects.
  static Sizes getLseStrides(const Tensor& lse) {
    return {lse.strides[1], lse.strides[2], lse.strides[3], 0};
  }

private:
  bool canPackGqa() const;
};

} // namespace attnc
