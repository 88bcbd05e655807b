"""Neighbourhood attention: each pixel of an 18 by 16 image sees the nearest 5 by 5 square."""

import numpy as np

import attnc

rng = np.random.default_rng(0)
q, k, v = rng.standard_normal((3, 1, 2, 18 * 16, 64), np.float32)

near = """
    row = clamp(i / 16, 2, 15);
    column = clamp(i % 16, 2, 13);
    abs(row - j / 16) <= 2 && abs(column - j % 16) <= 2
"""
out = attnc.attention(q, k, v, keep=near)
print(out.shape)
