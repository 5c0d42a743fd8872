"""A weight from the flat list of parts that an operator takes, and its decoding by PyTorch."""

import dataclasses
from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor

import kbit
from kbit._blockwise import NESTED_BLOCK
from kbit._types import blocks_of

# The types of other libraries' checkpoints, and the field that holds the scales of each.
PACKED_SCALES = {
    "mxfp4": "scale_codes",
    "nvfp4": "scale_codes",
    "int4": "scales",
    "fp8": "scales",
    "int8": "scales",
}


def as_f32(values: Tensor | None) -> Tensor | None:
    if values is None or values.dtype is torch.float32 or not values.is_floating_point():
        return values
    return values.float()


def _leading(scales: Tensor, count: int) -> Tensor:
    """bitsandbytes ignores scales beyond those that it needs, such as a shard's padding."""
    return scales.flatten()[:count] if scales.numel() > count >= 0 else scales


def stored_weight(
    codes: Tensor,
    shape: Sequence[int],
    absmax: Tensor,
    block_size: int,
    type: str,
    scale_codes: Tensor | None = None,
    nested_codebook: Tensor | None = None,
    nested_offset: Tensor | None = None,
    codebook: Tensor | None = None,
    zero_points: Tensor | None = None,
    factors: Tensor | None = None,
) -> kbit.Weight4:
    """A weight from bitsandbytes' parts. With `scale_codes`, `absmax` is the nested one.

    The scales of a packed type come as `absmax`, in their stored type.
    """
    weight = kbit.Weight4(codes=codes, shape=tuple(shape), type=type, block_size=block_size)
    if type in PACKED_SCALES:
        setattr(weight, PACKED_SCALES[type], absmax)
        weight.zero_points, weight.factors = zero_points, factors
        return weight
    weight.codebook = as_f32(codebook)
    blocks = blocks_of(prod(shape), max(block_size, 1))
    if scale_codes is None:
        weight.absmax = as_f32(_leading(absmax, blocks))
    elif nested_offset is None:
        raise kbit.ArgumentError("nested scales need their offset")
    else:
        weight.scale_codes = _leading(scale_codes, blocks)
        weight.nested_absmax = as_f32(_leading(absmax, blocks_of(blocks, NESTED_BLOCK)))
        weight.nested_codebook, weight.nested_offset = (
            as_f32(nested_codebook),
            as_f32(nested_offset),
        )
    return weight


def weight_and_order(*parts: Any) -> tuple[kbit.Weight4, Tensor | None]:
    """The arguments of stored_weight may be followed by the order of the weight's columns."""
    count = stored_weight.__code__.co_argcount
    return stored_weight(*parts[:count]), parts[count] if len(parts) > count else None


def look_up(codes: Tensor, codebook: Tensor, absmax: Tensor, block_size: int) -> Tensor:
    """Flat decoded values by PyTorch's own ops, which need not know the codebook beforehand."""
    values = codebook.flatten()[codes.flatten().int()]
    return values * absmax.flatten().repeat_interleave(block_size)[: values.numel()]


def with_plain_scales(weight: Any) -> kbit.Weight4:
    scales = look_up(weight.scale_codes, weight.nested_codebook, weight.nested_absmax, NESTED_BLOCK)
    plain = {"scale_codes": None, "nested_absmax": None, "nested_codebook": None}
    absmax = scales + weight.nested_offset
    return dataclasses.replace(weight, absmax=absmax, nested_offset=0.0, **plain)  # type: ignore[no-any-return]


def decode_by_look_up(weight: Any, dtype: torch.dtype) -> Tensor:
    """For a weight with its own codebook."""
    if weight.scale_codes is not None:
        weight = with_plain_scales(weight)
    pairs = weight.codes.detach().flatten().view(torch.uint8)
    codes = torch.stack([pairs >> 4, pairs & 15], 1).flatten()[: prod(weight.shape)]
    values = look_up(codes, weight.codebook, weight.absmax, weight.block_size)
    return values.view(weight.shape).to(dtype)
