"""Devices, and the codebooks that live on them."""

import collections
import contextlib
import ctypes
import functools
import importlib.util
from array import array
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from kbit import _native
from kbit._types import choose

_STANDARD_CODEBOOKS = {"nf4": 1, "fp4": 2, "dynamic_signed": 3, "dynamic_unsigned": 4}
# How many of the most recent other codebooks stay on their devices while nothing uses them.
KEPT_CODEBOOKS = 128


@dataclass(frozen=True, eq=False)
class Device:
    """One device of one backend."""

    id: str
    backend: str
    index: int
    name: str
    arch: str
    memory_total: int
    handle: int = field(repr=False)
    """The C API's kbit_device pointer."""


_opened: dict[str, Device] = {}


@functools.cache
def _load_pytorchs_hip_runtime() -> None:
    """The hip plugin takes a loaded runtime, so it shares that of a later `import torch`."""
    for package in ("torch", "_rocm_sdk_core"):
        with contextlib.suppress(ImportError, ValueError, OSError):
            spec = importlib.util.find_spec(package)
            for folder in (spec and spec.submodule_search_locations) or ():
                for library in sorted(Path(folder).glob("lib/libamdhip64.so*")):
                    ctypes.CDLL(str(library))
                    return


@functools.cache
def device(spec: str | None = None) -> Device:
    """Opens the first device that works from a list such as "cuda:1,cpu"; None is the default."""
    if spec != "cpu":
        _load_pytorchs_hip_runtime()
    found = Device(*_native.open_device(spec))
    return _opened.setdefault(found.id, found)


def adopted_device(backend: str, context: int, handle: int) -> Device:
    """The device that another library's native handles name, working in that library's context."""
    return device(_native.adopt_device(backend, context, handle))


@functools.cache
def codebook(name: str) -> tuple[float, ...]:
    """The values of "nf4", "fp4", "dynamic_signed" or "dynamic_unsigned"."""
    return tuple(array("f", _native.codebook_values(choose("name", name, _STANDARD_CODEBOOKS))))


class Codebook(int):
    """The C API's kbit_codebook pointer. Whatever holds the pointer must also hold this object."""

    values: tuple[float, ...]
    is_standard: bool
    is_sorted: bool
    derived: Any = None
    """What the adaptor has made from the values, to last as long as they do."""

    def __del__(self) -> None:
        # Freeing device memory now could break a graph capture.
        if not self.is_standard:
            self._retired.append(int(self))

    _retired: ClassVar[collections.deque[int]] = collections.deque()

    @classmethod
    def destroy_retired(cls) -> None:
        with contextlib.suppress(IndexError):
            while True:
                _native.codebook_destroy(cls._retired.popleft())


@functools.cache
def _standard_codebook(owner: Device, name: str) -> Codebook:
    handle = Codebook(_native.codebook_standard(owner.handle, _STANDARD_CODEBOOKS[name]))
    handle.values, handle.is_standard, handle.is_sorted = codebook(name), True, name != "fp4"
    return handle


@functools.lru_cache(KEPT_CODEBOOKS)
def standard_name(values: bytes) -> str | None:
    numbers = tuple(array("f", values))
    return next((name for name in _STANDARD_CODEBOOKS if numbers == codebook(name)), None)


@functools.lru_cache(KEPT_CODEBOOKS)
def codebook_handle(owner: Device, values: bytes) -> Codebook:
    if name := standard_name(values):
        return _standard_codebook(owner, name)
    Codebook.destroy_retired()
    numbers = array("f", values).tolist()
    handle = Codebook(_native.codebook_create(owner.handle, values))
    handle.is_standard, handle.is_sorted = False, numbers == sorted(numbers)
    handle.values = tuple(numbers)
    return handle
