// setp, set and selp.

#include "isa/Lanewise.h"

namespace gpusim {
namespace {

enum Relation : uint8_t { Less = 1, Equal = 2, Greater = 4, Unordered = 8 };

template <class T> Lanes lanesRelated(const T* a, const T* b, uint8_t wanted) {
  return lanesWhere([&](int lane) {
    const T x = a[lane], y = b[lane];
    return ((x < y ? Less : x == y ? Equal : x > y ? Greater : Unordered) & wanted) != 0;
  });
}

/// A comparison of the first two sources, combined with a predicate if there is a third.
struct Comparison {
  Type type;
  uint8_t relations;
  bool flush;
  int combine; ///< and, or, xor; or -1.

  explicit Comparison(Decoder& d, Type type) : type(type), flush(d.take("ftz")) {
    // The position of each name is its set of relations.
    const int named = d.takeOneOf({"", "lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu",
                                   "equ", "leu", "gtu", "neu", "geu"});
    relations = named > 0 ? named : d.expectOneOf({"", "lo", "", "ls", "hi", "", "hs"});
    combine = d.takeOneOf({"and", "or", "xor"});
    d.source(1, type);
    d.source(2, type);
    if (combine >= 0) d.source(3, pred);
    d.instruction.effect = Effect::Pure;
  }

  template <class T> Lanes compareAs(const Warp& warp) const {
    return lanesRelated(warp.source<T>(0), warp.source<T>(1), relations);
  }

  Lanes compare(const Warp& warp, int element) const {
    if (type.format == Format::F32 && !flush) return compareAs<float>(warp);
    if (!type.isFloat() && type.bytes == 4)
      return type.isSigned() ? compareAs<int32_t>(warp) : compareAs<uint32_t>(warp);
    if (!type.isFloat() && type.bytes == 8)
      return type.isSigned() ? compareAs<int64_t>(warp) : compareAs<uint64_t>(warp);
    double values[2][warpSize];
    for (int i = 0; i < 2; ++i) {
      for (int lane = 0; lane < warpSize; ++lane) {
        const uint64_t bits = type.element(warp.value(i, lane), element);
        const double value = type.isFloat() ? decodeFloat(type.format, bits)
                                            : static_cast<int64_t>(type.extend(bits));
        values[i][lane] = flush ? flushSubnormal(type.format, value) : value;
      }
    }
    return lanesRelated(values[0], values[1], relations);
  }

  Lanes combined(const Warp& warp, Lanes lanes) const {
    if (combine < 0) return lanes;
    const Lanes other = warp.predicate(2);
    return combine == 0 ? lanes & other : combine == 1 ? lanes | other : lanes ^ other;
  }
};

void decodeSetPredicate(Decoder& d) {
  const Comparison comparison(d, d.takeType());
  for (const Expr& destination : d.elements(0)) d.result(destination, pred);
  d.instruction.run = [comparison](Warp& warp) {
    const Lanes holds = comparison.compare(warp, 0), first = comparison.combined(warp, holds);
    if (warp.instruction->results.size() > 1) {
      const Lanes second = comparison.type.count == 2 ? comparison.compare(warp, 1) : ~holds;
      warp.writePredicate(1, comparison.combined(warp, second));
    }
    warp.writePredicate(0, first);
  };
}

void decodeSet(Decoder& d) {
  const Type to = d.takeType();
  const Comparison comparison(d, d.takeType());
  d.result(0, to);
  const int count = comparison.type.count, bits = 8 * to.bytes / count;
  const uint32_t truth = to.isFloat() ? encodeFloat(to.format, 1) : ~0U >> (32 - bits);
  d.instruction.run = [=](Warp& warp) {
    uint32_t values[warpSize] = {};
    for (int element = 0; element < count; ++element)
      for (const int lane : EachLane{comparison.combined(warp, comparison.compare(warp, element))})
        values[lane] |= truth << (element * bits);
    warp.writeResult(0, values);
  };
}

void decodeSelect(Decoder& d) {
  withStorage(d.takeType(), [&]<class T>(T) {
    const bool negated = d.operand(3).negated;
    lanewise(d, [negated](T a, T b, bool first) -> T { return first != negated ? a : b; });
  });
}

} // namespace

bool decodeCompare(Decoder& d) {
  if (d.opcode() == "setp")
    decodeSetPredicate(d);
  else if (d.opcode() == "set")
    decodeSet(d);
  else if (d.opcode() == "selp")
    decodeSelect(d);
  else
    return false;
  return true;
}

} // namespace gpusim
