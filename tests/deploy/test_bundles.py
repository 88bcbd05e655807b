"""`attnc build`, and running from its bundles."""

import json
import platform
import signal
import subprocess
from pathlib import Path

import pytest
from conftest import BUILD, HERE

SPEC = {"dtype": "bf16", "heads": 2, "q_len": 1000, "head_dim": 32, "causal": True}
SMALL = SPEC | {"q_len": 50}
SAMPLE = HERE / "samples/v1.attnc"
TARGETS = [None, "sm_80", "sm_90"]


@pytest.fixture(scope="session")
def host(builder):
    return "cpu:" + builder.report("doctor")["cpu"]["level"]


@pytest.fixture(scope="session")
def bundle(builder, host):
    targets = f"{host},sm_80,sm_90a"
    builder.run("attnc", "build", builder.spec(SPEC), "--target", targets, "--backward", "-o", "b")
    return builder.folder / "b"


def serve(machine, bundle, gpu, *arguments):
    """With no compiler, no NVRTC, no home and no cache."""
    settings = {"ATTNC_BUNDLE": bundle, "ATTNC_NO_JIT": 1, "ATTNC_NVRTC_DIR": "none", "HOME": "."}
    device = "cuda" if gpu else "cpu"
    result = machine.run("python", HERE / "serve.py", device, *arguments, gpu=gpu, **settings)
    assert result.stderr == ""
    assert list(machine.folder.iterdir()) == []
    counts = json.loads(result.stdout)
    assert (counts["compiles"], counts["disk_hits"]) == (0, 0)
    assert counts["bundle_hits"] > 3


@pytest.mark.parametrize("gpu", TARGETS)
def test_serves_any_length_and_layout_with_no_compiles_or_writes(cold, bundle, gpu):
    serve(cold, bundle, gpu, "bf16", "32", "backward")


@pytest.mark.parametrize("gpu", [None, "sm_90"])
def test_opens_the_version_1_sample(cold, gpu):
    if not gpu and platform.machine() != "x86_64":
        pytest.skip("the sample's CPU code is for x86-64")
    serve(cold, SAMPLE, gpu, "bf16", "16", "backward")


@pytest.mark.parametrize("gpu", TARGETS[1:])
def test_the_runtime_library_runs_a_bundle(cold, bundle, gpu):
    cold.run("runtime_only_server", bundle, "32", gpu=gpu, ATTNC_NVRTC_DIR="none")
    error = cold.run("runtime_only_server", bundle, "48", gpu=gpu, status=1).stderr
    assert '"head_dim":48' in error
    assert "has no compiler" in error
    assert not cold.cache.exists()


def test_the_runtime_library_is_small_and_has_no_llvm():
    library = BUILD / "lib/libattnc_runtime.so"
    assert library.stat().st_size < 3 << 20
    assert b"N4llvm" not in library.read_bytes()
    linked = subprocess.check_output(["ldd", BUILD / "bin/runtime_only_server"], text=True)
    assert "libattnc_runtime.so" in linked
    assert "libattnc.so" not in linked


def test_the_same_inputs_give_the_same_bytes(cold, machine, host):
    arguments = "attnc", "build", machine.spec(SPEC), "--target"
    machine.run(*arguments, f"{host},sm_90a", "-o", "first")
    cold.run(*arguments, f"SM_90,{host}", "-o", "second", ATTNC_NUM_THREADS=3)
    assert (cold.folder / "first").read_bytes() == (cold.folder / "second").read_bytes()


def test_a_bundle_for_another_gpu_is_a_clear_error_or_a_compile(cold, bundle):
    arguments = "run", cold.spec(SMALL), "--check", "--bundle", bundle
    error = cold.run("attnc", *arguments, gpu="sm_86", ATTNC_NO_JIT=1, status=1).stderr
    for part in "on sm_86", "sm_80, sm_90a", str(bundle), '"head_dim":32':
        assert part in error
    assert cold.report(*arguments, gpu="sm_86")["kernel"] == "compiled"
    assert cold.report(*arguments)["kernel"] == "bundle"


