#include "runtime/device/DeviceQuery.h"

#include "runtime/device/CudaDriver.h"
#include "runtime/device/ThreadPool.h"
#include "support/Environment.h"
#include "support/Errors.h"
#include "support/StringUtils.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <fstream>
#include <vector>

namespace attnc {
namespace {

constexpr std::array<std::string_view, 4> kCpuLevels{"portable", "avx2", "avx512", "avx512_bf16"};

CpuLevel detectCpuLevel() {
#ifdef __x86_64__
  // These also check that the operating system saves the wider registers.
  if (__builtin_cpu_supports("x86-64-v4"))
    return __builtin_cpu_supports("avx512bf16") ? CpuLevel::Avx512Bf16 : CpuLevel::Avx512;
  if (__builtin_cpu_supports("x86-64-v3")) return CpuLevel::Avx2;
#endif
  return CpuLevel::Portable;
}

CpuLevel getMaxCpuLevel() {
  const std::string_view cap = getEnvironmentString("ATTNC_CPU_LEVEL");
  if (cap.empty()) return CpuLevel::Avx512Bf16;
  const auto* level = std::ranges::find(kCpuLevels, toLowerCase(cap));
  if (level == kCpuLevels.end())
    fail<InputError>("ATTNC_CPU_LEVEL is \"", excerpt(cap), "\", but must be one of ",
                     joined(kCpuLevels));
  return static_cast<CpuLevel>(level - kCpuLevels.begin());
}

} // namespace

Target getHostTarget() {
  static const CpuLevel level = std::min(detectCpuLevel(), getMaxCpuLevel());
  return {.cpu = level};
}

Target getGpuTarget(int device) {
  const CudaDevice& gpu = CudaDevice::get(device);
  return {.sm = gpu.sm, .deviceSharedBytes = gpu.sharedBytesPerBlock};
}

std::optional<int> parseDevice(std::string_view name) {
  const std::string lowerCaseName = toLowerCase(name);
  if (lowerCaseName == "cpu") return -1;
  if (lowerCaseName == "cuda") return 0;
  constexpr std::string_view prefix = "cuda:";
  if (!lowerCaseName.starts_with(prefix)) return std::nullopt;
  int device = 0;
  const char* end = lowerCaseName.data() + lowerCaseName.size();
  const auto [parsedEnd, error] =
      std::from_chars(lowerCaseName.data() + prefix.size(), end, device);
  return error == std::errc() && parsedEnd == end && device >= 0 ? std::optional(device)
                                                                 : std::nullopt;
}

Target parseTarget(std::string_view name) {
  const std::string lowerCaseName = toLowerCase(name);
  if (const std::optional<int> gpu = parseDevice(lowerCaseName))
    return lowerCaseName == "cpu" ? getHostTarget() : getGpuTarget(*gpu);
  for (size_t level = 0; level < kCpuLevels.size(); ++level)
    if (const Target target{.cpu = static_cast<CpuLevel>(level)};
        lowerCaseName == getFullTargetName(target))
      return target;
  std::vector<std::string> names;
  for (const auto [sm, sharedKib] : kGpuArchitectures) {
    const Target target{.sm = sm};
    if (lowerCaseName == concat("sm_", sm) || lowerCaseName == nameOf(target)) return target;
    if (sm >= 80) names.push_back(nameOf(target));
  }
  fail<InputError>("target is \"", excerpt(name), "\", but must be one of cpu, cuda, cuda:N, ",
                   joined(names), ", or cpu: and one of ", joined(kCpuLevels));
}

int getProcessorCount(int gpu) {
  return gpu < 0 ? threadCount() : CudaDevice::get(gpu).multiprocessors;
}

std::string getDeviceModelName(int gpu) {
  if (gpu >= 0) return CudaDevice::get(gpu).name;
  std::ifstream file("/proc/cpuinfo");
  for (std::string line; std::getline(file, line);)
    if (const size_t colon = line.find(": "); line.starts_with("model name") && colon != line.npos)
      return line.substr(colon + 2);
  return "cpu";
}

int getDefaultProcessorCount(const Target& target) {
  if (!target.isCuda()) return 1;
  return target.sm == 90 ? 132 : 108; // An H100, or an A100.
}

std::string nameOf(const Target& target) {
  return target.isCuda() ? concat("sm_", target.sm, target.sm == 90 ? "a" : "") : "cpu";
}

std::string getFullTargetName(const Target& target) {
  return target.isCuda() ? nameOf(target) : concat("cpu:", nameOf(target.cpu));
}

std::string_view nameOf(CpuLevel level) { return kCpuLevels.at(static_cast<size_t>(level)); }

} // namespace attnc
