"""Keeps the documents of a packed batch from attending to each other."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from attnc import InputError, UnsupportedError
from attnc.transformers._lazy_mask import LazyMask
from attnc.transformers._pattern import Pattern
from attnc.transformers._tracing import can_read_values
from attnc.transformers._version import VERSION

_MEDIA_CONFIG_ATTRIBUTES = ("patch_size", "image_size", "num_mel_bins")


class Documents(NamedTuple):
    """The documents' boundaries. Either `offsets` or `ids` is set."""

    offsets: tuple[Tensor, Tensor] | None = None  # Of queries and keys, in the flattened batch.
    ids: Tensor | None = None  # (batch, q_length). The queries are the first keys.
    is_prefill: Tensor | None = None  # Set if only the device knows whether `ids` apply.


def is_media_layer(module: Any, is_causal: bool) -> bool:
    """Whether the layer's keys are image patches or audio frames.

    Multimodal models forward the text's document boundaries to such layers too.
    """
    config = getattr(module, "config", None)
    if hasattr(config, "vocab_size"):  # Whisper's encoder shares the config of its decoder.
        return not is_causal and hasattr(config, "num_mel_bins")
    is_sub_config = getattr(config, "base_config_key", "") in ("vision_config", "audio_config")
    return is_sub_config or any(hasattr(config, name) for name in _MEDIA_CONFIG_ATTRIBUTES)


def select_document_ids(ids: Tensor, is_prefill: bool | Tensor) -> Tensor | None:
    """Returns None if `ids` are known not to apply, or to hold one document in each row."""
    if isinstance(is_prefill, Tensor):
        return torch.where(is_prefill, ids, 0)
    if not is_prefill or (can_read_values(ids) and not (ids[:, -1] > 1).any()):
        return None
    return ids


def restrict_mask_function(
    function: Callable[..., Any], ids: Tensor, chunk_size: int | None
) -> Callable[..., Any]:
    """Returns `function` restricted to pairs within one document, for the dense mask."""
    if chunk_size is not None:  # The chunks restart in each document, unless `ids` do not apply.
        chunk_ids = _split_into_chunks(ids, chunk_size, ids.shape[1])

    def is_visible(b: Any, h: Any, i: Any, j: Any) -> Any:
        # The keys of a static cache outnumber `ids`. Causality masks those past the last query.
        q_index, kv_index = (x.clamp(max=ids.shape[1] - 1) for x in (i, j))
        is_kept = function(b, h, i, j) & (ids[b, q_index] == ids[b, kv_index])
        if chunk_size is None:
            return is_kept
        is_same_chunk = chunk_ids[b, q_index] == chunk_ids[b, kv_index]
        is_causal = masking_utils.causal_mask_function(b, h, i, j)
        return torch.where(ids[b, q_index] > 0, is_same_chunk & is_causal, is_kept)

    return is_visible


def select_packed_positions(
    position_ids: Any, use_cache: bool | None, mask: LazyMask | None, shape: tuple[int, int, int]
) -> Tensor | None:
    """Returns `position_ids` if a position of 0 starts a document that `mask` does not isolate.

    This serves models that pass `position_ids` to their layers but not to the mask builder.
    """
    batch_size, q_length, kv_length = shape
    if not (
        mask is not None
        and not mask.has_positions
        and isinstance(position_ids, Tensor)
        and position_ids.ndim == 2
        and mask.is_prefill is not False
        and (position_ids.shape[0] == batch_size or position_ids.shape[0] == 1)
        and position_ids.shape[1] == q_length
        and q_length <= kv_length
        and mask.arguments.get("attention_mask") is None
    ):
        return None
    # Some layers do not forward `use_cache`, and those of 4.57 pass False with a cache too.
    may_have_cache = use_cache is None or VERSION < (5, 0)
    has_packed_mask = mask.pattern.keep is not None and q_length == kv_length
    if not (use_cache or (may_have_cache and not has_packed_mask)):
        return None
    if isinstance(mask.is_prefill, Tensor):
        return torch.where(mask.is_prefill, position_ids, 1)
    return position_ids


