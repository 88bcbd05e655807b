// Elements of any dtype in host memory, as doubles.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>

namespace attnc {

double loadElement(DLDataType dtype, const void* data, int64_t index);

/// Stores the nearest value that `dtype` can hold.
void storeElement(DLDataType dtype, void* data, int64_t index, double value);

} // namespace attnc
