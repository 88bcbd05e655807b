#include "runtime/call/Tensor.h"

#include "ir/spec/Spec.h"
#include "support/StringUtils.h"

#include <algorithm>
#include <cstdlib>

namespace attnc {
namespace {

std::string formatDtype(DLDataType dtype) {
  constexpr std::array typeNames{"int", "uint", "float", "handle", "bfloat", "complex", "bool"};
  const std::string lanes = dtype.lanes == 1 ? "" : concat("x", dtype.lanes);
  if (dtype.code >= typeNames.size())
    return concat("code ", +dtype.code, " of ", +dtype.bits, " bits");
  return concat(typeNames[dtype.code], +dtype.bits, lanes);
}

DataType convertDtype(const char* name, DLDataType dtype) {
  if (dtype.lanes == 1) {
    if (dtype.code == kDLFloat && dtype.bits == 16) return DataType::F16;
    if (dtype.code == kDLFloat && dtype.bits == 32) return DataType::F32;
    if (dtype.code == kDLFloat && dtype.bits == 64) return DataType::F64;
    if (dtype.code == kDLBfloat && dtype.bits == 16) return DataType::BF16;
    if (dtype.code == ATTNC_DL_BOOL && dtype.bits == 8) return DataType::Bool;
    if (dtype.code == kDLInt && dtype.bits == 32) return DataType::I32;
    if (dtype.code == kDLInt && dtype.bits == 64) return DataType::I64;
  }
  fail<UnsupportedError>(name, " has dtype ", formatDtype(dtype),
                         ", but must be f16, bf16, f32 or f64, or bool for a mask, or bool, i32 or "
                         "i64 for a named tensor");
}

int getGpuOrdinal(const char* name, const DLDevice& device) {
  const int type = device.device_type;
  if (type == kDLCPU || type == kDLCUDAHost) return -1;
  if (type == kDLROCM)
    fail<UnsupportedError>(name, " is on a ROCm device, but attnc supports only NVIDIA GPUs");
  if (type != kDLCUDA && type != kDLCUDAManaged)
    fail<UnsupportedError>(name, " is on DLPack device type ", type,
                           ", but must be on the CPU or a CUDA device");
  if (device.device_id < 0)
    fail<InputError>(name, " is on CUDA device ", device.device_id, ", but devices count from 0");
  return device.device_id;
}

/// The bytes [begin, begin + size).
struct ByteRange {
  int64_t begin = 0;
  int64_t size = 0;
};

/// Ignores the dims whose byte stride is a multiple of `period`, unless `period` is 0.
ByteRange getByteRange(const Tensor& tensor, int64_t period = 0) {
  const int bytes = getByteWidth(tensor.element);
  ByteRange range{tensor.address, bytes};
  for (int dim = 0; dim < ATTNC_MAX_RANK; ++dim) {
    const int64_t stride = tensor.strides[dim] * bytes;
    if (period && stride % period == 0) continue;
    const int64_t lastOffset = stride * (tensor.shape[dim] - 1);
    range.begin += std::min<int64_t>(lastOffset, 0);
    range.size += std::abs(lastOffset);
  }
  return range;
}

} // namespace

Tensor Tensor::from(const char* name, const DLTensor* tensor) {
  if (!tensor) fail<InputError>(name, " is missing");
  if (tensor->ndim < 0 || tensor->ndim > ATTNC_MAX_RANK)
    fail<InputError>(name, " has ", tensor->ndim,
                     " dims, but can have at most 4: (batch, heads, length, dim)");
  if (tensor->ndim > 0 && !tensor->shape) fail<InputError>(name, " has a null shape");

  Tensor result{.name = name,
                .element = convertDtype(name, tensor->dtype),
                .gpu = getGpuOrdinal(name, tensor->device),
                .rank = tensor->ndim,
                .shape = {1, 1, 1, 1},
                .isManaged = tensor->device.device_type == kDLCUDAManaged};
  if (tensor->data)
    result.address = reinterpret_cast<uintptr_t>(tensor->data) + tensor->byte_offset;
  const int prependedDimCount = ATTNC_MAX_RANK - result.rank;
  std::copy_n(tensor->shape, result.rank, result.shape.begin() + prependedDimCount);
  for (const int64_t size : result.shape)
    if (size < 0 || size > kMaxSize)
      fail<InputError>(name, " has shape ", result.formatShape(), ", but sizes must be from 0 to ",
                       kMaxSize);
  if (result.empty()) return result;

  int64_t rowMajorStride = 1;
  for (int dim = ATTNC_MAX_RANK - 1; dim >= prependedDimCount; --dim) {
    const int64_t size = result.shape[dim];
    if (size == 1) continue;
    const int64_t stride =
        tensor->strides ? tensor->strides[dim - prependedDimCount] : rowMajorStride;
    if (std::abs(static_cast<double>(stride)) * size * getByteWidth(result.element) > kMaxSpanBytes)
      fail<InputError>(name, " has shape ", result.formatShape(), " and a stride of ", stride,
                       ", so it spans more than the limit of 2^56 bytes");
    result.strides[dim] = stride;
    rowMajorStride = stride * size;
  }
  return result;
}

bool Tensor::empty() const { return std::ranges::find(shape, 0) != shape.end(); }

void Tensor::checkAddress(int alignment) const {
  if (empty()) return;
  if (!address) fail<InputError>(name, " has shape ", formatShape(), ", but a null data pointer");
  const int multiple = std::max(alignment, getByteWidth(element));
  if (address & (multiple - 1))
    fail<InputError>(name, " starts at address ", reinterpret_cast<void*>(address), ", but ",
                     alignment > 1 ? "its" : nameOf(element), " data must start at a multiple of ",
                     multiple);
}

void Tensor::checkWritable() const {
  if (hasInternalOverlap(*this))
    fail<InputError>(name, " has shape ", formatShape(), " and strides ", formatStrides(),
                     ", so its elements overlap. Each needs memory of its own");
}

void Tensor::checkDevice(const Tensor& q) const {
  const bool isShared = (isManaged || q.isManaged) && gpu >= 0 && q.gpu >= 0;
  if (gpu != q.gpu && !isShared)
    fail<InputError>(name, " is on device ", formatDevice(), ", but q is on ", q.formatDevice());
}

std::string Tensor::formatShape() const { return formatTuple(std::span(shape).last(rank)); }

std::string Tensor::formatStrides() const { return formatTuple(std::span(strides).last(rank)); }

std::string Tensor::formatDevice() const { return gpu < 0 ? "cpu" : concat("cuda:", gpu); }

std::string formatTuple(std::span<const int64_t> values) { return "(" + joined(values) + ")"; }

bool hasInternalOverlap(const Tensor& tensor) {
  if (tensor.empty()) return false;
  // Each dim's stride must be at least the extent of all other dims with no larger stride.
  for (int dim = 0; dim < ATTNC_MAX_RANK; ++dim) {
    const int64_t stride = std::abs(tensor.strides[dim]);
    int64_t innerExtent = 1;
    for (int other = 0; other < ATTNC_MAX_RANK; ++other) {
      const int64_t otherStride = std::abs(tensor.strides[other]);
      if (other != dim && otherStride <= stride)
        innerExtent += otherStride * (tensor.shape[other] - 1);
    }
    if (tensor.shape[dim] > 1 && stride < innerExtent) return true;
  }
  return false;
}

bool overlap(const Tensor& first, const Tensor& second) {
  if (first.empty() || second.empty()) return false;
  const ByteRange firstRange = getByteRange(first);
  const ByteRange secondRange = getByteRange(second);
  const int64_t distance = secondRange.begin - firstRange.begin;
  if (distance >= firstRange.size || -distance >= secondRange.size) return false;

  // Slices of one packed buffer interleave. They are disjoint if their byte ranges are disjoint
  // modulo one of their strides.
  const auto isDisjointModulo = [&](int64_t period) {
    if (period == 0) return false;
    const ByteRange firstResidues = getByteRange(first, period);
    const ByteRange secondResidues = getByteRange(second, period);
    const int64_t offset =
        ((secondResidues.begin - firstResidues.begin) % period + period) % period;
    return offset >= firstResidues.size && offset + secondResidues.size <= period;
  };
  for (const Tensor* tensor : {&first, &second})
    for (const int64_t stride : tensor->strides)
      if (isDisjointModulo(std::abs(stride) * getByteWidth(tensor->element))) return false;
  return true;
}

} // namespace attnc
