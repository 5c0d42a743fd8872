"""Starts the kbit command that the package holds."""

import os
import signal
import subprocess
import sys
from importlib import resources
from typing import NoReturn


def command_path() -> str:
    suffix = ".exe" if sys.platform == "win32" else ""
    return str(resources.files("kbit") / f"kbit-command{suffix}")


def main() -> NoReturn:
    if sys.platform == "win32":
        # There execv returns to the shell at once. Ctrl-C reaches the command too, which decides.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        sys.exit(subprocess.call([command_path(), *sys.argv[1:]]))
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(command_path(), ["kbit", *sys.argv[1:]])
