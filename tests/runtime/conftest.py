import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def build():
    return Path(os.environ.get("ATTNC_BUILD_DIR", Path(__file__).parents[2] / "build")).resolve()


@pytest.fixture(autouse=True)
def scratch(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ATTNC_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "cache"))
