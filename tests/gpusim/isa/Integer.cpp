// Integer arithmetic, logic and bit manipulation.

#include "isa/Lanewise.h"

#include <algorithm>
#include <limits>
#include <map>

namespace gpusim {
namespace {

using u32 = uint32_t;
template <class T> constexpr u32 bitsOf = 8 * sizeof(T);
/// Holds any product of two T.
template <class T>
using Wide = std::conditional_t<
    std::is_signed_v<T>,
    std::conditional_t<sizeof(T) == 8, __int128, std::conditional_t<sizeof(T) == 4, int64_t, int>>,
    std::conditional_t<sizeof(T) == 8, unsigned __int128,
                       std::conditional_t<sizeof(T) == 4, uint64_t, u32>>>;

enum Half { Low, High, Both };

/// add, sub and mad with a carry in or out; `half` is empty for the first two.
void decodeCarrying(Decoder& d, Type type, std::optional<Half> half, bool carryOut) {
  const bool carryIn = d.opcode().ends_with('c'), subtract = d.opcode().starts_with("sub");
  const Expr carry{.name = "%carry"};
  d.result(0, type);
  if (carryOut) d.result(carry, pred);
  for (int i = 1; i <= (half ? 3 : 2); ++i) d.source(i, type);
  const int carrySource = d.source(carryIn ? carry : Expr{.kind = Expr::Integer}, pred);
  d.instruction.effect = Effect::Pure;
  d.instruction.run = [=](Warp& warp) {
    using u128 = unsigned __int128;
    const Type word{Type::Unsigned, type.bytes};
    const auto widen = [&](uint64_t bits) -> u128 {
      return type.isSigned() ? static_cast<u128>(static_cast<int64_t>(type.extend(bits))) : bits;
    };
    for (const int lane : EachLane{warp.active}) {
      u128 a = warp.value(0, lane);
      if (half) {
        const u128 product = widen(warp.value(0, lane)) * widen(warp.value(1, lane));
        a = word.extend(*half == High ? product >> (8 * type.bytes) : product);
      }
      const u128 b = u128{warp.value(carrySource - 1, lane)} + (warp.value(carrySource, lane) & 1);
      const u128 sum = subtract ? a - b : a + b;
      warp.setResult(0, lane, sum);
      if (carryOut) warp.setResult(1, lane, (sum >> (8 * type.bytes)) & 1);
    }
  };
}

void decodeAdd(Decoder& d) {
  const Type type = d.takeType();
  const bool carryOut = d.take("cc"), subtract = d.opcode().starts_with("sub");
  if (carryOut || d.opcode().ends_with('c')) return decodeCarrying(d, type, {}, carryOut);
  if (d.take("sat"))
    return lanewise(d, [subtract](int32_t a, int32_t b) -> int32_t {
      return std::clamp<int64_t>(subtract ? int64_t{a} - b : int64_t{a} + b, INT32_MIN, INT32_MAX);
    });
  withStorage(type, [&]<class T>(T) {
    if (subtract)
      lanewise(d, [](T a, T b) -> T { return a - b; });
    else
      lanewise(d, [](T a, T b) -> T { return a + b; });
  });
}

void decodeMultiply(Decoder& d) {
  const auto half = static_cast<Half>(d.expectOneOf({"lo", "hi", "wide"}));
  const Type type = d.takeType();
  const bool adds = d.opcode() != "mul", carryOut = adds && d.take("cc");
  if (carryOut || d.opcode() == "madc") return decodeCarrying(d, type, half, carryOut);
  if (half == Low)
    return withStorage(type, [&]<class T>(T) {
      if (adds)
        lanewise(d, [](T a, T b, T c) -> T { return a * b + c; });
      else
        lanewise(d, [](T a, T b) -> T { return a * b; });
    });
  withInteger(d, type, [&]<class T>(T) {
    using W = Wide<T>;
    if (half == High) {
      if (adds)
        lanewise(d, [](T a, T b, T c) -> T { return (W{a} * b >> bitsOf<T>)+c; });
      else
        lanewise(d, [](T a, T b) -> T { return W{a} * b >> bitsOf<T>; });
    } else if constexpr (sizeof(T) < 8) {
      if (adds)
        lanewise(d, [](T a, T b, W c) -> W { return W{a} * b + c; });
      else
        lanewise(d, [](T a, T b) -> W { return W{a} * b; });
    } else {
      d.reject("there is no 128-bit product");
    }
  });
}

void decodeDivide(Decoder& d) {
  const bool remainder = d.opcode() == "rem";
  withInteger(d, d.takeType(), [&]<class T>(T) {
    lanewise(d, [remainder](T a, T b) -> T {
      if (b == 0) return -1; // Unspecified, and no trap.
      if (std::is_signed_v<T> && b == T(-1)) return remainder ? 0 : -a;
      return remainder ? a % b : a / b;
    });
  });
}

void decodeExtreme(Decoder& d) {
  const bool larger = d.opcode() == "max", relu = d.take("relu");
  withInteger(d, d.takeType(), [&]<class T>(T) {
    const T floor = relu ? 0 : std::numeric_limits<T>::min();
    lanewise(d, [=](T a, T b) -> T { return std::max(floor, (a < b) == larger ? b : a); });
  });
}

void decodeSign(Decoder& d) {
  const bool always = d.opcode() == "neg";
  withStorage(d.takeType(), [&]<class U>(U) {
    using T = std::make_signed_t<U>;
    lanewise(d, [always](T a) -> T { return always || a < 0 ? -a : a; });
  });
}

void decodeLogic(Decoder& d) {
  const std::string& op = d.opcode();
  const auto decode = [&]<class T>(T) {
    if (op == "and")
      lanewise(d, [](T a, T b) -> T { return a & b; });
    else if (op == "or")
      lanewise(d, [](T a, T b) -> T { return a | b; });
    else if (op == "xor")
      lanewise(d, [](T a, T b) -> T { return a ^ b; });
    else if (op == "cnot")
      lanewise(d, [](T a) -> T { return !a; });
    else
      lanewise(d, [](T a) -> T { return a ^ static_cast<T>(-1); });
  };
  const Type type = d.takeType();
  if (type.kind != Type::Predicate) return withStorage(type, decode);
  decode(bool{});
  if (std::ranges::any_of(d.instruction.sources, &Operand::negated))
    d.reject("a negated operand is not simulated here");
}

void decodeLop3(Decoder& d) {
  d.expect("b32");
  lanewise(d, [](u32 a, u32 b, u32 c, u32 table) -> u32 {
    u32 result = 0;
    for (int row = 0; row < 8; ++row)
      if ((table >> row) & 1)
        result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
  });
}

void decodeShift(Decoder& d) {
  if (d.opcode() == "shl")
    return withStorage(d.takeType(), [&]<class T>(T) {
      lanewise(d, [](T a, u32 count) -> T { return count < bitsOf<T> ? a << count : 0; });
    });
  withInteger(d, d.takeType(), [&]<class T>(T) {
    lanewise(d, [](T a, u32 count) -> T {
      return count < bitsOf<T> ? a >> count : a >> (bitsOf<T> - 1) >> 1;
    });
  });
}

void decodeFunnelShift(Decoder& d) {
  const bool right = d.expectOneOf({"l", "r"}), wrap = d.expectOneOf({"clamp", "wrap"});
  d.expect("b32");
  lanewise(d, [=](u32 low, u32 high, u32 count) -> u32 {
    count = wrap ? count & 31 : std::min(count, 32U);
    const uint64_t both = uint64_t{high} << 32 | low;
    return right ? both >> count : both << count >> 32;
  });
}

constexpr uint64_t lowBits(u32 count) { return count < 64 ? (uint64_t{1} << count) - 1 : ~0ULL; }

void decodeExtract(Decoder& d) {
  withInteger(d, d.takeType(), [&]<class T>(T) {
    lanewise(d, [](T a, u32 position, u32 length) -> T {
      position &= 0xff;
      length &= 0xff;
      if (length == 0) return 0;
      const T shifted = position < bitsOf<T> ? a >> position : a >> (bitsOf<T> - 1) >> 1;
      const u32 unused = bitsOf<T> - std::min(length, bitsOf<T>);
      return static_cast<T>(shifted << unused) >> unused;
    });
  });
}

void decodeInsert(Decoder& d) {
  withStorage(d.takeType(), [&]<class T>(T) {
    lanewise(d, [](T field, T into, u32 position, u32 length) -> T {
      position &= 0xff;
      if (position >= bitsOf<T>) return into;
      const T mask = lowBits(length & 0xff) << position;
      return (into & ~mask) | ((field << position) & mask);
    });
  });
}

void decodeBitCount(Decoder& d) {
  const std::string& op = d.opcode();
  const Type type = d.takeType();
  const bool asShift = op == "bfind" && d.take("shiftamt"), isSigned = type.isSigned();
  withStorage(type, [&]<class T>(T) {
    if (op == "popc") return lanewise(d, [](T a) -> u32 { return std::popcount(a); });
    if (op == "clz") return lanewise(d, [](T a) -> u32 { return std::countl_zero(a); });
    if (op == "brev")
      return lanewise(d, [](T a) -> T { return __builtin_bitreverse64(a) >> (64 - bitsOf<T>); });
    lanewise(d, [=](T a) -> u32 {
      if (isSigned && a >> (bitsOf<T> - 1)) a = ~a;
      if (a == 0) return ~0U;
      return asShift ? std::countl_zero(a) : std::bit_width(a) - 1;
    });
  });
}

void decodePermute(Decoder& d) {
  d.expect("b32");
  lanewise(d, [](u32 low, u32 high, u32 selectors) -> u32 {
    const uint64_t bytes = uint64_t{high} << 32 | low;
    u32 result = 0;
    for (int i = 0; i < 4; ++i, selectors >>= 4) {
      const u32 byte = (bytes >> (8 * (selectors & 7))) & 0xff;
      result |= (selectors & 8 ? (byte >> 7) * 0xff : byte) << (8 * i);
    }
    return result;
  });
}

void decodeMask(Decoder& d) {
  const bool wrap = d.expectOneOf({"clamp", "wrap"}), isSigned = d.takeType().isSigned();
  const auto limit = [wrap](u32 count) { return wrap ? count & 31 : std::min(count, 32U); };
  if (d.opcode() == "bmsk")
    return lanewise(d,
                    [=](u32 at, u32 width) -> u32 { return lowBits(limit(width)) << limit(at); });
  lanewise(d, [=](u32 a, u32 width) -> u32 {
    const u32 mask = lowBits(limit(width));
    return isSigned && (a & mask & ~(mask >> 1)) ? a | ~mask : a & mask;
  });
}

} // namespace

bool decodeInteger(Decoder& d) {
  static const std::map<std::string_view, void (*)(Decoder&)> table{
      {"add", decodeAdd},       {"addc", decodeAdd},        {"sub", decodeAdd},
      {"subc", decodeAdd},      {"mul", decodeMultiply},    {"mad", decodeMultiply},
      {"madc", decodeMultiply}, {"div", decodeDivide},      {"rem", decodeDivide},
      {"min", decodeExtreme},   {"max", decodeExtreme},     {"neg", decodeSign},
      {"abs", decodeSign},      {"and", decodeLogic},       {"or", decodeLogic},
      {"xor", decodeLogic},     {"not", decodeLogic},       {"cnot", decodeLogic},
      {"lop3", decodeLop3},     {"shl", decodeShift},       {"shr", decodeShift},
      {"bfe", decodeExtract},   {"shf", decodeFunnelShift}, {"bfi", decodeInsert},
      {"popc", decodeBitCount}, {"clz", decodeBitCount},    {"brev", decodeBitCount},
      {"prmt", decodePermute},  {"bfind", decodeBitCount},  {"bmsk", decodeMask},
      {"szext", decodeMask}};
  const auto found = table.find(d.opcode());
  if (found != table.end()) found->second(d);
  return found != table.end();
}

} // namespace gpusim
