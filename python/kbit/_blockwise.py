"""Blockwise 4-bit and 8-bit codes."""

from dataclasses import dataclass
from math import prod
from numbers import Integral, Real

from kbit import _native
from kbit._errors import ArgumentError
from kbit._frameworks import Call, begin
from kbit._types import FLOATS, ITEM_SIZES, ArrayLike, Shape, blocks_of, choose, float_name

TYPES4 = {"nf4": 1, "fp4": 2}
# Each of their rows starts a block.
_ROW_TYPES = {"int4": 4, "nvfp4": 5, "fp8": 6, "int8": 7}
_READ_TYPES4 = {**TYPES4, "mxfp4": 3, **_ROW_TYPES}
# The types whose codes take a byte, and the arrays that may hold them.
BYTE_TYPES = {"fp8": ("uint8", "float8_e4m3fn"), "int8": ("uint8",)}
BLOCK_SIZES4 = {size: size for size in (32, 64, 128, 256, 512, 1024, 2048, 4096)}
NESTED_BLOCK = 256
CODEBOOK4_SIZE = 16
CODEBOOK8_SIZE = 256


@dataclass(eq=False, kw_only=True)
class Weight4:
    """A low-bit tensor in its stored layout.

    "nf4" and "fp4" are as bitsandbytes stores them, with `absmax` for plain scales, or else
    `scale_codes`, `nested_absmax` and `nested_offset`. "mxfp4" has blocks of 32, and `scale_codes`.

    In the other types each row starts a block, and may end in a short one. "int4", "fp8" and "int8"
    have `scales`, for blocks of any size. "nvfp4" has blocks of 16, and `scale_codes`.
    """

    codes: ArrayLike
    """A byte for each value in "fp8" and "int8", where it is 128 more than the value. Otherwise two
    values a byte, the first in the high nibble in "nf4" and "fp4" and else in the low one; those
    bytes may be typed as anything."""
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
    scales: ArrayLike | None = None
    """One for each block, in any float type."""
    zero_points: ArrayLike | None = None
    """Of "int4": a uint8 for each block, which is taken from its codes. None stands for 8."""
    factors: ArrayLike | None = None
    """Of "nvfp4": one float32, or one for each row, which multiplies its scales."""


def _check_block_size(block_size: int) -> None:
    if not isinstance(block_size, Integral) or not 0 < block_size < 2**63:
        raise ArgumentError(f"block_size is {block_size!r}; use 1 to 2**63 - 1")


def _count_blocks(weight: Weight4) -> int:
    if weight.type not in _ROW_TYPES:
        return blocks_of(prod(weight.shape), choose("block_size", weight.block_size, BLOCK_SIZES4))
    _check_block_size(weight.block_size)
    if not weight.shape:
        raise ArgumentError(f"shape is []; {weight.type} needs at least one dimension")
    return prod(weight.shape[:-1]) * blocks_of(weight.shape[-1], weight.block_size)


def _codes_address(call: Call, weight: Weight4) -> int:
    codes = call.read("codes", weight.codes, BYTE_TYPES.get(weight.type, ITEM_SIZES))
    held = codes.size * ITEM_SIZES[codes.dtype]
    needed = blocks_of(prod(weight.shape), 1 if weight.type in BYTE_TYPES else 2)
    if held < needed:
        raise ArgumentError(f"codes has {held} bytes; shape {list(weight.shape)} needs {needed}")
    return codes.address


def _row_fields(call: Call, weight: Weight4, blocks: int) -> dict[str, int]:
    """The C API refuses those that the type does not have."""
    fields = {"row_length": weight.shape[-1]} if weight.type in _ROW_TYPES else {}
    if weight.scales is not None:
        scales = call.read("scales", weight.scales, FLOATS, blocks)
        fields.update(scales=scales.address, scale_dtype=FLOATS[scales.dtype])
    elif weight.type in _ROW_TYPES and weight.type != "nvfp4":
        raise ArgumentError(f"scales is None; {weight.type} needs {blocks} of them")
    if weight.zero_points is not None:
        fields["zero_points"] = call.optional("zero_points", weight.zero_points, "uint8", blocks)
    if weight.factors is not None:
        per_row = call.describe("factors", weight.factors).size != 1
        count = prod(weight.shape[:-1]) if per_row else 1
        fields["factors"] = call.optional("factors", weight.factors, "float32", count)
        fields["factor_per_row"] = per_row
    return fields


def pack_weight(call: Call, weight: Weight4) -> bytes:
    """Checks every part against the shape, and gives the C struct."""
    if any(length < 0 for length in weight.shape):
        raise ArgumentError(f"shape is {list(weight.shape)}; no length may be negative")
    type = choose("type", weight.type, _READ_TYPES4)
    blocks, codes = _count_blocks(weight), _codes_address(call, weight)
    offset = weight.nested_offset
    is_number = isinstance(offset, Real)
    nested_blocks = blocks_of(blocks, NESTED_BLOCK)
    is_each = not (is_number or offset is None) and call.describe("nested_offset", offset).size > 1
    offset_address = call.optional(
        "nested_offset", None if is_number else offset, "float32", nested_blocks if is_each else 1
    )
    scale_types = BYTE_TYPES["fp8"] if weight.type == "nvfp4" else ("uint8",)
    scale_codes = 0
    if weight.scale_codes is not None:
        scale_codes = call.read("scale_codes", weight.scale_codes, scale_types, blocks).address
    return _native.pack_weight4(
        type=type,
        block_size=int(weight.block_size),
        codes=codes,
        absmax=call.optional("absmax", weight.absmax, "float32", blocks),
        scale_codes=scale_codes,
        nested_absmax=call.optional(
            "nested_absmax", weight.nested_absmax, "float32", nested_blocks
        ),
        nested_offset=offset if is_number else 0.0,
        device_nested_offset=0 if is_each else offset_address,
        nested_offsets=offset_address if is_each else 0,
        codebook=call.codebook("codebook", weight.codebook, CODEBOOK4_SIZE),
        nested_codebook=call.codebook("nested_codebook", weight.nested_codebook, CODEBOOK8_SIZE),
        **_row_fields(call, weight, blocks),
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


def quantize8(
    x: ArrayLike, block_size: int = 4096, codebook: ArrayLike | None = None
) -> tuple[ArrayLike, ArrayLike]:
    """Gives (codes, absmax). `codebook` is 256 rising values; None is the signed dynamic one."""
    _check_block_size(block_size)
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
    _check_block_size(block_size)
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
