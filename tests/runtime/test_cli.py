"""The attnc command, as a user runs it."""

import json
import os
import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save, save_file

SPEC = {"dtype": "f32", "heads": 2, "q_len": 40, "head_dim": 16, "causal": True}
REAL_MODEL = Path(__file__).parents[2] / "examples/data/smollm2.safetensors"


@pytest.fixture
def attnc(build):
    def run(*arguments, status=0, gpu=None, stdout=subprocess.PIPE, **environment):
        # With no simulated GPU, the simulator hides a real one.
        devices = ["--arch", gpu] if gpu else ["--devices", "0"]
        result = subprocess.run(
            [build / "bin/gpusim", *devices, "--", build / "bin/attnc", *arguments],
            env=os.environ | environment,
            stdout=stdout,
            stderr=subprocess.PIPE,
            text=True,
        )
        assert result.returncode == status, result.stderr
        return result

    return run


def spec(name="spec.json", **changes):
    Path(name).write_text(json.dumps(SPEC | changes))
    return name


def tensors(**changes):
    random = np.random.default_rng(0)
    return {name: random.standard_normal((1, 2, 9, 16), np.float32) for name in "qkv"} | changes


def with_header(change):
    raw = save(tensors())
    (length,) = struct.unpack("<Q", raw[:8])
    header = json.loads(raw[8 : 8 + length])
    change(header)
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + raw[8 + length :]


@pytest.mark.parametrize("gpu", [None, "sm_90"])
def test_run_writes_the_right_tensor(attnc, gpu):
    given = tensors(mask=np.arange(9) != 4, extra=np.zeros(3, np.int64))
    save_file(given, "in.safetensors", metadata={"source": "test"})
    result = attnc("run", spec(), "--inputs", "in.safetensors", "--output", "out", gpu=gpu)

    scores = given["q"].astype(np.float64) @ given["k"].swapaxes(2, 3) / 4
    weights = np.tril(np.exp(scores)) * given["mask"]
    expected = weights / weights.sum(-1, keepdims=True) @ given["v"]
    np.testing.assert_allclose(load_file("out")["out"], expected, atol=1e-5)
    assert ("cuda:0" if gpu else "cpu") in result.stdout
    assert "not using extra" in result.stderr
    assert sorted(os.listdir()) == ["in.safetensors", "out", "spec.json"]


def test_run_reports_a_compile_and_then_a_cache_hit(attnc):
    arguments = ["run", spec(), "--check", "--json"]
    first = attnc(*arguments, ATTNC_CACHE_DIR="cache", ATTNC_LOG="1")
    second = attnc(*arguments, ATTNC_CACHE_DIR="cache", ATTNC_NO_JIT="1")
    assert "attnc: compiled" in first.stderr
    assert second.stderr == ""
    for result, source in [(first, "compiled"), (second, "disk")]:
        report = json.loads(result.stdout)
        assert report["kernel"] == source
        assert report["shapes"]["k"] == [1, 2, 40, 16]
        assert 0 < report["check"]["error"] <= report["check"]["tolerance"] == 1e-5
        operations = 2 * (40 * 41 / 2) * 2 * (16 + 16)
        assert report["gflops"] * report["warm_ms"] * 1e6 == pytest.approx(operations)


@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": "f64", "window": [3, 2], "causal": False},
        {"dtype": "bf16", "mask": "additive", "kv_heads": 1, "kv_len": 9, "align": "bottom_right"},
        {"dtype": "f16", "mask": "bool", "batch": 2, "v_head_dim": 5},
        {"kv_len": 0},
        {"batch": 0},
    ],
)
def test_check_passes(attnc, changes):
    assert ": passed" in attnc("run", spec(**changes), "--check").stdout


