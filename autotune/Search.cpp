#include "autotune/Search.h"

#include "autotune/SearchSpace.h"
#include "runtime/device/DeviceQuery.h"
#include "runtime/device/ParallelFor.h"
#include "runtime/storage/FormatKernelKey.h"
#include "runtime/storage/Serialize.h"
#include "support/Environment.h"
#include "support/StringUtils.h"

#include <chrono>

namespace attnc {
namespace {

/// The target duration of the launches in one sample, far above any timer's resolution.
constexpr double kSampleSeconds = 2e-3;
constexpr int kMaxScreeningSamples = 5;
constexpr size_t kMaxNonDefaultFinalists = 3;
constexpr int kMinRounds = 3;
constexpr int kMaxRounds = 31;
/// A finalist must take less than this fraction of the default's time, so that noise does not
/// replace the default.
constexpr double kMaxWinnerTimeRatio = 0.98;

double computeMedian(std::vector<double> samples) {
  std::ranges::sort(samples);
  return (samples[samples.size() / 2] + samples[(samples.size() - 1) / 2]) / 2;
}

struct Candidate {
  Schedule schedule;
  std::optional<LoadedKernel> kernel{}; ///< Empty until it is compiled, and if it is rejected.
  double seconds = INFINITY;
};

class Search {
public:
  Search(Dispatcher& dispatcher, const TuningProblem& tuningProblem, double budgetSeconds,
         const Progress& progress)
      : dispatcher_(dispatcher), spec_(tuningProblem.spec), budgetSeconds_(budgetSeconds),
        progress_(progress), runner_(tuningProblem, dispatcher), problem_(runner_.call().problem),
        report_{.kernel = getKernelKindName(problem_.variant) + tuningProblem.label} {
    std::vector<Schedule> schedules =
        getCandidateSchedules(problem_, getProcessorCount(tuningProblem.gpu));
    // The previous best schedule directly follows the default, so that a short search measures it.
    if (const auto previousBest = dispatcher.getTunedSchedule(runner_.call());
        previousBest && previousBest != schedules[0]) {
      std::erase(schedules, *previousBest);
      schedules.insert(schedules.begin() + 1, *previousBest);
    }
    for (const Schedule& schedule : schedules) candidates_.push_back({schedule});
    report_.candidates = candidates_.size();
    report_.defaultSchedule = describe(schedules[0]);
  }

  Tuned run() {
    screenCandidates();
    if (report_.tried == 1 && report_.candidates > 1) return report_;
    const Candidate& winner = measureFinalists();
    setBest(winner);
    const TuningRecord record{dispatcher_.queryDeviceIdentity(runner_.call()), problem_,
                              winner.schedule};
    dispatcher_.refreshRecords(record);
    report_.record =
        record.save({{"spec", Json::parse(completeSpec(spec_, problem_.variant).toJson())},
                     {"kernel", report_.kernel},
                     {"default", report_.defaultSchedule},
                     {"default_ms", report_.defaultSeconds * 1e3},
                     {"best", report_.bestSchedule},
                     {"best_ms", report_.bestSeconds * 1e3},
                     {"tried", report_.tried},
                     {"candidates", report_.candidates},
                     {"timings", listTimings()}});
    reportProgress();
    return report_;
  }

private:
  double getElapsedSeconds() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  }

  /// The input of scripts/fit-cost-model.
  Json listTimings() const {
    Json timings = Json::array();
    for (const Candidate& candidate : candidates_)
      if (std::isfinite(candidate.seconds))
        timings.push_back(
            {{"schedule", toJson(candidate.schedule)}, {"ms", candidate.seconds * 1e3}});
    return timings;
  }

  void reportProgress() { stopped_ |= progress_ && !progress_(report_); }

  void setBest(const Candidate& best) {
    report_.defaultSeconds = candidates_[0].seconds;
    report_.bestSeconds = best.seconds;
    report_.bestSchedule = describe(best.schedule);
  }

  double measureSample(const Candidate& candidate) {
    return runner_.measureSeconds(*candidate.kernel, launchCount_);
  }

  double estimateRoundSeconds() const {
    return (kMaxNonDefaultFinalists + 1) * launchCount_ * candidates_[0].seconds;
  }

  /// Compilation and timing alternate in batches, because they would compete for the CPU.
  void screenCandidates() {
    const size_t batchSize = threadCount();
    double batchSeconds = 0;
    for (size_t first = 0; first < candidates_.size(); first += batchSize) {
      const double batchStart = getElapsedSeconds();
      if (first > 1 && !hasTimeFor(batchSeconds)) return;
      const auto batch = std::span(candidates_)
                             .subspan(first)
                             .first(std::min(batchSize, candidates_.size() - first));
      runParallelFor(batch.size(), [&](size_t index) { compileCandidate(batch[index]); });
      for (Candidate& candidate : batch) {
        screenCandidate(candidate);
        reportProgress();
        if (stopped_ || (report_.tried > 1 && !hasTimeFor(0))) return;
      }
      batchSeconds = getElapsedSeconds() - batchStart;
    }
  }

