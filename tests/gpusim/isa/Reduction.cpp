#include "isa/Reduction.h"

#include <cmath>

namespace gpusim {
namespace {

template <class F> uint64_t onFloats(Type type, uint64_t a, uint64_t b, F function) {
  uint64_t packed = 0;
  for (int i = 0; i < type.count; ++i) {
    const double result = function(decodeFloat(type.format, type.element(a, i)),
                                   decodeFloat(type.format, type.element(b, i)));
    packed |= encodeFloat(type.format, result) << (i * type.elementBits());
  }
  return packed;
}

uint64_t add(Type type, uint64_t a, uint64_t b) {
  return type.isFloat() ? onFloats(type, a, b, std::plus{}) : a + b;
}

template <bool larger> uint64_t extreme(Type type, uint64_t a, uint64_t b) {
  if (type.isFloat())
    return onFloats(type, a, b,
                    [](double x, double y) { return larger ? std::fmax(x, y) : std::fmin(x, y); });
  const uint64_t bias = type.isSigned() ? uint64_t{1} << 63 : 0;
  return (type.extend(a) + bias < type.extend(b) + bias) == larger ? b : a;
}

} // namespace

BulkStore::Reducer takeReducer(Decoder& d) {
  using U = uint64_t;
  constexpr BulkStore::Reducer reducers[] = {
      add,
      extreme<false>,
      extreme<true>,
      [](Type, U a, U b) { return a & b; },
      [](Type, U a, U b) { return a | b; },
      [](Type, U a, U b) { return a ^ b; },
      [](Type, U a, U b) { return a >= b ? 0 : a + 1; },
      [](Type, U a, U b) { return a == 0 || a > b ? b : a - 1; },
      [](Type, U, U b) { return b; }};
  d.take("noftz");
  return reducers[d.expectOneOf({"add", "min", "max", "and", "or", "xor", "inc", "dec", "exch"})];
}

} // namespace gpusim
