#include "isa/TensorCore.h"

namespace gpusim {

void unpackElements(Type type, const void* packed, int bytes, float* values) {
  using Floats = float __attribute__((vector_size(32)));
  using Halves = _Float16 __attribute__((vector_size(16)));
  using Shorts = uint16_t __attribute__((vector_size(16)));
  using Words = uint32_t __attribute__((vector_size(32)));
  if (type.bytes == 2) {
    for (int i = 0; i < bytes / 16; ++i) {
      Shorts bits; // Neither pointer is aligned as a vector is.
      std::memcpy(&bits, static_cast<const uint8_t*>(packed) + 16 * i, sizeof(bits));
      const Floats wide = type.format == Format::F16
                              ? __builtin_convertvector(std::bit_cast<Halves>(bits), Floats)
                              : std::bit_cast<Floats>(__builtin_convertvector(bits, Words) << 16);
      std::memcpy(values + 8 * i, &wide, sizeof(wide));
    }
  } else if (type.format == Format::TF32) {
    for (int i = 0; i < bytes / 4; ++i)
      values[i] = std::bit_cast<float>(static_cast<const uint32_t*>(packed)[i] & 0xffff'e000);
  } else {
    for (int i = 0; i < bytes; ++i)
      values[i] =
          static_cast<float>(decodeFloat(type.format, static_cast<const uint8_t*>(packed)[i]));
  }
}

void TensorCore::loadFragmentA(Type type, int r, const uint32_t* lanes) {
  float values[4 * warpSize];
  unpackElements(type, lanes, 4 * warpSize, values);
  const int span = 16 / type.bytes;
  for (int g = 0; g < 8; ++g)
    for (int k = 0; k < span; ++k) a(g + 8 * (r % 2), span * (r / 2) + k) = values[g * span + k];
}

void TensorCore::loadFragmentB(Type type, int r, const uint32_t* lanes) {
  float values[4 * warpSize];
  unpackElements(type, lanes, 4 * warpSize, values);
  const int span = 16 / type.bytes;
  for (int k = 0; k < span; ++k)
    for (int g = 0; g < 8; ++g) b(g, span * r + k) = values[g * span + k];
}

void TensorCore::multiply(int j, int depth, const float* const from[4], float* const to[4]) const {
#pragma clang fp contract(fast)
  using Floats = float __attribute__((vector_size(16)));
  using Bits = uint64_t __attribute__((vector_size(32)));
  constexpr uint64_t floatPrecision = ~uint64_t{0} << 29;
  constexpr int block = 4; // Rows at a time: eight sums stay in vector registers.
  for (int first = 0; first < rows; first += block) {
    const int r = 2 * (first / 8), g = first % 8;
    Quad sums[block][2];
    for (int i = 0; i < block; ++i)
      for (int odd = 0; odd < 2; ++odd)
        sums[i][odd] =
            __builtin_convertvector(reinterpret_cast<const Floats*>(from[r + odd])[g + i], Quad);
    for (int k = 0; k < depth; ++k)
      for (int i = 0; i < block; ++i)
        for (int odd = 0; odd < 2; ++odd)
          sums[i][odd] += left[first + i][k] * *reinterpret_cast<const Quad*>(right[j][k][odd]);
    for (int i = 0; i < block; ++i)
      for (int odd = 0; odd < 2; ++odd)
        reinterpret_cast<Floats*>(to[r + odd])[g + i] = __builtin_convertvector(
            reinterpret_cast<Quad>(reinterpret_cast<Bits>(sums[i][odd]) & floatPrecision), Floats);
  }
}

} // namespace gpusim
