#pragma once

#include <cuda.h>

#include <optional>
#include <string>

// cuda.h renames some functions to a later version, such as cuCtxPushCurrent_v2. Passing a name
// through a second macro applies that to the symbol as well as to the type.
#define ATTNC_CUDA_SYMBOL(name) #name

/// Resolves the driver function `name`, once per call site.
#define ATTNC_CUDA_FUNCTION(name)                                                                  \
  [] {                                                                                             \
    static const auto function =                                                                   \
        reinterpret_cast<decltype(&(name))>(::attnc::findCudaSymbol(ATTNC_CUDA_SYMBOL(name)));     \
    return function;                                                                               \
  }()

/// Calls the driver's function `name`, and throws SystemError if it fails.
#define ATTNC_CUDA(name, ...) ::attnc::checkCuda(ATTNC_CUDA_FUNCTION(name)(__VA_ARGS__), #name)

namespace attnc {

/// Loads and initialises the driver on first use. Throws SystemError.
void* findCudaSymbol(const char* name);

[[noreturn]] void throwCudaError(CUresult result, const char* call);

inline void checkCuda(CUresult result, const char* call) {
  if (result != CUDA_SUCCESS) throwCudaError(result, call);
}

/// The newest CUDA release that the driver supports, as 1000 * major + 10 * minor.
int getCudaDriverVersion();

struct CudaDevice {
  CUdevice handle = 0;
  int sm = 0;
  int multiprocessors = 0;
  int sharedBytesPerBlock = 0;
  bool supportsMemoryPools = false;
  std::string name;

  static int count();
  /// Throws UnsupportedError if there is no such device.
  static const CudaDevice& get(int ordinal);
};

/// Returns the device of `stream`. For a default stream, returns `declaredDevice`, or the current
/// context's device if `declaredDevice` is 0, which DLPack reports for all managed memory.
int getStreamDevice(CUstream stream, int declaredDevice);

struct StreamCapture {
  cuuint64_t id = 0; ///< Unique for the lifetime of the process.
  CUgraph graph = nullptr;
};

/// Empty unless the stream is capturing. A context must be current.
std::optional<StreamCapture> getCapture(CUstream stream);

/// Within this scope, the thread may allocate without invalidating any thread's stream capture.
class RelaxedCaptureScope {
public:
  RelaxedCaptureScope();
  RelaxedCaptureScope(const RelaxedCaptureScope&) = delete;
  RelaxedCaptureScope& operator=(const RelaxedCaptureScope&) = delete;
  ~RelaxedCaptureScope();

private:
  decltype(&cuThreadExchangeStreamCaptureMode) exchange_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

/// Makes a context of `device` current within this scope: the thread's current context if it is on
/// `device`, else that of `stream`, else the primary context, which the CUDA runtime uses.
class CudaContextScope {
public:
  explicit CudaContextScope(const CudaDevice& device, CUstream stream = nullptr);
  CudaContextScope(const CudaContextScope&) = delete;
  CudaContextScope& operator=(const CudaContextScope&) = delete;
  ~CudaContextScope();

  /// Unlike a context's address, this ID is never reused.
  unsigned long long id() const;

private:
  CUcontext context_ = nullptr;
  decltype(&cuCtxPopCurrent) pop_ = nullptr; ///< Null if nothing was pushed.
};

} // namespace attnc
