#include "autotune/CandidateRunner.h"

#include "runtime/aot/SampleCalls.h"
#include "runtime/device/DeviceQuery.h"
#include "runtime/device/ParallelFor.h"
#include "support/ElementConversion.h"

#include <cmath>
#include <cstring>

namespace attnc {
namespace {

/// Inputs whose values do not affect run time. Random values best expose an incorrect kernel.
constexpr std::array<std::string_view, 5> kRandomInputs{"q", "k", "v", "d_out", "d_lse"};

bool isRandomInput(std::string_view name) { return std::ranges::count(kRandomInputs, name); }

bool isResult(std::string_view name, Direction direction) {
  if (direction == Direction::Backward) return name.starts_with("d_") && !isRandomInput(name);
  return name == "out" || name == "lse" || name == "statistics";
}

int getByteWidth(DLDataType dtype) { return dtype.bits / 8; }

/// Returns the bytes from the lowest to the highest address of `tensor`.
std::span<char> getMemorySpan(const SampleTensor& tensor) {
  int64_t minOffset = 0, elementCount = 1, rowMajorStride = 1;
  for (size_t dim = tensor.shape.size(); dim-- > 0; rowMajorStride *= tensor.shape[dim]) {
    if (tensor.shape[dim] == 0) return {};
    const int64_t extent =
        (tensor.strides.empty() ? rowMajorStride : tensor.strides[dim]) * (tensor.shape[dim] - 1);
    minOffset += std::min<int64_t>(extent, 0);
    elementCount += std::abs(extent);
  }
  const int elementBytes = getByteWidth(tensor.dtype);
  return {
      reinterpret_cast<char*>(reinterpret_cast<intptr_t>(tensor.data) + minOffset * elementBytes),
      static_cast<size_t>(elementCount * elementBytes)};
}

/// Points `tensor` at a new allocation with the same address modulo kVectorBytes.
std::span<char> reallocate(DeviceTimer& timer, SampleTensor& tensor) {
  const std::span<char> oldMemory = getMemorySpan(tensor);
  const auto oldStart = reinterpret_cast<intptr_t>(oldMemory.data());
  char* start = timer.allocate(oldMemory.size() + kVectorBytes) + (oldStart & (kVectorBytes - 1));
  tensor.data =
      start + (oldMemory.empty() ? 0 : reinterpret_cast<intptr_t>(tensor.data) - oldStart);
  return {start, oldMemory.size()};
}

/// Random generation is slow, so a large tensor repeats a pattern. The pattern's length is prime,
/// so that no tile size divides it.
void fillRandom(DeviceTimer& timer, const Spec& spec, const std::string& name, DLDataType dtype,
                std::span<char> memory) {
  std::string pattern(std::min<size_t>(memory.size(), 1'000'003 * size_t{1} * getByteWidth(dtype)),
                      '\0');
  fillSample(spec, name, {dtype, {std::ssize(pattern) / getByteWidth(dtype)}, {}, pattern.data()});
  for (size_t offset = 0; offset < memory.size(); offset += pattern.size())
    timer.copy(&memory[offset], pattern.data(), std::min(pattern.size(), memory.size() - offset));
}

struct ErrorStatistics {
  double squaredErrorSum = 0;
  double squaredReferenceSum = 0;
  double maxError = 0;
  double maxReference = 0;

