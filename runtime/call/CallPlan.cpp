#include "runtime/call/CallPlan.h"

#include "ir/spec/Spec.h"
#include "runtime/call/GroupedHeadView.h"
#include "runtime/device/DeviceQuery.h"
#include "support/StringUtils.h"

#include <algorithm>

namespace attnc {
namespace {

constexpr int64_t kMaxHeadDim = 512;
constexpr int kMinSm = 80;
/// With `batch_invariant`, every call is planned for this problem size and reduction length.
constexpr Shape kInvariantShape{.heads = 0, .members = 1, .queries = 64, .keys = 4096};
constexpr int64_t kInvariantReductionLength = 1 << 20;

void checkSupport(DataType element, int64_t headDim, int64_t valueDim, const Target& target) {
  if (target.isCuda() && target.sm < kMinSm)
    fail<UnsupportedError>("the GPU is ", nameOf(target), ", but must be sm_", kMinSm, " or newer");
  if (target.isCuda() && element == DataType::F64)
    fail<UnsupportedError>("dtype is f64, but on a GPU must be f16, bf16 or f32");
  if (headDim < 1 || headDim > kMaxHeadDim)
    fail<UnsupportedError>("head_dim is ", headDim, ", but must be from 1 to ", kMaxHeadDim);
  if (valueDim > kMaxHeadDim)
    fail<UnsupportedError>("v_head_dim is ", valueDim, ", but must be at most ", kMaxHeadDim);
}

/// Checks the size limits that apply only to some variants.
void checkSizes(const Spec& spec, bool isRagged, const Sizes& scoresShape, DataType element,
                const Target& target) {
  if ((isRagged || !spec.score.empty() || !spec.keep.empty()) &&
      std::ranges::max(scoresShape) > kMaxExpressionAxisSize)
    fail<UnsupportedError>("(batch, heads, q_len, kv_len) is ", formatTuple(scoresShape),
                           ", but with an expression or a ragged batch each must be at most ",
                           kMaxExpressionAxisSize);
  if (spec.batchInvariant && requiresAccumulatorPromotion(target, element, scoresShape[kWidth]) &&
      !requiresAccumulatorPromotion(target, element, kInvariantReductionLength))
    fail<UnsupportedError>("kv_len is ", scoresShape[kWidth], ", but with batch_invariant and ",
                           nameOf(element), " on a GPU must be at most ",
                           kInvariantReductionLength);
}

bool isDeterministic(const Spec& spec) { return spec.deterministic || spec.batchInvariant; }

void checkCapturedTensorGradient(const Spec& spec, std::string_view name, const Target& target) {
  if (isDeterministic(spec) && target.isCuda())
    fail<UnsupportedError>(spec.deterministic ? "deterministic" : "batch_invariant",
                           " is set, but a GPU sums the gradient of ", name,
                           " in no fixed order. Ask only for the other gradients");
}

/// Derives the `Variant`, the compile-time properties of a call.
class VariantBuilder {
public:
  VariantBuilder(const GroupedHeadView& view, const Target& target)
      : view_(view), spec_(view.spec), operands_(view.operands), inputs_(view.inputs),
        target_(target) {}

