// Defines which tensors a spec takes and how they are passed. The CLI, the autotuner and the bundle
// builder all construct their calls from it. It calls the runtime only through the public API.
#pragma once

#include "include/attnc/attnc.hpp"

#include <map>

namespace attnc {

/// A non-owning tensor descriptor.
struct SampleTensor {
  DLDataType dtype{};
  std::vector<int64_t> shape{};
  std::vector<int64_t> strides{}; ///< Empty for row-major.
  void* data = nullptr;
  DLDevice device{kDLCPU, 0};

  static SampleTensor of(const DLTensor& tensor);
  /// The result points into this object.
  DLTensor view() const;
};

/// Keyed by the names used in files and messages: "q", "mask", "out", "d_q" and so on.
using SampleTensors = std::map<std::string, SampleTensor>;

/// Returns the spec's inputs at its sample shape: row-major, with null data pointers.
SampleTensors makeSampleInputs(const Spec& spec);

/// Fills a row-major host tensor with deterministic values that depend on `name`. Floats are
/// standard normal, and a boolean mask masks out a fifth of the keys. Offsets, lengths and page
/// tables are valid for the spec's sample shape.
void fillSample(const Spec& spec, const std::string& name, const SampleTensor& tensor);

/// Adds a dense tensor with a null data pointer for each of `names`: "out", "lse", "statistics", or
/// "d_" followed by the name of an input, "out" or "lse".
void addResults(const Spec& spec, SampleTensors& tensors, const std::vector<std::string>& names);

/// Returns "d_q", "d_k", "d_v", and the gradient name of each other differentiable input.
std::vector<std::string> gradientNames(const SampleTensors& tensors);

/// Returns descriptors of the tensors in `args`.
SampleTensors getSampleTensors(const ForwardArgs& args);
SampleTensors getSampleTensors(const BackwardArgs& args);

/// Assigns each tensor to the argument of the same name. Points into `tensors` and into itself.
class SampleArgs {
public:
  explicit SampleArgs(const SampleTensors& tensors);
  SampleArgs(const SampleArgs&) = delete;
  SampleArgs& operator=(const SampleArgs&) = delete;

  ForwardArgs forward;
  BackwardArgs backward;

private:
  std::map<std::string, DLTensor> views_;
  std::vector<NamedTensor> named_;
  std::vector<NamedTensor> gradients_;
};

} // namespace attnc
