#include "support/ResourceLimits.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <fstream>
#include <iterator>
#include <sstream>
#include <vector>

namespace attnc {
namespace {

namespace fs = std::filesystem;

std::vector<std::string> splitWords(std::istream&& stream) {
  return {std::istream_iterator<std::string>(stream), {}};
}

/// Returns nothing for a missing file, and for "max" and -1, which mean unlimited.
std::optional<int64_t> readLimit(const fs::path& file, size_t wordIndex = 0) {
  const std::vector<std::string> words = splitWords(std::ifstream(file));
  if (wordIndex >= words.size()) return std::nullopt;
  const std::string& word = words[wordIndex];
  int64_t value = 0;
  std::from_chars(word.data(), word.data() + word.size(), value);
  return value > 0 ? std::optional(value) : std::nullopt;
}

void lowerLimit(std::optional<int64_t>& limit, std::optional<int64_t> value) {
  if (value && (!limit || value < limit)) limit = value;
}

std::optional<int64_t> getCpuCount(std::optional<int64_t> quota, std::optional<int64_t> period) {
  return quota && period ? std::optional((*quota - 1) / *period + 1) : std::nullopt;
}

void applyLimits(const fs::path& cgroup, CgroupLimits& limits) {
  lowerLimit(limits.cpuCount,
             getCpuCount(readLimit(cgroup / "cpu.max"), readLimit(cgroup / "cpu.max", 1)));
  lowerLimit(limits.cpuCount, getCpuCount(readLimit(cgroup / "cpu.cfs_quota_us"),
                                          readLimit(cgroup / "cpu.cfs_period_us")));
  for (const char* name : {"memory.max", "memory.high", "memory.limit_in_bytes"})
    lowerLimit(limits.memoryBytes, readLimit(cgroup / name));
}

bool containsItem(const std::string& commaSeparated, const std::string& item) {
  return ("," + commaSeparated + ",").find("," + item + ",") != std::string::npos;
}

/// Returns the process's path in the v1 hierarchy of `controller`, or in v2's if that is empty.
fs::path findCgroupPath(const fs::path& procDirectory, const std::string& controller) {
  std::ifstream file(procDirectory / "cgroup");
  for (std::string id, controllers, path; std::getline(file, id, ':') &&
                                          std::getline(file, controllers, ':') &&
                                          std::getline(file, path);)
    if (containsItem(controllers, controller)) return path;
  return {};
}

/// A container usually mounts only a subtree, `mountRoot`, so higher ancestors cannot be read.
void applyHierarchy(const fs::path& cgroup, const fs::path& mountRoot, fs::path directory,
                    CgroupLimits& limits) {
  const fs::path relativePath = cgroup.lexically_relative(mountRoot);
  if (relativePath.empty() || *relativePath.begin() == "..") return;
  applyLimits(directory, limits);
  for (const fs::path& child : relativePath)
    if (child != ".") applyLimits(directory /= child, limits);
}

} // namespace

CgroupLimits readCgroupLimits(const fs::path& procDirectory) {
  CgroupLimits limits;
  std::ifstream mounts(procDirectory / "mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    // ID PARENT DEVICE ROOT MOUNT_POINT OPTIONS [TAG...] - TYPE SOURCE SUPERBLOCK_OPTIONS
    if (line.find(" - cgroup") == std::string::npos) continue;
    const std::vector<std::string> words = splitWords(std::istringstream(line));
    if (words.size() < 10) continue;
    const bool isVersion2 = words.end()[-3] == "cgroup2";
    for (const std::string controller : {"", "cpu", "memory"})
      if (isVersion2 ? controller.empty() : containsItem(words.back(), controller))
        applyHierarchy(findCgroupPath(procDirectory, controller), words[3], words[4], limits);
  }
  return limits;
}

int64_t getMemoryLimitBytes() {
  const int64_t physicalBytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  return std::min(physicalBytes, readCgroupLimits().memoryBytes.value_or(physicalBytes));
}

} // namespace attnc
