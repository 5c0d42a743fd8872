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
    decay: float = 0.0
    """For a mean, what a gradient of 0 multiplies it by."""

    def read(self, span: slice, where: torch.device) -> Tensor:
        values = self.values[span].to(where)
        if self.absmax is None:
            return values
        decoded: Tensor = torch.ops.bitsandbytes.dequantize_blockwise(
            values, self.absmax[_blocks(span)], self.codebook, STATE_BLOCK, torch.float32
        )
        return decoded

    def write(self, span: slice, values: Tensor) -> None:
        """Codes them as the kernels do, by the rules in docs/formats.md."""
        if self.absmax is None or self.codebook is None:
            self.values[span] = values
            return
        blocks = torch.nn.functional.pad(values, (0, -len(values) % STATE_BLOCK))
        blocks = blocks.view(-1, STATE_BLOCK)
        absmax = blocks.abs().amax(1)
        if self.decay:
            old = self.absmax[_blocks(span)]
            idle = absmax == self.decay * (-self.codebook.min() * old)
            absmax = torch.where(idle, absmax.maximum(self.decay * old), absmax)
        # A positive square and a negative mean grow to the smallest code of their sign.
        sign = 1 if self.squares else -1
        sizes = sign * self.codebook
        smallest = sizes.masked_fill(sizes <= 0, math.inf).min().nan_to_num(posinf=0).clamp(max=1)
        kept = (sign * blocks).sign_().clamp_(min=0).mul_(smallest * absmax[:, None])
        blocks = blocks.abs().maximum(kept).copysign_(blocks)
        if self.decay:
            # The operator finds its own absmax, so each block gets a second half that holds ours.
            blocks = torch.cat([blocks, absmax[:, None].expand_as(blocks)], 1)
        codes, _ = torch.ops.bitsandbytes.quantize_blockwise(blocks, self.codebook, blocks.shape[1])
        self.values[span] = codes.view_as(blocks)[:, :STATE_BLOCK].flatten()[: len(values)]
        self.absmax[_blocks(span)] = absmax


def _blocks(span: slice) -> slice:
    return slice(span.start // STATE_BLOCK, blocks_of(span.stop, STATE_BLOCK))
