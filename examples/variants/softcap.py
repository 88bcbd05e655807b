"""Softcap: scores pass through c * tanh(s / c), so that none exceeds c."""

import numpy as np

import attnc

rng = np.random.default_rng(0)
q, k, v = rng.standard_normal((3, 1, 2, 288, 64), np.float32)

out = attnc.attention(q, k, v, causal=True, softcap=2.5)
print(out.shape)
