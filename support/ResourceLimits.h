// The CPU time and memory that this process may use, as a container's cgroup limits them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace attnc {

/// The tightest limits of a cgroup and its ancestors. An empty one is unlimited.
struct CgroupLimits {
  std::optional<int64_t> cpuCount; ///< The CPU quota divided by its period, rounded up.
  std::optional<int64_t> memoryBytes;
};

/// Reads cgroup v1 and v2. `procDirectory` holds the process's `cgroup` and `mountinfo` files.
CgroupLimits readCgroupLimits(const std::filesystem::path& procDirectory = "/proc/self");

/// Returns the physical memory, or the cgroup's limit if that is lower.
int64_t getMemoryLimitBytes();

} // namespace attnc
