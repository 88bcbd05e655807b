#include "support/Options.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <fstream>

namespace gpusim {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Options, arch, devices, sms, seed, maxInstructions,
                                                blocks, allow, dropSync, driverVersion, memoryPools,
                                                verbose, syncListFile, countersFile, faultFile)

const Architecture& Options::architecture() const {
  const auto* found = std::ranges::find(architectures, arch, &Architecture::name);
  if (found == architectures.end()) throw std::invalid_argument("unknown architecture " + arch);
  return *found;
}

bool Options::allows(Exemption exemption) const {
  return std::ranges::find(allow, exemptionNames[static_cast<int>(exemption)]) != allow.end();
}

std::string toJson(const Options& options) { return nlohmann::json(options).dump(); }

Options optionsFromJson(const std::string& text) {
  return nlohmann::json::parse(text).get<Options>();
}

void appendLine(const std::string& path, const std::string& line) {
  std::ofstream(path, std::ios::app) << line + '\n';
}

void appendCounters(const std::string& path, const std::string& kernel, const Counters& counters) {
  const nlohmann::json record{{"kernel", kernel},
                              {"blocks", counters.blocks},
                              {"instructions", counters.instructions},
                              {"bank_conflicts", counters.bankConflicts},
                              {"global_bytes_read", counters.globalBytesRead},
                              {"global_bytes_written", counters.globalBytesWritten},
                              {"opcodes", counters.opcodes}};
  appendLine(path, record.dump());
}

void appendSyncInstruction(const std::string& path, const std::string& kernel, int index, int line,
                           const std::string& text) {
  const nlohmann::json record{{"kernel", kernel}, {"index", index}, {"line", line}, {"text", text}};
  appendLine(path, record.dump());
}

} // namespace gpusim
