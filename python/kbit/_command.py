"""Starts the kbit command that the package holds."""

import os
import signal
import sys
from importlib import resources
from typing import NoReturn


def command_path() -> str:
    return str(resources.files("kbit") / "kbit-command")


def main() -> NoReturn:
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(command_path(), ["kbit", *sys.argv[1:]])
