"""Causal attention with grouped heads, then one step of decoding. Needs NumPy."""

import numpy as np

import attnc

rng = np.random.default_rng(0)
q = rng.standard_normal((1, 8, 512, 64), np.float32)  # (batch, heads, length, dim)
k, v = rng.standard_normal((2, 1, 2, 512, 64), np.float32)

out = attnc.attention(q, k, v, causal=True)  # The first call compiles a kernel.

# The newest query alone. As the lengths differ, `align` has to say where the diagonal lies.
last = attnc.attention(q[:, :, -1:], k, v, causal=True, align="bottom_right")
np.testing.assert_allclose(last, out[:, :, -1:], atol=1e-5)

print(out.shape, attnc.stats())
