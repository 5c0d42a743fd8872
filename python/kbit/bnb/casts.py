"""Operands of types that bitsandbytes' Python kernels take and kbit's ops do not."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import kbit

_SCALES = {"absmax", "code", "stats", "row_stats", "col_stats", "SCA", "SCB"}
# Their results have the type of A.
_PRODUCTS = {"gemv_4bit", "gemm_4bit", "int8_mixed_scaled_mm"}


def _narrowed(name: str, value: Any) -> Any:
    if value is torch.float64 and name == "dtype":
        return torch.float32
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.float() if name in _SCALES or value.dtype is torch.float64 else value
    return value


def with_casts(function: Callable[..., Any]) -> Callable[..., Any]:
    """A refused call has written nothing, and is tried again with f64 and all scales as f32."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        try:
            return function(*args, **kwargs)
        except kbit.ArgumentError:
            given = signature.bind(*args, **kwargs).arguments
            cast = {name: _narrowed(name, value) for name, value in given.items()}
            if all(cast[name] is value for name, value in given.items()):
                raise
        result = function(**cast)
        if cast.get("out") is not given.get("out"):
            given["out"].copy_(cast["out"])
        dtype = given["A"].dtype if function.__name__ in _PRODUCTS else given.get("dtype")
        if dtype is not torch.float64 or result is None:
            return result
        return result.double() if isinstance(result, Tensor) else tuple(map(Tensor.double, result))

    return kernel
