"""Joins matrices that were quantized apart into one weight, and splits a weight, without loss."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import gcd, prod
from typing import Any

import torch
from torch import Tensor, nn

import kbit
from kbit._blockwise import BLOCK_SIZES4, NESTED_BLOCK
from kbit._types import Shape, blocks_of
from kbit.torch._expert_weight import ExpertWeight4, quantize_finite
from kbit.torch._stored import stored_weight
from kbit.transformers._moe.modules import plain_scales

_SCALES = ("absmax_bits", "scale_codes", "offset_bits")


def can_join(pieces: Sequence[object]) -> bool:
    weights = [piece for piece in pieces if isinstance(piece, kbit.Weight4)]
    return (
        len(weights) == len(pieces)
        and len({(weight.type, weight.block_size, weight.shape) for weight in weights}) == 1
        and prod(weights[0].shape) % weights[0].block_size == 0
    )


class JoinedWeight4(ExpertWeight4):
    """Holds its parts as a Linear4bit does, so that other libraries treat it alike.

    The codes are a frozen Params4bit, which FSDP can shard and peft never casts. The scales are
    not buffers, which DDP would broadcast at every step; they follow the codes' device.
    """

    def __init__(
        self, pieces: Sequence[Any], count: int, device: torch.device, storage: torch.dtype
    ) -> None:
        from bitsandbytes.nn import Params4bit

        nn.Module.__init__(self)
        first = pieces[0]
        self.shape = count, first.shape[0] * len(pieces) // count, first.shape[1]
        self.type4, self.block_size, self.pieces = first.type, first.block_size, len(pieces)
        self.source_dtype: str = first.dtype
        codes = torch.cat([piece.codes for piece in pieces]).to(device).view(storage)[:, None]
        options = {"blocksize": self.block_size, "quant_type": self.type4}
        self.codes = Params4bit(codes, quant_storage=storage, bnb_quantized=True, **options)
        self._join_scales(pieces, device)

    def _join_scales(self, pieces: Sequence[Any], device: torch.device) -> None:
        self.scale_codes = self.offset_bits = None
        self.nested_apart: list[Tensor] = []
        """Nested scales that the kernels cannot take, kept on the host for saving."""
        if all(piece.absmax is None and piece.nested_codebook is None for piece in pieces):
            names = "nested_absmax", "scale_codes", "nested_offset"
            nested = [torch.stack([getattr(piece, name) for piece in pieces]) for name in names]
            absmax, scale_codes, offsets = nested
            if scale_codes.shape[1] % NESTED_BLOCK == 0:
                self.absmax_bits = absmax.flatten().view(torch.int32).to(device)
                self.scale_codes = scale_codes.flatten().to(device)
                offsets = offsets.repeat_interleave(absmax.shape[1])
                self.offset_bits = offsets.view(torch.int32).to(device)
                return
            self.nested_apart = [part.cpu() for part in nested]
        absmax = torch.cat([plain_scales(piece) for piece in pieces])
        self.absmax_bits = absmax.view(torch.int32).to(device)

    def _held(self) -> dict[str, Tensor]:
        return {name: scales for name in _SCALES if (scales := getattr(self, name)) is not None}

    def _scales(self, device: torch.device) -> tuple[Any, ...]:
        if self.absmax_bits.device != device and device.type != "meta":
            for name, scales in self._held().items():
                setattr(self, name, scales.to(device))
        return super()._scales(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "JoinedWeight4":
        super()._apply(fn, recurse)
        self._scales(self.codes.device)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: scales for name, scales in self._held().items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        """Takes scales in any layout, and so a state dict from quantize_experts too."""
        *_, missing_keys, _, errors = arguments
        given = [state_dict.pop(prefix + name, None) for name in _SCALES]
        blocks = prod(self.shape) // self.block_size
        nested = blocks_of(blocks, NESTED_BLOCK)
        layouts = (blocks, None, None), (nested, blocks, 1), (nested, blocks, nested)
        if given[0] is None:
            missing_keys.append(prefix + _SCALES[0])
        elif tuple(None if part is None else part.numel() for part in given) not in layouts:
            errors.append(f"the scales of {prefix}codes do not fit {self.extra_repr()}")
        else:
            for name, part in zip(_SCALES, given, strict=True):
                self._take_scales(name, part)
        if (codes := state_dict.get(prefix + "codes")) is not None and codes.dim() == 1:
            state_dict[prefix + "codes"] = codes.view(self.codes.dtype)[:, None]
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _take_scales(self, name: str, given: Tensor | None) -> None:
        held = getattr(self, name)
        if given is None or held is None or held.shape != given.shape:
            held = None if given is None else given.to(self.absmax_bits.device, copy=True)
            setattr(self, name, held)
        elif not torch.equal(held, given.to(held.device)):
            # In place, since a captured graph may hold the address.
            held.copy_(given)
        else:
            return
        if given is not None:
            self.nested_apart = []

    def _requantize(self, name: str, dense: Tensor) -> None:
        nested = self.scale_codes is not None or bool(self.nested_apart)
        matrices = dense.reshape(self.pieces, -1, dense.shape[-1])
        pieces = [quantize_finite(name, m, self.type4, self.block_size, nested) for m in matrices]
        codes = torch.cat([piece.codes for piece in pieces])
        self.codes.data = codes.view(self.codes.dtype)[:, None]
        self._join_scales(pieces, codes.device)


def split(name: str, weight: ExpertWeight4, codes: Tensor, shape: Shape) -> Iterator[kbit.Weight4]:
    """Matrices of that shape, on the host. A cut inside a nested block makes scales plain."""
    size, count = prod(shape), prod(weight.shape) // prod(shape)
    block_size = gcd(size, weight.block_size)
    if block_size not in BLOCK_SIZES4:
        raise kbit.ArgumentError(
            f"{name} cannot be saved: its experts of {list(shape)} do not fill whole blocks"
        )
    if codes.numel() * codes.element_size() * 2 != size * count:
        raise kbit.ArgumentError(f"{name} is sharded; gather the whole model before saving it")
    parts: Any = [p.cpu() if isinstance(p, Tensor) else p for p in weight._parts(weight.codes)[1:]]
    whole: Any = stored_weight(codes, *parts)
    nested = weight.nested_apart if getattr(weight, "pieces", None) == count else None
    if whole.absmax is None and size % (weight.block_size * NESTED_BLOCK) == 0:
        offsets = whole.nested_offset.expand(whole.nested_absmax.shape).reshape(count, -1)[:, 0]
        nested = whole.nested_absmax.view(count, -1), whole.scale_codes.view(count, -1), offsets
    if nested:
        scales = [
            {"nested_absmax": absmax, "scale_codes": scale_codes, "nested_offset": offset}
            for absmax, scale_codes, offset in zip(*nested, strict=True)
        ]
    else:
        if whole.absmax is None and whole.nested_offset.dim():
            whole.nested_offset = whole.nested_offset.repeat_interleave(NESTED_BLOCK)
        absmax = plain_scales(whole).repeat_interleave(weight.block_size // block_size)
        scales = [{"absmax": row} for row in absmax[: count * size // block_size].view(count, -1)]
    layout = kbit.Weight4(codes=None, shape=shape, type=weight.type4, block_size=block_size)
    rows = codes.detach().cpu().flatten().view(torch.uint8).view(count, -1)
    for row, its_scales in zip(rows, scales, strict=True):
        yield replace(layout, codes=row, **its_scales)
