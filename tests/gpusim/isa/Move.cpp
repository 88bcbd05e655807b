// mov, cvt, cvta and isspacep.

#include "isa/Lanewise.h"

#include <algorithm>
#include <cmath>

namespace gpusim {
namespace {

void decodePacking(Decoder& d, Type whole, bool unpack) {
  const std::vector<Expr> parts = d.elements(unpack ? 0 : 1);
  const Type part{Type::Bits, static_cast<uint8_t>(whole.bytes / parts.size())};
  const int count = static_cast<int>(parts.size());
  d.instruction.effect = Effect::Pure;
  if (unpack) {
    for (const Expr& expr : parts) d.result(expr, part);
    d.source(1, whole);
    d.instruction.run = [=](Warp& warp) {
      for (const int lane : EachLane{warp.active}) {
        const uint64_t bits = warp.value(0, lane);
        for (int i = 0; i < count; ++i) warp.setResult(i, lane, bits >> (8 * part.bytes * i));
      }
    };
    return;
  }
  d.result(0, whole);
  for (const Expr& expr : parts) d.source(expr, part);
  d.instruction.run = [=](Warp& warp) {
    for (const int lane : EachLane{warp.active}) {
      uint64_t bits = 0;
      for (int i = 0; i < count; ++i)
        bits |= part.extend(warp.value(i, lane)) << (8 * part.bytes * i);
      warp.setResult(0, lane, bits);
    }
  };
}

void decodeMov(Decoder& d) {
  const Type type = d.takeType();
  if (d.elements(0).size() > 1 || d.elements(1).size() > 1)
    return decodePacking(d, type, d.elements(0).size() > 1);
  d.result(0, type);
  d.source(1, type);
  d.instruction.effect = Effect::Rename;
  if (type.bytes == 8)
    d.instruction.run = [](Warp& warp) { warp.writeResult(0, warp.source<uint64_t>(0)); };
  else
    d.instruction.run = [](Warp& warp) { warp.writeResult(0, warp.source(0)); };
}

struct Conversion {
  Type to, from;
  Rounding rounding = Rounding::NearestEven;
  bool toWhole = false; ///< .rni and its kin
  bool flush = false, saturate = false, finite = false, relu = false;

  __int128 integerValue(uint64_t bits) const {
    if (from.isSigned()) return static_cast<int64_t>(from.extend(bits));
    return from.extend(bits);
  }
  uint64_t clampToInteger(__int128 value) const {
    const __int128 span = __int128{1} << (8 * to.bytes), lowest = to.isSigned() ? -span / 2 : 0;
    return std::clamp(value, lowest, lowest + span - 1);
  }

  /// Folds the bits that a double cannot hold into its last, so that rounding twice is exact.
  double integerToReal(uint64_t bits) const {
    const __int128 value = integerValue(bits);
    uint64_t size = value < 0 ? -value : value;
    if (size >> 53 && to.format != Format::F64 && (size & 0x7ff)) size = (size & ~0x7ffULL) | 0x800;
    return value < 0 ? -static_cast<double>(size) : static_cast<double>(size);
  }

