"""A stand-in for bitsandbytes' native library: paged memory, and the kernels that unsloth calls.

They take bare addresses, as the C functions do, and so trust their caller for the sizes.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import torch

from kbit import _native
from kbit._blockwise import CODEBOOK4_SIZE, CODEBOOK8_SIZE, TYPES4
from kbit._frameworks.pytorch import TorchCall, paged_addresses
from kbit._types import FLOATS
from kbit.bnb import status

_DTYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def wrap_get_ptr(original: Callable[..., Any]) -> Callable[..., Any]:
    def get_ptr(A: torch.Tensor | None) -> Any:
        """The tensor tells its device, and lets a codebook be read once and not on each call."""
        pointer = original(A)
        if pointer is not None:
            pointer.tensor = A
        return pointer

    return get_ptr


def _value(argument: Any) -> Any:
    return getattr(argument, "value", argument) or 0


@functools.cache
def _token(where: torch.device) -> torch.Tensor:
    return torch.empty(0, device=where)


def _on_gpu(index: int | None = None) -> TorchCall:
    index = torch.get_device_module(status.gpu).current_device() if index is None else index
    return TorchCall("the current device", _token(torch.device(status.gpu, index)))


def _begin(pointer: Any, stream: Any) -> TorchCall:
    """On the device of the pointer's tensor, if it came from get_ptr, or else the current one."""
    if hasattr(pointer, "tensor"):
        call = TorchCall("A", pointer.tensor)
    else:
        call = _on_gpu() if status.gpu else TorchCall("A", _token(torch.device("cpu")))
    if call.device.backend != "cpu":
        call.stream = call.place.stream_of(_value(stream))
    return call


def _codebook(call: TorchCall, code: Any, size: int) -> int:
    if hasattr(code, "tensor"):
        return call.codebook("code", code.tensor, size)
    return call.codebook_at(_value(code), size)


def _dequantize(
    dtype: str,
    type4: str | None,
    code: Any,
    A: Any,
    absmax: Any,
    out: Any,
    blocksize: Any,
    n: Any,
    stream: Any = None,
) -> None:
    call = _begin(A, stream)
    stored = {"block_size": _value(blocksize), "codes": _value(A), "absmax": _value(absmax)}
    result = {"dtype": FLOATS[dtype], "count": _value(n), "output": _value(out)}
    if type4:
        call.run("dequantize4", weight=_native.pack_weight4(type=TYPES4[type4], **stored), **result)
    else:
        call.run("dequantize8", codebook=_codebook(call, code, CODEBOOK8_SIZE), **stored, **result)


def _gemv(
    dtype: str,
    outputs: Any,
    rows: Any,
    k: Any,
    A: Any,
    B: Any,
    absmax: Any,
    code: Any,
    out: Any,
    lda: Any,
    ldb: Any,
    ldc: Any,
    blocksize: Any,
    stream: Any = None,
) -> None:
    """One row times dense codes, whatever `rows` and the leading dimensions say."""
    call = _begin(A, stream)
    weight = _native.pack_weight4(
        type=TYPES4["nf4"],
        block_size=_value(blocksize),
        codes=_value(B),
        absmax=_value(absmax),
        codebook=_codebook(call, code, CODEBOOK4_SIZE),
    )
    sizes = {"m": 1, "n": _value(outputs), "k": _value(k)}
    call.run("matmul4", dtype=FLOATS[dtype], x=_value(A), weight=weight, y=_value(out), **sizes)


def _allocate_paged(size: Any) -> int:
    """Never freed: bitsandbytes keeps every paged tensor until the process ends."""
    address = _native.allocate(_on_gpu().device.handle, _value(size), True)
    paged_addresses.add(address)
    return address


def _prefetch(pointer: Any, size: Any, device_index: Any) -> None:
    to_host = _value(device_index) < 0
    call = _on_gpu(None if to_host else _value(device_index))
    _native.prefetch(call.device.handle, call.stream, _value(pointer), _value(size), to_host)


def _fill(element: Any, pointer: Any, _unused: Any, value: Any, count: Any) -> None:
    pattern = bytes(element(_value(value)))
    call, size = _on_gpu(), len(pattern) * _value(count)
    if len(set(pattern)) == 1:
        _native.fill(call.device.handle, call.stream, _value(pointer), size, pattern[0])
    else:
        _native.synchronize(call.device.handle, call.stream)
        memory = (ctypes.c_char * size).from_address(_value(pointer))
        torch.frombuffer(memory, dtype=torch.float32).fill_(_value(value))


class _Symbol(functools.partial[Any]):
    """Has the attributes of a C function, which callers set, and test for as a sign of life."""

    restype: Any = ctypes.c_int
    argtypes: Any = None


class Library:
    """Any other symbol is the original library's, or raises its error."""

    def __init__(self, original: Any) -> None:
        self._original = original
        symbols: dict[str, Any] = {}
        for suffix, dtype in _DTYPES.items():
            name = f"cdequantize_blockwise_{suffix}"
            symbols[name] = _Symbol(_dequantize, dtype, None)
            for type4 in TYPES4:
                symbols[f"{name}_{type4}"] = _Symbol(_dequantize, dtype, type4)
            # The second is its name in the library for Intel GPUs.
            for name in ("cgemm_4bit_inference_naive", "cgemv_4bit_inference"):
                symbols[f"{name}_{suffix}"] = _Symbol(_gemv, dtype)
        if status.gpu == "cuda":
            symbols["compiled_with_cuda"] = True
        if status.gpu:
            symbols["cget_managed_ptr"] = _Symbol(_allocate_paged)
            symbols["cprefetch"] = _Symbol(_prefetch)
            symbols["cfill_fp32"] = _Symbol(_fill, ctypes.c_float)
            symbols["cfill_uint8"] = _Symbol(_fill, ctypes.c_uint8)
        vars(self).update(symbols)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_original"), name)

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)
