// The driver's state, initialisation, errors, and the entry points that only the simulator has.

#include "driver/Driver.h"

#include <cstdio>
#include <cstdlib>
#include <mutex>

#include <unistd.h>

namespace gpusim {
namespace {

std::mutex& driverMutex() {
  static std::mutex mutex;
  return mutex;
}

struct ErrorText {
  CUresult code;
  const char* name;
  const char* text;
};

#define ERROR(name, text) {CUDA_##name, "CUDA_" #name, text}
constexpr ErrorText errorTexts[] = {
    ERROR(SUCCESS, "no error"),
    ERROR(ERROR_INVALID_VALUE, "invalid argument"),
    ERROR(ERROR_OUT_OF_MEMORY, "out of memory"),
    ERROR(ERROR_NOT_INITIALIZED, "initialization error"),
    ERROR(ERROR_NO_DEVICE, "no CUDA-capable device is detected"),
    ERROR(ERROR_INVALID_DEVICE, "invalid device ordinal"),
    ERROR(ERROR_INVALID_IMAGE, "device kernel image is invalid"),
    ERROR(ERROR_INVALID_CONTEXT, "invalid device context"),
    ERROR(ERROR_NO_BINARY_FOR_GPU, "no kernel image is available for execution on the device"),
    ERROR(ERROR_INVALID_PTX, "a PTX JIT compilation failed"),
    ERROR(ERROR_UNSUPPORTED_PTX_VERSION, "the PTX was compiled with an unsupported toolchain"),
    ERROR(ERROR_INVALID_HANDLE, "invalid resource handle"),
    ERROR(ERROR_ILLEGAL_STATE, "the operation cannot be performed in the present state"),
    ERROR(ERROR_NOT_FOUND, "named symbol not found"),
    ERROR(ERROR_ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    ERROR(ERROR_LAUNCH_OUT_OF_RESOURCES, "too many resources requested for launch"),
    ERROR(ERROR_LAUNCH_TIMEOUT, "the launch timed out and was terminated"),
    ERROR(ERROR_CONTEXT_IS_DESTROYED, "context is destroyed"),
    ERROR(ERROR_ILLEGAL_INSTRUCTION, "an illegal instruction was encountered"),
    ERROR(ERROR_MISALIGNED_ADDRESS, "misaligned address"),
    ERROR(ERROR_LAUNCH_FAILED, "unspecified launch failure"),
    ERROR(ERROR_NOT_SUPPORTED, "operation not supported"),
    ERROR(ERROR_STREAM_CAPTURE_UNSUPPORTED, "operation not permitted when stream is capturing"),
    ERROR(ERROR_STREAM_CAPTURE_INVALIDATED, "operation failed after an error during capture"),
    ERROR(ERROR_STREAM_CAPTURE_MERGE, "operation would merge separate capture sequences"),
    ERROR(ERROR_STREAM_CAPTURE_UNMATCHED, "capture was not ended in the stream where it began"),
    ERROR(ERROR_STREAM_CAPTURE_IMPLICIT, "the legacy stream would depend on a capturing stream"),
    ERROR(ERROR_CAPTURED_EVENT, "operation not permitted on an event recorded during capture"),
    ERROR(ERROR_STREAM_CAPTURE_WRONG_THREAD, "capture was ended by the wrong thread"),
    ERROR(ERROR_UNKNOWN, "unknown error")};
#undef ERROR

CUresult describeError(CUresult code, const char** out, const char* ErrorText::* field) {
  if (!out) return CUDA_ERROR_INVALID_VALUE;
  *out = nullptr;
  for (const ErrorText& error : errorTexts)
    if (error.code == code) *out = error.*field;
  return *out ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

} // namespace

Driver& driver() {
  // Never destroyed: programs call the driver from their own static destructors.
  static Driver* const instance = [] {
    const char* text = std::getenv(optionsVariable);
    return new Driver{.options = text ? optionsFromJson(text) : Options{}};
  }();
  return *instance;
}

CUresult serve(const char* name, void (*body)(const void*), const void* closure) {
  const std::lock_guard lock(driverMutex());
  Driver& state = driver();
  ++state.calls[name];
  Refusal refusal;
  try {
    require(state.initialisedIn == getpid(), CUDA_ERROR_NOT_INITIALIZED,
            "cuInit has not succeeded in this process");
    body(closure);
    return CUDA_SUCCESS;
  } catch (const Refusal& caught) {
    refusal = caught;
  } catch (const std::bad_alloc&) {
    refusal = {CUDA_ERROR_OUT_OF_MEMORY, "the host is out of memory"};
  } catch (const std::exception& error) {
    report(Fault(Rule::Unsupported, std::string("in ") + name, error.what()));
    return CUDA_ERROR_UNKNOWN;
  }
  if (refusal.reason.empty()) return refusal.code; // A report has already said why.
  state.lastMessage = format("gpusim: %s is refused: %s", name, refusal.reason.c_str());
  if (state.options.verbose) std::fprintf(stderr, "%s\n", state.lastMessage.c_str());
  return refusal.code;
}

void report(const Fault& fault) {
  driver().lastMessage = fault.what();
  std::fprintf(stderr, "%s\n", fault.what());
  if (!driver().options.faultFile.empty()) appendLine(driver().options.faultFile, fault.what());
}

} // namespace gpusim

using namespace gpusim;

CUresult cuInit(unsigned flags) {
  const std::lock_guard lock(driverMutex());
  if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
  if (driver().options.devices == 0) return CUDA_ERROR_NO_DEVICE;
  if (!driver().initialisedIn) driver().initialisedIn = getpid();
  return driver().initialisedIn == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDriverGetVersion(int* version) {
  if (!version) return CUDA_ERROR_INVALID_VALUE;
  const char* options = std::getenv(optionsVariable); // This call is legal before cuInit.
  *version = (options ? optionsFromJson(options) : Options{}).driverVersion;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult code, const char** name) {
  return describeError(code, name, &ErrorText::name);
}

CUresult cuGetErrorString(CUresult code, const char** text) {
  return describeError(code, text, &ErrorText::text);
}

// NVRTC and the CUDA runtime ask for the driver's private tables, and carry on or fail cleanly.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

/// How often this process has called an entry point, named as it is exported (`cuMemAlloc_v2`).
GPUSIM_EXPORT uint64_t gpusimCallCount(const char* name) {
  const std::lock_guard lock(driverMutex());
  const auto found = driver().calls.find(std::string_view(name));
  return found == driver().calls.end() ? 0 : found->second;
}

/// The last report or the reason for the last refusal. It lasts until the next one.
GPUSIM_EXPORT const char* gpusimLastMessage() { return driver().lastMessage.c_str(); }

/// Forgets all state and takes new options, so that one process can test many GPUs.
GPUSIM_EXPORT void gpusimReset(const char* optionsJson) {
  const std::lock_guard lock(driverMutex());
  driver() = Driver{.options = optionsFromJson(optionsJson)};
  forgetCurrentContexts();
}
