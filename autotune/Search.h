#pragma once

#include "autotune/CandidateRunner.h"
#include "include/attnc/deploy.hpp"

namespace attnc {

using Progress = std::function<bool(const Tuned&)>;

/// Finds the fastest schedule for `tuningProblem`, saves a tuning record and activates it. Saves
/// nothing if stopped before comparing two candidates. Throws SystemError if the record cannot be
/// written.
Tuned search(Dispatcher& dispatcher, const TuningProblem& tuningProblem, double budgetSeconds,
             const Progress& progress = {});

} // namespace attnc