def test_a_damaged_or_newer_bundle_is_a_clear_error(cold):
    whole = SAMPLE.read_bytes()

    def flipped(place):
        return whole[:place] + bytes([whole[place] ^ 4]) + whole[place + 1 :]

    cases = [(whole[:size], "damaged") for size in (20, 1000, len(whole) - 1)]
    cases += [(flipped(place), "damaged") for place in (30, 500, len(whole) // 2, len(whole) - 1)]
    cases += [(whole + b"\0", "damaged"), (b"", "not a file from"), (flipped(0), "not a file from")]
    cases.append((whole.replace(b"bundle 1\n", b"bundle 3\n", 1), "format version 3"))
    for contents, cause in cases:
        (cold.folder / "bad").write_bytes(contents)
        error = cold.run("attnc", "run", cold.spec(SMALL), ATTNC_BUNDLE="bad", status=2).stderr
        assert "the bundle bad" in error
        assert cause in error
    assert "No such file" in cold.run("attnc", "run", "spec.json", "--bundle=x", status=2).stderr


def test_a_failed_or_killed_build_leaves_the_old_bundle(machine, bundle, host):
    arguments = "attnc", "build", machine.spec(SPEC), "--target", host, "-o"
    output = machine.folder / "out"
    output.write_text("old")
    assert "cannot write" in machine.run(*arguments, output, file_limit=999, status=1).stderr
    assert sorted(path.name for path in machine.folder.iterdir()) == ["out", "spec.json"]
    killed = {"on_limit": signal.SIG_DFL, "status": -signal.SIGXFSZ}
    machine.run(*arguments, output, file_limit=999, **killed)
    assert output.read_text() == "old"
    assert "no folder" in machine.run(*arguments, "missing/out", status=2).stderr


def test_recorded_specs_build_a_bundle_for_the_same_program(machine, cold, bundle, host):
    program = """if True:
        import sys, attnc, numpy as np
        if sys.argv[1:]: attnc.load_bundle(sys.argv[1])
        for length in range(33, 65):
            x = np.ones((3, 2, length, 8), np.float32)
            assert attnc.attention(x[:, :, :1], x, x, window=(9, 0), align="top_left").mean() == 1
    """
    machine.run("python", "-c", program, ATTNC_RECORD_SPECS="used")
    (used,) = (machine.folder / "used").iterdir()
    sizes = {"batch": 3, "heads": 2, "kv_heads": 2, "q_len": 1, "kv_len": 33, "head_dim": 8}
    keys = {"dtype": "f32", "v_head_dim": 8, "align": "top_left", "window": [9, 0]}
    assert json.loads(used.read_text()) == sizes | keys
    machine.run("attnc", "build", "used", "--target", host, "-o", "b")
    cold.run("python", "-c", program, Path("b"), ATTNC_NO_JIT=1)


VARIANT = {
    "score": "s + slope[h] * (j - i)",
    "keep": "doc[j] != 3",
    "align": "bottom_right",
    "tensors": {"slope": "f32", "doc": "i32", "sinks": "f32", "q_offsets": "i32"},
}
WITH_AND_WITHOUT = f"""if True:
    import sys, attnc, numpy as np
    from devices import DEVICES
    from harness import normal
    device, rng = DEVICES[sys.argv[1]](), np.random.default_rng(0)
    shapes = (1, 2, 50, 8), (2, 2, 30, 8), (2, 2, 30, 8), (1, 2, 50, 8), 2, 2
    q, k, v, d_out, slope, sinks = (device.put(normal(rng, shape, "f32")) for shape in shapes)
    doc, offsets = (device.put(np.array(x, np.int32)) for x in (range(30), [0, 21, 50]))
    spec = {VARIANT} | dict(tensors=dict(slope=slope, doc=doc), sinks=sinks, q_offsets=offsets)

    def gradients(*wrt):
        saved = attnc.forward(q, k, v, **spec)
        return attnc.backward(saved, d_out, wrt=wrt)

    compiled = gradients("q", "k", "v", "slope", "sinks")
    out = attnc.attention(q, k, v, **spec)
    compiles = attnc.stats()["compiles"]
    attnc.load_bundle("b")
    np.testing.assert_allclose(attnc.attention(q, k, v, **spec), out, atol=1e-5)
    for wrt in ["q", "k", "v"], ["slope"], ["sinks", "k"]:
        for name, gradient in gradients(*wrt).items():
            np.testing.assert_allclose(gradient, compiled[name], rtol=1e-4, atol=1e-4)
    assert (attnc.stats()["compiles"], attnc.stats()["bundle_hits"]) == (compiles, 5)
"""


def test_expressions_and_named_tensors_are_tuned_and_bundled(machine, host):
    sizes = {"batch": 2, "heads": 2, "q_len": 25, "kv_len": 30, "head_dim": 8}
    spec = machine.spec({"dtype": "f32"} | sizes | VARIANT)
    results = machine.report("tune", spec, "--backward", "--budget=0.01")
    assert [(result["tried"], result["rejected"]) for result in results] == [(2, 0)] * 4
    arguments = "build", spec, "--target", host, "--backward", "--records=records", "-o", "b"
    assert machine.report(*arguments)["records"] == 4
    machine.run("python", "-c", WITH_AND_WITHOUT, "cpu", ATTNC_TUNING_DIR="none")


def test_a_ragged_bundle_serves_a_call_with_no_diagonal(machine, cold, host):
    ragged = {"dtype": "f32", "heads": 1, "head_dim": 4, "q_len": 9, "tensors": {"kv_lens": "i32"}}
    causal = machine.spec(ragged | {"causal": True, "align": "bottom_right"})
    machine.run("attnc", "build", causal, "--target", host, "-o", "b")
    cold.run("attnc", "run", cold.spec(ragged), "--check", ATTNC_BUNDLE="b", ATTNC_NO_JIT=1)


def test_a_compiled_derivative_rounds_scores_as_the_bundled_forward_does(cold):
    program = """
import numpy as np, attnc
q, k, v = np.random.default_rng(0).standard_normal((3, 2, 64, 16), np.float32)
saved = attnc.forward(30000 * q, 30000 * k, v)
assert attnc.stats()["bundle_hits"] == 1
np.testing.assert_allclose(attnc.jvp(saved, {"v": v}), saved.out, 1e-5)
"""
    spec = cold.spec({"dtype": "f32", "heads": 2, "head_dim": 16})
    cold.run("attnc", "build", spec, "--target", "cpu:portable", "--backward", "-o", "b")
    cold.run("python", "-c", program, ATTNC_BUNDLE="b")
