#pragma once

#include <attnc/attnc.hpp>

#include <cstdlib>
#include <memory>
#include <span>
#include <vector>

namespace attnc::cli {

bool isSameType(DLDataType first, DLDataType second);

/// Rounds `value` to the nearest value of the floating-point type `dtype`.
double roundToDataType(DLDataType dtype, double value);

/// A row-major tensor in host memory.
class HostTensor {
public:
  /// Leaves the elements uninitialized. Throws InputError, which includes `name`, if the tensor
  /// exceeds a quarter of the process's memory limit.
  HostTensor(std::string_view name, DLDataType dtype, std::vector<int64_t> shape);

  /// Returns nullopt if the byte count overflows int64_t.
  static std::optional<int64_t> computeByteCount(DLDataType dtype, std::span<const int64_t> shape);

  DLDataType dtype() const { return dtype_; }
  const std::vector<int64_t>& shape() const { return shape_; }
  std::span<char> bytes() const { return {data_.get(), size_}; }
  int64_t getElementCount() const { return size_ / (dtype_.bits / 8); }

  /// Returns the size of `dim` in (batch, heads, length, dim). Omitted leading dims have size 1.
  int64_t size(int dim) const;

  double get(int64_t index) const;
  void set(int64_t index, double value);

  /// The returned DLTensor points into this object.
  DLTensor view() const;

private:
  DLDataType dtype_;
  std::vector<int64_t> shape_;
  size_t size_ = 0;
  std::unique_ptr<char, decltype(&std::free)> data_{nullptr, std::free};
};

} // namespace attnc::cli