  void add(const ErrorStatistics& other) {
    squaredErrorSum += other.squaredErrorSum;
    squaredReferenceSum += other.squaredReferenceSum;
    maxError = std::max(maxError, other.maxError);
    maxReference = std::max(maxReference, other.maxReference);
  }
};

/// Two correct results are each within the dtype's tolerance of the exact result. The maximum error
/// is also bounded, because a few incorrect elements barely change a large tensor's RMS error.
bool isClose(const std::string& bytes, const std::string& reference, DLDataType dtype,
             DataType kernelDtype) {
  constexpr int64_t chunkSize = 1 << 20;
  const int64_t count = bytes.size() / getByteWidth(dtype);
  std::vector<ErrorStatistics> partials((count + chunkSize - 1) / chunkSize);
  runParallelFor(partials.size(), [&](int64_t chunkIndex) {
    ErrorStatistics partial;
    for (int64_t index = chunkIndex * chunkSize;
         index < std::min(count, (chunkIndex + 1) * chunkSize); ++index) {
      const double value = loadElement(dtype, bytes.data(), index);
      const double expected = loadElement(dtype, reference.data(), index);
      // Padding between strided rows stays NaN, and a fully masked row has huge statistics.
      if (std::abs(expected) < 1e30)
        partial.add({std::pow(value - expected, 2), expected * expected, std::abs(value - expected),
                     std::abs(expected)});
      else if (value != expected && !(std::isnan(value) && std::isnan(expected)))
        partial.squaredErrorSum = NAN;
    }
    partials[chunkIndex] = partial;
  });
  ErrorStatistics total;
  for (const ErrorStatistics& partial : partials) total.add(partial);
  const double tolerance = kernelDtype == DataType::BF16  ? 1.6e-2
                           : kernelDtype == DataType::F16 ? 2e-3
                           : dtype.bits == 64             ? 2e-12
                                                          : 2e-5;
  return total.squaredErrorSum <= tolerance * tolerance * total.squaredReferenceSum &&
         total.maxError <= 2 * tolerance * total.maxReference;
}

} // namespace

CandidateRunner::CandidateRunner(const TuningProblem& tuningProblem, Dispatcher& dispatcher)
    : tuningProblem_(tuningProblem),
      timer_(DeviceTimer::create(tuningProblem.gpu, tuningProblem.stream)) {
  SampleTensors& tensors = tuningProblem_.tensors;
  for (auto& [name, tensor] : tensors)
    tensor.device =
        tuningProblem.gpu < 0 ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, tuningProblem.gpu};
  if (tuningProblem.randomInMemory) {
    char* counter = timer_->allocate(sizeof(uint64_t));
    timer_->poison(counter, sizeof(uint64_t));
    random_.seedAt = random_.offsetAt = reinterpret_cast<uint64_t*>(counter);
  }
  // A slice of a long KV cache spans far more memory than its elements need, so make it dense.
  const Problem problem = planCall(tensors, tuningProblem.direction).problem;
  for (const std::string name : {"q", "k", "v"}) {
    SampleTensors dense = tensors;
    dense[name].strides.clear();
    if (getMemorySpan(tensors[name]).size() > 4 * getMemorySpan(dense[name]).size() &&
        planCall(dense, tuningProblem.direction).problem == problem)
      tensors = dense;
  }

  for (auto& [name, tensor] : tensors) initializeTensor(name, tensor);
  if (tuningProblem.direction == Direction::Backward) {
    CallPlan forward = planCall(tensors, Direction::Forward);
    const auto& [variant, target, shape] = forward.problem;
    const KernelKey key{
        variant, selectSchedule(forward.problem, getProcessorCount(tuningProblem.gpu)), target};
    run(LoadedKernel(dispatcher.loadOrCompile(tuningProblem.spec, key), dispatcher.compiler()),
        forward);
  }
  calls_.push_back(planCall(tensors, tuningProblem.direction));
  addInputCopies();
}

CallPlan CandidateRunner::planCall(const SampleTensors& tensors, Direction direction) const {
  const Target target = tuningProblem_.gpu < 0 ? getHostTarget() : getGpuTarget(tuningProblem_.gpu);
  return planSample(tuningProblem_.spec, tensors, target, direction, random_);
}

void CandidateRunner::initializeTensor(const std::string& name, SampleTensor& tensor) {
  const SampleTensor original = tensor;
  const std::span<char> memory = reallocate(*timer_, tensor);
  if (memory.empty() || isResult(name, Direction::Forward) || isResult(name, Direction::Backward))
    return;
  if (isRandomInput(name)) {
    fillRandom(*timer_, tuningProblem_.spec, name, tensor.dtype, memory);
  } else if (original.data) {
    timer_->copy(memory.data(), getMemorySpan(original).data(), memory.size());
  } else {
    std::string values(memory.size(), '\0');
    fillSample(tuningProblem_.spec, name, {tensor.dtype, tensor.shape, {}, values.data()});
    timer_->copy(memory.data(), values.data(), values.size());
  }
}

