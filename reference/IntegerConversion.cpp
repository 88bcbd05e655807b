#include "reference/IntegerConversion.h"

#include "support/StringUtils.h"

#include <utility>

namespace attnc::cli {
namespace {

template <typename Source>
void convertElements(const std::string& name, const HostTensor& source, HostTensor& result) {
  const auto* values = reinterpret_cast<const Source*>(source.bytes().data());
  const int bits = result.dtype().bits;
  const bool isBool = isSameType(result.dtype(), kBoolDataType);
  char* data = result.bytes().data();
  for (int64_t index = 0; index < source.getElementCount(); ++index) {
    const Source value = values[index];
    // A mask with other values may be meant to be additive.
    if (isBool && value != 0 && value != 1 && !std::is_same_v<Source, uint8_t>)
      fail<InputError>(name, " has the value ", +value, " at flat index ", index,
                       "; expected 0 or 1. Save other values in a floating-point dtype");
    if (!isBool && !(bits == 32 ? std::in_range<int32_t>(value) : std::in_range<int64_t>(value)))
      fail<InputError>(name, " has the value ", +value, " at flat index ", index,
                       ", which does not fit in i", bits);
    if (isBool)
      data[index] = value != 0;
    else if (bits == 32)
      reinterpret_cast<int32_t*>(data)[index] = value; // NOLINT(bugprone-signed-char-misuse)
    else
      reinterpret_cast<int64_t*>(data)[index] = value; // NOLINT(bugprone-signed-char-misuse)
  }
}

template <typename Signed>
void convertSignedOrUnsigned(const std::string& name, const HostTensor& source,
                             HostTensor& result) {
  if (source.dtype().code == kDLInt)
    convertElements<Signed>(name, source, result);
  else
    convertElements<std::make_unsigned_t<Signed>>(name, source, result);
}

} // namespace

bool isIntegerType(DLDataType dtype) { return dtype.code == kDLInt || dtype.code == kDLUInt; }

HostTensor convertIntegers(const std::string& name, HostTensor tensor, DLDataType dtype) {
  if (isSameType(tensor.dtype(), dtype)) return tensor;
  HostTensor result(name, dtype, tensor.shape());
  switch (tensor.dtype().bits) {
  case 8: convertSignedOrUnsigned<int8_t>(name, tensor, result); break;
  case 16: convertSignedOrUnsigned<int16_t>(name, tensor, result); break;
  case 32: convertSignedOrUnsigned<int32_t>(name, tensor, result); break;
  default: convertSignedOrUnsigned<int64_t>(name, tensor, result);
  }
  return result;
}

} // namespace attnc::cli
