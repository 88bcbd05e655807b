"""Times the first result of a new attention variant, in attnc and in compiled FlexAttention.

Both start with empty caches. The first variant's time includes the start-up cost.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention.flex_attention import flex_attention

import attnc.torch


def time_first_call(attend: Callable[..., Any], *arguments: object) -> tuple[float, torch.Tensor]:
    start = time.perf_counter()
    out = attend(*arguments).cpu()
    return time.perf_counter() - start, out


def compare_compile_times(device: str) -> None:
    q, k, v = torch.randn(3, 1, 8, 512, 64, device=device)
    slopes = torch.rand(8, device=device) / 16
    variants = {
        "softcap": lambda s, b, h, i, j: 30 * torch.tanh(s / 30),
        "causal ALiBi": lambda s, b, h, i, j: torch.where(
            i >= j, s + slopes[h] * (j - i), -torch.inf
        ),
    }
    compiled = torch.compile(flex_attention, dynamic=False)
    print("| Variant | Compiled FlexAttention, s | attnc, s | Ratio |")
    print("|---|---|---|---|")
    for name, score_mod in variants.items():
        flex_seconds, expected = time_first_call(compiled, q, k, v, score_mod)
        attnc_seconds, out = time_first_call(attnc.torch.flex_attention, q, k, v, score_mod)
        torch.testing.assert_close(out, expected, rtol=1e-3, atol=1e-3)
        ratio = flex_seconds / attnc_seconds
        print(f"| {name} | {flex_seconds:.1f} | {attnc_seconds:.2f} | {ratio:.0f} |", flush=True)
    assert attnc.stats()["compiles"] == len(variants)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    with tempfile.TemporaryDirectory() as cache_directory:
        for variable in "ATTNC_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR":
            os.environ[variable] = f"{cache_directory}/{variable}"
        compare_compile_times(device)


if __name__ == "__main__":
    main()
