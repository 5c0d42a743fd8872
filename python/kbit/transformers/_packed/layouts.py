"""Each format's tensors as a Matrix, and a Matrix's codes as that format stores them."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import gcd
from typing import Any

import torch
from torch import Tensor

import kbit
from kbit._blockwise import BLOCK_SIZES4
from kbit._types import blocks_of
from kbit.torch._packed_layers import Matrix
from kbit.torch._packed_ops import holds_nibbles
from kbit.transformers._moe.modules import missing, wrong_shape

E4M3 = torch.float8_e4m3fn
_FLOATS = torch.float32, torch.float16, torch.bfloat16
_MIDDLE = 8
# The nibble that holds each of eight outputs in a word of AWQ.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
_ONE_IN_EACH_NIBBLE = 0x11111111


@dataclass
class Stored:
    """The tensors of one module, by what follows its name."""

    name: str
    tensors: Mapping[str, Tensor]

    def take(self, suffix: str, dtypes: tuple[torch.dtype, ...], *shape: int | None) -> Tensor:
        """None in the shape stands for any length but 0."""
        if suffix not in self.tensors:
            raise missing(self.name + suffix)
        tensor = self.tensors[suffix]
        if tensor.dtype not in dtypes:
            raise kbit.ArgumentError(f"{self.name}{suffix} is {tensor.dtype}, not {dtypes[0]}")
        if tensor.numel() == 1 and None not in shape and set(shape) <= {1}:
            tensor = tensor.reshape(shape)
        lengths = zip(tensor.shape, shape, strict=False)
        if tensor.dim() != len(shape) or not all(n and want in (n, None) for n, want in lengths):
            needed = [want or "any" for want in shape]
            raise wrong_shape(self.name + suffix, tensor.shape, needed)
        if tensor.dtype is E4M3:
            self.require(suffix, tensor.view(torch.uint8) & 127 != 127, "holds a NaN")
        elif tensor.is_floating_point():
            self.require(suffix, tensor.isfinite(), "holds a NaN or an infinity")
        return tensor.contiguous()

    def require(self, suffix: str, holds: Tensor, otherwise: str) -> None:
        if not holds.all():
            raise kbit.ArgumentError(f"{self.name}{suffix} {otherwise}")


def _nibbles(words: Tensor) -> Tensor:
    """Along the last dimension, from the lowest bits up."""
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def _pairs(nibbles: Tensor, high_first: bool) -> Tensor:
    first, second = nibbles[..., ::2], nibbles[..., 1::2]
    return (first << 4 | second if high_first else second << 4 | first).contiguous()


def _swapped(pairs: Tensor) -> Tensor:
    return pairs << 4 | pairs >> 4


def _scaled(
    type: str, codes: Tensor, scales: Tensor, rows: int, columns: int, zeros: Tensor | None = None
) -> Matrix:
    """Repeats the scales of blocks of rows x columns, to give each row groups that kernels take."""
    k = codes.shape[1] * (2 if holds_nibbles(type) else 1)
    size = gcd(k, columns, max(BLOCK_SIZES4) if holds_nibbles(type) else 0)
    down = torch.arange(len(codes), device=codes.device)[:, None] // rows
    across = torch.arange(0, k, size, device=codes.device) // columns
    if zeros is not None:
        zeros = (_MIDDLE - zeros.to(torch.int8))[down, across]
    shifts = zeros if zeros is not None and zeros.any() else None
    return Matrix(type, codes, scales.float()[down, across].contiguous(), shifts)


class Layout:
    codes: str
    """The suffix of the codes."""
    others: tuple[str, ...]
    """Those of the tensors that may stand beside them."""

    def read(self, stored: Stored) -> Matrix:
        raise NotImplementedError

    def stored_codes(self, codes: Tensor, order: Tensor | None) -> Tensor:
        return codes


_OF_ACTIVATIONS = ".input_scale", ".input_zero_point", ".input_global_scale", ".activation_scale"


@dataclass
class PackedIntegers(Layout):
    """compressed-tensors' pack-quantized."""

    bits: int
    group: int | None
    """None is a whole row."""
    is_symmetric: bool
    codes = ".weight_packed"

    def __post_init__(self) -> None:
        zeros = () if self.is_symmetric else (".weight_zero_point",)
        self.others = ".weight_scale", ".weight_shape", *zeros, *_OF_ACTIVATIONS

    def read(self, stored: Stored) -> Matrix:
        codes = stored.take(self.codes, (torch.int32,), None, None).view(torch.uint8)
        n, k = len(codes), codes.shape[1] * 8 // self.bits
        shape = stored.take(".weight_shape", (torch.int64, torch.int32), 2)
        stored.require(".weight_shape", shape == shape.new_tensor([n, k]), f"is not {[n, k]}")
        group = self.group or k
        scales, zeros = stored.take(".weight_scale", _FLOATS, n, blocks_of(k, group)), None
        if not self.is_symmetric:
            shape_of_zeros = blocks_of(n, 8), scales.shape[1]
            zeros = _nibbles(stored.take(".weight_zero_point", (torch.int32,), *shape_of_zeros).T).T
        if self.bits == 8:
            return _scaled("int8", codes, scales, 1, group)
        return _scaled("int4", _swapped(codes), scales, 1, group, zeros)

    def stored_codes(self, codes: Tensor, order: Tensor | None) -> Tensor:
        return (codes if self.bits == 8 else _swapped(codes)).view(torch.int32)


