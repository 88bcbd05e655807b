// Floating-point arithmetic. The `.approx` forms are computed as accurately as the exact ones.

#include "isa/Lanewise.h"

#include <cfloat>
#include <cmath>
#include <map>

namespace gpusim {
namespace {

struct Flags {
  bool flush = false;
  bool saturate = false;
  bool relu = false;
  bool keepNan = false;
};

template <class T> T extreme(T a, T b, bool larger, bool keepNan) {
  if (a != a || b != b) return keepNan ? a + b : a != a ? b : a;
  const bool less = a < b || (a == b && std::signbit(a)); // -0 is below +0.
  return less == larger ? b : a;
}

/// The vectorised path, for the f32 instructions that kernels spend their time in.
bool decodeFastSingle(Decoder& d, Flags flags) {
  if (flags.saturate || flags.relu) return false;
  const float smallest = flags.flush ? FLT_MIN : 0;
  const auto in = [smallest](float x) {
    return std::abs(x) < smallest ? std::copysign(0.F, x) : x;
  };
  const auto out = [in](float x) { return x != x ? std::bit_cast<float>(0x7fffffff) : in(x); };
  const std::string& op = d.opcode();
  const bool larger = op == "max", keepNan = flags.keepNan;
  if (op == "add")
    lanewise(d, [=](float a, float b) -> float { return out(in(a) + in(b)); });
  else if (op == "sub")
    lanewise(d, [=](float a, float b) -> float { return out(in(a)-in(b)); });
  else if (op == "mul")
    lanewise(d, [=](float a, float b) -> float { return out(in(a)*in(b)); });
  else if (op == "div")
    lanewise(d, [=](float a, float b) -> float { return out(in(a) / in(b)); });
  else if (op == "neg")
    lanewise(d, [=](float a) -> float { return out(-a); });
  else if (op == "abs")
    lanewise(d, [=](float a) -> float { return out(std::abs(a)); });
  else if (op == "ex2")
    lanewise(d, [=](float a) -> float { return out(std::exp2(a)); });
  else if (op == "fma" || op == "mad")
    lanewise(
        d, [=](float a, float b, float c) -> float { return out(std::fma(in(a), in(b), in(c))); });
  else if ((larger || op == "min") && d.operandCount() == 3)
    lanewise(d, [=](float a, float b) -> float { return out(extreme(a, b, larger, keepNan)); });
  else if (larger || op == "min")
    lanewise(d, [=](float a, float b, float c) -> float {
      return out(extreme(extreme(a, b, larger, keepNan), c, larger, keepNan));
    });
  else
    return false;
  return true;
}

using Operation = double (*)(const double* x, bool keepNan);
struct Signature {
  int arity;
  Operation compute;
};

const std::map<std::string_view, Signature> operations{
    {"add", {2, [](const double* x, bool) { return x[0] + x[1]; }}},
    {"sub", {2, [](const double* x, bool) { return x[0] - x[1]; }}},
    {"mul", {2, [](const double* x, bool) { return x[0] * x[1]; }}},
    {"div", {2, [](const double* x, bool) { return x[0] / x[1]; }}},
    {"fma", {3, [](const double* x, bool) { return std::fma(x[0], x[1], x[2]); }}},
    {"mad", {3, [](const double* x, bool) { return std::fma(x[0], x[1], x[2]); }}},
    {"min", {2, [](const double* x, bool nan) { return extreme(x[0], x[1], false, nan); }}},
    {"max", {2, [](const double* x, bool nan) { return extreme(x[0], x[1], true, nan); }}},
    {"copysign", {2, [](const double* x, bool) { return std::copysign(x[1], x[0]); }}},
    {"neg", {1, [](const double* x, bool) { return -x[0]; }}},
    {"abs", {1, [](const double* x, bool) { return std::abs(x[0]); }}},
    {"rcp", {1, [](const double* x, bool) { return 1 / x[0]; }}},
    {"sqrt", {1, [](const double* x, bool) { return std::sqrt(x[0]); }}},
    {"rsqrt", {1, [](const double* x, bool) { return 1 / std::sqrt(x[0]); }}},
    {"ex2", {1, [](const double* x, bool) { return std::exp2(x[0]); }}},
    {"lg2", {1, [](const double* x, bool) { return std::log2(x[0]); }}},
    {"sin", {1, [](const double* x, bool) { return std::sin(x[0]); }}},
    {"cos", {1, [](const double* x, bool) { return std::cos(x[0]); }}},
    {"tanh", {1, [](const double* x, bool) { return std::tanh(x[0]); }}}};

/// Any operation on any format, packed or not, by way of double precision.
void decodeGeneral(Decoder& d, Signature signature, Type type, Flags flags) {
  if (d.operandCount() != 1 + signature.arity) d.reject("wrong number of operands");
  d.result(0, type);
  for (int i = 1; i <= signature.arity; ++i) d.source(i, type);
  d.instruction.effect = Effect::Pure;
  d.instruction.run = [=](Warp& warp) {
    const auto flush = [&](double x) { return flags.flush ? flushSubnormal(type.format, x) : x; };
    for (const int lane : EachLane{warp.active}) {
      uint64_t packed = 0;
      for (int element = 0; element < type.count; ++element) {
        double x[3] = {};
        for (int i = 0; i < signature.arity; ++i)
          x[i] = flush(decodeFloat(type.format, type.element(warp.value(i, lane), element)));
        double result = flush(signature.compute(x, flags.keepNan));
        if (flags.saturate) result = result > 0 ? std::min(result, 1.0) : 0;
        if (flags.relu && result < 0) result = 0;
        packed |= encodeFloat(type.format, result, warp.instruction->rounding)
                  << (element * type.elementBits());
      }
      warp.setResult(0, lane, packed);
    }
  };
}

void decodeClassTest(Decoder& d) {
  constexpr int nan = 1 << FP_NAN, infinite = 1 << FP_INFINITE, subnormal = 1 << FP_SUBNORMAL;
  // PTX counts zero as normal.
  constexpr int classes[] = {~(nan | infinite), infinite, ~nan, nan, ~(nan | infinite | subnormal),
                             subnormal};
  const int wanted =
      classes[d.expectOneOf({"finite", "infinite", "number", "notanumber", "normal", "subnormal"})];
  if (d.takeType().bytes == 8)
    lanewise(d, [wanted](double a) -> bool { return (wanted >> std::fpclassify(a)) & 1; });
  else
    lanewise(d, [wanted](float a) -> bool { return (wanted >> std::fpclassify(a)) & 1; });
}

} // namespace

bool decodeFloating(Decoder& d) {
  if (d.opcode() == "testp") {
    decodeClassTest(d);
    return true;
  }
  const auto found = operations.find(d.opcode());
  if (found == operations.end()) return false;
  // Many of these opcodes are integer instructions too, so look before taking anything.
  const std::optional<Type> type = Decoder(d).maybeType();
  if (!type || !type->isFloat()) return false;
  d.takeType();
  d.takeOneOf({"approx", "full"});
  const int rounding = d.takeOneOf({"rn", "rz", "rm", "rp"});
  d.instruction.rounding = static_cast<Rounding>(std::max(rounding, 0));
  const Flags flags{d.take("ftz"), d.take("sat"), d.take("relu"), d.take("NaN")};
  if (type->format != Format::F32 || !decodeFastSingle(d, flags))
    decodeGeneral(d, found->second, *type, flags);
  return true;
}

} // namespace gpusim
