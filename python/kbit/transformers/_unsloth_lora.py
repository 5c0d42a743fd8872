"""unsloth's fused LoRA layers on kbit's products, which add the low-rank term as they go.

unsloth decodes each weight, multiplies, and then passes over the result again for the adapter. It
calls all three of its autograd functions through `_apply`, which this wraps. It also compiles whole
blocks, so Dynamo must be able to trace everything here.
"""

import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from bitsandbytes.functional import QuantState
from torch import Tensor

from kbit.bnb import linear4, status
from kbit.bnb.guards import find, uses_only
from kbit.bnb.quant_state import is_known, parts_of
from kbit.torch._ops import needs_dispatcher
from kbit.torch._product4 import keeps_many_rows
from kbit.torch._term import Term, as_rows
from kbit.torch._term_op import matmul4_with_term
from kbit.transformers._features import FEATURES
from kbit.transformers._unsloth_replay import last_product

# Smaller steps are bound by the host, where these products gain nothing.
LEAST_ROWS = 2048
_PARAMETERS = {
    "LoRA_W": "ctx X W W_quant A B S dropout_p bias",
    "LoRA_QKV": (
        "ctx X QW QW_quant QA QB QS KW KW_quant KA KB KS VW VW_quant VA VB VS inplace dropout_p "
        "QBias KBias VBias"
    ),
    "LoRA_MLP": (
        "ctx X gateW gateW_quant gateA gateB gateS upW upW_quant upA upB upS downW downW_quant "
        "downA downB downS _forward_function _backward_function inplace dropout_p gateBias upBias "
        "downBias"
    ),
}
# After ctx and X.
_COUNTS = {name: len(parameters.split()) - 2 for name, parameters in _PARAMETERS.items()}
# What their forward passes may use, if these are to give their results.
_KNOWN_IN_FORWARD = """
    _SAVE_OUTPUT _dropout_forward _matmul_lora_ext _may_overwrite_input _rms_layernorm biases
    custom_saved_tensors dim dropout_p dtype global_buffer has_bias inplace len matmul_lora
    save_for_backward shape view
"""


class _Layer(NamedTuple):
    """Five of unsloth's arguments in a row."""

    codes: Tensor
    state: Any
    down: Tensor
    up: Tensor
    scale: float

    def product(self, x: Tensor, low: Tensor, backward: bool, is_last: bool = False) -> Tensor:
        factor = (self.down if backward else self.up).to(x.dtype)
        if not (is_last or needs_dispatcher(x)):
            return linear4.multiply(x, self.codes, self.state, None, backward, Term(low, factor))
        parts = parts_of(self.codes.detach(), self.state)
        return (last_product if is_last else matmul4_with_term)(x, low, factor, backward, *parts)


_EACH = len(_Layer._fields)


def _layers(flat: Sequence[Any]) -> list[_Layer]:
    return [_Layer(*flat[start : start + _EACH]) for start in range(0, len(flat), _EACH)]


def _split(joined: Tensor, layers: list[_Layer], dim: int) -> tuple[Tensor, ...]:
    return joined.split([layer.down.shape[0] for layer in layers], dim)


def _forward(x: Tensor, layers: list[_Layer], is_last: bool = False) -> tuple[list[Tensor], Tensor]:
    """The results of layers that share an input, and their scaled x · Aᵀ, side by side."""
    rows = as_rows(x)
    lows = rows @ torch.cat([layer.down * layer.scale for layer in layers]).to(x.dtype).t()
    pairs = zip(layers, _split(lows, layers, 1), strict=True)
    return [layer.product(x, low, False, is_last) for layer, low in pairs], lows


def _input_gradient(dys: Sequence[Tensor], layers: list[_Layer]) -> tuple[Tensor, Tensor]:
    """Also gives the scaled dy · B of the layers, side by side."""
    d_lows, dx = [], None
    for index, layer in enumerate(layers):
        dy = as_rows(dys[index])
        d_lows.append(dy @ (layer.up * layer.scale).to(dy.dtype))
        part = layer.product(dy, d_lows[-1], True)
        dx = part if dx is None else dx.add_(part)
    return dx, torch.cat(d_lows, 1)


def _adapter_gradients(
    x: Tensor, dys: Sequence[Tensor], lows: Tensor, d_lows: Tensor, layers: list[_Layer]
) -> list[Tensor | None]:
    """In the places of the layers' arguments."""
    d_downs, gradients = _split(d_lows.t() @ as_rows(x), layers, 0), []
    for index, low in enumerate(_split(lows, layers, 1)):
        gradients += [None, None, d_downs[index], as_rows(dys[index]).t() @ low, None]
    return gradients


