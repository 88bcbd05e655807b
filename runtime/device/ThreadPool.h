#pragma once

#include "ir/kernel/Artifact.h"

namespace attnc {

struct WorkTiles {
  CpuFunction function = nullptr;
  const int64_t* arguments = nullptr;
  int64_t count = 0;
  int scratchBytes = 0;
};

/// Runs every work tile on the calling thread and up to `maxThreads - 1` pool threads. Each thread
/// claims the lowest unclaimed index. Concurrent calls are allowed, and a forked child creates its
/// own pool.
void runWorkTiles(const WorkTiles& tiles, int maxThreads);

/// Returns the first that is set of: this thread's `BorrowedThreads` count, the `setThreadCount`
/// value, ATTNC_NUM_THREADS, and the cores in the affinity mask, capped by the cgroup CPU quota.
int threadCount();
void setThreadCount(int count);

} // namespace attnc
