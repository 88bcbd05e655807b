// GIL guards that are safe in a daemon thread while the interpreter finalizes.
#pragma once

#include <Python.h>

#include <unistd.h>

namespace attnc::python {

/// Before Python 3.14, a thread that asks for the GIL during finalization gets pthread_exit. That
/// unwinds the stack, which aborts the process at the first noexcept frame. This function blocks
/// the thread until the process exits instead, as Python 3.14 does.
template <typename Acquire> auto acquireGilOrBlock(Acquire acquire) noexcept {
  try {
    return acquire();
  } catch (...) {
    for (;;) pause();
  }
}

class GilRelease {
public:
  GilRelease() = default;
  GilRelease(const GilRelease&) = delete;
  GilRelease& operator=(const GilRelease&) = delete;
  ~GilRelease() {
    acquireGilOrBlock([this] { PyEval_RestoreThread(state_); });
  }

private:
  PyThreadState* state_ = PyEval_SaveThread();
};

class GilAcquire {
public:
  GilAcquire() = default;
  GilAcquire(const GilAcquire&) = delete;
  GilAcquire& operator=(const GilAcquire&) = delete;
  ~GilAcquire() { PyGILState_Release(state_); }

private:
  PyGILState_STATE state_ = acquireGilOrBlock(PyGILState_Ensure);
};

} // namespace attnc::python
