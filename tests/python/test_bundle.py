"""The libraries that the wheel brings along."""

from importlib import metadata
from pathlib import Path

import pytest

LIST_LIBRARIES = """
import kbit
kbit.quantize4(__import__("numpy").ones(1 << 20, "float32"))
print(*{line[line.index("/") :] for line in open("/proc/self/maps") if "/" in line}, sep="")
"""


def packaged(package, prefix):
    files = metadata.files(package)
    return {Path(file.locate()).resolve() for file in files if file.name.startswith(prefix)}


def loaded(python, prelude, prefix):
    output = python("-c", prelude + LIST_LIBRARIES, KBIT_BACKEND="cpu").stdout
    return {path for path in map(Path, output.splitlines()) if path.name.startswith(prefix)}


@pytest.mark.parametrize("library", ["libgomp.so", "libltdl.so"])
def test_alone_it_uses_its_own_copy(python, library):
    assert loaded(python, "", library) == packaged("kbit", library) != set()


def test_it_uses_the_openmp_of_pytorch(python):
    assert loaded(python, "import torch", "libgomp") == packaged("torch", "libgomp") != set()


def test_the_licences_come_along():
    notices = {file.name for file in metadata.files("kbit") if file.parent.match("kbit/licenses")}
    assert "README" in notices
    if Path("/etc/debian_version").exists():
        packages = {
            f"{name}.copyright" for name in ("libgomp1", "libjansson4", "libltdl7", "libpcre2-8-0")
        }
        assert notices >= packages | {"GPL-3", "LGPL-2.1"}
