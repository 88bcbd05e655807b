// The subcommands tune, build and cache.
#include "cli/Support.h"
#include "reference/DeviceTensors.h"
#include "support/StringUtils.h"

#include <attnc/deploy.hpp>
#include <unistd.h>

#include <chrono>
#include <csignal>
#include <iomanip>
#include <iostream>

namespace attnc::cli {
namespace {

using Table = std::vector<std::vector<std::string>>;

void printTable(const Table& rows) {
  std::vector<size_t> widths(rows.front().size());
  for (const auto& row : rows)
    for (size_t column = 0; column + 1 < row.size(); ++column)
      widths[column] = std::max(widths[column], row[column].size() + 2);
  for (const auto& row : rows) {
    for (size_t column = 0; column < row.size(); ++column)
      std::cout << std::left << std::setw(widths[column]) << row[column];
    std::cout << '\n';
  }
}

/// Reports progress on standard error. On a terminal, the line is overwritten; otherwise a new line
/// is printed at most every 5 seconds.
class ProgressLine {
public:
  ProgressLine() = default;
  ProgressLine(const ProgressLine&) = delete;
  ProgressLine& operator=(const ProgressLine&) = delete;
  ~ProgressLine() {
    if (isTerminal_) std::cerr << "\r\033[K";
  }

