"""The 4-bit linear layer.

Decoding is bound by the host, so an eager call checks a weight once, keeps its C struct, and then
goes straight to the kernel for as long as the weight's addresses stay the same.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kbit import _native
from kbit._blockwise import NESTED_BLOCK, pack_weight
from kbit._errors import UnsupportedError
from kbit._frameworks.pytorch import DTYPES, TorchCall, forget_with
from kbit._types import FLOATS
from kbit.bnb import installed_version, status
from kbit.torch._ops import bias_gradient, needs_dispatcher, product4, stored_weight

QuantState = Any

# What Linear4bit.forward may use, if the shortcut is to give its results.
KNOWN_IN_FORWARD = """
    _convert_weight_packed_for_cpu bias bnb compute_dtype compute_type_is_set data device dtype
    fix_4bit_weight_quant_state_from_module getattr matmul_4bit quant_state requires_grad
    set_compute_type support_avx512bf16_for_cpu t to training type weight
"""

_DTYPE_NUMBERS = {DTYPES[name]: number for name, number in FLOATS.items()}
# No choice of kernel depends on more of an address.
_FULL_ALIGNMENT = 64
_plain_methods = torch._C.DisableTorchFunctionSubclass
_is_compiling = torch.compiler.is_compiling
_is_grad_enabled = torch.is_grad_enabled
_is_autocasting = torch._C._is_any_autocast_enabled
_run = _native.run


def _is_served(x: Tensor, state: QuantState) -> bool:
    """What is not goes the way that it would without kbit, and so through the operators."""
    if x.device.type not in status.devices or getattr(state, "packing_format_for_cpu", False):
        return False
    if len(state.shape) != 2 or x.dim() == 0 or x.shape[-1] != state.shape[1]:
        return False
    return not state.nested or (state.state2.blocksize == NESTED_BLOCK and not state.state2.nested)


def _parts(codes: Tensor, state: QuantState) -> tuple[Any, ...]:
    """The arguments of stored_weight."""
    layout = state.blocksize, state.quant_type
    if not state.nested:
        return codes, state.shape, state.absmax, *layout, None, None, None
    inner = state.state2
    return codes, state.shape, inner.absmax, *layout, state.absmax, inner.code, state.offset


def _identity(codes: Tensor, state: QuantState) -> tuple[Any, ...] | None:
    try:
        with _plain_methods():
            plain = codes.data_ptr(), state.absmax.data_ptr(), state.blocksize, state.quant_type
        if not state.nested:
            return plain, state.shape
        inner = state.state2
        offset = state.offset.data_ptr()
        return plain, state.shape, inner.absmax.data_ptr(), inner.code.data_ptr(), offset
    except RuntimeError:
        return None


class _Checked:
    """A weight's C struct. It holds no tensor, so that moving a model frees its memory."""

    def __init__(self, call: TorchCall, packed: bytes, codes: Tensor, state: QuantState) -> None:
        self.identity = _identity(codes, state)
        self.packed = packed
        self.n, self.k = state.shape
        self.place = call.place
        self.handle = call.device.handle
        self.forget = forget_with(state, _checked)
        self.without_workspace: list[object] = [None, None]
        """Forward and backward: the last kind of call that wanted none. A repeat does not ask."""

    def multiply(self, x: Tensor, bias: Tensor | None, backward: bool) -> Tensor | None:
        """None for operands that need a copy or an error message."""
        place, n, k = self.place, self.n, self.k
        dtype, shape = x.dtype, x.shape
        number = _DTYPE_NUMBERS.get(dtype)
        inner, outer = (n, k) if backward else (k, n)
        if not (number and shape and shape[-1] == inner and x.device == place.where):
            return None
        x = x.contiguous()
        source = x.data_ptr()
        if not source or source % dtype.itemsize:
            return None
        bias_address = 0
        if bias is not None:
            fits = bias.dtype is dtype and bias.shape == (n,) and bias.device == place.where
            bias_address = bias.data_ptr() if fits and bias.is_contiguous() else 0
            if not bias_address or bias_address % dtype.itemsize:
                return None
        sizes = list(shape)
        sizes[-1] = outer
        result = x.new_empty(sizes)
        m, target = x.numel() // inner, result.data_ptr()
        device, stream, threads = self.handle, place.stream(), place.threads()
        kind = number, m, threads, source % _FULL_ALIGNMENT, bias_address
        allocate = None if kind == self.without_workspace[backward] else place.workspace
        # fmt: off
        if backward:
            took = _run("matmul4_backward", device, stream, threads, 0, allocate, dtype=number,
                        m=m, n=n, k=k, dy=source, weight=self.packed, dx=target)
        else:
            took = _run("matmul4", device, stream, threads, 0, allocate, dtype=number,
                        m=m, n=n, k=k, x=source, weight=self.packed, bias=bias_address, y=target)
        # fmt: on
        if allocate and not took:
            self.without_workspace[backward] = kind
        return result