@dataclass
class Bytes(Layout):
    type: str
    """fp8, or int8 in two's complement."""
    block: tuple[int, int] | None
    """None: one scale for each row, or for the matrix."""
    codes = ".weight"
    others = ".weight_scale", ".weight_scale_inv", *_OF_ACTIVATIONS

    def read(self, stored: Stored) -> Matrix:
        values = stored.take(self.codes, (E4M3 if self.type == "fp8" else torch.int8,), None, None)
        codes = values.view(torch.uint8) if self.type == "fp8" else values.view(torch.uint8) ^ 128
        (n, k), held = codes.shape, stored.tensors
        suffix = ".weight_scale_inv" if ".weight_scale_inv" in held else ".weight_scale"
        is_one = suffix in held and held[suffix].numel() == 1
        rows, columns = self.block or (n if is_one else 1, k)
        scales = stored.take(suffix, _FLOATS, blocks_of(n, rows), blocks_of(k, columns))
        return _scaled(self.type, codes, scales, rows, columns)

    def stored_codes(self, codes: Tensor, order: Tensor | None) -> Tensor:
        return codes.view(E4M3) if self.type == "fp8" else (codes ^ 128).view(torch.int8)


def _mxfp4(stored: Stored, suffix: str, codes: Tensor) -> Matrix:
    scales = stored.take(suffix, (torch.uint8,), *codes.shape[:-1], _groups(stored, codes, 32))
    stored.require(suffix, scales != 255, "holds a NaN")
    return Matrix("mxfp4", codes, scales)


def _groups(stored: Stored, pairs: Tensor, size: int) -> int:
    if 2 * pairs.shape[-1] % size:
        raise kbit.ArgumentError(f"the rows of {stored.name} do not fill whole groups of {size}")
    return 2 * pairs.shape[-1] // size


class Mxfp4(Layout):
    codes = ".weight_packed"
    others = ".weight_scale", *_OF_ACTIVATIONS

    def read(self, stored: Stored) -> Matrix:
        return _mxfp4(stored, ".weight_scale", stored.take(self.codes, (torch.uint8,), None, None))


class Mxfp4Stack(Layout):
    """gpt-oss's experts."""

    codes = "_blocks"
    others = ("_scales",)

    def read(self, stored: Stored) -> Matrix:
        blocks = stored.take(self.codes, (torch.uint8,), None, None, None, 16)
        return _mxfp4(stored, "_scales", blocks.flatten(-2))

    def stored_codes(self, codes: Tensor, order: Tensor | None) -> Tensor:
        return codes.unflatten(-1, (-1, 16))


