"""The hip plugin with a stand-in runtime, on a constructed machine."""

import json
import os
import subprocess

import pytest
from machines import STRIX_HALO
from sandbox import Sandbox

# The address sanitizer refuses to start after a preloaded library.
PRELOAD_OPTIONS = {"ASAN_OPTIONS": "verify_asan_link_order=0"}


def cannot_run(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


class HipSandbox(Sandbox):
    """By default a Strix Halo, whose runtime is the stand-in for HIP 6 in ROCM_PATH."""

    def __init__(self, kbit, build_dir, folder):
        self.stand_ins = build_dir / "tests/backends/hip"
        if not self.stand_in("6").exists():
            cannot_run("the hip plugin and its stand-in are not built")
        super().__init__(kbit, build_dir, folder)
        self.install("hip", build_dir / "backends/hip/kbit-hip.so")
        self.root = self.machine(STRIX_HALO)
        self.rocm = self.install_runtime("rocm", "6")
        self.needs("gfx1151")

    def needs(self, *targets):
        """A build with fewer targets, such as the sanitizer's, leaves those tests out."""
        if missing := set(targets) - set(self.plugin()["targets"]):
            pytest.skip(f"this build has no code for the GPU {min(missing)}")

    def stand_in(self, name):
        return self.stand_ins / f"libamdhip64-stand-in-{name}.so"

    def install_runtime(self, folder, name, major=6):
        library = self.folder / folder / f"lib/libamdhip64.so.{major}"
        library.parent.mkdir(parents=True, exist_ok=True)
        library.symlink_to(self.stand_in(name))
        return self.folder / folder

    def environment(self, variables):
        defaults = {
            "ROCM_PATH": self.rocm,
            "HOME": self.folder,
            "LD_AUDIT": self.stand_ins / "hide-runtime.so",
        }
        return super().environment(defaults | PRELOAD_OPTIONS | variables)

    def run(self, *arguments, status=0, **variables) -> subprocess.CompletedProcess:
        return self.kbit(*arguments, env=self.environment(variables), status=status)

    def doctor(self, **variables):
        return json.loads(self.run("doctor", "--json", status=None, **variables).stdout)

    def plugin(self, **variables):
        (found,) = (p for p in self.doctor(**variables)["plugins"] if p["name"] == "hip")
        return found

    def refusal(self, state="no-device", **variables):
        """The reason and the remedy, once it is seen that the CPU serves instead."""
        report = self.doctor(**variables)
        (found,) = (p for p in report["plugins"] if p["name"] == "hip")
        assert (found["state"], report["selected"]) == (state, "cpu:0"), found
        return found["reason"], found["remedy"]

    def runtime_in_use(self, **variables):
        log = self.run("devices", KBIT_LOG="info", **variables).stderr
        return next(line.split(" from ")[1] for line in log.splitlines() if "using HIP" in line)

    def check(self, op, tier, backend="hip", **options):
        return self.run(
            "check", "--quick", "--backend", backend, "--op", op, "--tier", tier, **options
        )
