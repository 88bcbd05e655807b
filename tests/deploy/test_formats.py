"""Bundles that other releases built: format version 1, known defects and numerics versions."""

import hashlib
import json
import platform

import pytest
from conftest import HERE

SAMPLES = HERE / "samples"

pytestmark = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="the samples' CPU code is for x86-64"
)


def run_sample(machine, name, *arguments, **options):
    """Runs a sample's spec with its bundle and checks it. Returns the report and the warnings."""
    bundle, spec = SAMPLES / f"{name}.attnc", SAMPLES / f"{name}.json"
    command = "attnc", "run", spec, "--check", "--json", "--bundle", bundle, *arguments
    result = machine.run(*command, **options)
    return json.loads(result.stdout), result.stderr


def get_kernel_sources(report):
    return {report["kernel"], report.get("backward", report)["kernel"]}


def read_table(bundle):
    return json.loads(bundle.read_bytes().split(b"\n", 3)[2])


def copy_with_entries(source, destination, update_entry):
    """Copies a bundle. `update_entry` returns each kernel's new entry, or None to drop it."""
    heading, _, _, frames = source.read_bytes().split(b"\n", 3)
    table = read_table(source)
    table["kernels"] = list(filter(None, map(update_entry, table["kernels"])))
    body = json.dumps(table).encode() + b"\n" + frames
    destination.write_bytes(b"\n".join([heading, hashlib.sha256(body).hexdigest().encode(), body]))
    return destination


@pytest.mark.parametrize(
    ("name", "gpu", "arguments"),
    [
        ("v1-variant", None, []),
        ("v1-dropout", None, ["--backward"]),
        ("v1-sm80", "sm_80", ["--backward"]),
    ],
)
@pytest.mark.parametrize("no_jit", [0, 1])
def test_version_1_bundle_serves_its_calls(cold, name, gpu, arguments, no_jit):
    report, warnings = run_sample(cold, name, *arguments, gpu=gpu, ATTNC_NO_JIT=no_jit)
    assert get_kernel_sources(report) == {"bundle"}
    assert warnings == ""
    assert not cold.cache.exists()


@pytest.mark.parametrize(
    ("name", "gpu", "arguments", "defect"),
    [
        ("v1-packed", None, ["--backward"], "sliding window"),
        ("v1-remainder", None, [], "floating-point remainder"),
        ("v1-paged", "sm_80", [], "page id"),
    ],
)
def test_defective_kernel_is_used_only_without_a_compiler(cold, name, gpu, arguments, defect):
    for settings in [{"ATTNC_NO_JIT": 1}] + [{"ATTNC_NVRTC_DIR": "none"}] * bool(gpu):
        report, warnings = run_sample(cold, name, *arguments, gpu=gpu, **settings)
        assert get_kernel_sources(report) == {"bundle"}
        assert warnings.count("warning") == warnings.count(defect) == 1

    report, warnings = run_sample(cold, name, *arguments, gpu=gpu)
    assert get_kernel_sources(report) == {"compiled"}
    assert warnings == ""


def test_rebuilt_bundle_is_preferred_to_a_defective_one(machine, cold):
    spec = SAMPLES / "v1-remainder.json"
    machine.run("attnc", "build", spec, "--target=cpu:portable", "-o", "rebuilt")
    old = SAMPLES / "v1-remainder.attnc"
    for bundles in f"rebuilt:{old}", f"{old}:rebuilt":
        result = cold.run("attnc", "run", spec, ATTNC_BUNDLE=bundles, ATTNC_NO_JIT=1, ATTNC_LOG=1)
        assert "from rebuilt" in result.stderr
        assert "warning" not in result.stderr


@pytest.mark.parametrize("gpu", [None, "sm_90"])
def test_compiled_derivative_matches_a_version_1_forward(cold, gpu):
    """With scores this large, other rounding or other units of the statistics would overflow."""
    program = """if True:
        import sys, attnc, numpy as np
        from devices import DEVICES
        from harness import normal
        device, rng = DEVICES[sys.argv[1]](), np.random.default_rng(0)
        q, k, v = (normal(rng, (1, 2, 40, 16), "bf16") for _ in range(3))
        q, k, v = (device.put(x) for x in (q * q.dtype.type(4096), k * k.dtype.type(4096), v))
        saved = attnc.forward(q, k, v, causal=True)
        assert attnc.stats()["bundle_hits"] == 1
        tangent, out = (np.array(x).astype(float) for x in (attnc.jvp(saved, {"v": v}), saved.out))
        np.testing.assert_allclose(tangent, out, 8e-3)
    """
    device = "cuda" if gpu else "cpu"
    cold.run("python", "-c", program, device, gpu=gpu, ATTNC_BUNDLE=SAMPLES / "v1.attnc")


TRAINING_SPEC = {"dtype": "f32", "heads": 1, "q_len": 20, "head_dim": 1}


@pytest.fixture(scope="module")
def training_bundle(builder):
    spec = builder.spec(TRAINING_SPEC)
    builder.run("attnc", "build", spec, "--target=cpu:portable", "--backward", "-o", "training")
    return builder.folder / "training"


def test_forward_and_backward_have_one_numerics_version(cold, training_bundle):
    def set_version(entry):
        return entry | {"numerics_version": 0}

    def drop_backward(entry):
        return None if entry["key"]["variant"]["backward"] else entry

    other = copy_with_entries(training_bundle, cold.folder / "other", set_version)
    copy_with_entries(other, cold.folder / "other-forward", drop_backward)
    copy_with_entries(training_bundle, cold.folder / "forward", drop_backward)
    arguments = "run", cold.spec(TRAINING_SPEC), "--backward", "--check"

    def get_error(bundles):
        return cold.run("attnc", *arguments, ATTNC_BUNDLE=bundles, ATTNC_NO_JIT=1, status=1).stderr

    report = cold.report(*arguments, ATTNC_BUNDLE="other", ATTNC_NO_JIT=1)
    assert get_kernel_sources(report) == {"bundle"}
    assert "no kernel for the backward" in get_error("other:forward")
    assert get_kernel_sources(cold.report(*arguments, ATTNC_BUNDLE="other")) == {"compiled"}
    # The disk cache now has a backward, but of this release's numerics version.
    assert "numerics version 0" in get_error("other-forward")
    # Inference saves no statistics.
    assert cold.report("run", "spec.json", ATTNC_BUNDLE="other")["kernel"] == "bundle"


def test_kernel_with_an_unknown_abi_version_is_skipped(cold, training_bundle):
    assert {entry["abi_version"] for entry in read_table(training_bundle)["kernels"]} == {1}
    copy_with_entries(training_bundle, cold.folder / "b", lambda entry: entry | {"abi_version": 99})
    result = cold.run("attnc", "run", cold.spec(TRAINING_SPEC), "--bundle=b", ATTNC_LOG=1)
    assert "abi_version is 99" in result.stderr
    assert "(compiled)" in result.stdout
