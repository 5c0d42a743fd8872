"""Every low-bit product of PyTorch tensors, by the fused kernel or by the vendor's dense one."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

import kbit
from kbit import _native
from kbit._blockwise import TYPES4, pack_weight
from kbit._frameworks.pytorch import DTYPES, TorchCall, place_of
from kbit._types import FLOATS, blocks_of
from kbit.torch import _routes
from kbit.torch._act_order import in_order
from kbit.torch._shortcuts import allocator
from kbit.torch._stored import as_f32, decode_by_look_up, with_plain_scales
from kbit.torch._term import FULL_ALIGNMENT, Term, add_term, term_facts, term_fields

# The most that is decoded at once. Smaller panels would leave a large GPU's last wave half empty.
PANEL_VALUES = 1 << 28
_PANEL_ROW_MULTIPLE = 256
# A backward product rounds its sum once for each panel, so it takes larger ones past this count.
_MOST_BACKWARD_PANELS = 4
_FEWEST_SLICE_ROWS = 512
# Multiply-adds that outlast the host's work for one group.
_LEAST_GROUP_WORK = 1 << 28
# For a result that a query does not touch.
_ANYWHERE = 1 << 44
_DTYPE_NUMBERS = {DTYPES[name]: number for name, number in FLOATS.items()}
_run = _native.run


class _Plan(NamedTuple):
    kind: tuple[Any, ...]
    """What of a call it depends on."""
    new_result: Callable[[Tensor], Tensor]
    type_number: int
    rows: int
    allocate: Callable[[int], tuple[object, int]] | None
    fused_rows: int
    """How many rows the fused kernel takes at a time; 0 for the vendor route."""
    term: dict[str, int] | None
    """The fields of the low-rank term, if the kernel adds it. Each call has its own addresses."""


class Product:
    """A checked weight on its device. It holds no tensor: its user keeps the weight alive."""

    def __init__(self, call: TorchCall, weight: kbit.Weight4) -> None:
        self.packed = pack_weight(call, weight)
        self.codebooks, self.flags = call.codebooks, call.weight_flags()
        self.groups, self.n, self.k = (1, *weight.shape)[-3:]
        self.place = call.place
        self.handle = call.device.handle
        self.is_gpu = call.device.backend != "cpu"
        self.plans: list[_Plan | None] = [None] * 4
        """Of the last forward and backward calls, without a low-rank term and with one."""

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

    def _prefers_vendor(
        self, op: str, kernel: str, is_native: bool, m: int, dtype: torch.dtype
    ) -> bool:
        device = self.place.device
        return self.is_gpu and _routes.prefers_vendor(device, op, kernel, is_native, m, dtype)

    def _rows_at_once(self, kernel: str, workspace: int, m: int, dtype: torch.dtype) -> int:
        """Workspace that grows with the rows is kept well below the size of the decoded weight."""
        decoded = self.n * self.k * dtype.itemsize
        if not self.is_gpu or workspace <= decoded or _routes.rounds(kernel):
            return m
        fitting = m * decoded // (2 * workspace)
        return min(m, max(1, fitting // _FEWEST_SLICE_ROWS) * _FEWEST_SLICE_ROWS)

    def _plan(
        self, kind: tuple[Any, ...], x: Tensor, bias: int, backward: bool, term: Term | None
    ) -> _Plan | None:
        if self._operand(x, backward) is None or not x.numel():
            return None
        m, columns, dtype = x.numel() // x.shape[-1], self.k if backward else self.n, x.dtype
        op = "matmul4_backward" if backward else "matmul4"
        fields = self._fields(_DTYPE_NUMBERS[dtype], m, x.data_ptr(), bias, _ANYWHERE, backward)
        query = functools.partial(_native.query, op, self.handle, self.place.threads(), **fields)
        kernel, workspace, is_native = query()
        step = self._rows_at_once(kernel, workspace, m, dtype)
        if self._prefers_vendor(op, kernel, is_native, m, dtype):
            step = 0
        fused_term = None
        if term and (extra := term_fields(term, x, columns, backward)):
            adding, needed, is_native = query(**extra)
            if (
                is_native
                # Sparing a pass over the result gains less than int8 does.
                and _routes.rounds(adding) >= _routes.rounds(kernel)
                and self._rows_at_once(adding, needed, m, dtype) == m
                and not self._prefers_vendor(op + _routes.WITH_TERM, adding, True, m, dtype)
            ):
                step, workspace, fused_term = m, needed, extra
        allocate = self.place.workspace if workspace else None
        new_result = allocator(x, (*x.shape[:-1], columns))
        return _Plan(kind, new_result, _DTYPE_NUMBERS[dtype], m, allocate, step, fused_term)

    def multiply(
        self, x: Tensor, bias: Tensor | None, backward: bool, term: Term | None = None
    ) -> Tensor | None:
        """None for operands that need a copy or an error message."""
        x, place, added = x.contiguous(), self.place, 0
        dtype, source, threads = x.dtype, x.data_ptr(), place.threads()
        if bias is not None and not (added := self._bias_address(bias, dtype)):
            return None
        aligned = source % FULL_ALIGNMENT if source else None
        kind: tuple[Any, ...]
        kind = x.shape, dtype, x.device, x.is_neg(), aligned, added, threads, _routes.trial
        slot = 1 if backward else 0
        if term is not None:
            slot, kind = slot + 2, (kind, term_facts(term))
        plan = self.plans[slot]
        if plan is None or plan.kind != kind:
            if not (plan := self._plan(kind, x, added, backward, term)):
                return None
            self.plans[slot] = plan
        _, new_result, number, m, allocate, fused_rows, fused_term = plan
        y = new_result(x)
        if term and fused_term:
            op, flags = ("matmul4_backward", 0) if backward else ("matmul4", self.flags)
            fields = self._fields(number, m, source, added, y.data_ptr(), backward)
            fields["low"] = term.low.data_ptr()
            fields["down" if backward else "up"] = term.factor.data_ptr()
            _run(op, self.handle, place.stream(), threads, flags, allocate, **fused_term | fields)
            return y
        # fmt: off
        if not fused_rows:
            self._by_vendor(x.view(m, -1), bias, y.view(m, -1), backward)
        elif fused_rows < m:
            self._in_slices(x.view(m, -1), added, y.view(m, -1), backward, fused_rows)
        elif backward:
            _run("matmul4_backward", self.handle, place.stream(), threads, 0, allocate,
                 dtype=number, m=m, n=self.n, k=self.k, dy=source, weight=self.packed,
                 dx=y.data_ptr())
        else:
            _run("matmul4", self.handle, place.stream(), threads, self.flags, allocate,
                 dtype=number, m=m, n=self.n, k=self.k, x=source, weight=self.packed, bias=added,
                 y=y.data_ptr())
        # fmt: on
        return y if term is None else add_term(y, term, backward)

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
        rows = m / self.groups
        return _routes.prefers_vendor(self.place.device, op, kernel, is_native, rows, dtype)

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


def reusable_product(x: Tensor, weight: kbit.Weight4) -> Product | None:
    """None if the weight is not supported there, or has a part that each call must copy."""
    call = TorchCall("x", x)
    try:
        product = Product(call, weight)
    except kbit.UnsupportedError:
        return None
    return None if call.copies else product


@functools.cache
def keeps_many_rows(where: torch.device, dtype: torch.dtype) -> bool:
    """Whether a product of a size that training has stays with kbit's kernel there."""
    place, size = place_of(where), 4096
    codes, absmax, x, y = (_ANYWHERE * index for index in range(1, 5))
    weight = _native.pack_weight4(type=TYPES4["nf4"], block_size=64, codes=codes, absmax=absmax)
    sizes = {"dtype": _DTYPE_NUMBERS[dtype], "m": size, "n": size, "k": size}
    plan = _native.query("matmul4", place.device.handle, 0, x=x, weight=weight, y=y, **sizes)
    return not _routes.prefers_vendor(place.device, "matmul4", plan[0], plan[2], size, dtype)


