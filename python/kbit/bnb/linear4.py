"""The 4-bit linear layer.

Decoding is bound by the host, so an eager call checks a weight once, keeps its C struct, and then
goes straight to the kernel for as long as everything that the check saw stays the same.
"""

from collections.abc import Callable
from typing import Any

import bitsandbytes as bnb
import torch
from torch import Tensor

from kbit._blockwise import Weight4
from kbit._frameworks.pytorch import codebook_content, forget_with, plain_methods
from kbit.bnb import status
from kbit.bnb.quant_state import QuantState, is_known, is_repacked, parts_of
from kbit.torch._ops import PLAIN_BIASES, WATCHERS, bias_gradient, differentiable4, needs_dispatcher
from kbit.torch._product4 import Product, product4, reusable_product
from kbit.torch._shortcuts import placement
from kbit.torch._stored import stored_weight
from kbit.torch._term import Term, add_term

# What Linear4bit.forward and matmul_4bit may use, if the shortcuts are to give their results.
KNOWN_IN_FORWARD = """
    _convert_weight_packed_for_cpu bias bnb compute_dtype compute_type_is_set data device dtype
    fix_4bit_weight_quant_state_from_module getattr matmul_4bit quant_state requires_grad
    set_compute_type support_avx512bf16_for_cpu t to training type weight
"""
KNOWN_IN_MATMUL = """
    AssertionError DeprecationWarning F MatMul4Bit NotImplementedError ValueError _is_compiling
    absmax apply bitsandbytes blocksize code copy_ default dequantize_4bit device dtype empty
    functional gemm_4bit gemv_4bit getattr is_grad_enabled len linear list nested nn numel offset
    ops quant_type requires_grad shape state2 t to torch type view warn
"""
PRIVATE_NAMES = WATCHERS + " _has_storage _is_any_autocast_enabled"

_is_grad_enabled = torch.is_grad_enabled
_is_autocasting = getattr(torch._C, "_is_any_autocast_enabled", lambda: True)


def _is_served(x: Tensor, state: QuantState) -> bool:
    """What is not goes the way that it would without kbit, and so through the operators."""
    if x.device.type not in status.devices or not is_known(state):
        return False
    return len(state.shape) == 2 and x.dim() > 0 and x.shape[-1] == state.shape[1]


def _look_at(codes: Tensor, state: QuantState, held: list[Any]) -> tuple[Any, ...]:
    """All that a weight's check depends on; nothing for one that only the long way can judge.

    `held` gets the tensors and then their storages, so that no other thread can free the memory.
    """
    try:
        # QuantState has a __getattr__, which slows every read of an attribute.
        own = state.__dict__
        code, nesting = own["code"], None
        held += codes, own["absmax"]
        with plain_methods():
            if own["nested"]:
                inner = own["state2"].__dict__
                held += inner["absmax"], own["offset"]
                nesting = codebook_content(inner["code"]), inner["blocksize"], inner["nested"]
            values, where = None if code is None else codebook_content(code), placement(held)
        return where, own["blocksize"], own["quant_type"], own["shape"], values, nesting
    except (AttributeError, KeyError, RuntimeError):
        return ()


# By id of the QuantState, an attribute of which would be pickled and copied along: what was seen,
# the checked weight, and a weak reference that drops the entry.
_checked: dict[int, tuple[tuple[Any, ...], Product, object]] = {}


def _check(
    x: Tensor, weight: Weight4, state: QuantState, facts: tuple[Any, ...], held: list[Any]
) -> Product | None:
    """None for a weight that has to be converted or copied for each call."""
    used = [weight.codes, weight.absmax]
    if weight.absmax is None:
        used[1:] = weight.scale_codes, weight.nested_absmax, weight.nested_offset
    if not facts or list(map(id, used)) != list(map(id, held[: len(used)])) or 0 in weight.shape:
        return None
    product = reusable_product(x, weight)
    # Another thread may have changed the weight during the check.
    if product is None or _look_at(weight.codes, state, []) != facts:
        return None
    _checked[id(state)] = facts, product, forget_with(state, _checked)
    return product


def multiply(
    x: Tensor,
    codes: Tensor,
    state: QuantState,
    bias: Tensor | None = None,
    backward: bool = False,
    term: Term | None = None,
) -> Tensor:
    """x · Wᵀ + bias, or x · W, with no autograd. Nothing may be watching x."""
    held: list[Any] = []
    facts, entry = _look_at(codes, state, held), _checked.get(id(state))
    is_checked = entry is not None and entry[0] == facts
    if entry and is_checked and (y := entry[1].multiply(x, bias, backward, term)) is not None:
        return y
    weight = stored_weight(*parts_of(codes, state))
    product = None if is_checked else _check(x, weight, state, facts, held)
    y = product.multiply(x, bias, backward, term) if product else None
    return product4(x, weight, bias, None, backward, term) if y is None else y


