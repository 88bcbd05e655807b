#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace attnc::cli {

enum ExitStatus { kSuccess = 0, kFailure = 1, kBadInput = 2 };

/// The parsed command line. An empty string means that the option was omitted.
struct Options {
  std::string spec;
  std::vector<std::string> specs;
  std::string inputs;
  std::string output;
  std::string bundle;
  std::string device;
  std::string target;
  std::string stage;
  std::vector<std::string> targets;
  std::vector<std::string> records;
  std::optional<double> budget;
  std::optional<int64_t> limitMiB;
  double seconds = 1;
  bool backward = false;
  bool check = false;
  bool json = false;
};

ExitStatus runCommand(const Options& options);
ExitStatus emitCommand(const Options& options);
ExitStatus benchCommand(const Options& options);
ExitStatus doctorCommand(const Options& options);
ExitStatus tuneCommand(const Options& options);
ExitStatus buildCommand(const Options& options);
ExitStatus cacheListCommand(const Options& options);
ExitStatus cacheVerifyCommand(const Options& options);
ExitStatus cachePruneCommand(const Options& options);

} // namespace attnc::cli
