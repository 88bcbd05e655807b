// Roofline microbenchmarks, at the CPU level and thread count that attnc uses. suite/devices.py
// loads this library, and times its two functions.

#include <attnc/attnc.hpp>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include <future>
#include <vector>

namespace attnc::bench {
namespace {

constexpr int kAccumulatorCount = 12; ///< Exceeds what two FMA units can have in flight.
constexpr int kIterationCount = 4'000'000;

using Floats4 = float __attribute__((vector_size(16)));

/// Returns the FLOP count. The instruction set is that of the function that it is inlined into.
template <typename Vector> [[gnu::always_inline]] inline double multiplyAddIn() {
  volatile float opaque = 0.5F;
  const Vector half = Vector{} + opaque;
  Vector accumulators[kAccumulatorCount];
  for (Vector& accumulator : accumulators) accumulator = half + opaque;
  for (int iteration = 0; iteration < kIterationCount; ++iteration)
    for (Vector& accumulator : accumulators) accumulator = accumulator * half + half;
  [[maybe_unused]] volatile Vector sink;
  for (const Vector& accumulator : accumulators) sink = accumulator;
  return 2.0 * kIterationCount * kAccumulatorCount * sizeof(Vector) / sizeof(float);
}

#ifdef __x86_64__
using Floats8 = float __attribute__((vector_size(32)));
using Floats16 = float __attribute__((vector_size(64)));
[[gnu::target("avx2,fma")]] double multiplyAddAvx2() { return multiplyAddIn<Floats8>(); }
[[gnu::target("avx512f")]] double multiplyAddAvx512() { return multiplyAddIn<Floats16>(); }

[[gnu::target("avx512f,avx512bf16")]] double multiplyAddBf16Pairs() {
  volatile float opaque = 0.5F;
  const __m512bh pairs = _mm512_cvtne2ps_pbh(_mm512_set1_ps(opaque), _mm512_set1_ps(opaque));
  Floats16 accumulators[kAccumulatorCount];
  for (Floats16& accumulator : accumulators) accumulator = _mm512_set1_ps(opaque);
  for (int iteration = 0; iteration < kIterationCount; ++iteration)
    for (Floats16& accumulator : accumulators)
      accumulator = _mm512_dpbf16_ps(accumulator, pairs, pairs);
  [[maybe_unused]] volatile Floats16 sink;
  for (const Floats16& accumulator : accumulators) sink = accumulator;
  return 4.0 * kIterationCount * kAccumulatorCount * sizeof(Floats16) / sizeof(float);
}
#endif

double multiplyAddAtLevel([[maybe_unused]] bool bf16) {
#ifdef __x86_64__
  if (bf16 && cpuLevel() == "avx512_bf16") return multiplyAddBf16Pairs();
  if (cpuLevel().starts_with("avx512")) return multiplyAddAvx512();
  if (cpuLevel() == "avx2") return multiplyAddAvx2();
#endif
  return multiplyAddIn<Floats4>();
}

/// `work` takes the thread index.
template <typename Work> auto runOnAllThreads(const Work& work) {
  std::vector<std::future<decltype(work(0))>> futures; // Their destructors wait.
  for (int thread = 1; thread < threads(); ++thread)
    futures.push_back(std::async(std::launch::async, work, thread));
  return work(0);
}

} // namespace

/// Independent multiply-adds in registers. Returns the FLOP count.
extern "C" [[gnu::visibility("default")]] double multiplyAdd(bool bf16) {
  return threads() * runOnAllThreads([=](int) { return multiplyAddAtLevel(bf16); });
}

/// Touches each cache line, in several streams on each thread.
extern "C" [[gnu::visibility("default")]] void readInStreams(const char* memory, size_t bytes,
                                                             int streams) {
  constexpr size_t kCacheLineBytes = 64;
  const size_t length = bytes / threads() / streams;
  runOnAllThreads([=](int thread) {
    const volatile char* start = memory + length * streams * thread;
    for (size_t offset = 0; offset < length; offset += kCacheLineBytes)
      for (int stream = 0; stream < streams; ++stream) {
        [[maybe_unused]] const char byte = start[stream * length + offset];
      }
  });
}

} // namespace attnc::bench
