#pragma once

#include "runtime/dispatch/KernelRegistry.h"
#include "runtime/dispatch/LoadedKernel.h"
#include "support/OnceMap.h"

#include <atomic>
#include <variant>

namespace attnc {

/// The caller's arguments, for the first-call hooks. Empty for JVP and internal calls.
using CallArgs = std::variant<std::monostate, const ForwardArgs*, const BackwardArgs*>;

/// Dispatches calls to kernels. The first call of each problem selects a schedule from a tuning
/// record, a bundle or the cost model, and gets the kernel from memory, the disk cache or the
/// compiler. Later calls take no lock.
class Dispatcher {
public:
  /// With no compiler, only CUDA kernels that are in a bundle or on disk can run.
  explicit Dispatcher(const Compiler* compiler) : compiler_(compiler) {}

  /// Throws InputError if the call's workspace is too small.
  void run(const Spec& spec, const CallPlan& call, void* stream, CallArgs args = {});

  int64_t workspaceBytes(const Spec& spec, const CallPlan& call);

  /// Loads the kernel from the disk cache, or compiles and caches it. `spec` is used only in
  /// messages.
  Artifact loadOrCompile(const Spec& spec, const KernelKey& key);

  /// Both functions invalidate the kernel selection of every problem.
  void loadBundle(const std::filesystem::path& path);
  void refreshRecords(const std::optional<TuningRecord>& addedRecord = {});

  std::optional<Schedule> getTunedSchedule(const CallPlan& call);
  DeviceIdentity queryDeviceIdentity(const CallPlan& call) const;

  const Compiler* compiler() const { return compiler_; }
  /// Returns why JIT compilation is disabled, or an empty string if it is enabled.
  std::string_view getJitDisabledReason() const;

  Stats stats() const;

private:
  struct DispatchKey {
    Problem problem;
    int gpu;
    int threadCount;

    bool operator==(const DispatchKey&) const = default;
  };

  /// Compares a call with a DispatchKey without copying its `Problem`.
  struct DispatchKeyView {
    const CallPlan& call;
    int threadCount;

    explicit operator DispatchKey() const { return {call.problem, call.gpu, threadCount}; }
    bool operator==(const DispatchKey& key) const {
      return key.problem.shape == call.problem.shape && key.gpu == call.gpu &&
             key.threadCount == threadCount && key.problem == call.problem;
    }
  };

  struct DispatchEntry {
    std::atomic<const LoadedKernel*> kernel = nullptr;
    /// The previous selection, for which a caller may have sized a workspace.
    std::atomic<const LoadedKernel*> previousKernel = nullptr;
    std::atomic<int> epoch = -1;
    std::atomic<bool> hasRunFirstCallHooks = false;
  };

  /// The key for the calling variant, and the kernel's bundle entry, or null if it has none.
  using LoadedKernelKey = std::pair<KernelKey, const Bundle::Row*>;

  DispatchEntry& getEntry(const CallPlan& call);
  void runFirstCallHooks(const Spec& spec, const CallPlan& call, const CallArgs& args);
  /// These set `isNewlyLoaded` if the kernel was not already in memory.
  const LoadedKernel& getKernel(DispatchEntry& entry, const Spec& spec, const CallPlan& call,
                                bool& isNewlyLoaded);
  const LoadedKernel& selectKernel(const Spec& spec, const CallPlan& call, bool& isNewlyLoaded);
  /// Caches compile errors, and rethrows them for the same `key` without recompiling.
  Artifact compile(const KernelKey& key);

  const Compiler* compiler_;
  KernelRegistry registry_;
  OnceMap<DispatchKey, std::unique_ptr<DispatchEntry>, 4093> entries_;
  OnceMap<LoadedKernelKey, LoadedKernel> loadedKernels_;
  OnceMap<KernelKey, std::exception_ptr> compileErrors_;
  std::atomic<int> epoch_ = 0;
  std::atomic<int64_t> compileCount_ = 0;
  std::atomic<int64_t> memoryHits_ = 0;
  std::atomic<int64_t> diskHits_ = 0;
  std::atomic<int64_t> bundleHits_ = 0;
  std::atomic<int64_t> launchCount_ = 0;
  std::atomic_flag hasWarnedOfWriteFailure_;
};

/// Returns the process-wide dispatcher.
Dispatcher& getDispatcher();

/// Tunes a call if ATTNC_AUTOTUNE is set. Null unless autotune/ is linked.
inline void (*firstCallTuner)(Dispatcher&, const Spec&, const CallPlan&, const CallArgs&) = nullptr;

} // namespace attnc
