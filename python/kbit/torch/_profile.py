"""The crossovers that `kbit tune` has measured, in one file for each model of GPU."""

import functools
import json
import logging
import os
import re
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from kbit import Device, __version__

MOST_BYTES = 1 << 16
# By "op type kernel", the most rows for which that kernel is kept. None is any number.
Limits = dict[str, int | None]


class Profile(NamedTuple):
    limits: Limits
    fault: str | None = None
    """Why a file that is there is ignored."""


def path_of(device: Device) -> Path:
    variable = "LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME"
    cache = os.environ.get(variable, "")
    folder = Path(cache if os.path.isabs(cache) else os.path.expanduser("~/.cache"))
    name = re.sub(r"[^a-z0-9]+", "-", f"{device.backend} {device.arch} {device.name}".lower())
    return folder / "kbit" / f"routes-{name.strip('-')[:100]}.json"


def _versions() -> dict[str, str]:
    return {"kbit": __version__, "torch": str(torch.__version__)}


def _parse(content: bytes) -> Limits:
    stored = json.loads(content) if len(content) <= MOST_BYTES else None
    limits = stored.get("most_rows") if isinstance(stored, dict) else None
    if not isinstance(limits, dict) or not all(
        rows is None or (type(rows) is int and rows >= 0) for rows in limits.values()
    ):
        raise ValueError
    return limits


@functools.cache
def load(device: Device) -> Profile:
    path = path_of(device)
    if not os.path.isfile(path):
        return Profile({})
    try:
        with path.open("rb") as file:
            limits = _parse(content := file.read(MOST_BYTES + 1))
        if json.loads(content).get("versions") == _versions():
            return Profile(limits)
        reason = "was measured with another version of kbit or PyTorch"
    except OSError as error:
        reason = f"cannot be read ({error.strerror})"
    except (ValueError, RecursionError):
        reason = "is damaged"
    fault = f"{path} {reason}, so it is ignored; run `python -m kbit tune` again, or delete it"
    logging.getLogger("kbit").warning("kbit: %s", fault)
    return Profile({}, fault)


def store(device: Device, limits: Limits) -> Path:
    path = path_of(device)
    path.parent.mkdir(parents=True, exist_ok=True)
    content = {"device": device.name, "versions": _versions(), "most_rows": limits}
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder, path.name)
        draft.write_text(json.dumps(content, indent=2) + "\n")
        draft.replace(path)
    load.cache_clear()
    return path
