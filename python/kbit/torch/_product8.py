"""LLM.int8 products of PyTorch tensors, by the fused kernel or by the vendor's integer product."""

from math import prod

import torch
from torch import Tensor
from torch.nn.functional import pad

import kbit
from kbit import _native
from kbit._frameworks.pytorch import Place, TorchCall
from kbit.torch import _routes

# What torch._int_mm asks of its sizes on a GPU.
_FEWEST_ROWS = 17
_SIZE_MULTIPLE = 8
_FULL_ALIGNMENT = 64
# A query touches no data. Operands this far apart do not overlap.
_APART = 1 << 44

_has_integer_product: dict[Place, bool] = {}


def _try_integer_product(place: Place) -> bool:
    """That depends on the GPU, on the vendor's library and on the build of PyTorch."""
    # The largest codes show a library whose partial sums saturate.
    codes = torch.full((32, 32), 127, dtype=torch.int8, device=place.where)
    try:
        return bool((torch._int_mm(codes, codes.t()) == 127 * 127 * len(codes)).all())
    except torch.cuda.OutOfMemoryError:
        raise
    except (AttributeError, RuntimeError):
        return False


def _is_for_vendor(x: Tensor, w: Tensor, threshold: float = 0.0) -> bool:
    m = prod(x.shape[:-1])
    if m < _FEWEST_ROWS or w.dim() != 2 or x.shape[-1] != w.shape[1] or not w.numel():
        return False
    call = TorchCall("x", x)
    if call.device.backend == "cpu":
        return False
    weights = call.describe("w", w)
    if weights.dtype != "int8":
        return False
    fields = {"x": _APART, "w": 2 * _APART + weights.address % _FULL_ALIGNMENT}
    fields.update(m=m, n=w.shape[0], k=w.shape[1], product=3 * _APART)
    kernel, _, is_native = _native.query("int8_matmul", call.device.handle, 0, **fields)
    op = "int8_matmul" + ("" if threshold else _routes.WITHOUT_OUTLIERS)
    if not _routes.prefers_vendor(call.device, op, kernel, is_native, m, torch.int8):
        return False
    place = call.place
    # Both the trial and the search for outliers wait for the device.
    if place.is_capturing():
        return not threshold and _has_integer_product.get(place, False)
    if place not in _has_integer_product:
        _has_integer_product[place] = _try_integer_product(place)
    return _has_integer_product[place]


def _by_vendor(codes: Tensor, w: Tensor) -> Tensor:
    n, k = w.shape
    rows = codes.reshape(-1, k)
    spare_n, spare_k = -n % _SIZE_MULTIPLE, -k % _SIZE_MULTIPLE
    if spare_k:
        rows = pad(rows, (0, spare_k))
    if spare_n or spare_k:
        w = pad(w, (0, spare_k, 0, spare_n))
    rows, w = (_dense_and_aligned(matrix) for matrix in (rows, w))
    return torch._int_mm(rows, w.t())[:, :n].unflatten(0, codes.shape[:-1])


def _dense_and_aligned(matrix: Tensor) -> Tensor:
    matrix = matrix.contiguous()
    return matrix.clone() if matrix.data_ptr() % 16 else matrix


def int8_product(codes: Tensor, w: Tensor, out: Tensor | None = None) -> Tensor:
    """As kbit.int8_matmul."""
    if out is not None or codes.dtype is not torch.int8 or not _is_for_vendor(codes, w):
        return kbit.int8_matmul(codes, w, out=out)
    return _by_vendor(codes, w).contiguous()


def add_outliers(y: Tensor, x: Tensor, w: Tensor, w_absmax: Tensor, columns: Tensor) -> Tensor:
    """Adds the product of those columns in floating point, and gives them."""
    outliers = x.detach()[..., columns]
    weights = kbit.int8_dequantize(w[:, columns], w_absmax, x.dtype)
    y.view(-1, y.shape[-1]).addmm_(outliers.reshape(-1, len(columns)), weights.t())
    return outliers


def linear8(
    x: Tensor, w: Tensor, w_absmax: Tensor, bias: Tensor | None, threshold: float
) -> Tensor:
    """As kbit.int8_linear."""
    if not _is_for_vendor(x, w, threshold):
        return kbit.int8_linear(x, w, w_absmax, bias, threshold)
    codes, absmax, mask = kbit.int8_quantize(x, threshold)
    columns = None if mask is None else mask.nonzero().view(-1)
    product = _by_vendor(codes, w)
    del codes
    y: Tensor = kbit.int8_rescale(product, absmax, w_absmax, bias, x.dtype)
    del product
    if columns is not None and len(columns):
        add_outliers(y, x, w, w_absmax, columns)
    return y
