#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace attnc {

/// The tuner's private memory, stream and timer on one device. All methods are synchronous.
class DeviceTimer {
public:
  /// `gpu` is -1 for the CPU. Synchronizes with `callerStream`.
  static std::unique_ptr<DeviceTimer> create(int gpu, void* callerStream);

  /// Returns whether work enqueued on `stream` would be captured into a CUDA graph.
  static bool isCapturing(int gpu, void* stream);

  virtual ~DeviceTimer() = default;

  /// Returns 256-byte-aligned memory that is freed with this object. Throws SystemError if `bytes`
  /// exceeds getAvailableBytes(), which starts at a fraction of the device's memory.
  char* allocate(int64_t bytes);
  int64_t getAvailableBytes() const { return availableBytes_; }

  /// `destination` and `source` may each be in host or device memory.
  virtual void copy(void* destination, const void* source, int64_t bytes) = 0;
  /// Fills `data` with 0xFF, which is NaN in every float type.
  virtual void poison(void* data, int64_t bytes) = 0;

  /// Returns the device time of the work that `launch` enqueues on its `stream` argument.
  virtual double measureSeconds(const std::function<void(void* stream)>& launch) = 0;

protected:
  virtual char* allocateAligned(int64_t bytes) = 0;

  int64_t availableBytes_ = 0;
};

} // namespace attnc
