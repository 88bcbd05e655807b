#include "cli/Commands.h"

#include "cli/Support.h"
#include "reference/DeviceTensors.h"
#include "reference/Reference.h"
#include "reference/Safetensors.h"
#include "support/StringUtils.h"

#include <algorithm>
#include <chrono>
#include <iomanip>
#include <iostream>

namespace attnc::cli {
namespace {

constexpr double kRunWarmSeconds = 0.2;
constexpr double kMaxBenchSeconds = 3600;

Direction getDirection(const Options& options) {
  return options.backward ? Direction::Backward : Direction::Forward;
}

struct Measurement {
  std::string_view kernelSource; ///< "compiled", "disk", "bundle", "memory" or "none".
  double firstCallSeconds = 0;
  double warmSeconds = 0;    ///< Median duration of a warm call.
  double flopsPerSecond = 0; ///< Throughput of a warm call.
};

/// Times the first call, then warm calls for about `warmBudgetSeconds`. Stores the results in
/// `workload`. Direction::Backward requires a preceding forward call.
Measurement measureCalls(const Workload& workload, DeviceTensors& tensors, Direction direction,
                         double warmBudgetSeconds) {
  const auto timeCalls = [&](int callCount) {
    const auto start = std::chrono::steady_clock::now();
    for (int call = 0; call < callCount; ++call) {
      if (direction == Direction::Forward)
        forward(workload.spec, tensors.args());
      else
        backward(workload.spec, tensors.backwardArgs());
    }
    tensors.wait();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  };

  Measurement result;
  const Stats before = stats();
  result.firstCallSeconds = timeCalls(1);
  const Stats after = stats();
  result.kernelSource = after.compiles > before.compiles       ? "compiled"
                        : after.diskHits > before.diskHits     ? "disk"
                        : after.bundleHits > before.bundleHits ? "bundle"
                        : after.launches > before.launches     ? "memory"
                                                               : "none";
  tensors.copyResultsToHost();

  // Batches of about 5 ms amortize the cost of GPU synchronization.
  std::vector<double> samples{timeCalls(1)};
  const int callsPerBatch = static_cast<int>(std::clamp(5e-3 / samples[0], 1.0, 1000.0));
  double elapsedSeconds = samples[0];
  while (elapsedSeconds < warmBudgetSeconds)
    elapsedSeconds +=
        samples.emplace_back(timeCalls(callsPerBatch) / callsPerBatch) * callsPerBatch;
  std::ranges::sort(samples);
  result.warmSeconds = samples[(samples.size() - 1) / 2];
  // The backward has five matmuls; the forward has two.
  const double flopsMultiplier = direction == Direction::Forward ? 1 : 2.5;
  result.flopsPerSecond = flopsMultiplier * countForwardFlops(workload) / result.warmSeconds;
  return result;
}

std::string formatFirstCall(const Measurement& measurement) {
  const std::map<std::string_view, std::string_view> sourceDescriptions{
      {"compiled", "compiled"},
      {"disk", "from the disk cache"},
      {"bundle", "from a bundle"},
      {"memory", "already loaded"},
      {"none", "no kernel needed"}};
  return concat(formatDuration(measurement.firstCallSeconds), " (",
                sourceDescriptions.at(measurement.kernelSource), ")");
}

std::string formatAccuracy(const Accuracy& accuracy) {
  std::string text = concat(std::scientific, std::setprecision(1), accuracy.error,
                            " against float64, tolerance ", accuracy.tolerance);
  if (accuracy.checkedRowCount < accuracy.rowCount)
    text += concat(", on ", accuracy.checkedRowCount, " of ", accuracy.rowCount, " rows");
  return text + (accuracy.passed() ? ": passed" : ": FAILED");
}

Json toJson(const Measurement& measurement) {
  return {{"kernel", measurement.kernelSource},
          {"first_call_ms", measurement.firstCallSeconds * 1e3},
          {"warm_ms", measurement.warmSeconds * 1e3},
          {"gflops", measurement.flopsPerSecond / 1e9}};
}

Json toJson(const Accuracy& accuracy) {
  return {{"passed", accuracy.passed()},
          {"error", accuracy.error},
          {"tolerance", accuracy.tolerance},
          {"rows_checked", accuracy.checkedRowCount},
          {"rows", accuracy.rowCount}};
}

Json buildReport(const std::string& path, const Workload& workload, const Device& device,
                 const Measurement& measurement) {
  Json report{{"spec", path},
              {"device", device.name},
              {"dtype", nameOf(*workload.spec.dtype)},
              {"shapes",
               {{"q", workload.q.shape()}, {"k", workload.k.shape()}, {"v", workload.v.shape()}}}};
  if (workload.spec.dropout > 0) report["seed"] = workload.randomState.seed;
  report.update(toJson(measurement));
  return report;
}

void checkRunOutput(const Options& options) {
  checkOutputPath(options.output);
  for (const std::string& input : {options.spec, options.inputs, options.bundle})
    checkOutputIsNotInput(options.output, input);
  const char* bundlePaths = std::getenv("ATTNC_BUNDLE");
  std::istringstream bundles(bundlePaths ? bundlePaths : "");
  for (std::string bundle; std::getline(bundles, bundle, ':');)
    checkOutputIsNotInput(options.output, bundle);
}

} // namespace

ExitStatus runCommand(const Options& options) {
  const Spec spec = loadSpec(options.spec, options);
  const Device device = selectDevice(options.device, spec);
  if (!options.output.empty()) checkRunOutput(options);
  Workload workload = loadWorkload(spec, options);
  DeviceTensors tensors(workload, device.handle);
  const Measurement measurement =
      measureCalls(workload, tensors, Direction::Forward, kRunWarmSeconds);
  const Measurement backwardMeasurement =
      workload.dOut ? measureCalls(workload, tensors, Direction::Backward, kRunWarmSeconds)
                    : Measurement{};
  if (!options.output.empty()) writeSafetensors(options.output, workload.results());
  const Accuracy accuracy = options.check ? checkAgainstReference(workload) : Accuracy{};
  const std::vector<Accuracy> gradients =
      options.check && workload.dOut ? checkGradients(workload) : std::vector<Accuracy>();
  const bool passed = accuracy.passed() && std::ranges::all_of(gradients, &Accuracy::passed);

  if (options.json) {
    Json report = buildReport(options.spec, workload, device, measurement);
    if (workload.dOut) report["backward"] = toJson(backwardMeasurement);
    if (options.check) {
      report["check"] = toJson(accuracy);
      report["check"]["passed"] = passed;
    }
    for (size_t index = 0; index < gradients.size(); ++index)
      report["check"][workload.gradientNames[index]] = toJson(gradients[index]);
    if (!options.output.empty()) report["output"] = options.output;
    printJson(report);
  } else {
    printLine("device", concat(device.name, " (", device.getDescription(), ")"));
    printLine("inputs",
              concat(options.inputs.empty() ? "random " : "", nameOf(*spec.dtype), ", q (",
                     joined(workload.q.shape()), "), k (", joined(workload.k.shape()), "), v (",
                     joined(workload.v.shape()), ")",
                     workload.mask ? ", mask (" + joined(workload.mask->shape()) + ")" : ""));
    if (spec.dropout > 0)
      printLine("dropout", concat(spec.dropout, ", seed ", workload.randomState.seed));
    printLine("first call", formatFirstCall(measurement));
    printLine("warm call", concat(formatDuration(measurement.warmSeconds), ", ",
                                  formatThroughput(measurement.flopsPerSecond)));
    if (workload.dOut)
      printLine("backward", concat(formatDuration(backwardMeasurement.warmSeconds), ", ",
                                   formatThroughput(backwardMeasurement.flopsPerSecond),
                                   "; first call ", formatFirstCall(backwardMeasurement)));
    if (options.check) printLine("error", formatAccuracy(accuracy));
    for (size_t index = 0; index < gradients.size(); ++index)
      printLine(workload.gradientNames[index], formatAccuracy(gradients[index]));
    if (!options.output.empty()) printLine("output", options.output);
  }
  return passed ? kSuccess : kFailure;
}

ExitStatus emitCommand(const Options& options) {
  const std::string text =
      emit(Spec::load(options.spec), options.target, options.stage, getDirection(options));
  std::cout << text << (text.ends_with('\n') ? "" : "\n");
  return kSuccess;
}

ExitStatus benchCommand(const Options& options) {
  if (!(options.seconds >= 0 && options.seconds <= kMaxBenchSeconds))
    fail<InputError>("--seconds is ", options.seconds, ", but must be from 0 to ",
                     kMaxBenchSeconds);
  // Validate every spec first, so that an invalid one fails before any timing starts.
  std::vector<std::pair<Spec, Device>> jobs;
  size_t specColumnWidth = std::string_view("spec").size();
  for (const std::string& path : options.specs) {
    const Spec spec = loadSpec(path, options);
    jobs.emplace_back(spec, selectDevice(options.device, spec));
    specColumnWidth = std::max(specColumnWidth, path.size());
  }
  const auto printRow = [&](const std::array<std::string, 5>& cells) {
    if (options.json) return;
    std::cout << std::left << std::setw(specColumnWidth + 2) << cells[0] << std::setw(8) << cells[1]
              << std::setw(11) << cells[2] << std::setw(15) << cells[3] << cells[4] << '\n'
              << std::flush;
  };

  printRow({"spec", "device", "warm call", "speed", "first call"});
  Json reports = Json::array();
  for (size_t index = 0; index < jobs.size(); ++index) {
    const auto& [spec, device] = jobs[index];
    Workload workload = loadWorkload(spec, options);
    DeviceTensors tensors(workload, device.handle);
    if (options.backward) forward(workload.spec, tensors.args());
    tensors.wait();
    const Measurement measurement =
        measureCalls(workload, tensors, getDirection(options), options.seconds);
    reports.push_back(buildReport(options.specs[index], workload, device, measurement));
    printRow({options.specs[index], device.name, formatDuration(measurement.warmSeconds),
              formatThroughput(measurement.flopsPerSecond), formatFirstCall(measurement)});
  }
  if (options.json) printJson(reports);
  return kSuccess;
}

} // namespace attnc::cli
