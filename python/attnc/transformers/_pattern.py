"""An attention mask as constants and tensors whose sizes are linear in the lengths."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Pattern(NamedTuple):
    """A query attends to a key if every field allows it. The defaults allow everything."""

    causal: bool = False
    window: tuple[int, int] | None = None
    align: str = "bottom_right"
    kv_len: Tensor | None = None  # Rank 0: the filled length of a static cache.
    padding: Tensor | None = None  # (batch, kv_length), true for a real token.
    # (batch, q_length) and (batch, kv_length): the ids of documents or chunks, which must be equal.
    segments: tuple[Tensor, Tensor] | None = None
    chunk_size: int | None = None  # Set if `segments` holds chunks.
    keep: str | None = None
    tensors: dict[str, Tensor] | None = None  # Those that `keep` reads.


def make_attention_arguments(
    pattern: Pattern, mask: Tensor | None, batch_size: int
) -> dict[str, Any]:
    """Returns the keywords of `attnc.torch.attention` that apply `pattern` and the dense `mask`."""
    tensors = dict(pattern.tensors or {})
    conditions = []
    if pattern.segments is not None:
        tensors["q_segment"], tensors["kv_segment"] = pattern.segments
        conditions.append("q_segment[b, i] == kv_segment[b, j]")
    if pattern.padding is not None and mask is None:
        mask = pattern.padding[:, None, None]
    elif pattern.padding is not None:
        tensors["padding"] = pattern.padding
        conditions.append("padding[b, j]")
    bindings = ""
    if pattern.keep is not None:
        head, separator, result = pattern.keep.rpartition(";")
        bindings = head + separator
        conditions.append(f"({result})")

    arguments: dict[str, Any] = {"mask": mask, "tensors": tensors}
    if conditions:
        arguments["keep"] = bindings + " && ".join(conditions)
    if pattern.causal or pattern.window is not None:
        arguments |= {"causal": pattern.causal, "window": pattern.window, "align": pattern.align}
    if pattern.kv_len is not None:
        arguments["kv_lens"] = pattern.kv_len.expand(batch_size)
    return arguments


def make_boolean_mask(pattern: Pattern, q_length: int, kv_length: int, device: Any) -> Tensor:
    """Evaluates every field but `keep`. The result broadcasts to the scores."""
    key_index = torch.arange(kv_length, device=device)
    diagonal = torch.arange(q_length, device=device)[:, None]
    kv_len = kv_length if pattern.kv_len is None else pattern.kv_len
    if pattern.align == "bottom_right":
        diagonal = diagonal + (kv_len - q_length)
    mask = key_index < kv_len
    if pattern.causal:
        mask = mask & (key_index <= diagonal)
    if pattern.window is not None:
        left, right = pattern.window
        mask = mask & (key_index >= diagonal - left) & (key_index <= diagonal + right)
    if pattern.padding is not None:
        mask = mask & pattern.padding[:, None, None]
    if pattern.segments is not None:
        q_segment, kv_segment = pattern.segments
        mask = mask & (q_segment[:, None, :, None] == kv_segment[:, None, None])
    return mask


def combine_masks(mask: Tensor | None, other: Tensor) -> Tensor:
    """Returns one mask with the effect of both. Each is boolean or additive."""
    if mask is None:
        return other
    if mask.dtype == torch.bool:
        return mask & other if other.dtype == torch.bool else torch.where(mask, other, -torch.inf)
    return torch.where(other, mask, -torch.inf) if other.dtype == torch.bool else mask + other
