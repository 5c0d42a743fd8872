"""The Level Zero handles behind PyTorch's XPU streams, each of which is a sycl::queue.

They come from the members that sycl::get_native calls, in the libsycl that PyTorch has loaded.
"""

import ctypes
import functools
import os
import re
from typing import Any

from kbit import _native
from kbit._devices import Device, adopted_device
from kbit._errors import DeviceError

_LEVEL_ZERO = 2  # of sycl::backend
# SYCL's first adapter spreads a queue over several command lists, unless it is told not to.
_SINGLE_LIST = {"UR_L0_USE_IMMEDIATE_COMMANDLISTS": "1", "UR_L0_USE_COPY_ENGINE": "0"}
_REMEDY = "set " + " and ".join(f"{name}={value}" for name, value in _SINGLE_LIST.items())


class _Object(ctypes.Structure):
    """Room for a sycl::context or device. At this size it is returned through memory, as they are.

    It is never destroyed, which keeps the adopted context alive.
    """

    _fields_ = [("words", ctypes.c_void_p * 8)]


def is_first_adapter(platform_name: str) -> bool:
    """It waits only for its own last event, so PyTorch would not wait for a trailing kbit op."""
    return not platform_name.endswith("V2")


def check_adapter(platform_name: str) -> None:
    """Work on one command list is in order with a queue only if the queue uses no other."""
    is_told = all(os.environ.get(name) == value for name, value in _SINGLE_LIST.items())
    if not is_told and is_first_adapter(platform_name):
        raise DeviceError(f"this SYCL runtime spreads a stream over several engines; {_REMEDY}")


class Runtime:
    """The libsycl in `maps`, the text of /proc/self/maps."""

    def __init__(self, maps: str) -> None:
        found = re.search(r"/.*/libsycl(-preview)?\.so[.\d]*$", maps, re.MULTILINE)
        if not found:
            raise DeviceError("PyTorch has loaded no libsycl, so its streams cannot be shared")
        self._library = ctypes.CDLL(found[0])

    def _call(self, member: str, result: Any, *arguments: Any) -> Any:
        """`member` is the mangled name of a const member function, after its namespace."""
        try:
            function = self._library["_ZNK4sycl3_V1" + member]
        except AttributeError as error:
            raise DeviceError(f"this SYCL runtime hides its Level Zero handles: {error}") from None
        function.restype = result
        return function(*arguments)

    def _native(self, queue: int, getter: str, kind: str) -> int:
        owner = self._call(getter, _Object, ctypes.c_void_p(queue))
        return self._call(kind + "9getNativeEv", ctypes.c_size_t, ctypes.byref(owner))

    def device(self, queue: int) -> Device:
        if (
            self._call("5queue11get_backendEv", ctypes.c_byte, ctypes.c_void_p(queue))
            != _LEVEL_ZERO
        ):
            raise DeviceError("its streams do not run on Level Zero; unset ONEAPI_DEVICE_SELECTOR")
        context = self._native(queue, "5queue11get_contextEv", "7context")
        return adopted_device(
            "xpu", context, self._native(queue, "5queue10get_deviceEv", "6device")
        )

    def command_list(self, queue: int) -> int:
        is_immediate = ctypes.c_int32()
        arguments = ctypes.c_void_p(queue), ctypes.byref(is_immediate)
        handle = self._call("5queue9getNativeERi", ctypes.c_size_t, *arguments)
        if not is_immediate.value:
            # SYCL holds work back in a batch, which kbit's would overtake.
            raise DeviceError(f"its streams submit work in batches; {_REMEDY}")
        return handle


@functools.cache
def stream_for(runtime: Runtime, owner: Device, blocking: bool, queue: int) -> int:
    """The kbit_stream of a queue. PyTorch keeps its queues until the process ends."""
    return _native.adopt_list(owner.handle, runtime.command_list(queue), blocking)
