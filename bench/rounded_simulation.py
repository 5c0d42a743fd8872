"""What a GPU does to each operand under KBIT_EXEC_INT8_ACTIVATIONS, and some alternatives."""

from dataclasses import dataclass
from functools import cache

import torch


@cache
def rotation(size: int, device: torch.device) -> torch.Tensor:
    """Sylvester's Hadamard matrix. Each row is negated for every pair of set bits in its index."""
    matrix = torch.ones(1, 1)
    while len(matrix) < size:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    signs = torch.tensor([(-1.0) ** (i & i >> 1 & 0x55).bit_count() for i in range(size)])
    return (signs[:, None] * matrix / size**0.5).to(device)


@dataclass(frozen=True)
class Rounding:
    """The defaults are kbit's. Values are rotated in blocks, and `grain` of them share a scale."""

    block: int = 64
    grain: int | None = None  # a whole row
    fp8: bool = False

    def __call__(self, rows: torch.Tensor) -> torch.Tensor:
        """The f32 values whose product is that of the codes."""
        matrix = rotation(self.block, rows.device)
        padding = -rows.shape[-1] % max(self.block, self.grain or 1)
        padded = torch.nn.functional.pad(rows.float(), (0, padding))
        rotated = padded.reshape(-1, self.block) @ matrix
        parts = rotated.view(-1, self.grain or padded.shape[-1])
        scales = parts.abs().amax(-1, keepdim=True).clamp_min(2**-100) / (448 if self.fp8 else 127)
        parts = parts / scales
        codes = parts.to(torch.float8_e4m3fn).float() if self.fp8 else parts.round()
        return (codes * scales).view(padded.shape)
