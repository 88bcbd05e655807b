// Tuning, bundles and the cache. See docs/tuning.md and docs/deploying.md.
#pragma once

#include "attnc.hpp"

#include <functional>

namespace attnc {

/// The tuning result for one kernel.
struct Tuned {
  std::string kernel; ///< Such as "forward", "training forward" or "backward".
  std::string defaultSchedule{};
  std::string bestSchedule{};
  double defaultSeconds = 0;
  double bestSeconds = 0;
  int candidates = 0;   ///< Including the default schedule.
  int tried = 0;        ///< Less than `candidates` if the time budget expired.
  int rejected = 0;     ///< Failed to compile, or their output differed from the default's.
  std::string record{}; ///< The tuning record's path. Empty until tuning has ended.
};

struct TuneOptions {
  /// "cpu", "cuda" or "cuda:N". Defaults to the device of `inputs`, or else a GPU if available.
  std::string device{};
  bool backward = false; ///< Tunes the training forward and the backward too.
  double budgetSeconds = 60;
  /// Optional, on the CPU or on `device`. Provides shapes, layouts and mask values. The tuner
  /// works on copies. Without it, the spec's sample shape is used.
  const ForwardArgs* inputs = nullptr;
  /// Called periodically on the calling thread. Returning false stops tuning and keeps the best
  /// result so far.
  std::function<bool(const Tuned&)> progress{};
};

/// Times the candidate schedules for `spec` and records the fastest for later calls.
ATTNC_API std::vector<Tuned> tune(const Spec& spec, const TuneOptions& options = {});

struct BuildOptions {
  std::vector<std::string> targets{}; ///< Such as "cpu", "cpu:avx2" and "sm_90a".
  bool backward = false;
  std::vector<std::string> records{}; ///< Tuning records, or directories of them.
  /// Called after each kernel, by one thread at a time.
  std::function<void(int done, int total)> progress{};
};

struct BuildSummary {
  std::vector<std::pair<std::string, int>> kernels{}; ///< The kernel count per target.
  int records = 0;                                    ///< The number of records applied.
  int64_t bytes = 0;
};

/// Writes a bundle of the kernels that calls of these specs need. Needs no GPU.
ATTNC_API BuildSummary buildBundle(const std::vector<Spec>& specs, const BuildOptions& options,
                                   const std::string& path);

/// Loads a bundle for later calls to use, as ATTNC_BUNDLE does. Throws InputError if the file is
/// unreadable, is corrupt or has a newer format version.
ATTNC_API void loadBundle(const std::string& path);

/// A file in the disk cache.
struct CacheEntry {
  std::string path;
  int64_t bytes = 0;
  int64_t lastUsed = 0;  ///< Unix time, in seconds.
  std::string kernel{};  ///< A description of the kernel.
  bool current = false;  ///< Written by this build of attnc, which uses no other entries.
  std::string problem{}; ///< The reason that calls ignore the entry. Empty if it is valid.
};

/// Reads and verifies every entry. Returns them least recently used first.
ATTNC_API std::vector<CacheEntry> cacheEntries();

/// Removes corrupt entries, then evicts least recently used ones down to `limitBytes`, which
/// defaults to the cache's configured limit. Returns the removed entries.
ATTNC_API std::vector<CacheEntry> pruneCache(std::optional<int64_t> limitBytes = {});

} // namespace attnc
