// Array libraries save lengths as int64 and masks as uint8, but kernels read int32 and bool.
#pragma once

#include "reference/HostTensor.h"

namespace attnc::cli {

/// True for signed and unsigned integers, but not for bool.
bool isIntegerType(DLDataType dtype);

/// Converts an integer tensor to bool, int32 or int64. Throws InputError, naming `name`, for a
/// value that `dtype` cannot represent. Every nonzero uint8 is true; other integers must be 0 or 1.
HostTensor convertIntegers(const std::string& name, HostTensor tensor, DLDataType dtype);

} // namespace attnc::cli
