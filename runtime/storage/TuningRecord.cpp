#include "runtime/storage/TuningRecord.h"

#include "ir/spec/Spec.h"
#include "runtime/device/DeviceQuery.h"
#include "runtime/storage/FormatKernelKey.h"
#include "runtime/storage/FormatV1.h"
#include "runtime/storage/Serialize.h"
#include "schedule/Legality.h"
#include "support/Environment.h"
#include "support/FileUtils.h"
#include "support/OnceMap.h"
#include "support/StringUtils.h"

#include <unistd.h>

#include <bit>
#include <cstring>
#include <ranges>

namespace attnc {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kFormat = "attnc tuning record";
constexpr int64_t kMaxRecordBytes = 1 << 20;

void checkRange(std::string_view key, int64_t value, int64_t min, int64_t max) {
  if (value < min || value > max)
    fail<InputError>(key, " is ", value, "; expected ", min, " to ", max);
}

void checkRanges(const TuningRecord& record) {
  constexpr int64_t maxSize = int64_t{1} << 61;
  constexpr int maxHeadDim = 1 << 12;
  const auto& [variant, target, shape] = record.problem;
  const Json problemSize = toJson(shape);
  for (const auto& [key, size] : problemSize.items())
    checkRange("problem_size." + key, size, 0, maxSize);
  checkRange("variant.head_dim", variant.headDim, 1, maxHeadDim);
  checkRange("variant.v_head_dim", variant.valueDim, 1, maxHeadDim);
  checkRange("processor_count", record.machine.units, 1, INT32_MAX);
  if (!isFloatType(variant.element))
    fail<InputError>("variant.dtype is ", nameOf(variant.element),
                     "; expected f16, bf16, f32 or f64");
  if (variant.backward && variant.tangents)
    fail<InputError>("variant sets both backward and tangents; expected at most one");
}

void warnOncePerFile(const fs::path& path, const std::string& message) {
  static auto& warnedPaths = *new OnceMap<std::string, bool>;
  warnedPaths.get(path, [&] {
    warn("warning: ignoring " + message);
    return true;
  });
}

} // namespace

TuningRecord TuningRecord::parse(const Json& stored) {
  if (toLowerCase(readMember<std::string>(stored, "format")) != kFormat)
    fail<InputError>("it is not an ", kFormat);
  const int version = readMember<int>(stored, "version");
  if (version < 1 || version > kFormatVersion)
    fail<InputError>("it has format version ", version, ", but attnc ", attnc_version(),
                     " reads versions 1 to ", kFormatVersion);
  const Json json = version == 1 ? v1::upgradeRecord(stored) : stored;
  const TuningRecord record{
      {readMember<std::string>(json, "device"), readMember<int>(json, "processor_count"),
       readMember<std::string>(json, "nvrtc")},
      {readMember<Variant>(json, "variant"), readMember<Target>(json, "target"),
       readMember<Shape>(json, "problem_size")},
      readMember<Schedule>(json, "schedule"),
      /*isUpgraded=*/version < kFormatVersion};
  checkRanges(record);
  return record;
}

TuningRecord TuningRecord::load(const fs::path& path) {
  try {
    TuningRecord record = parse(parseJsonObject(readWholeFile(path, kMaxRecordBytes), "it"));
    checkSupport(completeSpec({}, record.problem.variant), record.problem.target);
    return record;
  } catch (const InputError& error) {
    fail<InputError>("the tuning record ", path.string(), ": ", error.what());
  }
}

std::optional<TuningRecord> TuningRecord::loadIfLegal(const fs::path& path) {
  TuningRecord record = load(path);
  const auto violation = findScheduleViolation(record.problem, record.schedule);
  if (!violation) return record;
  warnOncePerFile(path, concat("the tuning record ", path.string(), ": its schedule (",
                               describe(record.schedule), ") is illegal: ", *violation));
  return std::nullopt;
}

Json TuningRecord::toJson() const {
  return {{"format", kFormat},
          {"version", kFormatVersion},
          {"device", machine.model},
          {"processor_count", machine.units},
          {"nvrtc", machine.nvrtc},
          {"target", attnc::toJson(problem.target)},
          {"variant", attnc::toJson(problem.variant)},
          {"problem_size", attnc::toJson(problem.shape)},
          {"schedule", attnc::toJson(schedule)}};
}

