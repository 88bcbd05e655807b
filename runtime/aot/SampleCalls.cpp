#include "runtime/aot/SampleCalls.h"

#include "runtime/device/DeviceQuery.h"
#include "support/StringUtils.h"

namespace attnc {

void addTrainingResults(const Spec& spec, SampleTensors& tensors) {
  addResults(spec, tensors, gradientNames(tensors));
  addResults(spec, tensors, {"out", "statistics", "d_out"});
}

CallPlan planSample(const Spec& spec, const SampleTensors& tensors, const Target& target,
                    Direction direction, const RandomState& random) {
  const SampleArgs args(tensors);
  const ValidatedOperands operands = direction == Direction::Forward
                                         ? ValidatedOperands(spec, args.forward)
                                         : ValidatedOperands(spec, args.backward);
  if (operands.out.empty())
    fail<InputError>("the spec's output has shape ", operands.out.formatShape(),
                     ", which needs no kernel");
  if (direction == Direction::Backward && !operands.hasScores())
    fail<InputError>("kv_len is 0, so the backward needs no kernel");
  return planCall(spec, operands, random, target);
}

KernelKey getSampleKernelKey(const Spec& spec, const Target& target, Direction direction) {
  SampleTensors tensors = makeSampleInputs(spec);
  addResults(spec, tensors, {"out"});
  if (direction == Direction::Backward) addTrainingResults(spec, tensors);
  const Problem problem = planSample(spec, tensors, target, direction).problem;
  return {problem.variant, selectSchedule(problem, getDefaultProcessorCount(target)), target};
}

} // namespace attnc
