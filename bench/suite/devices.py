"""Device-specific timing, memory measurement and roofline peaks, for the CPU and a GPU."""

import collections
import ctypes
import functools
import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peak_memory import peak_megabytes

import attnc
from suite.problem import TORCH_DTYPES, Call
from suite.rows import Row

LIMITS_LIBRARY = Path(attnc.__file__).parents[2] / "lib/libattnc_limits.so"  # In a build tree.


@dataclass
class Roofline:
    """A microbenchmark of peak throughput. `work` is its FLOP count, or the bytes it reads."""

    name: str
    call: Call
    work: float


def describe_machine(device: str | None) -> dict[str, Any]:
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    processors = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = {"device": device, "attnc": attnc.__version__, "torch": str(torch.__version__)}
    if device == "cuda":
        return machine | {"name": torch.cuda.get_device_name()}
    name = processors[0] if processors else platform.machine()
    level = os.environ.get("ATTNC_CPU_LEVEL")
    return machine | {"name": f"{name}, {attnc.get_threads()} threads", "cpu_level": level}


def _make_matmul_roofline(size: int, dtype: str, device: str) -> Roofline:
    a, b, c = torch.randn(3, size, size, device=device, dtype=TORCH_DTYPES[dtype])
    return Roofline("matrix product", lambda: torch.mm(a, b.T, out=c), 2 * size**3)


def _make_bandwidth_roofline(size: int, device: str) -> Roofline:
    return Roofline("read", torch.rand(size // 4, device=device).sum, size)


def _time_call(call: Call, repeats: int, wait: Callable[[], None] = lambda: None) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


class Cpu:
    MIN_MEASUREMENT_SECONDS = 0.0  # The minimum round count is sufficient.
    ROUND_SECONDS = 0.05
    IDLE_WAIT_SECONDS = 0.02  # The previous implementation's threads spin for a while.
    CACHE_FLUSH_BYTES = 2**29

    def __init__(self, row: Row) -> None:
        self.row = row
        torch.set_num_threads(attnc.get_threads())

    @functools.cached_property
    def roofline(self) -> Roofline:
        if not LIMITS_LIBRARY.exists():
            if self.row.is_decoding:
                return _make_bandwidth_roofline(self.CACHE_FLUSH_BYTES, "cpu")
            return _make_matmul_roofline(1024, "f32", "cpu")
        library = ctypes.CDLL(str(LIMITS_LIBRARY))
        if self.row.is_decoding:
            memory = torch.ones(self.CACHE_FLUSH_BYTES, dtype=torch.uint8)

            def read(streams: int) -> None:
                start, size = ctypes.c_void_p(memory.data_ptr()), ctypes.c_size_t(len(memory))
                library.readInStreams(start, size, streams)

            calls = [functools.partial(read, streams) for streams in (2, 4, 8)]
            return Roofline("read", min(calls, key=lambda call: _time_call(call, 2)), len(memory))
        library.multiplyAdd.restype = ctypes.c_double
        multiply_add = functools.partial(library.multiplyAdd, self.row.dtype == "bf16")
        return Roofline("multiply-add", multiply_add, multiply_add())

    def synchronize(self) -> None:
        pass

    def release_cached_memory(self) -> None:
        pass

    def time_round(self, call: Call) -> float:
        time.sleep(self.IDLE_WAIT_SECONDS)
        is_roofline = call is self.roofline.call
        repeats = 20 if self.row.with_host_time and not is_roofline else 1
        times: list[float] = []
        end = time.perf_counter() + self.ROUND_SECONDS
        while not times or time.perf_counter() < end:
            if self.row.is_decoding and not is_roofline:
                self.roofline.call()  # In a model, the other layers evict K and V from the caches.
            times.append(_time_call(call, repeats))
        return min(times)

    def aggregate_samples(self, seconds: list[float]) -> float:
        return min(seconds)  # Other load on the host can only increase the time.

    def peak_megabytes(self, call: Call) -> float:
        return peak_megabytes(call)


class Gpu:
    MIN_MEASUREMENT_SECONDS = 0.15
    L2_FLUSH_BYTES = 2**28
    PROFILED_CALL_COUNT = 3
    MIN_DELAY_CYCLES, MAX_DELAY_CYCLES = 2**19, 2**23

    def __init__(self, row: Row) -> None:
        self.row = row
        torch.set_num_threads(1)
        self._delay_cycles: dict[Call, int] = collections.defaultdict(lambda: self.MIN_DELAY_CYCLES)

    @functools.cached_property
    def roofline(self) -> Roofline:
        if self.row.is_decoding:
            return _make_bandwidth_roofline(2**30, "cuda")
        return _make_matmul_roofline(
            4096 if self.row.dtype == "f32" else 8192, self.row.dtype, "cuda"
        )

    @functools.cached_property
    def _flush(self) -> Call:
        """Flushes L2 by reading, since dirty lines would be written back during the timed call."""
        return _make_bandwidth_roofline(self.L2_FLUSH_BYTES, "cuda").call

    def synchronize(self) -> None:
        torch.cuda.synchronize()

    def release_cached_memory(self) -> None:
        torch.cuda.empty_cache()

    def time_round(self, call: Call) -> float:
        if self.row.with_host_time and call is not self.roofline.call:
            return _time_call(call, 100, self.synchronize)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        while True:
            torch.cuda._sleep(self._delay_cycles[call])  # Lets the host enqueue the rest.
            self._flush()
            start.record()
            call()
            end.record()
            host_was_ahead = not start.query()
            end.synchronize()
            if host_was_ahead or self._delay_cycles[call] >= self.MAX_DELAY_CYCLES:
                return float(start.elapsed_time(end)) / 1e3
            self._delay_cycles[call] *= 4

    def aggregate_samples(self, seconds: list[float]) -> float:
        return statistics.median(seconds)  # The clock frequency varies in both directions.

    def peak_megabytes(self, call: Call) -> float:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        call()
        self.synchronize()
        return float(torch.cuda.max_memory_allocated() - before) / 2**20

    def profile_kernels(self, call: Call) -> list[dict[str, Any]]:
        """Returns the name and median time of each kernel that `call` launches, in launch order."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            for _ in range(self.PROFILED_CALL_COUNT):
                self._flush()
                call()
            self.synchronize()
        events = [event for event in profile.events() if event.device_type.name == "CUDA"]
        events.sort(key=lambda event: event.time_range.start)
        seconds: dict[str, list[float]] = collections.defaultdict(list)
        for event in events:
            if not event.name.startswith(("void at::", "Memset")):  # Those are the flush's.
                seconds[event.name].append(event.time_range.elapsed_us() / 1e6)
        return [{"name": name, "seconds": statistics.median(x)} for name, x in seconds.items()]
