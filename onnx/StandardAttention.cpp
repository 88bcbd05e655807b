// attnc::Attention: output `Y` of the standard ONNX Attention op. K and V include the past.
#include "onnx/Node.h"
#include "support/StringUtils.h"

#include <algorithm>

namespace attnc::onnx {
namespace {

enum Input { kQ, kK, kV, kMask, kPastLength, kKeyLengths };
enum Dim { kBatch, kHeads, kSequenceDim, kHeadDim };

/// Larger than any sequence length, and small enough that index arithmetic cannot overflow.
constexpr int64_t kMaxWindowSize = int64_t{1} << 40;

std::optional<int64_t> getWindowSize(const Attributes& attributes, const char* name) {
  const int64_t keyCount = attributes.getInt(name).value_or(-1);
  if (keyCount < -1) fail<InputError>(name, " is ", keyCount, ", but must be -1 or more");
  if (keyCount == -1) return {};
  return std::min(keyCount, kMaxWindowSize);
}

struct HeadCount {
  const char* attribute;
  int64_t count;

  HeadCount(const Attributes& attributes, const char* name)
      : attribute(name), count(attributes.getInt(name).value_or(0)) {}

  void reshapeToRank4(const char* name, Operand& tensor) const {
    if (tensor.ndim == 4) return;
    if (tensor.ndim != 3)
      fail<InputError>(name, " has ", tensor.ndim, " dims, but must have 3 or 4");
    if (count < 1 || tensor.shape[2] % count != 0)
      fail<InputError>(attribute, " is ", count, ", but must divide the last dim of ", name,
                       ", which is ", tensor.shape[2]);
    tensor.splitHeads(count);
  }
};

int64_t getPastLength(const Operand* tensor, int64_t keyCount) {
  if (!tensor) return 0;
  if (tensor->ndim != 1 || tensor->shape[0] != 1)
    throw InputError("past_length must have shape (1)");
  const int64_t length = *static_cast<const int64_t*>(tensor->data);
  if (length < 0 || length > keyCount)
    fail<InputError>("past_length is ", length, ", but must be from 0 to K's length, ", keyCount);
  return length;
}

/// Shifts the window of a top-left aligned `spec` right by `offset` keys. Window sizes cannot be
/// negative, so this returns the number of leading keys to drop, which no query attends to.
int64_t shiftWindow(Spec& spec, int64_t offset) {
  auto& [left, right] = spec.window;
  const int64_t shift = std::min(offset, left.value_or(offset));
  if (left) *left -= shift;
  if (right) *right += shift;
  return offset - shift;
}

struct StandardAttention {
  Spec baseSpec;
  HeadCount queryHeads;
  HeadCount kvHeads;

  void operator()(NodeInvocation& invocation) const {
    Operand& q = *invocation.getInput(kQ);
    Operand& k = *invocation.getInput(kK);
    Operand& v = *invocation.getInput(kV);
    Operand* const mask = invocation.getInput(kMask);
    const bool headsAreMerged = q.ndim == 3;
    queryHeads.reshapeToRank4("Q", q);
    kvHeads.reshapeToRank4("K", k);
    kvHeads.reshapeToRank4("V", v);
    Spec spec = baseSpec;
    Layout layout = outputLayout(spec, {.q = &q, .k = &k, .v = &v});

    // If the mask is shorter than K, ONNX masks out the remaining keys.
    const bool masksKeys = mask && mask->ndim > 0;
    const int64_t keyCount = k.shape[kSequenceDim];
    const int64_t maskColumnCount = masksKeys ? mask->shape[mask->ndim - 1] : keyCount;
    if (maskColumnCount > keyCount && maskColumnCount > 1)
      fail<InputError>("attn_mask has ", maskColumnCount, " columns, but there are ", keyCount,
                       " keys");
    const int64_t end = std::min(maskColumnCount, keyCount);
    const Operand* const past = invocation.getInput(kPastLength);
    const int64_t first = std::min(shiftWindow(spec, getPastLength(past, keyCount)), end);
    k.narrow(kSequenceDim, first, end - first);
    v.narrow(kSequenceDim, first, end - first);
    if (masksKeys) mask->narrow(mask->ndim - 1, first, end - first);

    const auto [batch, heads, queryCount, valueDim] = layout.shape;
    Operand& out = headsAreMerged
                       ? *invocation.getOutput(0, std::array{batch, queryCount, heads * valueDim})
                       : *invocation.getOutput(0, layout);
    if (headsAreMerged) out.splitHeads(heads);
    ForwardArgs args{.q = &q, .k = &k, .v = &v, .mask = mask, .out = &out};
    const NamedTensor lengths{"kv_lens", invocation.getInput(kKeyLengths)};
    if (lengths.tensor) {
      if (past) throw InputError("nonpad_kv_seqlen cannot be combined with a past");
      spec.align = Align::BottomRight;
      args.tensors = {&lengths, 1};
    }
    invocation.launch(forward, spec, args);
  }
};

} // namespace

Kernel createAttentionKernel(const Attributes& attributes) {
  Spec spec{.scale = attributes.getFloat("scale"),
            .align = Align::TopLeft,
            .window = {getWindowSize(attributes, "left_window_size"),
                       getWindowSize(attributes, "right_window_size")}};
  if (attributes.getInt("is_causal").value_or(0)) spec.window.right = 0;
  if (const float cap = attributes.getFloat("softcap").value_or(0); cap > 0) spec.softcap = cap;
  return StandardAttention{spec, {attributes, "q_num_heads"}, {attributes, "kv_num_heads"}};
}

} // namespace attnc::onnx
