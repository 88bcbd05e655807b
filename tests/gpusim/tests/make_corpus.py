"""Compile the calibration kernels with Triton and CuTe. Needs no GPU.

Usage: make_corpus.py OUT.json
"""

import importlib.metadata
import json
import pathlib
import sys

import triton_corpus
from nvrtc_compiler import package_folder, ptx_of


def cute_kernels():
    cutlass = importlib.metadata.distribution("nvidia-cutlass")
    includes = [
        cutlass.locate_file("cutlass_library/source/include"),
        package_folder("nvidia-cuda-runtime") / "include",
        package_folder("nvidia-cuda-cccl") / "include/cccl",
    ]
    source = pathlib.Path(__file__).with_name("cute_tile.cu").read_text()
    ptx = ptx_of(source, "90a", "-DNDEBUG", "-default-device", *(f"-I{i}" for i in includes))
    entries = [f"tile_{m}_{s}" for m in ("K", "MN") for s in ("INTER", "SW32", "SW64", "SW128")]
    return ptx, entries


def main(out):
    modules, kernels = {}, {}
    for name, ptx, launch in triton_corpus.compile_all():
        modules[name] = ptx
        kernels[name] = {"module": name, **launch}
    modules["cute"], entries = cute_kernels()
    for entry in entries:
        kernels[f"cute_{entry}"] = {"module": "cute", "entry": entry, "threads": 128, "shared": 0}
    out.write_text(json.dumps({"modules": modules, "kernels": kernels}))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