def input_gradient(
    dy: Tensor, codes: Tensor, state: QuantState, term: Term | None = None
) -> Tensor:
    """dy · W, in a backward pass."""
    if _is_grad_enabled() or needs_dispatcher(dy) or state.absmax.device != dy.device:
        # An offloading hook may have taken the scales away since the forward pass.
        parts = (it.to(dy.device) if torch.is_tensor(it) else it for it in parts_of(codes, state))
        dx = differentiable4(dy, None, None, True, *parts)
        return dx if term is None else add_term(dx, term, True)
    return multiply(dy, codes, state, backward=True, term=term)


class Matmul4(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, weight: tuple[Any, ...]) -> Tensor:
        codes, state = weight
        # An alias keeps the storage, should a sharding or offloading hook swap the layer's data.
        with plain_methods():
            ctx.weight = codes.detach(), state
        return multiply(x, codes, state, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = input_gradient(dy, *ctx.weight) if ctx.needs_input_grad[0] else None
        return dx, bias_gradient(ctx, dy), None


# Function.apply only adds the handling of functorch, whose calls never get here, at a fifth of the
# host time of the whole layer.
_apply = super(torch.autograd.Function, Matmul4).apply


def _eager(x: Tensor, bias: Tensor | None, codes: Tensor, state: QuantState) -> Tensor:
    if _is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _apply(x, bias, (codes, state))
    return multiply(x, codes, state, bias)


def wrap_matmul(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    # Before there was this operator, only the transposed view of the codes stood for x · Wᵀ.
    needs_transpose = not hasattr(torch.ops.bitsandbytes, "gemm_4bit")

    def matmul_4bit(
        A: Tensor,
        B: Tensor,
        quant_state: QuantState,
        out: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        state = quant_state
        if state is None or not _is_served(A, state) or (needs_transpose and B.shape[0] != 1):
            return original(A, B, state, out, bias)
        if A.dtype == torch.float32 and torch.is_autocast_enabled(A.device.type):
            A = A.to(torch.get_autocast_dtype(A.device.type))
        if bias is not None and bias.dtype != A.dtype:
            bias = bias.to(A.dtype)
        if bias is not None and (bias.dim() != 1 or bias.shape[0] != state.shape[0]):
            result = matmul_4bit(A, B, state) + bias
        elif needs_dispatcher(A) or type(bias) not in PLAIN_BIASES:
            result = differentiable4(A, bias, None, False, *parts_of(B.detach(), state))
        else:
            result = _eager(A, bias, B, state)
        return result if out is None else out.copy_(result)

    return matmul_4bit


def _is_ready(bias: Any, dtype: torch.dtype, n: int) -> bool:
    return type(bias) is torch.nn.Parameter and bias.dtype is dtype and bias.shape == (n,)


def wrap_forward(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    served_matmul = bnb.matmul_4bit

    def forward(self: Any, x: Tensor) -> Tensor:
        """Takes the calls that need no cast, once `original` has led to the weight's check."""
        if needs_dispatcher(x):
            return original(self, x)
        # Attribute lookup on a module is slow. FSDP keeps weights elsewhere: the long way.
        attributes, dtype = self.__dict__, x.dtype
        parameters = attributes["_parameters"]
        codes, bias = parameters.get("weight"), parameters.get("bias", False)
        state = getattr(codes, "quant_state", None)
        entry = _checked.get(id(state))
        if not (
            entry
            and attributes.get("compute_type_is_set")
            and attributes.get("compute_dtype", False) in (dtype, None)
            and (bias is None or _is_ready(bias, dtype, entry[1].n))
            and not (dtype is torch.float32 and _is_autocasting())
            and not is_repacked(state)
            and bnb.matmul_4bit is served_matmul
        ):
            return original(self, x)
        facts, product, _ = entry
        if _is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
            fits = x.device == product.place.where and x.shape[-1:] == (product.k,)
            return _apply(x, bias, (codes, state)) if fits else original(self, x)
        held: list[Any] = []
        y = product.multiply(x, bias, False) if _look_at(codes, state, held) == facts else None
        return original(self, x) if y is None else y

    return forward
