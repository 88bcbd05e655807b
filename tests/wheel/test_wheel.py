"""Packs the build tree into the wheel, and uses that in an environment of its own."""

import json
import os
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = Path(sysconfig.get_path("platlib"))
SPEC = {"dtype": "bf16", "heads": 2, "head_dim": 64, "causal": True}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(sys.executable, ROOT / "python/prebuilt/pack.py", os.environ["ATTNC_BUILD_DIR"], folder)
    (path,) = folder.iterdir()
    return path


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    """Runs a program of an environment that holds only the wheel, NumPy and NVIDIA's packages."""
    home = tmp_path_factory.mktemp("home")
    run(sys.executable, "-m", "venv", "--without-pip", home)
    run(
        sys.executable, "-m", "pip", "--python", home / "bin/python", "install", "--no-index", wheel
    )
    (packages,) = home.glob("lib/python*/site-packages")
    for name in "numpy", "numpy.libs", "nvidia":
        (packages / name).symlink_to(PACKAGES / name)
    (home / "spec.json").write_text(json.dumps(SPEC))
    return lambda program, *arguments: run(
        home / "bin" / program, *arguments, cwd=home, env={"HOME": str(home)}
    )


def test_is_small_and_holds_the_library_once(wheel):
    assert wheel.stat().st_size < 30 * 2**20
    names = zipfile.ZipFile(wheel).namelist()
    assert len([name for name in names if "libattnc.so" in name]) == 1
    for part in "attnc/_torch.", "attnc/torch/__init__.py", "attnc/transformers/__init__.py":
        assert any(name.startswith(part) for name in names)
    assert any(name.endswith("licenses/THIRD_PARTY_NOTICES") for name in names)
    if sys.version_info >= (3, 12):
        assert "-cp312-abi3-" in wheel.name


def test_loads_nothing_from_the_checkout_or_from_llvm(wheel, installed):
    code = "import attnc; print(attnc.__version__); print(open('/proc/self/maps').read())"
    version, maps = installed("python", "-c", code).split("\n", 1)
    assert wheel.name.startswith(f"attnc-{version}-")
    assert "site-packages/attnc/lib/libattnc" in maps
    assert [word for word in (os.environ["ATTNC_BUILD_DIR"], "LLVM", "MLIR") if word in maps] == []


def test_the_library_for_onnx_runtime_finds_the_wheels_own(installed):
    if not Path(os.environ["ATTNC_BUILD_DIR"], "lib/libattnc_onnxruntime.so").exists():
        pytest.skip("built without ONNX Runtime's headers")
    code = """
import ctypes, sysconfig
ctypes.CDLL(sysconfig.get_path("platlib") + "/attnc/lib/libattnc_onnxruntime.so").RegisterCustomOps
print(open("/proc/self/maps").read())
"""
    assert "site-packages/attnc/lib/libattnc.so" in installed("python", "-c", code)


def test_example(installed):
    assert installed("python", ROOT / "examples/attention.py").startswith("(1, 8, 512, 64)")


def test_command_compiles_with_nvrtc_from_pip(installed):
    assert "site-packages/nvidia/cu13/lib" in installed("attnc", "doctor")
    assert "wgmma" in installed("attnc", "emit", "spec.json", "--target=sm_90a", "--stage=ptx")
