"""Differentiable PyTorch operators: the form that torch.compile and dispatch modes can see."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

import kbit
from kbit.torch._product4 import product4
from kbit.torch._product8 import linear8
from kbit.torch._stored import stored_weight, weight_and_order

__all__ = ["differentiable4", "differentiable8", "needs_dispatcher", "product4", "stored_weight"]

# Should PyTorch drop one of these names, every call counts as watched and goes the long way.
WATCHERS = "_len_torch_dispatch_stack _is_tracing _are_functorch_transforms_active"
_mode_count, _is_tracing, _has_transforms = (
    getattr(torch._C, name, lambda: True) for name in WATCHERS.split()
)
_has_storage = getattr(torch._C, "_has_storage", lambda _: False)
_is_compiling = torch.compiler.is_compiling
PLAIN_BIASES = type(None), Tensor, torch.nn.Parameter
# The arguments of weight_and_order.
WEIGHT_SCHEMA = (
    "Tensor codes, int[] shape, Tensor absmax, int block_size, str type, Tensor? scale_codes, "
    "Tensor? nested_codebook, Tensor? nested_offset, Tensor? codebook=None, "
    "Tensor? zero_points=None, Tensor? factors=None, Tensor? order=None"
)


def _has_tangents() -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0


def needs_dispatcher(x: Tensor) -> bool:
    """Whether something is watching, so that a call must go through an operator."""
    return bool(
        _is_compiling()
        or type(x) is not Tensor
        or _mode_count()
        or _is_tracing()
        or _has_transforms()
        or _has_tangents()
        or not _has_storage(x)
    )


def _is_transformed() -> bool:
    """An operator has no forward derivative, and torch.func cannot use its backward one."""
    return _has_tangents() or bool(_has_transforms())


@torch.library.custom_op(
    "kbit::matmul4",
    mutates_args=(),
    schema=f"(Tensor x, Tensor? bias, Tensor? offsets, bool backward, {WEIGHT_SCHEMA}) -> Tensor",
)
def matmul4(
    x: Tensor, bias: Tensor | None, offsets: Tensor | None, backward: bool, *weight: Any
) -> Tensor:
    """Any of the four products. Only a plain forward one takes a bias."""
    stored, order = weight_and_order(*weight)
    return product4(x, stored, bias, offsets, backward, None, order)


@matmul4.register_fake
def _matmul4_shape(x: Tensor, bias: Any, offsets: Any, backward: bool, *weight: Any) -> Tensor:
    shape = weight[1]
    return x.new_empty((*x.shape[:-1], shape[-1] if backward else shape[-2]))


def bias_gradient(ctx: Any, dy: Tensor) -> Tensor | None:
    """For functions whose second input is the bias."""
    if not ctx.needs_input_grad[1]:
        return None
    return dy.sum(tuple(range(dy.dim() - 1))) if dy.dim() > 1 else dy


def _save_matmul4(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    """The weight is no saved tensor: hooks would copy that, and inference mode bars it."""
    _, _, offsets, ctx.is_backward, *ctx.weight = inputs
    ctx.save_for_backward(offsets)


def _differentiate_matmul4(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    dx = None
    if ctx.needs_input_grad[0]:
        dx = differentiable4(dy, None, ctx.saved_tensors[0], not ctx.is_backward, *ctx.weight)
    return dx, bias_gradient(ctx, dy), *(None for _ in ctx.needs_input_grad[2:])


matmul4.register_autograd(_differentiate_matmul4, setup_context=_save_matmul4)


class _Transformed4(torch.autograd.Function):
    """The product without a bias, for forward-mode AD and torch.func."""

    @staticmethod
    def forward(x: Tensor, offsets: Tensor | None, backward: bool, *weight: Any) -> Tensor:
        result: Tensor = torch.ops.kbit.matmul4(x, None, offsets, backward, *weight)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.offsets, ctx.is_backward, *ctx.weight = inputs

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return _transformed4(tangent, ctx.offsets, ctx.is_backward, *ctx.weight)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = _transformed4(dy, ctx.offsets, not ctx.is_backward, *ctx.weight)
        return dx, None, None, *(None for _ in ctx.weight)

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        return _batched(_transformed4, info, dims, inputs, can_fold=inputs[1] is None)


_transformed4: Callable[..., Tensor] = _Transformed4.apply


def _batched(
    product: Callable[..., Tensor],
    info: Any,
    dims: tuple[Any, ...],
    inputs: tuple[Any, ...],
    can_fold: bool,
) -> tuple[Tensor, int]:
    """A batch of the first input alone can become more rows of it."""
    batched = [dim if isinstance(dim, int) else None for dim in dims]
    if can_fold and all(dim is None for dim in batched[1:]):
        return product(inputs[0].movedim(dims[0], 0), *inputs[1:]), 0
    pairs = list(zip(inputs, batched, strict=True))
    results = [
        product(*(it if dim is None else it.select(dim, index) for it, dim in pairs))
        for index in range(info.batch_size)
    ]
    return torch.stack(results), 0


def differentiable4(
    x: Tensor, bias: Tensor | None, offsets: Tensor | None, backward: bool, *weight: Any
) -> Tensor:
    """torch.ops.kbit.matmul4, in every mode of differentiation."""
    if not _is_transformed():
        result: Tensor = torch.ops.kbit.matmul4(x, bias, offsets, backward, *weight)
        return result
    result = _transformed4(x, offsets, backward, *weight)
    return result if bias is None else result + bias


@torch.library.custom_op(
    "kbit::int8_linear",
    mutates_args=(),
    schema="(Tensor x, Tensor? bias, Tensor w, Tensor w_absmax, float threshold) -> Tensor",
)
def int8_linear(
    x: Tensor, bias: Tensor | None, w: Tensor, w_absmax: Tensor, threshold: float
) -> Tensor:
    return linear8(x, w, w_absmax, bias, threshold)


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


def _decoded8(w: Tensor, w_absmax: Tensor, dtype: torch.dtype) -> Tensor:
    return (w * w_absmax[:, None] / 127).to(dtype)


def _save_int8_linear(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.weight = inputs[2:4]


def _differentiate_int8_linear(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    if not ctx.needs_input_grad[0]:
        dx = None
    elif torch.is_grad_enabled() or _is_transformed():
        dx = dy @ _decoded8(ctx.weight[0], ctx.weight[1], dy.dtype)
    else:
        dx = torch.ops.kbit.int8_linear_backward(dy, *ctx.weight)
    return dx, bias_gradient(ctx, dy), None, None, None


int8_linear.register_autograd(_differentiate_int8_linear, setup_context=_save_int8_linear)


class _Transformed8(torch.autograd.Function):
    """The layer without a bias, with the derivatives of the product with its decoded weights."""

    @staticmethod
    def forward(x: Tensor, *weight: Any) -> Tensor:
        result: Tensor = torch.ops.kbit.int8_linear(x, None, *weight)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.w, ctx.w_absmax, _ = inputs

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        with torch.autocast(tangent.device.type, enabled=False):
            return tangent @ _decoded8(ctx.w, ctx.w_absmax, tangent.dtype).t()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return dy @ _decoded8(ctx.w, ctx.w_absmax, dy.dtype), None, None, None

    @staticmethod
    def vmap(info: Any, dims: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, int]:
        # The rows of one call share its outlier columns.
        return _batched(_transformed8, info, dims, inputs, can_fold=not inputs[3])


_transformed8: Callable[..., Tensor] = _Transformed8.apply


def differentiable8(
    x: Tensor, bias: Tensor | None, w: Tensor, w_absmax: Tensor, threshold: float
) -> Tensor:
    """torch.ops.kbit.int8_linear, in every mode of differentiation."""
    if not _is_transformed():
        result: Tensor = torch.ops.kbit.int8_linear(x, bias, w, w_absmax, threshold)
        return result
    result = _transformed8(x, w, w_absmax, threshold)
    return result if bias is None else result + bias