def _routed(
    x: Tensor,
    weight: kbit.Weight4,
    bias: Tensor | None,
    offsets: Tensor | None,
    backward: bool,
    term: Term | None,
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
    if call.device.backend == "cpu" and term is None:
        return None
    call.describe(call.first_name, x)
    if bias is not None:
        call.describe("bias", bias)
        bias = bias.contiguous()
    if offsets is None:
        return Product(call, weight).multiply(x, bias, backward, term)
    if call.place.is_capturing():
        return None
    return Product(call, weight).multiply_groups(x, bias, offsets.contiguous(), backward)


def product4(
    x: Tensor,
    weight: kbit.Weight4,
    bias: Tensor | None = None,
    offsets: Tensor | None = None,
    backward: bool = False,
    term: Term | None = None,
    order: Tensor | None = None,
) -> Tensor:
    """Any of the four products, by the faster route.

    Only a forward one takes a bias, and only an ungrouped one a low-rank term. `order` has the
    input that each column of the weight multiplies.
    """
    if x.dtype is torch.float64:
        y = product4(x.float(), weight, as_f32(bias), offsets, backward, None, order).double()
        return y if term is None else add_term(y, term, backward)
    if order is not None:

        def multiply(x: Tensor, term: Term | None) -> Tensor:
            return product4(x, weight, bias, offsets, backward, term)

        return in_order(multiply, x, order, offsets, backward, term)
    if term is not None:
        with contextlib.suppress(kbit.UnsupportedError):
            if (result := _routed(x, weight, bias, None, backward, term)) is not None:
                return result
        return add_term(product4(x, weight, bias, None, backward), term, backward)
    try:
        if (result := _routed(x, weight, bias, offsets, backward, None)) is not None:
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
        return product4(x, with_plain_scales(weight), bias, offsets, backward)
    with torch.autocast(x.device.type, enabled=False):
        dense = decode_by_look_up(weight, x.dtype)
        return x @ dense if backward else torch.nn.functional.linear(x, dense, bias)