  uint64_t operator()(uint64_t bits) const {
    if (!from.isFloat() && !to.isFloat())
      return to.extend(saturate ? clampToInteger(integerValue(bits)) : from.extend(bits));
    double value = from.isFloat() ? decodeFloat(from.format, bits) : integerToReal(bits);
    if (flush && from.format == Format::F32) value = flushSubnormal(Format::F32, value);
    if (toWhole) value = roundToInteger(value, rounding);
    if (!to.isFloat()) {
      if (std::isnan(value))
        return to.bytes == 8 || from.bytes == 8 ? to.extend(1ULL << (8 * to.bytes - 1)) : 0;
      return clampToInteger(static_cast<__int128>(std::clamp(value, -0x1p65, 0x1p65)));
    }
    if (saturate) value = value > 0 ? std::min(value, 1.0) : 0;
    if (relu && value < 0) value = 0;
    if (flush && to.format == Format::F32) value = flushSubnormal(Format::F32, value);
    return encodeFloat(to.format, value, rounding, finite);
  }
};

uint16_t roundToHalf(float x) {
  return x != x ? 0x7fff : std::bit_cast<uint16_t>(static_cast<_Float16>(x));
}

uint16_t roundToBfloat(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  return x != x ? 0x7fff : (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
}

uint32_t roundToTf32(float x) {
  return x != x ? 0x7fff'e000 : (std::bit_cast<uint32_t>(x) + 0x1000) & 0xffff'e000;
}

template <uint16_t (*round)(float)> void decodeNarrowing(Decoder& d, int count) {
  if (count == 1)
    lanewise(d, [](float a) -> uint16_t { return round(a); });
  else
    lanewise(d, [](float a, float b) -> uint32_t { return round(a) << 16 | round(b); });
}

/// The conversions in the inner loops of kernels.
bool decodeFastConversion(Decoder& d, const Conversion& c) {
  if (c.toWhole || c.flush || c.saturate || c.finite || c.relu) return false;
  const auto is = [&](Format to, Format from, Rounding rounding = Rounding::NearestEven) {
    return c.to.format == to && c.from.format == from && c.rounding == rounding;
  };
  if (is(Format::F16, Format::F32))
    decodeNarrowing<roundToHalf>(d, c.to.count);
  else if (is(Format::BF16, Format::F32))
    decodeNarrowing<roundToBfloat>(d, c.to.count);
  else if (is(Format::TF32, Format::F32, Rounding::NearestAway))
    lanewise(d, [](float a) -> uint32_t { return roundToTf32(a); });
  else if (is(Format::F32, Format::F16))
    lanewise(d, [](uint16_t a) -> float { return halfToFloat(a); });
  else if (is(Format::F32, Format::BF16))
    lanewise(d, [](uint16_t a) -> float { return bfloatToFloat(a); });
  else
    return false;
  return true;
}

void decodeCvt(Decoder& d) {
  Conversion c{.to = d.takeType(), .from = d.takeType()};
  const int whole = d.takeOneOf({"rni", "rzi", "rmi", "rpi"});
  c.toWhole = whole >= 0;
  c.rounding =
      c.toWhole ? static_cast<Rounding>(whole) : d.takeRounding().value_or(Rounding::NearestEven);
  c.flush = d.take("ftz");
  c.saturate = d.take("sat");
  c.finite = d.take("satfinite");
  c.relu = d.take("relu");
  if (c.to.format == Format::F64 && c.from.bytes == 8 && !c.from.isFloat() &&
      c.rounding != Rounding::NearestEven)
    d.reject("directed rounding of a 64-bit integer to f64 is not simulated");
  if (decodeFastConversion(d, c)) return;

  d.result(d.operand(0), c.to, true);
  // Of two sources, the second goes in the low half.
  const bool twoSources = c.to.count > c.from.count;
  if (twoSources) d.source(d.operand(2), c.from, true);
  d.source(d.operand(1), c.from, true);
  d.instruction.effect = Effect::Pure;
  if (!c.to.isFloat() && !c.from.isFloat() && !c.saturate) {
    d.instruction.run = [to = c.to, from = c.from](Warp& warp) {
      for (const int lane : EachLane{warp.active})
        warp.setResult(0, lane, to.extend(from.extend(warp.value(0, lane))));
    };
    return;
  }
  d.instruction.run = [c, twoSources](Warp& warp) {
    for (const int lane : EachLane{warp.active}) {
      uint64_t packed = 0;
      for (int i = 0; i < c.to.count; ++i)
        packed |= c(twoSources ? warp.value(i, lane) : c.from.element(warp.value(0, lane), i))
                  << (i * c.to.elementBits());
      warp.setResult(0, lane, packed);
    }
  };
}

void decodeCvta(Decoder& d) {
  const uint64_t window = windowOf(d.takeSpace()), shift = d.take("to") ? -window : window;
  d.expect("u64");
  lanewise(d, [shift](uint64_t address) -> uint64_t { return address + shift; });
}

void decodeSpaceTest(Decoder& d) {
  const uint64_t wanted = windowOf(d.takeSpace());
  lanewise(d, [wanted](uint64_t address) -> bool {
    uint64_t window = 0;
    for (const Space space : {Space::Shared, Space::Local, Space::Param})
      if (address - windowOf(space) < windowBytes) window = windowOf(space);
    return window == wanted;
  });
}

} // namespace

bool decodeMove(Decoder& d) {
  if (d.opcode() == "mov")
    decodeMov(d);
  else if (d.opcode() == "cvt")
    decodeCvt(d);
  else if (d.opcode() == "cvta")
    decodeCvta(d);
  else if (d.opcode() == "isspacep")
    decodeSpaceTest(d);
  else
    return false;
  return true;
}

} // namespace gpusim
