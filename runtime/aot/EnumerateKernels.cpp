// Enumerates kernels by planning sample calls through the same code as real calls.
#include "runtime/aot/EnumerateKernels.h"

#include "ir/spec/Spec.h"
#include "runtime/aot/KernelCompatibility.h"
#include "runtime/aot/SampleCalls.h"
#include "runtime/device/DeviceQuery.h"

#include <algorithm>

namespace attnc {
namespace {

/// Long enough that every dtype needs accumulator promotion.
constexpr int64_t kLongSequenceLength = int64_t{1} << 22;

/// The score dims along which a mask is not broadcast: one bit each for batch, heads and queries.
enum MaskDims { kByBatch = 1, kByHead = 2, kByQuery = 4 };

enum class Pass { Inference, Training, Backward };

/// Which named tensors get gradients.
enum class NamedGradients { None, Sinks, All };

/// The options of one sample call.
struct CallConfig {
  Spec spec;
  Pass pass = Pass::Inference;
  bool lse = false;
  bool randomInMemory = false;
  bool f32Mask = false;
  int maskDims = kByBatch | kByQuery;
  bool maskGradient = false;
  NamedGradients namedGradients = NamedGradients::None;
  bool strided = false;
};

CallConfig withField(CallConfig config, auto member, auto value) {
  config.*member = value;
  return config;
}

/// Scales the head count rather than the batch, since a larger batch would lengthen packed tensors.
CallConfig withShape(CallConfig config, int64_t headMultiplier, int64_t queries, int64_t keys) {
  config.spec.batch = 2;
  *config.spec.heads *= headMultiplier;
  *config.spec.kvHeads *= headMultiplier;
  config.spec.qLen = queries;
  config.spec.kvLen = keys;
  return config;
}

void makeStrided(SampleTensor& tensor) {
  tensor.strides.resize(tensor.shape.size());
  int64_t stride = 2;
  for (size_t dim = tensor.shape.size(); dim-- > 0; stride *= tensor.shape[dim])
    tensor.strides[dim] = stride;
}

std::vector<std::string> getRequestedGradients(const CallConfig& config,
                                               const SampleTensors& tensors) {
  std::vector<std::string> names = gradientNames(tensors);
  std::erase_if(names, [&](const std::string& name) {
    if (name == "d_mask") return !config.maskGradient;
    if (name == "d_sinks") return config.namedGradients == NamedGradients::None;
    return config.spec.tensors.contains(name.substr(2)) &&
           config.namedGradients != NamedGradients::All;
  });
  return names;
}

Problem planProblem(const CallConfig& config, const Target& target) {
  const Spec& spec = config.spec;
  SampleTensors tensors = makeSampleInputs(spec);
  if (tensors.contains("mask")) {
    const auto getMaskSize = [&](MaskDims dim, int64_t size) {
      return config.maskDims & dim ? size : 1;
    };
    SampleTensor& mask = tensors.at("mask");
    mask.shape = {getMaskSize(kByBatch, *spec.batch), getMaskSize(kByHead, *spec.heads),
                  getMaskSize(kByQuery, *spec.qLen), mask.shape.back()};
    if (config.f32Mask) mask.dtype = dataTypeOf(Dtype::F32);
  }
  const bool isBackward = config.pass == Pass::Backward;
  if (isBackward) addResults(spec, tensors, getRequestedGradients(config, tensors));
  addResults(spec, tensors, {"out"});
  if (config.pass != Pass::Inference) addResults(spec, tensors, {"statistics"});
  if (isBackward) addResults(spec, tensors, {"d_out"});
  if (config.lse) addResults(spec, tensors, {isBackward ? "d_lse" : "lse"});
  for (const char* name : {"q", "k", "v", "mask", "out", "d_out", "d_q", "d_k", "d_v"})
    if (config.strided && tensors.contains(name)) makeStrided(tensors.at(name));

  static constexpr uint64_t counter = 0;
  const RandomState inMemory{.seedAt = &counter, .offsetAt = &counter};
  return planSample(spec, tensors, target, isBackward ? Direction::Backward : Direction::Forward,
                    config.randomInMemory ? inMemory : RandomState{})
      .problem;
}

/// Returns nullopt if the call would be rejected, and therefore needs no kernel.
std::optional<Problem> tryPlanProblem(const CallConfig& config, const Target& target) {
  try {
    return planProblem(config, target);
  } catch (const InputError&) {
    return std::nullopt;
  }
}

class KernelEnumerator {
public:
  KernelEnumerator(const Spec& spec, const Target& target, std::vector<KernelKey>& kernels)
      : target_(target), kernels_(kernels), hasF32Mask_(spec.mask == MaskKind::Additive),
        hasRandomInMemory_(spec.dropout > 0 && target.isCuda()) {}

  /// Adds the kernels that the JIT would compile for dense tensors, except at extreme lengths.
  void addSpecializedKernels(const CallConfig& config) {
    addKernel(config);
    for (const int64_t headMultiplier : {1, 128})
      for (const int64_t queries : {1, 4, 16, 64, 256, 4096})
        for (const int64_t keys : {64, 80, 1024, 16384})
          addKernel(withShape(config, headMultiplier, queries, keys));
  }

