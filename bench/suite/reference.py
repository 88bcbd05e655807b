"""Checks results against unfused attention in float64, on a few whole heads."""

import collections
import functools
import itertools
import math
from typing import Any

import torch

import attnc
from suite.problem import DROPOUT_SEED, Problem, Tensor

TOLERANCE = {"f32": 1e-5, "f16": 1e-3, "bf16": 8e-3}  # Doubled for derivatives.
RESULTS = {"forward": ("out",), "backward": ("q", "k", "v", "learned"), "jvp": ("tangent",)}


class Reference:
    def __init__(self, problem: Problem) -> None:
        row = self.row = problem.row
        self.group_size = row.heads // row.kv_heads
        last_kv_head = row.kv_heads - 1
        # Pairs of (batch index, KV head). A learned tensor's gradient sums over the batch.
        ends = sorted({(0, 0), (row.batch - 1, last_kv_head)})
        self.checked = (
            [(b, last_kv_head) for b in range(row.batch)] if row.has_learned_bias else ends
        )
        problem = problem.with_values(slopes=problem.slopes.double())
        if row.has_learned_bias:
            problem = problem.with_values(learned=problem.learned.double().requires_grad_())
        self.problem = problem

        slices = collections.defaultdict(list)
        for b, kv_head in self.checked:
            for name, head_slice in self._compute_kv_head(b, kv_head).items():
                slices[name].append(head_slice)
        self.expected = {name: torch.stack(tensors) for name, tensors in slices.items()}
        if row.has_learned_bias and "backward" in row.directions:
            self.expected["learned"] = self._select_checked_heads("learned", problem.learned.grad)

    def error_over_tolerance(self, direction: str, result: Any) -> float:
        tensors = result if direction == "backward" else (result,)
        errors = []
        for name, tensor in zip(RESULTS[direction], tensors, strict=False):
            if not tensor.isfinite().all():
                return math.inf
            expected = self.expected[name]
            errors.append(
                float(
                    (self._select_checked_heads(name, tensor) - expected).norm() / expected.norm()
                )
            )
        return max(errors) / TOLERANCE[self.row.dtype] / (1 if direction == "forward" else 2)

    def _select_checked_heads(self, name: str, tensor: Tensor) -> Tensor:
        if name == "learned":
            return tensor[-self.group_size :]
        return torch.stack([self._slice_kv_head(name, tensor, *pair) for pair in self.checked])

    def _slice_kv_head(self, name: str, tensor: Tensor, b: int, kv_head: int) -> Tensor:
        if name in ("k", "v"):
            return tensor[b, kv_head].double()
        return tensor[b, kv_head * self.group_size : (kv_head + 1) * self.group_size].double()

    def _compute_kv_head(self, b: int, kv_head: int) -> dict[str, Tensor]:
        problem, directions = self.problem, self.row.directions

        def slice_all(tensors: Any) -> list[Tensor]:
            return [
                self._slice_kv_head(n, x, b, kv_head) for n, x in zip("qkv", tensors, strict=False)
            ]

        q, k, v = (x.requires_grad_("backward" in directions) for x in slice_all(problem.leaves))
        (d_out,), tangents = slice_all([problem.d_out]), slice_all(problem.tangents)
        out, tangent = torch.zeros_like(q), torch.zeros_like(q)
        for head_in_group, queries in itertools.product(
            range(self.group_size), problem.iterate_query_blocks()
        ):
            index = head_in_group, queries
            attend = functools.partial(
                self._attend, b, kv_head * self.group_size + head_in_group, queries
            )
            block = attend(q[index], k, v)
            out[index] = block.detach()
            if "backward" in directions:
                block.backward(d_out[index])
            if tangents:
                t_q, t_k, t_v = tangents
                tangent[index] = torch.func.jvp(attend, (q[index], k, v), (t_q[index], t_k, t_v))[1]
        results = {"out": out, "tangent": tangent, "q": q.grad, "k": k.grad, "v": v.grad}
        return {name: x for name, x in results.items() if x is not None}

    def _attend(self, b: int, h: int, queries: slice, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        problem, row = self.problem, self.row
        i, j = problem.make_positions(row.q_len)[queries, None], problem.make_positions(row.kv_len)
        scores = problem.score(q @ k.T / math.sqrt(row.dim), b, h, i, j)
        if problem.has_mask:
            scores = scores.where(problem.mask_mod(b, h, i, j), -torch.inf)
        weights = scores.softmax(-1)
        if p := row.dropout:
            state = attnc.RandomState(DROPOUT_SEED)
            keep_mask = attnc.dropout_mask(weights.shape, p, state, origin=(b, h, queries.start, 0))
            weights = weights * torch.as_tensor(keep_mask, device=problem.device) / (1 - p)
        return weights @ v
