// Wraps a node's attributes, inputs and outputs from ONNX Runtime's C API.
#pragma once

#include <attnc/attnc.hpp>
#include <onnxruntime_c_api.h>

#include <functional>
#include <memory>
#include <span>

namespace attnc::onnx {

/// Set when the library is registered.
inline const OrtApi* ort = nullptr;

/// Throws SystemError if a call of `ort` failed.
void checkStatus(OrtStatus* status);

/// A view of a tensor that ONNX Runtime owns. The DLTensor base points into this object, so it is
/// neither copyable nor movable.
class Operand : public DLTensor {
public:
  explicit Operand(const OrtValue* value);
  Operand(const Operand&) = delete;
  Operand& operator=(const Operand&) = delete;

  /// Reinterprets (batch, length, heads * dim) as (batch, heads, length, dim).
  void splitHeads(int64_t heads);
  /// Restricts `dim` to the range [first, first + count).
  void narrow(int dim, int64_t first, int64_t count);

  const OrtMemoryInfo* memory = nullptr;

private:
  void updateShapePointers();

  std::vector<int64_t> shape_;
  std::vector<int64_t> strides_;
};

class Attributes {
public:
  explicit Attributes(const OrtKernelInfo* info) : info_(info) {}

  std::optional<int64_t> getInt(const char* name) const;
  std::optional<float> getFloat(const char* name) const;
  std::optional<std::string> getString(const char* name) const;

private:
  const OrtKernelInfo* info_;
};

/// One execution of a node. It owns the operands that it returns.
class NodeInvocation {
public:
  explicit NodeInvocation(OrtKernelContext* context) : context_(context) {}

  size_t getInputCount() const;
  size_t getOutputCount() const;
  /// `getInput` and `getOutput` return null for an optional operand that the node omits.
  Operand* getInput(size_t index);
  Operand* getOutput(size_t index, std::span<const int64_t> shape);
  Operand* getOutput(size_t index, const Layout& layout);

  /// Runs `call` on the node's stream, with a workspace from the session's allocator.
  template <typename Args, typename Result>
  void launch(Result (*call)(const Spec&, const Args&), const Spec& spec, Args args) const {
    args.stream = getStream();
    args.workspaceBytes = workspaceBytes(spec, args);
    const auto memory =
        allocateWorkspace(*static_cast<const Operand*>(args.q), args.workspaceBytes);
    args.workspace = memory.get();
    call(spec, args);
  }

private:
  void* getStream() const;
  std::shared_ptr<void> allocateWorkspace(const Operand& deviceReference, int64_t bytes) const;
  Operand* wrapValue(const OrtValue* value);

  OrtKernelContext* context_;
  std::vector<std::unique_ptr<Operand>> operands_;
};

/// Runs a node. Sessions call it from several threads at once.
using Kernel = std::function<void(NodeInvocation&)>;

Kernel createAttentionKernel(const Attributes& attributes);
Kernel createForwardKernel(const Attributes& attributes);
Kernel createBackwardKernel(const Attributes& attributes);
Kernel createRandomStateKernel(const Attributes& attributes);

} // namespace attnc::onnx
