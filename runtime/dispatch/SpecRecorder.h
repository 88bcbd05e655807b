#pragma once

#include "runtime/call/CallPlan.h"

namespace attnc {

/// If ATTNC_RECORD_SPECS is set, writes a spec file for the call, unless its shape bucket already
/// has one. Only the first failed write logs a warning.
void recordUsedSpec(const Spec& spec, const Problem& problem, const ForwardArgs& args);

} // namespace attnc
