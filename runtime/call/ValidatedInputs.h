#pragma once

#include "runtime/call/SequenceLayout.h"

#include <optional>

namespace attnc {

/// The inputs of a call, validated against each other and against the spec. Validation covers
/// shapes and layouts, and reads no tensor data.
struct ValidatedInputs {
  Tensor q;
  Tensor k;
  Tensor v;
  std::optional<Tensor> mask;
  NamedInputs named;
  SequenceLayout sequences;
  int64_t diagonal = 0; ///< The key position on query 0's diagonal. 0 in a ragged batch.

  /// Throws InputError, naming the argument and both values.
  ValidatedInputs(const Spec& spec, const ForwardArgs& args);

  /// (batch, heads, q_len, kv_len)
  Sizes getScoresShape() const;

  /// Returns a tensor with the dtype and shape of `result`. Its strides only specify the dim order.
  Tensor getPrototype(Result result) const;
  /// Like `getPrototype`, for the derivative of the input named `input`.
  Tensor getDerivativePrototype(std::string_view input) const;
};

/// Returns a dense layout with the dim order of `prototype`'s strides.
Layout makeDenseLayout(const Tensor& prototype);

/// Throws InputError unless `argument` has the device, dtype and shape of `prototype`.
Tensor validateTensor(const char* name, const DLTensor* argument, const Tensor& prototype);

} // namespace attnc
