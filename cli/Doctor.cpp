// `attnc doctor`: reports the system configuration and runs a self-test on each GPU.

#include "cli/Support.h"
#include "reference/DeviceTensors.h"
#include "reference/Reference.h"
#include "support/StringUtils.h"

#include <iomanip>

namespace attnc::cli {
namespace {

/// q_len selects the long-sequence schedules and is not a multiple of any tile size.
constexpr std::string_view kSelfTestSpec =
    R"({"dtype": "bf16", "batch": 1, "heads": 2, "head_dim": 64, "q_len": 300, "causal": true})";

/// Runs a forward and a backward, and compares them with the float64 reference on the CPU. Returns
/// an error message, or an empty string on success.
std::string runSelfTest(int gpu) try {
  Workload workload = Workload::random(Spec::parse(kSelfTestSpec).withSampleShape());
  workload.addRandomBackward();
  DeviceTensors tensors(workload, {kDLCUDA, gpu});
  forward(workload.spec, tensors.args());
  backward(workload.spec, tensors.backwardArgs());
  tensors.copyResultsToHost();

  std::vector<Accuracy> accuracies = checkGradients(workload);
  std::vector<std::string> names = workload.gradientNames;
  accuracies.insert(accuracies.begin(), checkAgainstReference(workload));
  names.insert(names.begin(), "out");
  for (size_t index = 0; index < accuracies.size(); ++index)
    if (!accuracies[index].passed())
      return concat(names[index], " differs from the CPU's result by ", std::setprecision(2),
                    accuracies[index].error, "; the tolerance is ", accuracies[index].tolerance);
  return {};
} catch (const std::runtime_error& error) {
  return error.what();
}

} // namespace

ExitStatus doctorCommand(const Options& options) {
  const SystemInfo info = systemInfo();
  std::vector<std::string> failures;
  failures.reserve(info.gpus.size());
  for (int gpu = 0; gpu < std::ssize(info.gpus); ++gpu) failures.push_back(runSelfTest(gpu));

  const auto toJsonOrNull = [](const std::string& text) {
    return text.empty() ? Json() : Json(text);
  };
  if (options.json) {
    Json gpus = Json::array();
    for (size_t index = 0; index < info.gpus.size(); ++index) {
      const SystemInfo::Gpu& gpu = info.gpus[index];
      gpus.push_back({{"name", gpu.name},
                      {"target", gpu.target},
                      {"multiprocessors", gpu.multiprocessors},
                      {"problem", toJsonOrNull(failures[index])}});
    }
    printJson({{"version", version()},
               {"build", info.buildId},
               {"cpu", {{"level", cpuLevel()}, {"threads", threads()}}},
               {"cache",
                {{"directory", toJsonOrNull(info.cacheDirectory)},
                 {"problem", toJsonOrNull(info.cacheProblem)}}},
               {"nvrtc",
                {{"version", toJsonOrNull(info.nvrtcVersion)},
                 {"path", toJsonOrNull(info.nvrtcPath)},
                 {"problem", toJsonOrNull(info.nvrtcProblem)}}},
               {"driver",
                {{"cuda_version", toJsonOrNull(info.driverVersion)},
                 {"problem", toJsonOrNull(info.driverProblem)}}},
               {"gpus", gpus}});
  } else {
    const auto errorOrText = [](const std::string& errorMessage, const std::string& text) {
      return errorMessage.empty() ? text : errorMessage;
    };
    printLine("attnc", concat(version(), " (build ", info.buildId.substr(0, 12), ")"));
    printLine("cpu", concat(cpuLevel(), ", ", threads(), " threads"));
    printLine("cache", errorOrText(info.cacheProblem, info.cacheDirectory));
    printLine("nvrtc", errorOrText(info.nvrtcProblem, info.nvrtcVersion + ", " + info.nvrtcPath));
    printLine("driver", errorOrText(info.driverProblem, "for CUDA " + info.driverVersion));
    for (size_t index = 0; index < info.gpus.size(); ++index) {
      const SystemInfo::Gpu& gpu = info.gpus[index];
      printLine(concat("cuda:", index),
                concat(gpu.name, ", ", gpu.target, ", ", gpu.multiprocessors, " multiprocessors; ",
                       failures[index].empty() ? "forward and backward passed"
                                               : "FAILED: " + failures[index]));
    }
  }
  // A missing GPU is not a failure, but a GPU without a usable NVRTC is.
  const bool canCompile = info.gpus.empty() || info.nvrtcProblem.empty();
  return canCompile && std::ranges::all_of(failures, &std::string::empty) ? kSuccess : kFailure;
}

} // namespace attnc::cli
