import pytest
from cuda_driver import Driver


@pytest.fixture
def driver():
    """The system's driver, or gpusim's, with a fresh context so that a fault costs one test."""
    driver = Driver().start()
    yield driver
    driver.cuDevicePrimaryCtxRelease_v2(0)
