"""Starts the kbit command that the package holds, after what only Python can do for it."""

import getopt
import importlib.util
import os
import re
import signal
import subprocess
import sys
from importlib import resources
from typing import NoReturn

from kbit import _hub

_READ_A_MODEL = ("quantize", "dequantize", "inspect", "bench")
_MODEL_OPTIONS = ("--merge-lora", "--against")


def command_path() -> str:
    suffix = ".exe" if sys.platform == "win32" else ""
    return str(resources.files("kbit") / f"kbit-command{suffix}")


def fail(message: object) -> NoReturn:
    text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(message))
    sys.exit(f"kbit: error: {text}")


def with_downloads(command: str, arguments: list[str]) -> list[str]:
    """Downloads the hub names among them. Any mistake is left for the command to report."""
    usage = subprocess.run([command_path(), command, "--help"], capture_output=True).stdout.decode()
    listed = re.findall(r"^ +(?:-\w, )?--([\w-]+)( [A-Z])?", usage, re.MULTILINE)
    try:
        options, operands = getopt.gnu_getopt(
            arguments, "", [name + "=" * bool(value) for name, value in listed]
        )
    except getopt.GetoptError:
        return arguments
    models = operands[:1] + [value for name, value in options if name in _MODEL_OPTIONS]
    is_complete = len(operands) == (2 if command.endswith("quantize") else 1)
    names = [model for model in models if _hub.is_hub_name(model)]
    if not names or not is_complete or ("--help", "") in options or not _hub.can_download():
        return arguments
    folders = {name: _hub.fetch_for_command(name) for name in names}
    takes_value = {f"--{name}" for name, value in listed if value}
    rebuilt = []
    for name, value in options:
        value = folders.get(value, value) if name in _MODEL_OPTIONS else value
        rebuilt += [name, value] if name in takes_value else [name]
    return [*rebuilt, "--", folders.get(operands[0], operands[0]), *operands[1:]]


def main() -> NoReturn:
    arguments = sys.argv[1:]
    try:
        if arguments[:1] == ["compare"]:
            from kbit._compare import main as compare

            sys.exit(compare(arguments[1:]))
        if arguments[:1] == ["tune"]:
            if not importlib.util.find_spec("torch"):
                fail("kbit tune times the routes of PyTorch's tensors; install torch")
            from kbit.torch._tune import main as tune

            sys.exit(tune(arguments[1:]))
        if arguments and arguments[0] in _READ_A_MODEL:
            arguments[1:] = with_downloads(arguments[0], arguments[1:])
    except _hub.HubError as error:
        fail(error)
    except KeyboardInterrupt:
        fail("interrupted")
    # The command calls back for what only transformers knows.
    os.environ["_KBIT_PYTHON"] = sys.executable
    if sys.platform == "win32":
        # There execv returns to the shell at once. Ctrl-C reaches the command too, which decides.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        sys.exit(subprocess.call([command_path(), *arguments]))
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(command_path(), ["kbit", *arguments])
