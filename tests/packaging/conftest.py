"""An install of $KBIT_BUILD_DIR that has been moved, beside the fixtures of tests/cli."""

import json
import os
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

_shared = runpy.run_path(str(Path(__file__).parents[1] / "cli" / "conftest.py"))
build_dir, test_data = _shared["build_dir"], _shared["test_data"]


class Install:
    def __init__(self, prefix, options):
        self.prefix = prefix
        self.libdir = prefix / options["libdir"]
        self.kbit = _shared["Command"](prefix / options["bindir"] / "kbit")
        # Whatever loads a sanitized library must bring the sanitizer.
        sanitizers = options["b_sanitize"]
        sanitizers = sanitizers if isinstance(sanitizers, str) else ",".join(sanitizers)
        self.flags = [] if sanitizers in ("", "none") else [f"-fsanitize={sanitizers}"]

    def run(self, *command, env=None):
        """Runs a tool that finds this install through pkg-config, and returns its output."""
        variables = {"PKG_CONFIG_PATH": self.libdir / "pkgconfig"} | (env or {})
        return _shared["Command"](command[0])(*command[1:], env=variables).stdout

    def pkg_config(self, *arguments):
        return shlex.split(self.run("pkg-config", *arguments))

    def compile(self, output, *arguments):
        strict = ["-std=c11", "-O1", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
        self.run("cc", *strict, *self.flags, "-o", output, *arguments)
        return output

    def program(self, output, *arguments):
        libraries = self.pkg_config("--libs", "kbit-checkpoint")
        return self.compile(output, *arguments, *libraries, f"-Wl,-rpath,{self.libdir}")


@pytest.fixture(scope="session")
def need():
    def need(*programs):
        for program in programs:
            if not shutil.which(program):
                (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {program}")

    return need


@pytest.fixture(scope="session")
def install(build_dir, tmp_path_factory):
    listed = json.loads((build_dir / "meson-info/intro-buildoptions.json").read_text())
    options = {option["name"]: option["value"] for option in listed}
    folder = tmp_path_factory.mktemp("install")
    command = ["meson", "install", "--no-rebuild", "--quiet", "--destdir", folder / "staged"]
    subprocess.run(command, cwd=build_dir, check=True)
    prefix = (folder / "staged" / options["prefix"].lstrip("/")).rename(folder / "moved here")
    return Install(prefix, options)
