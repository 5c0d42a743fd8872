"""Each format's tensors as a Matrix, and a Matrix as that format stores it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

import kbit
from kbit._types import blocks_of
from kbit.torch._packed_matrix import MIDDLE, Matrix, bytes_of
from kbit.transformers._moe.modules import missing, wrong_shape

ANY_LINEAR = "Linear"
E4M3 = torch.float8_e4m3fn
_FLOATS = torch.float32, torch.float16, torch.bfloat16
# Older releases of PyTorch lack it.
_E8M0 = (torch.float8_e8m0fnu,) if hasattr(torch, "float8_e8m0fnu") else ()
# The nibble that holds each of eight outputs in a word of AWQ.
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]
ONE_IN_EACH_NIBBLE = 0x11111111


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
        if shape[0] == tensor.numel() and set(shape[1:]) <= {1}:
            tensor = tensor.reshape(shape)
        lengths = zip(tensor.shape, shape, strict=False)
        if tensor.dim() != len(shape) or not all(n and want in (n, None) for n, want in lengths):
            needed = [want or "any" for want in shape]
            raise wrong_shape(self.name + suffix, tensor.shape, needed)
        if tensor.dtype in _E8M0:
            tensor = tensor.bfloat16()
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
    pairs = bytes_of(words)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


def _pairs(nibbles: Tensor) -> Tensor:
    return (nibbles[..., 1::2] << 4 | nibbles[..., ::2]).contiguous()


def _filled(pairs: Tensor) -> Tensor:
    """Bytes as words. A short last word is filled with zeros."""
    return bytes_of(torch.nn.functional.pad(pairs, (0, -pairs.shape[-1] % 4))).view(torch.int32)


def _words(nibbles: Tensor) -> Tensor:
    """The inverse of _nibbles."""
    return _filled(_pairs(torch.nn.functional.pad(nibbles, (0, nibbles.shape[-1] % 2))))


def _order(stored: Stored, suffix: str, k: int, group: int) -> Tensor | None:
    """Act-order scatters the inputs of a group. This order puts them side by side."""
    if suffix not in stored.tensors:
        return None
    groups, order = stored.take(suffix, (torch.int32, torch.int64), k).sort(stable=True)
    if suffix == ".weight_g_idx" and (groups == -1).all():
        return None
    inputs = torch.arange(k, device=order.device)
    stored.require(suffix, groups == inputs // group, f"does not give each group {group} inputs")
    return None if torch.equal(order, inputs) else order.int()


def _group_of_each_input(matrix: Matrix) -> Tensor:
    groups = torch.arange(matrix.shape[1], device=matrix.scales.device) // matrix.block_size
    return groups if matrix.order is None else groups[matrix.order.argsort()]


def _int4(
    group: int, codes: Tensor, scales: Tensor, zeros: Tensor | None, order: Tensor | None = None
) -> Matrix:
    if order is not None:
        codes = _pairs(_nibbles(codes)[:, order])
    if zeros is not None:
        zeros = zeros[: len(codes)].contiguous()
        zeros = zeros if (zeros != MIDDLE).any() else None
    return Matrix("int4", group, codes, scales.contiguous(), zeros, order=order)


def _unsorted_codes(matrix: Matrix) -> Tensor:
    if matrix.order is None:
        return matrix.codes
    if matrix.type == "int8":
        return matrix.codes[:, matrix.order.argsort()]
    return _pairs(_nibbles(matrix.codes)[:, matrix.order.argsort()])


def _zero_points(matrix: Matrix) -> Tensor:
    if matrix.zero_points is None:
        return torch.full_like(matrix.scales, MIDDLE, dtype=torch.uint8)
    return matrix.zero_points


class Layout:
    codes: str
    """The suffix of the codes."""
    others: tuple[str, ...]
    """Those of the tensors that may stand beside them."""
    bits = 4
    is_stack = False
    """Whether one module holds a projection of all of a layer's experts."""

    def read(self, stored: Stored) -> Matrix:
        raise NotImplementedError

    def stored_codes(self, matrix: Matrix) -> Tensor:
        return matrix.codes

    def stored_others(self, matrix: Matrix) -> dict[str, Tensor]:
        """Those that grow with the matrix, in any type and shape that holds their values."""
        raise NotImplementedError


