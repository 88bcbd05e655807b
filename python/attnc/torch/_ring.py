"""Context parallelism: queries stay where they are, and keys and values go round the processes."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from attnc.torch._attention import spec_text
from attnc.torch._ops import backward_op, forward_op
from attnc.torch._parts import stream_of_part, with_whole_positions


@dataclass(frozen=True)
class Chunk:
    number: int
    start: int  # In the whole sequence.
    size: int
    place: int  # In its process's shard.

    def of(self, shard: Tensor) -> Tensor:
        return shard.narrow(-2, self.place, self.size)


def chunks_of(length: int, rank: int, processes: int) -> list[Chunk]:
    """An early chunk and its mirror image, which under a causal mask give each rank equal work."""
    chunks, place = [], 0
    for number in rank, 2 * processes - 1 - rank:
        start, end = (length * edge // (2 * processes) for edge in (number, number + 1))
        chunks.append(Chunk(number, start, end - start, place))
        place += end - start
    return chunks


@dataclass(frozen=True)
class Block:
    """One call of the kernel: a chunk of queries, and what it can see of a chunk of keys."""

    queries: Chunk
    keys: Chunk
    window: tuple[int | None, int | None]
    align: str


def block_of(queries: Chunk, keys: Chunk, window: Sequence[int | None]) -> Block | None:
    """None if no query sees a key. The chunks' sizes differ by one at most."""
    left, right = (math.inf if side is None else side for side in window)
    first = max(keys.start, queries.start - left)
    end = min(keys.start + keys.size, queries.start + queries.size + right)
    if first >= end:
        return None
    seen = Chunk(keys.number, int(first), int(end - first), keys.place + int(first) - keys.start)
    # Within the block, query i sees key j if low <= j - i <= high.
    low, high = queries.start - left - first, queries.start + right - first
    # A window has to contain its diagonal, and one of the two lies in the band.
    diagonal = 0 if high >= 0 else seen.size - queries.size
    sides = (
        int(diagonal - low) if low > 1 - queries.size else None,
        int(high - diagonal) if high < seen.size - 1 else None,
    )
    return Block(queries, seen, sides, "bottom_right" if diagonal else "top_left")


