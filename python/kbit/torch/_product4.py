"""Every 4-bit product of PyTorch tensors, by the fused kernel or by the vendor's dense product."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kbit
from kbit import _native
from kbit._blockwise import NESTED_BLOCK, pack_weight
from kbit._frameworks.pytorch import DTYPES, TorchCall, place_of
from kbit._types import FLOATS, blocks_of
from kbit.torch import _routes

# The most that is decoded at once. Smaller panels would leave a large GPU's last wave half empty.
PANEL_VALUES = 1 << 28
_PANEL_ROW_MULTIPLE = 256
# A backward product rounds its sum once for each panel, so it takes larger ones past this count.
_MOST_BACKWARD_PANELS = 4
_FEWEST_SLICE_ROWS = 512
# Multiply-adds that outlast the host's work for one group.
_LEAST_GROUP_WORK = 1 << 28
# No choice of kernel depends on more of an address.
_FULL_ALIGNMENT = 64
# For a result that a query does not touch.
_ANYWHERE = 1 << 44
_DTYPE_NUMBERS = {DTYPES[name]: number for name, number in FLOATS.items()}
_INT4_VALUES = tuple(range(-8, 8))
_run = _native.run


def _f32(values: Tensor | None) -> Tensor | None:
    if values is None or values.dtype is torch.float32 or not values.is_floating_point():
        return values
    return values.float()


def _leading(scales: Tensor, count: int) -> Tensor:
    """bitsandbytes ignores scales beyond those that it needs, such as a shard's padding."""
    return scales.flatten()[:count] if scales.numel() > count >= 0 else scales


def stored_weight(
    codes: Tensor,
    shape: Sequence[int],
    absmax: Tensor,
    block_size: int,
    type: str,
    scale_codes: Tensor | None = None,
    nested_codebook: Tensor | None = None,
    nested_offset: Tensor | None = None,
    codebook: Tensor | None = None,
) -> kbit.Weight4:
    """A weight from bitsandbytes' parts. With `scale_codes`, `absmax` is the nested one.

    The type may also be "int4", or "mxfp4", whose scale bytes come as `absmax`.
    """
    weight = kbit.Weight4(codes=codes, shape=tuple(shape), type=type, block_size=block_size)
    if type == "mxfp4":
        weight.scale_codes = absmax
        return weight
    weight.codebook = _f32(codebook)
    if type == "int4":
        weight.type, weight.codebook = "nf4", _INT4_VALUES
    blocks = blocks_of(prod(shape), max(block_size, 1))
    if scale_codes is None:
        weight.absmax = _f32(_leading(absmax, blocks))
    elif nested_offset is None:
        raise kbit.ArgumentError("nested scales need their offset")
    else:
        weight.scale_codes = _leading(scale_codes, blocks)
        weight.nested_absmax = _f32(_leading(absmax, blocks_of(blocks, NESTED_BLOCK)))
        weight.nested_codebook, weight.nested_offset = _f32(nested_codebook), _f32(nested_offset)
    return weight


def look_up(codes: Tensor, codebook: Tensor, absmax: Tensor, block_size: int) -> Tensor:
    """Flat decoded values by PyTorch's own ops, which need not know the codebook beforehand."""
    values = codebook.flatten()[codes.flatten().int()]
    return values * absmax.flatten().repeat_interleave(block_size)[: values.numel()]


def _with_plain_scales(weight: Any) -> kbit.Weight4:
    scales = look_up(weight.scale_codes, weight.nested_codebook, weight.nested_absmax, NESTED_BLOCK)
    plain = {"scale_codes": None, "nested_absmax": None, "nested_codebook": None}
    absmax = scales + weight.nested_offset
    return dataclasses.replace(weight, absmax=absmax, nested_offset=0.0, **plain)  # type: ignore[no-any-return]


