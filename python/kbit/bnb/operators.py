"""The kernels of torch.ops.bitsandbytes. Each has the argument names of its operator's schema."""

import inspect
import warnings
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

import kbit
from kbit._frameworks.pytorch import place_of
from kbit.bnb import status, warn
from kbit.bnb.casts import with_casts
from kbit.bnb.codebooks import sorted_copy
from kbit.bnb.optimizers.single import run_operator
from kbit.torch._product4 import product4
from kbit.torch._product8 import add_outliers, int8_product
from kbit.torch._stored import look_up, stored_weight

Kernel = TypeVar("Kernel", bound=Callable[..., Any])
_REPACKED_ROWS = 32
_kernels: dict[str, Callable[..., Any]] = {}
# Destroying a library would undo its registrations.
_libraries: list[torch.library.Library] = []


def kernel(function: Kernel) -> Kernel:
    _kernels[function.__name__] = function
    return function


def with_out(function: Kernel) -> Kernel:
    """For an operator that also has an `.out` overload, which returns nothing."""

    def into(*args: Any, **kwargs: Any) -> None:
        function(*args, **kwargs)

    _kernels[function.__name__ + ".out"] = into
    into.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return kernel(function)


@kernel
def quantize_4bit(
    A: Tensor, blocksize: int, quant_type: str, quant_storage: torch.dtype
) -> tuple[Tensor, Tensor]:
    weight = kbit.quantize4(A, quant_type, blocksize)
    codes = weight.codes
    if spare := -codes.numel() % quant_storage.itemsize:
        codes = torch.nn.functional.pad(codes, (0, spare))
    return codes.view(quant_storage).unsqueeze(1), weight.absmax


@with_out
def dequantize_4bit(
    A: Tensor,
    absmax: Tensor,
    blocksize: int,
    quant_type: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    out: Tensor | None = None,
) -> Tensor:
    return kbit.dequantize4(stored_weight(A, shape, absmax, blocksize, quant_type), dtype, out=out)


@kernel
def quantize_blockwise(A: Tensor, code: Tensor, blocksize: int) -> tuple[Tensor, Tensor]:
    rising = sorted_copy("code", code)
    codes, absmax = kbit.quantize8(A, blocksize, rising.values if rising else code)
    return rising.to_original(codes) if rising else codes, absmax


@with_out
def dequantize_blockwise(
    A: Tensor,
    absmax: Tensor,
    code: Tensor,
    blocksize: int,
    dtype: torch.dtype,
    out: Tensor | None = None,
) -> Tensor:
    try:
        return kbit.dequantize8(A, absmax, blocksize, code, dtype, out=out)
    except kbit.UnsupportedError:
        # A codebook first seen during a capture cannot be read, but the graph can index it.
        if not place_of(A.device).is_capturing():
            raise
    values = look_up(A, code, absmax, blocksize).view(A.shape)
    return values.to(dtype) if out is None else out.copy_(values)


