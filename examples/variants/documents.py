"""Several documents in one sequence, none of which sees another."""

import numpy as np

import attnc

rng = np.random.default_rng(0)
q, k, v = rng.standard_normal((3, 1, 2, 288, 64), np.float32)

doc = np.repeat([0, 1, 2], [150, 10, 128])[None]
out = attnc.attention(q, k, v, causal=True, keep="doc[b, i] == doc[b, j]", tensors={"doc": doc})
print(out.shape)
