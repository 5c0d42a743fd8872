"""The command on a constructed machine."""

import json
import shutil

from machines import Machine


class Sandbox:
    """Runs kbit with only the plugins that a test installs, by default a scripted one."""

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
