#pragma once

#include "schedule/CostModel.h"

#include <vector>

namespace attnc {

/// Returns the legal schedules worth timing: the cost model's selection, then the others in order
/// of estimated cycles.
std::vector<Schedule> getCandidateSchedules(const Problem& problem, int processorCount);

} // namespace attnc
