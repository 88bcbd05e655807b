// Fits the GPU cost model to the candidate timings in tuning records, and rewrites its constants.
//
//     attnc-fit-cost-model schedule/CostParameters.h RECORDS...

#include "autotune/CostModelFit.h"
#include "support/Errors.h"
#include "support/FileUtils.h"
#include "support/StringUtils.h"

#include <iomanip>
#include <iostream>
#include <regex>

namespace attnc {
namespace {

constexpr int64_t kMaxFileBytes = 256 << 20;

/// A file is one record, or the list that bench/gpu_tuning.py writes.
std::vector<TimedProblem> readTimings(std::span<char*> paths) {
  std::vector<TimedProblem> problems;
  for (const char* path : paths)
    for (const std::filesystem::path& file : listJsonFiles(path)) {
      const Json contents = Json::parse(readWholeFile(file, kMaxFileBytes));
      for (const Json& entry : contents.is_array() ? contents : Json::array({contents})) {
        const Json& record = contents.is_array() ? entry.at("record") : entry;
        if (record.is_null()) continue;
        TimedProblem timed = parseTimedProblem(record);
        if (timed.problem.target.isCuda() && timed.timings.size() > 1)
          problems.push_back(std::move(timed));
      }
    }
  if (problems.empty()) throw InputError("no record has timings of two schedules on a GPU");
  return problems;
}

void printQuality(const char* label, const FitQuality& quality) {
  std::cout << std::fixed << std::setprecision(3) << label << ": RMS error of log time ratios "
            << quality.rmsLogError << "; the model's best schedule takes " << quality.meanSlowdown
            << " times the fastest one's time, and at most " << quality.maxSlowdown << '\n';
}

void rewriteHeader(const std::filesystem::path& path, const CostParameters& costs) {
  std::string text = readWholeFile(path, kMaxFileBytes);
  for (const auto& [name, member] : kFittedParameters) {
    const std::regex definition(concat("double ", name, " = [^;]+;"));
    if (!std::regex_search(text, definition))
      fail<InputError>(path.string(), " does not define ", name);
    text = std::regex_replace(
        text, definition, concat("double ", name, " = ", std::setprecision(4), costs.*member, ";"));
  }
  writeAtomically(path, {text});
}

} // namespace
} // namespace attnc

int main(int argc, char** argv) try {
  using namespace attnc;
  if (argc < 3) throw InputError("expected the path of CostParameters.h, then tuning records");
  const std::vector<TimedProblem> problems = readTimings(std::span(argv, argc).subspan(2));
  const CostParameters fitted = fitCostParameters(problems);
  std::cout << problems.size() << " problems\n";
  printQuality("before", evaluateFit(problems, {}));
  printQuality("after", evaluateFit(problems, fitted));
  rewriteHeader(argv[1], fitted);
  return 0;
} catch (const std::exception& error) {
  std::cerr << "attnc-fit-cost-model: " << error.what() << '\n';
  return 1;
}
