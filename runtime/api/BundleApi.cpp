// `buildBundle` and `loadBundle`.
#include "include/attnc/deploy.hpp"

#include "runtime/aot/EnumerateKernels.h"
#include "runtime/device/DeviceQuery.h"
#include "runtime/device/ParallelFor.h"
#include "runtime/dispatch/Dispatcher.h"
#include "runtime/storage/Serialize.h"
#include "support/FileUtils.h"
#include "support/StringUtils.h"

#include <map>

namespace attnc {
namespace {

/// "cpu" expands to every common server CPU level, regardless of the host's level.
std::vector<Target> expandTargetName(const std::string& name, const Spec& spec) {
  if (toLowerCase(name) != "cpu") return {parseTarget(name)};
#ifdef __x86_64__
  std::vector<Target> targets{{.cpu = CpuLevel::Avx2}, {.cpu = CpuLevel::Avx512}};
  if (spec.dtype == Dtype::BF16) targets.push_back({.cpu = CpuLevel::Avx512Bf16});
  return targets;
#else
  return {Target{}};
#endif
}

/// The order of the result does not depend on the file names.
std::vector<TuningRecord> loadTuningRecords(const std::vector<std::string>& paths) {
  std::map<std::string, TuningRecord> recordsByJson;
  for (const std::string& path : paths)
    for (const std::filesystem::path& file : listJsonFiles(path))
      if (const auto record = TuningRecord::loadIfLegal(file))
        recordsByJson.emplace(concat(record->toJson().dump(), record->isUpgraded), *record);
  std::vector<TuningRecord> records;
  records.reserve(recordsByJson.size());
  for (const auto& [text, record] : recordsByJson) records.push_back(record);
  sortByPrecedence(records);
  return records;
}

/// Returns false if `record` matches none of `keys`. A record's own variant cannot be compiled,
/// since it holds only the canonical text of its expressions.
bool addTunedKernel(const TuningRecord& record, std::vector<KernelKey>& keys) {
  // Calls on the record's CPU use the highest level that it supports.
  const Target& tunedTarget = record.problem.target;
  const KernelKey* match = nullptr;
  for (const KernelKey& key : keys)
    if (key.variant == record.problem.variant && key.target.sm == tunedTarget.sm &&
        key.target.cpu <= tunedTarget.cpu && (!match || key.target > match->target))
      match = &key;
  if (!match) return false;
  const KernelKey tunedKey{match->variant, record.schedule, match->target};
  if (!std::ranges::count(keys, tunedKey)) keys.push_back(tunedKey);
  return true;
}

std::vector<std::string> compileKernels(const std::vector<KernelKey>& keys,
                                        const BuildOptions& options) {
  std::vector<std::string> packed(keys.size());
  std::mutex progressMutex;
  int completedCount = 0;
  runParallelFor(keys.size(), [&](size_t index) {
    packed[index] = Bundle::pack(getDispatcher().loadOrCompile({}, keys[index]));
    const std::lock_guard lock(progressMutex);
    if (options.progress) options.progress(++completedCount, keys.size());
  });
  return packed;
}

} // namespace

BuildSummary buildBundle(const std::vector<Spec>& specs, const BuildOptions& options,
                         const std::string& path) {
  if (specs.empty() || options.targets.empty())
    fail<InputError>("a bundle needs at least one ", specs.empty() ? "spec" : "target");
  checkOutputPath(path);
  for (const std::string& recordPath : options.records)
    for (const std::filesystem::path& file : listJsonFiles(recordPath))
      checkOutputIsNotInput(path, file);
  std::vector<TuningRecord> records = loadTuningRecords(options.records);

  // Sorting makes the bytes independent of the order of the arguments.
  std::map<std::string, Spec> specsByJson;
  for (const Spec& spec : specs) specsByJson.emplace(spec.toJson(), spec);
  std::vector<KernelKey> keys;
  Json notes{{"built_by", concat("attnc ", version())}, {"specs", Json::array()}};
  for (const auto& [text, spec] : specsByJson) {
    notes["specs"].push_back(Json::parse(text));
    for (const std::string& name : options.targets)
      for (const Target& target : expandTargetName(name, spec))
        enumerateKernels(spec, target, options.backward, keys);
  }
  std::erase_if(records, [&](const TuningRecord& record) { return !addTunedKernel(record, keys); });
  std::ranges::sort(keys, {}, [](const KernelKey& key) {
    return std::tie(key.target, key.variant, key.schedule);
  });

  const std::vector<std::string> packed = compileKernels(keys, options);
  BuildSummary summary{.records = static_cast<int>(records.size())};
  std::vector<Bundle::Row> rows;
  for (const KernelKey& key : keys) {
    if (rows.empty() || rows.back().key.target != key.target)
      summary.kernels.emplace_back(getFullTargetName(key.target), 0);
    ++summary.kernels.back().second;
    rows.push_back({key, packed[rows.size()]});
  }
  const std::string contents = Bundle::serializeBundle(rows, records, notes);
  writeAtomically(std::filesystem::weakly_canonical(path), {contents});
  summary.bytes = contents.size();
  return summary;
}

void loadBundle(const std::string& path) { getDispatcher().loadBundle(path); }

} // namespace attnc
