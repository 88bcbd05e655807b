#include "support/FileUtils.h"

#include "support/Errors.h"
#include "support/StringUtils.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <random>

namespace attnc {
namespace {

bool writeAll(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(write(descriptor, bytes.data(), bytes.size()));
    if (written < 0) return false;
    bytes.remove_prefix(written);
  }
  return true;
}

/// Gives the open file the owner, group, ACL and mode of the file at `path`, as far as permitted.
void copyPermissions(const std::filesystem::path& path, const struct stat& status, int descriptor) {
  constexpr const char* aclName = "system.posix_acl_access";
  const bool hasSameGroup = fchown(descriptor, status.st_uid, status.st_gid) == 0 ||
                            fchown(descriptor, -1, status.st_gid) == 0;
  std::string acl(std::max<ssize_t>(getxattr(path.c_str(), aclName, nullptr, 0), 0), '\0');
  if (!acl.empty() && getxattr(path.c_str(), aclName, acl.data(), acl.size()) == std::ssize(acl))
    fsetxattr(descriptor, aclName, acl.data(), acl.size(), 0);
  else
    fremovexattr(descriptor, aclName); // One may have been inherited from the directory.
  // Another group gets no more access than every user had.
  const mode_t groupBits = hasSameGroup ? S_IRWXG : (status.st_mode & S_IRWXO) << 3;
  fchmod(descriptor, status.st_mode & (S_IRWXU | groupBits | S_IRWXO));
}

/// macOS stores extended attributes in "._NAME", and Emacs locks a file with ".#NAME".
bool isMetadataFile(const std::string& name) {
  return name.starts_with("._") || name.starts_with(".#");
}

} // namespace

OpenFile::OpenFile(const std::filesystem::path& path, int flags, mode_t mode)
    : descriptor(open(path.c_str(), flags | O_CLOEXEC, mode)) {}

OpenFile::~OpenFile() {
  if (descriptor >= 0) close(descriptor);
}

bool OpenFile::read(void* data, size_t bytes, off_t offset) const {
  for (size_t bytesRead = 0; bytesRead < bytes;) {
    const ssize_t count = TEMP_FAILURE_RETRY(pread(descriptor, static_cast<char*>(data) + bytesRead,
                                                   bytes - bytesRead, offset + bytesRead));
    if (count <= 0) return false;
    bytesRead += count;
  }
  return true;
}

std::string readWholeFile(const std::filesystem::path& path, int64_t limitBytes) {
  const OpenFile file(path, O_RDONLY | O_NONBLOCK);
  struct stat status{};
  if (file.descriptor < 0 || fstat(file.descriptor, &status) != 0)
    fail<InputError>("cannot read it: ", std::strerror(errno));
  if (!S_ISREG(status.st_mode)) fail<InputError>("it is not a regular file");
  if (status.st_size > limitBytes)
    fail<InputError>("it is larger than the limit of ", limitBytes >> 20, " MiB");
  std::string bytes(status.st_size, '\0');
  if (!file.read(bytes.data(), bytes.size(), 0)) fail<InputError>("cannot read all of it");
  return bytes;
}

std::vector<std::filesystem::path> listJsonFiles(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::directory_iterator file(path, error);
  if (error) return {path};
  std::vector<std::filesystem::path> paths;
  for (; file != std::filesystem::directory_iterator(); file.increment(error))
    if (std::error_code ignored; toLowerCase(file->path().extension().string()) == ".json" &&
                                 !isMetadataFile(file->path().filename()) &&
                                 !file->is_directory(ignored))
      paths.push_back(*file);
  std::ranges::sort(paths);
  return paths;
}

void createDirectories(const std::filesystem::path& directory, mode_t mode) {
  std::filesystem::path prefix;
  for (const std::filesystem::path& component : directory) {
    prefix /= component;
    if (mkdir(prefix.c_str(), mode) != 0 && errno != EEXIST)
      fail<SystemError>("cannot create ", prefix.string(), ": ", std::strerror(errno));
  }
}

void checkOutputPath(const std::string& path) {
  namespace fs = std::filesystem;
  std::error_code ignored;
  // A rename would replace a device or a pipe rather than write to it.
  if (fs::exists(path, ignored) && !fs::is_regular_file(path, ignored))
    fail<InputError>("the output is ", path, ", but must be a regular file");
  if (const fs::path directory = fs::absolute(path).parent_path();
      !fs::is_directory(directory, ignored))
    fail<InputError>("the output is ", path, ", but there is no folder ", directory.string());
}

void checkOutputIsNotInput(const std::string& output, const std::filesystem::path& input) {
  if (std::error_code ignored; std::filesystem::equivalent(output, input, ignored))
    fail<InputError>("the output ", output, " would overwrite the input ", input.string());
}

void writeAtomically(const std::filesystem::path& path, const std::vector<std::string_view>& chunks,
                     FileAccess access) {
  struct stat replaced{};
  const bool keepsPermissions =
      access == FileAccess::Preserved && stat(path.c_str(), &replaced) == 0;
  const mode_t mode = access == FileAccess::OwnerOnly || keepsPermissions ? 0600 : 0666;
  // Process ids repeat across the machines that share a file system.
  std::random_device random;
  const std::string temporary = concat(path.string(), ".", random(), random(), kTemporarySuffix);
  const OpenFile file(temporary, O_WRONLY | O_CREAT | O_EXCL, mode);
  bool written = file.descriptor >= 0;
  if (written && keepsPermissions) copyPermissions(path, replaced, file.descriptor);
  for (const std::string_view chunk : chunks) written = written && writeAll(file.descriptor, chunk);
  if (written && fsync(file.descriptor) == 0 && rename(temporary.c_str(), path.c_str()) == 0)
    return;
  const int error = errno;
  if (file.descriptor >= 0) unlink(temporary.c_str());
  fail<SystemError>("cannot write ", path.string(), ": ", std::strerror(error));
}

} // namespace attnc