# By id of the QuantState. An attribute of it would be pickled and copied along.
_checked: dict[int, _Checked] = {}


def _known(codes: Tensor, state: QuantState) -> _Checked | None:
    entry = _checked.get(id(state))
    return entry if entry and entry.identity == _identity(codes, state) else None


def _check(x: Tensor, codes: Tensor, state: QuantState) -> _Checked | None:
    """None for a weight that has to be converted or copied for each call."""
    call = TorchCall("x", x)
    weight = stored_weight(*_parts(codes, state))
    try:
        packed = pack_weight(call, weight)
    except UnsupportedError:
        return None
    if (
        call.copies
        or 0 in state.shape
        or (state.nested and weight.nested_offset is not state.offset)
    ):
        return None
    entry = _checked[id(state)] = _Checked(call, packed, codes, state)
    return entry


def _multiply(
    entry: _Checked | None,
    x: Tensor,
    bias: Tensor | None,
    codes: Tensor,
    state: QuantState,
    backward: bool = False,
) -> Tensor:
    result = entry.multiply(x, bias, backward) if entry else None
    if result is None:
        return product4(x, stored_weight(*_parts(codes, state)), bias, backward=backward)
    return result


class Matmul4(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, weight: tuple[Any, ...]) -> Tensor:
        entry, codes, state = weight
        # An alias keeps the storage, should a sharding or offloading hook swap the layer's data.
        with _plain_methods():
            ctx.weight = codes.detach(), state
        return _multiply(entry, x, bias, codes, state)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        codes, state = ctx.weight
        if not ctx.needs_input_grad[0]:
            dx = None
        elif _is_grad_enabled() or needs_dispatcher(dy):
            dx = torch.ops.kbit.matmul4(dy, None, None, True, *_parts(codes, state))
        else:
            dx = _multiply(_known(codes, state), dy, None, codes, state, backward=True)
        return dx, bias_gradient(ctx, dy), None


# Function.apply only adds the handling of functorch, whose calls never get here, at a fifth of the
# host time of the whole layer.
_apply = super(torch.autograd.Function, Matmul4).apply


def _eager(
    entry: _Checked | None, x: Tensor, bias: Tensor | None, codes: Tensor, state: QuantState
) -> Tensor:
    if _is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
        return _apply(x, bias, (entry, codes, state))
    return _multiply(entry, x, bias, codes, state)


def wrap_matmul(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    # In 0.49, only the transposed view of the codes stands for x · Wᵀ.
    needs_transpose = installed_version() < (0, 50)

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
        if needs_dispatcher(A):
            result = torch.ops.kbit.matmul4(A, bias, None, False, *_parts(B.detach(), state))
        else:
            result = _eager(_known(B, state) or _check(A, B, state), A, bias, B, state)
        return result if out is None else out.copy_(result)

    return matmul_4bit


def wrap_forward(original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def forward(self: Any, x: Tensor) -> Tensor:
        """Takes the calls that need no cast, once `original` has led to the weight's check."""
        if needs_dispatcher(x):
            return original(self, x)
        # Attribute lookup on a module is slow. FSDP keeps weights elsewhere: the long way.
        parameters, dtype = self._parameters, x.dtype
        codes, bias = parameters.get("weight"), parameters.get("bias", False)
        state = getattr(codes, "quant_state", None)
        if (
            self.compute_type_is_set
            and self.compute_dtype in (dtype, None)
            and (bias is None or (type(bias) is torch.nn.Parameter and bias.dtype is dtype))
            and not (dtype is torch.float32 and _is_autocasting())
            and (entry := _known(codes, state))
        ):
            return _eager(entry, x, bias, codes, state)
        return original(self, x)

    return forward
