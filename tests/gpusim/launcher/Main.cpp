// gpusim: runs a command with the stand-in driver first on its library path, and fails if any
// process of that command saw a kernel break a rule.

#include "support/Options.h"

#include <CLI/CLI.hpp>

#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

namespace fs = std::filesystem;
using namespace gpusim;

namespace {

constexpr int usageStatus = 2;
constexpr int notFoundStatus = 127;
constexpr int signalStatusBase = 128;

void declareOptions(CLI::App& app, Options& options) {
  std::vector<std::string> names;
  names.reserve(architectures.size());
  for (const Architecture& architecture : architectures) names.emplace_back(architecture.name);
  const std::vector<std::string> exemptions(exemptionNames.begin(), exemptionNames.end());

  app.option_defaults()->always_capture_default();
  app.add_option("--arch", options.arch, "The GPU to simulate")->check(CLI::IsMember(names));
  app.add_option("--devices", options.devices, "Number of GPUs")->check(CLI::Range(0, 8));
  app.add_option("--sms", options.sms, "Multiprocessors on each GPU")->check(CLI::Range(1, 256));
  app.add_option("--driver-version", options.driverVersion, "As cuDriverGetVersion reports it");
  app.add_flag("!--no-memory-pools", options.memoryPools, "Reject stream-ordered allocation");
  app.add_option("--seed", options.seed, "Picks the order of warps and of asynchronous work");
  app.add_option("--max-instructions", options.maxInstructions,
                 "Report a block that runs longer than this as a deadlock");
  app.option_defaults()->always_capture_default(false);
  app.add_option("--blocks", options.blocks,
                 "Execute only these blocks of each launch (linear indices; -1 is the last)")
      ->delimiter(',')
      ->allow_extra_args(false);
  app.add_option("--allow", options.allow, "Rules to waive")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::IsMember(exemptions));
  app.add_option("--counters", options.countersFile, "Write a line of JSON for each launch here");
  app.add_option("--list-sync", options.syncListFile,
                 "Write a line of JSON for each wait, fence and barrier of each module here");
  app.add_option("--drop-sync", options.dropSync,
                 "Delete the wait, fence or barrier with this index from each module")
      ->check(CLI::NonNegativeNumber);
  app.add_flag("--verbose", options.verbose, "Say why the driver refuses a call");
}

/// Empties an output file and returns a path that survives a change of directory.
std::string startOutput(const std::string& path) {
  if (path.empty()) return path;
  if (!std::ofstream(path)) throw std::runtime_error("cannot write " + path);
  return fs::absolute(path);
}

std::string makeFaultFile() {
  std::string path = fs::temp_directory_path() / "gpusim-XXXXXX";
  const int descriptor = mkstemp(path.data());
  if (descriptor < 0) throw std::runtime_error("cannot create " + path);
  close(descriptor);
  return path;
}

void putDriverOnLibraryPath() {
  const fs::path folder =
      (fs::read_symlink("/proc/self/exe").parent_path() / GPUSIM_DRIVER_FOLDER).lexically_normal();
  if (!fs::exists(folder / "libcuda.so.1"))
    throw std::runtime_error("no libcuda.so.1 in " + folder.string());
  std::string path = folder;
  if (const char* rest = std::getenv("LD_LIBRARY_PATH"); rest && *rest)
    path.append(":").append(rest);
  setenv("LD_LIBRARY_PATH", path.c_str(), 1);
}

int runCommand(std::vector<std::string>& command) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  const pid_t child = fork();
  if (child < 0) throw std::runtime_error("cannot start a process");
  if (child == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL); // A timeout that kills the launcher ends the command too.
    execvp(arguments[0], arguments.data());
    std::cerr << "gpusim: cannot run " << command[0] << ": " << std::strerror(errno) << '\n';
    _exit(notFoundStatus);
  }
  int status = 0;
  waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : signalStatusBase + WTERMSIG(status);
}

} // namespace

int main(int argc, char** argv) try {
  Options options;
  std::vector<std::string> command;
  CLI::App app("Run a program that uses CUDA's driver API against a strict, simulated GPU.");
  declareOptions(app, options);
  // The command is split off here because CLI11 would reinterpret words such as "[a,b]".
  char** separator = std::find(argv, argv + argc, std::string_view("--"));
  if (separator != argv + argc) command.assign(separator + 1, argv + argc);
  app.footer("The command follows the options: gpusim --arch sm_90 -- COMMAND [ARGUMENT...]");
  try {
    app.parse(static_cast<int>(separator - argv), argv);
    if (command.empty()) throw CLI::RequiredError("A command after --");
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : usageStatus;
  }

  putDriverOnLibraryPath();
  options.countersFile = startOutput(options.countersFile);
  options.syncListFile = startOutput(options.syncListFile);
  options.faultFile = makeFaultFile();
  setenv(optionsVariable, toJson(options).c_str(), 1);
  const int status = runCommand(command);

  // The command may have swallowed both the error code and its own standard error.
  std::string firstFault;
  std::getline(std::ifstream(options.faultFile), firstFault);
  fs::remove(options.faultFile);
  if (firstFault.empty()) return status;
  std::cerr << "gpusim: a kernel broke a rule. The first report began:\n" << firstFault << '\n';
  return status == 0 ? 1 : status;
} catch (const std::exception& error) {
  std::cerr << "gpusim: " << error.what() << '\n';
  return usageStatus;
}
