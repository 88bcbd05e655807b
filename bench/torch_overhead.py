"""Times a tiny eager call of attention in torch and in attnc, where host overhead dominates."""

import argparse
import contextlib
import statistics
import timeit
from collections.abc import Callable

import torch

import attnc.torch

SHAPES = [(1, 1, 1, 8), (1, 2, 8, 16), (1, 8, 16, 64)]
CALL_COUNT, ROUND_COUNT = 200, 31


def measure_microseconds(
    attend: Callable[..., object], inputs: list[torch.Tensor], routed: bool
) -> float:
    with attnc.torch.enable() if routed else contextlib.nullcontext():
        attend(*inputs)
        seconds = timeit.timeit(lambda: attend(*inputs), number=CALL_COUNT)
    if inputs[0].is_cuda:
        torch.cuda.synchronize()
    return seconds / CALL_COUNT * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    torch_sdpa = torch.nn.functional.scaled_dot_product_attention
    configurations = [
        (torch_sdpa, False),
        (attnc.torch.scaled_dot_product_attention, False),
        (torch_sdpa, True),
    ]
    print("| Shape | Recorded by autograd | torch, µs | attnc / torch | Under `enable()` |")
    print("|---|---|---|---|---|")
    for grad in False, True:
        for shape in SHAPES:
            inputs = [torch.randn(shape, device=device, requires_grad=grad) for _ in "qkv"]
            rounds = [
                [measure_microseconds(f, inputs, routed) for f, routed in configurations]
                for _ in range(ROUND_COUNT)
            ]
            base = statistics.median(times[0] for times in rounds)
            called, routed = (
                statistics.median(t[index] / t[0] for t in rounds) for index in (1, 2)
            )
            recorded = "yes" if grad else "no"
            print(f"| {shape} | {recorded} | {base:.1f} | {called:.2f} | {routed:.2f} |")


if __name__ == "__main__":
    main()
