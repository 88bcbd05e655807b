#pragma once

#include <bit>
#include <cstdint>
#include <optional>
#include <string_view>

namespace gpusim {

enum class Format : uint8_t { None, E4M3, E5M2, F16, BF16, TF32, F32, F64 };
enum class Rounding : uint8_t { NearestEven, TowardZero, Down, Up, NearestAway };

/// A PTX type such as .s32, .pred or .bf16x2.
struct Type {
  enum Kind : uint8_t { Bits, Unsigned, Signed, Float, Predicate };
  Kind kind = Bits;
  uint8_t bytes = 4;
  Format format = Format::None;
  uint8_t count = 1; ///< Values packed in one register.

  bool isFloat() const { return kind == Float; }
  bool isSigned() const { return kind == Signed; }
  int elementBits() const { return 8 * bytes / count; }
  /// Element `i` of a packed value.
  uint64_t element(uint64_t packed, int i) const {
    return (packed >> (i * elementBits())) & (~uint64_t{0} >> (64 - elementBits()));
  }
  /// Extends the low bytes of `bits` to 64 bits, by sign if the type has one.
  uint64_t extend(uint64_t bits) const {
    const int unused = 64 - 8 * bytes;
    return isSigned() ? static_cast<int64_t>(bits << unused) >> unused : bits << unused >> unused;
  }
};

inline constexpr Type b16{Type::Bits, 2}, b32{Type::Bits, 4}, b64{Type::Bits, 8};
inline constexpr Type f32{Type::Float, 4, Format::F32}, f64{Type::Float, 8, Format::F64};
inline constexpr Type pred{Type::Predicate, 1};

std::optional<Type> typeNamed(std::string_view name);

inline float halfToFloat(uint16_t bits) { return std::bit_cast<_Float16>(bits); }
inline float bfloatToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

double decodeFloat(Format format, uint64_t bits);
/// With `finite`, a result that is too large becomes the largest finite value.
uint64_t encodeFloat(Format format, double value, Rounding rounding = Rounding::NearestEven,
                     bool finite = false);
double roundToInteger(double value, Rounding rounding);
/// Zero of the same sign if `value` is subnormal in `format`.
double flushSubnormal(Format format, double value);

} // namespace gpusim
