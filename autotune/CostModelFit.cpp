#include "autotune/CostModelFit.h"

#include "runtime/storage/Serialize.h"
#include "runtime/storage/TuningRecord.h"

#include <unsupported/Eigen/NonLinearOptimization>

#include <cmath>

namespace attnc {
namespace {

/// Scaling a constant by e is penalized as much as one timing with this relative error.
constexpr double kPriorWeight = 0.1;

Eigen::ArrayXd estimateAll(const TimedProblem& timed, const CostParameters& costs) {
  return Eigen::ArrayXd::NullaryExpr(std::ssize(timed.timings), [&](Eigen::Index index) {
    return estimateScheduleCycles(timed.problem, timed.timings[index].schedule, timed.smCount,
                                  costs);
  });
}

Eigen::ArrayXd getSeconds(const TimedProblem& timed) {
  return Eigen::ArrayXd::NullaryExpr(
      std::ssize(timed.timings), [&](Eigen::Index index) { return timed.timings[index].seconds; });
}

/// Returns log(estimated cycles / measured seconds), minus its mean within each problem.
std::vector<double> computeErrors(std::span<const TimedProblem> problems,
                                  const CostParameters& costs) {
  std::vector<double> errors;
  for (const TimedProblem& timed : problems) {
    const Eigen::ArrayXd ratios = (estimateAll(timed, costs) / getSeconds(timed)).log();
    for (const double ratio : ratios) errors.push_back(ratio - ratios.mean());
  }
  return errors;
}

/// The solver's variables are logarithms of scale factors, so every constant stays positive.
CostParameters scaleDefaults(const Eigen::VectorXd& logScales) {
  CostParameters costs;
  for (Eigen::Index index = 0; index < logScales.size(); ++index)
    costs.*kFittedParameters[index].member *= std::exp(logScales[index]);
  return costs;
}

/// The interface is that of Eigen::NumericalDiff.
struct Residuals {
  using Scalar = double;
  using InputType = Eigen::VectorXd;
  using ValueType = Eigen::VectorXd;
  using JacobianType = Eigen::MatrixXd;
  static constexpr int InputsAtCompileTime =
      Eigen::Dynamic; // NOLINT(readability-identifier-naming)
  static constexpr int ValuesAtCompileTime =
      Eigen::Dynamic; // NOLINT(readability-identifier-naming)

  std::span<const TimedProblem> problems;

  int values() const { return computeErrors(problems, {}).size() + kFittedParameters.size(); }

  int operator()(const Eigen::VectorXd& logScales, Eigen::VectorXd& residuals) const {
    const std::vector<double> errors = computeErrors(problems, scaleDefaults(logScales));
    residuals << Eigen::VectorXd::Map(errors.data(), std::ssize(errors)), kPriorWeight * logScales;
    return 0;
  }
};

} // namespace

TimedProblem parseTimedProblem(const Json& record) {
  const TuningRecord parsed = TuningRecord::parse(record);
  TimedProblem timed{parsed.problem, parsed.machine.units};
  for (const Json& timing : record.value("/notes/timings"_json_pointer, Json::array()))
    timed.timings.push_back(
        {readMember<Schedule>(timing, "schedule"), timing.at("ms").get<double>() / 1e3});
  return timed;
}

CostParameters fitCostParameters(std::span<const TimedProblem> problems) {
  Eigen::NumericalDiff<Residuals> residuals(Residuals{problems}, /*_epsfcn=*/1e-8);
  Eigen::VectorXd logScales = Eigen::VectorXd::Zero(kFittedParameters.size());
  Eigen::LevenbergMarquardt<Eigen::NumericalDiff<Residuals>> solver(residuals);
  // Bounds the first step, because the model is only piecewise smooth.
  solver.parameters.factor = 1;
  solver.minimize(logScales);
  return scaleDefaults(logScales);
}

FitQuality evaluateFit(std::span<const TimedProblem> problems, const CostParameters& costs) {
  const std::vector<double> errors = computeErrors(problems, costs);
  FitQuality quality{
      std::sqrt(Eigen::ArrayXd::Map(errors.data(), std::ssize(errors)).square().mean())};
  for (const TimedProblem& timed : problems) {
    Eigen::Index chosen = 0;
    estimateAll(timed, costs).minCoeff(&chosen);
    const double slowdown = timed.timings[chosen].seconds / getSeconds(timed).minCoeff();
    quality.meanSlowdown *= std::pow(slowdown, 1.0 / static_cast<double>(problems.size()));
    quality.maxSlowdown = std::max(quality.maxSlowdown, slowdown);
  }
  return quality;
}

} // namespace attnc
