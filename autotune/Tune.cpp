// The tuner's entry points: tune(), and the first-call hook of ATTNC_AUTOTUNE.
#include "autotune/Search.h"
#include "runtime/aot/SampleCalls.h"
#include "runtime/device/DeviceQuery.h"
#include "support/Environment.h"
#include "support/StringUtils.h"

#include <chrono>

namespace attnc {
namespace {

constexpr int64_t kMaxBudgetSeconds = 86'400;
constexpr int64_t kDefaultFirstCallSeconds = 10;

int chooseGpu(const Spec& spec, const TuneOptions& options) {
  const int inputGpu = options.inputs ? ValidatedInputs(spec, *options.inputs).q.gpu : -1;
  if (options.device.empty()) return options.inputs ? inputGpu : supports(spec, "cuda") ? 0 : -1;
  const std::optional<int> gpu = parseDevice(options.device);
  if (!gpu)
    fail<InputError>("device is \"", excerpt(options.device),
                     "\", but must be cpu, cuda or cuda:N");
  if (inputGpu >= 0 && inputGpu != gpu)
    fail<InputError>("device is ", options.device, ", but the inputs are on cuda:", inputGpu);
  return *gpu;
}

/// Requires a validated call. Its query and key offsets may be the same array, which makes `align`
/// optional, but CandidateRunner copies each tensor separately.
void setExplicitAlign(TuningProblem& tuningProblem) {
  if (tuningProblem.tensors.contains(std::string(kKeyOffsets)))
    tuningProblem.spec.align = tuningProblem.spec.align.value_or(Align::TopLeft);
}

std::vector<TuningProblem> makeTuningProblems(const Spec& spec, const TuneOptions& options) {
  const int gpu = chooseGpu(spec, options);
  TuningProblem tuningProblem{spec, options.inputs ? getSampleTensors(*options.inputs)
                                                   : makeSampleInputs(spec)};
  if (options.inputs) setExplicitAlign(tuningProblem);
  tuningProblem.gpu = gpu;
  tuningProblem.stream = options.inputs ? options.inputs->stream : nullptr;
  if (DeviceTimer::isCapturing(gpu, tuningProblem.stream))
    throw InputError("cannot tune while the stream is being captured");

  // Plan every problem now, so that an invalid one is rejected before any tuning starts.
  const Target target = gpu < 0 ? getHostTarget() : getGpuTarget(gpu);
  std::vector<TuningProblem> tuningProblems;
  const auto addProblemWithResults = [&](const std::vector<std::string>& results) {
    const size_t previousTensorCount = tuningProblem.tensors.size();
    addResults(spec, tuningProblem.tensors, results);
    planSample(spec, tuningProblem.tensors, target, tuningProblem.direction);
    if (tuningProblems.empty() || tuningProblem.tensors.size() > previousTensorCount)
      tuningProblems.push_back(tuningProblem);
  };
  addProblemWithResults({"out"});
  if (!options.backward || tuningProblem.tensors.at("k").shape.end()[-2] == 0)
    return tuningProblems;
  addProblemWithResults({"statistics"});
  tuningProblem.direction = Direction::Backward;
  tuningProblem.tensors.erase("lse");
  addProblemWithResults({"d_out", "d_q", "d_k", "d_v"});
  tuningProblem.label = ", all gradients";
  if (supports(spec, nameOf(target), Direction::Backward))
    addProblemWithResults(gradientNames(tuningProblem.tensors));
  return tuningProblems;
}

TuningProblem makeTuningProblem(const Spec& spec, const CallPlan& call, const CallArgs& args) {
  TuningProblem tuningProblem{.spec = spec,
                              .tensors = {},
                              .direction = call.problem.variant.backward ? Direction::Backward
                                                                         : Direction::Forward,
                              .gpu = call.gpu,
                              .randomInMemory = call.problem.variant.dropout == Dropout::InMemory};
  const auto copyArguments = [&](const auto* arguments) {
    tuningProblem.tensors = getSampleTensors(*arguments);
    tuningProblem.stream = arguments->stream;
  };
  if (tuningProblem.direction == Direction::Backward)
    copyArguments(std::get<const BackwardArgs*>(args));
  else
    copyArguments(std::get<const ForwardArgs*>(args));
  setExplicitAlign(tuningProblem);
  return tuningProblem;
}

void tuneFirstCall(Dispatcher& dispatcher, const Spec& spec, const CallPlan& call,
                   const CallArgs& args) {
  const int64_t seconds = getEnvironmentInteger("ATTNC_AUTOTUNE_SECONDS", 1, kMaxBudgetSeconds)
                              .value_or(kDefaultFirstCallSeconds);
  const TuningProblem tuningProblem = makeTuningProblem(spec, call, args);
  if (dispatcher.getTunedSchedule(call) || DeviceTimer::isCapturing(call.gpu, tuningProblem.stream))
    return;

  // Concurrent tuners would distort each other's timings.
  static std::mutex tuningMutex;
  const auto forkGuard = delayFork();
  const std::lock_guard lock(tuningMutex);
  dispatcher.refreshRecords();
  if (dispatcher.getTunedSchedule(call)) return;
  try {
    const Tuned tuned = search(dispatcher, tuningProblem, seconds);
    logEvent(concat("tuned the ", tuned.kernel, ": ", tuned.bestSchedule, ", in ", tuned.record));
  } catch (const SystemError& error) {
    static std::atomic_flag warned;
    if (!warned.test_and_set()) warn(concat("warning: ATTNC_AUTOTUNE: ", error.what()));
  }
}

[[maybe_unused]] const auto registered = firstCallTuner = tuneFirstCall;

} // namespace

std::vector<Tuned> tune(const Spec& spec, const TuneOptions& options) {
  if (!(options.budgetSeconds > 0 && options.budgetSeconds <= kMaxBudgetSeconds))
    fail<InputError>("the budget is ", options.budgetSeconds,
                     " seconds, but must be above 0 and at most ", kMaxBudgetSeconds);
  if (const std::string_view errorMessage = getDispatcher().getJitDisabledReason();
      !errorMessage.empty())
    fail<SystemError>("cannot tune: ", errorMessage);
  const std::vector<TuningProblem> tuningProblems = makeTuningProblems(spec, options);
  createTuningDirectory();
  getDispatcher().refreshRecords();

  using Seconds = std::chrono::duration<double>;
  const auto deadline = std::chrono::steady_clock::now() + Seconds(options.budgetSeconds);
  std::vector<Tuned> results;
  bool shouldContinue = true;
  for (const TuningProblem& tuningProblem : tuningProblems) {
    const Progress progress = [&](const Tuned& report) {
      return shouldContinue &= !options.progress || options.progress(report);
    };
    const Seconds problemBudget =
        (deadline - std::chrono::steady_clock::now()) / (tuningProblems.size() - results.size());
    results.push_back(search(getDispatcher(), tuningProblem, problemBudget.count(), progress));
    if (!shouldContinue) break;
  }
  return results;
}

} // namespace attnc
