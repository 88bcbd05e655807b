#pragma once

#include <unsupported/Eigen/CXX11/ThreadPool>

#include <future>
#include <memory>
#include <system_error>
#include <thread>
#include <vector>

namespace attnc {

/// A thread that is created before its function is known. Eigen's pool cannot unwind if creating a
/// thread fails in its constructor, so it is given threads that already exist.
class WorkerThread {
public:
  WorkerThread()
      : thread_([future = function_.get_future()]() mutable {
          if (const std::function<void()> function = future.get()) function();
        }) {}
  WorkerThread(const WorkerThread&) = delete;
  WorkerThread& operator=(const WorkerThread&) = delete;
  // NOLINTNEXTLINE(bugprone-exception-escape): the promise is set only once.
  ~WorkerThread() {
    if (!isStarted_) start({});
    thread_.join();
  }

  void start(std::function<void()> function) {
    function_.set_value(std::move(function));
    isStarted_ = true;
  }

  void OnCancel() {} ///< Required by Eigen.

private:
  std::promise<std::function<void()>> function_;
  bool isStarted_ = false;
  std::thread thread_;
};

using WorkerThreads = std::vector<std::unique_ptr<WorkerThread>>;

struct WorkerEnvironment : Eigen::StlThreadEnvironment {
  using EnvThread = WorkerThread;

  EnvThread* CreateThread(std::function<void()> function) const {
    WorkerThread* thread = idleThreads->back().release();
    idleThreads->pop_back();
    thread->start(std::move(function));
    return thread;
  }

  WorkerThreads* idleThreads = nullptr; ///< Used only while the pool is constructed.
};

using WorkerPool = Eigen::ThreadPoolTempl<WorkerEnvironment>;

/// Returns a pool with `threadCount` threads, or with fewer if the system cannot create them all.
/// Returns null instead of an empty pool.
inline std::unique_ptr<WorkerPool> createWorkerPool(size_t threadCount) {
  WorkerThreads threads;
  try {
    while (threads.size() < threadCount) threads.push_back(std::make_unique<WorkerThread>());
  } catch (const std::exception&) {
    // The process is at its thread or address space limit. Release half for its other needs.
    threads.resize(threads.size() / 2);
  }
  if (threads.empty()) return nullptr;
  return std::make_unique<WorkerPool>(threads.size(), WorkerEnvironment{{}, &threads});
}

} // namespace attnc
