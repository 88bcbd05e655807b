// Tuning records. Each is a separate JSON file, so tuners need no locks and users can copy them.
#pragma once

#include "schedule/CostModel.h"
#include "support/Json.h"

#include <filesystem>
#include <span>

namespace attnc {

/// The device properties that a tuning record is keyed by.
struct DeviceIdentity {
  std::string model;
  int units = 1;
  std::string nvrtc{}; ///< Empty for the CPU, or if NVRTC is not installed.
};

struct TuningRecord {
  DeviceIdentity machine;
  Problem problem;
  Schedule schedule;
  bool isUpgraded = false; ///< True if read from an older format version.

  /// Throws InputError if `stored` is corrupt or has a newer format version. Does not verify that
  /// the schedule is legal.
  static TuningRecord parse(const Json& stored);
  /// Throws the same errors as `parse`, with `path` in the message.
  static TuningRecord load(const std::filesystem::path& path);
  /// Like `load`, but if the schedule is illegal, warns once with the reason and returns nullopt.
  static std::optional<TuningRecord> loadIfLegal(const std::filesystem::path& path);

  Json toJson() const;

  /// Whether `call` has this record's target and variant, ignoring the fields that a spec cannot
  /// express: `lse` and the mask's `perQuery`.
  bool matchesKernelKind(const Problem& call) const;
  /// Whether `call` matches this record's variant, target and problem size bucket, and `device`
  /// matches its device.
  bool appliesTo(const Problem& call, const DeviceIdentity& device) const;

  /// Writes the record, replacing any with the same device, variant, target and problem size
  /// bucket. `notes` is informational. Throws SystemError.
  std::filesystem::path save(const Json& notes) const;
};

/// Returns ATTNC_TUNING_DIR or its default. Empty if neither is available.
std::filesystem::path getTuningDirectory();

/// Creates the tuning directory. Throws SystemError if it is not writable.
void createTuningDirectory();

/// Reads the records in the tuning directory. Warns once per process about each unusable file.
std::vector<TuningRecord> readRecords();

/// Moves upgraded records to the front. Tuning again leaves an older format's file in place, and
/// the new record must override it.
void sortByPrecedence(std::vector<TuningRecord>& records);

/// Rounds each size up to a power of two. Problem sizes in the same bucket share records.
Shape getProblemSizeBucket(const Shape& shape);

/// Returns the schedule of the last applicable record, preferring an exact variant match.
std::optional<Schedule> getTunedSchedule(std::span<const TuningRecord> records, const Problem& call,
                                         const DeviceIdentity& device);

} // namespace attnc