  /// For each optional feature alone, adds a long-sequence kernel and, for inference, a decode
  /// kernel.
  void addOptionalFeatureKernels(const CallConfig& config) {
    std::vector<CallConfig> configs{withField(config, &CallConfig::maskDims, kByBatch)};
    if (config.pass == Pass::Inference)
      configs.push_back(withField(config, &CallConfig::lse, true));
    if (hasF32Mask_) configs.push_back(withField(config, &CallConfig::f32Mask, true));
    if (hasRandomInMemory_) configs.push_back(withField(config, &CallConfig::randomInMemory, true));
    if (config.pass == Pass::Backward) {
      configs.push_back(withField(withField(config, &CallConfig::maskGradient, true),
                                  &CallConfig::maskDims, kByHead | kByQuery));
      configs.push_back(withField(config, &CallConfig::namedGradients, NamedGradients::All));
    }
    for (const CallConfig& featureConfig : configs) {
      addKernel(withShape(featureConfig, 128, 4096, 4096));
      if (config.pass == Pass::Inference) addKernel(withShape(featureConfig, 128, 1, 4096));
    }
    addKernel(withShape(config, 128, 4096, kLongSequenceLength));
  }

  /// Adds kernels for all remaining calls, which make no assumption about layouts or lengths.
  void addFallbackKernels(CallConfig config) {
    config.strided = true;
    config.maskDims = kByBatch | kByHead | kByQuery;
    // The most general configurations come first, so that they can cover later ones.
    CallConfig deterministic = config;
    deterministic.spec.deterministic = true;
    std::vector<CallConfig> configs{deterministic, config};
    const auto addCrossProduct = [&](auto member, auto value) {
      for (const CallConfig& other : std::vector(configs))
        configs.push_back(withField(other, member, value));
    };
    if (hasF32Mask_) addCrossProduct(&CallConfig::f32Mask, true);
    if (hasRandomInMemory_) addCrossProduct(&CallConfig::randomInMemory, true);
    for (CallConfig fallbackConfig : configs)
      for (const NamedGradients named :
           {NamedGradients::All, NamedGradients::Sinks, NamedGradients::None}) {
        fallbackConfig.namedGradients = named;
        addIfUncovered(fallbackConfig);
        addIfUncovered(withField(fallbackConfig, &CallConfig::lse, true));
        for (int dims = 0; config.pass == Pass::Backward && fallbackConfig.spec.mask && dims < 8;
             ++dims)
          addIfUncovered(withField(withField(fallbackConfig, &CallConfig::maskGradient, true),
                                   &CallConfig::maskDims, dims));
      }
  }

  /// A backward with no scores writes zeros.
  void addZeroFills(const SampleTensors& inputs) {
    for (const std::string& name : gradientNames(inputs)) {
      const DLTensor input = inputs.at(name.substr(2)).view();
      addZeroFill(Tensor::from("input", &input).element);
    }
    if (hasF32Mask_) addZeroFill(DataType::F32);
  }

private:
  void addZeroFill(DataType element) {
    addKernel(
        planZeroFill({.element = element, .shape = {1, 1, 1, 1}}, target_, /*gpu=*/-1).problem);
  }

  void addKernel(const Problem& problem, int processorCount) {
    const KernelKey key{problem.variant, selectSchedule(problem, processorCount), target_};
    if (!std::ranges::count(kernels_, key)) kernels_.push_back(key);
  }

  void addKernel(const Problem& problem) {
    addKernel(problem, getDefaultProcessorCount(target_));
    if (!target_.isCuda()) addKernel(problem, 64);
  }

  void addKernel(const CallConfig& config) {
    if (const auto problem = tryPlanProblem(config, target_)) addKernel(*problem);
  }

  /// The variant can depend on the sizes, so several values of each are planned.
  void addIfUncovered(CallConfig config) {
    for (const auto& [heads, kvHeads] : {std::pair(4, 2), {2, 2}})
      for (const int64_t queries : {int64_t{256}, int64_t{2}, kLongSequenceLength})
        for (const int64_t keys : {kLongSequenceLength, int64_t{4096}, int64_t{0}}) {
          config.spec.heads = heads;
          config.spec.kvHeads = kvHeads;
          const auto problem = tryPlanProblem(withShape(config, 1, queries, keys), target_);
          if (problem && !hasCompatibleKernel(kernels_, *problem))
            addKernel(*problem, getDefaultProcessorCount(target_));
        }
  }

  Target target_;
  std::vector<KernelKey>& kernels_;
  bool hasF32Mask_;
  bool hasRandomInMemory_;
};

} // namespace

void enumerateKernels(const Spec& spec, const Target& target, bool backward,
                      std::vector<KernelKey>& kernels) {
  Spec sample = spec.withSampleShape();
  sample.align = spec.align.value_or(Align::TopLeft);
  for (auto* size : {&sample.batch, &sample.heads, &sample.kvHeads, &sample.qLen, &sample.kvLen})
    *size = std::max<int64_t>(**size, 1);

  planProblem({sample}, target); // Throws if the spec itself is invalid.

  // A model that is trained with dropout runs inference without it.
  Spec inferenceSpec = sample;
  inferenceSpec.dropout = 0;
  std::vector<CallConfig> configs{{inferenceSpec}};
  if (backward) configs.insert(configs.end(), {{sample, Pass::Training}, {sample, Pass::Backward}});

  KernelEnumerator enumerator(sample, target, kernels);
  if (!backward) configs.push_back({sample});
  for (const CallConfig& config : configs) {
    enumerator.addSpecializedKernels(config);
    enumerator.addOptionalFeatureKernels(config);
    enumerator.addFallbackKernels(config);
  }
  if (!backward) return;
  enumerator.addFallbackKernels({sample}); // Dropout with no gradients, as under checkpointing.
  enumerator.addZeroFills(makeSampleInputs(sample));
}

bool hasCompatibleKernel(const std::vector<KernelKey>& kernels, const Problem& problem) {
  return std::ranges::any_of(kernels, [&](const KernelKey& key) {
    return key.target == problem.target &&
           estimateFallbackCost(key, problem.variant, problem.target);
  });
}

} // namespace attnc