def _undo_repacking(codes: Tensor, absmax: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """From the layout of bitsandbytes' AVX-512 kernel, in which a layer may have been pickled.

    For each 32 rows and two columns, 32 bytes hold the 64 values: first the low nibbles.
    """
    packed = codes.reshape(-1, shape[1] // 2, _REPACKED_ROWS)
    values = torch.cat([packed & 15, packed >> 4], -1)
    return (values[..., ::2] << 4 | values[..., 1::2]).mT, absmax.T.float()


@with_out
def gemv_4bit(
    A: Tensor,
    B: Tensor,
    shapeB: Sequence[int],
    absmax: Tensor,
    code: Tensor,
    blocksize: int,
    out: Tensor | None = None,
) -> Tensor:
    if absmax.is_cpu and absmax.dim() == 2 and absmax.dtype == torch.bfloat16:
        B, absmax = _undo_repacking(B, absmax, shapeB)
    weight = stored_weight(B, shapeB, absmax, blocksize, "nf4", codebook=code)
    return product4(A, weight) if out is None else kbit.matmul4(A, weight, out=out)


@kernel
def gemm_4bit(
    A: Tensor,
    B: Tensor,
    shapeB: Sequence[int],
    absmax: Tensor,
    blocksize: int,
    quant_type: str,
    bias: Tensor | None = None,
    absmax_8bit: Tensor | None = None,
    absmax_code: Tensor | None = None,
    absmax_offset: Tensor | None = None,
) -> Tensor:
    nested = absmax_8bit, absmax_code, absmax_offset
    return product4(A, stored_weight(B, shapeB, absmax, blocksize, quant_type, *nested), bias)


@with_out
def int8_linear_matmul(A: Tensor, B: Tensor, out: Tensor | None = None) -> Tensor:
    return int8_product(A, B, out)


@kernel
def int8_vectorwise_quant(
    A: Tensor, threshold: float = 0.0
) -> tuple[Tensor, Tensor, Tensor | None]:
    codes, absmax, outliers = kbit.int8_quantize(A, threshold)
    return codes, absmax, None if outliers is None else outliers.nonzero().view(-1)


@kernel
def int8_vectorwise_dequant(A: Tensor, stats: Tensor) -> Tensor:
    return kbit.int8_dequantize(A, stats.float())


@kernel
def int8_double_quant(A: Tensor, threshold: float = 0.0) -> tuple[Tensor | None, ...]:
    by_row, row_absmax, outliers = int8_vectorwise_quant(A, threshold)
    by_column, column_absmax, _ = kbit.int8_quantize(A, threshold, per="column")
    return by_row, by_column, row_absmax, column_absmax, outliers


@kernel
def int8_mm_dequant(
    A: Tensor,
    row_stats: Tensor,
    col_stats: Tensor,
    dtype: torch.dtype | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    dtype = dtype or torch.float16
    return kbit.int8_rescale(
        A, row_stats, col_stats, None if bias is None else bias.to(dtype), dtype
    )


@kernel
def int8_scaled_mm(
    A: Tensor,
    B: Tensor,
    row_stats: Tensor,
    col_stats: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    return int8_mm_dequant(int8_product(A, B), row_stats, col_stats, dtype, bias)


@kernel
def int8_mixed_scaled_mm(
    A: Tensor,
    CA: Tensor,
    CB: Tensor,
    SCA: Tensor,
    SCB: Tensor,
    outlier_cols: Tensor | None = None,
    bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    result = int8_scaled_mm(CA, CB, SCA, SCB, bias, A.dtype)
    if outlier_cols is None or not outlier_cols.numel():
        return result, A.new_empty(0)
    return result, add_outliers(result, A, CB, SCB, outlier_cols)


@kernel
def optimizer_update_32bit(
    optimizer_name: str,
    g: Tensor,
    p: Tensor,
    state1: Tensor,
    state2: Tensor | None,
    unorm_vec: Tensor | None,
    max_unorm: float,
    param_norm: float,
    beta1: float,
    beta2: float,
    beta3: float,
    alpha: float,
    eps: float,
    weight_decay: float,
    step: int,
    lr: float,
    gnorm_scale: float,
    skip_zeros: bool = False,
) -> None:
    """The kernel works out both norms itself, so it has no use for param_norm."""
    run_operator(locals())


@kernel
def optimizer_update_8bit_blockwise(
    optimizer_name: str,
    g: Tensor,
    p: Tensor,
    state1: Tensor,
    state2: Tensor | None,
    beta1: float,
    beta2: float,
    beta3: float,
    alpha: float,
    eps: float,
    step: int,
    lr: float,
    qmap1: Tensor,
    qmap2: Tensor | None,
    absmax1: Tensor,
    absmax2: Tensor | None,
    weight_decay: float,
    gnorm_scale: float,
    skip_zeros: bool = False,
) -> None:
    run_operator(locals())


def _schema_arguments(name: str) -> list[str] | None:
    base, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.bitsandbytes, base, None), overload or "default", None)
    return None if operator is None else [argument.name for argument in operator._schema.arguments]


def _replace(library: Any, name: str, function: Callable[..., Any], key: str) -> None:
    # Every version of PyTorch warns of it.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if "allow_override" in inspect.signature(library.impl).parameters:
            library.impl(name, function, key, allow_override=True)
        else:
            torch.library._impls.discard(f"bitsandbytes/{name}/{key}")
            library.impl(name, function, key)


def register() -> None:
    library = torch.library.Library("bitsandbytes", "IMPL")
    _libraries.append(library)
    for name, function in _kernels.items():
        expected = list(inspect.signature(function).parameters)
        if name + ".out" in _kernels:
            expected.remove("out")
        found = _schema_arguments(name)
        if found != expected:
            # An operator that is absent, as gemm_4bit is from 0.49, is no fault.
            if found is not None:
                warn(f"bitsandbytes keeps its operator {name}, whose arguments have changed")
            continue
        if not name.startswith("optimizer"):
            function = with_casts(function)
        try:
            for key in map(str.upper, status.devices):
                _replace(library, name, torch.compiler.disable(function), key)
        except (AttributeError, RuntimeError) as error:
            warn(f"bitsandbytes keeps its operator {name}: {error}")
            continue
        status.operators.append(name)
