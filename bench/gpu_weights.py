"""Random 4-bit weights with nested scales, in kbit's form and in bitsandbytes'."""

from functools import cache
from typing import Any

import torch
from binding import Device, Op, struct
from bitsandbytes import functional as bnb_functional
from gpu_timing import copies

BLOCK = 64
NESTED_BLOCK = 256
TYPES = {"nf4": 1, "fp4": 2}


def empty(count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(count, dtype=dtype, device="cuda")


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(*shape, dtype=dtype, device="cuda")


def require_close(what: str, got: torch.Tensor, want: torch.Tensor, bound: float = 1e-2) -> None:
    error = float((got.float() - want.float()).norm() / want.float().norm())
    if not error <= bound:
        raise SystemExit(f"{what}: kbit differs from the peer by {error:.3g}")


@cache
def nested_values() -> torch.Tensor:
    values: torch.Tensor = bnb_functional.create_dynamic_map().cuda()
    return values


class Weight4:
    def __init__(
        self, device: Device, dense: torch.Tensor, kind: str = "nf4", block: int = BLOCK
    ) -> None:
        count = dense.numel()
        self.kind, self.block = kind, block
        self.shape = dense.shape
        self.dtype = dense.dtype
        self.codes = empty(count // 2, torch.uint8)
        self.scale_codes = empty(count // block, torch.uint8)
        self.nested_absmax = empty(-(-count // block // NESTED_BLOCK), torch.float32)
        self.offset = empty(1, torch.float32)
        self.quantize(device, dense)()
        self.kbit = struct("weight4", nested_offset=self.offset.item(), **self.fields())
        self.values = bnb_functional.get_4bit_type(kind, device="cuda")
        self.nested_values = nested_values()
        self.bnb = self.bnb_part(self.shape, 0)

    def fields(self) -> dict[str, Any]:
        return {
            "type": TYPES[self.kind],
            "block_size": self.block,
            "codes": self.codes,
            "scale_codes": self.scale_codes,
            "nested_absmax": self.nested_absmax,
        }

    def joined(self) -> Any:
        """The same weights with an offset for each nested block, as loaded experts have."""
        offsets = self.offset.expand_as(self.nested_absmax).contiguous()
        return struct("weight4", nested_offsets=offsets, **self.fields())

    def quantize(self, device: Device, dense: torch.Tensor) -> Op:
        args = {"dtype": dense.dtype, "count": dense.numel(), "input": dense}
        return device.op("quantize4", nested_offset=self.offset, **args, **self.fields())

    def bnb_part(self, shape: torch.Size, index: int) -> tuple[torch.Tensor, Any]:
        """The codes and state of the index-th matrix of that shape."""

        def part(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.view(self.shape.numel() // shape.numel(), -1)[index]

        nested = bnb_functional.QuantState(
            part(self.nested_absmax),
            code=self.nested_values,
            blocksize=NESTED_BLOCK,
            dtype=torch.float32,
        )
        state = bnb_functional.QuantState(
            part(self.scale_codes),
            shape=shape,
            code=self.values,
            blocksize=self.block,
            quant_type=self.kind,
            dtype=self.dtype,
            offset=self.offset[0],
            state2=nested,
        )
        return part(self.codes).view(-1, 1), state


def rotation(
    device: Device,
    *shape: int,
    dtype: torch.dtype = torch.bfloat16,
    kind: str = "nf4",
    block: int = BLOCK,
) -> list[Weight4]:
    count = copies(torch.Size(shape).numel() // 2)
    return [Weight4(device, normal(*shape, dtype=dtype) * 0.02, kind, block) for _ in range(count)]
