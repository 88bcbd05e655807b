#include "support/ElementConversion.h"

#include <Eigen/Core>

namespace attnc {
namespace {

/// Calls `action` with a value of the C++ type that stores `dtype`.
template <typename Action> auto withStorageType(DLDataType dtype, Action action) {
  if (dtype.code == kDLBfloat) return action(Eigen::bfloat16());
  if (dtype.bits == 8) return action(uint8_t());
  if (dtype.code == kDLInt && dtype.bits == 32) return action(int32_t());
  if (dtype.code == kDLInt) return action(int64_t());
  if (dtype.bits == 16) return action(Eigen::half());
  if (dtype.bits == 32) return action(float());
  return action(double());
}

} // namespace

double loadElement(DLDataType dtype, const void* data, int64_t index) {
  return withStorageType(dtype, [&]<typename Stored>(Stored) {
    return static_cast<double>(static_cast<const Stored*>(data)[index]);
  });
}

void storeElement(DLDataType dtype, void* data, int64_t index, double value) {
  withStorageType(
      dtype, [&]<typename Stored>(Stored) { static_cast<Stored*>(data)[index] = Stored(value); });
}

} // namespace attnc
