#include "reference/HostTensor.h"

#include "support/ElementConversion.h"
#include "support/OutOfMemory.h"
#include "support/ResourceLimits.h"
#include "support/StringUtils.h"

#include <algorithm>

namespace attnc::cli {

bool isSameType(DLDataType first, DLDataType second) {
  return first.code == second.code && first.bits == second.bits;
}

double roundToDataType(DLDataType dtype, double value) {
  alignas(double) std::array<char, sizeof(double)> stored{};
  storeElement(dtype, stored.data(), 0, value);
  return loadElement(dtype, stored.data(), 0);
}

HostTensor::HostTensor(std::string_view name, DLDataType dtype, std::vector<int64_t> shape)
    : dtype_(dtype), shape_(std::move(shape)) {
  constexpr size_t alignment = 64;
  static const int64_t memoryLimitBytes = getMemoryLimitBytes();
  const std::optional<int64_t> bytes = computeByteCount(dtype_, shape_);
  if (!bytes || *bytes > memoryLimitBytes / 4)
    fail<InputError>(name, " has shape (", joined(shape_), "), but may take at most a quarter of ",
                     "this process's ", memoryLimitBytes >> 20, " MiB of memory");
  size_ = *bytes;
  data_.reset(static_cast<char*>(std::aligned_alloc(alignment, (size_ | (alignment - 1)) + 1)));
  if (!data_) throw OutOfMemoryError(*bytes, std::string(name).c_str());
}

std::optional<int64_t> HostTensor::computeByteCount(DLDataType dtype,
                                                    std::span<const int64_t> shape) {
  if (std::ranges::count(shape, 0)) return 0;
  int64_t bytes = dtype.bits / 8;
  for (const int64_t size : shape)
    if (__builtin_mul_overflow(bytes, size, &bytes)) return std::nullopt;
  return bytes;
}

int64_t HostTensor::size(int dim) const {
  const int index = dim - (ATTNC_MAX_RANK - static_cast<int>(shape_.size()));
  return index < 0 ? 1 : shape_[index];
}

double HostTensor::get(int64_t index) const { return loadElement(dtype_, data_.get(), index); }

void HostTensor::set(int64_t index, double value) {
  storeElement(dtype_, data_.get(), index, value);
}

DLTensor HostTensor::view() const {
  return {.data = data_.get(),
          .device = {kDLCPU, 0},
          .ndim = static_cast<int>(shape_.size()),
          .dtype = dtype_,
          .shape = const_cast<int64_t*>(shape_.data()),
          .strides = nullptr,
          .byte_offset = 0};
}

} // namespace attnc::cli
