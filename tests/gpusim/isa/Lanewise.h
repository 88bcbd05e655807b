#pragma once

#include "isa/Decoder.h"

#include <utility>

namespace gpusim {

/// How a register holds a T.
template <class T> using Stored = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;

template <class T> T fromStored(Stored<T> bits) {
  if constexpr (std::is_floating_point_v<T>)
    return std::bit_cast<T>(bits);
  else if constexpr (std::is_same_v<T, bool>)
    return bits & 1;
  else
    return static_cast<T>(bits);
}

template <class T> Stored<T> toStored(T value) {
  if constexpr (std::is_floating_point_v<T>)
    return std::bit_cast<Stored<T>>(value);
  else
    return static_cast<Stored<T>>(value);
}

namespace detail {

template <class T> constexpr Type typeOf() {
  if (std::is_same_v<T, bool>) return pred;
  if (std::is_floating_point_v<T>) return sizeof(T) == 8 ? f64 : f32;
  return {Type::Bits, sizeof(T)};
}

template <class F, class R, class... A, size_t... I>
void runLanewise(const F function, Warp& warp, std::index_sequence<I...>) {
  const void* sources[] = {warp.source(I)...};
  Stored<R> results[warpSize];
  for (int lane = 0; lane < warpSize; ++lane)
    results[lane] =
        toStored<R>(function(fromStored<A>(static_cast<const Stored<A>*>(sources[I])[lane])...));
  warp.writeResult(0, results);
}

template <class F, class R, class... A>
void decodeLanewise(Decoder& d, F function, R (F::*)(A...) const) {
  if (d.operandCount() != 1 + sizeof...(A)) d.reject("wrong number of operands");
  d.result(0, typeOf<R>());
  int operand = 0;
  (d.source(++operand, typeOf<A>()), ...);
  d.instruction.effect = Effect::Pure;
  d.instruction.run = [function](Warp& warp) {
    runLanewise<F, R, A...>(function, warp, std::index_sequence_for<A...>{});
  };
}

} // namespace detail

/// Decodes `op result, sources...` with the types of the lambda's signature. For speed the lambda
/// runs on inactive lanes too, so it must be safe for any input.
template <class F> void lanewise(Decoder& d, F function) {
  detail::decodeLanewise(d, function, &F::operator());
}

/// Calls `visit` with a value of the C++ type that matches an integer type of 16 to 64 bits.
template <class Visit> void withInteger(Decoder& d, Type type, Visit visit) {
  if (type.isFloat() || type.bytes < 2) d.reject("unknown type for " + d.opcode());
  if (type.bytes == 2) return type.isSigned() ? visit(int16_t{}) : visit(uint16_t{});
  if (type.bytes == 4) return type.isSigned() ? visit(int32_t{}) : visit(uint32_t{});
  return type.isSigned() ? visit(int64_t{}) : visit(uint64_t{});
}

/// The same, for operations in which only the size of the register matters.
template <class Visit> void withStorage(Type type, Visit visit) {
  if (type.bytes == 8)
    visit(uint64_t{});
  else if (type.bytes == 4)
    visit(uint32_t{});
  else
    visit(uint16_t{});
}

} // namespace gpusim
