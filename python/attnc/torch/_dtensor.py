"""attnc's ops on DTensors: each process computes whole heads of whole sequences."""

import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from attnc.torch import _routing
from attnc.torch._attention import spec_text
from attnc.torch._ops import LIBRARY, backward_op, forward_op
from attnc.torch._parts import random_state, stream_of_part, with_whole_positions

# Dims of q, counted from the end, so that they hold for any rank and for a mask.
BATCH, HEADS = -4, -3
# The axis that a named tensor has as its first dim. Programs index theirs freely, so need all.
_LEADING_AXIS = {"sinks": HEADS, "kv_lens": BATCH}


class _Plan:
    """What each dim of the mesh divides in one call: the batch, the heads, or nothing."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        *operands, self.state, spec, self.names, tensors = arguments[:8]
        self.keys = json.loads(spec)
        self.inputs = dict(zip(("q", "k", "v", "mask"), operands, strict=True))
        self.inputs.update(zip(self.names, tensors, strict=True))
        self.q, self.k = operands[:2]
        self.mesh = next(x for x in self.inputs.values() if isinstance(x, DTensor)).device_mesh
        self.axes: list[int | None] = []
        for placement in self.distributed(self.q).placements:
            choices = [] if placement.is_replicate() else [HEADS, BATCH]
            if placement.is_shard(self.q.ndim + BATCH):
                choices.reverse()
            self.axes.append(next(filter(self._can_divide, choices), None))

    def _can_divide(self, axis: int) -> bool:
        """By the next dim of the mesh. A query head must stay with its key head."""
        if self.q.ndim < -axis or self.q.shape[axis] == 1:
            return False
        if axis == BATCH:
            return self.inputs.keys().isdisjoint({"page_table", "q_offsets"})
        sizes = zip(self.mesh.shape, [*self.axes, axis], strict=False)
        parts = math.prod(size for size, divided in sizes if divided == axis)
        return self.k.shape[axis] in (1, self.q.shape[axis]) or self.k.shape[axis] % parts == 0

    def _placements(self, name: str, otherwise: Placement) -> list[Placement]:
        """Of an input. `otherwise` is for a divided axis that it does not vary along."""
        shape = self.inputs[name].shape

        def placement(axis: int | None) -> Placement:
            if axis is None:
                return Replicate()
            dim = len(shape) + axis
            if name in self.names:
                dim = 0 if _LEADING_AXIS.get(name) == axis else -1
            return Shard(dim) if dim >= 0 and shape[dim] != 1 else otherwise

        return [placement(axis) for axis in self.axes]

    def distributed(self, tensor: Tensor) -> DTensor:
        """A plain tensor counts as replicated."""
        if isinstance(tensor, DTensor):
            return tensor.detach()
        return DTensor.from_local(tensor.detach(), self.mesh, [Replicate()] * self.mesh.ndim)

    def local(self, tensor: Tensor | None, like: str) -> Any:
        """This process's part of a tensor that is divided as the input `like` is."""
        if tensor is None:
            return None
        placements = self._placements(like, Replicate())
        return self.distributed(tensor).redistribute(self.mesh, placements).to_local()

    def whole(self, part: Tensor, like: str) -> DTensor:
        """The reverse, for a result. The gradient of an input that processes share is a sum."""
        placements = self._placements(like, Partial())
        shape = [*part.shape]
        for placement in placements:
            if isinstance(placement, Shard):
                shape[placement.dim] = self.inputs[like].shape[placement.dim]
        order = sorted(range(part.ndim), key=lambda dim: -part.stride(dim))
        strides = torch.empty_permuted(shape, order, device="meta").stride()
        return DTensor.from_local(
            part, self.mesh, placements, shape=torch.Size(shape), stride=strides
        )

    def _origin(self, axis: int) -> int:
        """Where this process's part starts. Shards are cut as `torch.chunk` cuts."""
        start, size = 0, self.q.shape[axis]
        for dim, divided in enumerate(self.axes):
            if divided == axis:
                chunk = -(-size // self.mesh.size(dim))
                before = min(size, chunk * self.mesh.get_local_rank(dim))
                start, size = start + before, min(chunk, size - before)
        return start

    def _random(self) -> Tensor | None:
        """Each part has a stream of its own. Its replicas share it, however they were seeded."""
        if not self.keys.get("dropout"):
            return None
        if self.state is None:
            state = random_state(self.keys["seed"], self.q.device)
        else:
            own = self.distributed(self.state).to_local()
            state = DTensor.from_local(
                own, self.mesh, [Partial("max")] * self.mesh.ndim
            ).full_tensor()
        part = 0
        for dim, axis in enumerate(self.axes):
            if axis is not None:
                part = part * self.mesh.size(dim) + self.mesh.get_local_rank(dim)
        return stream_of_part(state, part)

    def arguments(self) -> tuple[Any, ...]:
        """The leading arguments of both ops, for this process's part."""
        axes = {"b": BATCH, "h": HEADS}
        meanings = {name: (name, self._origin(x)) for name, x in axes.items() if x in self.axes}
        spec, offsets = with_whole_positions(self.keys, meanings, self.q.device)
        parts = [self.local(tensor, name) for name, tensor in self.inputs.items()]
        named = [*self.names, *offsets], [*parts[4:], *offsets.values()]
        return *parts[:4], self._random(), spec_text(**spec), *named


def _forward(_: type, op: Any, types: Any, arguments: Sequence[Any], keywords: Any) -> Any:
    plan = _Plan(arguments)
    wanted = arguments[8:]
    return tuple(
        plan.whole(result, "q") if is_wanted else plan.distributed(result)
        for result, is_wanted in zip(op(*plan.arguments(), *wanted), (True, *wanted), strict=True)
    )


def _backward(_: type, op: Any, types: Any, arguments: Sequence[Any], keywords: Any) -> Any:
    plan = _Plan(arguments)
    *per_query, wrt = arguments[8:]
    parts = op(*plan.arguments(), *(plan.local(tensor, "q") for tensor in per_query), wrt)
    return [
        gradient if isinstance(plan.inputs[name], DTensor) else gradient.full_tensor()
        for name, gradient in zip(wrt, map(plan.whole, parts, wrt), strict=True)
    ]


torch.library.register_torch_dispatch(forward_op, DTensor, _forward, lib=LIBRARY)
torch.library.register_torch_dispatch(backward_op, DTensor, _backward, lib=LIBRARY)
_routing.SUBCLASSES.add(DTensor)
