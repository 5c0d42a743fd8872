"""Element types by NumPy's names, and the checks of plain arguments."""

from collections.abc import Mapping
from typing import Any, TypeVar

from kbit._errors import ArgumentError

# A NumPy array, a PyTorch tensor, or anything with __dlpack__.
ArrayLike = Any
Shape = tuple[int, ...]
T = TypeVar("T")

FLOATS = {"float32": 1, "float16": 2, "bfloat16": 3}
ITEM_SIZES = {
    "float32": 4,
    "float16": 2,
    "bfloat16": 2,
    "uint8": 1,
    "int8": 1,
    "float8_e4m3fn": 1,
    "int32": 4,
    "int64": 8,
}
_SHORT_NAMES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}


def choose(name: str, value: Any, choices: Mapping[Any, T]) -> T:
    try:
        return choices[value]
    except (KeyError, TypeError):
        raise ArgumentError(
            f"{name} is {value!r}; use one of {', '.join(map(str, choices))}"
        ) from None


def float_name(dtype: object) -> str:
    """The name of a float type given as a string, or as NumPy or PyTorch has it."""
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    name = _SHORT_NAMES.get(name, name)
    choose("dtype", name, FLOATS)
    return name


def blocks_of(count: int, block_size: int) -> int:
    return -(-count // block_size)
