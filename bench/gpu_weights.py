"""Random NF4 weights with nested scales, in kbit's form and in bitsandbytes'."""

from typing import Any

import torch
from binding import NF4, Device, Op, struct
from bitsandbytes import functional as bnb_functional
from gpu_timing import copies

BLOCK = 64
NESTED_BLOCK = 256


def empty(count: int, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(count, dtype=dtype, device="cuda")


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(*shape, dtype=dtype, device="cuda")


class Weight4:
    def __init__(self, device: Device, dense: torch.Tensor) -> None:
        count = dense.numel()
        self.shape = dense.shape
        self.dtype = dense.dtype
        self.codes = empty(count // 2, torch.uint8)
        self.scale_codes = empty(count // BLOCK, torch.uint8)
        self.nested_absmax = empty(-(-count // BLOCK // NESTED_BLOCK), torch.float32)
        self.offset = empty(1, torch.float32)
        self.quantize(device, dense)()
        self.kbit = struct("weight4", nested_offset=self.offset.item(), **self.fields())
        self.values = bnb_functional.get_4bit_type("nf4", device="cuda")
        self.nested_values = bnb_functional.create_dynamic_map().cuda()
        self.bnb = self.bnb_part(self.shape, 0)

    def fields(self) -> dict[str, Any]:
        return {
            "type": NF4,
            "block_size": BLOCK,
            "codes": self.codes,
            "scale_codes": self.scale_codes,
            "nested_absmax": self.nested_absmax,
        }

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
            blocksize=BLOCK,
            quant_type="nf4",
            dtype=self.dtype,
            offset=self.offset[0],
            state2=nested,
        )
        return part(self.codes).view(-1, 1), state


def rotation(device: Device, *shape: int, dtype: torch.dtype = torch.bfloat16) -> list[Weight4]:
    count = copies(torch.Size(shape).numel() // 2)
    return [Weight4(device, normal(*shape, dtype=dtype) * 0.02) for _ in range(count)]
