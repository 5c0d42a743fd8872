"""The parts of a packed weight, and how they come from the layout that kbit first gave them."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kbit._blockwise import BYTE_TYPES

MIDDLE = 8
"""The zero point of symmetric int4."""
FIRST_BUFFERS = "absmax_bits", "zeros", "factor_bits", "order"


class Matrix(NamedTuple):
    """N rows of K weights, as kbit.Weight4 has them. A stack has a dimension more in each part."""

    type: str
    block_size: int
    codes: Tensor
    """uint8 [N, K] or [N, K / 2]."""
    scales: Tensor
    """[N, blocks]: floats in their stored type, or the bytes of E8M0 or E4M3."""
    zero_points: Tensor | None = None
    """uint8 [N, blocks]"""
    factors: Tensor | None = None
    """f32 [1] or [N]"""
    order: Tensor | None = None
    """int32 [K]: the input that each column multiplies."""

    @property
    def shape(self) -> tuple[int, ...]:
        *rows, row_bytes = self.codes.shape
        return *rows, row_bytes if self.type in BYTE_TYPES else 2 * row_bytes


def bytes_of(tensor: Tensor) -> Tensor:
    """A dense copy. contiguous() would leave any stride on a dimension of length 1."""
    return tensor.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def from_first_layout(type: str, codes: Tensor, parts: Mapping[str, Tensor | None]) -> Matrix:
    """kbit first kept packed weights so, and state dicts and pickles may still.

    int4 had its first value in the high nibble. Scales were f32, and repeated in blocks that
    divide the row.
    """
    bits: Any = parts["absmax_bits"]
    zeros, factors, order = (parts.get(name) for name in FIRST_BUFFERS[1:])
    matrix = Matrix(
        type,
        0,
        codes << 4 | codes >> 4 if type == "int4" else codes,
        bits.view(torch.float32) if bits.dtype is torch.int32 else bits,
        None if zeros is None else (MIDDLE - zeros).to(torch.uint8),
        None if factors is None else factors.view(torch.float32),
        None if order is None else order.int(),
    )
    return matrix._replace(block_size=matrix.shape[-1] // bits.shape[-1])


def fitted(given: Matrix, like: Matrix) -> Matrix | None:
    """With the blocks and types of `like`. None if that would change a value."""
    k = like.shape[-1]
    step, rest = divmod(min(like.block_size, k), min(given.block_size, k))
    if rest or not step:
        return None

    def thinned(part: Any, held: Any, step: int) -> Any:
        if part is None or held is None:
            return part
        kept = part[..., ::step].to(held.dtype).contiguous()
        restored = kept.repeat_interleave(step, -1)[..., : part.shape[-1]]
        return kept if restored.to(part.dtype).equal(part) else None

    rows = given.shape[0] if len(given.shape) == 2 else 1
    result = given._replace(
        scales=thinned(given.scales, like.scales, step),
        zero_points=thinned(given.zero_points, like.zero_points, step),
        factors=thinned(given.factors, like.factors, rows),
    )
    is_whole = all((new is None) == (old is None) for new, old in zip(result, given, strict=True))
    return result if is_whole else None
