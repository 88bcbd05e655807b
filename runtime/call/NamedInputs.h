#pragma once

#include "runtime/call/Tensor.h"

#include <memory>
#include <vector>

namespace attnc {

/// A call's named tensors, and its parsed expressions, which are type-checked against them.
class NamedInputs {
public:
  /// Throws InputError. `SequenceLayout` validates the shapes of the ragged batch tensors.
  NamedInputs(const Spec& spec, NamedTensors arguments, const Tensor& q);
  NamedInputs(const NamedInputs&) = delete;
  NamedInputs& operator=(const NamedInputs&) = delete;

  const std::vector<Tensor>& getTensors() const { return tensors_; }
  /// Returns null if no tensor has this name.
  const Tensor* find(std::string_view name) const;
  /// Returns null if the spec has no expression.
  const Programs* getPrograms() const { return programs_.get(); }
  /// Returns the tensors that the expressions capture, in capture index order.
  const std::vector<const Tensor*>& getCapturedTensors() const { return capturedTensors_; }

private:
  void addTensor(const NamedTensor& argument, const Tensor& q);
  void checkDeclaredTensors(const Spec& spec) const;
  void parseExpressions(const Spec& spec);

  std::vector<Tensor> tensors_;
  std::shared_ptr<const Programs> programs_;
  std::vector<const Tensor*> capturedTensors_;
};

/// Throws UnsupportedError if the tensor `name` is f64 and q is not.
void checkPrecision(std::string_view name, DataType element, DataType queryDtype);

} // namespace attnc
