"""Differentiable PyTorch operators: the form that torch.compile and dispatch modes can see."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import kbit
from kbit._blockwise import NESTED_BLOCK
from kbit._frameworks.pytorch import place_of

_is_compiling = torch.compiler.is_compiling
_mode_count = torch._C._len_torch_dispatch_stack
_jit_trace = torch._C._get_tracing_state
_is_transforming = torch._C._are_functorch_transforms_active


def needs_dispatcher(x: Tensor) -> bool:
    """Whether something is watching, so that a call must go through an operator."""
    return bool(
        _is_compiling()
        or type(x) is not Tensor
        or _mode_count()
        or _jit_trace()
        or _is_transforming()
    )


def stored_weight(
    codes: Tensor,
    shape: Sequence[int],
    absmax: Tensor,
    block_size: int,
    type: str,
    scale_codes: Tensor | None = None,
    nested_codebook: Tensor | None = None,
    nested_offset: Tensor | None = None,
) -> kbit.Weight4:
    """A weight from bitsandbytes' parts. With `scale_codes`, `absmax` is the nested one."""
    weight = kbit.Weight4(codes=codes, shape=tuple(shape), type=type, block_size=block_size)
    if scale_codes is None:
        weight.absmax = absmax
    elif nested_offset is None:
        raise kbit.ArgumentError("nested scales need their offset")
    else:
        weight.scale_codes, weight.nested_absmax = scale_codes, absmax
        weight.nested_codebook, weight.nested_offset = nested_codebook, nested_offset.float()
    return weight


def _with_plain_scales(weight: kbit.Weight4) -> kbit.Weight4:
    parts: Any = weight
    factors = parts.nested_absmax.repeat_interleave(NESTED_BLOCK)[: parts.scale_codes.numel()]
    absmax = parts.nested_codebook[parts.scale_codes.int()] * factors + parts.nested_offset
    return stored_weight(weight.codes, weight.shape, absmax, weight.block_size, weight.type)


def product4(
    x: Tensor,
    weight: kbit.Weight4,
    bias: Tensor | None = None,
    offsets: Tensor | None = None,
    backward: bool = False,
) -> Tensor:
    try:
        if offsets is None:
            return kbit.matmul4_backward(x, weight) if backward else kbit.matmul4(x, weight, bias)
        if backward:
            return kbit.matmul4_grouped_backward(x, weight, offsets)
        return kbit.matmul4_grouped(x, weight, offsets, bias)
    except kbit.UnsupportedError:
        # A codebook first seen during a capture cannot be read, but the graph can index it.
        if weight.nested_codebook is None or not place_of(x.device).is_capturing():
            raise
    return product4(x, _with_plain_scales(weight), bias, offsets, backward)


@torch.library.custom_op(
    "kbit::matmul4",
    mutates_args=(),
    schema="(Tensor x, Tensor? bias, Tensor? offsets, bool backward, Tensor codes, int[] shape, "
    "Tensor absmax, int block_size, str type, Tensor? scale_codes, Tensor? nested_codebook, "
    "Tensor? nested_offset) -> Tensor",
)
def matmul4(
    x: Tensor, bias: Tensor | None, offsets: Tensor | None, backward: bool, *weight: Any
) -> Tensor:
    """Any of the four products. Only a plain forward one takes a bias."""
    return product4(x, stored_weight(*weight), bias, offsets, backward)


@matmul4.register_fake
def _matmul4_shape(x: Tensor, bias: Any, offsets: Any, backward: bool, *weight: Any) -> Tensor:
    shape = weight[1]
    return x.new_empty((*x.shape[:-1], shape[-1] if backward else shape[-2]))


def bias_gradient(ctx: Any, dy: Tensor) -> Tensor | None:
    """For functions whose second input is the bias."""
    if not ctx.needs_input_grad[1]:
        return None
    return dy.flatten(end_dim=-2).sum(0) if dy.dim() > 1 else dy


def _save_matmul4(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, offsets, ctx.is_backward, codes, ctx.shape, absmax, ctx.block, ctx.type, *nested = inputs
    ctx.save_for_backward(offsets, codes, absmax, *nested)


def _differentiate_matmul4(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    offsets, codes, absmax, *nested = ctx.saved_tensors
    weight = (codes, ctx.shape, absmax, ctx.block, ctx.type, *nested)
    dx = None
    if ctx.needs_input_grad[0]:
        dx = torch.ops.kbit.matmul4(dy, None, offsets, not ctx.is_backward, *weight)
    return dx, bias_gradient(ctx, dy), None, None, *(None for _ in weight)


matmul4.register_autograd(_differentiate_matmul4, setup_context=_save_matmul4)


@torch.library.custom_op(
    "kbit::int8_linear",
    mutates_args=(),
    schema="(Tensor x, Tensor? bias, Tensor w, Tensor w_absmax, float threshold) -> Tensor",
)
def int8_linear(
    x: Tensor, bias: Tensor | None, w: Tensor, w_absmax: Tensor, threshold: float
) -> Tensor:
    return kbit.int8_linear(x, w, w_absmax, bias, threshold)


@int8_linear.register_fake
def _int8_linear_shape(x: Tensor, bias: Any, w: Tensor, w_absmax: Any, threshold: Any) -> Tensor:
    return x.new_empty((*x.shape[:-1], w.shape[0]))


@torch.library.custom_op(
    "kbit::int8_linear_backward",
    mutates_args=(),
    schema="(Tensor dy, Tensor w, Tensor w_absmax) -> Tensor",
)
def int8_linear_backward(dy: Tensor, w: Tensor, w_absmax: Tensor) -> Tensor:
    """An operator, so that a compiler cannot decode the weights in the forward and keep them."""
    with torch.autocast(dy.device.type, enabled=False):
        return dy @ kbit.int8_dequantize(w, w_absmax, dy.dtype)


@int8_linear_backward.register_fake
def _int8_backward_shape(dy: Tensor, w: Tensor, w_absmax: Tensor) -> Tensor:
    return dy.new_empty((*dy.shape[:-1], w.shape[1]))


def _save_int8_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[2:4])


def _differentiate_int8_linear(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    dx = None
    if ctx.needs_input_grad[0]:
        dx = torch.ops.kbit.int8_linear_backward(dy, *ctx.saved_tensors)
    return dx, bias_gradient(ctx, dy), None, None, None


int8_linear.register_autograd(_differentiate_int8_linear, setup_context=_save_int8_linear)
