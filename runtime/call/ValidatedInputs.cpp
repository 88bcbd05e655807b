#include "runtime/call/ValidatedInputs.h"

#include "ir/spec/Spec.h"
#include "support/StringUtils.h"

#include <algorithm>
#include <cstdlib>

namespace attnc {
namespace {

void requireSameDeviceAndDtype(const Tensor& tensor, const Tensor& q) {
  tensor.checkDevice(q);
  if (tensor.element != q.element)
    fail<InputError>(tensor.name, " has dtype ", nameOf(tensor.element), ", but q has ",
                     nameOf(q.element));
}

void requireSameRank(const Tensor& tensor, const Tensor& other) {
  if (tensor.rank != other.rank)
    fail<InputError>(tensor.name, " has ", tensor.rank, " dims, but ", other.name, " has ",
                     other.rank, " (shapes ", tensor.formatShape(), " and ", other.formatShape(),
                     ")");
}

void requireSameSize(const Tensor& tensor, const Tensor& other, Dim dim, const char* dimName) {
  if (tensor.shape[dim] != other.shape[dim])
    fail<InputError>(tensor.name, " has ", dimName, " ", tensor.shape[dim], ", but ", other.name,
                     " has ", other.shape[dim], " (shapes ", tensor.formatShape(), " and ",
                     other.formatShape(), ")");
}

void requireSpecHeadDim(const Tensor& tensor, std::optional<int64_t> expected, const char* key) {
  if (expected && *expected != tensor.shape[kWidth])
    fail<InputError>(tensor.name, " has shape ", tensor.formatShape(), " and so ", key, " ",
                     tensor.shape[kWidth], ", but the spec says ", *expected);
}

void requireMatrixRank(const Tensor& tensor) {
  if (tensor.rank < 2)
    fail<InputError>(tensor.name, " has shape ", tensor.formatShape(),
                     ", but must have 2 to 4 dims: (batch, heads, length, dim)");
}

void checkOperands(const Spec& spec, const ValidatedInputs& inputs) {
  const Tensor &q = inputs.q, &k = inputs.k, &v = inputs.v;
  // With packed queries or a paged KV cache, the first dims of q and k are unrelated.
  const bool sharesBatchDim = !inputs.sequences.queryOffsets && !inputs.sequences.pageTable;
  requireMatrixRank(q);
  if (!isFloatType(q.element))
    fail<UnsupportedError>("q has dtype ", nameOf(q.element),
                           ", but must be f16, bf16, f32 or f64");
  if (spec.dtype && elementOf(*spec.dtype) != q.element)
    fail<InputError>("q has dtype ", nameOf(q.element), ", but the spec says ",
                     nameOf(*spec.dtype));
  requireSameDeviceAndDtype(k, q);
  requireSameDeviceAndDtype(v, q);
  if (sharesBatchDim) requireSameRank(k, q);
  requireSameRank(v, sharesBatchDim ? q : k);
  requireMatrixRank(k);
  requireSpecHeadDim(q, spec.headDim, "head_dim");
  requireSpecHeadDim(v, spec.vHeadDim, "v_head_dim");
  if (sharesBatchDim) requireSameSize(k, q, kBatch, "batch");
  requireSameSize(k, q, kWidth, "head_dim");
  requireSameSize(v, k, kBatch, "batch");
  requireSameSize(v, k, kHeads, "kv_heads");
  requireSameSize(v, k, kLength, "kv_len");
  const int64_t heads = q.shape[kHeads];
  const int64_t kvHeads = k.shape[kHeads];
  if (heads != kvHeads && (kvHeads == 0 || heads % kvHeads != 0))
    fail<InputError>("k has ", kvHeads, " heads, but kv_heads must divide q's ", heads,
                     " heads (shapes ", k.formatShape(), " and ", q.formatShape(),
                     ", read as batch, heads, length, dim)");
}

void checkMask(const Spec& spec, const Tensor& mask, const Tensor& q, const Sizes& scoresShape) {
  mask.checkDevice(q);
  const bool isBoolean = mask.element == DataType::Bool;
  if (!isBoolean && mask.element != DataType::F32 && mask.element != q.element)
    fail<InputError>("mask has dtype ", nameOf(mask.element),
                     ", but must be bool, f32 or q's dtype, which is ", nameOf(q.element));
  if (spec.mask && isBoolean != (spec.mask == MaskKind::Bool))
    fail<InputError>("mask has dtype ", nameOf(mask.element), ", but the spec says ",
                     isBoolean ? "additive" : "bool");
  for (int dim = 0; dim < ATTNC_MAX_RANK; ++dim)
    if (mask.shape[dim] != 1 && mask.shape[dim] != scoresShape[dim])
      fail<InputError>("mask has shape ", mask.formatShape(),
                       ", but must broadcast from the right to (batch, heads, q_len, kv_len) = ",
                       formatTuple(scoresShape));
}

/// Whether q_len equals kv_len in every sequence, so that both values of `align` are equivalent. A
/// layout query with null data pointers passes; the call with real pointers is checked again.
bool hasSharedOffsets(const SequenceLayout& sequences) {
  return sequences.queryOffsets && sequences.keyOffsets && !sequences.keyLengths &&
         sequences.queryOffsets->address == sequences.keyOffsets->address;
}

/// Returns the dims, outermost first. The last dim stays innermost. Dims with stride 0 keep their
/// position, so that a broadcast cannot reorder the result.
std::array<int, ATTNC_MAX_RANK> getDimOrder(const Sizes& strides) {
  std::array<int, ATTNC_MAX_RANK> order{kBatch, kHeads, kLength, kWidth};
  const auto getStride = [&](int index) { return std::abs(strides[order[index]]); };
  for (int outer = 0; outer < kWidth; ++outer)
    for (int inner = outer + 1; inner < kWidth; ++inner)
      if (getStride(outer) != 0 && getStride(inner) > getStride(outer))
        std::swap(order[outer], order[inner]);
  return order;
}

} // namespace

ValidatedInputs::ValidatedInputs(const Spec& spec, const ForwardArgs& args)
    : q(Tensor::from("q", args.q)), k(Tensor::from("k", args.k)), v(Tensor::from("v", args.v)),
      named(spec, args.tensors, q), sequences(spec, named, q, k) {
  validate(spec);
  checkOperands(spec, *this);
  if (sequences.ragged) checkRaggedSupport(*sequences.ragged, args.mask, Direction::Forward);
  if (args.mask) {
    mask = Tensor::from("mask", args.mask);
    checkMask(spec, *mask, q, getScoresShape());
  } else if (spec.mask) {
    fail<InputError>("mask is missing, but the spec says ",
                     spec.mask == MaskKind::Bool ? "bool" : "additive");
  }
  const bool usesDiagonal = named.getPrograms() && named.getPrograms()->usesDiagonal;
  const std::pair lengths(q.shape[kLength], k.shape[kLength]);
  if (!hasSharedOffsets(sequences))
    checkAlign(spec, usesDiagonal, sequences.ragged ? std::nullopt : std::optional(lengths));
  if (spec.align == Align::BottomRight && !sequences.ragged)
    diagonal = lengths.second - lengths.first;
}

Sizes ValidatedInputs::getScoresShape() const {
  return {sequences.count, q.shape[kHeads], q.shape[kLength], sequences.maxKeyCount};
}

Tensor ValidatedInputs::getPrototype(Result result) const {
  const auto withName = [](const char* name, Tensor tensor) {
    tensor.name = name;
    return tensor;
  };
  const auto withMemoryKindOfQ = [&](Tensor tensor) {
    tensor.isManaged = q.isManaged;
    return tensor;
  };
  const auto [batch, heads, queries, headDim] = q.shape;
  const DataType computeType = q.element == DataType::F64 ? DataType::F64 : DataType::F32;
  switch (result) {
  case Result::Out:
    return withMemoryKindOfQ(
        {"out", q.element, q.gpu, q.rank, {batch, heads, queries, v.shape[kWidth]}, q.strides});
  case Result::Lse:
    return withMemoryKindOfQ({"lse", computeType, q.gpu, q.rank - 1, {1, batch, heads, queries}});
  case Result::Statistics: {
    // Each head has an aligned row of row maxima and an aligned row of log2 row sums.
    const int64_t alignment = kVectorBytes / getByteWidth(computeType);
    const int64_t paddedQueryCount = (queries + alignment - 1) / alignment * alignment;
    return withMemoryKindOfQ(
        {"statistics", computeType, q.gpu, q.rank, {batch, heads, 2, paddedQueryCount}});
  }
  case Result::DQ: return withName("d_q", q);
  case Result::DK: return withName("d_k", k);
  case Result::DV: return withName("d_v", v);
  case Result::DMask:
    if (!mask || mask->element == DataType::Bool)
      fail<InputError>("d_mask is asked for, but mask is ", mask ? "bool" : "missing",
                       ". Only an additive mask has a gradient or a tangent");
    return withName("d_mask", *mask);
  }
  fail<InputError>("result is ", static_cast<int>(result), ", which names no tensor");
}

Tensor ValidatedInputs::getDerivativePrototype(std::string_view input) const {
  using enum Result;
  for (const auto& [name, result] : {std::pair("q", DQ), {"k", DK}, {"v", DV}, {"mask", DMask}})
    if (input == name) return getPrototype(result);
  const Tensor* tensor = named.find(input);
  if (!tensor || !isFloatType(tensor->element))
    fail<InputError>("there is no derivative of \"", excerpt(input), "\", since ",
                     tensor ? "it is not floating" : "no input has that name");
  Tensor prototype = *tensor;
  prototype.strides = {};
  return prototype;
}

Layout makeDenseLayout(const Tensor& prototype) {
  const auto order = getDimOrder(prototype.strides);
  const int bytes = getByteWidth(prototype.element);
  Sizes strides{};
  int64_t elementCount = 1;
  for (int index = ATTNC_MAX_RANK - 1; index >= 0; --index) {
    strides[order[index]] = elementCount;
    const int64_t size = std::max<int64_t>(prototype.shape[order[index]], 1);
    if (__builtin_mul_overflow(elementCount, size, &elementCount) ||
        elementCount > kMaxSpanBytes / bytes)
      fail<InputError>(prototype.name, " would have shape ", prototype.formatShape(),
                       ", which is more than the limit of 2^56 bytes");
  }

  Layout layout{.dtype = dataTypeOf(prototype.element),
                .ndim = prototype.rank,
                .bytes = prototype.empty() ? 0 : elementCount * bytes};
  std::copy(prototype.shape.end() - prototype.rank, prototype.shape.end(), layout.shape.begin());
  std::copy(strides.end() - prototype.rank, strides.end(), layout.strides.begin());
  return layout;
}

Tensor validateTensor(const char* name, const DLTensor* argument, const Tensor& prototype) {
  const Tensor tensor = Tensor::from(name, argument);
  tensor.checkDevice(prototype);
  if (tensor.element != prototype.element)
    fail<InputError>(name, " has dtype ", nameOf(tensor.element), ", but must have ",
                     nameOf(prototype.element));
  if (tensor.rank != prototype.rank || tensor.shape != prototype.shape)
    fail<InputError>(name, " has shape ", tensor.formatShape(), ", but must have ",
                     prototype.formatShape());
  return tensor;
}

} // namespace attnc
