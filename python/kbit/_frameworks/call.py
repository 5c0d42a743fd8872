"""What every op does with its operands: check them, find their addresses, and allocate results."""

from abc import ABC, abstractmethod
from array import array as host_array
from collections.abc import Collection
from contextvars import ContextVar
from math import prod
from typing import NamedTuple

from kbit import _native
from kbit._devices import Codebook, Device, codebook_handle
from kbit._errors import ArgumentError
from kbit._types import ITEM_SIZES, ArrayLike, Shape

_EXEC_CONSTANT_WEIGHTS = 1 << 1
# True round an op whose weights no pending work writes, as a traced graph can tell.
constant_weights = ContextVar("constant_weights", default=False)


class Operand(NamedTuple):
    address: int
    dtype: str
    shape: Shape
    strides: Shape | None = None
    """In values; None if the array is dense."""
    writable: bool = True
    plain: bool = True
    """False if the bytes do not read as the values, as with a swapped byte order."""

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def rows(self) -> int:
        return prod(self.shape[:-1])

    @property
    def columns(self) -> int:
        return self.shape[-1]

    @property
    def leading(self) -> int:
        """The leading dimension: 0 if dense, -1 if the rows do not lie evenly apart."""
        if not self.strides or self.size == 0:
            return 0
        if self.columns > 1 and self.strides[-1] != 1:
            return -1
        steps = [pair for pair in zip(self.shape[:-1], self.strides, strict=False) if pair[0] > 1]
        gap = expected = steps[-1][1] if steps else self.columns
        for length, stride in reversed(steps):
            if stride != expected:
                return -1
            expected *= length
        return 0 if gap == self.columns else gap if gap > self.columns else -1

    def is_usable(self, gaps: bool = False) -> bool:
        if not self.plain or self.address % ITEM_SIZES[self.dtype]:
            return False
        return self.leading >= 0 if gaps else self.leading == 0


