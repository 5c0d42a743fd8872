"""One average of an optimizer's state, read and written as floats whatever its width."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kbit._optimizer import STATE_BLOCK
from kbit._types import blocks_of


class Slot(NamedTuple):
    """All of its tensors are flat. A span starts at a multiple of STATE_BLOCK."""

    values: Tensor
    absmax: Tensor | None = None
    codebook: Tensor | None = None
    squares: bool = False

    def read(self, span: slice, where: torch.device) -> Tensor:
        values = self.values[span].to(where)
        if self.absmax is None:
            return values
        decoded: Tensor = torch.ops.bitsandbytes.dequantize_blockwise(
            values, self.absmax[_blocks(span)], self.codebook, STATE_BLOCK, torch.float32
        )
        return decoded

    def write(self, span: slice, values: Tensor) -> None:
        if self.absmax is None or self.codebook is None:
            self.values[span] = values
            return
        values = values.float()
        codes, absmax = torch.ops.bitsandbytes.quantize_blockwise(
            values, self.codebook, STATE_BLOCK
        )
        # As in the kernels, a positive square and a negative mean keep their signs.
        sign = 1 if self.squares else -1
        sizes = sign * self.codebook
        nearest = sizes.masked_fill(sizes <= 0, math.inf).argmin().to(torch.uint8)
        lost = (sign * values > 0) & (sizes[codes.int()] <= 0) & (sizes > 0).any()
        self.values[span] = torch.where(lost, nearest, codes)
        self.absmax[_blocks(span)] = absmax


def _blocks(span: slice) -> slice:
    return slice(span.start // STATE_BLOCK, blocks_of(span.stop, STATE_BLOCK))
