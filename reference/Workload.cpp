#include "reference/Workload.h"

#include "ir/spec/Spec.h"
#include "reference/IntegerConversion.h"
#include "reference/Safetensors.h"
#include "runtime/aot/SampleTensors.h"
#include "support/StringUtils.h"

#include <algorithm>
#include <random>

namespace attnc::cli {
namespace {

HostTensor createPoisonedTensor(std::string_view name, DLDataType dtype,
                                std::vector<int64_t> shape) {
  HostTensor tensor(name, dtype, std::move(shape));
  std::ranges::fill(tensor.bytes(), '\xFF');
  return tensor;
}

SampleTensors describeTensors(const std::map<std::string, const HostTensor*>& tensors) {
  SampleTensors descriptions;
  for (const auto& [name, tensor] : tensors) descriptions[name] = SampleTensor::of(tensor->view());
  return descriptions;
}

/// Reads only the workload's spec and inputs.
HostTensor createPoisonedOutput(const Workload& workload) {
  const SampleTensors inputs = describeTensors(workload.inputs());
  const Layout layout = outputLayout(workload.spec, SampleArgs(inputs).forward);
  return createPoisonedTensor("out", layout.dtype,
                              {layout.shape.begin(), layout.shape.begin() + layout.ndim});
}

HostTensor createRandomTensor(const Spec& spec, const std::string& name,
                              const SampleTensor& prototype) {
  HostTensor tensor(name, prototype.dtype, prototype.shape);
  fillSample(spec, name, SampleTensor::of(tensor.view()));
  return tensor;
}

/// Converts an integer input to the bool or integer dtype that the call takes for it. Any other
/// mismatch is left for the call to reject.
HostTensor convertToExpectedType(const Spec& spec, const std::string& name, HostTensor tensor) {
  std::optional<TensorType> expected;
  if (const auto declared = spec.tensors.find(name); declared != spec.tensors.end())
    expected = declared->second;
  else if (std::ranges::count(kRaggedNames, name))
    expected = TensorType::I32;
  else if (name == "mask" && spec.mask != MaskKind::Additive)
    expected = TensorType::Bool;
  if (!expected || isFloatType(elementOf(*expected)) || !isIntegerType(tensor.dtype()))
    return tensor;
  return convertIntegers(name, std::move(tensor), dataTypeOf(*expected));
}

} // namespace

Workload::Workload(const Spec& spec, HostTensor q, HostTensor k, HostTensor v,
                   std::optional<HostTensor> mask, HostTensors named)
    : spec(spec), q(std::move(q)), k(std::move(k)), v(std::move(v)), mask(std::move(mask)),
      named(std::move(named)), out(createPoisonedOutput(*this)),
      randomState{.seed = spec.seed ? *spec.seed : std::random_device()()} {}

void Workload::addBackward(HostTensor outputGradient) {
  if (!isSameType(outputGradient.dtype(), out.dtype()) || outputGradient.shape() != out.shape())
    fail<InputError>("d_out has shape (", joined(outputGradient.shape()), ") and ",
                     +outputGradient.dtype().bits,
                     "-bit elements, but must have q's dtype and the output's shape, (",
                     joined(out.shape()), ")");
  dOut = std::move(outputGradient);
  const auto inputTensors = inputs();
  gradientNames = attnc::gradientNames(describeTensors(inputTensors));
  for (const std::string& name : gradientNames) {
    const HostTensor& input = *inputTensors.at(name.substr(2));
    gradients.push_back(createPoisonedTensor(name, input.dtype(), input.shape()));
  }
}

size_t Workload::getGradientIndex(std::string_view input) const {
  return std::ranges::find(gradientNames, "d_" + std::string(input)) - gradientNames.begin();
}

const HostTensor* Workload::find(std::string_view name) const {
  const auto found = named.find(name);
  return found == named.end() ? nullptr : &found->second;
}

std::map<std::string, const HostTensor*> Workload::inputs() const {
  std::map<std::string, const HostTensor*> all{{"q", &q}, {"k", &k}, {"v", &v}};
  if (mask) all["mask"] = &*mask;
  for (const auto& [name, tensor] : named) all[name] = &tensor;
  return all;
}

void Workload::addRandomBackward() {
  addBackward(createRandomTensor(spec, "d_out", {out.dtype(), out.shape()}));
}

std::map<std::string, const HostTensor*> Workload::results() const {
  std::map<std::string, const HostTensor*> all{{"out", &out}};
  for (size_t index = 0; index < gradients.size(); ++index)
    all[gradientNames[index]] = &gradients[index];
  return all;
}

Workload Workload::random(const Spec& spec) {
  const SampleTensors inputs = makeSampleInputs(spec);
  const auto createInput = [&](const std::string& name) {
    return createRandomTensor(spec, name, inputs.at(name));
  };
  HostTensors named;
  for (const auto& [name, type] : spec.tensors) named.emplace(name, createInput(name));
  return {spec,
          createInput("q"),
          createInput("k"),
          createInput("v"),
          spec.mask ? std::optional(createInput("mask")) : std::nullopt,
          std::move(named)};
}

Workload Workload::load(const Spec& spec, const std::string& path,
                        std::vector<std::string>& notes) {
  std::vector<std::string> requested{"q", "k", "v", "mask", "d_out"};
  const size_t firstNamedIndex = requested.size();
  for (const auto& [name, type] : spec.tensors) requested.push_back(name);
  // Like a mask, these tensors change the result, so they are always loaded if present.
  for (const std::string_view name : {kSinks, kQueryOffsets, kKeyOffsets, kKeyLengths, kPageTable})
    requested.emplace_back(name);
  TensorFile file = readSafetensors(path, requested);
  const std::string skipped = excerpt(joined(file.skipped), /*limit=*/200);
  const auto takeTensor = [&](const std::string& name) {
    if (!file.tensors.contains(name))
      fail<InputError>("there is no tensor named ", name,
                       ". The names must be q, k, v, mask, d_out and those in the spec's tensors",
                       skipped.empty() ? "" : ", but the file has " + skipped);
    return convertToExpectedType(spec, name, std::move(file.tensors.at(name)));
  };
  try {
    HostTensor q = takeTensor("q");
    HostTensor k = takeTensor("k");
    HostTensor v = takeTensor("v");
    std::optional<HostTensor> mask;
    if (spec.mask || file.tensors.contains("mask")) mask = takeTensor("mask");
    HostTensors named;
    for (const std::string& name : std::span(requested).subspan(firstNamedIndex))
      if (!named.contains(name) && (spec.tensors.contains(name) || file.tensors.contains(name)))
        named.emplace(name, takeTensor(name));
    Workload workload(spec, std::move(q), std::move(k), std::move(v), std::move(mask),
                      std::move(named));
    if (file.tensors.contains("d_out")) workload.addBackward(takeTensor("d_out"));
    if (!skipped.empty()) notes.push_back(concat(path, ": not using ", skipped));
    if (spec.heads && spec.heads != workload.q.size(1))
      notes.push_back(concat("the spec has ", *spec.heads, " heads, but q has ", workload.q.size(1),
                             ": tensors are read as (batch, heads, length, dim)"));
    return workload;
  } catch (const InputError& error) {
    fail<InputError>(path, ": ", error.what());
  }
}

} // namespace attnc::cli
