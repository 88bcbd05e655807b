"""Reads what the simulator counts in each launch."""

import json
import os
from pathlib import Path

import pytest

FILE = json.loads(os.environ.get("GPUSIM_OPTIONS", "{}")).get("countersFile")
needs_counters = pytest.mark.skipif(not FILE, reason="needs gpusim --counters")


def launches_in(work):
    start = Path(FILE).stat().st_size if Path(FILE).exists() else 0
    work()
    return [json.loads(line) for line in Path(FILE).read_bytes()[start:].splitlines()]
