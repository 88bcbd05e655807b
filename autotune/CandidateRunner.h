#pragma once

#include "autotune/DeviceTimer.h"
#include "runtime/aot/SampleTensors.h"
#include "runtime/dispatch/Dispatcher.h"

#include <span>

namespace attnc {

/// A call to tune.
struct TuningProblem {
  Spec spec;
  /// Inputs and results. An input is copied if it has data and its values affect run time.
  SampleTensors tensors;
  Direction direction = Direction::Forward;
  int gpu = -1;
  void* stream = nullptr;
  bool randomInMemory = false;
  const char* label = ""; ///< Appended to the kernel kind in reports.
};

/// Runs candidate kernels for a TuningProblem on private tensors.
class CandidateRunner {
public:
  CandidateRunner(const TuningProblem& tuningProblem, Dispatcher& dispatcher);

  const CallPlan& call() const { return calls_.front(); }

  /// Runs `kernel` and stores its results as the reference.
  void setReference(const LoadedKernel& kernel);

  /// Returns whether the results of `kernel` match the reference: bitwise if the spec is
  /// `deterministic` or `batchInvariant`, otherwise within rounding error.
  bool matchesReference(const LoadedKernel& kernel);

  /// Returns the mean time of `launchCount` launches, which rotate through the input copies.
  double measureSeconds(const LoadedKernel& kernel, int launchCount);

private:
  CallPlan planCall(const SampleTensors& tensors, Direction direction) const;
  void initializeTensor(const std::string& name, SampleTensor& tensor);
  void addInputCopies();
  void assignWorkspace(const LoadedKernel& kernel, CallPlan& call);
  void run(const LoadedKernel& kernel, CallPlan& call);
  /// Runs `kernel` on poisoned memory and returns the bytes of each result.
  std::map<std::string, std::string> computeResults(const LoadedKernel& kernel);

  TuningProblem tuningProblem_;
  std::unique_ptr<DeviceTimer> timer_;
  RandomState random_{.seed = 1};
  std::vector<CallPlan> calls_; ///< One for each copy of the inputs.
  size_t nextCallIndex_ = 0;
  std::span<char> workspace_;
  std::map<std::string, std::string> referenceResults_;
};

} // namespace attnc
