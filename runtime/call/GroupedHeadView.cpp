#include "runtime/call/GroupedHeadView.h"

namespace attnc {
namespace {

/// With more queries than this, one head fills a tile well enough without GQA packing.
constexpr int64_t kMaxPackGqaQueries = 16;

} // namespace

GroupedHeadView::GroupedHeadView(const Spec& spec, const ValidatedOperands& operands)
    : spec(spec), operands(operands), inputs(operands.inputs), kvHeadCount(inputs.k.shape[kHeads]),
      queryHeadsPerKvHead(inputs.q.shape[kHeads] / kvHeadCount),
      queryCount(inputs.q.shape[kLength]),
      packGqa(queryHeadsPerKvHead > 1 && queryCount <= kMaxPackGqaQueries && canPackGqa()) {}

bool GroupedHeadView::canPackGqa() const {
  if (spec.batchInvariant || spec.dropout > 0 || operands.statistics ||
      inputs.sequences.queryOffsets || queryHeadsPerKvHead * queryCount > kMaxExpressionAxisSize)
    return false;
  const auto hasUniformRowStride = [&](const Sizes& strides) {
    return queryCount == 1 || strides[kHeads] == queryCount * strides[kLength];
  };
  return hasUniformRowStride(inputs.q.strides) && hasUniformRowStride(operands.out.strides) &&
         (!inputs.mask || hasUniformRowStride(inputs.mask->strides)) &&
         (!operands.lse || hasUniformRowStride(getLseStrides(*operands.lse)));
}

} // namespace attnc
