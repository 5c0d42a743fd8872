"""Products with packed weights that no fused kernel takes: each matrix is decoded first."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor

import kbit
from kbit._types import blocks_of
from kbit.torch._product4 import stored_weight

LEAST_BLOCK = 32
_E8M0_ONE = 127
# Of codes.
_CPU_PANEL_BYTES = 1 << 19


def holds_nibbles(type: str) -> bool:
    return type in ("int4", "mxfp4", "nvfp4")


@functools.cache
def _byte_values(type: str) -> tuple[float, ...]:
    """A codebook must be finite, so loading refuses the codes that stand for NaN."""
    codes = torch.arange(256, device="cpu")
    if type == "int8":
        return tuple((codes - 128.0).tolist())
    return tuple(codes.byte().view(torch.float8_e4m3fn).float().nan_to_num().tolist())


def _unscaled(type: str, codes: Tensor, shape: tuple[int, int]) -> kbit.Weight4:
    blocks = blocks_of(shape[0] * shape[1], LEAST_BLOCK)
    if type == "int4":
        return stored_weight(codes, shape, codes.new_ones(blocks).float(), LEAST_BLOCK, type)
    return stored_weight(codes, shape, codes.new_full((blocks,), _E8M0_ONE), LEAST_BLOCK, "mxfp4")


def decode(
    dtype: torch.dtype,
    type: str,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    order: Tensor | None,
    factors: Tensor | None,
) -> Tensor:
    """One matrix. PackedWeight describes the parts."""
    n, groups = scales.shape
    k = codes.shape[1] * (2 if holds_nibbles(type) else 1)
    block = k // groups
    dense: Tensor
    if not holds_nibbles(type):
        return kbit.dequantize8(codes, scales, block, _byte_values(type), dtype)
    if block >= LEAST_BLOCK:
        dense = kbit.dequantize4(stored_weight(codes, (n, k), scales, block, type), dtype)
    else:
        if factors is not None:
            scales = kbit.dequantize8(scales, factors, groups, _byte_values("fp8"))
        dense = kbit.dequantize4(_unscaled(type, codes, (n, k)), dtype)
        dense.view(n, groups, block).mul_(scales[..., None])
    if zeros is not None:
        dense.view(n, groups, block).addcmul_(zeros[..., None], scales[..., None])
    return dense if order is None else torch.empty_like(dense).index_copy_(1, order, dense)


def of_expert(expert: int, parts: tuple[Tensor | None, ...]) -> list[Any]:
    return [None if part is None else part[expert] for part in parts]


def _multiply(x: Tensor, y: Tensor, backward: bool, type: str, *parts: Any) -> None:
    """`out=` keeps autocast from changing the type."""
    if not x.is_cpu:
        dense = decode(x.dtype, type, *parts)
        torch.mm(x, dense if backward else dense.T, out=y)
        return
    # A CPU takes panels that stay in its cache, and in f32, as few have fast 16-bit products.
    codes, scales, zeros, order, factors = parts
    x, sums = x.float(), y.float()
    height = max(1, _CPU_PANEL_BYTES // codes.shape[1])
    for start in range(0, len(codes), height):
        rows = slice(start, start + height)
        cut = [None if part is None else part[rows] for part in (zeros, factors)]
        panel = decode(x.dtype, type, codes[rows], scales[rows], cut[0], order, cut[1])
        if backward:
            sums.addmm_(x[:, rows], panel)
        else:
            torch.mm(x, panel.T, out=sums[:, rows])
    y.copy_(sums)


@torch.library.custom_op(
    "kbit::_decoded_product",
    mutates_args=(),
    schema="(Tensor x, Tensor? offsets, bool backward, str type, Tensor codes, Tensor scales, "
    "Tensor? zeros, Tensor? order, Tensor? factors) -> Tensor",
    # With offsets it waits for the device.
    **({"tags": [torch.Tag.cudagraph_unsafe]} if hasattr(torch.Tag, "cudagraph_unsafe") else {}),
)
def decoded_product(
    x: Tensor, offsets: Tensor | None, backward: bool, type: str, *parts: Any
) -> Tensor:
    """An operator, so that neither autograd nor a compiler keeps the decoded weights."""
    result = _result_of(x, offsets, backward, type, *parts).zero_()
    rows, y = x.detach().reshape(-1, x.shape[-1]), result.view(-1, result.shape[-1])
    if offsets is None:
        _multiply(rows, y, backward, type, *parts)
        return result
    for expert, (start, end) in enumerate(itertools.pairwise(offsets.tolist())):
        if start < end:
            _multiply(rows[start:end], y[start:end], backward, type, *of_expert(expert, parts))
    return result


def _result_of(x: Tensor, offsets: Any, backward: bool, type: str, *parts: Any) -> Tensor:
    n, row_bytes = parts[0].shape[-2:]
    k = row_bytes * (2 if holds_nibbles(type) else 1)
    return x.new_empty((*x.shape[:-1], k if backward else n))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.offsets, ctx.is_backward, *ctx.weight = inputs


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    dx = decoded_product(dy, ctx.offsets, not ctx.is_backward, *ctx.weight)
    return dx, *(None for _ in ctx.needs_input_grad[1:])


decoded_product.register_fake(_result_of)
decoded_product.register_autograd(_differentiate, setup_context=_save)
