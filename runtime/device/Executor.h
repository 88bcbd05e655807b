#pragma once

#include "ir/kernel/Artifact.h"
#include "ir/kernel/Compiler.h"

#include <climits>
#include <map>
#include <memory>
#include <optional>

namespace attnc {

/// Where a launch runs.
struct LaunchContext {
  int device = 0;           ///< CUDA: the device that holds the tensors.
  void* stream = nullptr;   ///< CUDA: a CUstream.
  int maxThreads = INT_MAX; ///< CPU: 1 runs the work on the calling thread alone.
};

/// Launches an artifact's kernels, independently of what they compute. Thread-safe.
class Executor {
public:
  /// The maximum number of parameters of an artifact, and of arguments of a kernel.
  static constexpr size_t kMaxParameterCount = 384;

  /// `compiler` maps CPU code into the process. It is not used for CUDA.
  static std::unique_ptr<Executor> create(Artifact artifact, const Compiler* compiler);

  virtual ~Executor() = default;

  /// `parameters` is indexed like `Artifact::parameters`; the executor sets the processor count.
  /// Only the first launch in a context allocates. On a GPU the launch is asynchronous.
  virtual void launch(std::span<int64_t> parameters, const LaunchContext& launchContext) const = 0;

  /// Like `launch`, with the parameters keyed by name.
  void run(const std::map<std::string, int64_t>& parameters,
           const LaunchContext& launchContext = {}) const;

  /// Throws UnsupportedError if the size exceeds `kMaxSpanBytes`.
  int64_t workspaceBytes(std::span<const int64_t> parameters) const;

protected:
  explicit Executor(Artifact artifact);

  const Artifact& artifact() const { return artifact_; }
  void setProcessorCount(std::span<int64_t> parameters, int processorCount) const;

  /// Throws UnsupportedError if the tile count of any kernel exceeds INT32_MAX.
  void checkTileCounts(std::span<const int64_t> parameters) const;

  /// Stores a scalar argument at the start of `slot`.
  static void storeScalar(const Argument& argument, std::span<const int64_t> parameters,
                          int64_t& slot);

private:
  Artifact artifact_;
  std::optional<size_t> processorCountIndex_;
};

std::unique_ptr<Executor> createCpuExecutor(Artifact artifact, const Compiler& compiler);
std::unique_ptr<Executor> createCudaExecutor(Artifact artifact);

} // namespace attnc