class Call(ABC):
    """One op on one device. It keeps what the op points to alive."""

    stream = 0
    threads = 0
    flags = 0

    def __init__(self, first_name: str, device: Device) -> None:
        self.first_name = first_name
        self.device = device
        self.copies: list[ArrayLike] = []
        self.codebooks: list[Codebook] = []
        self._written: list[ArrayLike] = []
        self._inputs: list[tuple[int, int]] = []
        self._write_backs: list[tuple[ArrayLike, ArrayLike]] = []

    @abstractmethod
    def describe(self, name: str, array: ArrayLike) -> Operand:
        """Refuses an array that is not in this device's memory."""

    @abstractmethod
    def dense_copy(self, name: str, array: ArrayLike) -> ArrayLike: ...

    @abstractmethod
    def copy_back(self, target: ArrayLike, source: ArrayLike) -> None: ...

    @abstractmethod
    def empty(self, shape: Shape, dtype: str) -> tuple[ArrayLike, int]:
        """A new array and its address."""

    def mark_written(self, array: ArrayLike) -> None:  # noqa: B027
        """Tells the array's library that an op has changed it."""

    def zeros(self, shape: Shape, dtype: str) -> tuple[ArrayLike, int]:
        array, address = self.empty(shape, dtype)
        _native.fill(self.device.handle, self.stream, address, prod(shape) * ITEM_SIZES[dtype], 0)
        return array, address

    def workspace(self, size: int) -> tuple[ArrayLike, int]:
        return self.empty((size,), "uint8")

    def wrong_device(self, name: str, place: object) -> ArgumentError:
        return ArgumentError(
            f"{name} is on {place}, but {self.first_name} is on {self.device.id}; "
            "move them to one device"
        )

    def _checked(
        self, name: str, array: ArrayLike, dtypes: Collection[str], size: int | None
    ) -> Operand:
        operand = self.describe(name, array)
        if operand.dtype not in dtypes:
            raise ArgumentError(f"{name} is {operand.dtype}; use {' or '.join(dtypes)}")
        if size is not None and operand.size != size:
            raise ArgumentError(f"{name} has {operand.size} values; it needs {size}")
        return operand

    def _copied(self, name: str, array: ArrayLike) -> Operand:
        self.copies.append(self.dense_copy(name, array))
        return self.describe(name, self.copies[-1])

    def read(
        self,
        name: str,
        array: ArrayLike,
        dtypes: Collection[str],
        size: int | None = None,
        gaps: bool = False,
    ) -> Operand:
        """An input. It is copied only if it is unaligned, or is a view that ops cannot take."""
        operand = self._checked(name, array, dtypes, size)
        if not operand.is_usable(gaps):
            operand = self._copied(name, array)
        values = operand.rows * operand.leading or operand.size
        self._inputs.append((operand.address, values * ITEM_SIZES[operand.dtype]))
        return operand

    def matrix(
        self, name: str, array: ArrayLike, dtypes: Collection[str], columns: int | None = None
    ) -> Operand:
        """An input whose leading dimensions all count as rows."""
        operand = self.read(name, array, dtypes, gaps=True)
        if not operand.shape or columns not in (None, operand.columns):
            wanted = "at least one dimension" if columns is None else f"{columns} columns"
            raise ArgumentError(f"{name} has shape {list(operand.shape)}; it needs {wanted}")
        return operand

    def optional(self, name: str, array: ArrayLike | None, dtype: str, size: int) -> int:
        return 0 if array is None else self.read(name, array, (dtype,), size).address

    def update(
        self, name: str, array: ArrayLike, dtypes: Collection[str], size: int | None = None
    ) -> Operand:
        """An array that the op writes. A view gets its values through a copy."""
        operand = self._checked(name, array, dtypes, size)
        if not operand.writable:
            raise ArgumentError(f"{name} is read-only")
        self._written.append(array)
        return operand if operand.is_usable() else self._written_back(name, array)

    def _written_back(self, name: str, array: ArrayLike) -> Operand:
        operand = self._copied(name, array)
        self._write_backs.append((array, self.copies[-1]))
        return operand

    def result(self, out: ArrayLike | None, shape: Shape, dtype: str) -> tuple[ArrayLike, int]:
        """The caller's `out` or a new array, and the address to write. Read the inputs first."""
        if out is None:
            return self.empty(shape, dtype)
        operand = self.update("out", out, (dtype,))
        if operand.shape != shape:
            raise ArgumentError(f"out has shape {list(operand.shape)}; it needs {list(shape)}")
        end = operand.address + operand.size * ITEM_SIZES[dtype]
        if any(start < end and operand.address < start + size for start, size in self._inputs):
            operand = self._written_back("out", out)
        return out, operand.address

    def codebook(self, name: str, values: ArrayLike | None, size: int) -> int:
        """The handle for an array on this device, or for a list or tuple; 0 for None."""
        if values is None:
            return 0
        if isinstance(values, list | tuple):
            if len(values) != size:
                raise ArgumentError(f"{name} has {len(values)} values; it needs {size}")
            return self.codebook_of(host_array("f", values).tobytes())
        address = self.read(name, values, ("float32",), size).address
        return self.codebook_at(address, size)

    def codebook_at(self, address: int, size: int) -> int:
        size *= ITEM_SIZES["float32"]
        content = _native.download(self.device.handle, self.stream, address, size)
        return self.codebook_of(content)

    def codebook_of(self, content: bytes) -> Codebook:
        self.codebooks.append(codebook_handle(self.device, content))
        return self.codebooks[-1]

    def weight_flags(self) -> int:
        """Ask once the weight is read: a copy of it would be pending work."""
        return _EXEC_CONSTANT_WEIGHTS if constant_weights.get() and not self.copies else 0

    def run(self, op: str, **fields: float | bytes | None) -> None:
        lent = self.stream, self.threads, self.flags | self.weight_flags(), self.workspace
        _native.run(op, self.device.handle, *lent, **fields)
        for target, source in self._write_backs:
            self.copy_back(target, source)
        for array in self._written:
            self.mark_written(array)
