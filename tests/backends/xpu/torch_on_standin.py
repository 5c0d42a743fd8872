"""Plays an XPU build of PyTorch for test_xpu_torch.py, and prints what the adaptor did as JSON.

Arguments: the fake libsycl, "list" or "queue", and the name of the SYCL platform.
"""

import ctypes
import json
import sys
from types import SimpleNamespace

import kbit
import kbit.bnb
import torch
from kbit import _native
from kbit._frameworks.pytorch import place_of

COUNT, BLOCK = 1000, 256
library, submission, platform = sys.argv[1:]
sycl = ctypes.CDLL(library)
pointer, size = ctypes.c_void_p, ctypes.c_size_t
sycl.caller_create.restype = sycl.caller_alloc.restype = pointer
sycl.caller_alloc.argtypes = pointer, size
sycl.caller_copy.argtypes = pointer, pointer, pointer, size
sycl.caller_finish.argtypes = (pointer,)

queue = sycl.caller_create(submission == "list")
capturing = []
torch._C._xpu_getCurrentRawStream = lambda index: queue
torch.xpu.get_device_properties = lambda index: SimpleNamespace(platform_name=platform)
torch.xpu.is_current_stream_capturing = lambda: bool(capturing)
kbit.bnb._device_counts = lambda: {"xpu": 1}


def quantizes_between_pytorchs_copies(place):
    x = torch.randn(COUNT)
    codes = torch.zeros(COUNT, dtype=torch.uint8)
    source, target, absmax = (sycl.caller_alloc(queue, x.nbytes) for _ in range(3))
    sycl.caller_copy(queue, source, x.data_ptr(), x.nbytes)
    fields = {"dtype": 1, "count": COUNT, "block_size": BLOCK, "input": source, "codes": target}
    _native.run("quantize8", place.device.handle, place.stream(), 0, None, absmax=absmax, **fields)
    sycl.caller_copy(queue, codes.data_ptr(), target, COUNT)
    sycl.caller_finish(queue)
    return torch.equal(codes, kbit.quantize8(x, block_size=BLOCK)[0])


import bitsandbytes  # noqa: E402

kbit.bnb.register()
report = {"served": sorted(kbit.bnb.status.devices), "warnings": kbit.bnb.status.warnings}
if report["served"]:
    place = place_of(torch.device("xpu", 0))
    report["device"] = place.device.id
    report["same_codes"] = quantizes_between_pytorchs_copies(place)
    report["same_stream"] = place.stream() == place.stream_of(queue)
    report["paged"] = "cget_managed_ptr" in vars(bitsandbytes.functional.lib)
    capturing.append(True)
    try:
        place.stream()
    except kbit.UnsupportedError as error:
        report["capture"] = str(error)
print(json.dumps(report))
