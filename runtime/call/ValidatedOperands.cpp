#include "runtime/call/ValidatedOperands.h"

#include "runtime/device/CudaDriver.h"
#include "support/StringUtils.h"

#include <algorithm>
#include <functional>

namespace attnc {
namespace {

std::optional<Tensor> validateOptional(const ValidatedInputs& inputs, const char* name,
                                       const DLTensor* argument, Result result) {
  return argument ? std::optional(validateTensor(name, argument, inputs.getPrototype(result)))
                  : std::nullopt;
}

Tensor validateDense(const char* name, const DLTensor* argument, const Tensor& prototype) {
  const Tensor tensor = validateTensor(name, argument, prototype);
  Layout layout = makeDenseLayout(prototype);
  const DLTensor dense = layout.view(nullptr);
  if (tensor.strides != Tensor::from(name, &dense).strides)
    fail<InputError>(name, " has strides ", tensor.formatStrides(), ", but must have ",
                     formatTuple(std::span(layout.strides).first(layout.ndim)));
  return tensor;
}

Tensor validateStatistics(const ValidatedInputs& inputs, const DLTensor* argument) {
  return validateDense("statistics", argument, inputs.getPrototype(Result::Statistics));
}

Tensor makeWorkspaceTensor(const auto& args) {
  if (args.workspaceBytes < 0 || args.workspaceBytes > kMaxSpanBytes)
    fail<InputError>("workspace has ", args.workspaceBytes, " bytes, but must have from 0 to 2^56");
  return {.name = "workspace",
          .element = DataType::Bool,
          .rank = 1,
          .shape = {1, 1, 1, args.workspaceBytes},
          .strides = {0, 0, 0, 1},
          .address = reinterpret_cast<int64_t>(args.workspace)};
}

ForwardArgs getInputArgs(const auto& args) {
  return {.q = args.q, .k = args.k, .v = args.v, .mask = args.mask, .tensors = args.tensors};
}

} // namespace

ValidatedOperands::ValidatedOperands(const Spec& spec, const ForwardArgs& args)
    : inputs(spec, args), direction(Direction::Forward),
      out(validateTensor("out", args.out, inputs.getPrototype(Result::Out))),
      lse(validateOptional(inputs, "lse", args.lse, Result::Lse)),
      workspace(makeWorkspaceTensor(args)) {
  if (args.statistics) statistics = validateStatistics(inputs, args.statistics);
  checkResults();
  selectDevice(args.stream);
}

ValidatedOperands::ValidatedOperands(const Spec& spec, const BackwardArgs& args)
    : inputs(spec, getInputArgs(args)), direction(Direction::Backward),
      out(validateTensor("out", args.out, inputs.getPrototype(Result::Out))),
      lse(validateOptional(inputs, "d_lse", args.dLse, Result::Lse)),
      statistics(validateStatistics(inputs, args.statistics)),
      dOut(validateTensor("d_out", args.dOut, out)),
      dQ(validateOptional(inputs, "d_q", args.dQ, Result::DQ)),
      dK(validateOptional(inputs, "d_k", args.dK, Result::DK)),
      dV(validateOptional(inputs, "d_v", args.dV, Result::DV)),
      dMask(validateOptional(inputs, "d_mask", args.dMask, Result::DMask)),
      workspace(makeWorkspaceTensor(args)) {
  addNamedDerivatives(args.gradients, "d_");
  checkResults();
  selectDevice(args.stream);
}

ValidatedOperands::ValidatedOperands(const Spec& spec, const JvpArgs& args)
    : inputs(spec, getInputArgs(args)), direction(Direction::Jvp),
      out(validateTensor("out", args.out, inputs.getPrototype(Result::Out))),
      lse(validateOptional(inputs, "t_lse", args.tLse, Result::Lse)),
      statistics(validateStatistics(inputs, args.statistics)),
      dOut(validateTensor("t_out", args.tOut, out)),
      dQ(validateOptional(inputs, "t_q", args.tQ, Result::DQ)),
      dK(validateOptional(inputs, "t_k", args.tK, Result::DK)),
      dV(validateOptional(inputs, "t_v", args.tV, Result::DV)),
      dMask(validateOptional(inputs, "t_mask", args.tMask, Result::DMask)),
      workspace(makeWorkspaceTensor(args)) {
  addNamedDerivatives(args.tangents, "t_");
  checkResults();
  selectDevice(args.stream);
}

void ValidatedOperands::addNamedDerivatives(NamedTensors derivatives, const char* prefix) {
  const Programs* programs = inputs.named.getPrograms();
  for (const auto& [input, derivative] : derivatives) {
    const Tensor* primal = input ? inputs.named.find(input) : nullptr;
    if (!primal)
      fail<InputError>("there is a derivative of \"", excerpt(input ? input : ""),
                       "\", but none of the named tensors is called so");
    const char* name = derivativeNames_.emplace_front(std::string(prefix) + input).c_str();
    if (std::ranges::count(namedDerivatives, primal, &NamedDerivative::primal))
      fail<InputError>(name, " is given twice");
    const auto isReadByScore = [&](const auto& captured) {
      return captured.inScore && captured.name == primal->name;
    };
    const Tensor prototype = inputs.getDerivativePrototype(input);
    if (input == kSinks)
      namedDerivatives.push_back({primal, validateTensor(name, derivative, prototype), true});
    else
      namedDerivatives.push_back(
          {primal, validateDense(name, derivative, prototype),
           programs && std::ranges::any_of(programs->tables, isReadByScore)});
  }
}

void ValidatedOperands::checkResults() const {
  if (const std::optional<Ragged>& ragged = inputs.sequences.ragged)
    checkRaggedSupport(*ragged, inputs.mask.has_value(), direction);
  if (!lse || lse->empty()) return;
  if (out.empty())
    fail<UnsupportedError>("v_head_dim is 0, but with ", lse->name, " must be at least 1");
  // With no keys the log-sum-exp equals the sink, so this derivative alone is nonzero.
  if (!hasScores() && findDerivative(inputs.named.find(kSinks)))
    fail<UnsupportedError>("kv_len is 0, but with ", lse->name,
                           " and the derivative of sinks must be at least 1");
}

const Tensor* ValidatedOperands::findDerivative(const Tensor* input) const {
  const auto entry = std::ranges::find(namedDerivatives, input, &NamedDerivative::primal);
  return entry != namedDerivatives.end() && entry->affectsScores ? &entry->tensor : nullptr;
}

bool ValidatedOperands::needsKernel() const {
  if (direction == Direction::Forward) return !out.empty();
  return hasScores() && (dQ || dK || dV || dMask ||
                         std::ranges::any_of(namedDerivatives, &NamedDerivative::affectsScores));
}

void ValidatedOperands::forEachTensor(auto visit) const {
  const auto visitIfPresent = [&](const std::optional<Tensor>& tensor, bool isWritten) {
    if (tensor) visit(*tensor, isWritten);
  };
  using enum Direction;
  for (const Tensor* input : {&inputs.q, &inputs.k, &inputs.v}) visit(*input, false);
  visitIfPresent(inputs.mask, false);
  for (const Tensor& input : inputs.named.getTensors()) visit(input, false);
  visit(out, direction == Forward);
  visitIfPresent(lse, direction != Backward);
  visitIfPresent(statistics, direction == Forward);
  if (direction != Forward) {
    visit(*dOut, direction == Jvp);
    for (const auto* derivative : {&dQ, &dK, &dV, &dMask})
      visitIfPresent(*derivative, direction == Backward);
    for (const NamedDerivative& named : namedDerivatives)
      visit(named.tensor, direction == Backward);
  }
  if (workspace.shape[kWidth] > 0) visit(workspace, true);
}

void ValidatedOperands::selectDevice(void* stream) {
  gpu = inputs.q.gpu;
  if (!inputs.q.isManaged) return;
  const Tensor* resident = nullptr;
  forEachTensor([&](const Tensor& tensor, bool /*isWritten*/) {
    if (tensor.isManaged || &tensor == &workspace) return;
    if (resident && tensor.gpu != resident->gpu)
      fail<InputError>(tensor.name, " is on device ", tensor.formatDevice(), ", but ",
                       resident->name, " is on ", resident->formatDevice());
    resident = &tensor;
  });
  gpu = resident ? resident->gpu : getStreamDevice(static_cast<CUstream>(stream), gpu);
}

std::vector<const Tensor*> ValidatedOperands::getZeroResults() const {
  std::vector<const Tensor*> results;
  if (!needsKernel()) {
    forEachTensor([&](const Tensor& tensor, bool isWritten) {
      if (isWritten && &tensor != &workspace) results.push_back(&tensor);
    });
  } else if (direction == Direction::Backward) {
    for (const NamedDerivative& named : namedDerivatives)
      if (!named.affectsScores) results.push_back(&named.tensor);
  }
  std::erase_if(results, std::mem_fn(&Tensor::empty));
  return results;
}

void ValidatedOperands::checkMemory(const Spec& spec) const {
  if (statistics) statistics->checkAddress(kVectorBytes);
  workspace.checkAddress(kVectorBytes);
  forEachTensor([](const Tensor& tensor, bool /*isWritten*/) { tensor.checkAddress(); });
  forEachTensor([&](const Tensor& tensor, bool isWritten) {
    if (!isWritten) return;
    tensor.checkWritable();
    forEachTensor([&](const Tensor& other, bool /*isWritten*/) {
      if (&other != &tensor && overlap(tensor, other))
        fail<InputError>(tensor.name, " overlaps ", other.name,
                         " in memory, but needs memory of its own");
    });
  });
  if (inputs.sequences.ragged && inputs.q.gpu < 0)
    inputs.sequences.checkValues(spec, inputs.q.shape[kLength]);
}

} // namespace attnc
