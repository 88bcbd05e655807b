#include "runtime/aot/SampleTensors.h"

#include "ir/spec/Spec.h"
#include "support/ElementConversion.h"

#include <algorithm>
#include <numeric>
#include <random>

namespace attnc {
namespace {

template <typename Args> using TensorField = std::pair<const char*, const DLTensor * Args::*>;

constexpr auto kForwardFields =
    std::to_array<TensorField<ForwardArgs>>({{"q", &ForwardArgs::q},
                                             {"k", &ForwardArgs::k},
                                             {"v", &ForwardArgs::v},
                                             {"mask", &ForwardArgs::mask},
                                             {"out", &ForwardArgs::out},
                                             {"lse", &ForwardArgs::lse},
                                             {"statistics", &ForwardArgs::statistics}});

constexpr auto kBackwardFields =
    std::to_array<TensorField<BackwardArgs>>({{"q", &BackwardArgs::q},
                                              {"k", &BackwardArgs::k},
                                              {"v", &BackwardArgs::v},
                                              {"mask", &BackwardArgs::mask},
                                              {"out", &BackwardArgs::out},
                                              {"statistics", &BackwardArgs::statistics},
                                              {"d_out", &BackwardArgs::dOut},
                                              {"d_lse", &BackwardArgs::dLse},
                                              {"d_q", &BackwardArgs::dQ},
                                              {"d_k", &BackwardArgs::dK},
                                              {"d_v", &BackwardArgs::dV},
                                              {"d_mask", &BackwardArgs::dMask}});

void addNamedTensors(SampleTensors& tensors, NamedTensors named, const std::string& prefix = "") {
  for (const auto& [name, tensor] : named) tensors[prefix + name] = SampleTensor::of(*tensor);
}

SampleTensors collectTensors(const auto& args, const auto& fields) {
  SampleTensors tensors;
  for (const auto& [name, member] : fields)
    if (args.*member) tensors[name] = SampleTensor::of(*(args.*member));
  addNamedTensors(tensors, args.tensors);
  return tensors;
}

bool isBuiltinTensor(std::string_view name) {
  return name == "lse" ||
         std::ranges::count(kBackwardFields, name, &TensorField<BackwardArgs>::first);
}

bool isFloating(DLDataType dtype) { return dtype.code == kDLFloat || dtype.code == kDLBfloat; }

Layout getResultLayout(const Spec& spec, const ForwardArgs& args, const std::string& name) {
  using enum Result;
  static const std::map<std::string, Result> results{
      {"out", Out}, {"d_out", Out}, {"lse", Lse}, {"d_lse", Lse}, {"statistics", Statistics}};
  return results.contains(name) ? resultLayout(spec, args, results.at(name))
                                : gradientLayout(spec, args, name.substr(2));
}

int64_t getPagesPerSequence(const Spec& sample) {
  return (*sample.kvLen + *sample.pageSize - 1) / *sample.pageSize;
}

/// A dim indexed directly by b, h, i or j has the size of that axis. Any other dim gets a default
/// size, which is safe because indices are clamped.
std::vector<int64_t> getCapturedTensorShape(const Spec& sample,
                                            const std::vector<Expression::Op>& indices) {
  using enum Expression::Op;
  const std::map<Expression::Op, int64_t> sizeByIndex{
      {Batch, *sample.batch}, {Head, *sample.heads}, {Query, *sample.qLen}, {Key, *sample.kvLen}};
  const auto unknownDimCount =
      std::ranges::count_if(indices, [&](auto op) { return !sizeByIndex.contains(op); });
  const int64_t defaultSize = unknownDimCount == 1 ? *sample.qLen + *sample.kvLen : 16;
  std::vector<int64_t> shape;
  shape.reserve(indices.size());
  for (const Expression::Op op : indices)
    shape.push_back(sizeByIndex.contains(op) ? sizeByIndex.at(op) : defaultSize);
  return shape;
}

std::vector<int64_t> getNamedTensorShape(const Spec& sample, const Programs& programs,
                                         std::string_view name) {
  if (name == kSinks) return {*sample.heads};
  if (name == kQueryOffsets || name == kKeyOffsets) return {*sample.batch + 1};
  if (name == kKeyLengths) return {*sample.batch};
  if (name == kPageTable) return {*sample.batch, getPagesPerSequence(sample)};
  const auto captured = std::ranges::find(programs.tables, name, &Programs::Indexed::name);
  return getCapturedTensorShape(sample, captured == programs.tables.end()
                                            ? std::vector<Expression::Op>()
                                            : captured->indices);
}

int64_t generateInteger(const Spec& sample, std::string_view name, int64_t index, int64_t count,
                        int64_t rowLength) {
  if (name == kQueryOffsets) return index * *sample.qLen;
  if (name == kKeyOffsets) return index * *sample.kvLen;
  if (name == kKeyLengths) return *sample.kvLen - *sample.kvLen * index / (2 * count);
  if (name == kPageTable)
    return index % rowLength * (count / rowLength) + index / rowLength; // Interleaved.
  return index % rowLength * 4 / rowLength; // Four segments along the last dim, like document IDs.
}

} // namespace

SampleTensor SampleTensor::of(const DLTensor& tensor) {
  return {tensor.dtype,
          {tensor.shape, tensor.shape + tensor.ndim},
          {tensor.strides, tensor.strides + (tensor.strides ? tensor.ndim : 0)},
          tensor.data ? static_cast<char*>(tensor.data) + tensor.byte_offset : nullptr,
          tensor.device};
}

DLTensor SampleTensor::view() const {
  return {.data = data,
          .device = device,
          .ndim = static_cast<int>(shape.size()),
          .dtype = dtype,
          .shape = const_cast<int64_t*>(shape.data()),
          .strides = strides.empty() ? nullptr : const_cast<int64_t*>(strides.data()),
          .byte_offset = 0};
}

SampleTensors makeSampleInputs(const Spec& spec) {
  const Spec sample = spec.withSampleShape();
  const DLDataType dtype = dataTypeOf(*sample.dtype);
  const auto makeTensor = [&](int64_t heads, int64_t length, int64_t rowLength,
                              std::string_view offsets) {
    const bool isPacked = spec.tensors.contains(offsets);
    return SampleTensor{dtype,
                        {isPacked ? 1 : *sample.batch, heads,
                         isPacked ? *sample.batch * length : length, rowLength}};
  };
  SampleTensors tensors{
      {"q", makeTensor(*sample.heads, *sample.qLen, *sample.headDim, kQueryOffsets)},
      {"k", makeTensor(*sample.kvHeads, *sample.kvLen, *sample.headDim, kKeyOffsets)},
      {"v", makeTensor(*sample.kvHeads, *sample.kvLen, *sample.vHeadDim, kKeyOffsets)}};
  int64_t keys = *sample.kvLen;
  if (spec.tensors.contains(kPageTable)) {
    keys = getPagesPerSequence(sample) * *sample.pageSize;
    for (const char* name : {"k", "v"}) {
      tensors[name].shape[0] = *sample.batch * getPagesPerSequence(sample);
      tensors[name].shape[2] = *sample.pageSize;
    }
  }
  if (sample.mask)
    tensors["mask"] = {sample.mask == MaskKind::Bool ? kBoolDataType : dtype,
                       {*sample.batch, 1, *sample.qLen, keys}};
  const Programs programs = parseSpecExpressions(spec);
  for (const auto& [name, type] : spec.tensors)
    tensors[name] = {dataTypeOf(type), getNamedTensorShape(sample, programs, name)};
  return tensors;
}

void fillSample(const Spec& spec, const std::string& name, const SampleTensor& tensor) {
  std::seed_seq seed(name.begin(), name.end());
  std::mt19937_64 generator(seed);
  std::normal_distribution<double> normal;
  const int64_t count =
      std::reduce(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies());
  const int64_t rowLength = tensor.shape.empty() ? 1 : tensor.shape.back();
  const Spec sample = tensor.dtype.code == kDLInt ? spec.withSampleShape() : spec;
  const auto generateValue = [&](int64_t index) -> double {
    if (isFloating(tensor.dtype)) return normal(generator);
    if (tensor.dtype.code == kDLInt) return generateInteger(sample, name, index, count, rowLength);
    return generator() % 5 != 0;
  };
  for (int64_t index = 0; index < count; ++index)
    storeElement(tensor.dtype, tensor.data, index, generateValue(index));
}

void addResults(const Spec& spec, SampleTensors& tensors, const std::vector<std::string>& names) {
  const SampleArgs args(tensors);
  for (const std::string& name : names) {
    Layout layout = getResultLayout(spec, args.forward, name);
    tensors.emplace(name, SampleTensor::of(layout.view(nullptr, tensors.at("q").device)));
  }
}

std::vector<std::string> gradientNames(const SampleTensors& tensors) {
  std::vector<std::string> names{"d_q", "d_k", "d_v"};
  for (const auto& [name, tensor] : tensors)
    if (isFloating(tensor.dtype) &&
        (name == "mask" || !(isBuiltinTensor(name) || name.starts_with("d_"))))
      names.push_back("d_" + name);
  return names;
}

SampleTensors getSampleTensors(const ForwardArgs& args) {
  return collectTensors(args, kForwardFields);
}

SampleTensors getSampleTensors(const BackwardArgs& args) {
  SampleTensors tensors = collectTensors(args, kBackwardFields);
  addNamedTensors(tensors, args.gradients, "d_");
  return tensors;
}

SampleArgs::SampleArgs(const SampleTensors& tensors) {
  for (const auto& [name, tensor] : tensors) views_[name] = tensor.view();
  const auto assignFields = [&](auto& args, const auto& fields) {
    for (const auto& [name, member] : fields)
      if (views_.contains(name)) args.*member = &views_.at(name);
  };
  assignFields(forward, kForwardFields);
  assignFields(backward, kBackwardFields);
  for (const auto& [name, view] : views_) {
    if (isBuiltinTensor(name)) continue;
    if (name.starts_with("d_"))
      gradients_.push_back({name.c_str() + 2, &view});
    else
      named_.push_back({name.c_str(), &view});
  }
  forward.tensors = backward.tensors = named_;
  backward.gradients = gradients_;
}

} // namespace attnc
