#include "runtime/device/ThreadPool.h"

#include "include/attnc/threads.hpp"
#include "runtime/device/WorkerPool.h"
#include "support/Environment.h"
#include "support/Errors.h"
#include "support/ForkGuard.h"
#include "support/OutOfMemory.h"
#include "support/ResourceLimits.h"
#include "support/StringUtils.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cfenv>
#include <utility>

namespace attnc {
namespace {

constexpr int kMaxThreads = 4096;

/// Returns this thread's scratch buffer of at least `bytes`, or null if allocation fails.
void* getThreadScratch(int bytes) {
  struct alignas(64) CacheLine {
    std::byte bytes[64];
  };
  thread_local std::unique_ptr<CacheLine[]> lines;
  thread_local int capacity = -1;
  if (bytes > capacity) {
    lines.reset(new (std::nothrow) CacheLine[bytes / sizeof(CacheLine) + 1]);
    capacity = lines ? bytes : -1;
  }
  return lines.get();
}

/// A queue of work tiles that several threads drain.
class TileQueue {
public:
  /// Called by the launching thread, whose floating-point environment it captures.
  void reset(const WorkTiles& tiles) {
    tiles_ = tiles;
    std::fegetenv(&callerFpEnvironment_);
    nextIndex_ = 0;
  }

  [[nodiscard]] bool hasUnclaimedTiles() const { return nextIndex_ < tiles_.count; }

  void drain(void* scratch) {
    for (int64_t tileIndex = nextIndex_++; tileIndex < tiles_.count; tileIndex = nextIndex_++)
      tiles_.function(tiles_.arguments, tileIndex, scratch);
  }

  /// Called by worker threads. Claims no tile if the scratch allocation fails.
  void runAsWorker() {
    void* scratch = getThreadScratch(tiles_.scratchBytes);
    if (!scratch) return;
    // Use the caller's denormal mode, so that results do not depend on which thread runs a tile.
    std::fenv_t savedFpEnvironment;
    std::fegetenv(&savedFpEnvironment);
    std::fesetenv(&callerFpEnvironment_);
    drain(scratch);
    std::fesetenv(&savedFpEnvironment);
  }

private:
  WorkTiles tiles_;
  std::fenv_t callerFpEnvironment_{};
  alignas(64) std::atomic<int64_t> nextIndex_ = 0;
};

/// The work tiles of one launch. A job outlives its launch and is reused, so the caller need not
/// wait for a worker that wakes late: that worker finds the job closed, or joins the next launch.
class alignas(64) Job {
public:
  bool tryClaim() { return !claimed_.test_and_set(); }

  void run(const WorkTiles& tiles, int workerCount, void* scratch, WorkerPool& pool) {
    tiles_.reset(tiles);
    workerCount_ = workerCount;
    workersToWake_ = workerCount;
    state_ = kOpen;
    wakeWorkers(pool);
    tiles_.drain(scratch);
    for (uint32_t activeWorkers = state_ &= ~kOpen; activeWorkers != 0; activeWorkers = state_)
      state_.wait(activeWorkers);
    claimed_.clear();
  }

private:
  static constexpr uint32_t kOpen = 1U << 31;

  /// Waking a thread takes microseconds, so wakeups fan out as a binary tree.
  void wakeWorkers(WorkerPool& pool) {
    for (int woken = 0; woken < 2 && tiles_.hasUnclaimedTiles() && workersToWake_-- > 0; ++woken)
      pool.Schedule([this, &pool] { runWorker(pool); });
  }

  void runWorker(WorkerPool& pool) {
    uint32_t state = state_;
    do {
      if (!(state & kOpen)) return;
    } while (!state_.compare_exchange_weak(state, state + 1));

    wakeWorkers(pool);
    if (static_cast<int>(state - kOpen) < workerCount_) tiles_.runAsWorker();
    if (--state_ == 0) state_.notify_one();
  }

