"""Compiles, validates and times the implementations of one benchmark case, in a subprocess."""

import functools
import logging
import math
import os
import random
import time
import warnings
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

from suite.devices import Cpu, Gpu
from suite.ours import INTERFACES
from suite.peers import peers_of
from suite.problem import Call, Prepare, Problem
from suite.reference import Reference
from suite.rows import Row
from suite.workers import Job

MIN_ROUNDS = 5
MAX_BASELINE_SLOWDOWN = 2.5  # A baseline this much slower than the fastest runs only two rounds.


class BenchmarkRun:
    """Reports each step to `parent` in advance, so that it can attribute a hang or crash."""

    def __init__(self, job: Job, parent: Connection) -> None:
        self.job, self.parent = job, parent
        self.row: Row = job.row
        self.device = Gpu(self.row) if job.device == "cuda" else Cpu(self.row)
        self.problem = Problem(self.row, job.device)
        self.calls: dict[str, dict[str, Call]] = {name: {} for name in self.row.directions}
        self.accurate: set[tuple[str, str]] = set()

    @functools.cached_property
    def reference(self) -> Reference:
        return Reference(self.problem)

    def send_metrics(self, direction: str, name: str, **metrics: Any) -> None:
        self.parent.send(("note", direction, name, metrics))

    def iterate_implementations(self) -> Iterator[tuple[str, str, Prepare, Problem]]:
        for direction in self.row.directions:
            problem = self.problem
            grad_problem = problem.with_requires_grad() if direction == "backward" else problem
            attnc_interfaces = {name: INTERFACES[name] for name in self.row.interfaces}
            baselines = peers_of(self.row, self.job.device, direction)
            for name, prepare in (attnc_interfaces | baselines).items():
                if self.job.includes(direction, name):
                    uses_autograd = name == "attnc.torch" or name not in attnc_interfaces
                    yield direction, name, prepare, grad_problem if uses_autograd else problem

    def prepare(self) -> None:
        if not self.job.only_first_results:
            _ = self.reference
            self.device.roofline.call()
            self.device.synchronize()
        for direction, name, prepare, problem in self.iterate_implementations():
            self.parent.send(("compiling", direction, name))
            try:
                self.run_first_call(direction, name, prepare(problem, direction))
            except Exception as error:
                text = " ".join(f"{type(error).__name__}: {error}".split())
                self.send_metrics(direction, name, failure=text[:400])
            self.device.synchronize()  # After a GPU fault this raises too, and ends the process.
            self.device.release_cached_memory()

    def run_first_call(self, direction: str, name: str, call: Call) -> None:
        self.device.synchronize()
        start = time.perf_counter()
        result = call()
        self.parent.send(("running", direction, name))
        self.device.synchronize()
        seconds = time.perf_counter() - start
        if self.job.only_first_results:
            self.send_metrics(direction, name, cached_seconds=seconds)
            return
        self.send_metrics(direction, name, cold_seconds=seconds)
        error = 0.0
        if name in INTERFACES or not self.row.dropout:  # A baseline's mask cannot be read.
            error = min(self.reference.error_over_tolerance(direction, result), 1e9)
            self.send_metrics(direction, name, error_over_tolerance=error)
        if error <= 1:
            self.accurate.add((direction, name))
        self.calls[direction][name] = call

    def measure(self, direction: str) -> None:
        """Times the implementations and the roofline in shuffled rounds, under equal load."""
        device, calls = self.device, self.calls[direction] | {"limit": self.device.roofline.call}
        baselines = calls.keys() - INTERFACES.keys() - {"limit"}
        accurate_baselines = [name for name in baselines if (direction, name) in self.accurate]
        samples: dict[str, list[float]] = {name: [] for name in calls}
        running, rounds = list(calls), 0
        end = time.perf_counter() + device.MIN_MEASUREMENT_SECONDS
        while rounds <= MIN_ROUNDS or time.perf_counter() < end:
            random.shuffle(running)
            for name in running:
                self.parent.send(("running", direction, name))
                samples[name].append(device.time_round(calls[name]))
            rounds += 1
            if rounds == 2:
                cutoff_seconds = MAX_BASELINE_SLOWDOWN * min(
                    (min(samples[name]) for name in accurate_baselines), default=math.inf
                )
                running = [
                    n for n in running if n not in baselines or min(samples[n]) <= cutoff_seconds
                ]

        is_bandwidth_bound = self.row.is_decoding
        work = (
            2 * self.problem.k.nbytes if is_bandwidth_bound else self.problem.count_flops(direction)
        )
        for name, (_, *warm) in samples.items():
            seconds = device.aggregate_samples(warm)
            rate = (device.roofline.work if name == "limit" else work) / seconds
            self.send_metrics(direction, name, seconds=seconds, rate=rate, turns=len(warm))
        self.send_metrics(direction, "limit", name_of_limit=device.roofline.name)

    def profile_kernels(self, direction: str) -> None:
        name = self.row.interfaces[0]
        if isinstance(self.device, Gpu) and (call := self.calls[direction].get(name)):
            self.parent.send(("running", direction, name))
            self.send_metrics(direction, name, kernels=self.device.profile_kernels(call))

    def measure_memory(self, direction: str) -> None:
        for name, call in self.calls[direction].items():
            if not name.startswith(("ort", "attnc-c")):  # Their outputs are preallocated.
                self.parent.send(("running", direction, name))
                self.send_metrics(direction, name, peak_megabytes=self.device.peak_megabytes(call))


def serve(job: Job, parent: Connection) -> None:
    warnings.simplefilter("ignore")  # Each back end warns about every unsupported input.
    logging.disable()
    os.environ |= {
        "ATTNC_CACHE_DIR": f"{job.cache_directory}/{job.row.name}-{job.row.dtype}",  # Cold cache.
        "TORCHINDUCTOR_CACHE_DIR": f"{job.cache_directory}/inductor",
        "TRITON_CACHE_DIR": f"{job.cache_directory}/triton",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
    run = BenchmarkRun(job, parent)
    run.prepare()
    parent.send(("done",))
    parent.recv()
    for direction in job.row.directions:
        run.measure(direction)
    for direction in job.row.directions:  # After timing: on the CPU it permanently slows malloc.
        run.measure_memory(direction)
    for direction in job.row.directions:  # After all timing, since a profiler slows launches down.
        run.profile_kernels(direction)
    run.device.release_cached_memory()
    parent.send(("done",))
    parent.recv()  # Tearing down a GPU's context would disturb the next case's timing.
