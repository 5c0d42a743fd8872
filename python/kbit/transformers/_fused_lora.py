"""peft's LoRA layer on a 4-bit base as one autograd node.

The low-rank term is added in place to the base's product, in both directions, and the scaling is
the alpha of a product. All of it runs in the type of the base's product.
"""

import inspect
import sys
from typing import Any

import _kbit_startup
import torch
from bitsandbytes.nn import Linear4bit, LinearFP4, LinearNF4
from torch import Tensor, addmm, mm, nn

from kbit.bnb import linear4, lora, status
from kbit.bnb.guards import find, uses_only
from kbit.torch._ops import needs_dispatcher

_BASES = (Linear4bit, LinearNF4, LinearFP4)
_is_grad_enabled, _set_grad_enabled = torch.is_grad_enabled, torch._C._set_grad_enabled


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _kept(x: Tensor, mask: Tensor | None) -> Tensor:
    """Dropout without its factor, which joins the scaling."""
    return _rows(x if mask is None else x * mask)


class Lora4(torch.autograd.Function):
    """Its forward saves what the backward needs, and returns a stand-in of the right shape.

    The caller puts the values in. Checkpointing ends a recomputation at the last tensor that is
    saved, so it then spares the last product of a block, whose result nothing needs.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, down: Tensor, up: Tensor, rest: tuple[Any, ...]) -> Tensor:
        low, mask, ctx.weight, ctx.scale, shape = rest
        # Casts of the adapters would stay in memory until the backward.
        ctx.adapters = down, up
        ctx.save_for_backward(x, low, mask)
        return x.new_empty_strided(shape, (0,) * len(shape))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, low, mask), (down, up), scale = ctx.saved_tensors, ctx.adapters, ctx.scale
        wants_x, wants_down, wants_up, _ = ctx.needs_input_grad
        down, up, rows = down.to(x.dtype), up.to(x.dtype), _rows(dy)
        is_watched = _is_grad_enabled() or needs_dispatcher(dy)
        kept = _kept(x, mask) if wants_down or is_watched else None
        if is_watched:
            low = mm(kept, down.t())
        # With beta = 0, addmm takes only the shape of its first argument.
        d_low = addmm(low, rows, up, beta=0, alpha=scale)
        d_up = addmm(up, rows.t(), low, beta=0, alpha=scale) if wants_up else None
        d_down = mm(d_low.t(), kept) if wants_down else None
        del kept
        dx = None
        if wants_x:
            dx = linear4.input_gradient(rows, *ctx.weight)
            if mask is None:
                dx.addmm_(d_low, down)
            else:
                dx.addcmul_(mm(d_low, down), _rows(mask))
            dx = dx.view(x.shape)
        return dx, d_down, d_up, None


# Function.apply only adds the handling of functorch, whose calls never get here.
_apply = super(torch.autograd.Function, Lora4).apply


def _product_type(x: Tensor, base: Any, adapters: torch.dtype) -> torch.dtype | None:
    """None where peft's own types are wider, by more than bf16's rounding."""
    given, device = x.dtype, x.device.type
    compute = base.compute_dtype or given
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        return dtype if {given, compute} <= {dtype, torch.float32} else None
    return given if compute is given and given in (adapters, torch.bfloat16) else None


def _run(
    x: Tensor, base: Any, down: Tensor, up: Tensor, scale: float, mask: Tensor | None
) -> Tensor:
    codes, bias = base._parameters["weight"], base._parameters["bias"]
    dtype, state = x.dtype, codes.quant_state
    shape = (*x.shape[:-1], up.shape[0])
    has_grad = _is_grad_enabled()
    _set_grad_enabled(False)
    try:
        rows = _rows(x)
        low = mm(rows if mask is None else _kept(x, mask), down.to(dtype).t())
        result = None
        if has_grad:
            # An alias keeps the storage, should a sharding hook swap the layer's data.
            with torch._C.DisableTorchFunctionSubclass():
                weight = codes.detach(), state
            _set_grad_enabled(True)
            result = _apply(x, down, up, (low, mask, weight, scale, shape))
            _set_grad_enabled(False)
        y = linear4.multiply(rows, codes, state, bias if bias is None else bias.to(dtype))
        y = y.addmm_(low, up.to(dtype).t(), alpha=scale).view(shape)
    finally:
        _set_grad_enabled(has_grad)
    if result is None:
        return y
    result.data = y
    return result


def _fused(layer: Any, name: str, x: Tensor) -> Tensor | None:
    """None if something would miss a call of the layer's parts, or they are not the usual ones."""
    # Attribute lookup on a module is slow.
    modules = layer._modules
    base = modules["base_layer"]
    # Inference keeps peft's types, so that it gives the tokens that it gives without this.
    if not (_is_grad_enabled() or layer.training) or type(base) not in _BASES:
        return None
    down, up = modules["lora_A"]._modules[name], modules["lora_B"]._modules[name]
    dropout = modules["lora_dropout"]._modules[name]
    drops = type(dropout) is nn.Dropout
    if not (
        lora._is_bare(base, type(base))
        and lora._is_bare(down, nn.Linear)
        and lora._is_bare(up, nn.Linear)
        and lora._is_bare(dropout, nn.Dropout if drops else nn.Identity)
        and base.compute_type_is_set
    ):
        return None
    # FSDP keeps weights elsewhere, and tensor parallelism in a subclass.
    a, b = down._parameters.get("weight"), up._parameters.get("weight")
    state = getattr(base._parameters.get("weight"), "quant_state", None)
    bias, scale = base._parameters.get("bias", False), layer.scaling[name]
    rate = dropout.p if drops and dropout.training else 0
    if not (
        type(a) is type(b) is nn.Parameter
        and down._parameters["bias"] is up._parameters["bias"] is None
        and (bias is None or (type(bias) is nn.Parameter and not bias.requires_grad))
        and isinstance(scale, int | float)
        and rate < 1
        and state is not None
        and x.numel()
        and linear4._is_served(x, state)
    ):
        return None
    given, dtype = x.dtype, _product_type(x, base, a.dtype)
    if dtype is None:
        return None
    mask = None
    if rate:
        # The draw depends on the type. In peft's, a seed drops the same values as it does there.
        drawn = torch.empty_like(x, dtype=given if torch.is_autocast_enabled() else a.dtype)
        mask, scale = torch.native_dropout(drawn, rate, True)[1], scale / (1 - rate)
        del drawn
    if dtype is given:
        return _run(x, base, a, b, scale, mask)
    return _run(x.to(dtype), base, a, b, scale, mask).to(given)


def apply() -> None:
    if "linear_4bit" not in status.patches:
        raise TypeError("kbit does not serve bitsandbytes' Linear4bit")
    layer = sys.modules[_kbit_startup.PEFT_LAYERS].Linear4bit
    lora.check_hooks()
    uses_only(inspect.unwrap(find(layer, "forward", "self x args kwargs")), lora.KNOWN_IN_FORWARD)
    lora.fused = _fused
