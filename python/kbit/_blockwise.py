"""Blockwise 4-bit and 8-bit codes."""

from dataclasses import dataclass
from math import prod
from numbers import Integral, Real

from kbit import _native
from kbit._errors import ArgumentError
from kbit._frameworks import Call, begin
from kbit._types import FLOATS, ITEM_SIZES, ArrayLike, Shape, blocks_of, choose, float_name

TYPES4 = {"nf4": 1, "fp4": 2}
_READ_TYPES4 = {**TYPES4, "mxfp4": 3}
BLOCK_SIZES4 = {size: size for size in (32, 64, 128, 256, 512, 1024, 2048, 4096)}
NESTED_BLOCK = 256
CODEBOOK4_SIZE = 16
CODEBOOK8_SIZE = 256


@dataclass(eq=False, kw_only=True)
class Weight4:
    """A 4-bit tensor as bitsandbytes stores it.

    It has `absmax` for plain scales, or else `scale_codes`, `nested_absmax` and `nested_offset`.
    The type "mxfp4" has blocks of 32, the first value in the low nibble, and only `scale_codes`.
    """

    codes: ArrayLike
    """Two values a byte, the first in the high nibble. The bytes may be typed as floats."""
    shape: Shape
    type: str = "nf4"
    block_size: int = 64
    dtype: str = "float32"
    """What dequantize4 gives by default."""
    absmax: ArrayLike | None = None
    scale_codes: ArrayLike | None = None
    nested_absmax: ArrayLike | None = None
    nested_offset: ArrayLike | float = 0.0
    """One value, or one for each nested absmax, as when experts were quantized apart."""
    codebook: ArrayLike | None = None
    """16 values; None is the standard codebook of `type`."""
    nested_codebook: ArrayLike | None = None
    """256 values; None is the signed dynamic codebook."""
    nonfinite_blocks: ArrayLike | None = None
    """From quantize4 with nested scales, which cannot mark them: blocks with a NaN or infinity."""


def pack_weight(call: Call, weight: Weight4) -> bytes:
    """Checks every part against the shape, and gives the C struct."""
    if any(length < 0 for length in weight.shape):
        raise ArgumentError(f"shape is {list(weight.shape)}; no length may be negative")
    count = prod(weight.shape)
    block_size = choose("block_size", weight.block_size, BLOCK_SIZES4)
    blocks = blocks_of(count, block_size)
    codes = call.read("codes", weight.codes, ITEM_SIZES)
    held, needed = codes.size * ITEM_SIZES[codes.dtype], blocks_of(count, 2)
    if held < needed:
        raise ArgumentError(f"codes has {held} bytes; shape {list(weight.shape)} needs {needed}")
    offset = weight.nested_offset
    is_number = isinstance(offset, Real)
    nested_blocks = blocks_of(blocks, NESTED_BLOCK)
    is_each = not (is_number or offset is None) and call.describe("nested_offset", offset).size > 1
    offset_address = call.optional(
        "nested_offset", None if is_number else offset, "float32", nested_blocks if is_each else 1
    )
    return _native.pack_weight4(
        type=choose("type", weight.type, _READ_TYPES4),
        block_size=block_size,
        codes=codes.address,
        absmax=call.optional("absmax", weight.absmax, "float32", blocks),
        scale_codes=call.optional("scale_codes", weight.scale_codes, "uint8", blocks),
        nested_absmax=call.optional(
            "nested_absmax", weight.nested_absmax, "float32", nested_blocks
        ),
        nested_offset=offset if is_number else 0.0,
        device_nested_offset=0 if is_each else offset_address,
        nested_offsets=offset_address if is_each else 0,
        codebook=call.codebook("codebook", weight.codebook, CODEBOOK4_SIZE),
        nested_codebook=call.codebook("nested_codebook", weight.nested_codebook, CODEBOOK8_SIZE),
    )


