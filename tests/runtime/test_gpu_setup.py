"""The attnc command on simulated machines whose driver, NVRTC or GPU is unusual."""

import json
import resource
import subprocess
from pathlib import Path

import pytest


@pytest.fixture
def run_attnc(build):
    def run(simulator_options, *arguments, **options):
        command = [build / "bin/gpusim", *simulator_options, "--", build / "bin/attnc", *arguments]
        return subprocess.run(command, capture_output=True, text=True, **options)

    return run


def write_spec(**keys):
    Path("spec.json").write_text(json.dumps({"dtype": "bf16", "heads": 2, "head_dim": 128} | keys))
    return "spec.json"


def get_gpu_problems(result):
    return [gpu["problem"] for gpu in json.loads(result.stdout)["gpus"]]


def test_doctor_runs_both_directions_on_each_gpu(run_attnc):
    result = run_attnc(["--devices", "2", "--counters", "counters.jsonl"], "doctor", "--json")
    assert (result.returncode, get_gpu_problems(result)) == (0, [None, None])
    lines = Path("counters.jsonl").read_text().splitlines()
    kernels = [json.loads(line)["kernel"] for line in lines]
    assert kernels.count("attention") == 2 and len(kernels) > 2


def test_doctor_fails_on_a_wrong_result(run_attnc):
    result = run_attnc(["--arch", "sm_80", "--blocks", "0"], "doctor", "--json")
    (problem,) = get_gpu_problems(result)
    assert result.returncode == 1 and problem


def test_doctor_names_the_driver_nvrtc_and_gpu_that_do_not_match(run_attnc):
    result = run_attnc(["--driver-version", "12080"], "doctor")
    assert result.returncode == 1
    assert (
        "FAILED: the driver is for CUDA 12.8, and cannot run code from NVRTC 13." in result.stdout
    )
    assert "on this sm_90 GPU" in result.stdout


def test_gpu_that_nvrtc_does_not_know_runs_older_ptx(run_attnc):
    result = run_attnc(["--arch", "sm_107"], "run", write_spec(q_len=70), "--check", "--json")
    report = json.loads(result.stdout)
    assert (report["device"], report["check"]["passed"]) == ("cuda:0", True)


def test_tiles_follow_the_shared_memory_of_each_architecture(run_attnc):
    def emit(target):
        spec = write_spec(head_dim=256, q_len=4096, batch=16)
        result = run_attnc([], "emit", spec, "--target", target, "--stage", "nv", check=True)
        return result.stdout.replace(f" sm = {target.removeprefix('sm_')} ", "")

    assert emit("sm_87") == emit("sm_80") != emit("sm_86") == emit("sm_88")
    assert emit("sm_103") == emit("sm_107") == emit("sm_110") == emit("sm_100")


def nest(template, depth):
    text = "i - j"
    for level in range(depth):
        text = template.format(text, level + 2)
    return text


@pytest.mark.parametrize(
    "keys",
    [
        {"keep": "m[h, abs(i - j)]", "tensors": {"m": "bool"}},
        {"keep": nest("abs({} - {})", 12) + " < 9"},
        {"score": "s + " + " + ".join(f"sin(s * {n} + i - j)" for n in range(2, 60))},
    ],
    ids=["index", "nested", "long"],
)
def test_expression_does_not_make_nvrtc_hang(run_attnc, keys):
    def limit_cpu_time():
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    arguments = "emit", write_spec(**keys), "--target", "sm_90a", "--stage", "ptx"
    assert "wgmma" in run_attnc([], *arguments, preexec_fn=limit_cpu_time, check=True).stdout