@pytest.mark.parametrize("gpu", [None, "sm_90"])
def test_d_out_gives_the_right_gradients(attnc, gpu):
    given = tensors(mask=np.linspace(-1, 1, 9, dtype=np.float32))
    given["d_out"] = np.cos(given["v"])
    save_file(given, "in")
    attnc("run", spec(), "--inputs", "in", "--output", "out", "--check", gpu=gpu)

    q, k, v, mask, d_out = (tensor.astype(np.float64) for tensor in given.values())
    p = np.tril(np.exp(q @ k.swapaxes(2, 3) / 4 + mask))
    p /= p.sum(-1, keepdims=True)
    dp = d_out @ v.swapaxes(2, 3)
    ds = p * (dp - (p * dp).sum(-1, keepdims=True))
    expected = {
        "out": p @ v,
        "d_q": ds @ k / 4,
        "d_k": ds.swapaxes(2, 3) @ q / 4,
        "d_v": p.swapaxes(2, 3) @ d_out,
        "d_mask": ds.sum((0, 1, 2)),
    }
    written = load_file("out")
    assert written.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_allclose(written[name], values, atol=2e-5, err_msg=name)


@pytest.mark.parametrize("gpu", [None, "sm_80"])
@pytest.mark.parametrize(
    "changes",
    [
        {"dtype": "bf16", "mask": "additive", "kv_heads": 1, "batch": 2, "dropout": 0.3, "seed": 7},
        {"kv_len": 1, "causal": False},
        {"kv_len": 0},
        {"q_len": 0, "kv_len": 5},
    ],
)
def test_backward_check_passes(attnc, changes, gpu):
    result = attnc("run", spec(**changes), "--backward", "--check", "--json", gpu=gpu)
    report = json.loads(result.stdout)
    assert report["check"]["d_k"]["passed"]
    assert ("d_mask" in report["check"]) == ("mask" in changes)
    assert report.get("seed") == changes.get("seed")


RAGGED = {"batch": 3, "align": "bottom_right", "kv_len": 50, "kv_heads": 1}
PROGRAMS = {
    "score": "x = s * w; x - abs(x) / 4 + sigmoid(bias[h, i - j]) + log1p(s ** 2) + cos(s) % 3",
    "keep": "doc[b, i] == doc[b, j] || j % 7 == 0",
    "softcap": 3,
    "tensors": {"w": "f32", "bias": "bf16", "doc": "i64", "sinks": "f32"},
}


@pytest.mark.parametrize(
    ("changes", "gpu"),
    [
        (PROGRAMS | {"batch": 2, "mask": "additive"}, None),
        (RAGGED | {"tensors": {"q_offsets": "i32", "kv_offsets": "i32"}, "dropout": 0.2}, None),
        (RAGGED | {"tensors": {"kv_lens": "i32", "sinks": "f32"}, "mask": "additive"}, "sm_80"),
    ],
)
def test_variants_pass_the_check_in_both_directions(attnc, changes, gpu):
    result = attnc("run", spec(**changes), "--backward", "--check", "--json", gpu=gpu)
    floating = {f"d_{name}" for name, dtype in changes["tensors"].items() if "f" in dtype}
    assert json.loads(result.stdout)["check"].keys() >= floating | {"d_q"}


def test_pages_pass_the_check_and_have_no_backward(attnc):
    name = spec(**RAGGED, tensors={"kv_lens": "i32", "page_table": "i32"}, page_size=7, q_len=2)
    assert ": passed" in attnc("run", name, "--check").stdout
    assert "no derivative" in attnc("run", name, "--backward", status=2).stderr


def test_named_tensors_come_from_the_file(attnc):
    given = tensors(slope=np.float32([0.5, -1]), kv_lens=np.int32([6]))
    given["d_out"] = np.cos(given["v"])
    save_file(given, "in")
    name = spec(score="s + slope[h] * j", tensors={"slope": "f32"}, causal=False)
    attnc("run", name, "--inputs", "in", "--output", "out", "--check")

    q, k, v, d_out = (given[name].astype(np.float64) for name in ("q", "k", "v", "d_out"))
    p = np.exp(q @ k.swapaxes(2, 3) / 4 + given["slope"][:, None, None] * np.arange(9))
    p[..., 6:] = 0
    p /= p.sum(-1, keepdims=True)
    dp = d_out @ v.swapaxes(2, 3)
    d_slope = (p * (dp - (p * dp).sum(-1, keepdims=True)) * np.arange(9)).sum((0, 2, 3))
    np.testing.assert_allclose(load_file("out")["out"], p @ v, atol=1e-5)
    np.testing.assert_allclose(load_file("out")["d_slope"], d_slope, atol=1e-4)


