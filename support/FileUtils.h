#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string_view>
#include <vector>

namespace attnc {

/// The suffix of the temporary file that `writeAtomically` writes before renaming it.
inline constexpr std::string_view kTemporarySuffix = ".unfinished";

/// Owns a file descriptor. `descriptor` is negative if open() failed, and errno is then set.
struct OpenFile {
  const int descriptor;

  OpenFile(const std::filesystem::path& path, int flags, mode_t mode = 0);
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile();

  /// Reads exactly `bytes` bytes at `offset`. Returns false on end of file or a read error.
  bool read(void* data, size_t bytes, off_t offset) const;
};

/// Throws InputError if `path` is not a regular file, is larger than `limitBytes`, or cannot be
/// read. The message omits the path, which the caller adds.
std::string readWholeFile(const std::filesystem::path& path, int64_t limitBytes);

/// Returns the sorted JSON files in the directory `path`, excluding metadata files, or `path`
/// itself if it cannot be opened as a directory.
std::vector<std::filesystem::path> listJsonFiles(const std::filesystem::path& path);

/// Creates `directory` and its missing parents. Throws SystemError.
void createDirectories(const std::filesystem::path& directory, mode_t mode);

/// Throws InputError if `path` exists but is not a regular file, or its parent directory is
/// missing. Lets a caller fail before doing expensive work.
void checkOutputPath(const std::string& path);

/// Throws InputError if both paths lead to the same file, even through links.
void checkOutputIsNotInput(const std::string& output, const std::filesystem::path& input);

enum class FileAccess {
  Preserved, ///< The permissions of the file that is replaced, or else the umask's.
  OwnerOnly,
};

/// Replaces `path` with the concatenation of `chunks`, so that a reader sees either the old file or
/// the complete new one. On failure, removes the temporary file and throws SystemError.
void writeAtomically(const std::filesystem::path& path, const std::vector<std::string_view>& chunks,
                     FileAccess access = FileAccess::Preserved);

} // namespace attnc
