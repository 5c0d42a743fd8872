"""One projection of a layer's experts, as one 4-bit tensor."""

from typing import Any

import torch
from torch import Tensor, nn

import kbit
from kbit import _native
from kbit._blockwise import pack_weight
from kbit._frameworks.pytorch import DTYPES, TorchCall, place_of
from kbit._types import FLOATS
from kbit.torch._ops import differentiable4, needs_dispatcher, product4, stored_weight

_FEW_ROWS = 16
_DTYPE_NUMBERS = {DTYPES[name]: number for name, number in FLOATS.items()}
_plain_methods = torch._C.DisableTorchFunctionSubclass


def quantize_finite(
    name: str, dense: Tensor, type: str, block_size: int, nested: bool
) -> kbit.Weight4:
    weight: Any = kbit.quantize4(dense, type, block_size, nested)
    if weight.nonfinite_blocks if nested else not weight.absmax.isfinite().all():
        raise kbit.ArgumentError(f"{name} holds a NaN or an infinity")
    return weight


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, offsets: Tensor, parts: tuple[Any, ...]) -> Tensor:
        ctx.saved = offsets, parts
        return product4(x, stored_weight(*parts), None, offsets)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        offsets, parts = ctx.saved
        if torch.is_grad_enabled() or needs_dispatcher(dy):
            return differentiable4(dy, None, offsets, True, *parts), None, None
        return product4(dy, stored_weight(*parts), None, offsets, True), None, None


class ExpertWeight4(nn.Module):
    """The [experts, out, in] weights of one projection.

    Its float parts are held as int32, so that model.to(dtype) moves them and never rounds them.
    """

    compute_dtype: torch.dtype | None = None
    """What the experts round an f32 input to."""
    _struct: tuple[object, bytes] = None, b""
    """The last C struct, after the addresses that it holds."""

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

    def _scales(self, device: torch.device) -> tuple[Any, ...]:
        return self.absmax_bits, self.scale_codes, self.offset_bits

    def _parts(self) -> tuple[Any, ...]:
        """The arguments of stored_weight.

        An alias keeps the codes' storage, should a sharding or offloading hook swap their data.
        """
        codes = self.codes.detach()
        absmax, scale_codes, offset = self._scales(codes.device)
        offset = None if offset is None else offset.view(torch.float32)
        layout = self.block_size, self.type4
        return codes, self.shape, absmax.view(torch.float32), *layout, scale_codes, None, offset

    def _packed(self, x: Tensor) -> bytes | None:
        """Checks the parts once for as long as they stay in place. None if they need a copy."""
        with _plain_methods():
            codes = self.codes
            parts = codes, *self._scales(codes.device)
            addresses = x.device, [part.data_ptr() for part in parts if part is not None]
        known, packed = self._struct
        if addresses != known:
            call = TorchCall("x", x)
            packed = pack_weight(call, stored_weight(*self._parts()))
            if call.copies:
                return None
            self._struct = addresses, packed
        return packed

    def _multiply_few(self, x: Tensor, offsets: Tensor) -> Tensor | None:
        """Decoding is bound by the host, so it goes straight to the kernel. None if it cannot."""
        groups, n, k = self.shape
        if not (x.shape[-1:] == (k,) and 0 < x.numel() <= _FEW_ROWS * k):
            return None
        x, number, where = x.contiguous(), _DTYPE_NUMBERS.get(x.dtype), x.device
        source = x.data_ptr()
        if not (
            number
            and source
            and source % x.itemsize == 0
            and (offsets.dtype, offsets.shape, offsets.device)
            == (torch.int64, (groups + 1,), where)
            and offsets.is_contiguous()
            and (packed := self._packed(x))
        ):
            return None
        place, y = place_of(where), x.new_zeros((*x.shape[:-1], n))
        # fmt: off
        _native.run("matmul4_grouped", place.device.handle, place.stream(), place.threads(), 0,
                    place.workspace, dtype=number, m=x.numel() // k, n=n, k=k, groups=groups,
                    offsets=offsets.data_ptr(), x=source, weight=packed, y=y.data_ptr())
        # fmt: on
        return y

    def forward(self, x: Tensor, offsets: Tensor) -> Tensor:
        """Rows offsets[e] to offsets[e + 1] go through expert e. Other rows give zeros."""
        if needs_dispatcher(x):
            return differentiable4(x, None, offsets, False, *self._parts())
        if x.requires_grad and torch.is_grad_enabled():
            return _Product.apply(x, offsets, self._parts())
        y = self._multiply_few(x, offsets)
        return product4(x, stored_weight(*self._parts()), None, offsets) if y is None else y

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return kbit.dequantize4(stored_weight(*self._parts()), dtype)

    def _requantize(self, name: str, dense: Tensor) -> None:
        options = self.type4, self.block_size, self.scale_codes is not None
        self.load_state_dict(ExpertWeight4(name, dense, *options).state_dict(), assign=True)

    def extra_repr(self) -> str:
        return f"shape={list(self.shape)}, type={self.type4}, block_size={self.block_size}"
