"""Attention over a sequence that is divided among processes. See docs/distributed.md."""

import json
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attnc import InputError, UnsupportedError
from attnc._call import RAGGED, split_keywords
from attnc.torch._attention import autocast, spec_text
from attnc.torch._ops import forward_op
from attnc.torch._parts import random_state
from attnc.torch._ring import Ring, RingAttention, chunks_of

__all__ = ["ContextParallel"]


class ContextParallel:
    """Divides a sequence of `length` positions among the processes of `group`, or of all.

    Each holds an early piece and a late one, so that a causal mask gives all the same work.
    `gather` and `attention` are collective: every process of the group must call them alike.
    """

    def __init__(self, length: int, group: dist.ProcessGroup | None = None) -> None:
        self.length, self.group = length, group
        rank, processes = dist.get_rank(group), dist.get_world_size(group)
        if rank < 0:
            raise InputError("this process is not in group")
        if length < 2 * processes:
            raise InputError(
                f"length is {length}, but {processes} processes need at least {2 * processes}"
            )
        self._chunks = [chunks_of(length, other, processes) for other in range(processes)]
        self._own = self._chunks[rank]

    @property
    def positions(self) -> Tensor:
        """Where this process's tokens are in the sequence, as position embeddings need."""
        return self.shard(torch.arange(self.length), 0)

    def shard(self, whole: Tensor, dim: int = -2) -> Tensor:
        """This process's part of a tensor that has the whole sequence along `dim`."""
        _require_size("the tensor", whole, dim, self.length, "the sequence has")
        return torch.cat([whole.narrow(dim, chunk.start, chunk.size) for chunk in self._own], dim)

    def gather(self, shard: Tensor, dim: int = -2) -> Tensor:
        """The whole tensor, in order, from each process's part. No gradient flows through it."""
        self._require_shard("the tensor", shard, dim)
        shard = shard.detach().movedim(dim, 0)
        # Gloo gathers only tensors of one size.
        longest = max(sum(chunk.size for chunk in chunks) for chunks in self._chunks)
        padded = shard.new_zeros(longest, *shard.shape[1:])
        padded[: len(shard)] = shard
        shards = [torch.empty_like(padded) for _ in self._chunks]
        dist.all_gather(shards, padded, self.group)
        pieces = {
            chunk.number: part.narrow(0, chunk.place, chunk.size).movedim(0, dim)
            for chunks, part in zip(self._chunks, shards, strict=True)
            for chunk in chunks
        }
        return torch.cat([pieces[number] for number in sorted(pieces)], dim)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        mask: Tensor | None = None,
        return_lse: bool = False,
        **keywords: Any,
    ) -> Any:
        """This process's part of `attnc.torch.attention` over the whole sequence, with autograd.

        `q`, `k` and `v` are shards. `mask` has this process's queries, and all the keys in order.
        Programs see positions in the whole sequence, so `tensors` are whole too.
        """
        spec_keys, named = split_keywords(keywords)
        if ragged := named.keys() & RAGGED:
            raise UnsupportedError(
                f"ContextParallel takes no {min(ragged)}. Hide padding or other documents with a "
                "mask or `keep`"
            )
        spec = spec_text(**spec_keys)
        q, k, v, mask = autocast(q, k, v, mask)
        self._check(q, k, v, mask, spec, named)
        if mask is not None:
            mask = torch.atleast_2d(mask)
        random = None
        if (canonical_keys := json.loads(spec)).get("dropout"):
            random = random_state(canonical_keys.get("seed"), q.device)
        ring = Ring(self.length, self.group, spec, [*named])
        out, lse = RingAttention.apply(ring, q, k, v, mask, random, *named.values())
        return (out, lse) if return_lse else out

    def _require_shard(self, name: str, tensor: Tensor, dim: int) -> None:
        size = sum(chunk.size for chunk in self._own)
        _require_size(name, tensor, dim, size, f"of the {self.length} positions, this process has")

    def _check(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        spec: str,
        named: dict[str, Tensor],
    ) -> None:
        """A fault found once a transfer has begun would leave the group unusable."""
        for name, tensor in ("q", q), ("k", k), ("v", v):
            self._require_shard(name, tensor, -2)
        if mask is not None and mask.ndim and mask.shape[-1] != 1:
            _require_size("mask", mask, -1, self.length, "the sequence has")
            mask = mask[..., :1]
        # The fake kernel has the library check all the rest.
        inputs = q, k, v, mask, *named.values()
        outlines = [x if x is None else x.detach().to("meta") for x in inputs]
        forward_op(*outlines[:4], None, spec, [*named], outlines[4:], False, False)


def _require_size(name: str, tensor: Tensor, dim: int, size: int, whose: str) -> None:
    if not -tensor.ndim <= dim < tensor.ndim or tensor.shape[dim] != size:
        raise InputError(
            f"{name} has shape {tuple(tensor.shape)}, but along dim {dim} {whose} {size}"
        )
