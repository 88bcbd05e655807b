"""`attnc tune`, ATTNC_AUTOTUNE, and their records."""

import json
import re
import shutil
import signal

import numpy as np
import pytest
from conftest import HERE
from safetensors.numpy import save_file

# One query has few candidates, and they compile quickly.
SPEC = {"dtype": "f32", "heads": 2, "q_len": 1, "kv_len": 512, "head_dim": 16}
SAMPLE = HERE / "samples/v1-record.json"


def tune(machine, *arguments, **options):
    (result,) = machine.report("tune", machine.spec(SPEC), *arguments, **options)
    return result


@pytest.fixture
def record(machine):
    """Its schedule is not the default, whatever the timings were."""
    path = machine.folder / tune(machine)["record"]
    fields = json.loads(path.read_text())
    fields["schedule"]["block_n"] = 256
    path.write_text(json.dumps(fields, indent=1))
    return path


def test_finds_a_schedule_no_slower_than_the_default_which_the_next_process_uses(machine):
    result = tune(machine)
    assert result["best_ms"] <= result["default_ms"]
    assert result["tried"] == result["candidates"] > 1
    assert result["rejected"] == 0
    assert machine.tiles_used("spec.json", ATTNC_NO_JIT=1)[0] == result["best_schedule"]


def test_a_record_serves_its_bucket_and_device_alone(machine, record):
    assert machine.tiles_used(machine.spec(SPEC | {"kv_len": 300}))[0] == "1x256"
    assert machine.tiles_used(machine.spec(SPEC | {"kv_len": 513}))[0] != "1x256"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"device": "Another"}))
    assert machine.tiles_used(machine.spec(SPEC))[0] != "1x256"


def test_a_record_outlives_the_cache_and_may_be_copied_or_edited(cold, record):
    text = record.read_text()
    record.unlink()
    text = re.sub("TRUE|FALSE|NULL", lambda literal: literal[0].lower(), text.upper())
    edited = "\ufeff" + text.replace("\n", "\r\n")
    (cold.records / "Copy.JSON").write_text(edited)
    assert cold.tiles_used("spec.json")[0] == "1x256"
    cold.run("attnc", "cache", "prune", "--limit", "0")
    shutil.rmtree(cold.cache)
    assert cold.tiles_used("spec.json")[0] == "1x256"


def test_a_bundle_carries_the_records_that_it_is_given(machine, cold, record):
    target = "cpu:" + json.loads(record.read_text())["target"]["cpu_level"]
    arguments = "build", "spec.json", "--target", target, "-o", "b"
    elsewhere = {"ATTNC_BUNDLE": "b", "ATTNC_NO_JIT": 1}
    assert machine.report(*arguments)["records"] == 0
    assert cold.tiles_used("spec.json", **elsewhere)[0] != "1x256"
    assert machine.report(*arguments, "--records", "records")["records"] == 1
    record.write_text("{")
    assert record.name in machine.run("attnc", *arguments, "--records", "records", status=2).stderr
    record.unlink()
    assert cold.tiles_used("spec.json", **elsewhere)[0] == "1x256"


def test_a_damaged_or_newer_record_is_one_warning_and_is_kept(machine, record):
    text = record.read_text()
    for contents, cause in [
        ("", "not valid JSON"),
        (text[:200], "not valid JSON"),
        (text.replace('"block_n": 256', '"block_n": 257'), "block_n is 257; expected a multiple"),
        (text.replace('"block_m": 1', '"block_m": 0'), "block_m is 0"),
        (text.replace('"block_m"', '"block_x"'), "block_x"),
        (text.replace('"version": 2', '"version": 3'), "format version 3"),
    ]:
        record.write_text(contents)
        tiles, log = machine.tiles_used("spec.json")
        assert tiles != "1x256"
        assert log.count("warning") == 1
        assert cause in log
        assert record.read_text() == contents


def test_build_skips_a_record_with_an_illegal_schedule(machine, record):
    record.write_text(record.read_text().replace('"block_n": 256', '"block_n": 250'))
    arguments = "build", "spec.json", "--target=cpu:portable", "--records=records", "-o", "b"
    result = machine.run("attnc", *arguments, "--json")
    assert json.loads(result.stdout)["records"] == 0
    assert "block_n is 250" in result.stderr


