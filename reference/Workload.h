#pragma once

#include "reference/HostTensor.h"

#include <map>
#include <string>

namespace attnc::cli {

using HostTensors = std::map<std::string, HostTensor, std::less<>>;

/// A spec and the tensors of one call, in host memory.
struct Workload {
  Spec spec;
  HostTensor q;
  HostTensor k;
  HostTensor v;
  std::optional<HostTensor> mask;
  HostTensors named;
  HostTensor out;                 ///< Initialized to NaN.
  RandomState randomState;        ///< The spec's seed, or else a randomly generated one.
  std::optional<HostTensor> dOut; ///< Set if the backward also runs.
  /// If `dOut` is set, the gradients of q, k, v, an additive mask and each floating-point named
  /// tensor. Initialized to NaN.
  std::vector<HostTensor> gradients;
  std::vector<std::string> gradientNames;

  /// Throws InputError if the tensors do not match `spec`.
  Workload(const Spec& spec, HostTensor q, HostTensor k, HostTensor v,
           std::optional<HostTensor> mask, HostTensors named = {});

  /// Generates seeded, standard normal inputs of the spec's sample shape. A boolean mask masks out
  /// 20% of the keys.
  static Workload random(const Spec& spec);

  /// Loads a safetensors file. Appends warnings to `notes` for unused tensors and for a head count
  /// that differs from the spec's.
  static Workload load(const Spec& spec, const std::string& path, std::vector<std::string>& notes);

  /// Throws InputError unless `outputGradient` has the dtype and shape of `out`.
  void addBackward(HostTensor outputGradient);
  void addRandomBackward();

  bool hasAdditiveMask() const { return mask && !isSameType(mask->dtype(), kBoolDataType); }

  /// Returns the named tensor `name`, or null if it is absent.
  const HostTensor* find(std::string_view name) const;
  std::map<std::string, const HostTensor*> inputs() const;

  /// Returns the index in `gradients` of the gradient of `input`.
  size_t getGradientIndex(std::string_view input) const;

  /// Returns the output and the gradients by name.
  std::map<std::string, const HostTensor*> results() const;
};

} // namespace attnc::cli