class Ring:
    """The blocks of one call that fall to this process, and the way to its neighbours."""

    def __init__(self, length: int, group: Any, spec: str, names: Sequence[str]) -> None:
        self.length, self.group, self.names = length, group, names
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        self.keys = json.loads(spec)
        left, right = self.keys.pop("window", (None, None))
        self.window = left, 0 if self.keys.pop("causal", False) else right

    def chunks(self, step: int) -> list[Chunk]:
        """Of the keys that are here after so many steps."""
        return chunks_of(self.length, (self.rank - step) % self.size, self.size)

    def blocks(self, step: int) -> list[Block]:
        pairs = ((queries, keys) for queries in self.chunks(0) for keys in self.chunks(step))
        return [block for pair in pairs if (block := block_of(*pair, self.window))]

    def pass_on(self, held: Tensor, step: int, tag: int) -> "Transfer":
        """Starts to replace what is here at `step` by what is here at the next."""
        if self.size == 1:
            return Transfer(held, [])
        rows = sum(chunk.size for chunk in self.chunks(step + 1))
        arriving = held.new_empty(*held.shape[:-2], rows, held.shape[-1])
        moves = [
            dist.P2POp(move, x, group=self.group, tag=tag, group_peer=(self.rank + to) % self.size)
            for move, x, to in ((dist.isend, held, 1), (dist.irecv, arriving, -1))
        ]
        return Transfer(arriving, dist.batch_isend_irecv(moves))

    def circulate(self, k: Tensor, v: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Gives each step's keys and values, while those of the next are on their way."""
        held = torch.cat([k, v], -1).contiguous()
        for step in range(self.size):
            transfer = self.pass_on(held, step, tag=0) if step + 1 < self.size else None
            yield step, held[..., : k.shape[-1]], held[..., k.shape[-1] :]
            if transfer:
                held = transfer.wait()

    def inputs(self, block: Block, *inputs: Any) -> tuple[Any, ...]:
        """The leading arguments of both ops."""
        q, k, v, mask, random, *tensors = inputs
        queries, keys = block.queries, block.keys
        if random is not None:
            random = stream_of_part(random, queries.number * 2 * self.size + keys.number)
        meanings = {"i": ("i", queries.start), "diag": ("i", queries.start), "j": ("j", keys.start)}
        meanings["q_len"] = meanings["kv_len"] = "0", self.length
        spec, named = with_whole_positions(self.keys, meanings, q.device)
        spec |= {"window": block.window, "align": block.align}
        named.update(zip(self.names, tensors, strict=True))
        if "sinks" in named and queries.number != keys.number:
            # A row has one sink. This keeps the kernel, and so the unit of its statistics.
            named["sinks"] = torch.full_like(named["sinks"], -math.inf)
        operands = queries.of(q), keys.of(k), keys.of(v), part_of(mask, block)
        return *operands, random, spec_text(**spec), [*named], [*named.values()]


@dataclass
class Transfer:
    arriving: Tensor
    requests: list[Any]

    def wait(self) -> Tensor:
        for request in self.requests:
            request.wait()
        return self.arriving


def part_of(mask: Any, block: Block) -> Any:
    """A mask has this process's queries, and all the keys."""
    if mask is None:
        return None
    if mask.shape[-2] != 1:
        mask = block.queries.of(mask)
    return mask if mask.shape[-1] == 1 else mask.narrow(-1, block.keys.start, block.keys.size)


class Softmax:
    """The attention of a chunk of queries over the keys so far.

    The log-sum-exp is held as a maximum and a sum, since a huge maximum would absorb the sum.
    """

    def __init__(self, out: Tensor, lse: Tensor, statistics: Tensor) -> None:
        self.out, self.statistics = out.to(lse.dtype), statistics
        # The kernel's rows: the maximum in its own unit, and log2 of the sum, or +inf if empty.
        self.top, self.log_total = statistics[..., : lse.shape[-1]].unbind(-2)
        self.maximum = lse - self.log_total * math.log(2)

    def merge(self, other: "Softmax") -> None:
        maximum = torch.maximum(self.maximum, other.maximum)
        ours, theirs = (
            torch.where(x.maximum == -math.inf, 0, (x.maximum - maximum).exp() * x.log_total.exp2())
            for x in (self, other)
        )
        total = ours + theirs
        total = torch.where(total == 0, math.inf, total)
        self.out.mul_((ours / total)[..., None]).addcmul_(other.out, (theirs / total)[..., None])
        self.top.copy_(torch.where(other.maximum > self.maximum, other.top, self.top))
        self.log_total.copy_(total.log2())
        self.maximum = maximum

    def lse(self) -> Tensor:
        empty = self.maximum == -math.inf
        return torch.where(empty, -math.inf, self.maximum + self.log_total * math.log(2))


class RingAttention(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, ring: Ring, *inputs: Any) -> tuple[Tensor, Tensor]:
        """`inputs` are q, k, v, the mask, the random state and the named tensors."""
        q, k, v, *others = inputs
        rows: dict[Chunk, Softmax] = {}
        for step, keys, values in ring.circulate(k, v):
            for block in ring.blocks(step):
                arguments = ring.inputs(block, q, keys, values, *others)
                part = Softmax(*forward_op(*arguments, True, True))
                if rows.setdefault(block.queries, part) is not part:
                    rows[block.queries].merge(part)
        out = torch.cat([part.out.to(q.dtype) for part in rows.values()], -2)
        ctx.ring, ctx.chunks = ring, list(rows)
        ctx.save_for_backward(*inputs, out, *(part.statistics for part in rows.values()))
        return out, torch.cat([part.lse() for part in rows.values()], -1)

    @staticmethod
    @once_differentiable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
        """With the whole row's output and statistics, each block gives its term of the sums."""
        ring: Ring = ctx.ring
        names = "q", "k", "v", "mask", "", *ring.names
        saved = iter(ctx.saved_tensors)
        inputs = dict(zip(names, saved, strict=False))
        out, statistics = next(saved), dict(zip(ctx.chunks, saved, strict=True))
        q, k, v, *others = inputs.values()
        wanted = [name for name, need in zip(names, ctx.needs_input_grad[1:], strict=True) if need]
        # These stay here. The sums for the keys and values follow those round, and so come home.
        sums = {
            name: torch.zeros_like(inputs[name], dtype=d_lse.dtype)
            for name in wanted
            if name not in ("k", "v")
        }
        wrt, widths = ["k", "v", *sums], [k.shape[-1], v.shape[-1]]
        travelling = Transfer(d_lse.new_zeros(*k.shape[:-1], sum(widths)), [])
        for step, keys, values in ring.circulate(k, v):
            key_terms = []
            for block in ring.blocks(step):
                rows = block.queries
                results = rows.of(out), statistics[rows], rows.of(d_out)
                arguments = *ring.inputs(block, q, keys, values, *others), *results
                terms = backward_op(*arguments, d_lse.narrow(-1, rows.place, rows.size), wrt)
                key_terms.append((block.keys, terms[:2]))
                for (name, total), term in zip(sums.items(), terms[2:], strict=True):
                    if name in ("q", "mask"):
                        total = rows.of(total) if name == "q" else part_of(total, block)
                    total.add_(term)
            d_kv = travelling.wait()
            for chunk, pair in key_terms:
                for total, term in zip(chunk.of(d_kv).split(widths, -1), pair, strict=True):
                    total.add_(term)
            travelling = ring.pass_on(d_kv, step, tag=1)
        sums["k"], sums["v"] = travelling.wait().split(widths, -1)
        # Autograd casts each to its input's dtype.
        return None, *map(sums.get, names)
