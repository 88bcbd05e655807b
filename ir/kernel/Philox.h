// Dropout's random number generator: Philox4x32-7 (Salmon, Moraes, Dror and Shaw, SC 2011). Seven
// is the minimum round count at which its authors found it to pass BigCrush, and seven rounds
// already cost more than a kernel's softmax.
//
// One Philox call, with the key (seed) and the counter (offset, batch, head), derives a salt per
// head. Each further call, with the same key and the counter (column group, row group, salt),
// returns eight 16-bit random values. Within a 16x16 block of positions, one call covers
//
//     rows i, i + 8   by   columns j, j + 1, j + 8, j + 9        (i < 8; j < 8 and even)
//
// One GPU thread owns all eight in the forward pass, and four in the transposed backward pass.
//
// `Word` is uint32_t, or a type whose operators build IR. It needs the operators used below, and a
// `multiplyWide(word, constant)` that returns the high and the low word of a product.
#pragma once

#include <array>
#include <cstdint>
#include <utility>

namespace attnc::philox {

template <typename Word> using Words = std::array<Word, 4>;
template <typename Word> using Pair = std::array<Word, 2>;

inline Pair<uint32_t> multiplyWide(uint32_t word, uint32_t multiplier) {
  const uint64_t product = uint64_t{word} * multiplier;
  return {static_cast<uint32_t>(product >> 32), static_cast<uint32_t>(product)};
}

template <typename Word> Words<Word> generate(Words<Word> counter, Pair<Word> key) {
  for (int round = 0; round < 7; ++round) {
    const auto [high0, low0] = multiplyWide(counter[0], 0xD2511F53U);
    const auto [high2, low2] = multiplyWide(counter[2], 0xCD9E8D57U);
    counter = {high2 ^ counter[1] ^ key[0], low2, high0 ^ counter[3] ^ key[1], low0};
    key = {key[0] + 0x9E3779B9U, key[1] + 0xBB67AE85U};
  }
  return counter;
}

/// Returns the key and the salt of one query head. `seed` and `offset` are low word first.
template <typename Word>
Words<Word> createHeadStream(Pair<Word> seed, Pair<Word> offset, Word batch, Word head) {
  const Words<Word> salt = generate<Word>({offset[0], offset[1], batch, head}, seed);
  return {seed[0], seed[1], salt[0], salt[1]};
}

/// Returns the output of the Philox call that covers position (i, j).
template <typename Word> Words<Word> generateAtPosition(const Words<Word>& stream, Word i, Word j) {
  return generate<Word>({j / 16 * 4 + j % 8 / 2, i / 16 * 8 + i % 8, stream[2], stream[3]},
                        {stream[0], stream[1]});
}

/// Returns the index of the output word for position (i, j). The random value is the low half of
/// that word if `j` is even, otherwise the high half.
template <typename Word> Word getOutputWordIndex(Word i, Word j) {
  return i / 8 % 2 + j / 8 % 2 * 2;
}

inline uint32_t generateRandomValue(const Words<uint32_t>& stream, uint32_t i, uint32_t j) {
  return generateAtPosition(stream, i, j)[getOutputWordIndex(i, j)] >> (j % 2 * 16) & 0xFFFF;
}

} // namespace attnc::philox
