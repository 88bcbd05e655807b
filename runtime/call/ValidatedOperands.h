#pragma once

#include "runtime/call/ValidatedInputs.h"

#include <forward_list>

namespace attnc {

/// All the tensors of a call, validated against its inputs. A derivative is a gradient in the
/// backward, and a tangent in the JVP.
struct ValidatedOperands {
  struct NamedDerivative {
    const Tensor* primal;
    Tensor tensor;
    bool affectsScores; ///< If false, no kernel reads or writes this derivative.
  };

  ValidatedInputs inputs;
  Direction direction;
  Tensor out;
  /// The log-sum-exp in the forward, and its derivative otherwise. Has a leading dim of size 1.
  std::optional<Tensor> lse;
  std::optional<Tensor> statistics;
  std::optional<Tensor> dOut, dQ, dK, dV, dMask;
  std::vector<NamedDerivative> namedDerivatives;
  Tensor workspace; ///< A rank-1 tensor of bytes.
  int gpu = -1;     ///< The CUDA device that runs the call, or -1 for the CPU.

  /// These throw InputError, naming the argument and both values. They check no address.
  ValidatedOperands(const Spec& spec, const ForwardArgs& args);
  ValidatedOperands(const Spec& spec, const BackwardArgs& args);
  ValidatedOperands(const Spec& spec, const JvpArgs& args);

  /// Returns the derivative of a named input, or null if there is none or it affects no score.
  const Tensor* findDerivative(const Tensor* input) const;

  /// Whether any score contributes to the output. If none does, every derivative is zero.
  bool hasScores() const { return !out.empty() && inputs.sequences.maxKeyCount > 0; }
  bool needsKernel() const;
  /// Returns the results that must be zero-filled because no attention kernel writes them.
  std::vector<const Tensor*> getZeroResults() const;

  /// Checks every address, that no written tensor overlaps another tensor, and, on the CPU, the
  /// values of offsets, lengths and page tables.
  void checkMemory(const Spec& spec) const;

private:
  void addNamedDerivatives(NamedTensors derivatives, const char* prefix);
  void checkResults() const;
  /// Sets `gpu` to the tensors' device or, if all are in managed memory, to that of `stream`.
  void selectDevice(void* stream);
  /// Calls `visit(tensor, isWritten)` for each tensor.
  void forEachTensor(auto visit) const;

  std::forward_list<std::string> derivativeNames_;
};

} // namespace attnc
