"""Validates attnc and its baselines on each benchmark case, then times them, on the CPU or a GPU.

docs/performance.md has the method. It exits with 1 if attnc is inaccurate or cannot finish a case.
"""

import argparse
import json
import math
import os
import sys
import time
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

from suite import report, workers
from suite.rows import DTYPES, TABLES, Row, make_random_case

MAX_JOBS = 16  # This many cases fit in 80 GB of GPU memory.


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--device", choices=TABLES, help="default: a GPU if torch finds one")
    add("--rows", nargs="+", default=["*"], metavar="PATTERN", help="such as encoder or 'causal-*'")
    add("--dtypes", nargs="+", choices=DTYPES["cpu"], help="default: all on the CPU, bf16 on a GPU")
    add("--directions", nargs="+", choices=["forward", "backward", "jvp"])
    add(
        "--without",
        nargs="+",
        default=[],
        metavar="PATTERN",
        help="baselines, such as flex or 'ort*'",
    )
    add(
        "--fresh",
        type=positive,
        metavar="COUNT",
        help="generate this many random shapes, instead of the table",
    )
    add("--seed", type=int, default=0, help="the seed of the first random shape")
    add("--json", type=Path, metavar="FILE", help="write the results here, after each case")
    add(
        "--seconds",
        type=float,
        default=math.inf,
        help="the time budget; FlexAttention is dropped first",
    )
    add("--jobs", type=positive, help="cases that compile in parallel; default: one for each core")
    add("--table", choices=TABLES, help="use the other device's cases, for a dry run")
    add(
        "--shrink", type=positive, default=1, help="divide batch and lengths by this, for a dry run"
    )
    return parser


def select_cases(options: argparse.Namespace, table: str) -> list[Row]:
    rows = TABLES[table]
    if options.fresh:
        rows = [make_random_case(options.seed + n, table) for n in range(options.fresh)]
    for pattern in options.rows:
        if not any(fnmatch(row.name, pattern) for row in rows):
            raise ValueError(f"{pattern} matches none of {', '.join(row.name for row in rows)}")
    selected = []
    for row in rows:
        directions = tuple(x for x in row.directions if x in (options.directions or row.directions))
        if directions and any(fnmatch(row.name, pattern) for pattern in options.rows):
            dtypes = [row.dtype] if row.dtype else options.dtypes or DTYPES[table]
            directed = replace(row, directions=directions)
            selected += [directed.resolved(dtype, options.shrink) for dtype in dtypes]
    if not selected:
        raise ValueError("none of these rows runs in these directions")
    return selected


def main() -> int:
    start = time.monotonic()
    parser = make_parser()
    options = parser.parse_args()
    machine = workers.describe_machine(options.device)
    device = machine["device"]
    try:
        rows = select_cases(options, options.table or device)
    except ValueError as error:
        parser.error(str(error))
    jobs = options.jobs or min(len(os.sched_getaffinity(0)), MAX_JOBS)

    print(f"{machine['name']}; torch {machine['torch']}\n{report.HEADER}", flush=True)
    records: list[report.Record] = []
    deadline = start + options.seconds
    for row, metrics, failure in workers.run(rows, device, options.without, jobs, deadline):
        for direction in row.directions:
            records.append(report.record_of(row, direction, metrics[direction], failure))
            print(report.line_of(records[-1]), flush=True)
        if options.json:
            run = {"arguments": sys.argv[1:], "seconds": time.monotonic() - start}
            results = {"machine": machine, "means": report.means_of(records), "rows": records}
            options.json.write_text(json.dumps(run | results, indent=1))
    print(f"\n{report.format_summary(records)}\nIt took {time.monotonic() - start:.0f} s.")
    return any("failure" in record for record in records)


if __name__ == "__main__":
    sys.exit(main())
