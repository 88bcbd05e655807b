"""Dropout's mask as the comment in ir/kernel/Philox.h defines it, written apart from that code."""

import numpy as np

WORD = 0xFFFFFFFF


def philox(counter, key):
    """Philox4x32-7, on 32-bit words that are held in 64 bits."""
    a, b, c, d = (np.asarray(word, np.uint64) for word in counter)
    for step in range(7):
        first, second = (key[0] + step * 0x9E3779B9) & WORD, (key[1] + step * 0xBB67AE85) & WORD
        x, y = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = y >> 32 ^ b ^ first, y & WORD, x >> 32 ^ d ^ second, x & WORD
    return a, b, c, d


def kept_at(b, h, i, j, dropout, seed, offset=0):
    """Whether dropout keeps key j for query i of head h. The four positions broadcast."""
    key = seed & WORD, seed >> 32
    salt = philox((offset & WORD, offset >> 32, b, h), key)[:2]
    words = philox((j // 16 * 4 + j % 8 // 2, i // 16 * 8 + i % 8, *salt), key)
    word = np.choose(i // 8 % 2 + j // 8 % 2 * 2, words)
    return np.where(j % 2, word >> 16, word & 0xFFFF) >= round(dropout * 65536)


def kept(shape, dropout, seed, offset=0):
    """The whole mask, for scores of rank 2 to 4."""
    positions = np.indices((1,) * (4 - len(shape)) + tuple(shape), sparse=True)
    return kept_at(*positions, dropout, seed, offset).reshape(shape)
