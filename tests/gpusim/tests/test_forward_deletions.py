"""Deletes each wait, fence and barrier of attnc's own Hopper forward in turn.

The simulator must report every deletion, save those that `why_harmless` explains.
"""

import json
import os
import re
import subprocess

from simulator import BUILD, read_lines

# On one SM the block takes four tiles, each with masked and unmasked steps, and every ring wraps.
SPEC = {"dtype": "bf16", "batch": 1, "heads": 2, "head_dim": 128, "q_len": 200, "kv_len": 600}
SPEC |= {"causal": True, "align": "bottom_right"}
SEEDS = range(3)


def why_harmless(before, text, after):
    """`before` and `after` are the kernel's other synchronising instructions, in order."""
    last_wgmma = next((other for other in reversed(before) if other.startswith("wgmma")), "")
    if text.startswith("wgmma.fence") and last_wgmma.startswith("wgmma.fence"):
        return "the fence of the step's first product already follows every write to P and O"
    if text.startswith("bar.sync") and not any(
        other.startswith(("bar", "wgmma")) for other in after
    ):
        return "it only takes the last turn, after which the warpgroup exits"
    return None


def run_forward(folder, *options):
    """Return the first rule that was reported, or None if the run gave the right numbers."""
    simulator = [BUILD / "bin/gpusim", "--arch", "sm_90", "--sms", "1", *options]
    command = [BUILD / "bin/attnc", "run", folder / "spec.json", "--device", "cuda", "--check"]
    environment = os.environ | {"ATTNC_CACHE_DIR": str(folder / "cache")}
    result = subprocess.run(
        [*simulator, "--", *command], env=environment, capture_output=True, text=True, check=False
    )
    report = re.search(r"^gpusim: ([a-z-]+): ", result.stderr, re.M)
    assert bool(report) == (result.returncode != 0), (options, result.stdout, result.stderr)
    return report and report.group(1)


def test_each_deletion_is_caught_or_harmless(tmp_path):
    (tmp_path / "spec.json").write_text(json.dumps(SPEC))
    assert run_forward(tmp_path, "--list-sync", tmp_path / "sync.jsonl") is None
    listing = read_lines(tmp_path / "sync.jsonl")
    texts = [entry["text"] for entry in listing]
    for kind in "mbarrier.try_wait", "wgmma.fence", "wgmma.wait_group", "bar.sync":
        assert any(text.startswith(kind) for text in texts), "this is not the Hopper schedule"

    missed = []
    for index, entry in enumerate(listing):
        runs = (run_forward(tmp_path, f"--drop-sync={index}", f"--seed={seed}") for seed in SEEDS)
        rule = next(filter(None, runs), None)
        reason = why_harmless(texts[:index], texts[index], texts[index + 1 :])
        print(f"line {entry['line']}: {entry['text']}: {rule or f'harmless: {reason}'}")
        if not rule and not reason:
            missed.append(entry)
    assert not missed
