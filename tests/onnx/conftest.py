import ctypes
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import attnc
import attnc.onnx

sys.path.append(str(Path(__file__).parents[1] / "python"))  # For the float64 reference.


def pytest_addoption(parser):
    parser.addoption("--provider", default="CPUExecutionProvider", help="where the nodes run")


def pytest_configure(config):
    if "ATTNC_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="attnc-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["ATTNC_CACHE_DIR"] = folder.name


def value_of(array):
    """ONNX Runtime's own conversions from and to NumPy lack bfloat16."""
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, element)


def array_of(value):
    array = np.empty(value.shape(), helper.tensor_dtype_to_np_dtype(value.element_type()))
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


@pytest.fixture
def provider(pytestconfig):
    return pytestconfig.option.provider


@pytest.fixture
def run(provider):
    """Gives a model's outputs through attnc, and fails unless that took `launches` calls of it."""

    def run(model, inputs, launches=1):
        session = attnc.onnx.session(model, providers=[provider])
        assert session.get_providers()[0] == provider
        dense = {name: np.array(array, order="C") for name, array in inputs.items()}
        before = attnc.stats()["launches"]
        outputs = session.run_with_ort_values(None, {n: value_of(x) for n, x in dense.items()})
        assert attnc.stats()["launches"] - before == launches
        return [array_of(output) for output in outputs]

    return run


@pytest.fixture
def rng():
    return np.random.default_rng(0)
