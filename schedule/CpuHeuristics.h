#pragma once

#include "schedule/Heuristics.h"

namespace attnc {

QueryLengthClass classifyCpuShape(const Target& target, int64_t queries);
Schedule getCpuSchedule(const Variant& variant, const Target& target, QueryLengthClass shape);

} // namespace attnc