// Launches rotate through copies of the inputs, because in a real model the inputs are not in the
// device's cache from the previous call.
void CandidateRunner::addInputCopies() {
  constexpr int64_t minWorkingSetBytes = 128 << 20;
  constexpr size_t maxCopyCount = 8;
  int64_t bytes = 0;
  for (const auto& [name, tensor] : tuningProblem_.tensors)
    if (isRandomInput(name)) bytes += getMemorySpan(tensor).size();
  while (calls_.size() < maxCopyCount && std::ssize(calls_) * bytes < minWorkingSetBytes &&
         4 * bytes < timer_->getAvailableBytes()) {
    SampleTensors tensors = tuningProblem_.tensors;
    for (auto& [name, tensor] : tensors)
      if (const std::span<char> oldMemory = getMemorySpan(tensor);
          isRandomInput(name) && !oldMemory.empty())
        timer_->copy(reallocate(*timer_, tensor).data(), oldMemory.data(), oldMemory.size());
    calls_.push_back(planCall(tensors, tuningProblem_.direction));
  }
}

void CandidateRunner::assignWorkspace(const LoadedKernel& kernel, CallPlan& call) {
  if (const size_t bytes = kernel.workspaceBytes(call); bytes > workspace_.size())
    workspace_ = {timer_->allocate(bytes), bytes};
  call.parameters[getParameterIndex("workspace")] = reinterpret_cast<int64_t>(workspace_.data());
  call.workspaceBytes = workspace_.size();
}

void CandidateRunner::run(const LoadedKernel& kernel, CallPlan& call) {
  assignWorkspace(kernel, call);
  if (!workspace_.empty()) timer_->poison(workspace_.data(), workspace_.size());
  timer_->measureSeconds([&](void* stream) { std::ignore = kernel.launch(call, stream); });
}

std::map<std::string, std::string> CandidateRunner::computeResults(const LoadedKernel& kernel) {
  std::map<std::string, std::span<char>> resultSpans;
  for (const auto& [name, tensor] : tuningProblem_.tensors)
    if (isResult(name, tuningProblem_.direction) && !getMemorySpan(tensor).empty())
      resultSpans[name] = getMemorySpan(tensor);
  for (const auto& [name, memory] : resultSpans) timer_->poison(memory.data(), memory.size());
  run(kernel, calls_.front());
  std::map<std::string, std::string> results;
  for (const auto& [name, memory] : resultSpans) {
    results[name].resize(memory.size());
    timer_->copy(results[name].data(), memory.data(), memory.size());
  }
  return results;
}

void CandidateRunner::setReference(const LoadedKernel& kernel) {
  referenceResults_ = computeResults(kernel);
}

bool CandidateRunner::matchesReference(const LoadedKernel& kernel) {
  return std::ranges::all_of(computeResults(kernel), [&](const auto& result) {
    const auto& [name, bytes] = result;
    return bytes == referenceResults_.at(name) ||
           (!tuningProblem_.spec.deterministic && !tuningProblem_.spec.batchInvariant &&
            isClose(bytes, referenceResults_.at(name), tuningProblem_.tensors.at(name).dtype,
                    call().problem.variant.element));
  });
}

double CandidateRunner::measureSeconds(const LoadedKernel& kernel, int launchCount) {
  for (CallPlan& call : calls_) assignWorkspace(kernel, call);
  const auto launchAll = [&](void* stream) {
    for (int launch = 0; launch < launchCount; ++launch)
      std::ignore = kernel.launch(calls_[nextCallIndex_++ % calls_.size()], stream);
  };
  return timer_->measureSeconds(launchAll) / launchCount;
}

} // namespace attnc
