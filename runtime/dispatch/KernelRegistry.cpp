#include "runtime/dispatch/KernelRegistry.h"

#include "runtime/aot/KernelCompatibility.h"
#include "runtime/device/DeviceQuery.h"
#include "runtime/storage/FormatKernelKey.h"
#include "schedule/Legality.h"
#include "support/Environment.h"
#include "support/ForkGuard.h"
#include "support/StringUtils.h"

#include <ranges>

namespace attnc {
namespace {

struct ForkSafeLock {
  explicit ForkSafeLock(std::mutex& mutex) : lock(mutex) {}

  std::shared_lock<std::shared_mutex> forkGuard = delayFork();
  std::lock_guard<std::mutex> lock;
};

/// Whether all related kernels must round scores identically, which requires one CPU level.
bool requiresSameCpuLevel(const Variant& variant) {
  return variant.statistics || variant.batchInvariant;
}

/// Returns a training forward that is the same for a forward call and for its derivatives.
Variant getCanonicalForward(Variant variant) {
  variant.backward.reset();
  variant.tangents.reset();
  variant.lse = variant.needsAccumulatorPromotion = false;
  variant.q = variant.k = variant.v = variant.out = LayoutClass::Aligned;
  for (Table& tensor : variant.tables) tensor.derivative = false;
  return variant;
}

/// Returns why a newly compiled kernel is preferable to `entry`, or an empty string.
std::string findOutdatedReason(const Bundle::Row& entry, const Shape& shape) {
  const auto& [variant, schedule, target] = entry.key;
  if (const std::string_view defect = findKnownDefect(entry.key, entry.versions.compilerRevision);
      !defect.empty())
    return std::string(defect);
  if (variant.batchInvariant && entry.versions.numerics != KernelVersions().numerics)
    return "its batch_invariant results differ from those of this release's kernels";
  return findNumericsViolation({variant, target, shape}, schedule).value_or("");
}

} // namespace

void KernelRegistry::loadBundle(const std::filesystem::path& path) {
  const ForkSafeLock lock(mutex_);
  bundles_.emplace_back(path);
}

void KernelRegistry::refreshRecords(const std::optional<TuningRecord>& addedRecord) {
  const ForkSafeLock lock(mutex_);
  tuningDirectory_.reset();
  if (addedRecord) addedRecords_.push_back(*addedRecord);
}

std::optional<Schedule>
KernelRegistry::findTunedSchedule(const Problem& problem,
                                  const std::function<DeviceIdentity()>& getDeviceIdentity) {
  const ForkSafeLock lock(mutex_);
  if (const std::filesystem::path directory = getTuningDirectory(); tuningDirectory_ != directory) {
    records_ = readRecords();
    records_.insert(records_.end(), addedRecords_.begin(), addedRecords_.end());
    tuningDirectory_ = directory;
  }
  const auto isSameKind = [&](const TuningRecord& record) {
    return record.matchesKernelKind(problem);
  };
  if (std::ranges::none_of(records_, isSameKind)) return std::nullopt;
  return getTunedSchedule(records_, problem, getDeviceIdentity());
}

void KernelRegistry::loadBundlesFromEnvironment() {
  for (const auto pathRange : std::views::split(getEnvironmentString("ATTNC_BUNDLE"), ':')) {
    const std::filesystem::path path(pathRange.begin(), pathRange.end());
    if (!path.empty() && !std::ranges::count(bundles_, path, &Bundle::path))
      bundles_.emplace_back(path);
  }
}

Target KernelRegistry::selectTarget(const Problem& problem) {
  if (problem.target.isCuda() || !requiresSameCpuLevel(problem.variant)) return problem.target;
  const ForkSafeLock lock(mutex_);
  loadBundlesFromEnvironment();
  std::optional<Target> highestTarget;
  for (const Bundle& bundle : bundles_)
    for (const Bundle::Row& row : bundle.rows) {
      const auto& [variant, schedule, target] = row.key;
      if (target <= problem.target && target > highestTarget && requiresSameCpuLevel(variant) &&
          variant.batchInvariant == problem.variant.batchInvariant &&
          variant.element == problem.variant.element && variant.headDim == problem.variant.headDim)
        highestTarget = target;
    }
  return highestTarget.value_or(problem.target);
}

/// Returns the numerics version of the bundled training forwards for the call. This build's is
/// preferred, and is also the result if there are none.
int KernelRegistry::findBundledNumericsVersion(const Problem& problem) const {
  const int currentVersion = KernelVersions().numerics;
  const Variant forward = getCanonicalForward(problem.variant);
  std::set<int> versions;
  for (const Bundle& bundle : bundles_)
    for (const Bundle::Row& row : bundle.rows)
      if (estimateFallbackCost(row.key, forward, problem.target))
        versions.insert(row.versions.numerics);
  return versions.empty() || versions.contains(currentVersion) ? currentVersion
                                                               : *versions.rbegin();
}

KernelRegistry::BundledKernel
KernelRegistry::findBundledKernel(const Problem& problem, const std::optional<Schedule>& tuned,
                                  int gpu, const std::function<bool()>& canCompile) {
  const Target requiredTarget = selectTarget(problem);
  const ForkSafeLock lock(mutex_);
  loadBundlesFromEnvironment();
  const int currentVersion = KernelVersions().numerics;
  const int numericsVersion =
      problem.variant.statistics ? findBundledNumericsVersion(problem) : currentVersion;
  const bool isRequired = numericsVersion != currentVersion;
  if (isRequired && canCompile()) {
    logEvent(concat("skipping bundled training kernels of numerics version ", numericsVersion));
    return {};
  }

  const int processorCount = getProcessorCount(gpu);
  BundledKernel best;
  std::tuple<bool, int, int, double> bestRank;
  // On a tie, the kernel that was loaded later is selected.
  for (const Bundle& bundle : bundles_) {
    const std::optional<Schedule> recordedSchedule =
        bundle.records.empty()
            ? std::nullopt
            : getTunedSchedule(bundle.records, problem, {getDeviceModelName(gpu), processorCount});
    const std::array<std::optional<Schedule>, 3> preferredSchedules{
        tuned, recordedSchedule, selectSchedule(problem, processorCount)};
    for (const Bundle::Row& row : bundle.rows) {
      const auto& [variant, schedule, target] = row.key;
      const std::optional<double> slowdown =
          estimateFallbackCost(row.key, problem.variant, problem.target);
      if (!slowdown || (requiresSameCpuLevel(problem.variant) && target != requiredTarget))
        continue;
      if (variant.statistics && row.versions.numerics != numericsVersion) continue;
      const int preference = *slowdown == 1 ? std::ranges::find(preferredSchedules, schedule) -
                                                  preferredSchedules.begin()
                                            : std::ssize(preferredSchedules);
      const double cycles =
          estimateScheduleCycles({variant, target, problem.shape}, schedule, processorCount);
      const std::tuple rank(!findOutdatedReason(row, problem.shape).empty(),
                            -static_cast<int>(target.cpu), preference, *slowdown * cycles);
      if (best.row && bestRank < rank) continue;
      best = {&bundle, &row, isRequired};
      bestRank = rank;
    }
  }
  if (!best.row && isRequired)
    fail<SystemError>("no bundle has the ", getKernelKindName(problem.variant),
                      " for a forward of numerics version ", numericsVersion,
                      ", and kernels cannot be compiled. Rebuild the bundle");
  if (!best.row) return best;

  const std::string reason = findOutdatedReason(*best.row, problem.shape);
  if (reason.empty()) return best;
  if (canCompile()) {
    logEvent(concat("skipping an outdated kernel of ", best.bundle->path.string(), ": ", reason));
    return {};
  }
  const std::string warning =
      concat("warning: using an outdated kernel of ", best.bundle->path.string(), ": ", reason,
             ". Rebuild the bundle");
  if (reportedWarnings_.insert(warning).second) warn(warning);
  return best;
}

std::string KernelRegistry::describeBundles() {
  const ForkSafeLock lock(mutex_);
  std::vector<std::string> descriptions;
  for (const Bundle& bundle : bundles_) {
    std::set<std::string> targets;
    for (const Bundle::Row& row : bundle.rows) targets.insert(getFullTargetName(row.key.target));
    descriptions.push_back(concat(bundle.path.string(), " (for ", joined(targets), ")"));
  }
  return joined(descriptions, " or ");
}

} // namespace attnc
