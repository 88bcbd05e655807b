#pragma once

#include "schedule/Heuristics.h"

#include <string_view>

namespace attnc {

QueryLengthClass classifyGpuShape(int64_t queries);
Schedule getGpuSchedule(const Variant& variant, const Target& target, QueryLengthClass shape);

/// Why the variant cannot use wgmma, as a clause that follows "wgmma, ". Empty if it can.
std::string_view findWgmmaRestriction(const Variant& variant, const Target& target);

/// An upper bound on the shared memory of every kernel of the variant.
int getGpuSharedBytes(const Variant& variant, const Schedule& schedule);

} // namespace attnc
