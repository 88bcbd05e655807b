#pragma once

#include "runtime/storage/Bundle.h"

#include <deque>
#include <mutex>
#include <set>

namespace attnc {

/// The bundles and tuning records that a process has loaded. Thread-safe.
class KernelRegistry {
public:
  struct BundledKernel {
    const Bundle* bundle = nullptr;
    const Bundle::Row* row = nullptr;
    /// The forward and its derivatives have another numerics version than this build, so a kernel
    /// from the disk cache must not replace this one.
    bool isRequired = false;
  };

  void loadBundle(const std::filesystem::path& path);

  /// Makes the next lookup reread the tuning directory. `addedRecord` stays in effect even if it is
  /// not stored there.
  void refreshRecords(const std::optional<TuningRecord>& addedRecord = {});

  /// Searches the tuning records. Calls `getDeviceIdentity` only if a record is of the problem's
  /// kind.
  std::optional<Schedule>
  findTunedSchedule(const Problem& problem,
                    const std::function<DeviceIdentity()>& getDeviceIdentity);

  /// Returns the problem's target, or a lower CPU level if the bundles hold related kernels for
  /// that level. Each level rounds scores differently, and a derivative must recompute exactly
  /// those of its forward. Throws like `findBundledKernel`.
  Target selectTarget(const Problem& problem);

  /// Returns the compatible bundled kernel with the lowest estimated cost, if there is one. Throws
  /// InputError if a file in ATTNC_BUNDLE is invalid.
  ///
  /// A kernel with a known defect or another numerics version is returned only if `canCompile` is
  /// false. That function may load NVRTC, so it is called only for such a kernel.
  BundledKernel findBundledKernel(const Problem& problem, const std::optional<Schedule>& tuned,
                                  int gpu, const std::function<bool()>& canCompile);

  /// Returns a string such as "a.attnc (for cpu, sm_80)", or an empty one if no bundle is loaded.
  std::string describeBundles();

private:
  void loadBundlesFromEnvironment();
  int findBundledNumericsVersion(const Problem& problem) const;

  std::mutex mutex_;
  std::deque<Bundle> bundles_; ///< Never unloaded: entry addresses identify loaded kernels.
  std::optional<std::filesystem::path> tuningDirectory_;
  std::vector<TuningRecord> records_;
  std::vector<TuningRecord> addedRecords_;
  std::set<std::string> reportedWarnings_;
};

} // namespace attnc
