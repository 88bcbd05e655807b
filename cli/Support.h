// Input loading and output formatting shared by the subcommands.
#pragma once

#include "cli/Commands.h"
#include "reference/Workload.h"
#include "support/FileUtils.h"
#include "support/Json.h"

namespace attnc::cli {

struct Device {
  std::string name; ///< "cpu" or "cuda:N".
  DLDevice handle;

  std::string getDescription() const;
};

Device selectDevice(const std::string& option, const Spec& spec);
Spec loadSpec(const std::string& path, const Options& options);
Workload loadWorkload(const Spec& spec, const Options& options);

std::string formatThreeDigits(double value);
std::string formatDuration(double seconds);
std::string formatThroughput(double flops);

void printJson(const Json& report);
void printLine(std::string_view label, const std::string& text);

} // namespace attnc::cli
