// Whether a schedule can be used for a problem. Unlike the tuner's candidates and the defaults,
// these rules express only what the compiler and the documented guarantees require.
#pragma once

#include "schedule/CostModel.h"

#include <optional>
#include <string>

namespace attnc {

/// Returns why the schedule is illegal, or nothing if it is legal. The reason names fields by their
/// keys in a tuning record.
std::optional<std::string> findScheduleViolation(const Problem& problem, const Schedule& schedule);

/// The subset of those rules that also holds for a kernel that is already compiled: accuracy,
/// determinism and batch invariance.
std::optional<std::string> findNumericsViolation(const Problem& problem, const Schedule& schedule);

} // namespace attnc
