#pragma once

#include "ir/kernel/Target.h"

#include <optional>
#include <string>
#include <string_view>

namespace attnc {

/// Returns the host CPU's target, with its level capped by ATTNC_CPU_LEVEL.
Target getHostTarget();

/// Initialises the driver. Throws SystemError if there is none.
Target getGpuTarget(int device);

/// Returns -1 for "cpu", and the ordinal for "cuda" or "cuda:N".
std::optional<int> parseDevice(std::string_view name);

/// Parses a device, a CPU level such as "cpu:avx2", or an architecture such as "sm_90a".
Target parseTarget(std::string_view name);

/// Returns the SM count of CUDA device `gpu`, or the CPU thread count if `gpu` is -1.
int getProcessorCount(int gpu);

/// Returns the model name of CUDA device `gpu`, or of the CPU if `gpu` is -1.
std::string getDeviceModelName(int gpu);

/// Returns the processor count to assume for `target` when no device is available.
int getDefaultProcessorCount(const Target& target);

/// Returns "cpu", or an architecture such as "sm_90a".
std::string nameOf(const Target& target);
/// Also includes the level of a CPU target, as in "cpu:avx2".
std::string getFullTargetName(const Target& target);
std::string_view nameOf(CpuLevel level);

} // namespace attnc
