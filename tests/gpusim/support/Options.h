#pragma once

#include "support/Architecture.h"

#include <array>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace gpusim {

/// Rules that other compilers' kernels break without harm on today's hardware.
enum class Exemption { CpAsyncProxyFence, ReadProxyFence, MbarrierInitFence, UnobservedPhase };
inline constexpr std::array exemptionNames{"cp-async-proxy-fence", "read-proxy-fence",
                                           "mbarrier-init-fence", "unobserved-phase"};

/// What the launcher tells the stand-in driver, as JSON in this environment variable.
inline constexpr const char* optionsVariable = "GPUSIM_OPTIONS";

struct Options {
  std::string arch = "sm_90";
  int devices = 1;
  int sms = 4;
  uint64_t seed = 0;
  uint64_t maxInstructions = 1'000'000'000;
  std::vector<int64_t> blocks;
  std::vector<std::string> allow;
  int dropSync = -1;
  int driverVersion = 13000;
  bool memoryPools = true;
  bool verbose = false;
  std::string syncListFile;
  std::string countersFile;
  std::string faultFile;

  const Architecture& architecture() const;
  bool allows(Exemption exemption) const;
};

std::string toJson(const Options& options);
Options optionsFromJson(const std::string& text);

/// What one launch did. Instructions are counted once for a warp.
struct Counters {
  uint64_t blocks = 0;
  uint64_t instructions = 0;
  uint64_t bankConflicts = 0;
  uint64_t globalBytesRead = 0;
  uint64_t globalBytesWritten = 0;
  std::map<std::string, uint64_t> opcodes;
};

// Several processes may share these files, so each record is one appended line.
void appendLine(const std::string& path, const std::string& line);
void appendCounters(const std::string& path, const std::string& kernel, const Counters& counters);
void appendSyncInstruction(const std::string& path, const std::string& kernel, int index, int line,
                           const std::string& text);

} // namespace gpusim
