// attnc::Forward and attnc::Backward call attnc's forward and backward, with the spec as an
// attribute. attnc::RandomState generates the dropout state that both use.
#include "ir/spec/StoredSpec.h"
#include "onnx/Node.h"
#include "support/StringUtils.h"

#include <algorithm>
#include <random>

namespace attnc::onnx {
namespace {

/// Parses a comma-separated list. The minimum supported API version has no string list attributes.
std::vector<std::string> parseNameList(const Attributes& attributes, const char* attribute,
                                       const char* defaultValue) {
  std::istringstream text(attributes.getString(attribute).value_or(defaultValue));
  std::vector<std::string> names;
  for (std::string name; std::getline(text >> std::ws, name, ',');) {
    name.erase(name.find_last_not_of(' ') + 1);
    if (std::ranges::count(names, name))
      fail<InputError>(attribute, " has the name \"", excerpt(name), "\" twice");
    names.push_back(name);
  }
  return names;
}

void checkCount(const char* description, size_t count, const char* attribute,
                size_t expectedCount) {
  if (count != expectedCount)
    fail<InputError>("the node has ", count, " ", description, ", but its attribute `", attribute,
                     "` lists ", expectedCount);
}

/// The state stays in the device's memory, so that the replays of a CUDA graph can differ.
RandomState parseRandomState(const DLTensor& state) {
  if (state.dtype.code != kDLInt || state.dtype.bits != 64 || state.ndim != 1 ||
      state.shape[0] != 2)
    throw InputError("random must be int64 and have shape (2): a seed and an offset");
  const auto* words = static_cast<const uint64_t*>(state.data);
  return {.seedAt = words, .offsetAt = words + 1};
}

struct CallAttributes {
  Spec spec;
  std::vector<std::string> names;

  explicit CallAttributes(const Attributes& attributes)
      : spec(parseOpSpec(attributes.getString("spec").value_or("{}"))),
        names(parseNameList(attributes, "names", "")) {}
};

/// q, k, v and the variadic inputs that follow the op's first `fixedInputCount` inputs.
struct NodeInputs {
  ForwardArgs args;
  std::vector<NamedTensor> tensors;
  const DLTensor* dLse = nullptr;

  NodeInputs(const CallAttributes& call, NodeInvocation& invocation, size_t fixedInputCount)
      : args{
            .q = invocation.getInput(0), .k = invocation.getInput(1), .v = invocation.getInput(2)} {
    checkCount("further inputs", invocation.getInputCount() - fixedInputCount, "names",
               call.names.size());
    for (size_t index = fixedInputCount; const std::string& name : call.names) {
      const DLTensor* const tensor = invocation.getInput(index++);
      if (!tensor) fail<InputError>("the input named \"", excerpt(name), "\" is omitted");
      if (name == "mask")
        args.mask = tensor;
      else if (name == "random")
        args.random = parseRandomState(*tensor);
      else if (name == "d_lse")
        dLse = tensor;
      else
        tensors.push_back({name.c_str(), tensor});
    }
    args.tensors = tensors;
  }
  NodeInputs(const NodeInputs&) = delete;
};

void runForward(const CallAttributes& call, NodeInvocation& invocation) {
  const NodeInputs inputs(call, invocation, 3);
  if (inputs.dLse) throw InputError("d_lse is an input of Backward, not of Forward");
  ForwardArgs args = inputs.args;
  args.out = invocation.getOutput(0, resultLayout(call.spec, inputs.args, Result::Out));
  args.lse = invocation.getOutput(1, resultLayout(call.spec, inputs.args, Result::Lse));
  args.statistics =
      invocation.getOutput(2, resultLayout(call.spec, inputs.args, Result::Statistics));
  invocation.launch(forward, call.spec, args);
}

void runBackward(const CallAttributes& call, std::span<const std::string> wrt,
                 NodeInvocation& invocation) {
  const NodeInputs inputs(call, invocation, 6);
  BackwardArgs args{.q = inputs.args.q,
                    .k = inputs.args.k,
                    .v = inputs.args.v,
                    .mask = inputs.args.mask,
                    .out = invocation.getInput(3),
                    .statistics = invocation.getInput(4),
                    .random = inputs.args.random,
                    .dOut = invocation.getInput(5),
                    .dLse = inputs.dLse,
                    .tensors = inputs.tensors};
  checkCount("outputs", invocation.getOutputCount(), "wrt", wrt.size());
  std::vector<NamedTensor> gradients;
  for (size_t index = 0; const std::string& name : wrt) {
    const DLTensor* const gradient =
        invocation.getOutput(index++, gradientLayout(call.spec, inputs.args, name));
    if (name == "q")
      args.dQ = gradient;
    else if (name == "k")
      args.dK = gradient;
    else if (name == "v")
      args.dV = gradient;
    else if (name == "mask")
      args.dMask = gradient;
    else
      gradients.push_back({name.c_str(), gradient});
  }
  args.gradients = gradients;
  invocation.launch(backward, call.spec, args);
}

} // namespace

Kernel createForwardKernel(const Attributes& attributes) {
  return std::bind_front(runForward, CallAttributes(attributes));
}

Kernel createBackwardKernel(const Attributes& attributes) {
  return std::bind_front(runBackward, CallAttributes(attributes),
                         parseNameList(attributes, "wrt", "q,k,v"));
}

Kernel createRandomStateKernel(const Attributes& /*attributes*/) {
  return [](NodeInvocation& invocation) {
    std::random_device entropy;
    auto* const state =
        static_cast<int64_t*>(invocation.getOutput(0, std::array<int64_t, 1>{2})->data);
    state[0] = std::uniform_int_distribution<int64_t>()(entropy);
    state[1] = 0;
  };
}

} // namespace attnc::onnx
