#include "cli/Support.h"

#include "support/StringUtils.h"

#include <iomanip>
#include <iostream>

namespace attnc::cli {

std::string Device::getDescription() const {
  if (handle.device_type == kDLCPU) return concat(cpuLevel(), ", ", threads(), " threads");
  const SystemInfo::Gpu gpu = systemInfo().gpus.at(handle.device_id);
  return concat(gpu.name, ", ", gpu.target);
}

Device selectDevice(const std::string& option, const Spec& spec) {
  std::string name = toLowerCase(option);
  if (name.empty()) name = supports(spec, "cuda") ? "cuda" : "cpu";
  if (name == "cuda") name = "cuda:0";
  const std::string ordinal = name.starts_with("cuda:") ? name.substr(name.find(':') + 1) : "";
  const bool isGpu = !ordinal.empty() && ordinal.size() <= 4 &&
                     ordinal.find_first_not_of("0123456789") == std::string::npos;
  if (!isGpu && name != "cpu")
    fail<InputError>("--device is \"", excerpt(option), "\", but must be cpu, cuda or cuda:N");
  if (const Support support = supports(spec, name); !support)
    fail<InputError>("cannot run on device ", name, ": ", support.reason);
  return {name, isGpu ? DLDevice{kDLCUDA, std::stoi(ordinal)} : DLDevice{kDLCPU, 0}};
}

Spec loadSpec(const std::string& path, const Options& options) {
  Spec spec = Spec::load(path);
  // With --inputs, the tensors' lengths, not the sample lengths, decide whether `align` is
  // required.
  if (!options.inputs.empty()) spec.qLen = spec.kvLen = std::nullopt;
  return spec;
}

Workload loadWorkload(const Spec& spec, const Options& options) {
  std::vector<std::string> notes;
  Workload workload =
      options.inputs.empty() ? Workload::random(spec) : Workload::load(spec, options.inputs, notes);
  for (const std::string& note : notes) std::cerr << "attnc: note: " << note << '\n';
  if (options.backward && !workload.dOut) workload.addRandomBackward();
  return workload;
}

std::string formatThreeDigits(double value) {
  const int decimals = value >= 100 ? 0 : value >= 10 ? 1 : 2;
  return concat(std::fixed, std::setprecision(decimals), value);
}

std::string formatDuration(double seconds) {
  if (seconds >= 1) return formatThreeDigits(seconds) + " s";
  return seconds >= 1e-3 ? formatThreeDigits(seconds * 1e3) + " ms"
                         : formatThreeDigits(seconds * 1e6) + " us";
}

std::string formatThroughput(double flops) {
  return flops >= 1e12 ? formatThreeDigits(flops / 1e12) + " TFLOP/s"
                       : formatThreeDigits(flops / 1e9) + " GFLOP/s";
}

void printJson(const Json& report) {
  std::cout << report.dump(2, ' ', false, Json::error_handler_t::replace) << '\n';
}

void printLine(std::string_view label, const std::string& text) {
  std::cout << std::left << std::setw(12) << label << text << '\n';
}

} // namespace attnc::cli
