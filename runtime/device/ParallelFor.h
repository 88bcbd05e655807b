#pragma once

#include "runtime/device/ThreadPool.h"

#include <atomic>
#include <future>
#include <vector>

namespace attnc {

/// Calls `body` for each index below `count`, on as many threads as a CPU call may use. Unlike the
/// kernel thread pool, it is for long tasks that may throw: an exception cancels the remaining
/// indices, and is rethrown.
void runParallelFor(size_t count, auto body) {
  std::atomic<size_t> nextIndex = 0;
  const auto runWorker = [&] {
    try {
      for (size_t index = nextIndex++; index < count; index = nextIndex++) body(index);
    } catch (...) {
      nextIndex = count;
      throw;
    }
  };
  std::vector<std::future<void>> workers;
  // If a thread cannot be created, its task is deferred, and finds no work left.
  while (workers.size() + 1 < std::min<size_t>(count, threadCount()))
    workers.push_back(std::async(std::launch::async | std::launch::deferred, runWorker));
  runWorker();
  for (std::future<void>& worker : workers) worker.get();
}

} // namespace attnc
