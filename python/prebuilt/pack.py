"""Usage: pack.py BUILD_DIR WHEEL_DIR. Makes the wheel from a built tree, compiling nothing."""

import os
import sys
from pathlib import Path

from scikit_build_core.build import build_wheel

build_dir, wheel_dir = (Path(argument).resolve() for argument in sys.argv[1:])
os.chdir(Path(__file__).parents[2])
settings: dict[str, str | list[str]] = {
    "cmake.source-dir": "python/prebuilt",
    "cmake.define.ATTNC_BUILD_DIR": str(build_dir),
    "cmake.args": ["--no-warn-unused-cli"],
}
print(wheel_dir / build_wheel(str(wheel_dir), settings))
