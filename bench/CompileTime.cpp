// Cold compiles and disk hits of causal bf16 attention with a head dim of 128. The GPU kernel needs
// no GPU.

#include "codegen/cuda/Nvrtc.h"
#include "runtime/device/DeviceQuery.h"
#include "runtime/dispatch/Dispatcher.h"
#include "runtime/storage/DiskCache.h"

#include <benchmark/benchmark.h>

#include <algorithm>
#include <chrono>
#include <cmath>

namespace attnc::bench {
namespace {

constexpr int kRoundCount = 5;

void onceInMilliseconds(benchmark::internal::Benchmark* benchmark) {
  benchmark->UseManualTime()->Iterations(1)->Unit(benchmark::kMillisecond);
}

template <typename Work> double measureSeconds(const Work& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

const Variant kVariant{.element = DataType::BF16,
                       .headDim = 128,
                       .valueDim = 128,
                       .hasRightWindowBound = true,
                       .mask = {}};

/// The time shown is that of attnc's own passes and printer, from the variant to CUDA source.
void compileForHopper(benchmark::State& state) {
  if (getNvrtcVersion({.sm = 90}).empty()) return state.SkipWithError("NVRTC is not installed");
  const Target target{.sm = 90};
  const Schedule schedule = defaultSchedule(kVariant, target, QueryLengthClass::Long);
  double attncSeconds = INFINITY, nvrtcSeconds = INFINITY;
  for (int round = 0; round < kRoundCount; ++round) {
    std::string source;
    attncSeconds =
        std::min(attncSeconds, measureSeconds([&] {
                   source = getLinkedCompiler()->emit(kVariant, schedule, target, Stage::Cuda);
                 }));
    nvrtcSeconds = std::min(nvrtcSeconds, measureSeconds([&] { compileCuda(source, target); }));
  }
  for ([[maybe_unused]] auto iteration : state) state.SetIterationTime(attncSeconds);
  state.counters["nvrtc_ms"] = nvrtcSeconds * 1e3;
  state.counters["nvrtc_ratio"] = nvrtcSeconds / attncSeconds;
  state.SetLabel("NVRTC " + getNvrtcVersion({.sm = 90}));
}

/// Times compiling and loading, from the variant to callable code.
void compileForCpu(benchmark::State& state) {
  const Target target = getHostTarget();
  const Schedule schedule = defaultSchedule(kVariant, target, QueryLengthClass::Long);
  const Compiler& compiler = *getLinkedCompiler();
  double best = INFINITY;
  for (int round = 0; round < kRoundCount; ++round)
    best = std::min(
        best, measureSeconds([&] { compiler.load(compiler.compile(kVariant, schedule, target)); }));
  for ([[maybe_unused]] auto iteration : state) state.SetIterationTime(best);
}

/// Times a kernel lookup in a new process, on a disk cache miss and hit. On the CPU that includes
/// linking. Neither includes the time that the driver takes to load a GPU kernel.
void compareDiskHitWithCompile(benchmark::State& state, Target target) {
  if (target.isCuda() && getNvrtcVersion(target).empty())
    return state.SkipWithError("NVRTC is not installed");
  if (!target.isCuda()) target = getHostTarget();
  const KernelKey key{kVariant, defaultSchedule(kVariant, target, QueryLengthClass::Long), target};
  const auto load = [&] {
    Dispatcher cache(getLinkedCompiler());
    const double seconds = measureSeconds(
        [&] { const LoadedKernel kernel(cache.loadOrCompile({}, key), cache.compiler()); });
    return std::pair(seconds, cache.stats().diskHits);
  };
  double compile = INFINITY, hit = INFINITY;
  for (int round = 0; round < kRoundCount; ++round) {
    std::filesystem::remove(DiskCache::fromEnvironment().getEntryPath(key));
    compile = std::min(compile, load().first);
    const auto [seconds, hits] = load();
    if (hits != 1) return state.SkipWithError("the disk cache is not in use");
    hit = std::min(hit, seconds);
  }
  for ([[maybe_unused]] auto iteration : state) state.SetIterationTime(hit);
  state.counters["compile_ms"] = compile * 1e3;
  state.counters["compile_ratio"] = compile / hit;
}

BENCHMARK(compileForHopper)->Name("compile/sm_90a")->Apply(onceInMilliseconds);
BENCHMARK(compileForCpu)->Name("compile/cpu")->Apply(onceInMilliseconds);
BENCHMARK_CAPTURE(compareDiskHitWithCompile, , Target{.sm = 90})
    ->Name("disk_hit/sm_90a")
    ->Apply(onceInMilliseconds);
BENCHMARK_CAPTURE(compareDiskHitWithCompile, , Target{})
    ->Name("disk_hit/cpu")
    ->Apply(onceInMilliseconds);

} // namespace
} // namespace attnc::bench
