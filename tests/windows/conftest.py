"""Fixtures that run the Windows build under Wine. scripts/test-windows prepares both."""

import json
import os
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest

BUILD = os.environ.get("KBIT_WINDOWS_BUILD")
collect_ignore_glob = [] if BUILD else ["test_*.py"]

TIME_LIMIT_SECONDS = 600
# No single code page holds all of these.
FOREIGN_NAME = "Zoë Модели 模型 🙂"


class Windows:
    """Runs programs with none of the caller's variables but Wine's."""

    @staticmethod
    def path(path):
        return "Z:" + str(path).replace("/", "\\")

    def environment(self, extra=None):
        kept = {k: v for k, v in os.environ.items() if k.startswith(("WINE", "HOME", "PATH"))}
        kept["WINEDLLOVERRIDES"] += ";dxgi=n"
        return kept | {"LC_ALL": "C.UTF-8", "OMP_WAIT_POLICY": "passive"} | (extra or {})

    def start(self, program, *arguments, env=None, cwd=None):
        """Arguments that are Paths are given as Windows writes them."""
        words = [self.path(word) if isinstance(word, Path) else word for word in arguments]
        return subprocess.Popen(
            ["wine", program, *words],
            env=self.environment(env),
            cwd=cwd,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
        )

    def run(self, program, *arguments, status=0, **options):
        with self.start(program, *arguments, **options) as process:
            try:
                output, errors = process.communicate(timeout=TIME_LIMIT_SECONDS)
            finally:
                process.kill()
        assert process.returncode == status, output + errors
        return subprocess.CompletedProcess(arguments, status, output, errors)


class Command:
    def __init__(self, windows, path):
        self.windows, self.path = windows, path

    def __call__(self, *arguments, **options):
        return self.windows.run(self.path, *arguments, **options)

    def json(self, *arguments, **options):
        return json.loads(self(*arguments, "--json", **options).stdout)


@pytest.fixture(scope="session")
def build():
    return Path(BUILD)


@pytest.fixture(scope="session")
def windows(build):
    system = Path(os.environ["WINEPREFIX"], "drive_c/windows/system32")
    (system / "dxgi.dll").unlink(missing_ok=True)  # it may be a link to Wine's own
    shutil.copy(build / "tests/windows/dxgi.dll", system)
    return Windows()


@pytest.fixture(scope="session")
def unpacked(build, tmp_path_factory):
    folder = tmp_path_factory.mktemp("zip") / FOREIGN_NAME
    (archive,) = build.glob("dist/*.zip")
    zipfile.ZipFile(archive).extractall(folder)
    return folder / archive.stem


@pytest.fixture(scope="session")
def kbit(windows, unpacked):
    return Command(windows, unpacked / "bin/kbit.exe")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / FOREIGN_NAME).mkdir()
    return tmp_path / FOREIGN_NAME


@pytest.fixture(scope="session")
def test_data():
    return Path(__file__).resolve().parents[1] / "data"


def install_hip_sdk(build, folder):
    """Makes a folder for HIP_PATH, whose runtime is the stand-in."""
    (folder / "bin").mkdir()
    built = build / "tests/backends/hip"
    shutil.copy(built / "libamdhip64-stand-in-6.dll", folder / "bin/amdhip64_6.dll")
    shutil.copy(built / "libfibers.dll", folder / "bin")
    return folder


@pytest.fixture
def hip_sdk(build, folder):
    return install_hip_sdk(build, folder)


@pytest.fixture(scope="session")
def hip_check(windows, kbit, build, tmp_path_factory):
    """The running `kbit check`. The highest tier also reaches the portable kernels."""
    env = {"HIP_PATH": windows.path(install_hip_sdk(build, tmp_path_factory.mktemp("sdk")))}
    options = ["--quick", "--backend", "hip", "--tier", "matrix", "--json"]
    with windows.start(kbit.path, "check", *options, env=env) as process:
        yield process
        process.kill()


def awaits_hip_check(test):
    return "hip_check" in getattr(test, "fixturenames", ())


# That check takes as long as all the other tests, so it starts first and is awaited last.
@pytest.fixture(scope="session", autouse=True)
def start_hip_check(request):
    if any(map(awaits_hip_check, request.session.items)):
        request.getfixturevalue("hip_check")


def pytest_collection_modifyitems(items):
    items.sort(key=awaits_hip_check)
