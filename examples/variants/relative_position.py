"""A learned bias for each head and relative position, and its gradient."""

import numpy as np

import attnc

rng = np.random.default_rng(0)
q, k, v = rng.standard_normal((3, 1, 2, 288, 64), np.float32)

bias = rng.standard_normal((2, 65), np.float32)
saved = attnc.forward(
    q, k, v, score="s + bias[h, clamp(j - i, -32, 32) + 32]", tensors={"bias": bias}
)
gradients = attnc.backward(saved, np.ones_like(saved.out), wrt=["q", "k", "v", "bias"])
print(gradients["bias"].shape)
