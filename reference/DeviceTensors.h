#pragma once

#include "reference/Workload.h"

#include <deque>

namespace attnc::cli {

/// A workload's tensors on the target device: aliased for the CPU, copied for a GPU.
class DeviceTensors {
public:
  DeviceTensors(Workload& workload, DLDevice device);
  DeviceTensors(const DeviceTensors&) = delete;
  DeviceTensors& operator=(const DeviceTensors&) = delete;
  ~DeviceTensors();

  /// The returned arguments point into this object.
  ForwardArgs args() const;
  /// Requires `workload.dOut`. The first call may compile a kernel to query the workspace size.
  BackwardArgs backwardArgs();

  /// Synchronizes the device.
  void wait() const;

  /// Synchronizes, then copies the output and the gradients to the workload's host tensors.
  void copyResultsToHost() const;

private:
  DLTensor copyToDevice(const HostTensor& tensor);
  void copyToHost(const DLTensor& deviceTensor, const HostTensor& tensor) const;
  DLTensor allocateScratch(const char* name, DLDataType dtype, std::vector<int64_t> shape);
  bool isOnGpu() const { return device_.device_type == kDLCUDA; }

  struct Allocation;
  Workload& workload_;
  DLDevice device_;
  std::vector<std::unique_ptr<Allocation>> allocations_;
  DLTensor q_;
  DLTensor k_;
  DLTensor v_;
  std::optional<DLTensor> mask_;
  DLTensor out_;
  std::deque<HostTensor> scratch_;
  std::optional<DLTensor> statistics_;
  std::optional<DLTensor> dOut_;
  std::optional<DLTensor> workspace_;
  std::vector<DLTensor> gradients_;
  std::deque<DLTensor> namedViews_;
  std::vector<NamedTensor> named_;
  std::vector<NamedTensor> namedGradients_;
};

} // namespace attnc::cli