class Nvfp4(Layout):
    def __init__(self, codes: str, factor: str, divides: bool) -> None:
        self.codes, self.factor, self.divides = codes, factor, divides
        self.others = ".weight_scale", factor, *_OF_ACTIVATIONS

    def read(self, stored: Stored) -> Matrix:
        codes = stored.take(self.codes, (torch.uint8,), None, None)
        scales = stored.take(".weight_scale", (E4M3,), len(codes), _groups(stored, codes, 16))
        factor = stored.take(self.factor, _FLOATS, 1).float()
        factor = 1 / factor if self.divides else factor
        stored.require(self.factor, factor.isfinite(), "is zero")
        return Matrix("nvfp4", codes, scales.view(torch.uint8), factors=factor.repeat(len(codes)))


@dataclass
class Gptq(Layout):
    group: int
    codes = ".qweight"
    others = ".qzeros", ".scales", ".g_idx"

    def read(self, stored: Stored) -> Matrix:
        words = stored.take(self.codes, (torch.int32,), None, None)
        codes = _swapped(words.T.contiguous().view(torch.uint8))
        (n, _), groups = codes.shape, _groups(stored, codes, self.group)
        scales = stored.take(".scales", _FLOATS, groups, n).T
        # The offset is of the whole word, so a zero point of 0 has borrowed from its neighbour.
        zeros = stored.take(".qzeros", (torch.int32,), groups, blocks_of(n, 8))
        zeros = _nibbles(zeros + _ONE_IN_EACH_NIBBLE).T
        if (order := self._order(stored, 2 * codes.shape[1])) is not None:
            codes = _pairs(_nibbles(_swapped(codes))[:, order], high_first=True)
        return _scaled("int4", codes, scales, 1, self.group, zeros)._replace(order=order)

    def _order(self, stored: Stored, k: int) -> Any:
        """Act-order scatters the inputs of a group. This puts them side by side."""
        if ".g_idx" not in stored.tensors:
            return None
        groups, order = stored.take(".g_idx", (torch.int32, torch.int64), k).sort(stable=True)
        inputs = torch.arange(k, device=order.device)
        equal = f"does not give each group {self.group} inputs"
        stored.require(".g_idx", groups == inputs // self.group, equal)
        return None if torch.equal(order, inputs) else order

    def stored_codes(self, codes: Tensor, order: Tensor | None) -> Tensor:
        pairs = _swapped(codes)
        if order is not None:
            pairs = _pairs(_nibbles(pairs)[:, order.argsort()], high_first=False)
        return pairs.view(torch.int32).T


@dataclass
class Awq(Layout):
    group: int
    codes = ".qweight"
    others = ".qzeros", ".scales"

    def read(self, stored: Stored) -> Matrix:
        def by_output(words: Tensor) -> Tensor:
            return _nibbles(words).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).T

        words = stored.take(self.codes, (torch.int32,), None, None)
        if len(words) % self.group:
            raise kbit.ArgumentError(
                f"the rows of {stored.name} do not fill whole groups of {self.group}"
            )
        codes, groups = _pairs(by_output(words), high_first=True), len(words) // self.group
        scales = stored.take(".scales", _FLOATS, groups, len(codes)).T
        zeros = by_output(stored.take(".qzeros", (torch.int32,), groups, words.shape[1]))
        return _scaled("int4", codes, scales, 1, self.group, zeros)

    def stored_codes(self, codes: Tensor, order: Tensor | None) -> Tensor:
        outputs = _nibbles(_swapped(codes)).T.unflatten(1, (-1, 8))
        nibbles = outputs[..., [_AWQ_NIBBLES.index(nibble) for nibble in range(8)]]
        return _pairs(nibbles.flatten(1), high_first=False).view(torch.int32)