def quantize4(
    x: ArrayLike, type: str = "nf4", block_size: int = 64, nested: bool = False
) -> Weight4:
    """Encodes `x` as "nf4" or "fp4". With `nested`, the scales take 8 bits each."""
    call = begin("x", x)
    values = call.read("x", x, FLOATS)
    block_size = choose("block_size", block_size, BLOCK_SIZES4)
    blocks = blocks_of(values.size, block_size)
    wanted: dict[str, tuple[Shape, str]] = {"codes": ((blocks_of(values.size, 2),), "uint8")}
    if nested:
        wanted["scale_codes"] = (blocks,), "uint8"
        wanted["nested_absmax"] = (blocks_of(blocks, NESTED_BLOCK),), "float32"
        wanted["nested_offset"] = (), "float32"
        wanted["nonfinite_blocks"] = (), "int64"
    else:
        wanted["absmax"] = (blocks,), "float32"
    parts = {name: call.empty(*layout) for name, layout in wanted.items()}
    call.run(
        "quantize4",
        dtype=FLOATS[values.dtype],
        type=choose("type", type, TYPES4),
        count=values.size,
        block_size=block_size,
        input=values.address,
        **{name: address for name, (_, address) in parts.items()},
    )
    arrays = {name: array for name, (array, _) in parts.items()}
    return Weight4(
        shape=values.shape, type=type, block_size=block_size, dtype=values.dtype, **arrays
    )


def dequantize4(
    weight: Weight4, dtype: object = None, *, out: ArrayLike | None = None
) -> ArrayLike:
    """Decodes the weight to `dtype`, by default the type that it was quantized from."""
    call = begin("codes", weight.codes)
    name = float_name(weight.dtype if dtype is None else dtype)
    packed = pack_weight(call, weight)
    result, address = call.result(out, tuple(weight.shape), name)
    call.run(
        "dequantize4", dtype=FLOATS[name], count=prod(weight.shape), weight=packed, output=address
    )
    return result


def _check_block_size8(block_size: int) -> None:
    if not isinstance(block_size, Integral) or not 0 < block_size < 2**63:
        raise ArgumentError(f"block_size is {block_size!r}; use 1 to 2**63 - 1")


def quantize8(
    x: ArrayLike, block_size: int = 4096, codebook: ArrayLike | None = None
) -> tuple[ArrayLike, ArrayLike]:
    """Gives (codes, absmax). `codebook` is 256 rising values; None is the signed dynamic one."""
    _check_block_size8(block_size)
    call = begin("x", x)
    values = call.read("x", x, FLOATS)
    codes, codes_address = call.empty(values.shape, "uint8")
    absmax, absmax_address = call.empty((blocks_of(values.size, block_size),), "float32")
    call.run(
        "quantize8",
        dtype=FLOATS[values.dtype],
        count=values.size,
        block_size=block_size,
        codebook=call.codebook("codebook", codebook, CODEBOOK8_SIZE),
        input=values.address,
        codes=codes_address,
        absmax=absmax_address,
    )
    return codes, absmax


def dequantize8(
    codes: ArrayLike,
    absmax: ArrayLike,
    block_size: int = 4096,
    codebook: ArrayLike | None = None,
    dtype: object = "float32",
    *,
    out: ArrayLike | None = None,
) -> ArrayLike:
    """The inverse of quantize8."""
    _check_block_size8(block_size)
    call = begin("codes", codes)
    name = float_name(dtype)
    stored = call.read("codes", codes, ("uint8",))
    scales = call.read("absmax", absmax, ("float32",), blocks_of(stored.size, block_size))
    result, address = call.result(out, stored.shape, name)
    call.run(
        "dequantize8",
        dtype=FLOATS[name],
        count=stored.size,
        block_size=block_size,
        codebook=call.codebook("codebook", codebook, CODEBOOK8_SIZE),
        codes=stored.address,
        absmax=scales.address,
        output=address,
    )
    return result
