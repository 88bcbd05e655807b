"""Makes a call on a part of the tensors act as it does within the whole."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def random_state(seed: int | None, device: torch.device) -> Tensor:
    """What a spec's seed stands for, or else a draw from torch's generator."""
    if seed is None:
        return torch.randint(2**62, (2,), device=device)
    return torch.tensor([(seed + 2**63) % 2**64 - 2**63, 0], device=device)


def stream_of_part(state: Tensor, number: int) -> Tensor:
    """Positions count from 0 in each part, so with one state all would drop the same weights."""
    return torch.stack([state[0], state[1] + number])


def with_whole_positions(
    keys: Mapping[str, Any], meanings: Mapping[str, tuple[str, int]], device: torch.device
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A spec whose programs see positions in the whole, and the tensors that it needs for that.

    Each of `meanings` says that a name stands for a name of the part, or "0", plus an offset. The
    offsets are tensors, so that all parts share a kernel.
    """
    offsets = {}

    def replace(name: re.Match[str]) -> str:
        if name[0] not in meanings:
            return name[0]
        base, offset = meanings[name[0]]
        tensor = f"attnc_offset_of_{name[0]}"
        offsets[tensor] = torch.full((), offset, dtype=torch.int32, device=device)
        return f"({base} + {tensor})"

    programs = {key: re.sub(r"\w+", replace, keys[key]) for key in ("score", "keep") if key in keys}
    # A spec that lists its tensors would have to list these too.
    return {**keys, **programs, "tensors": None}, offsets
