"""The oracle: plain, unfused attention in float64, which shares no code with the compiler."""

from dataclasses import dataclass

import numpy as np
import reference_dropout
from ml_dtypes import bfloat16

DTYPES = {"f16": np.float16, "bf16": bfloat16, "f32": np.float32, "f64": np.float64}
# Relative error in the Frobenius norm, for inputs of zero mean and unit variance.
TOLERANCE = {np.float16: 1e-3, bfloat16: 8e-3, np.float32: 1e-5, np.float64: 1e-12}


def visible_keys(q_len, kv_len, causal=False, window=None, align=None):
    diagonal = np.arange(q_len)[:, None] + (kv_len - q_len if align == "bottom_right" else 0)
    ahead = np.arange(kv_len) - diagonal
    left, right = window or (None, None)
    visible = np.ones((q_len, kv_len), bool)
    if causal:
        visible &= ahead <= 0
    if left is not None:
        visible &= ahead >= -left
    if right is not None:
        visible &= ahead <= right
    return visible


def for_each_query_head(x, q, precision=np.float64):
    x = x.astype(precision)
    return np.repeat(x, q.shape[-3] // x.shape[-3], axis=-3) if x.ndim > 2 and x.shape[-3] else x


def summed_over_groups(x, k):
    """The transpose of `for_each_query_head`."""
    if x.ndim == 2 or x.shape[-3] == k.shape[-3]:
        return x
    *batch, heads, length, dim = x.shape
    return x.reshape(*batch, k.shape[-3], heads // k.shape[-3], length, dim).sum(-3)


def summed_to(x, shape):
    """The transpose of broadcasting."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    return x.sum(tuple(dim for dim, size in enumerate(padded) if size == 1)).reshape(shape)


@dataclass
class Softmax:
    scale: float
    terms: np.ndarray  # exp(score - the row's maximum)
    total: np.ndarray  # Each row's sum of them. That of an empty row is 1.
    lse: np.ndarray
    dropout: np.ndarray  # What dropout multiplies each weight by.


def softmax(
    q,
    k,
    mask=None,
    scale=None,
    precision=np.float64,
    biased=np.float64,
    dropout=0,
    seed=None,
    offset=0,
    deterministic=None,
    **band,
):
    """The scores have the type `precision`, and are rounded to `biased` after the mask is added."""
    scale = precision(q.shape[-1] ** -0.5 if scale is None else scale)
    keys = for_each_query_head(k, q, precision)
    visible = visible_keys(q.shape[-2], k.shape[-2], **band)
    with np.errstate(invalid="ignore", over="ignore"):
        scores = scale * (q.astype(precision) @ keys.swapaxes(-1, -2))
        if mask is not None and mask.dtype == bool:
            visible = visible & mask
        elif mask is not None:
            scores = (scores + mask.astype(precision)).astype(biased).astype(precision)
        scores = np.where(visible, scores, -np.inf)
        largest = scores.max(-1, keepdims=True, initial=-np.inf)
        empty = largest == -np.inf
        terms = np.exp(scores - np.where(empty, 0, largest))
    total = np.where(empty, 1, terms.sum(-1, keepdims=True))
    factors = precision(1)
    if dropout:
        kept = reference_dropout.kept(terms.shape, dropout, seed, offset)
        factors = kept * precision(0 if dropout == 1 else 1 / (1 - dropout))
    return Softmax(scale, terms, total, (largest + np.log(total))[..., 0], factors)


def weights(q, k, mask=None, **spec):
    parts = softmax(q, k, mask, **spec)
    return parts.terms / parts.total * parts.dropout


def attention(q, k, v, mask=None, **spec):
    return weights(q, k, mask, **spec) @ for_each_query_head(v, q)


def precision_of(q):
    return np.float64 if q.dtype == np.float64 else np.float32


def attention_with_flash_roundings(q, k, v, mask=None, **spec):
    """Unfused too, but rounded wherever a fused kernel has to round."""
    precision = precision_of(q)
    parts = softmax(q, k, mask, precision=precision, **spec)
    rounded = (parts.terms * parts.dropout).astype(q.dtype).astype(precision)
    return (rounded @ for_each_query_head(v, q, precision) / parts.total).astype(q.dtype)


def passed_back(q, k, mask, d_out, weights, d_scores, scale):
    """Each input's gradient, from the gradient of the scores and the weights after dropout."""
    gradients = {
        "q": scale * (d_scores @ for_each_query_head(k, q, d_scores.dtype)),
        "k": scale * summed_over_groups(d_scores.mT @ q.astype(d_scores.dtype), k),
        "v": summed_over_groups(weights.mT @ d_out.astype(weights.dtype), k),
    }
    if mask is not None and mask.dtype != bool:
        gradients["mask"] = summed_to(d_scores, mask.shape)
    return gradients


def gradients(q, k, v, mask, d_out, d_lse=None, **spec):
    """Of sum(out * d_out) + sum(lse * d_lse), by the input's name."""
    parts = softmax(q, k, mask, **spec)
    p = parts.terms / parts.total
    d_p = d_out.astype(np.float64) @ for_each_query_head(v, q).mT * parts.dropout
    d_scores = p * (d_p - (p * d_p).sum(-1, keepdims=True))
    if d_lse is not None:
        d_scores += p * d_lse[..., None]
    return passed_back(q, k, mask, d_out, p * parts.dropout, d_scores, parts.scale)


def gradients_with_flash_roundings(q, k, v, mask, d_out, d_lse=None, **spec):
    precision = precision_of(q)
    parts = softmax(q, k, mask, precision=precision, **spec)
    out = attention_with_flash_roundings(q, k, v, mask, **spec).astype(precision)
    mean = (out * d_out.astype(precision)).sum(-1) - (0 if d_lse is None else d_lse)
    p = parts.terms / parts.total
    d_p = d_out.astype(precision) @ for_each_query_head(v, q, precision).mT * parts.dropout
    factors = p * parts.dropout, p * (d_p - mean[..., None])
    rounded = (x.astype(q.dtype).astype(precision) for x in factors)
    results = passed_back(q, k, mask, d_out, *rounded, parts.scale)
    return {name: x.astype((mask if name == "mask" else q).dtype) for name, x in results.items()}


def relative_error(actual, expected, norm=None):
    difference = np.linalg.norm(actual.astype(np.float64) - expected)
    return difference and difference / (norm or np.linalg.norm(expected))