bool TuningRecord::matchesKernelKind(const Problem& call) const {
  Variant variant = problem.variant;
  variant.lse = call.variant.lse;
  if (variant.mask && call.variant.mask) variant.mask->perQuery = call.variant.mask->perQuery;
  return variant == call.variant && problem.target == call.target;
}

bool TuningRecord::appliesTo(const Problem& call, const DeviceIdentity& device) const {
  return matchesKernelKind(call) &&
         getProblemSizeBucket(problem.shape) == getProblemSizeBucket(call.shape) &&
         toLowerCase(machine.model) == toLowerCase(device.model) &&
         (machine.units == device.units || !dependsOnProcessorCount(call)) &&
         (machine.nvrtc == device.nvrtc || device.nvrtc.empty());
}

fs::path TuningRecord::save(const Json& notes) const {
  const auto formatJson = [](const Json& json) {
    return json.dump(2, ' ', false, Json::error_handler_t::replace);
  };
  TuningRecord identity{
      machine, {problem.variant, problem.target, getProblemSizeBucket(problem.shape)}, {}};
  if (!dependsOnProcessorCount(problem)) identity.machine.units = 0;
  const Variant& variant = problem.variant;
  const fs::path path =
      getTuningDirectory() / concat(nameOf(problem.target), "-", nameOf(variant.element), "-d",
                                    variant.headDim, variant.backward ? "-backward-" : "-forward-",
                                    sha256(formatJson(identity.toJson())).substr(0, 16), ".json");
  Json json = toJson();
  json["notes"] = notes;
  createTuningDirectory();
  writeAtomically(path, {formatJson(json), "\n"});
  return path;
}

fs::path getTuningDirectory() {
  return getEnvironmentDirectory("ATTNC_TUNING_DIR", "XDG_DATA_HOME", ".local/share",
                                 "attnc/tuning");
}

void createTuningDirectory() {
  const fs::path directory = getTuningDirectory();
  if (directory.empty())
    throw SystemError("none of ATTNC_TUNING_DIR, XDG_DATA_HOME and HOME is set");
  // XDG requires 0700. A directory that the user chose may be meant for other users too.
  createDirectories(directory, getEnvironmentString("ATTNC_TUNING_DIR").empty() ? 0700 : 0777);
  if (access((directory / ".").c_str(), W_OK) != 0)
    fail<SystemError>("cannot write tuning records in ", directory.string(), ": ",
                      std::strerror(errno), ". Set ATTNC_TUNING_DIR to another directory");
}

std::vector<TuningRecord> readRecords() {
  const fs::path directory = getTuningDirectory();
  std::vector<TuningRecord> records;
  if (std::error_code error; !fs::exists(directory, error)) return records;
  for (const fs::path& path : listJsonFiles(directory)) {
    try {
      if (auto record = TuningRecord::loadIfLegal(path)) records.push_back(std::move(*record));
    } catch (const InputError& error) {
      warnOncePerFile(path, error.what());
    }
  }
  sortByPrecedence(records);
  return records;
}

void sortByPrecedence(std::vector<TuningRecord>& records) {
  std::vector<TuningRecord> upgraded, current;
  for (TuningRecord& record : records)
    (record.isUpgraded ? upgraded : current).push_back(std::move(record));
  records = std::move(upgraded);
  records.insert(records.end(), current.begin(), current.end());
}

Shape getProblemSizeBucket(const Shape& shape) {
  const auto roundUpToPowerOfTwo = [](int64_t size) -> int64_t {
    return size ? std::bit_ceil<uint64_t>(size) : 0;
  };
  return {roundUpToPowerOfTwo(shape.heads), roundUpToPowerOfTwo(shape.members),
          roundUpToPowerOfTwo(shape.queries), roundUpToPowerOfTwo(shape.keys)};
}

std::optional<Schedule> getTunedSchedule(std::span<const TuningRecord> records, const Problem& call,
                                         const DeviceIdentity& device) {
  std::optional<Schedule> compatibleSchedule;
  for (const TuningRecord& record : std::views::reverse(records)) {
    if (!record.appliesTo(call, device)) continue;
    if (record.problem.variant == call.variant) return record.schedule;
    if (!compatibleSchedule && !findScheduleViolation(call, record.schedule))
      compatibleSchedule = record.schedule;
  }
  return compatibleSchedule;
}

} // namespace attnc
