#include "onnx/Node.h"

#include "support/StringUtils.h"

namespace attnc::onnx {
namespace {

DLDataType toDataType(ONNXTensorElementDataType type) {
  switch (type) {
  case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT16: return attnc::dataTypeOf(Dtype::F16);
  case ONNX_TENSOR_ELEMENT_DATA_TYPE_BFLOAT16: return attnc::dataTypeOf(Dtype::BF16);
  case ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT: return attnc::dataTypeOf(Dtype::F32);
  case ONNX_TENSOR_ELEMENT_DATA_TYPE_DOUBLE: return attnc::dataTypeOf(Dtype::F64);
  case ONNX_TENSOR_ELEMENT_DATA_TYPE_BOOL: return kBoolDataType;
  case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32: return {kDLInt, 32, 1};
  case ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64: return {kDLInt, 64, 1};
  default:
    fail<UnsupportedError>("a tensor has ONNX element type ", static_cast<int>(type),
                           ", but must be float16, bfloat16, float, double, bool, int32 or int64");
  }
}

DLDevice getDevice(const OrtMemoryInfo* memory) {
  OrtMemoryInfoDeviceType type{};
  ort->MemoryInfoGetDeviceType(memory, &type);
  if (type == OrtMemoryInfoDeviceType_CPU) return {kDLCPU, 0};
  int id = 0;
  checkStatus(ort->MemoryInfoGetId(memory, &id));
  return {kDLCUDA, id};
}

/// Releases `status`. ONNX Runtime reports a missing attribute as an error.
bool isAttributePresent(OrtStatus* status) {
  ort->ReleaseStatus(status);
  return !status;
}

} // namespace

void checkStatus(OrtStatus* status) {
  const std::unique_ptr<OrtStatus, decltype(ort->ReleaseStatus)> owned(status, ort->ReleaseStatus);
  if (status) throw SystemError(ort->GetErrorMessage(status));
}

Operand::Operand(const OrtValue* value)
    : DLTensor{nullptr, {kDLCPU, 0}, 0, {}, nullptr, nullptr, 0} {
  OrtTensorTypeAndShapeInfo* info = nullptr;
  checkStatus(ort->GetTensorTypeAndShape(value, &info));
  const std::shared_ptr<void> owned(info, ort->ReleaseTensorTypeAndShapeInfo);
  ONNXTensorElementDataType type{};
  checkStatus(ort->GetTensorElementType(info, &type));
  dtype = toDataType(type);

  size_t rank = 0;
  checkStatus(ort->GetDimensionsCount(info, &rank));
  shape_.resize(rank);
  checkStatus(ort->GetDimensions(info, shape_.data(), rank));
  strides_.resize(rank, 1);
  for (size_t dim = rank; dim > 1; --dim) strides_[dim - 2] = strides_[dim - 1] * shape_[dim - 1];
  updateShapePointers();

  // The C API has no read-only accessor for tensor data.
  checkStatus(ort->GetTensorMutableData(const_cast<OrtValue*>(value), &data));
  checkStatus(ort->GetTensorMemoryInfo(value, &memory));
  device = getDevice(memory);
}

void Operand::updateShapePointers() {
  ndim = static_cast<int>(shape_.size());
  shape = shape_.data();
  strides = strides_.data();
}

void Operand::splitHeads(int64_t heads) {
  const int64_t dim = shape_[2] / heads;
  shape_ = {shape_[0], heads, shape_[1], dim};
  strides_ = {strides_[0], dim, strides_[1], 1};
  updateShapePointers();
}

void Operand::narrow(int dim, int64_t first, int64_t count) {
  byte_offset += first * strides_[dim] * (dtype.bits / 8);
  shape_[dim] = count;
}

std::optional<int64_t> Attributes::getInt(const char* name) const {
  int64_t value = 0;
  if (!isAttributePresent(ort->KernelInfoGetAttribute_int64(info_, name, &value))) return {};
  return value;
}

std::optional<float> Attributes::getFloat(const char* name) const {
  float value = 0;
  if (!isAttributePresent(ort->KernelInfoGetAttribute_float(info_, name, &value))) return {};
  return value;
}

std::optional<std::string> Attributes::getString(const char* name) const {
  size_t size = 0;
  if (!isAttributePresent(ort->KernelInfoGetAttribute_string(info_, name, nullptr, &size)))
    return {};
  std::string value(size, '\0');
  checkStatus(ort->KernelInfoGetAttribute_string(info_, name, value.data(), &size));
  value.pop_back(); // The null terminator.
  return value;
}

size_t NodeInvocation::getInputCount() const {
  size_t count = 0;
  checkStatus(ort->KernelContext_GetInputCount(context_, &count));
  return count;
}

size_t NodeInvocation::getOutputCount() const {
  size_t count = 0;
  checkStatus(ort->KernelContext_GetOutputCount(context_, &count));
  return count;
}

Operand* NodeInvocation::wrapValue(const OrtValue* value) {
  return value ? operands_.emplace_back(std::make_unique<Operand>(value)).get() : nullptr;
}

Operand* NodeInvocation::getInput(size_t index) {
  const OrtValue* value = nullptr;
  if (index < getInputCount()) checkStatus(ort->KernelContext_GetInput(context_, index, &value));
  return wrapValue(value);
}

Operand* NodeInvocation::getOutput(size_t index, std::span<const int64_t> shape) {
  OrtValue* value = nullptr;
  if (index < getOutputCount())
    checkStatus(ort->KernelContext_GetOutput(context_, index, shape.data(), shape.size(), &value));
  return wrapValue(value);
}

Operand* NodeInvocation::getOutput(size_t index, const Layout& layout) {
  return getOutput(index, std::span(layout.shape).first(layout.ndim));
}

void* NodeInvocation::getStream() const {
  void* stream = nullptr;
  checkStatus(ort->KernelContext_GetGPUComputeStream(context_, &stream));
  return stream;
}

std::shared_ptr<void> NodeInvocation::allocateWorkspace(const Operand& deviceReference,
                                                        int64_t bytes) const {
  if (bytes == 0) return {};
  OrtAllocator* allocator = nullptr;
  checkStatus(ort->KernelContext_GetAllocator(context_, deviceReference.memory, &allocator));
  const std::shared_ptr<OrtAllocator> owner(allocator, ort->ReleaseAllocator);
  // A scratch buffer belongs to the node's stream, so it may be freed while kernels are queued.
  // It needs a stream, which a node on the CPU lacks.
  void* memory = nullptr;
  checkStatus(
      deviceReference.device.device_type == kDLCPU
          ? ort->AllocatorAlloc(allocator, bytes, &memory)
          : ort->KernelContext_GetScratchBuffer(context_, deviceReference.memory, bytes, &memory));
  return {memory, [owner](void* pointer) { owner->Free(owner.get(), pointer); }};
}

} // namespace attnc::onnx
