#include "ptx/Numbers.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace gpusim {
namespace {

struct Layout {
  int exponentBits;
  int fractionBits;
  int minExponent() const { return 2 - (1 << (exponentBits - 1)); }
};

Layout layoutOf(Format format) {
  switch (format) {
  case Format::E4M3: return {4, 3};
  case Format::E5M2: return {5, 2};
  case Format::F16: return {5, 10};
  case Format::BF16: return {8, 7};
  case Format::TF32: return {8, 10};
  case Format::F32: return {8, 23};
  default: return {11, 52};
  }
}

constexpr int tf32DroppedBits = 13;

double decodeE4M3(uint8_t bits) {
  const int exponent = (bits >> 3) & 15, fraction = bits & 7;
  if (exponent == 15 && fraction == 7) return NAN;
  const double size = exponent ? std::ldexp(8 + fraction, exponent - 10) : std::ldexp(fraction, -9);
  return bits & 0x80 ? -size : size;
}

} // namespace

std::optional<Type> typeNamed(std::string_view name) {
  static constexpr std::pair<std::string_view, Type> types[] = {
      {"b32", b32},
      {"f32", f32},
      {"s32", {Type::Signed, 4}},
      {"u32", {Type::Unsigned, 4}},
      {"b64", b64},
      {"s64", {Type::Signed, 8}},
      {"u64", {Type::Unsigned, 8}},
      {"f64", f64},
      {"pred", pred},
      {"b16", b16},
      {"s16", {Type::Signed, 2}},
      {"u16", {Type::Unsigned, 2}},
      {"b8", {Type::Bits, 1}},
      {"s8", {Type::Signed, 1}},
      {"u8", {Type::Unsigned, 1}},
      {"f16", {Type::Float, 2, Format::F16}},
      {"f16x2", {Type::Float, 4, Format::F16, 2}},
      {"bf16", {Type::Float, 2, Format::BF16}},
      {"bf16x2", {Type::Float, 4, Format::BF16, 2}},
      {"tf32", {Type::Float, 4, Format::TF32}},
      {"e4m3", {Type::Float, 1, Format::E4M3}},
      {"e4m3x2", {Type::Float, 2, Format::E4M3, 2}},
      {"e5m2", {Type::Float, 1, Format::E5M2}},
      {"e5m2x2", {Type::Float, 2, Format::E5M2, 2}}};
  for (const auto& [known, type] : types)
    if (known == name) return type;
  return std::nullopt;
}

double decodeFloat(Format format, uint64_t bits) {
  const auto word = static_cast<uint32_t>(bits);
  switch (format) {
  case Format::E4M3: return decodeE4M3(word);
  case Format::E5M2: return halfToFloat(word << 8);
  case Format::F16: return halfToFloat(word);
  case Format::BF16: return bfloatToFloat(word);
  case Format::TF32: return std::bit_cast<float>(word >> tf32DroppedBits << tf32DroppedBits);
  case Format::F32: return std::bit_cast<float>(word);
  default: return std::bit_cast<double>(bits);
  }
}

double roundToInteger(double value, Rounding rounding) {
  switch (rounding) {
  case Rounding::TowardZero: return std::trunc(value);
  case Rounding::Down: return std::floor(value);
  case Rounding::Up: return std::ceil(value);
  case Rounding::NearestAway: return std::round(value);
  case Rounding::NearestEven: break;
  }
  return std::nearbyint(value);
}

uint64_t encodeFloat(Format format, double value, Rounding rounding, bool finite) {
  if (format == Format::F64) return std::bit_cast<uint64_t>(value);
  if (format == Format::F32 && rounding == Rounding::NearestEven && !finite && !std::isnan(value))
    return std::bit_cast<uint32_t>(static_cast<float>(value));

  const Layout layout = layoutOf(format);
  const int shift = format == Format::TF32 ? tf32DroppedBits : 0;
  const uint64_t signBit = uint64_t{1} << (layout.exponentBits + layout.fractionBits);
  if (std::isnan(value)) return (signBit - 1) << shift;
  // E4M3 has no infinity: it spends the top exponent on finite values and one NaN.
  const uint64_t infinity =
      signBit - (format == Format::E4M3 ? 1 : uint64_t{1} << layout.fractionBits);
  const bool negative = std::signbit(value);

  uint64_t size = infinity;
  if (!std::isinf(value)) {
    const int exponent = std::max(std::ilogb(value), layout.minExponent());
    const double significand =
        roundToInteger(std::ldexp(value, layout.fractionBits - exponent), rounding);
    // The significand's leading one carries into the exponent field.
    size = (static_cast<uint64_t>(exponent - layout.minExponent()) << layout.fractionBits) +
           static_cast<uint64_t>(std::abs(significand));
    finite |=
        rounding == Rounding::TowardZero || rounding == (negative ? Rounding::Up : Rounding::Down);
  }
  size = std::min(size, finite ? infinity - 1 : infinity);
  return (size | (negative ? signBit : 0)) << shift;
}

double flushSubnormal(Format format, double value) {
  const bool tiny = std::abs(value) < std::ldexp(1.0, layoutOf(format).minExponent());
  return tiny ? std::copysign(0.0, value) : value;
}

} // namespace gpusim
