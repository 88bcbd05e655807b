// Plays ONNX Runtime's part for one node at a time. Its CUDA provider cannot run on the simulator.
#pragma once

#include <onnxruntime_c_api.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>
#include <numeric>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

// The interface leaves these types incomplete.
struct OrtStatus {
  std::string message;
};

struct OrtMemoryInfo {
  int gpu = -1;
};

struct OrtTensorTypeAndShapeInfo {
  ONNXTensorElementDataType type{};
  std::vector<int64_t> shape;

  int64_t count() const {
    return std::accumulate(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  }
};

struct OrtValue : OrtTensorTypeAndShapeInfo {
  OrtMemoryInfo memory;
  void* data = nullptr;
};

struct OrtKernelInfo : std::map<std::string, std::variant<int64_t, std::string>> {
  using map::map;
};

struct OrtKernelContext {
  std::vector<const OrtValue*> inputs;
  std::vector<OrtValue*> outputs; ///< Allocated beforehand, as a capture requires.
  void* stream = nullptr;
  OrtValue* scratch = nullptr; ///< Of floats.
};

extern "C" OrtStatus* RegisterCustomOps(OrtSessionOptions* options, const OrtApiBase* base);

namespace attnc::test {

inline std::vector<const OrtCustomOp*> registeredOps;
inline int buffersInUse = 0;

template <typename Result, typename Value> OrtStatus* give(Result* result, Value value) noexcept {
  *result = value;
  return nullptr;
}

inline OrtStatus* refuse(const char* why) { return new OrtStatus{why}; }

template <typename Value> const Value* attribute(const OrtKernelInfo* info, const char* name) {
  const auto found = info->find(name);
  return found == info->end() ? nullptr : std::get_if<Value>(&found->second);
}

inline void addTensorCalls(OrtApi& api) {
  api.GetTensorTypeAndShape = [](auto* value, auto** out) noexcept {
    return give(out, const_cast<OrtValue*>(value));
  };
  api.ReleaseTensorTypeAndShapeInfo = [](auto*) noexcept {};
  api.GetTensorElementType = [](auto* info, auto* out) noexcept { return give(out, info->type); };
  api.GetDimensionsCount = [](auto* in, auto* out) noexcept { return give(out, in->shape.size()); };
  api.GetDimensions = [](auto* info, int64_t* out, size_t) noexcept -> OrtStatus* {
    std::ranges::copy(info->shape, out);
    return nullptr;
  };
  api.GetTensorMutableData = [](auto* in, void** out) noexcept { return give(out, in->data); };
  api.GetTensorMemoryInfo = [](auto* in, auto** out) noexcept { return give(out, &in->memory); };
  api.MemoryInfoGetId = [](auto* memory, int* out) noexcept { return give(out, memory->gpu); };
  api.MemoryInfoGetDeviceType = [](auto* memory, auto* out) noexcept {
    *out = memory->gpu < 0 ? OrtMemoryInfoDeviceType_CPU : OrtMemoryInfoDeviceType_GPU;
  };
}

inline void addAttributeCalls(OrtApi& api) {
  api.KernelInfoGetAttribute_float = [](auto*, auto*, auto*) noexcept { return refuse("none"); };
  api.KernelInfoGetAttribute_int64 = [](auto* info, auto* name, auto* out) noexcept {
    const auto* value = attribute<int64_t>(info, name);
    return value ? give(out, *value) : refuse("none");
  };
  api.KernelInfoGetAttribute_string = [](auto* info, auto* name, char* out, auto* size) noexcept {
    const auto* value = attribute<std::string>(info, name);
    if (value && out) std::memcpy(out, value->c_str(), *size);
    return value ? give(size, value->size() + 1) : refuse("none");
  };
}

inline OrtStatus* takeScratch(const OrtValue& scratch, size_t bytes, void** out) {
  if (bytes > scratch.count() * sizeof(float)) return refuse("out of memory");
  ++buffersInUse;
  return give(out, scratch.data);
}

inline void addContextCalls(OrtApi& api) {
  static const OrtKernelContext* allocating = nullptr;
  static OrtAllocator allocator{};
  allocator.Free = [](auto*, void*) noexcept { --buffersInUse; };
  api.KernelContext_GetInputCount = [](auto* node, auto* out) noexcept {
    return give(out, node->inputs.size());
  };
  api.KernelContext_GetOutputCount = [](auto* node, auto* out) noexcept {
    return give(out, node->outputs.size());
  };
  api.KernelContext_GetInput = [](auto* node, size_t index, auto** out) noexcept {
    return give(out, node->inputs[index]);
  };
  api.KernelContext_GetOutput = [](auto* node, size_t i, auto* dims, size_t n,
                                   auto** out) noexcept {
    OrtValue* value = node->outputs[i];
    const bool fits = !value || std::ranges::equal(value->shape, std::vector(dims, dims + n));
    return fits ? give(out, value) : refuse("an output has another shape");
  };
  api.KernelContext_GetGPUComputeStream = [](auto* node, void** out) noexcept {
    return give(out, node->stream);
  };
  api.KernelContext_ParallelFor = [](auto*, auto* task, size_t, size_t, void* data) noexcept {
    task(data, 0);
    return static_cast<OrtStatus*>(nullptr);
  };
  api.KernelContext_GetAllocator = [](auto* node, auto*, auto** out) noexcept {
    allocating = node;
    return give(out, &allocator);
  };
  api.ReleaseAllocator = [](auto*) noexcept {};
  api.AllocatorAlloc = [](auto*, size_t bytes, void** out) noexcept {
    return allocating->stream ? refuse("memory that is not the stream's")
                              : takeScratch(*allocating->scratch, bytes, out);
  };
  api.KernelContext_GetScratchBuffer = [](auto* node, auto*, size_t bytes, void** out) noexcept {
    return node->stream ? takeScratch(*node->scratch, bytes, out) : refuse("no stream");
  };
}

inline const OrtApi* fakeApi(uint32_t /*version*/) noexcept {
  static OrtApi api{};
  api.CreateStatus = [](auto, const char* message) noexcept { return refuse(message); };
  api.GetErrorMessage = [](auto* status) noexcept { return status->message.c_str(); };
  api.ReleaseStatus = [](auto* status) noexcept { delete status; };
  api.CreateCustomOpDomain = [](auto*, auto** out) noexcept { return give(out, nullptr); };
  api.AddCustomOpDomain = [](auto*, auto*) noexcept -> OrtStatus* { return nullptr; };
  api.CustomOpDomain_Add = [](auto*, auto* op) noexcept -> OrtStatus* {
    registeredOps.push_back(op);
    return nullptr;
  };
  addTensorCalls(api);
  addAttributeCalls(api);
  addContextCalls(api);
  return &api;
}

/// Finds the op for the provider and dtype of the first input, and runs it.
inline void runNode(std::string_view name, const OrtKernelInfo& info, OrtKernelContext node) {
  const auto check = [](OrtStatus* status) {
    if (status) throw std::runtime_error(status->message);
  };
  const OrtApiBase base{fakeApi, nullptr};
  check(RegisterCustomOps(nullptr, &base));
  const OrtValue& q = *node.inputs[0];
  const std::string provider = q.memory.gpu < 0 ? "CPUExecutionProvider" : "CUDAExecutionProvider";
  const auto found = std::ranges::find_if(registeredOps, [&](const OrtCustomOp* op) {
    return op->GetName(op) == name && op->GetExecutionProviderType(op) == provider &&
           op->GetInputType(op, 0) == q.type;
  });
  if (found == registeredOps.end()) throw std::runtime_error("no such op");
  const OrtCustomOp& op = **found;
  for (size_t i = 0; i < std::min(node.inputs.size(), op.GetInputTypeCount(&op)); ++i) {
    const int gpu = op.GetInputMemoryType(&op, i) == OrtMemTypeCPUInput ? -1 : q.memory.gpu;
    if (node.inputs[i] && node.inputs[i]->memory.gpu != gpu)
      throw std::runtime_error("the op wants an input on another device");
  }
  void* kernel = nullptr;
  check(op.CreateKernelV2(&op, fakeApi(0), &info, &kernel));
  OrtStatus* const status = op.KernelComputeV2(kernel, &node);
  op.KernelDestroy(kernel);
  check(status);
}

} // namespace attnc::test