def decode_by_look_up(weight: Any, dtype: torch.dtype) -> Tensor:
    """For a weight with its own codebook."""
    if weight.scale_codes is not None:
        weight = _with_plain_scales(weight)
    pairs = weight.codes.detach().flatten().view(torch.uint8)
    codes = torch.stack([pairs >> 4, pairs & 15], 1).flatten()[: prod(weight.shape)]
    values = look_up(codes, weight.codebook, weight.absmax, weight.block_size)
    return values.view(weight.shape).to(dtype)


class _Plan(NamedTuple):
    kind: tuple[Any, ...] = ()
    """What of a call it depends on."""
    shape: tuple[int, ...] = ()
    """Of the result."""
    rows: int = 0
    allocate: Callable[[int], tuple[object, int]] | None = None
    fused_rows: int = 0
    """How many rows the fused kernel takes at a time; 0 for the vendor route."""


class Product:
    """A checked weight on its device. It holds no tensor: its user keeps the weight alive."""

    def __init__(self, call: TorchCall, weight: kbit.Weight4) -> None:
        self.packed = pack_weight(call, weight)
        self.codebooks, self.flags = call.codebooks, call.weight_flags()
        self.groups, self.n, self.k = (1, *weight.shape)[-3:]
        self.place = call.place
        self.handle = call.device.handle
        self.is_gpu = call.device.backend != "cpu"
        self.plans = [_Plan(), _Plan()]
        """Of the last forward and backward calls. A repeat does not ask again."""

    def _operand(self, x: Tensor, backward: bool) -> Tensor | None:
        shape, inner = x.shape, self.n if backward else self.k
        if not (shape and shape[-1] == inner and x.device == self.place.where) or x.is_neg():
            return None
        x = x.contiguous()
        source = x.data_ptr()
        return x if source and x.dtype in _DTYPE_NUMBERS and not source % x.itemsize else None

    def _bias_address(self, bias: Tensor, dtype: torch.dtype) -> int:
        """0 if it cannot be used as it is."""
        fits = bias.dtype is dtype and bias.numel() == self.groups * self.n and not bias.is_neg()
        if not (fits and bias.device == self.place.where and bias.is_contiguous()):
            return 0
        address = bias.data_ptr()
        return 0 if address % dtype.itemsize else address

    def _fields(
        self, number: int, m: int, source: int, bias: int, target: int, backward: bool
    ) -> dict[str, Any]:
        shared = {"dtype": number, "m": m, "n": self.n, "k": self.k, "weight": self.packed}
        if backward:
            return shared | {"dy": source, "dx": target}
        return shared | {"x": source, "bias": bias, "y": target}

    def _plan(self, kind: tuple[Any, ...], x: Tensor, bias: int, backward: bool) -> _Plan | None:
        if self._operand(x, backward) is None or not x.numel():
            return None
        m, columns, place = x.numel() // x.shape[-1], self.k if backward else self.n, self.place
        op = "matmul4_backward" if backward else "matmul4"
        fields = self._fields(_DTYPE_NUMBERS[x.dtype], m, x.data_ptr(), bias, _ANYWHERE, backward)
        kernel, workspace, is_native = _native.query(op, self.handle, place.threads(), **fields)
        step, decoded = m, self.n * self.k * x.itemsize
        if self.is_gpu and _routes.prefers_vendor(
            place.device, op, kernel, is_native, m, columns, x.dtype
        ):
            step = 0
        elif self.is_gpu and workspace > decoded:
            # Workspace that grows with the rows is kept well below the size of the decoded weight.
            fitting = m * decoded // (2 * workspace)
            step = min(m, max(1, fitting // _FEWEST_SLICE_ROWS) * _FEWEST_SLICE_ROWS)
        allocate = place.workspace if workspace else None
        plan = self.plans[backward] = _Plan(kind, (*x.shape[:-1], columns), m, allocate, step)
        return plan

    def multiply(self, x: Tensor, bias: Tensor | None, backward: bool) -> Tensor | None:
        """None for operands that need a copy or an error message."""
        x, place, added = x.contiguous(), self.place, 0
        dtype, source, threads = x.dtype, x.data_ptr(), place.threads()
        if bias is not None and not (added := self._bias_address(bias, dtype)):
            return None
        aligned = source % _FULL_ALIGNMENT if source else None
        kind = x.shape, dtype, x.device, x.is_neg(), aligned, added, threads, _routes.trial
        plan: _Plan | None = self.plans[backward]
        if not (plan and plan.kind == kind) and not (plan := self._plan(kind, x, added, backward)):
            return None
        _, shape, m, allocate, fused_rows = plan
        y = x.new_empty(shape)
        # fmt: off
        if not fused_rows:
            self._by_vendor(x.view(m, -1), bias, y.view(m, -1), backward)
        elif fused_rows < m:
            self._in_slices(x.view(m, -1), added, y.view(m, -1), backward, fused_rows)
        elif backward:
            _run("matmul4_backward", self.handle, place.stream(), threads, 0, allocate,
                 dtype=_DTYPE_NUMBERS[dtype], m=m, n=self.n, k=self.k, dy=source,
                 weight=self.packed, dx=y.data_ptr())
        else:
            _run("matmul4", self.handle, place.stream(), threads, self.flags, allocate,
                 dtype=_DTYPE_NUMBERS[dtype], m=m, n=self.n, k=self.k, x=source,
                 weight=self.packed, bias=added, y=y.data_ptr())
        # fmt: on
        return y

    def _in_slices(self, x: Tensor, bias: int, y: Tensor, backward: bool, step: int) -> None:
        op = "matmul4_backward" if backward else "matmul4"
        lent = self.place.stream(), 0, 0, self.place.workspace
        for rows, results in zip(x.split(step), y.split(step), strict=True):
            operands = len(rows), rows.data_ptr(), bias, results.data_ptr()
            _run(
                op, self.handle, *lent, **self._fields(_DTYPE_NUMBERS[x.dtype], *operands, backward)
            )

    def _panel_rows(self, backward: bool) -> int:
        panels = blocks_of(self.n * self.k, PANEL_VALUES)
        panels = min(panels, _MOST_BACKWARD_PANELS) if backward else panels
        return min(self.n, blocks_of(self.n, panels * _PANEL_ROW_MULTIPLE) * _PANEL_ROW_MULTIPLE)

    def _by_vendor(
        self, x: Tensor, bias: Tensor | None, y: Tensor, backward: bool, group: int = 0
    ) -> None:
        """`out=` also keeps autocast from changing the type."""
        n, k, place = self.n, self.k, self.place
        if torch.is_grad_enabled():
            x, bias = x.detach(), None if bias is None else bias.detach()
        if bias is not None and bias.dim() != 1:
            bias = bias.view(self.groups, n)[group]
        height = self._panel_rows(backward)
        panel = x.new_empty((height, k))
        for start in range(0, n, height):
            source, target, added = x, y, bias
            if height < n:
                rows = slice(start, start + height)
                panel = panel[: n - start]
                source, target = (x[:, rows], y) if backward else (x, y[:, rows])
                added = None if bias is None else bias[rows]
            # fmt: off
            _run("dequantize4", self.handle, place.stream(), place.threads(), 0, None,
                 dtype=_DTYPE_NUMBERS[x.dtype], count=panel.numel(), first=(group * n + start) * k,
                 weight=self.packed, output=panel.data_ptr())
            # fmt: on
            if backward and start:
                target.addmm_(source, panel)
            elif added is None:
                torch.mm(source, panel if backward else panel.t(), out=target)
            else:
                torch.addmm(added, source, panel.t(), out=target)

    def prefers_vendor_for_groups(
        self, op: str, kernel: str, is_native: bool, m: int, dtype: torch.dtype
    ) -> bool:
        columns = self.groups * (self.k if op.endswith("backward") else self.n)
        rows = m / self.groups
        return _routes.prefers_vendor(
            self.place.device, op, kernel, is_native, rows, columns, dtype
        )

    def multiply_groups(
        self, given: Tensor, bias: Tensor | None, offsets: Tensor, backward: bool
    ) -> Tensor | None:
        """By the vendor's product, which waits for the offsets. None where the kernel is better."""
        x = self._operand(given, backward)
        if x is None or offsets.shape != (self.groups + 1,) or offsets.dtype is not torch.int64:
            return None
        bias_address = 0 if bias is None else self._bias_address(bias, x.dtype)
        if (bias is not None and not bias_address) or offsets.device != x.device:
            return None
        result = x.new_empty((*x.shape[:-1], self.k if backward else self.n))
        x, y = x.view(-1, x.shape[-1]), result.view(-1, result.shape[-1])
        operands = len(x), x.data_ptr(), bias_address, y.data_ptr()
        fields = self._fields(_DTYPE_NUMBERS[x.dtype], *operands, backward)
        fields.update(groups=self.groups, offsets=offsets.data_ptr())
        op = "matmul4_grouped_backward" if backward else "matmul4_grouped"
        kernel, _, is_native = _native.query(op, self.handle, 0, **fields)
        if not self.prefers_vendor_for_groups(op, kernel, is_native, len(x), x.dtype):
            return None
        bounds = offsets.tolist()
        if bounds != sorted(bounds) or bounds[0] < 0 or bounds[-1] > len(x):
            return None
        y[: bounds[0]].zero_()
        y[bounds[-1] :].zero_()
        bias = None if bias is None else bias.view(self.groups, self.n)
        for group, (start, end) in enumerate(itertools.pairwise(bounds)):
            if start < end:
                self._by_vendor(x[start:end], bias, y[start:end], backward, group)
        return result


def _routed(
    x: Tensor, weight: kbit.Weight4, bias: Tensor | None, offsets: Tensor | None, backward: bool
) -> Tensor | None:
    """None leaves the call to the plain op, which also explains what is wrong with one."""
    shape = weight.shape
    if len(shape) != (2 if offsets is None else 3) or 0 in shape or not x.dim():
        return None
    if offsets is not None:
        rows = prod(x.shape[:-1]) // shape[0]
        if rows <= _routes.FEW_ROWS or rows * shape[1] * shape[2] < _LEAST_GROUP_WORK:
            return None
    call = TorchCall("dy" if backward else "x", x)
    if call.device.backend == "cpu":
        return None
    call.describe(call.first_name, x)
    if bias is not None:
        call.describe("bias", bias)
        bias = bias.contiguous()
    if offsets is None:
        return Product(call, weight).multiply(x, bias, backward)
    if call.place.is_capturing():
        return None
    return Product(call, weight).multiply_groups(x, bias, offsets.contiguous(), backward)


def product4(
    x: Tensor,
    weight: kbit.Weight4,
    bias: Tensor | None = None,
    offsets: Tensor | None = None,
    backward: bool = False,
) -> Tensor:
    """Any of the four products, by the faster route. Only a forward one takes a bias."""
    if x.dtype is torch.float64:
        return product4(x.float(), weight, _f32(bias), offsets, backward).double()
    try:
        if (result := _routed(x, weight, bias, offsets, backward)) is not None:
            return result
        if offsets is None:
            return kbit.matmul4_backward(x, weight) if backward else kbit.matmul4(x, weight, bias)
        if backward:
            return kbit.matmul4_grouped_backward(x, weight, offsets)
        return kbit.matmul4_grouped(x, weight, offsets, bias)
    except kbit.UnsupportedError:
        # A codebook first seen during a capture cannot be read, but the graph can index it.
        can_index = weight.nested_codebook is not None or (
            weight.codebook is not None and offsets is None
        )
        if not (can_index and place_of(x.device).is_capturing()):
            raise
    if weight.nested_codebook is not None:
        return product4(x, _with_plain_scales(weight), bias, offsets, backward)
    with torch.autocast(x.device.type, enabled=False):
        dense = decode_by_look_up(weight, x.dtype)
        return x @ dense if backward else torch.nn.functional.linear(x, dense, bias)