def _save(ctx: Any, layers: list[_Layer], *activations: Tensor) -> None:
    ctx.frozen = tuple([(layer.codes, layer.state, layer.scale) for layer in layers])
    factors = [factor for layer in layers for factor in (layer.down, layer.up)]
    ctx.save_for_backward(*factors, *activations)


def _saved(ctx: Any) -> tuple[list[_Layer], tuple[Tensor, ...]]:
    tensors = ctx.saved_tensors
    layers = [
        _Layer(codes, state, tensors[2 * index], tensors[2 * index + 1], scale)
        for index, (codes, state, scale) in enumerate(ctx.frozen)
    ]
    return layers, tensors[2 * len(layers) :]


class SharedInput(torch.autograd.Function):
    """q, k and v, or one layer alone."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *flat: Any) -> tuple[Tensor, ...]:
        layers = _layers(flat)
        results, lows = _forward(x, layers)
        _save(ctx, layers, x, lows)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        layers, (x, lows) = _saved(ctx)
        dx, d_lows = _input_gradient(dys, layers)
        return dx.view(x.shape), *_adapter_gradients(x, dys, lows, d_lows, layers)


class GatedMlp(torch.autograd.Function):
    """The activation is unsloth's. Its backward kernel also restores the last layer's input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, activate: Any, differentiate: Any, *flat: Any) -> Tensor:
        layers, ctx.differentiate = _layers(flat), differentiate
        (gate, up), lows = _forward(x, layers[:2])
        (y,), last_low = _forward(activate(gate, up), layers[2:], is_last=True)
        _save(ctx, layers, x, gate, up, lows, last_low)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        layers, (x, gate, up, lows, last_low) = _saved(ctx)
        d_hidden, d_low = _input_gradient([dy], layers[2:])
        hidden, d_up, d_gate = ctx.differentiate(d_hidden, as_rows(gate), as_rows(up))
        last = _adapter_gradients(hidden, [dy], last_low, d_low, layers[2:])
        del hidden, d_hidden
        dx, d_lows = _input_gradient([d_gate, d_up], layers[:2])
        first = _adapter_gradients(x, [d_gate, d_up], lows, d_lows, layers[:2])
        return dx.view(x.shape), None, None, *first, *last


@torch.compiler.assume_constant_result
def _is_faster(device: torch.device, dtype: torch.dtype) -> bool:
    served = device.type in status.devices and dtype in (torch.float16, torch.bfloat16)
    return served and keeps_many_rows(device, dtype)


def _takes(x: Tensor, flat: Sequence[Any], options: Sequence[Any]) -> bool:
    """The options are dropout and the adapters' biases."""
    return (
        all(option is None for option in options)
        and all(
            type(layer.state) is QuantState
            and is_known(layer.state)
            and layer.down is not None
            and isinstance(layer.scale, int | float)
            for layer in _layers(flat)
        )
        and _is_faster(x.device, x.dtype)
        and x.numel() >= LEAST_ROWS * x.shape[-1]
    )


def _wrap_apply(original: Callable[..., Any]) -> Callable[..., Any]:
    def _apply(function: Any, x: Tensor, *args: Any) -> Any:
        # Dynamo cannot tell the functions apart, but the length of their arguments does.
        count, one, three, rest = len(args), args[:_EACH], args[: 3 * _EACH], args[3 * _EACH :]
        if count <= _COUNTS["LoRA_W"] and _takes(x, one, args[_EACH:]):
            return SharedInput.apply(x, *one)[0]
        # Whether x may be overwritten comes before the options. It never is.
        if count == _COUNTS["LoRA_QKV"] and _takes(x, three, rest[1:]):
            return SharedInput.apply(x, *three)
        if count == _COUNTS["LoRA_MLP"] and _takes(x, three, rest[3:]):
            return GatedMlp.apply(x, rest[0], rest[1], *three)
        return original(function, x, *args)

    return _apply


def apply() -> None:
    if "linear_4bit" not in status.patches:
        raise TypeError("kbit does not serve bitsandbytes' Linear4bit")
    unsloth: Any = sys.modules[FEATURES["unsloth_lora"]]
    functions = {name for name, it in vars(unsloth).items() if type(it) is type(SharedInput)}
    if unknown := functions - _PARAMETERS.keys():
        raise TypeError(f"unsloth now also has {', '.join(sorted(unknown))}")
    for name, parameters in _PARAMETERS.items():
        uses_only(find(getattr(unsloth, name), "forward", parameters), _KNOWN_IN_FORWARD)
    ours = _wrap_apply(find(unsloth, "_apply", "function args"))
    # unsloth keeps its own functions from the compilers that get their gradients wrong.
    unsloth._apply = ours if unsloth.TRACE_LORA_FUNCTIONS else torch.compiler.disable(ours)
