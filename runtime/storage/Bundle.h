// Reads and writes bundle files. The format is specified in docs/deploying.md.
#pragma once

#include "ir/kernel/Artifact.h"
#include "runtime/call/CallPlan.h"
#include "runtime/storage/KernelVersions.h"
#include "runtime/storage/TuningRecord.h"

namespace attnc {

class Bundle {
public:
  struct Row {
    KernelKey key;
    std::string_view packed; ///< The compressed artifact. Points into the bundle.
    KernelVersions versions{};
  };

  /// Throws InputError, which includes the path, if `file` is unreadable, is corrupt or has a newer
  /// format version.
  explicit Bundle(const std::filesystem::path& file);
  Bundle(const Bundle&) = delete;
  Bundle& operator=(const Bundle&) = delete;

  /// Serializes `artifact` and compresses it with zstd.
  static std::string pack(const Artifact& artifact);
  Artifact unpack(const Row& row) const;

  /// Returns the contents of a bundle file. `notes` is informational and is never read back.
  static std::string serializeBundle(std::span<const Row> rows,
                                     std::span<const TuningRecord> records, const Json& notes);

  std::filesystem::path path;
  std::vector<Row> rows;
  std::vector<TuningRecord> records;

private:
  void parse();

  std::string bytes_;
  int formatVersion_ = 0;
};

} // namespace attnc