  void build(Variant& variant, const RandomState& random) const {
    variant.element = inputs_.q.element;
    variant.headDim = static_cast<int>(inputs_.q.shape[kWidth]);
    variant.valueDim = static_cast<int>(inputs_.v.shape[kWidth]);
    variant.hasLeftWindowBound = spec_.window.left.has_value();
    variant.hasRightWindowBound = spec_.causal || spec_.window.right.has_value();
    if (inputs_.mask) variant.mask = buildMaskOperand(*inputs_.mask);
    variant.q = classifyQueryLayout(inputs_.q);
    variant.k = classifyKvLayout(inputs_.k);
    variant.v = classifyKvLayout(inputs_.v);
    variant.out = classifyQueryLayout(operands_.out);
    if (spec_.dropout > 0) variant.dropout = random.seedAt ? Dropout::InMemory : Dropout::Immediate;
    variant.statistics = operands_.statistics.has_value();
    variant.lse = operands_.lse.has_value();
    variant.softcap = spec_.softcap != 0;
    if (const Tensor* sinks = inputs_.named.find(kSinks)) variant.sinks = sinks->element;
    if (inputs_.named.getPrograms()) setExpressions(variant);
    variant.ragged = inputs_.sequences.ragged;
    variant.packGqa = view_.packGqa;
    variant.batchInvariant = spec_.batchInvariant;
    if (operands_.direction == Direction::Backward) variant.backward = buildBackward();
    if (operands_.direction == Direction::Jvp) variant.tangents = buildTangents();
    // dK and dV reduce over the queries of all heads in a GQA group.
    const int64_t queries = variant.backward ? view_.queryHeadsPerKvHead * view_.queryCount : 0;
    const int64_t keys =
        spec_.batchInvariant ? kInvariantReductionLength : inputs_.sequences.maxKeyCount;
    variant.needsAccumulatorPromotion =
        requiresAccumulatorPromotion(target_, variant.element, std::max(keys, queries));
  }

private:
  /// `outerStrides` has every stride but the innermost. `hasBroadcastRows` is true if there are
  /// several rows and the row stride is 0.
  LayoutClass classifyLayout(const Tensor& tensor, const Sizes& outerStrides,
                             bool hasBroadcastRows) const {
    if (tensor.empty()) return LayoutClass::Contiguous;
    if (tensor.strides[kWidth] != 1 && tensor.shape[kWidth] != 1) return LayoutClass::Strided;
    // CPU kernels do not benefit from alignment, so they are not specialized on it.
    if (!target_.isCuda()) return LayoutClass::Contiguous;
    const auto isStrideAligned = [&](int64_t stride) {
      const int64_t bytes = stride * getByteWidth(tensor.element);
      return bytes % kVectorBytes == 0 && bytes >= 0 && bytes < int64_t{1} << 40;
    };
    // A dense tensor whose row size is unaligned is aligned only if it has a single row, so
    // `batch_invariant` also checks the row size.
    const bool isAligned = tensor.address % kVectorBytes == 0 && !hasBroadcastRows &&
                           std::ranges::all_of(outerStrides, isStrideAligned) &&
                           (!spec_.batchInvariant || isStrideAligned(tensor.shape[kWidth]));
    return isAligned ? LayoutClass::Aligned : LayoutClass::Contiguous;
  }

  LayoutClass classifyQueryLayout(const Tensor& tensor) const {
    const auto [batch, kvHead, headInGroup, row, last] = view_.getGroupedStrides(tensor.strides);
    return classifyLayout(tensor, {batch, kvHead, headInGroup, row},
                          view_.getRowCount() > 1 && row == 0);
  }

  LayoutClass classifyKvLayout(const Tensor& tensor) const {
    const auto [batch, head, key, last] = tensor.strides;
    return classifyLayout(tensor, {batch, head, key, 0}, tensor.shape[kLength] > 1 && key == 0);
  }

  MaskOperand buildMaskOperand(const Tensor& mask) const {
    // A mask of one column is broadcast along the keys, with stride 0.
    const bool isDense = mask.strides[kWidth] == 1 || inputs_.sequences.maxKeyCount <= 1;
    const LayoutClass unalignedLayout = isDense ? LayoutClass::Contiguous : LayoutClass::Strided;
    const bool shouldUseTma = target_.sm == 90 && isDense && getByteWidth(mask.element) == 2 &&
                              std::min(view_.getRowCount(), inputs_.sequences.maxKeyCount) > 64 &&
                              !spec_.batchInvariant;
    return {.element = mask.element,
            .layout = shouldUseTma ? classifyQueryLayout(mask) : unalignedLayout,
            .perQuery = view_.getGroupedStrides(mask.strides).row != 0 || spec_.batchInvariant};
  }

