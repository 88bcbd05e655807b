"""Measures the increase in this process's peak resident set size during a call."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path

_M_MMAP_THRESHOLD = -3


def _read_status_megabytes(field: str) -> float:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kilobytes) / 1024


def peak_megabytes(call: Callable[[], object]) -> float:
    # Otherwise malloc keeps freed blocks, which the call could reuse without raising the RSS.
    libc = ctypes.CDLL(None)
    libc.mallopt(_M_MMAP_THRESHOLD, 1 << 16)
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _read_status_megabytes("VmRSS")
    call()
    return _read_status_megabytes("VmHWM") - before
