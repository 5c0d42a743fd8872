"""Frozen layers whose weights stay in another library's low-bit format."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import kbit
from kbit.torch._expert_weight import ExpertWeight4
from kbit.torch._packed_ops import LEAST_BLOCK, decode, decoded_product, holds_nibbles, of_expert
from kbit.torch._product4 import product4, stored_weight

_READ_ONLY = "a packed weight cannot be changed; call model.dequantize() first"


class Matrix(NamedTuple):
    """N rows of K weights, in equal groups along K. A stack has a dimension more in each part."""

    type: str
    """int4, mxfp4, nvfp4, fp8 or int8. Integer codes stand for themselves less half their range."""
    codes: Tensor
    """uint8 [N, K] or [N, K / 2]. The first value is the high nibble in int4, else the low one."""
    scales: Tensor
    """[N, groups]: f32, or the bytes of E8M0 in mxfp4 and of E4M3 in nvfp4."""
    zeros: Tensor | None = None
    """int8 [N, groups], added to the values before the scales."""
    order: Tensor | None = None
    """int64 [K]: the input that each column multiplies."""
    factors: Tensor | None = None
    """f32 [N], which multiply the scales of nvfp4."""


class PackedWeight(ExpertWeight4):
    """A matrix, or a stack of experts. The codes are a parameter, so that they can be offloaded."""

    def __init__(self, matrix: Matrix) -> None:
        nn.Module.__init__(self)
        type, codes, scales, zeros, order, factors = matrix
        self.shape = *codes.shape[:-1], codes.shape[-1] * (2 if holds_nibbles(type) else 1)
        self.type4, self.block_size = type, self.shape[-1] // scales.shape[-1]
        self.codes = nn.Parameter(codes, requires_grad=False)
        is_float = scales.is_floating_point()
        self.register_buffer("absmax_bits", scales.view(torch.int32) if is_float else scales)
        self.register_buffer("zeros", zeros)
        self.register_buffer("order", order)
        self.register_buffer("factor_bits", None if factors is None else factors.view(torch.int32))
        has_kernel = holds_nibbles(type) and self.block_size >= LEAST_BLOCK
        is_stack = len(self.shape) == 3
        self.is_fused = has_kernel and not (is_stack and (zeros is not None or order is not None))
        self.waits_for_device = is_stack and not self.is_fused
        self._origin: Any = None
        """What its loader needs to save it."""

    def matrix(self) -> Matrix:
        bits = self.absmax_bits
        scales = bits.view(torch.float32) if bits.dtype is torch.int32 else bits
        factors = None if self.factor_bits is None else self.factor_bits.view(torch.float32)
        return Matrix(self.type4, self.codes.detach(), scales, self.zeros, self.order, factors)

    def _scales(self, device: torch.device) -> tuple[Any, ...]:
        return (self.absmax_bits,)

    def _parts(self, codes: Tensor) -> tuple[Any, ...]:
        layout = self.block_size, self.type4
        return codes, self.shape, self.matrix().scales, *layout, None, None, None

    def _multiply(
        self, x: Tensor, offsets: Any, codes: Tensor, backward: bool = False, zeroed: bool = True
    ) -> Tensor:
        if offsets is not None:
            return super()._multiply(x, offsets, codes, backward, zeroed)
        kernel = self._checked(x, codes) if x.numel() else None
        if kernel and (y := kernel.multiply(x, None, backward)) is not None:
            return y
        return product4(x, stored_weight(*self._parts(codes)), backward=backward)

    def forward(self, x: Tensor, offsets: Any = None, _zeroed: bool = True) -> Tensor:
        if not self.is_fused:
            return decoded_product(x, offsets, False, *self.matrix())
        zeros, order = self._buffers["zeros"], self._buffers["order"]
        if order is not None:
            x = x.index_select(-1, order)
        y = super().forward(x, offsets, _zeroed)
        if zeros is None:
            return y
        # A group's zero point meets only the sum of its inputs. That sum could overflow f16.
        means = x.unflatten(-1, (-1, self.block_size)).mean(-1)
        shifts = (zeros * self.matrix().scales).to(x.dtype)
        return y.add(nn.functional.linear(means, shifts), alpha=self.block_size)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        type, *parts = self.matrix()
        if self.codes.is_meta:
            raise kbit.ArgumentError("a packed weight that is offloaded cannot be decoded")
        if len(self.shape) == 2:
            return decode(dtype, *self.matrix())
        dense = self.codes.new_empty(self.shape, dtype=dtype)
        for expert, matrix in enumerate(dense):
            matrix.copy_(decode(dtype, self.type4, *of_expert(expert, tuple(parts))))
        return dense

    def _requantize(self, name: str, dense: Tensor) -> None:
        raise kbit.UnsupportedError(_READ_ONLY)


class _Decoded(Tensor):
    """A copy of a packed weight. Writing to it would change nothing, so that is an error."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if args and isinstance(args[0], cls):
            if func == Tensor.data.__get__:
                return args[0]
            if name in ("__set__", "__setitem__") or (name.endswith("_") and name[0] != "_"):
                raise kbit.UnsupportedError(_READ_ONLY)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **(kwargs or {}))


class PackedLinear(nn.Linear):
    """It is an nn.Linear, so that peft adapts it."""

    packed: PackedWeight
    dense_dtype: torch.dtype

    @property
    def weight(self) -> Tensor:
        if self.packed.codes.is_meta:
            return self.packed.codes.new_empty(self.packed.shape, dtype=self.dense_dtype)
        return self.packed.dequantize(self.dense_dtype).as_subclass(_Decoded)

    def forward(self, x: Tensor) -> Tensor:
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        y, bias = self._modules["packed"](x), self.bias
        return y if bias is None else y + bias.to(y.dtype)


def pack_linear(linear: Any, weight: PackedWeight) -> None:
    """In place, as is its inverse, so that whatever wraps the layer keeps it."""
    linear.dense_dtype = linear._parameters.pop("weight").dtype
    linear.__class__, linear.packed = PackedLinear, weight


def unpack_linear(linear: Any, dtype: torch.dtype) -> None:
    dense = linear.packed.dequantize(dtype)
    del linear.packed, linear.dense_dtype
    linear.__class__ = nn.Linear
    linear.weight = nn.Parameter(dense, requires_grad=False)
    if hasattr(linear, "_old_forward"):
        linear._old_forward = functools.partial(nn.Linear.forward, linear)
