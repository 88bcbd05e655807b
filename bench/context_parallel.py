"""Measures per-process memory and CPU time of a causal training step under context parallelism.

Run it with torchrun. It reports CPU time, not wall time, so the processes may share cores.
"""

import argparse
import time

import torch
import torch.distributed as dist
from peak_memory import peak_megabytes

from attnc.torch.distributed import ContextParallel

HEADS, HEAD_DIM = 8, 64


def run_training_step(context: ContextParallel) -> None:
    shape = 1, HEADS, len(context.positions), HEAD_DIM
    q, k, v = (torch.randn(shape, requires_grad=True) for _ in range(3))
    context.attention(q, k, v, causal=True).backward(torch.randn(shape))


def measure(length: int, group: dist.ProcessGroup, process_count: int) -> None:
    run_training_step(ContextParallel(600 * process_count, group))  # Compiles.
    start = time.process_time()
    peak = peak_megabytes(lambda: run_training_step(ContextParallel(length, group)))
    local_metrics = torch.tensor([peak, time.process_time() - start])
    gathered_metrics = [torch.empty_like(local_metrics) for _ in range(process_count)]
    dist.all_gather(gathered_metrics, local_metrics, group)
    peaks, cpu_seconds = torch.stack(gathered_metrics).T
    if dist.get_rank() == 0:
        cpu_range = f"{cpu_seconds.min():13.2f} {cpu_seconds.max():12.2f}"
        print(f"{process_count:9} {peaks.max():9.0f} {cpu_range}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=8192)
    length = parser.parse_args().length
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        print("processes  peak MiB  least work s  most work s")
    for power in range(dist.get_world_size().bit_length()):
        group = dist.new_group(range(2**power))
        if dist.get_rank() < 2**power:
            measure(length, group, 2**power)
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
