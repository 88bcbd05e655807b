"""ALiBi: each head's scores fall with distance, at a slope of its own."""

import numpy as np

import attnc

rng = np.random.default_rng(0)
q, k, v = rng.standard_normal((3, 1, 2, 288, 64), np.float32)

slope = np.float32([1 / 16, 1 / 256])
out = attnc.attention(
    q, k, v, causal=True, score="s + slope[h] * (j - i)", tensors={"slope": slope}
)
print(out.shape)
