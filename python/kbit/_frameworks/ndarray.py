"""NumPy arrays. Their own interface also covers ml_dtypes' bfloat16, which their DLPack refuses."""

import importlib
import sys

from kbit._devices import device
from kbit._errors import ArgumentError
from kbit._frameworks.call import Call, Operand
from kbit._types import ArrayLike, Shape


class NumPyCall(Call):
    def __init__(self, name: str) -> None:
        super().__init__(name, device("cpu"))
        self._numpy = sys.modules["numpy"]

    def describe(self, name: str, array: ArrayLike) -> Operand:
        if not isinstance(array, self._numpy.ndarray):
            raise ArgumentError(
                f"{name} is a {type(array).__name__}, but {self.first_name} is a NumPy array"
            )
        address, read_only = array.__array_interface__["data"]
        dense = array.flags.c_contiguous
        strides = None if dense else tuple(stride // array.itemsize for stride in array.strides)
        plain = array.dtype.isnative and array.flags.aligned
        return Operand(address, array.dtype.name, array.shape, strides, not read_only, plain)

    def dense_copy(self, name: str, array: ArrayLike) -> ArrayLike:
        return self._numpy.array(array, array.dtype.newbyteorder("="), order="C")

    def copy_back(self, target: ArrayLike, source: ArrayLike) -> None:
        target[...] = source

    def empty(self, shape: Shape, dtype: str) -> tuple[ArrayLike, int]:
        if dtype == "bfloat16":
            try:
                importlib.import_module("ml_dtypes")
            except ImportError:
                raise ArgumentError("dtype is bfloat16, for which NumPy needs ml_dtypes") from None
        array = self._numpy.empty(shape, dtype)
        return array, array.__array_interface__["data"][0]
