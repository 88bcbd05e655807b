"""In the files that attnc 0.1.0 wrote, `/` of two integers always means `//`."""

import json
import platform
from pathlib import Path

import pytest

SAMPLES = Path(__file__).parent / "samples/v1-integer-division"
(RECORDED_SPEC,) = (SAMPLES / "specs").iterdir()
FLOORED_SCORE = "s + depth[j] // 2 - (h + 1) * 5 // 3 // 2 * exp2(-(j // 4)) + s / 3"

INPUTS = """
import sys
import numpy as np
import attnc

q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 9, 4), np.float32)
depth = np.arange(-3, 6, dtype=np.int32)
expected = attnc.attention(q, k, v, score=sys.argv[2], tensors={"depth": depth})
"""


def test_a_recorded_spec_finds_the_kernel_of_its_bundle(cold):
    if platform.machine() != "x86_64":
        pytest.skip("the sample's CPU code is for x86-64")
    options = {"ATTNC_BUNDLE": SAMPLES / "model.attnc", "ATTNC_NO_JIT": 1}
    floored_spec = cold.spec(json.loads(RECORDED_SPEC.read_text()) | {"score": FLOORED_SCORE})
    for spec in RECORDED_SPEC, floored_spec:
        assert ": passed" in cold.run("attnc", "run", spec, "--check", **options).stdout


def test_a_tuning_record_has_the_key_of_the_floored_expression(machine):
    floored_spec = machine.spec(json.loads(RECORDED_SPEC.read_text()) | {"score": FLOORED_SCORE})
    options = "--target", "cpu:portable", "--records", SAMPLES / "records", "-o", "bundle"
    machine.run("attnc", "build", floored_spec, *options)
    table = json.loads((machine.folder / "bundle").read_bytes().split(b"\n")[2])
    assert len(table["records"]) == 1


def test_the_same_expression_in_a_users_spec_is_an_error(machine):
    keys = json.loads(RECORDED_SPEC.read_text())
    spec = machine.spec(keys)
    assert "x // y" in machine.run("attnc", "run", spec, status=2).stderr
    del keys["batch"]  # Compact JSON alone does not make it a recorded spec.
    (machine.folder / spec).write_text(json.dumps(keys, separators=(",", ":")))
    assert "x // y" in machine.run("attnc", "run", spec, status=2).stderr


def test_an_exported_onnx_model_floors(machine):
    pytest.importorskip("onnxruntime")
    program = """
import attnc.onnx

session = attnc.onnx.session(sys.argv[1])
(out,) = session.run(None, {"q": q, "k": k, "v": v, "depth": depth})
np.testing.assert_allclose(out, expected, atol=1e-6)
"""
    machine.run("python", "-c", INPUTS + program, SAMPLES / "model.onnx", FLOORED_SCORE)


def test_an_exported_torch_program_floors_but_a_new_call_is_an_error(machine):
    program = """
import pytest
import torch
import attnc.torch

inputs = [torch.from_numpy(x) for x in (q, k, v, depth)]
np.testing.assert_allclose(torch.export.load(sys.argv[1]).module()(*inputs), expected, atol=1e-6)
with pytest.raises(attnc.InputError, match="this / divides two integers"):
    attnc.torch.attention(*inputs[:3], score="s + depth[j] / 2", tensors={"depth": inputs[3]})
"""
    machine.run("python", "-c", INPUTS + program, SAMPLES / "model.pt2", FLOORED_SCORE)
