import json
import os
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
BUILD = Path(os.environ.get("ATTNC_BUILD_DIR", HERE.parents[1] / "build")).resolve()


class Machine:
    """Runs programs in a folder of their own, with a simulated GPU or with none."""

    def __init__(self, folder, cache):
        self.folder, self.cache, self.records = folder, cache, folder / "records"

    def start(self, *command, gpu=None, file_limit=None, on_limit=signal.SIG_IGN, **environment):
        def limit_files():
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (file_limit, file_limit))
            signal.signal(signal.SIGXFSZ, on_limit)

        program, *arguments = command
        known = {"attnc": [BUILD / "bin/attnc"], "python": [sys.executable, "-B"]}
        simulator = [BUILD / "bin/gpusim", "--arch", gpu, "--"] if gpu else []
        settings = {
            "ATTNC_CACHE_DIR": self.cache,
            "ATTNC_TUNING_DIR": self.records,
            "PYTHONPATH": f"{BUILD / 'python'}:{HERE.parent / 'python'}:{HERE}",
        } | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
        return subprocess.Popen(
            [*simulator, *known.get(program, [BUILD / "bin" / program]), *arguments],
            cwd=self.folder,
            env=os.environ | {name: str(value) for name, value in (settings | environment).items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=None if file_limit is None else limit_files,
        )

    def run(self, *command, status=0, **options):
        child = self.start(*command, **options)
        stdout, stderr = child.communicate()
        assert child.returncode == status, stdout + stderr
        return subprocess.CompletedProcess(command, status, stdout, stderr)

    def report(self, *arguments, **options):
        return json.loads(self.run("attnc", *arguments, "--json", **options).stdout)

    def spec(self, keys, name="spec.json"):
        (self.folder / name).write_text(json.dumps(keys))
        return name

    def tiles_used(self, spec, **options):
        """Runs and checks the spec. Gives its schedule, and all that went to standard error."""
        log = self.run("attnc", "run", spec, "--check", ATTNC_LOG=1, **options).stderr
        return log.split("with tiles of ")[-1].split(" in ")[0].split(" from ")[0], log


@pytest.fixture(scope="session")
def builder(tmp_path_factory):
    return Machine(tmp_path_factory.mktemp("builder"), tmp_path_factory.mktemp("cache"))


@pytest.fixture
def machine(tmp_path, builder):
    """Shares its cache with the other tests."""
    return Machine(tmp_path, builder.cache)


@pytest.fixture
def cold(tmp_path):
    return Machine(tmp_path, tmp_path / "cache")
