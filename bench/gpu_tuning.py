"""Tunes each case of the GPU benchmark, and fails if a default schedule is over 5% slower.

The JSON file has the time of every candidate, and is an input of scripts/fit-cost-model.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

import torch
from suite.ours import make_arguments
from suite.problem import Problem
from suite.rows import TABLES

import attnc

MAX_SLOWDOWN = 1.05


def main() -> int:
    rows = [row for row in TABLES["cuda"] if "jvp" not in row.directions]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--rows", nargs="+", choices=[row.name for row in rows], metavar="ROW")
    add("--json", type=Path, help="write the results here, after each case")
    add("--seconds", type=float, default=3600, help="the time budget for all cases")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is only for a dry run")
    add("--shrink", type=int, default=1, help="divide batch and lengths by this, for a dry run")
    options = parser.parse_args()
    rows = [row for row in rows if not options.rows or row.name in options.rows]

    deadline = time.monotonic() + options.seconds
    reports = []
    with tempfile.TemporaryDirectory() as tuning_directory:
        os.environ["ATTNC_TUNING_DIR"] = tuning_directory
        for case_index, row in enumerate(rows):
            resolved = row.resolved(row.dtype or "bf16", options.shrink)
            arguments = make_arguments(Problem(resolved, options.device))
            torch.cuda.empty_cache()
            budget = max(deadline - time.monotonic(), 1) / (len(rows) - case_index)
            backward = "backward" in row.directions
            for tuned in attnc.tune(**arguments, backward=backward, budget=budget):
                slowdown = tuned.default_seconds / tuned.best_seconds
                passed = slowdown <= MAX_SLOWDOWN and not tuned.rejected
                record = json.loads(Path(tuned.record).read_text()) if tuned.record else None
                reports.append(
                    {"row": row.name, "passed": passed} | asdict(tuned) | {"record": record}
                )
                print(
                    f"{row.name:<24}{tuned.kernel:<25}{slowdown:.3f}  {tuned.tried} of "
                    f"{tuned.candidates} tried, {tuned.rejected} rejected  {tuned.best_schedule}"
                    f"{'' if passed else '  FAILED'}",
                    flush=True,
                )
            if options.json:
                options.json.write_text(json.dumps(reports, indent=1))
    return not all(report["passed"] for report in reports)


if __name__ == "__main__":
    sys.exit(main())
