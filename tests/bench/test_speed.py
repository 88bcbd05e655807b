"""The benchmark runs, notices wrong results, and outlives its contenders."""

import json
import math
import os
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

import pytest

sys.path.insert(0, str(Path(__file__).parents[2] / "bench"))

import chart
import speed
from suite import contest, ours, report, workers
from suite.problem import Problem
from suite.reference import Reference
from suite.rows import TABLES, Row

SMALL = Row("small", 2, 2, 24, 16, variant="relative").resolved("f32", 1)


def run(monkeypatch, tmp_path, *arguments):
    path = tmp_path / "speed.json"
    options = ["--device=cpu", "--dtypes=f32", "--without=flex", "--jobs=1", f"--json={path}"]
    monkeypatch.setattr(sys, "argv", ["speed.py", *options, *arguments])
    assert speed.main() == 0
    return json.loads(path.read_text())


def test_rows_give_figures_and_a_chart(monkeypatch, tmp_path):
    results = run(monkeypatch, tmp_path, "--shrink=32", "--rows", "documents", "tangent")
    assert [row["direction"] for row in results["rows"]] == ["forward", "backward", "jvp"]
    for row in results["rows"]:
        assert row["ratios"]["attnc"] > 0 and row["share"] > 0
        assert {"cold_seconds", "cached_seconds"} <= row["contenders"]["attnc"].keys()
        assert all(x.get("error_over_tolerance", 0) <= 1 for x in row["contenders"].values())
    assert len(ElementTree.fromstring(chart.draw(results)).findall("{*}circle")) == 3


def test_a_fresh_shape_goes_through_every_interface(monkeypatch, tmp_path):
    results = run(monkeypatch, tmp_path, "--fresh=1", "--seed=9", "--shrink=2")
    assert [set(row["ratios"]) for row in results["rows"]] == [set(ours.INTERFACES)] * 2


@pytest.mark.parametrize("row", TABLES["cpu"][6:], ids=lambda row: row.name)
def test_attnc_and_the_reference_mean_the_same_variant(row):
    problem = Problem(row.resolved("f32", 16), "cpu")
    direction = row.directions[0]
    result = ours.with_python(problem, direction)()
    assert Reference(problem).error_over_tolerance(direction, result) <= 1


@pytest.mark.parametrize("factor", [1.001, math.nan])
def test_each_wrong_gradient_is_noticed(factor):
    problem = Problem(SMALL, "cpu")
    reference, gradients = Reference(problem), ours.with_python(problem, "backward")()
    assert len(gradients) == 4 and reference.error_over_tolerance("backward", gradients) <= 1
    for wrong in gradients:
        spoilt = [x * factor if x is wrong else x for x in gradients]
        assert reference.error_over_tolerance("backward", spoilt) > 1


def serve_with_bad_peers(_module, _function, job, parent):
    def hang():
        parent.send(("hanging", "forward", "hangs"))
        time.sleep(600)

    sdpa = contest.peers_of(job.row, "cpu", "forward")["sdpa"]
    contest.peers_of = lambda *_: {
        "crashes": lambda *_: os._exit(1),
        "hangs": lambda *_: hang,
        "wrong": lambda problem, _: lambda: problem.q,
        "sdpa": sdpa,
    }
    contest.serve(job, parent)


def test_a_bad_peer_costs_only_itself(monkeypatch):
    monkeypatch.setattr(workers, "_call", serve_with_bad_peers)
    monkeypatch.setitem(workers.SECONDS_FOR_A_STEP["cpu"], "hanging", 0)
    row = Row("small", 1, 2, 24, 16, directions=("forward",)).resolved("f32", 1)
    ((_, figures, failure),) = workers.run([row], "cpu", [], 1, math.inf)
    record = report.record_of(row, "forward", figures["forward"], failure)
    assert record["fastest_peer"] == "sdpa" and "failure" not in record
    assert report.line_of(record).endswith("crashes lost, hangs lost, wrong inaccurate")


def test_a_mean_caps_each_row():
    row = {"group": "dense", "direction": "forward", "dtype": "f32", "interfaces": ["attnc"]}
    rows = [row | {"name": str(ratio), "ratios": {"attnc": ratio}} for ratio in (1, 100)]
    (mean,) = report.means_of([*rows, row | {"name": "without a peer"}])
    assert mean["mean"] == pytest.approx(2)
    assert (mean["rows"], mean["rows_without_ratio"], mean["worst_row"]) == (2, 1, "1")
