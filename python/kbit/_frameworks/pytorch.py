"""PyTorch tensors, on PyTorch's current stream, allocator and threads."""

import contextlib
import ctypes
import functools
import os
import weakref
from array import array as host_array
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from kbit._devices import Codebook, Device, device
from kbit._errors import ArgumentError, DeviceError, UnsupportedError
from kbit._frameworks import sycl
from kbit._frameworks.call import Call, Operand
from kbit._types import ITEM_SIZES, ArrayLike, Shape

DTYPES = {name: getattr(torch, name) for name in ITEM_SIZES}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_PLAIN_DISPATCH = torch.Tensor.__torch_dispatch__
# Params4bit would send each read of an attribute through Python.
plain_methods = getattr(torch._C, "DisableTorchFunctionSubclass", contextlib.nullcontext)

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


def _raw_stream(kind: str, attribute: str, index: int) -> Callable[[], int]:
    """What gives the current stream. The public way takes microseconds."""
    if quick := getattr(torch._C, f"_{kind}_getCurrentRawStream", None):
        return functools.partial(quick, index)
    return lambda: int(getattr(getattr(torch, kind).current_stream(index), attribute))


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
            self.stream = _raw_stream("cuda", "cuda_stream", where.index)
            self.is_capturing = torch.cuda.is_current_stream_capturing
        elif where.type == "xpu":
            self._share_xpu_context()
        else:
            raise DeviceError(f"kbit does not run on PyTorch's {where.type} device")

    def _share_xpu_context(self) -> None:
        runtime = sycl.Runtime(loaded_libraries())
        platform = torch.xpu.get_device_properties(self.where.index).platform_name
        sycl.check_adapter(platform)
        queue = _raw_stream("xpu", "sycl_queue", self.where.index)
        self.device = runtime.device(queue())
        blocking = sycl.is_first_adapter(platform)
        self.stream_of = functools.partial(sycl.stream_for, runtime, self.device, blocking)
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


def _bytes_spanned(tensor: torch.Tensor) -> int:
    count = tensor.numel()
    if not tensor.is_contiguous():
        count = 1 + sum(
            (n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True)
        )
    return count * tensor.itemsize


def _address(name: str, tensor: torch.Tensor, storages: list[object]) -> int:
    """`storages` then keeps the memory alive, should another thread give the tensor other data."""
    reason = "its storage has been freed"
    if type(tensor).__torch_dispatch__ is not _PLAIN_DISPATCH:
        reason = f"it is a {type(tensor).__name__}; pass the plain tensor that it wraps"
    elif tensor.is_meta:
        reason = "it is on the meta device"
    elif tensor.layout != torch.strided:
        reason = f"its layout is {tensor.layout}"
    else:
        try:
            storages.append(storage := tensor.untyped_storage())
            held, start = storage.nbytes(), int(tensor.storage_offset()) * tensor.itemsize
            if not tensor.numel():
                return 0
            if held >= start + _bytes_spanned(tensor):
                return storage.data_ptr() + start
            if held:
                reason = f"its storage has shrunk to {held} bytes"
        except RuntimeError as error:
            reason = str(error)
    raise ArgumentError(f"{name} has no storage that kbit can use: {reason}")


def forget_with(owner: object, table: dict[int, Any]) -> object:
    """While the result is kept, the owner's end removes its id from the table."""
    key = id(owner)
    return weakref.ref(owner, lambda _: table.pop(key, None))


# By id of a GPU tensor: (a weak reference that drops the entry, what was read, the content).
_contents: dict[int, tuple[object, tuple[int, ...], bytes]] = {}
# A graph may point to these for as long as the process lives.
_captured_codebooks: set[Codebook] = set()


def _content(values: torch.Tensor) -> bytes:
    if values.is_cpu and values.dtype is torch.float32 and values.is_contiguous():
        storage, size = values.untyped_storage(), values.nbytes
        start = int(values.storage_offset()) * values.itemsize
        if type(values) is torch.Tensor and start + size <= storage.nbytes():
            return ctypes.string_at(storage.data_ptr() + start, size)
    _address("codebook", values, [])
    return host_array("f", values.flatten().tolist()).tobytes()


def _stamp(values: torch.Tensor) -> tuple[int, ...]:
    """An inference tensor has no version."""
    return values.data_ptr(), values.nbytes, -1 if values.is_inference() else values._version


def codebook_content(values: torch.Tensor) -> bytes | None:
    """Its values as f32. Reading a GPU tensor waits for its stream, so each is read only once.

    A graph capture cannot wait, and gets None for a tensor that has not been read.
    """
    if entry := _contents.get(id(values)):
        # _stamp, without the call that a layer would make twice for each product.
        address, size, version = entry[1]
        is_same = version < 0 or version == values._version
        if is_same and address == values.data_ptr() and size == values.nbytes:
            return entry[2]
    if values.is_cpu:
        return _content(values)
    if place_of(values.device).is_capturing():
        return None
    entry = _contents[id(values)] = forget_with(values, _contents), _stamp(values), _content(values)
    return entry[2]


def forget_content(values: torch.Tensor) -> None:
    _contents.pop(id(values), None)


def note_copy(original: torch.Tensor, copy: torch.Tensor) -> None:
    """Spares codebook_content the reading of a fresh copy."""
    entry = _contents.get(id(original))
    if entry and entry[1] == _stamp(original):
        _contents[id(copy)] = forget_with(copy, _contents), _stamp(copy), entry[2]


class TorchCall(Call):
    def __init__(self, name: str, tensor: torch.Tensor) -> None:
        where = tensor.device
        if where.type == "meta":
            _address(name, tensor, [])
        self.place = place_of(where)
        super().__init__(name, self.place.device)
        self.stream = self.place.stream()
        self.threads = self.place.threads()
        self._storages: list[object] = []

    def describe(self, name: str, array: ArrayLike) -> Operand:
        if not isinstance(array, torch.Tensor):
            raise ArgumentError(
                f"{name} is a {type(array).__name__}, but {self.first_name} is a PyTorch tensor"
            )
        with plain_methods():
            address = _address(name, array, self._storages)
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

    def mark_written(self, array: ArrayLike) -> None:
        if not array.is_inference():
            torch.autograd.graph.increment_version(array)

    def codebook(self, name: str, values: ArrayLike | None, size: int) -> int:
        if not isinstance(values, torch.Tensor):
            return super().codebook(name, values, size)
        self._checked(name, values, ("float32",), size)
        content = codebook_content(values)
        if content is None:
            raise UnsupportedError(
                f"{name} cannot be read during a graph capture; run the call once before it"
            )
        return self.codebook_of(content)

    def codebook_of(self, content: bytes) -> Codebook:
        handle = super().codebook_of(content)
        if not handle.is_standard and self.place.is_capturing():
            _captured_codebooks.add(handle)
        return handle
