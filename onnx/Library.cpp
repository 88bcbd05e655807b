// The ops' signatures, and the entry point that registers them. See docs/onnx.md.
#include "onnx/Node.h"

#include <attnc/threads.hpp>

#include <deque>
#include <mutex>

namespace attnc::onnx {
namespace {

/// ONNX Runtime 1.18. Newer releases support this API version, regardless of the headers used.
constexpr uint32_t kApiVersion = 18;
static_assert(ORT_API_VERSION >= kApiVersion);

using ElementType = ONNXTensorElementDataType;
constexpr ElementType kAny = ONNX_TENSOR_ELEMENT_DATA_TYPE_UNDEFINED;
constexpr ElementType kInt32 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32;
constexpr ElementType kInt64 = ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64;
constexpr ElementType kFloat = ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
constexpr ElementType kDouble = ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE;

struct OperandSignature {
  ElementType type;
  OrtCustomOpInputOutputCharacteristic presence = INPUT_OUTPUT_REQUIRED;
  OrtMemType memory = OrtMemTypeDefault;
};

struct Signature {
  const char* name;
  Kernel (*create)(const Attributes&);
  std::vector<OperandSignature> inputs;
  std::vector<OperandSignature> outputs;
};

std::vector<Signature> getSignatures(ElementType type) {
  const auto optional = [](ElementType elementType) {
    return OperandSignature{elementType, INPUT_OUTPUT_OPTIONAL};
  };
  const ElementType computeType = type == kDouble ? kDouble : kFloat;
  const OperandSignature tensor{type};
  const OperandSignature hostInt64{kInt64, INPUT_OUTPUT_OPTIONAL, OrtMemTypeCPUInput};
  const OperandSignature named{kAny, INPUT_OUTPUT_VARIADIC};
  return {
      {"Attention",
       createAttentionKernel,
       {tensor, tensor, tensor, optional(kAny), hostInt64, optional(kInt32)},
       {tensor}},
      {"Forward",
       createForwardKernel,
       {tensor, tensor, tensor, named},
       {tensor, optional(computeType), optional(computeType)}},
      {"Backward",
       createBackwardKernel,
       {tensor, tensor, tensor, tensor, {computeType}, tensor, named},
       {named}},
  };
}

/// Converts an exception from `callable` to an OrtStatus: none may propagate into ONNX Runtime.
template <typename Callable> OrtStatus* translateExceptions(Callable callable) noexcept {
  try {
    callable();
    return nullptr;
  } catch (const InputError& error) {
    return ort->CreateStatus(ORT_INVALID_ARGUMENT, error.what());
  } catch (const std::exception& error) {
    return ort->CreateStatus(ORT_FAIL, error.what());
  }
}

/// The session's threads spin-wait between nodes, so attnc's own pool would compete with them for
/// cores. The API does not expose their count, but surplus tasks find no work left and return.
class SessionThreads final : public BorrowedThreads {
public:
  explicit SessionThreads(const OrtKernelContext* node) : BorrowedThreads(threads()), node_(node) {}

  void run(int taskCount, Task task, void* context) override {
    auto callable = [&] { task(context); };
    const auto call = [](void* closure, size_t) { (*static_cast<decltype(callable)*>(closure))(); };
    checkStatus(ort->KernelContext_ParallelFor(node_, call, taskCount, 0, &callable));
  }

private:
  const OrtKernelContext* node_;
};

struct Operator : OrtCustomOp {
  Signature signature;
  const char* provider;

  static const Operator& fromBase(const OrtCustomOp* op) {
    return *static_cast<const Operator*>(op);
  }
  static const OperandSignature& getInput(const OrtCustomOp* op, size_t i) {
    return fromBase(op).signature.inputs[i];
  }
  static const OperandSignature& getOutput(const OrtCustomOp* op, size_t i) {
    return fromBase(op).signature.outputs[i];
  }

  Operator(Signature opSignature, const char* providerName)
      : OrtCustomOp{}, signature(std::move(opSignature)), provider(providerName) {
    version = kApiVersion;
    GetName = [](auto* op) noexcept { return fromBase(op).signature.name; };
    GetExecutionProviderType = [](auto* op) noexcept { return fromBase(op).provider; };
    GetInputTypeCount = [](auto* op) noexcept { return fromBase(op).signature.inputs.size(); };
    GetInputType = [](auto* op, size_t i) noexcept { return getInput(op, i).type; };
    GetInputCharacteristic = [](auto* op, size_t i) noexcept { return getInput(op, i).presence; };
    GetInputMemoryType = [](auto* op, size_t i) noexcept { return getInput(op, i).memory; };
    GetOutputTypeCount = [](auto* op) noexcept { return fromBase(op).signature.outputs.size(); };
    GetOutputType = [](auto* op, size_t i) noexcept { return getOutput(op, i).type; };
    GetOutputCharacteristic = [](auto* op, size_t i) noexcept { return getOutput(op, i).presence; };
    GetVariadicInputMinArity = GetVariadicOutputMinArity = GetVariadicInputHomogeneity =
        GetVariadicOutputHomogeneity = [](auto*) noexcept { return 0; };

    CreateKernelV2 = [](auto* op, auto*, const OrtKernelInfo* info, void** kernel) noexcept {
      return translateExceptions([&] {
        *kernel =
            std::make_unique<Kernel>(fromBase(op).signature.create(Attributes(info))).release();
      });
    };
    KernelComputeV2 = [](void* kernel, OrtKernelContext* context) noexcept {
      return translateExceptions([&] {
        SessionThreads borrowed(context);
        NodeInvocation invocation(context);
        (*static_cast<const Kernel*>(kernel))(invocation);
      });
    };
    KernelDestroy = [](void* kernel) noexcept { delete static_cast<Kernel*>(kernel); };
  }
};

/// The domain must outlive every session, so it is never released.
OrtCustomOpDomain* createDomain() {
  static auto& operators = *new std::deque<Operator>;
  OrtCustomOpDomain* domain = nullptr;
  checkStatus(ort->CreateCustomOpDomain("attnc", &domain));
  const auto add = [&](const char* provider, const std::vector<Signature>& signatures) {
    for (const Signature& signature : signatures)
      checkStatus(ort->CustomOpDomain_Add(domain, &operators.emplace_back(signature, provider)));
  };
  const char* const cpu = "CPUExecutionProvider";
  for (const char* provider : {cpu, "CUDAExecutionProvider"})
    for (const ElementType type :
         {kFloat, ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16, ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16})
      add(provider, getSignatures(type));
  add(cpu, getSignatures(kDouble));
  add(cpu, {{"RandomState", createRandomStateKernel, {}, {{kInt64}}}});
  return domain;
}

} // namespace
} // namespace attnc::onnx

extern "C" ATTNC_API OrtStatus* RegisterCustomOps(OrtSessionOptions* options,
                                                  const OrtApiBase* base) {
  using namespace attnc::onnx;
  static std::once_flag once;
  std::call_once(once, [&] { ort = base->GetApi(kApiVersion); });
  if (!ort)
    return base->GetApi(1)->CreateStatus(ORT_FAIL, "attnc needs ONNX Runtime 1.18 or newer");
  return translateExceptions([&] {
    static OrtCustomOpDomain* const domain = createDomain();
    checkStatus(ort->AddCustomOpDomain(options, domain));
  });
}
