#include "runtime/dispatch/Dispatcher.h"

#include "runtime/aot/KernelCompatibility.h"
#include "runtime/device/DeviceQuery.h"
#include "runtime/device/ThreadPool.h"
#include "runtime/dispatch/SpecRecorder.h"
#include "runtime/storage/DiskCache.h"
#include "runtime/storage/FormatKernelKey.h"
#include "support/Environment.h"
#include "support/StringUtils.h"

#include <chrono>

namespace attnc {
namespace {

/// Hashes only a few fields; the map compares whole keys.
size_t hashProblem(const Problem& problem) {
  const auto& [variant, target, shape] = problem;
  size_t hash = 0;
  for (const int64_t field : {shape.heads, shape.queries, shape.keys, int64_t{variant.headDim},
                              int64_t{variant.statistics} + variant.backward.has_value()})
    hash = hash * 1'000'003 + field;
  return hash;
}

/// Describes a kernel by its spec, completed from the variant, and its target and schedule.
std::string describe(const Spec& spec, const KernelKey& key) {
  return concat("the ", getKernelKindName(key.variant), " of ",
                completeSpec(spec, key.variant).toJson(), " on ", nameOf(key.target),
                " with tiles of ", describe(key.schedule));
}

} // namespace

Dispatcher& getDispatcher() {
  // Never destroyed, since other threads may still be calling at exit.
  static Dispatcher& dispatcher = *new Dispatcher(getLinkedCompiler());
  return dispatcher;
}

void Dispatcher::run(const Spec& spec, const CallPlan& call, void* stream, CallArgs args) {
  DispatchEntry& entry = getEntry(call);
  if (!entry.hasRunFirstCallHooks.load(std::memory_order_relaxed) && args.index() != 0) {
    runFirstCallHooks(spec, call, args);
    entry.hasRunFirstCallHooks = true;
  }
  bool isNewlyLoaded = false;
  const LoadedKernel& kernel = getKernel(entry, spec, call, isNewlyLoaded);
  if (!isNewlyLoaded) ++memoryHits_;
  if (!kernel.launch(call, stream)) {
    const LoadedKernel* previousKernel = entry.previousKernel;
    if (!previousKernel || !previousKernel->launch(call, stream))
      fail<InputError>("workspace has ", call.workspaceBytes, " bytes, but this call needs ",
                       kernel.workspaceBytes(call));
  }
  ++launchCount_;
}

int64_t Dispatcher::workspaceBytes(const Spec& spec, const CallPlan& call) {
  bool isNewlyLoaded = false;
  return getKernel(getEntry(call), spec, call, isNewlyLoaded).workspaceBytes(call);
}

Dispatcher::DispatchEntry& Dispatcher::getEntry(const CallPlan& call) {
  const DispatchKeyView view{call, call.gpu < 0 ? threadCount() : 0};
  return *entries_.get(
      view, [] { return std::make_unique<DispatchEntry>(); }, hashProblem(call.problem));
}

void Dispatcher::runFirstCallHooks(const Spec& spec, const CallPlan& call, const CallArgs& args) {
  if (auto* const* forward = std::get_if<const ForwardArgs*>(&args))
    recordUsedSpec(spec, call.problem, **forward);
  if (firstCallTuner && getEnvironmentFlag("ATTNC_AUTOTUNE") && getJitDisabledReason().empty())
    firstCallTuner(*this, spec, call, args);
}

const LoadedKernel& Dispatcher::getKernel(DispatchEntry& entry, const Spec& spec,
                                          const CallPlan& call, bool& isNewlyLoaded) {
  if (const int epoch = epoch_; entry.epoch != epoch) {
    const LoadedKernel* kernel = &selectKernel(spec, call, isNewlyLoaded);
    if (const LoadedKernel* currentKernel = entry.kernel; currentKernel && currentKernel != kernel)
      entry.previousKernel = currentKernel;
    entry.kernel = kernel;
    entry.epoch = epoch;
  }
  return *entry.kernel;
}

const LoadedKernel& Dispatcher::selectKernel(const Spec& spec, const CallPlan& call,
                                             bool& isNewlyLoaded) {
  const Problem& problem = call.problem;
  const auto load = [&](const Schedule& schedule,
                        KernelRegistry::BundledKernel source) -> const LoadedKernel& {
    const KernelKey key{problem.variant, schedule, registry_.selectTarget(problem)};
    return loadedKernels_.get(LoadedKernelKey(key, source.row), [&] {
      isNewlyLoaded = true;
      if (!source.row) return LoadedKernel(loadOrCompile(spec, key), compiler_);
      LoadedKernel kernel(redirectUnusedGradients(source.bundle->unpack(*source.row),
                                                  source.row->key.variant, key.variant),
                          compiler_);
      ++bundleHits_;
      logEvent(concat("took ", describe(spec, key), " from ", source.bundle->path.string(),
                      source.row->key == key ? "" : ", as " + describe(source.row->key)));
      return kernel;
    });
  };

  const std::optional<Schedule> tuned = getTunedSchedule(call);
  const KernelRegistry::BundledKernel bundled =
      registry_.findBundledKernel(problem, tuned, call.gpu, [&] {
        return getJitDisabledReason().empty() &&
               (!problem.target.isCuda() || !compiler_->toolVersion(problem.target).empty());
      });
  if (tuned && !bundled.isRequired && !(bundled.row && bundled.row->key.schedule == tuned)) {
    // A tuning record is only an optimization, so fall back if its kernel is unavailable.
    try {
      return load(*tuned, {});
    } catch (const SystemError& error) {
      logEvent(concat("skipping a tuning record: ", error.what()));
    } catch (const CompilerError& error) {
      warn(concat("warning: skipping a tuning record: ", error.what()));
    }
  }
  if (bundled.row) return load(bundled.row->key.schedule, bundled);
  return load(selectSchedule(problem, getProcessorCount(call.gpu)), {});
}

void Dispatcher::loadBundle(const std::filesystem::path& path) {
  registry_.loadBundle(path);
  ++epoch_;
}

void Dispatcher::refreshRecords(const std::optional<TuningRecord>& addedRecord) {
  registry_.refreshRecords(addedRecord);
  ++epoch_;
}

std::optional<Schedule> Dispatcher::getTunedSchedule(const CallPlan& call) {
  return registry_.findTunedSchedule(call.problem, [&] { return queryDeviceIdentity(call); });
}

DeviceIdentity Dispatcher::queryDeviceIdentity(const CallPlan& call) const {
  const auto forkGuard = delayFork();
  return {getDeviceModelName(call.gpu), getProcessorCount(call.gpu),
          getJitDisabledReason().empty() ? compiler_->toolVersion(call.problem.target) : ""};
}

std::string_view Dispatcher::getJitDisabledReason() const {
  if (!compiler_) return "this library has no compiler";
  return getEnvironmentFlag("ATTNC_NO_JIT") ? "ATTNC_NO_JIT forbids compiling" : "";
}

Stats Dispatcher::stats() const {
  const int64_t diskHits = diskHits_, bundleHits = bundleHits_;
  return {.compiles = compileCount_,
          .cacheHits = memoryHits_ + diskHits + bundleHits,
          .diskHits = diskHits,
          .launches = launchCount_,
          .bundleHits = bundleHits};
}

Artifact Dispatcher::compile(const KernelKey& key) {
  if (const std::exception_ptr* error = compileErrors_.find(key)) std::rethrow_exception(*error);
  try {
    return compiler_->compile(key.variant, key.schedule, key.target);
  } catch (const std::runtime_error&) { // Not std::bad_alloc, which a retry may avoid.
    compileErrors_.get(key, std::current_exception);
    throw;
  }
}

Artifact Dispatcher::loadOrCompile(const Spec& spec, const KernelKey& key) {
  const auto forkGuard = delayFork();
  const DiskCache disk = DiskCache::fromEnvironment();
  const std::string_view jitDisabledReason = getJitDisabledReason();
  const std::string description = describe(spec, key);

  if (std::optional<Artifact> cached = disk.read(key)) {
    // Code from another NVRTC version is still correct, so recompile only if that is possible.
    const std::string toolVersion =
        jitDisabledReason.empty() ? compiler_->toolVersion(key.target) : "";
    if (toolVersion.empty() || toolVersion == cached->toolVersion) {
      logEvent(concat("read ", description, " from ", disk.getEntryPath(key).string()));
      ++diskHits_;
      return std::move(*cached);
    }
  }
  if (!jitDisabledReason.empty()) {
    const std::string bundles = registry_.describeBundles();
    const std::string ignoredEntry = disk.describeIgnoredEntry(key);
    fail<SystemError>("no kernel for ", description, " is ",
                      bundles.empty() ? "" : "in " + bundles + " or ", "cached in ", disk.directory,
                      ", and ", jitDisabledReason, ignoredEntry.empty() ? "" : "; " + ignoredEntry);
  }

  const auto start = std::chrono::steady_clock::now();
  Artifact artifact = compile(key);
  ++compileCount_;
  const auto elapsed = (std::chrono::steady_clock::now() - start) / std::chrono::milliseconds(1);
  logEvent(concat("compiled ", description, " in ", elapsed, " ms"));
  try {
    disk.write(key, artifact);
  } catch (const SystemError& error) {
    if (!hasWarnedOfWriteFailure_.test_and_set())
      warn(concat("warning: kernels are not being cached on disk: ", error.what()));
  }
  return artifact;
}

} // namespace attnc