  bool hasTimeFor(double seconds) const {
    const double finalMeasurementSeconds =
        std::max(kMinRounds * estimateRoundSeconds(),
                 std::min(kMaxRounds * estimateRoundSeconds(), budgetSeconds_ / 4));
    return getElapsedSeconds() + seconds + finalMeasurementSeconds < budgetSeconds_;
  }

  void compileCandidate(Candidate& candidate) {
    try {
      const KernelKey key{problem_.variant, candidate.schedule, problem_.target};
      candidate.kernel.emplace(dispatcher_.loadOrCompile(spec_, key), dispatcher_.compiler());
    } catch (const CompilerError& error) {
      if (&candidate == candidates_.data()) throw;
      logEvent(concat("rejecting ", describe(candidate.schedule), ": ", error.what()));
    }
  }

  void screenCandidate(Candidate& candidate) {
    if (report_.tried++ == 0) {
      runner_.setReference(*candidate.kernel);
      // Warm up: clock frequencies rise under load, so the first samples are discarded.
      for (double warmupSeconds = 0; warmupSeconds < 25 * kSampleSeconds;) {
        const double seconds = std::max(measureSample(candidate), 1e-7);
        warmupSeconds += seconds * launchCount_;
        launchCount_ = static_cast<int>(std::clamp(kSampleSeconds / seconds, 1.0, 1000.0));
      }
    } else if (candidate.kernel && !runner_.matchesReference(*candidate.kernel)) {
      logEvent(concat("rejecting ", describe(candidate.schedule), ": its result differs"));
      candidate.kernel.reset();
    }
    if (!candidate.kernel) {
      ++report_.rejected;
      return;
    }
    std::vector<double> samples{measureSample(candidate), measureSample(candidate)};
    while (samples.size() < kMaxScreeningSamples &&
           std::ranges::min(samples) < 1.25 * candidates_[0].seconds &&
           getElapsedSeconds() < budgetSeconds_)
      samples.push_back(measureSample(candidate));
    candidate.seconds = computeMedian(samples);
    setBest(*std::ranges::min_element(candidates_, {}, &Candidate::seconds));
  }

  /// The minimum of many noisy timings is biased low, so the fastest candidates and the default are
  /// measured again in interleaved rounds. Returns the winner.
  const Candidate& measureFinalists() {
    std::vector<Candidate*> finalists;
    for (Candidate& candidate : candidates_)
      if (candidate.seconds < 1.1 * candidates_[0].seconds) finalists.push_back(&candidate);
    std::sort(finalists.begin() + 1, finalists.end(),
              [](const Candidate* a, const Candidate* b) { return a->seconds < b->seconds; });
    finalists.resize(std::min(finalists.size(), kMaxNonDefaultFinalists + 1));
    if (finalists.size() == 1) return candidates_[0];

    std::vector<std::vector<double>> samples(finalists.size());
    for (int round = 0; round < kMaxRounds; ++round) {
      if (round >= kMinRounds &&
          (stopped_ || getElapsedSeconds() + estimateRoundSeconds() > budgetSeconds_))
        break;
      for (size_t position = 0; position < finalists.size(); ++position) {
        const size_t index = (position + round) % finalists.size();
        samples[index].push_back(measureSample(*finalists[index]));
      }
      if (!stopped_) reportProgress();
    }
    for (size_t index = 0; index < finalists.size(); ++index)
      finalists[index]->seconds = computeMedian(samples[index]);
    const Candidate& best = *std::ranges::min(finalists, {}, &Candidate::seconds);
    return best.seconds < kMaxWinnerTimeRatio * candidates_[0].seconds ? best : candidates_[0];
  }

  const std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  Dispatcher& dispatcher_;
  const Spec& spec_;
  double budgetSeconds_;
  const Progress& progress_;
  CandidateRunner runner_;
  Problem problem_;
  Tuned report_;
  std::vector<Candidate> candidates_; ///< The default comes first.
  int launchCount_ = 1;
  bool stopped_ = false;
};

} // namespace

Tuned search(Dispatcher& dispatcher, const TuningProblem& tuningProblem, double budgetSeconds,
             const Progress& progress) {
  return Search(dispatcher, tuningProblem, budgetSeconds, progress).run();
}

} // namespace attnc
