"""Serves bitsandbytes, which calls `register` at the end of its import."""

import logging
import os
import re
from dataclasses import dataclass, field
from importlib import metadata

OLDEST_VERSION = (0, 49)
_OFF = ("0", "off", "false", "no")
_log = logging.getLogger("kbit")


@dataclass
class Status:
    """What `register` has done."""

    devices: set[str] = field(default_factory=set)
    """The PyTorch device types that kbit serves."""
    operators: list[str] = field(default_factory=list)
    patches: list[str] = field(default_factory=list)
    """Those in force."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The other patches, each with the reason."""
    warnings: list[str] = field(default_factory=list)

    @property
    def gpu(self) -> str | None:
        """The type of GPU that kbit serves. A build of PyTorch has at most one."""
        return next(iter(self.devices - {"cpu"}), None)


status = Status()


def warn(message: str) -> None:
    """It logs: a Python warning can be made an error, and would then fail the import."""
    status.warnings.append(message)
    _log.warning("kbit: %s", message)


def is_enabled() -> bool:
    return os.environ.get("KBIT_BNB", "").strip().lower() not in _OFF


def installed_version(package: str = "bitsandbytes") -> tuple[int, ...]:
    """Entry points run before bitsandbytes sets its __version__."""
    return tuple(map(int, re.findall(r"\d+", metadata.version(package))[:2]))


def _device_counts() -> dict[str, int]:
    import torch

    counts = {"cpu": 1}
    for name in ("cuda", "xpu"):
        module = getattr(torch, name, None)
        if module and module.is_available():
            counts[name] = module.device_count()
    return counts


def _refusal(device_type: str, count: int) -> str | None:
    """Why kbit cannot serve the devices of one type. Operators are registered for all or none."""
    import torch

    from kbit import Error
    from kbit._frameworks.pytorch import place_of

    try:
        for index in range(count):
            place_of(torch.device(device_type, None if device_type == "cpu" else index))
    except Error as error:
        return str(error)
    return None


def replaces_native_library() -> bool:
    """Whether bitsandbytes will have no use for its GPU library."""
    if not is_enabled() or installed_version() < OLDEST_VERSION:
        return False
    counts = _device_counts()
    return len(counts) > 1 and not any(_refusal(*item) for item in counts.items())


def _serve() -> None:
    version = installed_version()
    if version < OLDEST_VERSION:
        name = "bitsandbytes " + ".".join(map(str, version))
        warn(f"{name} is too old to be served; install 0.49 or later")
        return
    for device_type, count in _device_counts().items():
        if reason := _refusal(device_type, count):
            warn(f"bitsandbytes keeps the {device_type} device: {reason}")
        else:
            status.devices.add(device_type)
    if not status.devices:
        return

    from kbit.bnb import operators, patches

    operators.register()
    patches.apply_all()


def register() -> None:
    """The entry point. It never raises."""
    if not is_enabled() or status.devices:
        return
    try:
        _serve()
    except Exception as error:
        warn(f"could not serve bitsandbytes: {type(error).__name__}: {error}")
