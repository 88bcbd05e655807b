#include "runtime/storage/DiskCache.h"

#include "include/attnc/deploy.hpp"
#include "runtime/storage/FormatKernelKey.h"
#include "runtime/storage/Serialize.h"
#include "support/BuildId.h"
#include "support/Environment.h"
#include "support/FileUtils.h"
#include "support/StringUtils.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <vector>

namespace attnc {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kEntrySuffix = ".kernel";
constexpr int64_t kDefaultLimitMiB = 512;
constexpr off_t kMaxEntryBytes = 64 << 20;
constexpr time_t kStaleTemporaryFileSeconds = 3600;
constexpr const char* kCorruptMessage = "it is damaged";
constexpr const char* kNoDirectoryMessage =
    "none of ATTNC_CACHE_DIR, XDG_CACHE_HOME and HOME is set";

/// Includes the file name, so that an entry copied to another key's path fails verification.
std::string computeChecksum(const fs::path& path, std::string_view payload) {
  return sha256(path.filename().string(), payload);
}

/// Entries contain code that this process will execute. Root-owned entries are trusted to support
/// container images with a prepopulated cache.
std::string findUntrustedReason(const struct stat& status) {
  if (!S_ISREG(status.st_mode)) return "it is not a regular file";
  if (status.st_uid != geteuid() && status.st_uid != 0)
    return concat("its owner is uid ", status.st_uid, "; expected uid ", geteuid(), " or root");
  if (status.st_mode & (S_IWGRP | S_IWOTH))
    return concat("its mode 0", std::oct, status.st_mode & 0777,
                  " lets other users write to it; run chmod -R go-w on the cache");
  return {};
}

bool hasEntryPrefix(std::string_view name) {
  return name.find_first_not_of("0123456789abcdef") == kDigestHexLength &&
         name.substr(kDigestHexLength).starts_with(kEntrySuffix);
}

/// An entry file contains the checksum, a build ID line, a kernel description line and the
/// artifact.
struct EntryContents {
  std::string errorMessage{};
  std::string build{};
  std::string kernel{};
  std::string artifact{};
};

/// Returns nullopt if the file does not exist.
std::optional<EntryContents> readEntry(const fs::path& path, bool updateAccessTime) {
  const OpenFile file(path, O_RDONLY | O_NONBLOCK);
  struct stat status{};
  if (file.descriptor < 0 && errno == EACCES) return EntryContents{"this user may not read it"};
  if (file.descriptor < 0 || fstat(file.descriptor, &status) != 0) return std::nullopt;
  if (std::string reason = findUntrustedReason(status); !reason.empty())
    return EntryContents{std::move(reason)};
  if (!updateAccessTime) fcntl(file.descriptor, F_SETFL, O_NOATIME);

  std::string bytes(std::min(status.st_size, kMaxEntryBytes), '\0');
  if (bytes.size() <= kDigestHexLength || !file.read(bytes.data(), bytes.size(), 0))
    return EntryContents{kCorruptMessage};
  std::string_view remaining = std::string_view(bytes).substr(kDigestHexLength);
  if (!bytes.starts_with(computeChecksum(path, remaining))) return EntryContents{kCorruptMessage};
  return EntryContents{"", std::string(consumeLine(remaining)), std::string(consumeLine(remaining)),
                       std::string(remaining)};
}

/// Visits the regular files whose names satisfy `hasEntryPrefix`. Errors are ignored because
/// another process may be pruning concurrently.
void forEachCacheFile(const fs::path& directory, auto visit) {
  std::error_code error;
  for (fs::directory_iterator file(directory, error), end; file != end; file.increment(error)) {
    const std::string name = file->path().filename();
    struct stat status{};
    if (hasEntryPrefix(name) && lstat(file->path().c_str(), &status) == 0 &&
        S_ISREG(status.st_mode))
      visit(file->path(), name.substr(kDigestHexLength + kEntrySuffix.size()), status);
  }
}

/// Returns the entries, least recently used first, without reading their contents.
std::vector<CacheEntry> listEntries(const fs::path& directory) {
  std::multimap<std::pair<time_t, long>, CacheEntry> entriesByAccessTime;
  forEachCacheFile(directory,
                   [&](const fs::path& path, std::string_view suffix, struct stat status) {
                     if (suffix.empty())
                       entriesByAccessTime.insert({{status.st_atim.tv_sec, status.st_atim.tv_nsec},
                                                   {path, status.st_size, status.st_atim.tv_sec}});
                   });
  std::vector<CacheEntry> entries;
  for (auto& [accessTime, entry] : entriesByAccessTime) entries.push_back(std::move(entry));
  return entries;
}

void removeStaleTemporaryFiles(const fs::path& directory) {
  forEachCacheFile(directory,
                   [](const fs::path& path, std::string_view suffix, struct stat status) {
                     if (suffix.ends_with(kTemporarySuffix) &&
                         status.st_mtime < time(nullptr) - kStaleTemporaryFileSeconds)
                       unlink(path.c_str());
                   });
}

/// Removes corrupt entries, and others in order until the rest fit in `limitBytes`. Returns the
/// removed entries.
std::vector<CacheEntry> evictEntries(const std::vector<CacheEntry>& entries, int64_t limitBytes) {
  const auto isCorrupt = [](const CacheEntry& entry) { return entry.problem == kCorruptMessage; };
  int64_t totalBytes = 0;
  for (const CacheEntry& entry : entries) totalBytes += isCorrupt(entry) ? 0 : entry.bytes;
  std::vector<CacheEntry> removed;
  for (const CacheEntry& entry : entries) {
    if (totalBytes <= limitBytes && !isCorrupt(entry)) continue;
    if (unlink(entry.path.c_str()) == 0)
      removed.push_back(entry);
    else if (errno != ENOENT)
      fail<SystemError>("cannot remove ", entry.path, ": ", std::strerror(errno));
    totalBytes -= isCorrupt(entry) ? 0 : entry.bytes;
  }
  return removed;
}

} // namespace

