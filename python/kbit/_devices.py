"""Devices, and the codebooks that live on them."""

import functools
from array import array
from dataclasses import dataclass, field

from kbit import _native
from kbit._types import choose

_STANDARD_CODEBOOKS = {"nf4": 1, "fp4": 2, "dynamic_signed": 3, "dynamic_unsigned": 4}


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
def device(spec: str | None = None) -> Device:
    """Opens the first device that works from a list such as "cuda:1,cpu"; None is the default."""
    found = Device(*_native.open_device(spec))
    return _opened.setdefault(found.id, found)


def adopted_device(backend: str, context: int, handle: int) -> Device:
    """The device that another library's native handles name, working in that library's context."""
    return device(_native.adopt_device(backend, context, handle))


@functools.cache
def codebook(name: str) -> tuple[float, ...]:
    """The values of "nf4", "fp4", "dynamic_signed" or "dynamic_unsigned"."""
    return tuple(array("f", _native.codebook_values(choose("name", name, _STANDARD_CODEBOOKS))))


# By handle, the values of each codebook that can only decode.
unsorted_codebooks: dict[int, tuple[float, ...]] = {}


@functools.cache
def codebook_handle(owner: Device, values: bytes) -> int:
    """A codebook is never destroyed, since a captured graph may point to it."""
    numbers = tuple(array("f", values))
    for name, number in _STANDARD_CODEBOOKS.items():
        if numbers == codebook(name):
            return _native.codebook_standard(owner.handle, number)
    handle = _native.codebook_create(owner.handle, values)
    if list(numbers) != sorted(numbers):
        unsorted_codebooks[handle] = numbers
    return handle
