import datetime

import pytest
import torch
import torch.distributed as dist

pytest.register_assert_rewrite("comparison")


def pytest_addoption(parser):
    parser.addoption("--device", choices=["cpu", "cuda"], default="cpu")


@pytest.fixture(scope="session", autouse=True)
def process_group(pytestconfig):
    on_gpu = pytestconfig.option.device == "cuda"
    dist.init_process_group("nccl" if on_gpu else "gloo", timeout=datetime.timedelta(minutes=4))
    if on_gpu:
        torch.cuda.set_device(dist.get_rank())
        torch.set_default_device("cuda")
    yield
    dist.barrier()
    dist.destroy_process_group()


@pytest.fixture(autouse=True)
def same_inputs_in_every_process():
    torch.manual_seed(0)
