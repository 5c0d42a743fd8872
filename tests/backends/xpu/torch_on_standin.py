"""Plays an XPU build of PyTorch for test_xpu_torch.py, and prints what the adaptor did as JSON.

Its argument is the fake libsycl. Importing PyTorch is slow, so one process tries every set-up.
"""

import ctypes
import json
import os
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import kbit
import kbit.bnb
import torch
from kbit import _native
from kbit._frameworks.pytorch import Place, place_of

COUNT, BLOCK = 1000, 256
FIRST_ADAPTER = "Intel(R) oneAPI Unified Runtime over Level-Zero"
SECOND_ADAPTER = FIRST_ADAPTER + " V2"
SINGLE_LIST = {"UR_L0_USE_IMMEDIATE_COMMANDLISTS": "1", "UR_L0_USE_COPY_ENGINE": "0"}

# An installed kbit would be registered by this import, before the set-ups below.
with mock.patch.dict(os.environ, KBIT_BNB="0"):
    import bitsandbytes

sycl = ctypes.CDLL(sys.argv[1])
pointer, size = ctypes.c_void_p, ctypes.c_size_t
sycl.caller_create.restype = sycl.caller_alloc.restype = pointer
sycl.caller_alloc.argtypes = pointer, size
sycl.caller_copy.argtypes = pointer, pointer, pointer, size
sycl.caller_finish.argtypes = (pointer,)

queue = sycl.caller_create(True)
torch._C._xpu_getCurrentRawStream = lambda index: queue
torch.xpu.is_current_stream_capturing = mock.Mock(return_value=False)
kbit.bnb._device_counts = lambda: {"xpu": 1}


def warnings_of_registering(platform, variables):
    torch.xpu.get_device_properties = lambda index: SimpleNamespace(platform_name=platform)
    kbit.bnb.status.warnings.clear()
    with mock.patch.dict(os.environ, variables):
        kbit.bnb.register()
    return list(kbit.bnb.status.warnings)


def quantizes_between_pytorchs_copies(place):
    x = torch.randn(COUNT)
    codes = torch.zeros(COUNT, dtype=torch.uint8)
    source, target, absmax = (sycl.caller_alloc(queue, x.nbytes) for _ in range(3))
    sycl.caller_copy(queue, source, x.data_ptr(), x.nbytes)
    fields = {"dtype": 1, "count": COUNT, "block_size": BLOCK, "input": source, "codes": target}
    fields["absmax"] = absmax
    _native.run("quantize8", place.device.handle, place.stream(), 0, 0, None, **fields)
    sycl.caller_copy(queue, codes.data_ptr(), target, COUNT)
    sycl.caller_finish(queue)
    return torch.equal(codes, kbit.quantize8(x, block_size=BLOCK)[0])


def blocks_on(platform):
    torch.xpu.get_device_properties = lambda index: SimpleNamespace(platform_name=platform)
    adopt = mock.Mock(wraps=_native.adopt_list)
    with mock.patch.dict(os.environ, SINGLE_LIST), mock.patch.object(_native, "adopt_list", adopt):
        Place(torch.device("xpu", 0))
    return adopt.call_args.args[2]


report = {
    "engines": warnings_of_registering(FIRST_ADAPTER, {}),
    "opencl": warnings_of_registering(SECOND_ADAPTER, {"ONEAPI_DEVICE_SELECTOR": "opencl:*"}),
}
report["batches"] = warnings_of_registering(FIRST_ADAPTER, SINGLE_LIST | {"FAKE_SYCL_BATCHES": "1"})
report["served_before"] = sorted(kbit.bnb.status.devices)
report["warnings"] = warnings_of_registering(SECOND_ADAPTER, {})
report["served"] = sorted(kbit.bnb.status.devices)
place = place_of(torch.device("xpu", 0))
report["device"] = place.device.id
report["same_codes"] = quantizes_between_pytorchs_copies(place)
report["same_stream"] = place.stream() == place.stream_of(queue)
report["paged"] = "cget_managed_ptr" in vars(bitsandbytes.functional.lib)
report["blocking"] = [blocks_on(adapter) for adapter in (FIRST_ADAPTER, SECOND_ADAPTER)]
played_gpu = runpy.run_path(str(Path(__file__).parents[2] / "python" / "played_gpu.py"))
report["routes"] = played_gpu["routes"](place.device, place.stream)
torch.xpu.is_current_stream_capturing.return_value = True
try:
    place.stream()
except kbit.UnsupportedError as error:
    report["capture"] = str(error)
print(json.dumps(report))