DiskCache DiskCache::fromEnvironment() {
  const int64_t limit =
      getEnvironmentInteger("ATTNC_CACHE_LIMIT_MB", 0, 1 << 30).value_or(kDefaultLimitMiB);
  return {.directory =
              getEnvironmentDirectory("ATTNC_CACHE_DIR", "XDG_CACHE_HOME", ".cache", "attnc"),
          .limitBytes = limit << 20,
          .build = buildId()};
}

fs::path DiskCache::getEntryPath(const KernelKey& key) const {
  return directory / concat(sha256(build, serialize(key)), kEntrySuffix);
}

std::optional<Artifact> DiskCache::read(const KernelKey& key) const {
  if (directory.empty()) return std::nullopt;
  const fs::path path = getEntryPath(key);
  const std::optional<EntryContents> contents = readEntry(path, /*updateAccessTime=*/true);
  if (!contents) return std::nullopt;
  if (contents->errorMessage.empty()) return deserializeArtifact(contents->artifact);
  logEvent(concat("ignoring ", path.string(), ": ", contents->errorMessage));
  return std::nullopt;
}

std::string DiskCache::describeIgnoredEntry(const KernelKey& key) const {
  if (directory.empty()) return kNoDirectoryMessage;
  const fs::path path = getEntryPath(key);
  const std::optional<EntryContents> contents = readEntry(path, /*updateAccessTime=*/false);
  if (!contents || contents->errorMessage.empty()) return {};
  return concat(path.string(), " is ignored: ", contents->errorMessage);
}

void DiskCache::write(const KernelKey& key, const Artifact& artifact) const {
  if (limitBytes == 0) return;
  if (directory.empty()) throw SystemError(kNoDirectoryMessage);
  createDirectories(directory, S_IRWXU);
  const fs::path path = getEntryPath(key);
  const std::string payload = concat(build, "\n", describe(key), "\n", serialize(artifact));
  writeAtomically(path, {computeChecksum(path, payload), payload}, FileAccess::OwnerOnly);
  removeStaleTemporaryFiles(directory);
  evictEntries(listEntries(directory), limitBytes);
}

std::string DiskCache::problem() const {
  if (directory.empty()) return kNoDirectoryMessage;
  // A missing directory will be created under its nearest existing ancestor.
  for (fs::path existing = fs::absolute(directory);; existing = existing.parent_path()) {
    if (access((existing / ".").c_str(), W_OK) == 0) return {};
    if (errno != ENOENT)
      return concat("cannot write in ", existing.string(), ": ", std::strerror(errno));
  }
}

std::vector<CacheEntry> cacheEntries() {
  const DiskCache cache = DiskCache::fromEnvironment();
  std::vector<CacheEntry> entries;
  for (CacheEntry& entry : listEntries(cache.directory)) {
    const std::optional<EntryContents> contents = readEntry(entry.path, /*updateAccessTime=*/false);
    if (!contents) continue;
    entry.kernel = excerpt(contents->kernel, /*limit=*/400);
    entry.current = contents->build == cache.build;
    entry.problem = contents->errorMessage;
    entries.push_back(entry);
  }
  return entries;
}

std::vector<CacheEntry> pruneCache(std::optional<int64_t> limitBytes) {
  if (limitBytes.value_or(0) < 0)
    fail<InputError>("the limit is ", *limitBytes, " bytes, but must not be negative");
  const DiskCache cache = DiskCache::fromEnvironment();
  removeStaleTemporaryFiles(cache.directory);
  return evictEntries(cacheEntries(), limitBytes.value_or(cache.limitBytes));
}

} // namespace attnc