  void setExpressions(Variant& variant) const {
    variant.score = inputs_.named.getPrograms()->score;
    variant.keep = inputs_.named.getPrograms()->keep;
    variant.tables.reserve(inputs_.named.getCapturedTensors().size());
    for (const Tensor* captured : inputs_.named.getCapturedTensors()) {
      if (captured->empty() && operands_.hasScores())
        fail<InputError>(captured->name, " has shape ", captured->formatShape(),
                         ", but an expression reads it, so it needs an element");
      const bool hasDerivative = operands_.findDerivative(captured) != nullptr;
      if (hasDerivative && operands_.direction == Direction::Backward)
        checkCapturedTensorGradient(spec_, captured->name, target_);
      variant.tables.push_back({captured->element, captured->rank, hasDerivative});
    }
    if (operands_.hasScores()) return;
    // With no keys no expression is evaluated, and a captured tensor indexed by j may be empty.
    variant.score = variant.keep = {};
    variant.tables.clear();
  }

  bool hasDerivativeOfSinks() const { return operands_.findDerivative(inputs_.named.find(kSinks)); }

  Backward buildBackward() const {
    Backward backward{.dOut = classifyQueryLayout(*operands_.dOut),
                      .deterministic = isDeterministic(spec_) && target_.isCuda(),
                      .dSinks = hasDerivativeOfSinks()};
    if (operands_.dQ) backward.dQ = classifyQueryLayout(*operands_.dQ);
    if (operands_.dK) backward.dK = classifyKvLayout(*operands_.dK);
    if (operands_.dV) backward.dV = classifyKvLayout(*operands_.dV);
    if (operands_.dMask) {
      const Sizes scoresShape = inputs_.getScoresShape();
      const auto isNotBroadcast = [&](Dim dim) {
        return operands_.dMask->shape[dim] == scoresShape[dim];
      };
      backward.dMask = MaskGradient{isNotBroadcast(kBatch), isNotBroadcast(kHeads),
                                    isNotBroadcast(kLength), isNotBroadcast(kWidth)};
    }
    return backward;
  }

  Tangents buildTangents() const {
    Tangents tangents{.mask = operands_.dMask.has_value(),
                      .sinks = hasDerivativeOfSinks(),
                      .out = classifyQueryLayout(*operands_.dOut)};
    if (operands_.dQ) tangents.q = classifyQueryLayout(*operands_.dQ);
    if (operands_.dK) tangents.k = classifyKvLayout(*operands_.dK);
    if (operands_.dV) tangents.v = classifyKvLayout(*operands_.dV);
    return tangents;
  }