def find_documents(
    cu_seq_lens_q: Tensor | None,
    cu_seq_lens_k: Tensor | None,
    seq_idx: Tensor | None,
    position_ids: Tensor | None,
    mask: LazyMask | None,
    shape: tuple[int, int, int],
    allows_trailing_tokens: bool,
) -> Documents | None:
    """`shape` is (batch, q_length, kv_length). The layers of a forward share the result, in `mask`.

    That saves a device synchronization in each layer. The result holds copies, so a checkpointed
    layer recomputes with the forward's boundaries even if the caller has reused its buffers.
    """
    sources = (cu_seq_lens_q, cu_seq_lens_k, seq_idx, position_ids)
    if all(source is None for source in sources):
        if mask is None or mask.document_ids is None:
            return None
        if mask.document_ids.shape != shape[:2] or shape[1] > shape[2]:
            return None
        is_prefill = mask.is_prefill if isinstance(mask.is_prefill, Tensor) else None
        return Documents(ids=mask.document_ids, is_prefill=is_prefill)
    cache = None if mask is None or torch.compiler.is_compiling() else mask.packing_cache
    if cache and all(x is y for x, y in zip(cache["sources"], sources, strict=True)):
        return cache["documents"]  # type: ignore[no-any-return]

    batch_size, q_length, kv_length = shape
    documents = None
    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        if cu_seq_lens_q is None or cu_seq_lens_k is None:
            raise InputError("only one of cu_seq_lens_q and cu_seq_lens_k is set; expected both")
        may_end_early = allows_trailing_tokens and batch_size == 1
        _check_offsets("cu_seq_lens_q", cu_seq_lens_q, batch_size * q_length, may_end_early)
        _check_offsets("cu_seq_lens_k", cu_seq_lens_k, batch_size * kv_length, may_end_early)
        documents = Documents(offsets=(cu_seq_lens_q.clone(), cu_seq_lens_k.clone()))
    elif seq_idx is not None:
        if seq_idx.shape != (batch_size, q_length):
            expected = (batch_size, q_length)
            raise InputError(f"seq_idx has shape {tuple(seq_idx.shape)}; expected {expected}")
        if q_length != kv_length and (mask is None or mask.is_prefill is False):
            raise UnsupportedError(
                f"seq_idx describes {q_length} tokens, but the layer has {kv_length} keys; "
                "pass cu_seq_lens_q and cu_seq_lens_k"
            )
        documents = Documents(ids=seq_idx.clone())
    elif position_ids is not None:
        is_start = position_ids == 0
        if not can_read_values(is_start) or is_start[:, 1:].any():
            documents = Documents(ids=is_start.cumsum(-1).expand(batch_size, -1))
    if cache is not None:
        cache.update(sources=sources, documents=documents)
    return documents


def _check_offsets(name: str, offsets: Tensor, token_count: int, may_end_early: bool) -> None:
    is_valid = offsets[-1] <= token_count if may_end_early else offsets[-1] == token_count
    if not can_read_values(offsets):
        torch._assert_async(is_valid, f"{name} does not end at the layer's token count")
    elif not is_valid:
        raise InputError(
            f"{name} ends at {int(offsets[-1])}, but the layer has {token_count} tokens"
        )


def add_document_segments(
    pattern: Pattern, documents: Documents, shape: tuple[int, int, int], device: Any
) -> Pattern:
    """Returns `pattern` restricted to pairs within one document."""
    batch_size, q_length, kv_length = shape
    if documents.offsets is None:
        q_ids: Tensor = documents.ids
        ids = [
            q_ids.to(device),
            torch.nn.functional.pad(q_ids, (0, kv_length - q_length)).to(device),
        ]
    else:
        ids = []
        for offsets, length in zip(documents.offsets, (q_length, kv_length), strict=True):
            token_index = torch.arange(batch_size * length, device=device).view(batch_size, length)
            ids.append(torch.searchsorted(offsets.to(device), token_index, right=True))
    if pattern.chunk_size is not None:  # These replace the chunks that start with the row.
        ids = [_split_into_chunks(x, pattern.chunk_size, q_length + kv_length) for x in ids]
        if documents.is_prefill is not None and pattern.segments is not None:
            pairs = zip(ids, pattern.segments, strict=True)
            ids = [torch.where(documents.is_prefill, new, old) for new, old in pairs]
    return pattern._replace(segments=(ids[0], ids[1]))


def _split_into_chunks(ids: Tensor, chunk_size: int, max_chunk_count: int) -> Tensor:
    """Returns an id for each chunk of each document."""
    token_index = torch.arange(ids.shape[1], device=ids.device)
    start = torch.where(ids != ids.roll(1, -1), token_index, 0).cummax(-1).values
    return ids.long() * max_chunk_count + (token_index - start) // chunk_size
