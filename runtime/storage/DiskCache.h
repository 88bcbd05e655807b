#pragma once

#include "ir/kernel/Artifact.h"
#include "runtime/call/CallPlan.h"

#include <filesystem>
#include <optional>

namespace attnc {

/// Stores one checksummed file per artifact in a directory that processes share without locks.
struct DiskCache {
  std::filesystem::path directory; ///< Empty if no cache directory is configured.
  int64_t limitBytes = 0;
  std::string build; ///< The build ID. Entries of other builds are cache misses.

  /// Reads the current values of ATTNC_CACHE_DIR and ATTNC_CACHE_LIMIT_MB.
  static DiskCache fromEnvironment();

  std::filesystem::path getEntryPath(const KernelKey& key) const;

  /// An entry that is corrupt, or that another user could have written, is a cache miss.
  std::optional<Artifact> read(const KernelKey& key) const;

  /// Returns the reason that `read` ignores the entry for `key`. Empty if the entry is absent or
  /// valid.
  std::string describeIgnoredEntry(const KernelKey& key) const;

  /// Writes the entry, then evicts least recently used entries down to `limitBytes`. Throws
  /// SystemError.
  void write(const KernelKey& key, const Artifact& artifact) const;

  /// Returns an error message if the directory is unset or not writable; otherwise an empty string.
  std::string problem() const;
};

} // namespace attnc