  std::atomic_flag claimed_;
  std::atomic<uint32_t> state_ = 0; ///< kOpen, plus the number of active workers.
  std::atomic<int> workersToWake_ = 0;
  int workerCount_ = 0;
  TileQueue tiles_;
};

struct Pool {
  explicit Pool(int workerCount)
      : requestedWorkerCount(workerCount), threads(createWorkerPool(workerCount)) {
    if (const int created = threads ? threads->NumThreads() : 0; created < workerCount)
      warn(concat("warning: cannot create ", workerCount + 1, " threads; using ", created + 1));
  }

  int requestedWorkerCount;
  std::array<Job, 64> jobs;            ///< Further concurrent callers run single-threaded.
  std::unique_ptr<WorkerPool> threads; ///< Last, so that it stops before `jobs` is destroyed.
};

std::shared_ptr<Pool>* currentPool = nullptr; ///< Never destroyed: calls may run during exit.
std::mutex poolMutex;
std::atomic<int> configuredThreadCount = 0;
std::atomic<int> defaultThreadCount = 0;
thread_local BorrowedThreads* borrowed = nullptr;

// A forked child has none of the pool's threads, and may get a different CPU affinity.
[[maybe_unused]] const int atForkResult = pthread_atfork(nullptr, nullptr, [] {
  currentPool = nullptr;
  defaultThreadCount = 0;
});

std::shared_ptr<Pool> getPool(int workerCount) {
  const auto forkGuard = delayFork();
  const std::lock_guard lock(poolMutex);
  if (!currentPool) currentPool = new std::shared_ptr<Pool>;
  if (!*currentPool || (*currentPool)->requestedWorkerCount != workerCount) {
    currentPool->reset(); // The old threads would count against the process's limits.
    *currentPool = std::make_shared<Pool>(workerCount);
  }
  return *currentPool;
}

int getAvailableCoreCount() {
  std::array<cpu_set_t, 8> cores{}; // Holds 8192 CPUs.
  if (sched_getaffinity(getpid(), sizeof cores, cores.data()) != 0) return 1;
  const int coreCount = std::min(CPU_COUNT_S(sizeof cores, cores.data()), kMaxThreads);
  // More threads than the CPU quota would all be throttled.
  return std::min<int64_t>(coreCount, readCgroupLimits().cpuCount.value_or(coreCount));
}

} // namespace

BorrowedThreads::BorrowedThreads(int count)
    : count_(std::clamp(count, 1, kMaxThreads)), outer_(std::exchange(borrowed, this)) {}

BorrowedThreads::~BorrowedThreads() { borrowed = outer_; }

void runWorkTiles(const WorkTiles& tiles, int maxThreads) {
  void* scratch = getThreadScratch(tiles.scratchBytes);
  if (!scratch) throw OutOfMemoryError(tiles.scratchBytes, "a thread's scratch memory");
  const int64_t workerCount = std::min<int64_t>(maxThreads, tiles.count) - 1;
  if (workerCount > 0 && borrowed) {
    TileQueue queue;
    queue.reset(tiles);
    borrowed->run(
        workerCount + 1, [](void* context) { static_cast<TileQueue*>(context)->runAsWorker(); },
        &queue);
    return queue.drain(scratch);
  }
  if (workerCount > 0) {
    const std::shared_ptr<Pool> pool = getPool(std::max(threadCount(), maxThreads) - 1);
    for (Job& job : pool->jobs)
      if (pool->threads && job.tryClaim())
        return job.run(tiles, workerCount, scratch, *pool->threads);
  }
  for (int64_t tileIndex = 0; tileIndex < tiles.count; ++tileIndex)
    tiles.function(tiles.arguments, tileIndex, scratch);
}

int threadCount() {
  if (borrowed) return borrowed->count();
  if (const int configured = configuredThreadCount) return configured;
  if (const int cached = defaultThreadCount) return cached;
  const std::optional<int64_t> requested =
      getEnvironmentInteger("ATTNC_NUM_THREADS", 1, kMaxThreads);
  return defaultThreadCount = requested ? *requested : getAvailableCoreCount();
}

void setThreadCount(int count) {
  if (count < 0 || count > kMaxThreads)
    fail<InputError>("the thread count is ", count, ", but must be from 1 to ", kMaxThreads,
                     ", or 0 for the default");
  configuredThreadCount = count;
  defaultThreadCount = 0;
}

} // namespace attnc
