"""The examples, and the library as installed."""

import shutil
import subprocess
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(*command):
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def check_examples(folder):
    assert run(folder / "example_c") == "1 10\n2 20\n3 30\n"
    assert run(folder / "example_cpp") == "mean position seen: 95\n"


def test_examples(build):
    check_examples(build / "bin")


def test_installed_package_works_after_a_move(build, tmp_path):
    run("cmake", "--install", build, "--prefix", tmp_path / "first")
    prefix = (tmp_path / "first").rename(tmp_path / "moved")
    shutil.copytree(EXAMPLES, "source", ignore=shutil.ignore_patterns("data"))
    run("cmake", "-S", "source", "-B", "out", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", "out")
    check_examples(tmp_path / "out")
    assert (prefix / "share/doc/attnc/THIRD_PARTY_NOTICES").is_file()
    assert str(prefix) in run("ldd", prefix / "bin/attnc")
    assert run(prefix / "bin/attnc", "--version").startswith("attnc ")


def test_library_needs_only_the_system_and_exports_only_its_interface(build):
    library = build / "lib/libattnc.so"
    lines = run("readelf", "--dynamic", library).splitlines()
    needed = {line.split("[")[1].split(".so")[0] for line in lines if "(NEEDED)" in line}
    assert {name for name in needed if not name.startswith("ld-linux")} <= {
        "libc",
        "libm",
        "libgcc_s",
        "libstdc++",
    }
    symbols = run("nm", "--dynamic", "--defined-only", "--demangle", library).splitlines()
    assert 20 < len(symbols) < 80
    assert all("attnc" in name and "llvm" not in name and "mlir" not in name for name in symbols)
