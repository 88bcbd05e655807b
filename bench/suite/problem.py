"""The inputs of one benchmark case, and the definition of its attention variant."""

import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from suite.rows import Row

Tensor = Any
Call = Callable[[], Any]  # Returns the output, the leaves' gradients, or the output's tangent.
Prepare = Callable[["Problem", str], Call]  # The string is the direction. Compiles nothing.

TORCH_DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
SOFTCAP = 30.0
MAX_RELATIVE_DISTANCE = 128  # The range of the relative-position table, on each side.
DROPOUT_SEED = 1
MATMUL_COUNTS = {"forward": 2, "backward": 5, "jvp": 6}  # A tangent includes its forward.
MAX_SCORES_PER_BLOCK = 2**23


class Problem:
    def __init__(self, row: Row, device: str) -> None:
        self.row, self.device = row, device
        torch.manual_seed(0)
        self.q = self._make_random_input(row.heads, row.q_len)
        self.k, self.v = (self._make_random_input(row.kv_heads, row.kv_len) for _ in "kv")
        self.d_out = torch.randn_like(self.q)
        has_tangents = "jvp" in row.directions
        self.tangents = tuple(map(torch.randn_like, (self.q, self.k, self.v) * has_tangents))

        self.learned: Tensor = None
        if row.variant == "bias":
            self.learned = self.q.new_empty(row.heads, row.q_len, row.kv_len).normal_()
        elif row.variant == "relative":
            self.learned = torch.randn(row.heads, 2 * MAX_RELATIVE_DISTANCE + 1, device=device)
        self.slopes = torch.exp2(-8 * (self.make_positions(row.heads) + 1) / row.heads)
        lengths = torch.linspace(row.kv_len / 4, row.kv_len, row.batch, device=device)
        self.lengths = lengths.ceil().int()
        ends = torch.randint(64, 513, (row.kv_len,), device=device).cumsum(0)
        self.documents = torch.bucketize(self.make_positions(row.kv_len), ends, right=True).int()

    def _make_random_input(self, heads: int, length: int) -> Tensor:
        row = self.row
        middle = (length, heads) if row.transposed else (heads, length)
        x = torch.randn(
            row.batch, *middle, row.dim, device=self.device, dtype=TORCH_DTYPES[row.dtype]
        )
        return x.transpose(1, 2) if row.transposed else x

    def make_positions(self, count: int) -> Tensor:
        return torch.arange(count, device=self.device)

    def iterate_query_blocks(self) -> Iterator[slice]:
        step = MAX_SCORES_PER_BLOCK // self.row.kv_len
        return (slice(start, start + step) for start in range(0, self.row.q_len, step))

    @property
    def leaves(self) -> list[Tensor]:
        return [x for x in (self.q, self.k, self.v, self.learned) if x is not None]

    def with_values(self, **values: Any) -> "Problem":
        other = copy.copy(self)
        vars(other).update(values)
        if "learned" in values:
            vars(other).pop("additive_mask", None)
        return other

    def with_requires_grad(self) -> "Problem":
        """Returns a problem that shares this one's memory, with inputs that require grad."""
        leaves = (x.detach().requires_grad_() for x in self.leaves)
        return self.with_values(**dict(zip(("q", "k", "v", "learned"), leaves, strict=False)))

    @property
    def has_mask(self) -> bool:
        return self.row.causal or self.row.variant == "padding"

    def mask_mod(self, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        """FlexAttention's `mask_mod`, if `has_mask` is true."""
        if self.row.variant == "padding":
            return j < self.lengths[b]
        if self.row.variant == "documents":
            return (j <= i) & (self.documents[i] == self.documents[j])
        if self.row.window is not None:
            return (j <= i) & (j >= i - self.row.window)
        return j <= i

    def score(self, s: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        """FlexAttention's `score_mod`."""
        if self.row.variant == "softcap":
            return SOFTCAP * torch.tanh(s / SOFTCAP)
        if self.row.variant == "alibi":
            return s + self.slopes[h] * (j - i)
        if self.row.variant == "bias":
            return s + self.learned[h, i, j]
        if self.row.variant == "relative":
            return (
                s
                + self.learned[
                    h,
                    (j - i).clamp(-MAX_RELATIVE_DISTANCE, MAX_RELATIVE_DISTANCE)
                    + MAX_RELATIVE_DISTANCE,
                ]
            )
        return s

    def make_boolean_mask(self, queries: slice = slice(None)) -> Tensor:
        """Returns the mask as (batch or 1, 1, queries, kv_len), if `has_mask` is true."""
        b = self.make_positions(self.row.batch).view(-1, 1, 1, 1)
        i = self.make_positions(self.row.q_len)[queries].view(1, 1, -1, 1)
        keep = self.mask_mod(b, None, i, self.make_positions(self.row.kv_len))
        return keep.expand(-1, -1, i.numel(), -1).contiguous()

    @functools.cached_property
    def additive_mask(self) -> Tensor:
        """The variant, except softcap, as a bias for baselines that accept only a mask tensor."""
        row = self.row
        if row.variant == "bias":
            return self.learned[None]
        if row.variant == "relative":
            # By diagonals, whose gradient is far cheaper than a gather's.
            distances = self.make_positions(row.q_len + row.kv_len - 1) - (row.q_len - 1)
            diagonals = self.learned.index_select(
                1,
                distances.clamp(-MAX_RELATIVE_DISTANCE, MAX_RELATIVE_DISTANCE)
                + MAX_RELATIVE_DISTANCE,
            )
            return diagonals.unfold(1, row.kv_len, 1).flip(1).to(self.q.dtype).contiguous()[None]
        masked = ~self.make_boolean_mask()
        heads = row.heads if row.variant == "alibi" else 1
        aligned = -(-row.kv_len // 16) * 16  # Or else torch would pad the mask on each call.
        mask = self.q.new_zeros(len(masked), heads, row.q_len, aligned)[..., : row.kv_len]
        if row.variant == "alibi":
            distances = (
                self.make_positions(row.kv_len).float() - self.make_positions(row.q_len)[:, None]
            )
            for h in range(heads):
                mask[0, h] = self.slopes[h] * distances
        return mask.masked_fill_(masked, -torch.inf)

    def count_flops(self, direction: str) -> float:
        row = self.row
        scores: float = row.q_len * row.kv_len
        if self.has_mask:
            blocks = map(self.make_boolean_mask, self.iterate_query_blocks())
            scores = sum(int(block.count_nonzero()) / len(block) for block in blocks)
        return 2 * MATMUL_COUNTS[direction] * row.batch * row.heads * scores * row.dim


def make_autograd_call(attend: Callable[..., Tensor], problem: Problem, direction: str) -> Call:
    """Returns a callable that runs `direction` of the differentiable `attend(q, k, v)`."""
    inputs = problem.q, problem.k, problem.v
    forward = functools.partial(attend, *inputs)
    if direction == "jvp":
        return lambda: torch.func.jvp(attend, inputs, problem.tangents)[1]
    if direction == "backward":
        out, leaves = functools.cache(forward), problem.leaves
        return lambda: torch.autograd.grad(out(), leaves, problem.d_out, retain_graph=True)
    return forward