def test_no_flipped_bit_of_a_record_gives_a_wrong_result(machine, record):
    whole = record.read_bytes()
    folder = machine.folder / "flipped"
    # Keys are long and all fail alike, so only values are changed.
    values = re.finditer(rb": [^{\n]+", whole[: whole.index(b'"notes"')])
    for index in (index for value in values for index in range(*value.span())):
        for bit in 0, 3:
            flipped = whole[:index] + bytes([whole[index] ^ 1 << bit]) + whole[index + 1 :]
            (folder / f"{index}-{bit}").mkdir(parents=True)
            (folder / f"{index}-{bit}/record.json").write_bytes(flipped)
    program = """if True:
        import os, pathlib, attnc, numpy as np
        from devices import Cpu
        from harness import check, random_inputs
        inputs = random_inputs(np.random.default_rng(0), "f32", 1, 2, 1, 16, kv_len=512)
        for count, folder in enumerate(pathlib.Path("flipped").iterdir(), 1):
            os.environ["ATTNC_TUNING_DIR"] = str(folder)
            attnc.set_threads(count)  # The call then chooses its kernel again.
            check(Cpu(), *inputs)
    """
    assert machine.run("python", "-c", program).stderr.count("warning") > 100


def test_opens_the_version_1_sample(machine):
    sample = json.loads(SAMPLE.read_text())
    spec = machine.spec(sample["notes"]["spec"])
    machine.records.mkdir()
    machine.records.joinpath("sample.json").write_text(SAMPLE.read_text())
    nvrtc = machine.report("doctor")["nvrtc"]["version"]
    for version, applies in (nvrtc, True), ("11.0", False):
        (machine.records / "sample.json").write_text(json.dumps(sample | {"nvrtc": version}))
        tiles, log = machine.tiles_used(spec, gpu="sm_90")
        assert (tiles == sample["notes"]["best"]) == applies
        assert "warning" not in log


def test_concurrent_tuners_lose_nothing(machine):
    specs = [machine.spec(SPEC | {"heads": 1 << n}, f"{n}.json") for n in range(4)]
    tuners = [machine.start("attnc", "tune", spec, "--budget=1") for spec in specs * 2]
    for tuner in tuners:
        assert "warning" not in tuner.communicate()[1]
        assert tuner.returncode == 0
    sizes = [json.loads(path.read_text())["problem_size"] for path in machine.records.iterdir()]
    assert sorted(size["total_kv_heads"] for size in sizes) == [1, 2, 4, 8]


def test_ctrl_c_ends_with_the_table_and_keeps_what_was_found(machine):
    endless = machine.spec(SPEC | {"q_len": 4096, "kv_len": 4096}, "endless.json")
    tuner = machine.start("attnc", "tune", machine.spec(SPEC), endless, endless, "--budget=3000")
    while not tuner.stderr.readline().startswith(endless):
        assert tuner.poll() is None
    tuner.send_signal(signal.SIGINT)
    table = tuner.communicate()[0]
    assert tuner.returncode == -signal.SIGINT
    assert (table.count("spec.json"), table.count(endless)) == (1, 1)
    assert list(machine.records.iterdir())


def test_a_disk_that_refuses_is_a_clear_error_and_the_old_record_stays(machine, record):
    text = record.read_text()
    arguments = "attnc", "tune", "spec.json"
    assert "cannot write" in machine.run(*arguments, file_limit=99, status=1).stderr
    assert list(machine.records.iterdir()) == [record]
    machine.run(*arguments, file_limit=99, on_limit=signal.SIG_DFL, status=-signal.SIGXFSZ)
    assert record.read_text() == text
    assert "warning" not in machine.tiles_used("spec.json")[1]
    assert "spec.json" in machine.run(*arguments, ATTNC_TUNING_DIR="spec.json/x", status=1).stderr


def test_takes_its_shape_and_mask_from_inputs(machine):
    keys = np.zeros((1, 3, 100, 16), np.float32)
    tensors = {"q": keys[:, :, :1].copy(), "k": keys, "v": keys, "mask": np.arange(100) < 9}
    save_file(tensors, machine.folder / "in")
    fields = json.loads((machine.folder / tune(machine, "--inputs=in")["record"]).read_text())
    assert list(fields["problem_size"].values()) == [3, 1, 1, 112]
    assert fields["variant"]["mask"]["per_query"] is False


def test_python_tunes_the_backward_and_raises_what_progress_raised(machine):
    program = """if True:
        import attnc, pytest
        spec = dict(dtype="f32", q_len=20, head_dim=4, device="cpu")
        results = attnc.tune(backward=True, budget=0.01, **spec)
        assert [x.kernel for x in results] == ["forward", "training forward", "backward"]
        assert all(x.record and x.tried == 2 and not x.rejected for x in results)
        def stop(tuned):
            raise KeyboardInterrupt
        with pytest.raises(KeyboardInterrupt):
            attnc.tune(progress=stop, **spec)
    """
    machine.run("python", "-c", program)


