import os
import tempfile
import zlib

import numpy as np
import pytest

pytest.register_assert_rewrite("harness", "training", "variants")

from devices import CHOSEN_BLOCKS, DEVICES, SIMULATED  # noqa: E402

import attnc  # noqa: E402

MARKERS = {
    "kernel": "runs a kernel on the chosen device (set on every test that takes `device`)",
    "brief": "part of the short pass, for targets that share most of their code with another",
    "everywhere": "runs also on targets that leave the rest of its file to another",
    "large": "too large to simulate whole: gpusim must be given --blocks",
    "native": "too large to simulate, even in part",
    "cpu": "runs only with --device cpu",
    "cuda": "runs only with --device cuda",
    "hardware": "needs a real GPU",
}


def pytest_addoption(parser):
    parser.addoption("--device", choices=DEVICES, default="cpu", help="where the kernels run")
    parser.addoption("--random-specs", type=int, default=40, help="how many specs to draw")
    parser.addoption("--training-specs", type=int, default=12, help="the same, for the backward")
    parser.addoption("--variant-specs", type=int, default=10, help="the same, with expressions")
    parser.addoption("--seed", type=int, default=0, help="the number of the first random spec")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if "ATTNC_CACHE_DIR" not in os.environ:
        folder = tempfile.TemporaryDirectory(prefix="attnc-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["ATTNC_CACHE_DIR"] = folder.name


def pytest_generate_tests(metafunc):
    options = metafunc.config.option
    if "spec_number" in metafunc.fixturenames:
        numbers = range(options.seed, options.seed + options.random_specs)
        metafunc.parametrize("spec_number", numbers)
    if "training_number" in metafunc.fixturenames:
        numbers = range(options.seed, options.seed + options.training_specs)
        metafunc.parametrize("training_number", numbers)
    if "variant_number" in metafunc.fixturenames:
        numbers = range(options.seed, options.seed + options.variant_specs)
        metafunc.parametrize("variant_number", numbers)
    if "every_dtype" in metafunc.fixturenames:
        metafunc.parametrize("every_dtype", DEVICES[options.device].dtypes)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    on_gpu = config.option.device == "cuda"
    unmet = {"cpu"} if on_gpu else {"cuda"}
    if SIMULATED or not on_gpu:
        unmet.add("hardware")
    if SIMULATED and on_gpu:
        unmet.add("native")
    if SIMULATED and on_gpu and not CHOSEN_BLOCKS:
        unmet.add("large")
    for item in items:
        if "device" in item.fixturenames:
            item.add_marker("kernel")
    left_out = [item for item in items if unmet & {mark.name for mark in item.iter_markers()}]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture
def device(pytestconfig):
    chosen = DEVICES[pytestconfig.option.device]()
    yield chosen
    if chosen.name == "cuda" and chosen.is_broken():
        if "PYTEST_XDIST_WORKER" in os.environ:
            os._exit(1)  # A new worker takes over, so the fault costs one test.
        pytest.exit("a kernel broke the CUDA context; add `-n 1` to go on past such faults", 1)


@pytest.fixture
def set_threads():
    yield attnc.set_threads
    attnc.set_threads(0)


@pytest.fixture(params=["short", "long"])
def q_len(request, set_threads):
    """A length for each class of backward: dQ in a kernel of its own, and beside dK and dV.

    A GPU chooses by the length. The CPU chooses by whether each thread can have a key head.
    """
    set_threads(16 if request.param == "short" else 1)
    return 70 if request.param == "short" else 270


@pytest.fixture
def rng(request):
    return np.random.default_rng(zlib.crc32(request.node.name.encode()))
