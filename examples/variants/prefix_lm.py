"""Prefix-LM: every query sees its sequence's prompt, and the rest is causal."""

import numpy as np

import attnc

rng = np.random.default_rng(0)
q, k, v = rng.standard_normal((3, 2, 1, 288, 64), np.float32)

prefix = np.array([40, 170])
out = attnc.attention(q, k, v, keep="j < prefix[b] || j <= i", tensors={"prefix": prefix})
print(out.shape)
