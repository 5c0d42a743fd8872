"""Fixtures for the tests of the command, which is found below $KBIT_BUILD_DIR."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from machines import Machine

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


@pytest.fixture(scope="session")
def test_data():
    return Path(__file__).resolve().parents[1] / "data"


class Clinic:
    """Runs kbit on a constructed machine, with a scripted plugin for each GPU backend."""

    def __init__(self, kbit, build_dir, folder):
        self.kbit, self.build_dir, self.folder = kbit, build_dir, folder
        self.plugins = folder / "plugins"
        self.plugins.mkdir()
        # The library finds the build's own plugins beside itself, and a copy of it does not.
        for library in (build_dir / "core").glob("libkbit.so.?"):
            shutil.copy(library, self.plugins)
        self.install("cpu", build_dir / "backends/cpu/kbit-cpu.so")

    def install(self, backend, path=None):
        link = self.plugins / f"kbit-{backend}.so"
        link.unlink(missing_ok=True)
        link.symlink_to(path or self.build_dir / "tests/cli/scripted_plugin.so")
        assert link.exists(), f"{link.readlink()} is not built"

    def machine(self, *gpus, **options):
        return Machine(self.folder / "root", *gpus, **options)

    def environment(self, variables):
        libraries = [variables.get("LD_LIBRARY_PATH"), self.plugins]
        return (
            {"KBIT_SYSROOT": self.folder / "root", "KBIT_PLUGIN_PATH": self.plugins}
            | variables
            | {"LD_LIBRARY_PATH": ":".join(str(path) for path in libraries if path)}
        )

    def text(self, *arguments, options=None, **variables):
        return self.kbit(*arguments, env=self.environment(variables), **(options or {})).stdout

    def report(self, command="doctor", **variables):
        return json.loads(self.text(command, "--json", **variables))

    def gpu(self, **variables):
        (gpu,) = self.report(**variables)["gpus"]
        return gpu

    def findings(self, **variables):
        """Those of the only GPU, by code."""
        return {finding["code"]: finding for finding in self.gpu(**variables)["findings"]}


@pytest.fixture
def clinic(kbit, build_dir, tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.endswith(GPU_VARIABLES):
            monkeypatch.delenv(name)
    return Clinic(kbit, build_dir, tmp_path)