def test_emit_and_bench_take_the_backward(attnc):
    arguments = ["emit", spec(), "--target", "cpu", "--stage", "tile"]
    assert "d_q" not in attnc(*arguments).stdout
    assert "d_q" in attnc(*arguments, "--backward").stdout
    (report,) = json.loads(attnc("bench", spec(), "--backward", "--seconds", "0", "--json").stdout)
    operations = 5 * (40 * 41 / 2) * 2 * (16 + 16)
    assert report["gflops"] * report["warm_ms"] * 1e6 == pytest.approx(operations)


def test_check_passes_on_a_real_model(attnc):
    raw = REAL_MODEL.read_bytes()
    q = json.loads(raw[8 : 8 + struct.unpack("<Q", raw[:8])[0]])["q"]
    name = spec(dtype=q["dtype"], heads=q["shape"][1], head_dim=q["shape"][3])
    assert ": passed" in attnc("run", name, "--inputs", REAL_MODEL, "--check").stdout


def test_check_fails_when_part_of_the_output_is_not_computed(build):
    command = [build / "bin/attnc", "run", spec(), "--check"]
    result = subprocess.run(
        [build / "bin/gpusim", "--arch", "sm_80", "--blocks", "0", "--", *command],
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "FAILED" in result.stdout


def test_without_nvrtc_cached_kernels_run_and_a_miss_says_where_it_looked(attnc):
    attnc("run", spec(), gpu="sm_80")
    missing = {"gpu": "sm_80", "ATTNC_NVRTC_DIR": "/no/such/folder"}
    assert "disk cache" in attnc("run", spec(), "--check", **missing).stdout
    error = attnc("run", spec(head_dim=24), status=1, **missing).stderr
    assert "libnvrtc.so.13" in error
    assert "/no/such/folder" in error
    assert "/no/such/folder" in attnc("doctor", status=1, **missing).stdout


@pytest.mark.parametrize(
    ("target", "stage", "expected"),
    [
        ("cpu", "attn", "attn.softmax"),
        ("cpu", "tile", "tile.dot"),
        ("cpu", "vector", "vector."),
        ("cpu", "llvm", "define "),
        ("sm_90a", "nv", "nv."),
        ("sm_90a", "cuda", "__global__"),
        ("sm_90a", "ptx", "wgmma.mma_async"),
        ("sm_80", "ptx", "mma.sync"),
    ],
)
def test_emit(attnc, target, stage, expected):
    name = spec(dtype="bf16", head_dim=64)
    assert expected in attnc("emit", name, "--target", target, "--stage", stage).stdout


def test_bench_times_each_spec(attnc):
    names = [spec("a.json"), spec("b.json", batch=3)]
    reports = json.loads(attnc("bench", *names, "--seconds", "0.01", "--json").stdout)
    assert [(r["spec"], r["shapes"]["q"][0]) for r in reports] == [("a.json", 1), ("b.json", 3)]
    assert attnc("bench", *names, "--seconds", "0").stdout.count("FLOP/s") == 2


def test_doctor(attnc):
    settings = {"ATTNC_CPU_LEVEL": "Portable", "ATTNC_NUM_THREADS": "3"}
    report = json.loads(attnc("doctor", "--json", gpu="sm_90", **settings).stdout)
    assert report["cpu"] == {"level": "portable", "threads": 3}
    assert [gpu["target"] for gpu in report["gpus"]] == ["sm_90a"]
    assert report["cache"] == {"directory": os.environ["ATTNC_CACHE_DIR"], "problem": None}
    assert "Not a directory" in attnc("doctor", ATTNC_CACHE_DIR=spec() + "/cache").stdout
    assert "avx512_bf16" in attnc("doctor", status=2, ATTNC_CPU_LEVEL="sse").stderr


@pytest.mark.parametrize("verb", ["run", "emit", "bench", "doctor"])
def test_help(attnc, verb):
    assert f"Usage: attnc {verb}" in attnc(verb, "--help").stdout


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", "Usage"),
        ("frobnicate", "frobnicate"),
        ("run", "SPEC"),
        ("run missing.json", "missing.json: cannot read it"),
        ("run spec.json --frobnicate", "--frobnicate"),
        ("run spec.json --device tpu", '"tpu", but must be cpu, cuda'),
        ("run spec.json --device cuda", "CUDA driver"),
        ("run spec.json --inputs missing", "missing: cannot read it"),
        ("run spec.json --inputs .", "regular file"),
        ("run spec.json --output .", "regular file"),
        ("run spec.json --output missing/out", "no folder"),
        ("emit spec.json --target sm_91 --stage ptx", '"sm_91", but must be one of'),
        ("emit spec.json --target cpu --stage ptx", "attn, tile, vector, llvm"),
        ("bench spec.json --seconds nan", "--seconds"),
    ],
)
def test_bad_usage(attnc, arguments, expected):
    spec()
    result = attnc(*arguments.split(), status=2)
    assert expected in result.stderr
    assert result.stdout == ""
    assert os.listdir() == ["spec.json"]


