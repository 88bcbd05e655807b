#pragma once

#include "ir/spec/Spec.h"
#include "runtime/device/Limits.h"

#include <array>
#include <cstdint>
#include <span>
#include <string>

namespace attnc {

/// The size of a vectorized GPU access, and therefore the alignment that the fast paths require.
inline constexpr int kVectorBytes = 16;

enum Dim { kBatch, kHeads, kLength, kWidth };
using Sizes = std::array<int64_t, ATTNC_MAX_RANK>;

/// A caller's tensor, validated and normalized to rank 4 by prepending dims of size 1.
struct Tensor {
  const char* name = "";
  DataType element = DataType::F32;
  int gpu = -1; ///< The CUDA device, or -1 for the CPU.
  int rank = 0; ///< Before normalization.
  Sizes shape{};
  Sizes strides{};        ///< In elements. 0 for dims of size 1, and for an empty tensor.
  int64_t address = 0;    ///< Of the first element. 0 if the data pointer is null.
  bool isManaged = false; ///< In CUDA managed memory, which every GPU can access.

  /// Throws InputError if `tensor` is null or malformed, or has an unsupported dtype or device.
  static Tensor from(const char* name, const DLTensor* tensor);

  bool empty() const;
  /// Throws InputError unless the tensor is empty, or has a pointer aligned for its elements and
  /// to `alignment` bytes.
  void checkAddress(int alignment = 1) const;
  /// Throws InputError if elements share memory.
  void checkWritable() const;
  /// Throws InputError unless one device can access both this tensor and `q`.
  void checkDevice(const Tensor& q) const;

  std::string formatShape() const;
  std::string formatStrides() const;
  std::string formatDevice() const;
};

/// Returns a string such as "(2, 8, 64)".
std::string formatTuple(std::span<const int64_t> values);

/// These are conservative: they may report an overlap for rare interleaved layouts that no slicing
/// of a dense tensor produces.
bool hasInternalOverlap(const Tensor& tensor);
bool overlap(const Tensor& first, const Tensor& second);

} // namespace attnc
