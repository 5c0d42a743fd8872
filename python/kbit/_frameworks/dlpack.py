"""Arrays of any library that speaks DLPack."""

import weakref
from math import prod
from typing import Any

from kbit import _native
from kbit._devices import Device, device
from kbit._errors import ArgumentError
from kbit._frameworks.call import Call, Operand
from kbit._types import ITEM_SIZES, ArrayLike, Shape

_DEVICE_TYPES = {"cpu": 1, "cuda": 2, "hip": 10}
# Pinned host memory counts as the CPU's, and managed memory as the GPU's.
_BACKENDS = {1: "cpu", 2: "cuda", 3: "cpu", 10: "hip", 11: "cpu", 13: "cuda"}
_DEFAULT_STREAMS = {"cpu": None, "cuda": 1, "hip": 0}
_TYPE_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_E4M3 = 10
_TYPE_CODES = {kind: code for code, kind in _TYPE_KINDS.items()}


class Array:
    """A result in kbit's own memory. Any library's from_dlpack takes it without a copy."""

    def __init__(self, shape: Shape, dtype: str, device: Device) -> None:
        self.shape, self.dtype, self.device = tuple(shape), dtype, device
        self.address = _native.allocate(device.handle, prod(shape) * ITEM_SIZES[dtype], False)
        weakref.finalize(self, _native.release, device.handle, 0, self.address).atexit = False

    def __repr__(self) -> str:
        return f"kbit.Array(shape={self.shape}, dtype={self.dtype!r}, device={self.device.id!r})"

    def __reduce__(self) -> Any:
        raise TypeError("a kbit.Array cannot be copied or pickled; pass it to from_dlpack first")

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DEVICE_TYPES[self.device.backend], self.device.index

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        place = self.__dlpack_device__()
        if copy or dl_device not in (None, place):
            raise BufferError("a kbit.Array is only shared where it is; copy it afterwards")
        dtype = _TYPE_CODES[self.dtype.rstrip("0123456789")], 8 * ITEM_SIZES[self.dtype]
        versioned = max_version is not None and max_version[0] >= 1
        return _native.make_capsule(self, self.address, place, dtype, self.shape, versioned)


def _device_id(name: str, array: ArrayLike) -> str:
    if not hasattr(array, "__dlpack_device__"):
        raise ArgumentError(
            f"{name} is a {type(array).__name__}; use a NumPy array, or a tensor with __dlpack__"
        )
    kind, index = array.__dlpack_device__()
    if kind not in _BACKENDS:
        raise ArgumentError(f"{name} is on DLPack device type {int(kind)}; use a CPU, CUDA or ROCm")
    return "cpu:0" if _BACKENDS[kind] == "cpu" else f"{_BACKENDS[kind]}:{index}"


class DLPackCall(Call):
    """Runs on the default stream and waits, since DLPack tells nothing of a library's allocator."""

    def __init__(self, name: str, array: ArrayLike) -> None:
        super().__init__(name, device(_device_id(name, array)))
        self._held: list[object] = []

    def _export(self, array: ArrayLike) -> object:
        stream = _DEFAULT_STREAMS[self.device.backend]
        try:
            return array.__dlpack__(stream=stream, max_version=(1, 0))
        except TypeError:
            return array.__dlpack__(stream=stream)

    def describe(self, name: str, array: ArrayLike) -> Operand:
        place = _device_id(name, array)
        if place != self.device.id:
            raise self.wrong_device(name, place)
        try:
            self._held.append(self._export(array))
            address, (code, bits), shape, strides, writable = _native.read_capsule(self._held[-1])
        except (BufferError, RuntimeError) as error:
            raise ArgumentError(f"{name} cannot be shared through DLPack: {error}") from error
        dtype = "float8_e4m3fn" if code == _E4M3 else f"{_TYPE_KINDS.get(code, 'type')}{bits}"
        return Operand(address, dtype, shape, strides, writable)

    def dense_copy(self, name: str, array: ArrayLike) -> ArrayLike:
        if self.device.backend != "cpu":
            raise ArgumentError(f"{name} is a strided or unaligned view; make it contiguous")
        import numpy

        return numpy.array(numpy.from_dlpack(array), order="C")

    def copy_back(self, target: ArrayLike, source: ArrayLike) -> None:
        import numpy

        numpy.from_dlpack(target)[...] = source

    def empty(self, shape: Shape, dtype: str) -> tuple[ArrayLike, int]:
        array = Array(shape, dtype, self.device)
        self._held.append(array)
        return array, array.address

    def zeros(self, shape: Shape, dtype: str) -> tuple[ArrayLike, int]:
        result = super().zeros(shape, dtype)
        _native.synchronize(self.device.handle, self.stream)
        return result

    def run(self, op: str, **fields: float | bytes | None) -> None:
        super().run(op, **fields)
        _native.synchronize(self.device.handle, self.stream)
