"""Random weights in the packed formats, for cpu.py."""

from collections.abc import Callable
from functools import partial

import torch
from binding import struct

MXFP4, INT4, NVFP4, FP8, INT8 = range(3, 8)
E4M3_LARGEST = 448


def random_bytes(count: int, low: int = 0, high: int = 256) -> torch.Tensor:
    return torch.randint(low, high, (count // 16,), dtype=torch.uint8).repeat(16)


def mxfp4(n: int, k: int) -> object:
    parts = {"codes": random_bytes(n * k // 2), "scale_codes": random_bytes(n * k // 32, 118, 124)}
    return struct("weight4", type=MXFP4, block_size=32, **parts)


def nvfp4(n: int, k: int) -> object:
    parts = {"codes": random_bytes(n * k // 2), "scale_codes": random_bytes(n * k // 16, 96, 127)}
    factors = torch.tensor([1e-4])
    return struct("weight4", type=NVFP4, block_size=16, row_length=k, factors=factors, **parts)


def with_float_scales(n: int, k: int, kind: int, group: int = 0, zeros: bool = False) -> object:
    """Without a group, each row has one scale."""
    blocks = n * k // (group or k)
    codes = random_bytes(n * k // 2 if kind == INT4 else n * k)
    if kind == FP8:
        values = torch.randn(n * k // 16).mul(E4M3_LARGEST / 8)
        codes = values.to(torch.float8_e4m3fn).view(torch.uint8).repeat(16)
    return struct(
        "weight4",
        type=kind,
        block_size=group or k,
        row_length=k,
        codes=codes,
        scales=(torch.rand(blocks) / 100).bfloat16(),
        scale_dtype=torch.bfloat16,
        zero_points=random_bytes(blocks, 0, 16) if zeros else None,
    )


FORMATS: dict[str, Callable[[int, int], object]] = {
    "MXFP4": mxfp4,
    **{
        f"int4 {name}{suffix}": partial(with_float_scales, kind=INT4, group=group, zeros=zeros)
        for name, group in (("g32", 32), ("g128", 128), ("channel", 0))
        for suffix, zeros in (("", False), (" zeros", True))
    },
    "NVFP4": nvfp4,
    "FP8 g128": partial(with_float_scales, kind=FP8, group=128),
    "INT8 channel": partial(with_float_scales, kind=INT8),
}
