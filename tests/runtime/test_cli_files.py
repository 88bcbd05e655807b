"""The files that the attnc command reads and writes."""

import json
import os
import stat
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

SPEC = {"dtype": "f32", "heads": 1, "q_len": 1, "kv_len": 9, "head_dim": 1}
RUN = "run", "spec.json", "--inputs", "in"


@pytest.fixture
def attnc(build):
    def run_command(*arguments, status=0, **environment):
        result = subprocess.run(
            [build / "bin/attnc", *arguments],
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environment,
            capture_output=True,
            text=True,
            umask=0o022,
        )
        assert result.returncode == status, result.stderr
        return result

    write_spec()
    write_inputs()
    return run_command


def write_spec(**changes):
    Path("spec.json").write_text(json.dumps(SPEC | changes))


def write_inputs(**tensors):
    """All scores are equal and v[j] is j, so the output is the mean of the visible indices."""
    v = np.arange(9, dtype=np.float32).reshape(1, 1, 9, 1)
    save_file({"q": v[:, :, :1].copy(), "k": v, "v": v} | tensors, "in")


def compute_output(attnc):
    attnc(*RUN, "--output", "out", "--check")
    return load_file("out")["out"].item()


def get_mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize(
    "arguments", [(*RUN, "--output"), ("build", "spec.json", "--target=cpu:portable", "-o")]
)
def test_replacing_an_output_keeps_its_mode_and_owner(attnc, arguments):
    attnc(*arguments, "out")
    assert get_mode("out") == 0o644
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown("out", *owner)
    os.symlink("out", "link")
    for mode, name in (0o600, "out"), (0o666, "out"), (0o640, "link"):
        Path("out").write_text("old")
        os.chmod("out", mode)
        attnc(*arguments, name)
        assert (get_mode("out"), os.stat("out").st_uid, os.stat("out").st_gid) == (mode, *owner)
        assert Path("out").read_bytes() != b"old"


@pytest.mark.parametrize("output", ["in", "./in", "symlink", "hardlink", "spec.json"])
def test_run_rejects_an_output_that_is_an_input(attnc, output):
    os.symlink("in", "symlink")
    os.link("in", "hardlink")
    contents = Path(output).read_bytes()
    assert "would overwrite the input" in attnc(*RUN, "--output", output, status=2).stderr
    assert Path(output).read_bytes() == contents


def test_specs_records_and_bundles_are_not_overwritten(attnc):
    attnc("tune", "spec.json", "--budget=0.01", ATTNC_TUNING_DIR="records")
    (record,) = Path("records").iterdir()
    build = "build", ".", "--target=cpu:portable", "--records=records", "-o"
    attnc(*build, "bundle")
    for arguments, environment in [
        ((*build, "spec.json"), {}),
        ((*build, record), {}),
        ((*RUN, "--bundle=bundle", "--output", "bundle"), {}),
        ((*RUN, "--output", "bundle"), {"ATTNC_BUNDLE": ":bundle"}),
    ]:
        assert "would overwrite the input" in attnc(*arguments, status=2, **environment).stderr


@pytest.mark.parametrize("dtype", ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
def test_integer_inputs_are_converted(attnc, dtype):
    write_spec(keep="j >= first and allowed[j]", tensors={"first": "i64", "allowed": "bool"})
    indices = np.arange(9)
    write_inputs(
        kv_lens=np.array([7], dtype),
        mask=(indices != 4).astype(dtype),
        first=np.array(2, dtype),
        allowed=(indices != 3).astype(dtype),
    )
    assert compute_output(attnc) == pytest.approx((2 + 5 + 6) / 3)


def test_int64_offsets_and_page_table_are_converted(attnc):
    write_inputs(q_offsets=np.int64([0, 1]), kv_offsets=np.int64([2, 5]))
    assert compute_output(attnc) == pytest.approx(3)
    write_inputs(kv_lens=np.int64([5]), page_table=np.int64([[0, -1]]))
    assert compute_output(attnc) == pytest.approx(2)


def test_every_nonzero_uint8_keeps_a_key(attnc):
    write_inputs(mask=np.uint8([0, 255, 0, 0, 0, 2, 0, 0, 0]))
    assert compute_output(attnc) == pytest.approx(3)


@pytest.mark.parametrize(
    ("tensors", "expected"),
    [
        ({"kv_lens": np.int64([2**32 + 1])}, "kv_lens has the value 4294967297 at flat index 0"),
        ({"kv_lens": np.uint64([2**63])}, "does not fit in i32"),
        ({"mask": np.int64([0] * 8 + [-10000])}, "-10000 at flat index 8; expected 0 or 1"),
        ({"kv_lens": np.float32([3])}, "kv_lens has dtype f32"),
        ({"sinks": np.int16([3])}, "sinks has dtype"),
    ],
)
def test_lossy_conversions_are_rejected(attnc, tensors, expected):
    write_inputs(**tensors)
    assert expected in attnc(*RUN, status=2).stderr


def test_reads_a_checkpoint_with_a_large_header(attnc):
    write_inputs(**{f"layers.{index}.{'x' * 150}": np.zeros(1) for index in range(25_000)})
    assert int.from_bytes(Path("in").read_bytes()[:8], "little") > 4 << 20
    assert compute_output(attnc) == pytest.approx(4)


def test_directory_scans_skip_metadata_files(attnc):
    for directory in map(Path, ["specs", "records"]):
        (directory / "backup.json").mkdir(parents=True)
        (directory / "._spec.json").write_bytes(b"\0\5\x16\7Mac OS X")
        (directory / ".#spec.json").symlink_to("user@host.1234")
    os.rename("spec.json", "specs/.spec.json")
    result = attnc("tune", "specs", "--budget=0.01", "--json", ATTNC_TUNING_DIR="records")
    assert [report["spec"] for report in json.loads(result.stdout)] == ["specs/.spec.json"]
    assert "warning" not in result.stderr
    result = attnc("build", "specs", "--target=cpu:portable", "--records=records", "-o", "bundle")
    assert "1 applied" in result.stdout


def test_default_data_directory_is_private(attnc):
    arguments = "tune", "spec.json", "--budget=0.01"
    attnc(*arguments, HOME=os.getcwd(), XDG_DATA_HOME="", ATTNC_TUNING_DIR="")
    assert {get_mode(path) for path in [".local", *Path(".local").glob("**/")]} == {0o700}
    attnc(*arguments, ATTNC_TUNING_DIR="shared")
    assert get_mode("shared") == 0o755


def test_no_jit_error_says_why_a_cache_entry_is_ignored(attnc):
    attnc(*RUN, ATTNC_CACHE_DIR="cache")
    (entry,) = Path("cache").iterdir()

    def get_error():
        return attnc(*RUN, ATTNC_CACHE_DIR="cache", ATTNC_NO_JIT="1", status=1).stderr

    entry.chmod(0o664)
    assert f"{entry} is ignored: its mode 0664 lets other users write to it" in get_error()
    attnc(*RUN, ATTNC_CACHE_DIR="cache")
    assert get_mode(entry) == 0o600
    os.truncate(entry, 100)
    assert "is ignored: it is damaged" in get_error()
    entry.unlink()
    assert "ignored" not in get_error()
