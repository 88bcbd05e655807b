"""The stand-in driver, loaded directly so that a test can set options and expect faults."""

import contextlib
import ctypes as c
import json
import os
import pathlib

import pytest
from cuda_driver import CudaError, Driver

HERE = pathlib.Path(__file__).parent
BUILD = pathlib.Path(os.environ.get("GPUSIM_BUILD_DIR", HERE.parents[2] / "build"))
FLOAT16, FLOAT32, SWIZZLE_128 = 6, 7, 3


class Simulator(Driver):
    """A fresh GPU. The keywords are the fields of Options in support/Options.h."""

    def __init__(self, **options):
        super().__init__(str(BUILD / "gpusim-driver/libcuda.so.1"))
        self.library.gpusimLastMessage.restype = c.c_char_p
        self.library.gpusimReset(json.dumps(options).encode())

    @property
    def message(self):
        return self.library.gpusimLastMessage().decode()


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@contextlib.contextmanager
def refused(name):
    with pytest.raises(CudaError) as caught:
        yield
    assert caught.value.name == name
