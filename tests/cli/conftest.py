"""Fixtures for the tests of the command, which is found below $KBIT_BUILD_DIR."""

import json
import os
import subprocess
from pathlib import Path

import pytest

TIME_LIMIT_SECONDS = 300
SELECTION_VARIABLES = ("KBIT_", "BNB_BACKEND")
GPU_VARIABLES = ("_VISIBLE_DEVICES", "_GFX_VERSION", "_DEVICE_ORDINAL", "ZE_AFFINITY_MASK")


class Command:
    """Runs kbit with none of the caller's KBIT_ variables."""

    def __init__(self, path):
        self.path = path

    def environment(self, extra=None):
        kept = {k: v for k, v in os.environ.items() if not k.startswith(SELECTION_VARIABLES)}
        return kept | {name: str(value) for name, value in (extra or {}).items()}

    def __call__(self, *arguments, env=None, status=0, **options):
        """Returns the finished process, after checking its exit status unless that is None."""
        result = subprocess.run(
            [self.path, *map(str, arguments)],
            env=self.environment(env),
            capture_output=True,
            text=True,
            timeout=TIME_LIMIT_SECONDS,
            check=False,
            **options,
        )
        assert status in (None, result.returncode), result.stdout + result.stderr
        return result

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)

    def start(self, *arguments, env=None, **options):
        """Returns the running process."""
        command = [self.path, *map(str, arguments)]
        return subprocess.Popen(command, env=self.environment(env), **options)


@pytest.fixture(scope="session")
def build_dir():
    folder = os.environ.get("KBIT_BUILD_DIR")
    if not folder or not Path(folder, "cli", "kbit").is_file():
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("set KBIT_BUILD_DIR to a build directory that holds cli/kbit")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def kbit(build_dir):
    return Command(build_dir / "cli" / "kbit")


@pytest.fixture
def row_sums(kbit, build_dir):
    """Runs examples/multiply, and gives its title and the outputs that it prints."""

    def run(*arguments, env=None):
        command = [build_dir / "examples/multiply", *arguments]
        lines = subprocess.check_output(command, env=kbit.environment(env), text=True).splitlines()
        return lines[0], [float(line.split()[-1]) for line in lines[1:]]

    return run


@pytest.fixture
def without_asan(build_dir):
    if b"libasan" in (build_dir / "cli/kbit").read_bytes():
        pytest.skip("AddressSanitizer holds on to freed memory, and is slow to start")


@pytest.fixture(scope="session")
def test_data():
    return Path(__file__).resolve().parents[1] / "data"


@pytest.fixture
def sandbox(kbit, build_dir, tmp_path, monkeypatch):
    from sandbox import Sandbox  # here, since tests/interop runs this file without its neighbours

    for name in list(os.environ):
        if name.endswith(GPU_VARIABLES):
            monkeypatch.delenv(name)
    return Sandbox(kbit, build_dir, tmp_path)
