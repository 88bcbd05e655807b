#include "runtime/call/NamedInputs.h"

#include "support/StringUtils.h"

#include <algorithm>
#include <cstdlib>
#include <unordered_map>
#include <utility>

namespace attnc {
namespace {

/// Kernels index a captured tensor with 32-bit offsets.
void checkCapturedTensor(const Tensor& captured, size_t indexCount, const Tensor& q) {
  if (std::cmp_not_equal(captured.rank, indexCount))
    fail<InputError>(captured.name, " has shape ", captured.formatShape(),
                     ", but the expression gives it ", indexCount,
                     indexCount == 1 ? " index" : " indices");
  double elementCount = 1;
  double maxOffset = 0;
  for (int dim = 0; dim < ATTNC_MAX_RANK; ++dim) {
    elementCount *= captured.shape[dim];
    maxOffset += std::abs(static_cast<double>(captured.strides[dim])) * (captured.shape[dim] - 1);
  }
  if (std::max(elementCount, maxOffset) > INT32_MAX)
    fail<UnsupportedError>(captured.name, " has shape ", captured.formatShape(), " and strides ",
                           captured.formatStrides(),
                           ", but an indexed tensor must span fewer than 2^31 elements");
  checkPrecision(captured.name, captured.element, q.element);
}

} // namespace

NamedInputs::NamedInputs(const Spec& spec, NamedTensors arguments, const Tensor& q) {
  if (arguments.size() > kMaxNamedTensors)
    fail<InputError>("there are ", arguments.size(), " named tensors, but the limit is ",
                     kMaxNamedTensors);
  tensors_.reserve(arguments.size());
  for (const NamedTensor& tensor : arguments) addTensor(tensor, q);
  if (!spec.tensors.empty()) checkDeclaredTensors(spec);
  if (spec.score.empty() && spec.keep.empty()) return;
  parseExpressions(spec);
  capturedTensors_.reserve(programs_->tables.size());
  for (const Programs::Indexed& captured : programs_->tables)
    checkCapturedTensor(*capturedTensors_.emplace_back(find(captured.name)),
                        captured.indices.size(), q);
}

const Tensor* NamedInputs::find(std::string_view name) const {
  for (const Tensor& tensor : tensors_)
    if (tensor.name == name) return &tensor;
  return nullptr;
}

void NamedInputs::addTensor(const NamedTensor& argument, const Tensor& q) {
  if (!argument.name) fail<InputError>("one of the named tensors has a null name");
  const Tensor tensor = Tensor::from(argument.name, argument.tensor);
  checkNamedTensor(tensor.name, tensor.element);
  if (find(tensor.name)) fail<InputError>("there are two tensors named ", tensor.name);
  tensor.checkDevice(q);
  if (tensor.name == kSinks) {
    checkPrecision(kSinks, tensor.element, q.element);
    if (tensor.rank != 1 || tensor.shape[kWidth] != q.shape[kHeads])
      fail<InputError>("sinks has shape ", tensor.formatShape(), ", but must have (heads) = (",
                       q.shape[kHeads], ")");
  }
  tensors_.push_back(tensor);
}

void NamedInputs::checkDeclaredTensors(const Spec& spec) const {
  for (const auto& [name, type] : spec.tensors) {
    const Tensor* tensor = find(name);
    if (!tensor) fail<InputError>(excerpt(name), " is missing, but the spec's tensors name it");
    if (tensor->element != elementOf(type))
      fail<InputError>(name, " has dtype ", nameOf(tensor->element), ", but the spec says ",
                       nameOf(elementOf(type)));
  }
}

// The cache of parsed expressions is thread-local, so that a cache hit takes no lock.
void NamedInputs::parseExpressions(const Spec& spec) {
  constexpr size_t maxCacheEntries = 256;
  thread_local std::unordered_map<std::string, std::shared_ptr<const Programs>> cache;
  thread_local std::string key;
  key = std::to_string(spec.score.size()) + ' ' + std::to_string(spec.keep.size()) + ' ';
  key.append(spec.score).append(spec.keep);
  for (const Tensor& tensor : tensors_)
    key.append(tensor.name) += static_cast<char>(tensor.element);
  if (const auto entry = cache.find(key); entry != cache.end()) {
    programs_ = entry->second;
    return;
  }
  Spec typedSpec = spec;
  for (const Tensor& tensor : tensors_)
    typedSpec.tensors[tensor.name] = static_cast<TensorType>(tensor.element);
  programs_ = std::make_shared<const Programs>(parseSpecExpressions(typedSpec));
  if (cache.size() == maxCacheEntries) cache.clear();
  cache.emplace(key, programs_);
}

void checkPrecision(std::string_view name, DataType element, DataType queryDtype) {
  if (element == DataType::F64 && queryDtype != DataType::F64)
    fail<UnsupportedError>(name, " has dtype f64, but must be f32, f16 or bf16, since q has ",
                           nameOf(queryDtype));
}

} // namespace attnc
