"""peft's LoRA layer on a low-bit base as one autograd node.

The base's product adds the low-rank term, in both directions, and the scaling is the alpha of a
thin product. All of it runs in the type of the base's product.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, addmm, mm, nn

from kbit.torch._ops import needs_dispatcher
from kbit.torch._shortcuts import is_bare
from kbit.torch._term import Term, as_rows

_is_grad_enabled, _set_grad_enabled = torch.is_grad_enabled, torch._C._set_grad_enabled


class Base(Protocol):
    """A frozen weight, which stays usable should a sharding hook swap its layer's data."""

    def multiply(self, x: Tensor, bias: Tensor | None, term: Term | None) -> Tensor: ...

    def input_gradient(self, dy: Tensor, term: Term | None) -> Tensor: ...


class Adapter(NamedTuple):
    down: Tensor
    up: Tensor
    scale: float
    dropout: float
    bias: Tensor | None
    """The base's."""


def _kept(x: Tensor, mask: Tensor | None) -> Tensor:
    """Dropout without its factor, which joins the scaling."""
    return as_rows(x if mask is None else x * mask)


class Lora4(torch.autograd.Function):
    """Its forward saves what the backward needs, and returns a stand-in of the right shape.

    The caller puts the values in. Checkpointing ends a recomputation at the last tensor that is
    saved, so it then spares the last product of a block, whose result nothing needs.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, up: Tensor, rest: tuple[Any, ...]) -> Tensor:
        low, mask, ctx.base, ctx.scale, shape = rest
        # Casts of the adapters would stay in memory until the backward.
        ctx.adapters = down, up
        ctx.save_for_backward(x, low, mask)
        return x.new_empty_strided(shape, (0,) * len(shape))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, low, mask), (down, up), scale = ctx.saved_tensors, ctx.adapters, ctx.scale
        wants_x, wants_down, wants_up, _ = ctx.needs_input_grad
        down, up, rows = down.to(x.dtype), up.to(x.dtype), as_rows(dy)
        is_watched = _is_grad_enabled() or needs_dispatcher(dy)
        kept = _kept(x, mask) if wants_down or is_watched else None
        if is_watched:
            low = mm(kept, down.t()) * scale
        # With beta = 0, addmm takes only the shape of its first argument.
        d_low = addmm(low, rows, up, beta=0, alpha=scale)
        d_up = mm(rows.t(), low) if wants_up else None
        d_down = mm(d_low.t(), kept) if wants_down else None
        del kept
        if not wants_x:
            return None, d_down, d_up, None
        dx = ctx.base.input_gradient(rows, Term(d_low, down) if mask is None else None)
        if mask is not None:
            dx.addcmul_(mm(d_low, down), as_rows(mask))
        return dx.view(x.shape), d_down, d_up, None


# Function.apply only adds the handling of functorch, whose calls never get here.
_apply = super(torch.autograd.Function, Lora4).apply


def plain_adapter(layer: Any, name: str) -> Adapter | None:
    """None if something would miss a call of the layer's parts, or they are not the usual ones."""
    # Inference keeps peft's types, so that it gives the tokens that it gives without this.
    if not (_is_grad_enabled() or layer.training):
        return None
    # Attribute lookup on a module is slow.
    modules = layer._modules
    base, dropout = modules["base_layer"], modules["lora_dropout"]._modules[name]
    down, up = modules["lora_A"]._modules[name], modules["lora_B"]._modules[name]
    drops = type(dropout) is nn.Dropout
    if not (
        is_bare(base, type(base))
        and is_bare(down, nn.Linear)
        and is_bare(up, nn.Linear)
        and is_bare(dropout, nn.Dropout if drops else nn.Identity)
    ):
        return None
    # FSDP keeps weights elsewhere, and tensor parallelism in a subclass.
    a, b = down._parameters.get("weight"), up._parameters.get("weight")
    bias, scale = base._parameters.get("bias", False), layer.scaling[name]
    rate = dropout.p if drops and dropout.training else 0
    if not (
        type(a) is type(b) is nn.Parameter
        and down._parameters["bias"] is up._parameters["bias"] is None
        and (bias is None or (type(bias) is nn.Parameter and not bias.requires_grad))
        and isinstance(scale, int | float)
        and rate < 1
    ):
        return None
    return Adapter(a, b, scale, rate, bias)


def product_type(x: Tensor, compute: torch.dtype, adapters: torch.dtype) -> torch.dtype | None:
    """None where peft's own types are wider, by more than bf16's rounding."""
    given, device = x.dtype, x.device.type
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        return dtype if {given, compute} <= {dtype, torch.float32} else None
    return given if compute is given and given in (adapters, torch.bfloat16) else None


def run(x: Tensor, base: Base, adapter: Adapter, drawn_type: torch.dtype) -> Tensor:
    """Dropout's draw depends on the type. In peft's, a seed drops the values that it does there."""
    down, up, scale, rate, bias = adapter
    dtype, shape, mask = x.dtype, (*x.shape[:-1], up.shape[0]), None
    has_grad = _is_grad_enabled()
    _set_grad_enabled(False)
    try:
        if rate:
            mask = torch.native_dropout(torch.empty_like(x, dtype=drawn_type), rate, True)[1]
            scale /= 1 - rate
        rows = as_rows(x)
        low = rows.new_empty(len(rows), len(down))
        low.addmm_(
            rows if mask is None else _kept(x, mask), down.to(dtype).t(), beta=0, alpha=scale
        )
        result = None
        if has_grad:
            _set_grad_enabled(True)
            result = _apply(x, down, up, (low, mask, base, scale, shape))
            _set_grad_enabled(False)
        bias = bias if bias is None else bias.to(dtype)
        y = base.multiply(rows, bias, Term(low, up.to(dtype))).view(shape)
    finally:
        _set_grad_enabled(has_grad)
    if result is None:
        return y
    result.data = y
    return result