AUTOTUNED = """if True:
    import os, sys, cuda_driver, numpy as np, attnc
    from devices import DEVICES
    from harness import *
    from training import check_backward
    device, rng = DEVICES[sys.argv[1]](), np.random.default_rng(0)
    records = lambda: len(os.listdir("records")) if os.path.isdir("records") else 0
    q, k, v = random_inputs(rng, "f16", 1, 1, 20, 16, kv_len=90)
    if device.name == "cuda":
        x = device.put(k)
        out = Output(device, k.shape, k.dtype).array
        with device.current():
            cuda_driver.captured(lambda stream: attnc.attention(x, x, x, out=out, stream=stream))
        assert records() == 0, "it tuned during a capture"
    given = [device.put(x) for x in (q, k, v, np.arange(90) % 3 > 0)]
    before = [np.array(x) for x in given]
    out = Output(device, q.shape, q.dtype)
    attnc.attention(*given[:3], mask=given[3], out=out.array)
    assert_right(out.read(), *before)
    assert all(np.array(x).tobytes() == y.tobytes() for x, y in zip(given, before))
    assert records() == 1
    check_backward(device, rng, q, k, v)
    assert records() == 3
"""


@pytest.mark.parametrize("gpu", [None, "sm_90"])
def test_autotune_tunes_first_calls_and_leaves_their_tensors_alone(machine, gpu):
    settings = {"ATTNC_AUTOTUNE": 1, "ATTNC_AUTOTUNE_SECONDS": 1}
    result = machine.run("python", "-c", AUTOTUNED, "cuda" if gpu else "cpu", gpu=gpu, **settings)
    assert result.stderr == ""
    for path in machine.records.iterdir():
        assert (json.loads(path.read_text())["device"] == "gpusim sm_90") == bool(gpu)


def test_autotune_does_not_tune_what_has_a_record(machine, record):
    tiles, log = machine.tiles_used("spec.json", ATTNC_AUTOTUNE=1)
    assert tiles == "1x256"
    assert "tuned" not in log


def test_a_record_also_serves_a_call_that_returns_its_log_sum_exp(machine, record):
    program = """
import numpy as np, attnc
k = np.ones((1, 2, 512, 16), np.float32)
attnc.attention(k[:, :, :1], k, k, return_lse=True)
"""
    assert "1x256" in machine.run("python", "-c", program, ATTNC_LOG=1).stderr


def test_a_record_of_a_kernel_that_cannot_exist_is_ignored(machine, record):
    fields = json.loads(record.read_text())
    fields["target"]["sm"] = 86
    fields["variant"] |= {"dtype": "i64", "head_dim": 512, "v_head_dim": 512}
    record.write_text(json.dumps(fields))
    assert "variant.dtype is i64" in machine.tiles_used("spec.json")[1]


def test_a_spec_with_no_keys_has_no_backward_to_tune(machine):
    assert len(machine.report("tune", machine.spec(SPEC | {"kv_len": 0}), "--backward")) == 1


SHARED_OFFSETS_PROGRAM = """
import attnc, numpy
x, offsets = numpy.random.default_rng(0).random((2, 10, 16), "f"), numpy.array([0, 3, 10])
keywords = dict(q_offsets=offsets, kv_offsets=offsets, causal=True)
assert attnc.supports(keywords, "cpu")
attnc.attention(x, x, x, **keywords)
attnc.tune(x, x, x, budget=0.2, **keywords)
"""


def test_shared_offsets_need_no_align_to_tune_or_record(machine):
    settings = {"ATTNC_AUTOTUNE": 1, "ATTNC_AUTOTUNE_SECONDS": 1, "ATTNC_RECORD_SPECS": "specs"}
    machine.run("python", "-c", SHARED_OFFSETS_PROGRAM, **settings)
    assert any(machine.records.iterdir())
    (spec,) = (machine.folder / "specs").iterdir()
    machine.run("attnc", "run", spec, "--check")


def test_a_record_holds_every_timing_and_the_cost_model_is_fitted_to_them(machine):
    spec = machine.spec(SPEC | {"dtype": "bf16", "kv_len": 64})
    (result,) = machine.report("tune", spec, gpu="sm_80")
    timings = json.loads((machine.folder / result["record"]).read_text())["notes"]["timings"]
    assert len(timings) == result["tried"] - result["rejected"] > 1
    assert timings[0]["ms"] == pytest.approx(result["default_ms"])

    original = (HERE.parents[1] / "schedule/CostParameters.h").read_text()
    header = machine.folder / "CostParameters.h"
    header.write_text(original)
    report = machine.run("attnc-fit-cost-model", header, machine.records).stdout
    before, after = map(float, re.findall(r"log time ratios ([\d.]+)", report))
    assert after <= before
    assert re.sub(r"= .*;", "", header.read_text()) == re.sub(r"= .*;", "", original)