class Scheme:
    """The layout of each module of a checkpoint."""

    def __init__(self, by_target: Mapping[str, Layout]) -> None:
        """As in compressed-tensors, a target is a module's name, a "re:" pattern or a class."""
        self.by_target = dict(sorted(by_target.items()))

    def suffixes(self) -> set[str]:
        return {end for it in self.by_target.values() for end in (it.codes, *it.others)}

    def layout_of(self, name: str) -> Layout:
        patterns = (it for it in self.by_target if it[:3] == "re:" and re.match(it[3:], name))
        target = name if name in self.by_target else next(patterns, ANY_LINEAR)
        if target not in self.by_target:
            raise kbit.ArgumentError(f"{name} is packed, but none of the config_groups targets it")
        return self.by_target[target]


_OF_ACTIVATIONS = ".input_scale", ".input_zero_point", ".input_global_scale", ".activation_scale"
SHORT_SCALE = ".scale"
"""DeepSeek's name for FP8's scales. Dense modules may have it too."""
_BYTE_SCALES = ".weight_scale_inv", ".weight_scale", SHORT_SCALE


@dataclass
class PackedIntegers(Layout):
    """compressed-tensors' pack-quantized."""

    bits: int = field()
    group: int | None
    """None is a whole row."""
    is_symmetric: bool
    has_one_scale: bool = False
    codes = ".weight_packed"

    def __post_init__(self) -> None:
        zeros = () if self.is_symmetric else (".weight_zero_point",)
        self.others = ".weight_scale", ".weight_shape", ".weight_g_idx", *zeros, *_OF_ACTIVATIONS

    def _unpadded(self, stored: Stored) -> tuple[Tensor, int]:
        """The codes, and the length of a row, which need not fill its last word."""
        words = stored.take(self.codes, (torch.int32,), None, None)
        n, k = stored.take(".weight_shape", (torch.int64, torch.int32), 2).tolist()
        if (n, blocks_of(k * self.bits, 32)) != words.shape:
            raise kbit.ArgumentError(
                f"{stored.name}.weight_shape is {[n, k]}, which does not fit {list(words.shape)}"
            )
        if k * self.bits % 8:
            raise kbit.UnsupportedError(f"{stored.name} has an odd number of inputs")
        return words.view(torch.uint8)[:, : k * self.bits // 8].contiguous(), k

    def read(self, stored: Stored) -> Matrix:
        codes, k = self._unpadded(stored)
        n, group, zeros = len(codes), self.group or k, None
        rows, groups = 1 if self.has_one_scale else n, blocks_of(k, group)
        scales = stored.take(".weight_scale", _FLOATS, rows, groups).expand(n, groups)
        if not self.is_symmetric:
            shape_of_zeros = blocks_of(n, 8), groups
            zeros = _nibbles(stored.take(".weight_zero_point", (torch.int32,), *shape_of_zeros).T).T
        order = _order(stored, ".weight_g_idx", k, group)
        if self.bits == 4:
            return _int4(group, codes, scales, zeros, order)
        return Matrix(
            "int8", group, codes if order is None else codes[:, order], scales, order=order
        )

    def stored_codes(self, matrix: Matrix) -> Tensor:
        return _filled(_unsorted_codes(matrix))

    def stored_others(self, matrix: Matrix) -> dict[str, Tensor]:
        others = {".weight_scale": matrix.scales, ".weight_g_idx": _group_of_each_input(matrix)}
        if not self.is_symmetric:
            others[".weight_zero_point"] = _words(_zero_points(matrix).T).T
        return others


@dataclass
class Bytes(Layout):
    type: str
    """fp8, or int8 in two's complement."""
    block: tuple[int, int] | None
    """None: one scale for each row, or for the matrix."""
    codes = ".weight"
    others = *_BYTE_SCALES, *_OF_ACTIVATIONS
    bits = 8

    def read(self, stored: Stored) -> Matrix:
        values = stored.take(self.codes, (E4M3 if self.type == "fp8" else torch.int8,), None, None)
        codes = values.view(torch.uint8) if self.type == "fp8" else values.view(torch.uint8) ^ 128
        (n, k), held = codes.shape, stored.tensors
        suffix = next((end for end in _BYTE_SCALES if end in held), ".weight_scale")
        is_one = suffix in held and held[suffix].numel() == 1
        rows, columns = self.block or (n if is_one else 1, k)
        scales = stored.take(suffix, _FLOATS + _E8M0, blocks_of(n, rows), blocks_of(k, columns))
        return Matrix(
            self.type, columns, codes, scales[torch.arange(n, device=codes.device) // rows]
        )

    def stored_codes(self, matrix: Matrix) -> Tensor:
        codes = matrix.codes
        return codes.view(E4M3) if self.type == "fp8" else (codes ^ 128).view(torch.int8)

    def stored_others(self, matrix: Matrix) -> dict[str, Tensor]:
        scales = matrix.scales[:: self.block[0] if self.block else 1]
        return dict.fromkeys(_BYTE_SCALES, scales)


@dataclass
class Fp8Stack(Layout):
    block: tuple[int, int] | None
    """Of the stored matrices. None: one scale for each."""
    is_transposed: bool = field(default=False, compare=False)
    codes = ""
    others = "_scale_inv", "_activation_scale"
    bits = 8
    is_stack = True

    def _turned(self, stack: Tensor) -> Tensor:
        return stack.mT if self.is_transposed else stack

    def read(self, stored: Stored) -> Matrix:
        codes = stored.take(self.codes, (E4M3,), None, None, None).view(torch.uint8)
        count, *sides = codes.shape
        block = self.block or sides
        scales = stored.take("_scale_inv", _FLOATS + _E8M0, count, *map(blocks_of, sides, block))
        rows, columns = block[::-1] if self.is_transposed else block
        codes, scales = self._turned(codes).contiguous(), self._turned(scales)
        of_each_row = torch.arange(codes.shape[1], device=codes.device) // rows
        return Matrix("fp8", columns, codes, scales[:, of_each_row].contiguous())

    def stored_codes(self, matrix: Matrix) -> Tensor:
        return self._turned(matrix.codes).view(E4M3)

    def stored_others(self, matrix: Matrix) -> dict[str, Tensor]:
        rows = self.block[self.is_transposed] if self.block else matrix.shape[1]
        return {"_scale_inv": self._turned(matrix.scales[:, ::rows])}


def _mxfp4(stored: Stored, suffix: str, codes: Tensor) -> Matrix:
    scales = stored.take(suffix, (torch.uint8,), *codes.shape[:-1], _groups(stored, codes, 32))
    stored.require(suffix, scales != 255, "holds a NaN")
    return Matrix("mxfp4", 32, codes, scales)


def _groups(stored: Stored, pairs: Tensor, size: int) -> int:
    if 2 * pairs.shape[-1] % size:
        raise kbit.ArgumentError(f"the rows of {stored.name} do not fill whole groups of {size}")
    return 2 * pairs.shape[-1] // size


@dataclass
class Mxfp4(Layout):
    codes = ".weight_packed"
    others = ".weight_scale", *_OF_ACTIVATIONS

    def read(self, stored: Stored) -> Matrix:
        return _mxfp4(stored, ".weight_scale", stored.take(self.codes, (torch.uint8,), None, None))

    def stored_others(self, matrix: Matrix) -> dict[str, Tensor]:
        return {".weight_scale": matrix.scales}


class Mxfp4Stack(Layout):
    """gpt-oss's experts."""

    codes = "_blocks"
    others = ("_scales",)
    is_stack = True

    def read(self, stored: Stored) -> Matrix:
        blocks = stored.take(self.codes, (torch.uint8,), None, None, None, 16)
        return _mxfp4(stored, "_scales", blocks.flatten(-2))

    def stored_codes(self, matrix: Matrix) -> Tensor:
        return matrix.codes.unflatten(-1, (-1, 16))

    def stored_others(self, matrix: Matrix) -> dict[str, Tensor]:
        return {"_scales": matrix.scales}


@dataclass
class Nvfp4(Layout):
    codes: str
    factor: str
    divides: bool

    def __post_init__(self) -> None:
        self.others = ".weight_scale", self.factor, *_OF_ACTIVATIONS

    def read(self, stored: Stored) -> Matrix:
        codes = stored.take(self.codes, (torch.uint8,), None, None)
        scales = stored.take(".weight_scale", (E4M3,), len(codes), _groups(stored, codes, 16))
        factor = stored.take(self.factor, _FLOATS, 1).float()
        factor = 1 / factor if self.divides else factor.clone()
        stored.require(self.factor, factor.isfinite(), "is zero")
        return Matrix("nvfp4", 16, codes, scales.view(torch.uint8), factors=factor)

    def stored_others(self, matrix: Matrix) -> dict[str, Tensor]:
        return {".weight_scale": matrix.scales.view(E4M3)}


@dataclass
class Gptq(Layout):
    group: int | None
    """None is a whole row."""
    zero_offset: int = ONE_IN_EACH_NIBBLE
    """Version 1 takes it from each whole word, so a zero point of 0 borrows from its neighbour."""
    codes = ".qweight"
    others = ".qzeros", ".scales", ".g_idx"

    def read(self, stored: Stored) -> Matrix:
        codes = bytes_of(stored.take(self.codes, (torch.int32,), None, None).T)
        n, k = len(codes), 2 * codes.shape[1]
        group = self.group or k
        scales = stored.take(".scales", _FLOATS, blocks_of(k, group), n).T
        zeros = stored.take(".qzeros", (torch.int32,), blocks_of(k, group), blocks_of(n, 8))
        zeros = _nibbles(zeros + self.zero_offset).T
        return _int4(group, codes, scales, zeros, _order(stored, ".g_idx", k, group))

    def stored_codes(self, matrix: Matrix) -> Tensor:
        return _unsorted_codes(matrix).view(torch.int32).T

    def stored_others(self, matrix: Matrix) -> dict[str, Tensor]:
        return {
            ".scales": matrix.scales.T,
            ".qzeros": _words(_zero_points(matrix).T) - self.zero_offset,
            ".g_idx": _group_of_each_input(matrix),
        }


def _from_awq(words: Tensor) -> Tensor:
    """A row of nibbles for each output."""
    return _nibbles(words).unflatten(1, (-1, 8))[..., _AWQ_NIBBLES].flatten(1).T


def _to_awq(by_output: Tensor) -> Tensor:
    outputs = [_AWQ_NIBBLES.index(nibble) for nibble in range(8)]
    return _words(by_output.T.unflatten(1, (-1, 8))[..., outputs].flatten(1))


@dataclass
class Awq(Layout):
    group: int | None
    """None is a whole row."""
    codes = ".qweight"
    others = ".qzeros", ".scales"

    def read(self, stored: Stored) -> Matrix:
        words = stored.take(self.codes, (torch.int32,), None, None)
        group = self.group or len(words)
        if len(words) % group or group % 2:
            raise kbit.ArgumentError(
                f"the rows of {stored.name} do not fill whole groups of {group + group % 2}"
            )
        codes, groups = _pairs(_from_awq(words)), len(words) // group
        scales = stored.take(".scales", _FLOATS, groups, len(codes)).T
        zeros = _from_awq(stored.take(".qzeros", (torch.int32,), groups, words.shape[1]))
        return _int4(group, codes, scales, zeros)

    def stored_codes(self, matrix: Matrix) -> Tensor:
        return _to_awq(_nibbles(matrix.codes))

    def stored_others(self, matrix: Matrix) -> dict[str, Tensor]:
        return {".scales": matrix.scales.T, ".qzeros": _to_awq(_zero_points(matrix))}
