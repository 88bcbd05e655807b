import os
import tempfile
import zlib

import pytest
import torch

pytest.register_assert_rewrite("support")

import attnc.torch  # noqa: E402

MARKERS = {
    "cpu": "runs only with --device cpu",
    "cuda": "runs only with --device cuda",
    "exclusive": "fills the GPU's memory, so no other process may be using it",
    "pretrained": "downloads a model from Hugging Face",
}


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu", help="where tensors are")
    parser.addoption("--full-matrix", action="store_true", help="run every Transformers case")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    folder = tempfile.TemporaryDirectory(prefix="attnc-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ.setdefault("ATTNC_CACHE_DIR", f"{folder.name}/attnc")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder.name}/inductor"
    torch.backends.cudnn.allow_tf32 = False  # It would blur the models' own convolutions.


def pytest_collection_modifyitems(config, items):
    other = "cpu" if config.option.device == "cuda" else "cuda"
    config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker(other)])
    items[:] = [item for item in items if not item.get_closest_marker(other)]


@pytest.fixture(scope="session")
def device(pytestconfig):
    return pytestconfig.option.device


@pytest.fixture(autouse=True)
def seeded_and_disabled(request):
    torch.manual_seed(zlib.crc32(request.node.name.encode()))
    yield
    attnc.torch.disable()


@pytest.fixture
def make(device):
    """Random leaves of the given shapes."""

    def leaves(*shapes, dtype=torch.float32, requires_grad=True):
        options = {"dtype": dtype, "device": device, "requires_grad": requires_grad}
        return [torch.randn(shape, **options) for shape in shapes]

    return leaves
