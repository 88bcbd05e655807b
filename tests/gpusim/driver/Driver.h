#pragma once

#include "machine/Launch.h"
#include "support/Fault.h"

// Only the entry points that cuda.h declares leave the library.
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <thread>

#define GPUSIM_EXPORT extern "C" __attribute__((visibility("default")))

// The opaque types of cuda.h.

struct CUctx_st {
  int device = 0;
  unsigned long long id = 0;
  int retains = 0;
  /// After a kernel's fault, as on hardware, every call in the context fails.
  CUresult sticky = CUDA_SUCCESS;
};

struct CUfunc_st {
  gpusim::Kernel kernel;
  CUcontext context = nullptr;
  int sm = 0;
  int maxDynamicShared = 0;
};

struct CUmod_st {
  CUcontext context = nullptr;
  std::map<std::string, std::shared_ptr<CUfunc_st>> functions;
};

/// Its destructor runs when the last graph or handle that refers to it goes.
struct CUuserObject_st {
  std::unique_ptr<void, CUhostFn> payload;
};

struct CUgraph_st {
  std::vector<std::function<void()>> nodes;
  std::vector<std::shared_ptr<CUuserObject_st>> userObjects;
  bool hasMemoryNodes = false;
};

struct CUgraphExec_st : CUgraph_st {};

namespace gpusim {
struct Capture {
  CUstream origin;
  CUstreamCaptureMode mode;
  std::thread::id thread;
  cuuint64_t id;
  CUgraph graph;
  bool invalidated = false;
};
} // namespace gpusim

struct CUstream_st {
  CUcontext context = nullptr;
  unsigned flags = 0;
  std::shared_ptr<gpusim::Capture> capture;
};

struct CUevent_st {
  CUcontext context = nullptr;
  unsigned flags = 0;
  std::optional<std::chrono::steady_clock::time_point> time;
  std::weak_ptr<gpusim::Capture> capture;
};

namespace gpusim {

/// Ends a driver call with an error code.
struct Refusal {
  CUresult code;
  std::string reason;
};

inline void require(bool holds, CUresult code, const std::string& reason) {
  if (!holds) throw Refusal{code, reason};
}

/// Stores a call's result through the caller's pointer.
template <class T, class Value> void give(T* out, const Value& value) {
  require(out != nullptr, CUDA_ERROR_INVALID_VALUE, "the pointer for the result is null");
  *out = static_cast<T>(value);
}

/// Owns the objects behind one kind of handle, and refuses a handle that is stale or made up.
template <class T> struct Handles {
  T* add(const std::shared_ptr<T>& object) { return (live[object.get()] = object).get(); }
  const std::shared_ptr<T>& operator[](const T* handle) const {
    const auto found = live.find(handle);
    require(found != live.end(), invalid, "the handle is not valid");
    return found->second;
  }
  void remove(const T* handle) { live.erase((*this)[handle].get()); }

  CUresult invalid = CUDA_ERROR_INVALID_HANDLE;
  std::map<const T*, std::shared_ptr<T>> live;
};

struct Driver {
  Options options;
  int initialisedIn = 0; ///< A process id: a forked child cannot use its parent's driver.
  GlobalMemory memory;
  Handles<CUctx_st> contexts{CUDA_ERROR_INVALID_CONTEXT};
  Handles<CUmod_st> modules;
  Handles<CUfunc_st> functions;
  Handles<CUstream_st> streams;
  Handles<CUevent_st> events;
  Handles<CUgraph_st> graphs{CUDA_ERROR_INVALID_VALUE};
  Handles<CUgraphExec_st> executables{CUDA_ERROR_INVALID_VALUE};
  Handles<CUuserObject_st> userObjects{CUDA_ERROR_INVALID_VALUE};
  std::map<int, CUcontext> primaries;
  std::map<std::string, uint64_t, std::less<>> calls;
  uint64_t launches = 0;
  std::string lastMessage;
};

inline constexpr uint64_t deviceMemoryBytes = uint64_t{80} << 30;

Driver& driver();

/// Runs the body of an entry point under the driver's one lock, and counts the call.
CUresult serve(const char* name, void (*body)(const void*), const void* closure);
template <class Body> CUresult serve(const char* name, const Body& body) {
  return serve(name, [](const void* closure) { (*static_cast<const Body*>(closure))(); }, &body);
}

/// Prints a fault and tells the launcher of it.
void report(const Fault& fault);

void checkDevice(CUdevice device);
/// The calling thread's context, which must exist and be healthy.
CUctx_st& currentContext();
void forgetCurrentContexts();

// In Stream.cpp.
CUctx_st& contextOf(CUstream stream);
/// Does `work` now, or records it if the stream is capturing.
void submit(CUstream stream, std::function<void()> work);
bool isCapturing(CUstream stream);
/// Refuses, and spoils the capture, if a capture forbids calls such as cuMemAlloc in this thread.
void forbidUnsafeCallInCapture();
/// The same, for a call that waits for every stream of the context.
void forbidContextWaitInCapture(const CUctx_st& context);

} // namespace gpusim