  void show(const std::string& text) {
    const auto now = std::chrono::steady_clock::now();
    if (isTerminal_) {
      std::cerr << "\r\033[K\033[?7l" << text << "\033[?7h"; // Disables line wrapping.
    } else if (now >= nextLogTime_) {
      std::cerr << text << '\n';
      nextLogTime_ = now + std::chrono::seconds(5);
    }
  }

private:
  bool isTerminal_ = isatty(STDERR_FILENO);
  std::chrono::steady_clock::time_point nextLogTime_;
};

volatile std::sig_atomic_t interrupted = 0;

/// The first SIGINT sets `interrupted`; a second terminates the process.
void installInterruptHandler() {
  struct sigaction action{};
  action.sa_handler = [](int) { interrupted = 1; };
  action.sa_flags = SA_RESETHAND | SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
}

std::vector<std::string> listSpecFiles(const Options& options) {
  std::vector<std::string> paths;
  for (const std::string& argument : options.specs) {
    const std::vector<std::filesystem::path> files = listJsonFiles(argument);
    if (files.empty()) fail<InputError>("the directory ", argument, " has no .json files");
    paths.insert(paths.end(), files.begin(), files.end());
  }
  return paths;
}

std::vector<Tuned> tuneSpec(const std::string& path, const Spec& spec, const Device& device,
                            const Options& options, double seconds) {
  ProgressLine line;
  TuneOptions request{
      .device = device.name, .backward = options.backward, .budgetSeconds = seconds};
  request.progress = [&](const Tuned& tuned) {
    line.show(concat(path, ", ", tuned.kernel, ": ", tuned.tried, " of ", tuned.candidates,
                     " schedules, best ", formatDuration(tuned.bestSeconds), ", default ",
                     formatDuration(tuned.defaultSeconds)));
    return !interrupted;
  };
  if (options.inputs.empty()) return tune(spec, request);
  Options forwardOnly = options;
  forwardOnly.backward = false;
  Workload workload = loadWorkload(spec, forwardOnly);
  const DeviceTensors tensors(workload, {kDLCPU, 0});
  ForwardArgs inputs = tensors.args();
  inputs.statistics = nullptr;
  request.inputs = &inputs;
  return tune(spec, request);
}

std::string formatByteCount(int64_t bytes) {
  return bytes >= 1 << 20 ? formatThreeDigits(bytes / 0x1p20) + " MiB"
                          : formatThreeDigits(bytes / 0x1p10) + " KiB";
}

void printEntries(const std::vector<CacheEntry>& entries, const Options& options,
                  std::string_view summarySuffix) {
  Json reports = Json::array();
  Table table{{"entry", "size", "last used", "kernel"}};
  int64_t totalBytes = 0;
  for (const CacheEntry& entry : entries) {
    reports.push_back({{"path", entry.path},
                       {"bytes", entry.bytes},
                       {"last_used", entry.lastUsed},
                       {"kernel", entry.kernel},
                       {"current", entry.current},
                       {"problem", entry.problem.empty() ? Json() : Json(entry.problem)}});
    const time_t lastUsed = entry.lastUsed;
    table.push_back({std::filesystem::path(entry.path).filename().string().substr(0, 12),
                     formatByteCount(entry.bytes),
                     concat(std::put_time(std::localtime(&lastUsed), "%F %R")),
                     !entry.problem.empty() ? "ignored: " + entry.problem
                     : entry.current        ? entry.kernel
                                            : entry.kernel + " (another build's)"});
    totalBytes += entry.bytes;
  }
  if (options.json) return printJson(reports);
  if (!entries.empty()) printTable(table);
  std::cout << entries.size() << (entries.size() == 1 ? " entry" : " entries") << summarySuffix
            << ", " << formatByteCount(totalBytes) << '\n';
}

} // namespace

ExitStatus tuneCommand(const Options& options) {
  // Validate every spec first, so that an invalid one fails before any timing starts.
  std::vector<std::tuple<std::string, Spec, Device>> jobs;
  for (const std::string& path : listSpecFiles(options)) {
    const Spec spec = loadSpec(path, options);
    jobs.emplace_back(path, spec, selectDevice(options.device, spec));
    if ((spec.mask || !spec.tensors.empty()) && options.inputs.empty())
      std::cerr << "attnc: note: " << path
                << " is tuned with sample values in its mask and tensors. Use --inputs to provide "
                   "yours\n";
  }

  installInterruptHandler();
  Json reports = Json::array();
  Table table{{"spec", "kernel", "default", "best", "speed-up", "tried", "best schedule"}};
  std::string recordDirectory;
  for (const auto& [path, spec, device] : jobs) {
    if (interrupted) break;
    const double seconds =
        options.budget ? *options.budget / jobs.size() : TuneOptions().budgetSeconds;
    for (const Tuned& tuned : tuneSpec(path, spec, device, options, seconds)) {
      reports.push_back({{"spec", path},
                         {"device", device.name},
                         {"kernel", tuned.kernel},
                         {"default_schedule", tuned.defaultSchedule},
                         {"default_ms", tuned.defaultSeconds * 1e3},
                         {"best_schedule", tuned.bestSchedule},
                         {"best_ms", tuned.bestSeconds * 1e3},
                         {"candidates", tuned.candidates},
                         {"tried", tuned.tried},
                         {"rejected", tuned.rejected},
                         {"record", tuned.record.empty() ? Json() : Json(tuned.record)}});
      table.push_back(
          {path, tuned.kernel, formatDuration(tuned.defaultSeconds),
           formatDuration(tuned.bestSeconds),
           formatThreeDigits(tuned.defaultSeconds / tuned.bestSeconds),
           concat(tuned.tried, " of ", tuned.candidates,
                  tuned.rejected ? concat(", ", tuned.rejected, " rejected") : ""),
           tuned.bestSchedule + (tuned.bestSchedule == tuned.defaultSchedule ? " (default)" : "")});
      if (!tuned.record.empty())
        recordDirectory = std::filesystem::path(tuned.record).parent_path();
    }
  }
  if (options.json) {
    printJson(reports);
  } else {
    printTable(table);
    std::cout << (recordDirectory.empty() ? "Nothing was recorded"
                                          : "Recorded in " + recordDirectory)
              << '\n';
  }
  // A shell aborts an enclosing loop only if the command is terminated by SIGINT.
  if (interrupted && std::cout.flush()) std::raise(SIGINT);
  return kSuccess;
}

ExitStatus buildCommand(const Options& options) {
  std::vector<Spec> specs;
  for (const std::string& path : listSpecFiles(options)) {
    checkOutputIsNotInput(options.output, path);
    specs.push_back(Spec::load(path));
  }
  const BuildSummary summary = [&] {
    ProgressLine line;
    const auto progress = [&](int done, int total) {
      line.show(concat(done, " of ", total, " kernels"));
    };
    return buildBundle(specs, {options.targets, options.backward, options.records, progress},
                       options.output);
  }();

  if (options.json) {
    Json kernels = Json::object();
    for (const auto& [target, count] : summary.kernels) kernels[target] = count;
    printJson({{"output", options.output},
               {"bytes", summary.bytes},
               {"kernels", kernels},
               {"records", summary.records}});
    return kSuccess;
  }
  Table table;
  for (const auto& [target, count] : summary.kernels)
    table.push_back({target, concat(count, " kernels")});
  if (!options.records.empty()) table.push_back({"records", concat(summary.records, " applied")});
  table.push_back({"output", concat(options.output, ", ", formatByteCount(summary.bytes))});
  printTable(table);
  return kSuccess;
}

ExitStatus cacheListCommand(const Options& options) {
  printEntries(cacheEntries(), options, "");
  return kSuccess;
}

ExitStatus cacheVerifyCommand(const Options& options) {
  std::vector<CacheEntry> entries = cacheEntries();
  const size_t validCount =
      std::erase_if(entries, [](const CacheEntry& entry) { return entry.problem.empty(); });
  printEntries(entries, options, concat(" of ", validCount + entries.size(), " with a problem"));
  return entries.empty() ? kSuccess : kFailure;
}

ExitStatus cachePruneCommand(const Options& options) {
  printEntries(pruneCache(options.limitMiB ? std::optional(*options.limitMiB << 20) : std::nullopt),
               options, " removed");
  return kSuccess;
}

} // namespace attnc::cli
