"""Frozen layers whose weights stay in another library's low-bit format."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

import kbit
from kbit.torch._act_order import in_order, inverse
from kbit.torch._expert_weight import ExpertWeight4
from kbit.torch._ops import PLAIN_BIASES, bias_gradient, differentiable4, needs_dispatcher
from kbit.torch._packed_matrix import FIRST_BUFFERS, Matrix, bytes_of, fitted, from_first_layout
from kbit.torch._product4 import product4
from kbit.torch._shortcuts import is_bare
from kbit.torch._stored import weight_and_order
from kbit.torch._term import Term, add_term

_READ_ONLY = "a packed weight cannot be changed; call model.dequantize() first"
_BUFFERS = "scale_bytes", "zero_points", "factor_bits", "order"


def _buffers_of(matrix: Matrix) -> dict[str, Tensor | None]:
    """model.to(dtype) would round floats, and DDP cannot broadcast int16."""
    factors = None if matrix.factors is None else matrix.factors.view(torch.int32)
    parts = bytes_of(matrix.scales), matrix.zero_points, factors, matrix.order
    return dict(zip(_BUFFERS, parts, strict=True))


class HeldMatrix(NamedTuple):
    """A matrix with an alias of its codes, which keeps them should an offloading hook swap them."""

    weight: "PackedWeight"
    codes: Tensor

    def multiply(self, x: Tensor, bias: Tensor | None, term: Term | None = None) -> Tensor:
        return self.weight._multiply(x, None, self.codes, bias=bias, term=term)

    def input_gradient(self, dy: Tensor, term: Term | None = None) -> Tensor:
        if not (torch.is_grad_enabled() or needs_dispatcher(dy)):
            return self.weight._multiply(dy, None, self.codes, True, term=term)
        dx = differentiable4(dy, None, None, True, *self.weight._parts(self.codes))
        return dx if term is None else add_term(dx, term, True)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, weight: "PackedWeight") -> Tensor:
        ctx.matrix = weight.held()
        return ctx.matrix.multiply(x, bias)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx = ctx.matrix.input_gradient(dy) if ctx.needs_input_grad[0] else None
        return dx, bias_gradient(ctx, dy), None


class PackedWeight(ExpertWeight4):
    """A matrix, or a stack of experts. The codes are a parameter, so that they can be offloaded."""

    def __init__(self, matrix: Matrix) -> None:
        nn.Module.__init__(self)
        self._take(matrix)
        self._origin: Any = None
        """What its loader needs to save it."""

    def _take(self, matrix: Matrix) -> None:
        self.shape, self.type4, self.block_size = matrix.shape, matrix.type, matrix.block_size
        self.scale_dtype = matrix.scales.dtype
        self.codes = nn.Parameter(matrix.codes, requires_grad=False)
        for name, part in _buffers_of(matrix).items():
            self.register_buffer(name, part)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "absmax_bits" in self._buffers:
            parts = {name: self._buffers.pop(name) for name in FIRST_BUFFERS}
            self._take(from_first_layout(self.type4, self.codes.detach(), parts))

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        if {prefix + "absmax_bits", prefix + "codes"} <= state_dict.keys():
            parts = {name: state_dict.pop(prefix + name, None) for name in FIRST_BUFFERS}
            given = from_first_layout(self.type4, state_dict.pop(prefix + "codes"), parts)
            if (matrix := fitted(given, self.matrix())) is None:
                arguments[-1].append(f"the scales of {prefix}codes do not fit {self.extra_repr()}")
                return
            named = {"codes": matrix.codes, **_buffers_of(matrix)}
            state_dict.update({prefix + k: part for k, part in named.items() if part is not None})
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def _matrix(self, codes: Tensor) -> Matrix:
        scales, zero_points, factors, order = self._scales(codes.device)
        factors = None if factors is None else factors.view(torch.float32)
        if self.scale_dtype is not torch.uint8:
            scales = scales.view(self.scale_dtype)
        return Matrix(self.type4, self.block_size, codes, scales, zero_points, factors, order)

    def matrix(self) -> Matrix:
        return self._matrix(self.codes.detach())

    def held(self) -> HeldMatrix:
        return HeldMatrix(self, self._parameters["codes"].detach())

    def _device(self) -> torch.device:
        return self.scale_bytes.device

    def _scales(self, device: torch.device) -> tuple[Any, ...]:
        buffers = self._buffers
        return (
            buffers["scale_bytes"],
            buffers["zero_points"],
            buffers["factor_bits"],
            buffers["order"],
        )

    def _parts(self, codes: Tensor) -> tuple[Any, ...]:
        type, block_size, _, scales, *others = self._matrix(codes)
        return codes, self.shape, scales, block_size, type, None, None, None, None, *others

    def _multiply(
        self,
        x: Tensor,
        offsets: Any,
        codes: Tensor,
        backward: bool = False,
        zeroed: bool = True,
        bias: Tensor | None = None,
        term: Term | None = None,
    ) -> Tensor:
        if (order := self._buffers["order"]) is None:
            return self._by_sorted(offsets, codes, backward, zeroed, bias, x, term)
        by_sorted = functools.partial(self._by_sorted, offsets, codes, backward, zeroed, bias)
        return in_order(by_sorted, x, order, offsets, backward, term)

    def _by_sorted(
        self,
        offsets: Any,
        codes: Tensor,
        backward: bool,
        zeroed: bool,
        bias: Tensor | None,
        x: Tensor,
        term: Term | None,
    ) -> Tensor:
        if offsets is not None:
            return super()._multiply(x, offsets, codes, backward, zeroed)
        kernel = self._checked(x, codes) if x.numel() else None
        if kernel and (y := kernel.multiply(x, bias, backward, term)) is not None:
            return y
        weight = weight_and_order(*self._parts(codes))[0]
        return product4(x, weight, bias, None, backward, term)

    def forward(
        self, x: Tensor, offsets: Any = None, _zeroed: bool = True, bias: Tensor | None = None
    ) -> Tensor:
        if offsets is not None:
            return super().forward(x, offsets, _zeroed)
        if needs_dispatcher(x) or type(bias) not in PLAIN_BIASES:
            return differentiable4(x, bias, None, False, *self._parts(self.codes.detach()))
        if torch.is_grad_enabled() and (x.requires_grad or getattr(bias, "requires_grad", False)):
            return _Linear.apply(x, bias, self)
        # Attribute lookup on a module is slow. FSDP keeps parameters elsewhere.
        codes = self._parameters.get("codes")
        return self._multiply(x, None, self.codes if codes is None else codes, False, True, bias)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        if self.codes.is_meta:
            raise kbit.ArgumentError("a packed weight that is offloaded cannot be decoded")
        weight, order = weight_and_order(*self._parts(self.codes.detach()))
        dense: Tensor = kbit.dequantize4(weight, torch.float32 if dtype.itemsize > 4 else dtype)
        if order is not None:
            offsets = None
            if order.dim() == 2:
                offsets = torch.arange(len(order) + 1, device=order.device) * self.shape[1]
            dense = kbit.gather_columns(dense, inverse(order), offsets)
        return dense.to(dtype)

    def _requantize(self, name: str, dense: Tensor) -> None:
        raise kbit.UnsupportedError(_READ_ONLY)


class _Decoded(Tensor):
    """A copy of a packed weight. Writing to it would change nothing, so that is an error."""

    # transformers then passes it over where a model initializes its children's weights.
    _is_hf_initialized = True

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
        # Attribute lookup on a module is slow, and so is calling one.
        packed, bias = self._modules["packed"], self._parameters.get("bias", False)
        bias = self.bias if bias is False else bias
        if bias is not None and bias.dtype is not x.dtype:
            bias = bias.to(x.dtype)
        if not torch.compiler.is_compiling() and is_bare(packed, PackedWeight):
            return packed.forward(x, bias=bias)
        return packed(x, bias=bias)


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
