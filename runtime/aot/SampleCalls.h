// Plans calls on sample tensors through the same code as real calls.
#pragma once

#include "runtime/aot/SampleTensors.h"
#include "runtime/call/CallPlan.h"

namespace attnc {

/// Adds the outputs of a training step, including every gradient, and `d_out`.
void addTrainingResults(const Spec& spec, SampleTensors& tensors);

/// Throws InputError if the call is invalid or needs no kernel.
CallPlan planSample(const Spec& spec, const SampleTensors& tensors, const Target& target,
                    Direction direction, const RandomState& random = {});

/// Returns the kernel key for dense, aligned tensors of the spec's sample shape. A backward kernel
/// computes every gradient.
KernelKey getSampleKernelKey(const Spec& spec, const Target& target, Direction direction);

} // namespace attnc