  const GroupedHeadView& view_;
  const Spec& spec_;
  const ValidatedOperands& operands_;
  const ValidatedInputs& inputs_;
  const Target& target_;
};

int estimateUsefulThreadCount(const ValidatedOperands& operands) {
  // About 15 microseconds of multiply-adds on one core. The constants added to the lengths model
  // the memory traffic: 8 queries for K and V, and 16 keys for Q and the output.
  constexpr double minWorkPerThread = 1 << 19;
  const ValidatedInputs& inputs = operands.inputs;
  const Sizes& q = inputs.q.shape;
  const double costFactor = operands.direction == Direction::Forward ? 1 : 2.5;
  const double work = costFactor * static_cast<double>(q[kBatch] * q[kHeads]) * (q[kLength] + 8) *
                      (inputs.sequences.maxKeyCount + 16) * (q[kWidth] + inputs.v.shape[kWidth]);
  return static_cast<int>(std::clamp(work / minWorkPerThread, 1.0, 1e6));
}

Shape getProblemSize(const GroupedHeadView& view) {
  if (view.spec.batchInvariant) return kInvariantShape;
  const SequenceLayout& sequences = view.inputs.sequences;
  return quantizeProblemSize(
      {sequences.count * view.kvHeadCount, view.getGroupAxisSize(),
       sequences.getAverageLength(view.getRowCount(), sequences.queryOffsets),
       sequences.getAverageLength(sequences.maxKeyCount, sequences.keyOffsets)},
      view.spec.deterministic);
}

} // namespace

CallPlan planCall(const Spec& spec, const ValidatedOperands& operands, const RandomState& random,
                  const Target& target) {
  const ValidatedInputs& inputs = operands.inputs;
  checkSupport(inputs.q.element, inputs.q.shape[kWidth], inputs.v.shape[kWidth], target);
  checkSizes(spec, inputs.sequences.ragged.has_value(), inputs.getScoresShape(), inputs.q.element,
             target);
  const GroupedHeadView view(spec, operands);
  CallPlan call; // Not value-initialized: zeroing all the parameters is slow.
  VariantBuilder(view, target).build(call.problem.variant, random);
  call.problem.target = target;
  call.problem.shape = getProblemSize(view);
  writeParameters(view, random, call.parameters);
  call.usefulThreadCount = estimateUsefulThreadCount(operands);
  call.workspaceBytes = operands.workspace.shape[kWidth];
  call.gpu = operands.gpu;
  return call;
}

// Attention with no keys outputs zeros. The tensor's dims map to the four outer axes, the head dim
// is 1, and the tensor is passed as both q and out.
CallPlan planZeroFill(const Tensor& tensor, const Target& target, int gpu) {
  checkSupport(tensor.element, 1, 1, target);
  constexpr LayoutClass strided = LayoutClass::Strided;
  const Variant variant{.element = tensor.element,
                        .headDim = 1,
                        .valueDim = 1,
                        .mask = std::nullopt,
                        .q = strided,
                        .k = strided,
                        .v = strided,
                        .out = strided};
  CallPlan call{.problem = {variant, target, {.heads = 0, .queries = 16}},
                .parameters = {},
                .usefulThreadCount = 1,
                .gpu = gpu};

  // The last of these axes is tiled, so the longest dim is mapped to it.
  std::array dims{kBatch, kHeads, kLength, kWidth};
  std::ranges::sort(dims, {}, [&](Dim dim) { return tensor.shape[dim]; });
  LaunchParameters& values = call.parameters;
  values[getParameterIndex("q")] = values[getParameterIndex("out")] = tensor.address;
  for (size_t axis = 0; axis < dims.size(); ++axis) {
    values[getParameterIndex("size.b") + axis] = tensor.shape[dims[axis]];
    values[getParameterIndex("q.b") + axis] = tensor.strides[dims[axis]];
    values[getParameterIndex("out.b") + axis] = tensor.strides[dims[axis]];
  }
  return call;
}

void checkSupport(const Spec& spec, const Target& target, Direction direction) {
  validate(spec);
  const DataType element = elementOf(spec.dtype.value_or(Dtype::F32));
  const auto hasTensor = [&](std::string_view name) { return spec.tensors.contains(name); };
  const bool isRagged = std::ranges::any_of(kRaggedNames, hasTensor);
  const Programs programs = parseSpecExpressions(spec);
  // `align` is not required if both offsets are the same array, which is known only at call time.
  const bool mayShareOffsets =
      hasTensor(kQueryOffsets) && hasTensor(kKeyOffsets) && !hasTensor(kKeyLengths);
  if (isRagged && !mayShareOffsets)
    checkAlign(spec, programs.usesDiagonal, std::nullopt);
  else if (!isRagged && spec.qLen && spec.kvLen)
    checkAlign(spec, programs.usesDiagonal, std::pair(*spec.qLen, *spec.kvLen));
  checkSupport(element, spec.headDim.value_or(1), spec.vHeadDim.value_or(1), target);
  checkSizes(spec, isRagged,
             {spec.batch.value_or(1), spec.heads.value_or(1), spec.qLen.value_or(1),
              spec.kvLen.value_or(1)},
             element, target);

  if (spec.pageSize && !hasTensor(kPageTable))
    fail<InputError>("page_size is given, but tensors has no page_table");
  checkRaggedSupport({hasTensor(kQueryOffsets), hasTensor(kKeyOffsets), hasTensor(kKeyLengths),
                      hasTensor(kPageTable)},
                     spec.mask.has_value(), direction);
  for (const auto& [name, type] : spec.tensors) {
    checkNamedTensor(name, elementOf(type));
    const auto captured = std::ranges::find(programs.tables, name, &Programs::Indexed::name);
    if (name == kSinks || captured != programs.tables.end())
      checkPrecision(name, elementOf(type),
                     spec.dtype || target.isCuda() ? element : DataType::F64);
    if (direction == Direction::Backward && isFloatType(elementOf(type)) &&
        captured != programs.tables.end() && captured->inScore)
      checkCapturedTensorGradient(spec, name, target);
  }
}

} // namespace attnc
