"""Trains one attention layer, with dropout and a learned bias, on a puzzle. Needs NumPy.

At each position the model must name the token that stood two places earlier. Only the bias knows
about positions, so it has to learn where to look, and the values what to say.
"""

from typing import Any

import numpy as np

import attnc

TOKENS, LENGTH, BATCH, DIM, DISTANCE = 16, 24, 32, 16, 2

rng = np.random.default_rng(0)
parameters = {name: 0.1 * rng.standard_normal((TOKENS, DIM), np.float32) for name in "qkv"}
parameters["mask"] = np.zeros((LENGTH, LENGTH), np.float32)
rates = {"q": 1, "k": 1, "v": 3, "mask": 30}


def inputs_for(tokens: Any) -> dict[str, Any]:
    """Looks each token up in three tables, giving (batch, 1 head, length, dim)."""
    return {name: parameters[name][tokens] for name in "qkv"} | {"mask": parameters["mask"]}


for step in range(201):
    tokens = rng.integers(TOKENS, size=(BATCH, 1, LENGTH))
    targets = tokens[..., np.maximum(np.arange(LENGTH) - DISTANCE, 0)]
    inputs = inputs_for(tokens)
    if step % 40 == 0:
        guesses = attnc.attention(**inputs, causal=True).argmax(-1)
        print(f"step {step:3}: accuracy {(guesses == targets).mean():.2f}")

    random = attnc.RandomState(seed=0, offset=step)
    saved = attnc.forward(**inputs, causal=True, dropout=0.1, random=random)

    # The output serves as the logits. This is the gradient of their mean cross-entropy.
    chances = np.exp(saved.out) / np.exp(saved.out).sum(-1, keepdims=True)
    d_out = (chances - np.eye(DIM, dtype=np.float32)[targets]) / targets.size
    gradients = attnc.backward(saved, d_out, wrt=("q", "k", "v", "mask"))

    for name in "qkv":
        np.subtract.at(parameters[name], tokens, rates[name] * gradients[name])
    parameters["mask"] -= rates["mask"] * gradients["mask"]