@pytest.mark.parametrize("option", ["--inputs", "--output", "--device"])
def test_an_empty_value_is_not_taken_for_a_missing_option(attnc, option):
    assert option in attnc("run", spec(), option, "", status=2).stderr


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"casual": True}, 'spec.json: unknown key "casual"; the nearest is "causal"'),
        ({"head_dim": 576}, "head_dim is 576, but must be from 1 to 512"),
        ({"score": "s + slope[h]"}, 'spec.json: score, column 5: unknown name "slope"'),
        ({"sinks": True}, '"tensors": {"sinks": "f32"}'),
        ({"kv_len": 50}, "align is missing"),
        ({"batch": 2**30, "q_len": 2**30}, "memory"),
    ],
)
def test_bad_spec(attnc, changes, expected):
    assert expected in attnc("run", spec(**changes), status=2).stderr


BAD_FILES = {
    "only 0 bytes": b"",
    "not a safetensors file": b"PK\x03\x04 is how a zip archive starts",
    "not valid JSON": struct.pack("<Q", 4) + b"{{{{",
    "cut short": save(tensors())[:-1],
    "no tensor named q": save({"query": np.zeros(1, np.float32)}),
    'k has dtype "F8_E4M3"': with_header(lambda header: header["k"].update(dtype="F8_E4M3")),
    "k has dtype": save(tensors(k=np.zeros((1, 2, 9, 16), np.int16))),
    "k has dtype i32, but q has f32": save(tensors(k=np.zeros((1, 2, 9, 16), np.int32))),
    "nested deeper": struct.pack("<Q", 99) + b"[" * 99,
    "tensor q twice": struct.pack("<Q", 15) + b'{"q":{},"q":{}}',
    "q has dtype f16, but the spec says f32": save(tensors(q=np.zeros((1, 2, 9, 16), np.float16))),
    "v has kv_len 8, but k has 9": save(tensors(v=np.zeros((1, 2, 8, 16), np.float32))),
    "mask has shape (2, 9)": save(tensors(mask=np.ones((2, 9), bool))),
    "d_out has shape (9, 16)": save(tensors(d_out=np.zeros((9, 16), np.float32))),
    "q has dtype null": with_header(lambda header: header.update(q=7)),
    "q has shape [-1]": with_header(lambda header: header["q"].update(shape=[-1])),
    "does not fit": with_header(lambda header: header["q"].update(shape=[2**62, 2**62])),
    "data_offsets [8, 0]": with_header(lambda header: header["q"].update(data_offsets=[8, 0])),
}


@pytest.mark.parametrize("expected", BAD_FILES)
def test_bad_tensor_file_leaves_the_output_alone(attnc, expected):
    Path("in").write_bytes(BAD_FILES[expected])
    Path("out").write_text("old")
    error = attnc("run", spec(), "--inputs", "in", "--output", "out", status=2).stderr
    assert error.startswith("attnc: error: in: ")
    assert expected in error
    assert Path("out").read_text() == "old"


def test_a_full_disk_is_a_failure(attnc):
    with open("/dev/full", "w") as full:
        result = attnc("emit", spec(), "--target", "cpu", "--stage", "attn", status=1, stdout=full)
    assert "cannot write" in result.stderr
