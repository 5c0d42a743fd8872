"""PyTorch tensors, on PyTorch's current stream, allocator and threads."""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kbit._devices import Device, device
from kbit._errors import ArgumentError, DeviceError, UnsupportedError
from kbit._frameworks import sycl
from kbit._frameworks.call import Call, Operand
from kbit._types import ITEM_SIZES, ArrayLike, Shape

DTYPES = {name: getattr(torch, name) for name in ITEM_SIZES}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__

# Blocks of paged memory. Their tensors claim to be on the CPU, and any GPU can use them.
paged_addresses: set[int] = set()


def loaded_libraries() -> str:
    with contextlib.suppress(OSError):
        return Path("/proc/self/maps").read_text(errors="replace")
    return ""


def gpu_backend() -> str:
    """What PyTorch's "cuda" means here. Some ROCm builds leave torch.version.hip unset."""
    libraries = loaded_libraries()
    is_rocm = "libamdhip64" in libraries and "libc10_cuda" not in libraries
    return "hip" if is_rocm or torch.version.hip else "cuda"


class Place:
    """A PyTorch device, and the kbit device that serves it."""

    def __init__(self, where: torch.device) -> None:
        self.where = where
        self.stream: Callable[[], int] = int
        self.stream_of: Callable[[int], int] = int
        """From the address of one of PyTorch's streams to the kbit_stream."""
        self.threads: Callable[[], int] = int
        self.is_capturing: Callable[[], bool] = bool
        self.device: Device
        if where.type == "cpu":
            self.device = device("cpu")
            if not os.environ.get("KBIT_NUM_THREADS", "").strip():
                self.threads = torch.get_num_threads
        elif where.type == "cuda":
            self.device = device(f"{gpu_backend()}:{where.index}")
            self.stream = functools.partial(torch._C._cuda_getCurrentRawStream, where.index)
            self.is_capturing = torch.cuda.is_current_stream_capturing
        elif where.type == "xpu":
            self._share_xpu_context()
        else:
            raise DeviceError(f"kbit does not run on PyTorch's {where.type} device")

    def _share_xpu_context(self) -> None:
        runtime = sycl.Runtime(loaded_libraries())
        sycl.check_adapter(torch.xpu.get_device_properties(self.where.index).platform_name)
        queue = functools.partial(torch._C._xpu_getCurrentRawStream, self.where.index)
        self.device = runtime.device(queue())
        self.stream_of = functools.partial(sycl.stream_for, runtime, self.device)
        self.is_capturing = getattr(torch.xpu, "is_current_stream_capturing", bool)
        self.stream_of(queue())

        def stream() -> int:
            if self.is_capturing():
                raise UnsupportedError("an XPU graph cannot record kbit's ops; set KBIT_BNB=0")
            return self.stream_of(queue())

        self.stream = stream

    def workspace(self, size: int) -> tuple[torch.Tensor, int]:
        memory = torch.empty(size, dtype=torch.uint8, device=self.where)
        return memory, memory.data_ptr()


place_of = functools.cache(Place)


def _address(name: str, tensor: torch.Tensor) -> int:
    reason = "its storage has been freed"
    if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
        reason = f"it is a {type(tensor).__name__}; pass the plain tensor that it wraps"
    elif tensor.is_meta:
        reason = "it is on the meta device"
    elif tensor.layout != torch.strided:
        reason = f"its layout is {tensor.layout}"
    else:
        try:
            if tensor.untyped_storage().nbytes() or not tensor.numel():
                return tensor.data_ptr()
        except RuntimeError as error:
            reason = str(error)
    raise ArgumentError(f"{name} has no storage that kbit can use: {reason}")


def forget_with(owner: object, table: dict[int, Any]) -> object:
    """While the result is kept, the owner's end removes its id from the table."""
    key = id(owner)
    return weakref.ref(owner, lambda _: table.pop(key, None))


# By id of the tensor: (a weak reference that drops the entry, what was read, the handle).
_codebooks: dict[int, tuple[object, tuple[int, ...], int]] = {}


class TorchCall(Call):
    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        where = tensor.device
        if where.type == "meta":
            _address(name, tensor)
        self.place = place_of(where)
        super().__init__(name, self.place.device)
        self.stream = self.place.stream()
        self.threads = self.place.threads()

    def describe(self, name: str, array: ArrayLike) -> Operand:
        if not isinstance(array, torch.Tensor):
            raise ArgumentError(
                f"{name} is a {type(array).__name__}, but {self.first_name} is a PyTorch tensor"
            )
        # Params4bit would send each of these reads through Python.
        with torch._C.DisableTorchFunctionSubclass():
            address = _address(name, array)
            if array.device != self.place.where and (
                array.untyped_storage().data_ptr() not in paged_addresses
            ):
                raise self.wrong_device(name, array.device)
            dtype = _NAMES.get(array.dtype) or str(array.dtype).removeprefix("torch.")
            strides = None if array.is_contiguous() else array.stride()
            return Operand(address, dtype, tuple(array.shape), strides, True, not array.is_neg())

    def dense_copy(self, name: str, array: ArrayLike) -> ArrayLike:
        return array.detach().clone(memory_format=torch.contiguous_format)

    def copy_back(self, target: ArrayLike, source: ArrayLike) -> None:
        target.detach().copy_(source)

    def empty(self, shape: Shape, dtype: str) -> tuple[ArrayLike, int]:
        tensor = torch.empty(shape, dtype=DTYPES[dtype], device=self.place.where)
        return tensor, tensor.data_ptr()

    def codebook(self, name: str, values: ArrayLike | None, size: int) -> int:
        """Reading a GPU tensor waits for its stream, so each is read once."""
        if self.device.backend == "cpu" or not isinstance(values, torch.Tensor):
            return super().codebook(name, values, size)
        key = id(values)
        version = 0 if values.is_inference() else values._version
        seen = (self.describe(name, values).address, version, size)
        if key not in _codebooks or _codebooks[key][1] != seen:
            if self.place.is_capturing():
                raise UnsupportedError(
                    f"{name} cannot be read during a graph capture; run the call once before it"
                )
            forget = forget_with(values, _codebooks)
            _codebooks[key] = forget, seen, super().codebook(name, values, size)
        return _codebooks[key][2]
