"""Runs each case in a subprocess. Cases compile in parallel, and are then timed one at a time.

If an implementation hangs or crashes its process, the case restarts without it.
"""

import collections
import contextlib
import importlib
import math
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from typing import Any

from suite.rows import Row

# The timeout of each step, in seconds. Compiling FlexAttention has a separate timeout.
SECONDS_FOR_A_STEP = {
    "cuda": {"starting": 90, "compiling": 60, "running": 20},
    "cpu": {"starting": 300, "compiling": 300, "running": 300},
}
FLEX_TIMEOUT_SECONDS = {"cuda": 120, "cpu": 300}
WAVE_SECONDS_WITHOUT_FLEX = 35
MEASUREMENT_SECONDS_PER_CASE = 1

Metrics = dict[str, dict[str, dict[str, Any]]]  # By direction, then by implementation.

# Importing torch touches no GPU, so one import serves every process.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(["torch", "numpy", "sympy"])


def _call(module: str, function: str, *arguments: object) -> Any:
    """Lets the parent name a function without importing torch."""
    return getattr(importlib.import_module(module), function)(*arguments)


def describe_machine(device: str | None) -> Any:
    with ProcessPoolExecutor(1, _processes) as pool:
        return pool.submit(_call, "suite.devices", "describe_machine", device).result()


@dataclass(frozen=True)
class Job:
    row: Row
    device: str
    cache_directory: str  # Shared by the whole run.
    without: tuple[str, ...]  # Glob patterns of an implementation's name, or of DIRECTION/NAME.
    only_first_results: bool = False  # Of attnc and FlexAttention, from the caches on disk.

    def includes(self, direction: str, name: str) -> bool:
        if self.only_first_results and name not in (self.row.interfaces[0], "flex"):
            return False
        return not any(fnmatch(x, p) for x in (name, f"{direction}/{name}") for p in self.without)


class Worker:
    def __init__(self, job: Job, metrics: Metrics) -> None:
        self.job, self.metrics = job, metrics
        self.step: tuple[str, ...] = ("starting",)
        self.pipe, child_pipe = _processes.Pipe()
        arguments = "suite.contest", "serve", job, child_pipe
        self.process = _processes.Process(target=_call, args=arguments, daemon=True)
        self.process.start()
        child_pipe.close()

    def wait_until_done(self, deadline: float, flex_deadline: float = math.inf) -> str:
        """Records the worker's messages. Returns "" on "done", or else the failure reason."""
        while True:
            seconds: float = SECONDS_FOR_A_STEP[self.job.device][self.step[0]]
            if self.step[0] == "compiling" and self.step[2] == "flex":
                seconds = min(
                    FLEX_TIMEOUT_SECONDS[self.job.device], flex_deadline - time.monotonic()
                )
            try:
                if not self.pipe.poll(max(min(seconds, deadline - time.monotonic()), 0)):
                    return f"timed out while {self.step[0]}"
                message = self.pipe.recv()
            except (EOFError, OSError):
                return f"its process died while {self.step[0]}"
            if message[0] == "done":
                return ""
            if message[0] == "note":
                _, direction, name, metrics = message
                stored = self.metrics[direction].setdefault(name, {})
                stored |= metrics | stored  # After a restart, the first result is no longer cold.
            else:
                self.step = message

    def stop(self) -> None:
        self.process.kill()
        self.process.join(10)


class CaseRunner:
    """Prepares and measures one benchmark case, and holds its metrics."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.metrics: Metrics = collections.defaultdict(dict)
        self.failure = ""
        self.worker: Worker | None = None

    def prepare(self, deadline: float, flex_deadline: float) -> None:
        while time.monotonic() < deadline:
            if time.monotonic() >= flex_deadline:
                for direction in self.job.row.directions:
                    self._exclude(direction, "flex", "no time was left")
            worker = Worker(self.job, self.metrics)
            if not (reason := worker.wait_until_done(deadline, flex_deadline)):
                self.worker = worker
                self._time_cached_results(deadline, flex_deadline)
                return
            worker.stop()
            if worker.step == ("starting",):
                self.failure = reason
                return
            _, direction, name = worker.step
            self._exclude(direction, name, reason)
        self.failure = "no time was left"

    def _exclude(self, direction: str, name: str, reason: str) -> None:
        if self.job.includes(direction, name):
            self.metrics[direction].setdefault(name, {})["lost"] = reason
            self.job = replace(self.job, without=(*self.job.without, f"{direction}/{name}"))

    def _time_cached_results(self, deadline: float, flex_deadline: float) -> None:
        failed = [
            f"{direction}/{name}"
            for direction, implementations in self.metrics.items()
            for name, metrics in implementations.items()
            if "failure" in metrics
        ]
        job = replace(self.job, without=(*self.job.without, *failed), only_first_results=True)
        worker = Worker(job, self.metrics)
        worker.wait_until_done(deadline, flex_deadline)
        worker.stop()

    def measure(self, deadline: float) -> None:
        if worker := self.worker:
            with contextlib.suppress(OSError):  # `wait_until_done` reports a dead process.
                worker.pipe.send("go")
            if reason := worker.wait_until_done(deadline):
                self.failure = f"{reason} {' '.join(worker.step[1:])}"
                worker.stop()


def run(
    rows: list[Row], device: str, without: list[str], jobs: int, deadline: float
) -> Iterator[tuple[Row, Metrics, str]]:
    """Yields each case with its metrics and its failure reason, which is empty on success."""
    wave_count = math.ceil(len(rows) / jobs)
    wave_size = math.ceil(len(rows) / wave_count)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache_directory:
        runners = [CaseRunner(Job(row, device, cache_directory, tuple(without))) for row in rows]
        for wave_index in range(wave_count):
            wave = runners[wave_index * wave_size : (wave_index + 1) * wave_size]
            prepare_deadline = deadline - MEASUREMENT_SECONDS_PER_CASE * len(wave)
            now, remaining_waves = time.monotonic(), wave_count - wave_index
            spare_seconds = deadline - now - WAVE_SECONDS_WITHOUT_FLEX * remaining_waves
            # With three waves left, FlexAttention gets half of `spare_seconds`.
            flex_deadline = now + spare_seconds * 2 / (remaining_waves + 1)
            with ThreadPoolExecutor(wave_size) as pool:
                tasks = [pool.submit(e.prepare, prepare_deadline, flex_deadline) for e in wave]
            for task, runner in zip(tasks, wave, strict=True):
                task.result()
                runner.measure(deadline)
                yield runner.job.row, runner.metrics, runner.failure
            with ThreadPoolExecutor(wave_size) as pool:
                pool.map(Worker.stop, [runner.worker for runner in wave if runner.worker])
