#pragma once

#include "include/attnc/attnc.hpp"

namespace attnc {

/// Dropout keeps an attention weight if its 16-bit random value is at least this threshold.
int64_t getDropoutThreshold(double probability);

/// Returns `provided`, or else the spec's seed, or else a random seed. Throws InputError if a
/// direction other than the forward would need a random seed.
RandomState chooseRandomState(const Spec& spec, const std::optional<RandomState>& provided,
                              Direction direction);

/// Returns `state` with `seedAt` and `offsetAt` dereferenced. They must point to host memory.
RandomState readOnHost(const RandomState& state);

} // namespace attnc
