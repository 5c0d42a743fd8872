"""One projection of a layer's experts, as one 4-bit tensor."""

from typing import Any

import torch
from torch import Tensor, nn

import kbit
from kbit import _native
from kbit._frameworks.pytorch import TorchCall
from kbit.torch import _routes
from kbit.torch._ops import differentiable4, needs_dispatcher
from kbit.torch._product4 import _DTYPE_NUMBERS, Product, product4
from kbit.torch._shortcuts import placement
from kbit.torch._stored import stored_weight, weight_and_order
from kbit.torch._term import FULL_ALIGNMENT

_plain_methods = torch._C.DisableTorchFunctionSubclass


def quantize_finite(
    name: str, dense: Tensor, type: str, block_size: int, nested: bool
) -> kbit.Weight4:
    weight: Any = kbit.quantize4(dense, type, block_size, nested)
    if weight.nonfinite_blocks if nested else not weight.absmax.isfinite().all():
        raise kbit.ArgumentError(f"{name} holds a NaN or an infinity")
    return weight


class _Kernel(Product):
    """Steps on experts are bound by the host, so a repeated call goes straight to the kernel."""

    def __init__(self, call: TorchCall, weight: kbit.Weight4, addresses: object) -> None:
        super().__init__(call, weight)
        self.addresses = addresses
        self.last: list[tuple[object, bool, bool]] = [(None, False, False)] * 2
        """Forward and backward: the kind of call, whether it is ours, and if it wants workspace."""

    def run(self, given: Tensor, offsets: Tensor, backward: bool, zeroed: bool) -> Tensor | None:
        """None for a call that takes another route, or needs a copy or an error message."""
        x, place, groups = self._operand(given, backward), self.place, self.groups
        fits = offsets.shape == (groups + 1,) and offsets.dtype is torch.int64
        if x is None or not (fits and offsets.device == place.where and offsets.is_contiguous()):
            return None
        *leading, inner = x.shape
        y = (x.new_zeros if zeroed else x.new_empty)((*leading, self.k if backward else self.n))
        number, m, source = _DTYPE_NUMBERS[x.dtype], x.numel() // inner, x.data_ptr()
        fields = self._fields(number, m, source, 0, y.data_ptr(), backward)
        fields.update(groups=groups, offsets=offsets.data_ptr())
        op, threads = "matmul4_grouped_backward" if backward else "matmul4_grouped", place.threads()
        kind = number, m, threads, source % FULL_ALIGNMENT
        known, is_ours, wants_workspace = self.last[backward]
        if kind != known:
            name, workspace, is_native = _native.query(op, self.handle, threads, **fields)
            wants_workspace = workspace > 0
            is_ours = not (
                self.is_gpu
                and m > groups * _routes.FEW_ROWS
                and self.prefers_vendor_for_groups(op, name, is_native, m, x.dtype)
            )
            self.last[backward] = kind, is_ours, wants_workspace
        if not is_ours:
            return None
        allocate = place.workspace if wants_workspace else None
        flags = 0 if backward else self.flags
        _native.run(op, self.handle, place.stream(), threads, flags, allocate, **fields)
        return y


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, offsets: Tensor, weight: "ExpertWeight4") -> Tensor:
        # An alias keeps the storage, should a sharding or offloading hook swap the codes' data.
        with _plain_methods():
            codes = weight.codes.detach()
        ctx.saved = offsets, weight, codes
        return weight._multiply(x, offsets, codes)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        offsets, weight, codes = ctx.saved
        if torch.is_grad_enabled() or needs_dispatcher(dy):
            return differentiable4(dy, None, offsets, True, *weight._parts(codes)), None, None
        return weight._multiply(dy, offsets, codes, backward=True), None, None


class ExpertWeight4(nn.Module):
    """The [experts, out, in] weights of one projection.

    Its float parts are held as int32, so that model.to(dtype) moves them and never rounds them.
    """

    compute_dtype: torch.dtype | None = None
    """What the experts round an f32 input to."""
    _kernel: _Kernel | None = None

    def __init__(self, name: str, dense: Tensor, type: str, block_size: int, nested: bool) -> None:
        super().__init__()
        weight: Any = quantize_finite(name, dense, type, block_size, nested)
        scales = weight.nested_absmax if nested else weight.absmax
        offset = weight.nested_offset
        self.shape, self.type4, self.block_size = weight.shape, type, block_size
        self.register_buffer("codes", weight.codes)
        self.register_buffer("absmax_bits", scales.view(torch.int32))
        self.register_buffer("scale_codes", weight.scale_codes)
        self.register_buffer("offset_bits", offset.view(torch.int32) if nested else None)

    def _device(self) -> torch.device:
        """That of the scales, which stay where they are when the codes are offloaded."""
        return self.absmax_bits.device

    def _scales(self, device: torch.device) -> tuple[Any, ...]:
        return self.absmax_bits, self.scale_codes, self.offset_bits

    def _parts(self, codes: Tensor) -> tuple[Any, ...]:
        """The arguments of weight_and_order."""
        absmax, scale_codes, offset = self._scales(codes.device)
        offset = None if offset is None else offset.view(torch.float32)
        layout = self.block_size, self.type4
        return codes, self.shape, absmax.view(torch.float32), *layout, scale_codes, None, offset

    def _checked(self, x: Tensor, codes: Tensor) -> _Kernel | None:
        """Checks the parts once for as long as they stay in place. None if they need a copy."""
        with _plain_methods():
            addresses = x.device, placement([codes, *self._scales(codes.device)])
        if self._kernel is None or self._kernel.addresses != addresses:
            call = TorchCall("x", x)
            kernel = _Kernel(call, weight_and_order(*self._parts(codes))[0], addresses)
            self._kernel = None if call.copies or 0 in self.shape else kernel
        return self._kernel

    def _multiply(
        self, x: Tensor, offsets: Tensor, codes: Tensor, backward: bool = False, zeroed: bool = True
    ) -> Tensor:
        kernel = self._checked(x, codes) if x.numel() else None
        if kernel and (y := kernel.run(x, offsets, backward, zeroed)) is not None:
            return y
        return product4(x, weight_and_order(*self._parts(codes))[0], None, offsets, backward)

    def forward(self, x: Tensor, offsets: Tensor, _zeroed: bool = True) -> Tensor:
        """Rows offsets[e] to offsets[e + 1] go through expert e. Other rows give zeros."""
        if needs_dispatcher(x):
            return differentiable4(x, None, offsets, False, *self._parts(self.codes.detach()))
        if x.requires_grad and torch.is_grad_enabled():
            return _Product.apply(x, offsets, self)
        return self._multiply(x, offsets, self.codes, False, _zeroed)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_kernel": None}

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return kbit.dequantize4(stored_weight(*self._parts(self.codes)), dtype)

    def _requantize(self, name: str, dense: Tensor) -> None:
        options = self.type4, self.block_size, self.scale_codes is not None
        self.load_state_dict(ExpertWeight4(name, dense, *options).state_dict(), assign=True)

    def extra_repr(self) -> str:
        return f"shape={list(self.shape)}, type={self.type4}, block_size={self.block_size}"
