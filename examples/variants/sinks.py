"""Attention sinks: a learned logit for each head takes weight away from all the keys."""

import numpy as np

import attnc

rng = np.random.default_rng(0)
q, k, v = rng.standard_normal((3, 1, 2, 288, 64), np.float32)

saved = attnc.forward(q, k, v, window=(127, 0), sinks=np.float32([0.5, 3]))
gradients = attnc.backward(saved, np.ones_like(saved.out), wrt=["q", "k", "v", "sinks"])
print(gradients["sinks"])
