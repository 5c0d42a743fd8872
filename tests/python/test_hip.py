"""The binding and the adaptor on the hip plugin of $KBIT_BUILD_DIR, with its stand-in runtime."""

import os
from pathlib import Path

import pytest

BINDING = """
import ctypes, os, numpy, kbit

runtime = ctypes.CDLL(os.environ["LD_PRELOAD"])
gpu = kbit.device()
assert (gpu.id, gpu.arch) == ("hip:0", "gfx1151"), gpu

def copy(target, source, size):
    pointer, by_address = ctypes.c_void_p, 4
    arguments = pointer(target), pointer(source), ctypes.c_size_t(size), by_address, None
    assert not runtime.hipMemcpyAsync(*arguments) and not runtime.hipStreamSynchronize(None)

def upload(host):
    array = kbit.Array(host.shape, host.dtype.name, gpu)
    copy(array.address, host.ctypes.data, host.nbytes)
    return array

def download(array):
    host = numpy.empty(array.shape, array.dtype)
    copy(host.ctypes.data, array.address, host.nbytes)
    return host

random = numpy.random.default_rng(0)
w, x = (random.standard_normal((rows, 256)).astype("float16") for rows in (96, 20))
on_cpu, on_gpu = kbit.quantize4(w, nested=True), kbit.quantize4(upload(w), nested=True)
assert (download(on_gpu.codes) == on_cpu.codes).all()
want = x.astype("float64") @ kbit.dequantize4(on_cpu).astype("float64").T
error = download(kbit.matmul4(upload(x), on_gpu)) - want
assert numpy.linalg.norm(error) < 6e-4 * numpy.linalg.norm(want)
"""

# A ROCm build of PyTorch has loaded the HIP runtime but not libc10_cuda. It may name no version,
# and may have no torch.distributed.
ADAPTOR = """
import sys, torch

distributed = torch.distributed
del torch.distributed
sys.modules["torch.distributed"] = None
import kbit.bnb
from kbit._frameworks import pytorch

torch.version.hip = None
torch._C._cuda_getCurrentRawStream = lambda index: 0
libraries = pytorch.loaded_libraries().replace("libc10_cuda", "libc10_hip")
pytorch.loaded_libraries = lambda: libraries
assert kbit.bnb._refusal("cuda", 1) is None
assert pytorch.place_of(torch.device("cuda", 0)).device.id == "hip:0"
assert "hip:1" in kbit.bnb._refusal("cuda", 2)

# A dispatch mode needs it.
torch.distributed = sys.modules["torch.distributed"] = distributed
import played_gpu

played_gpu.check(played_gpu.routes(kbit.device("hip:0")))
"""


@pytest.fixture
def stand_in():
    build = Path(os.environ.get("KBIT_BUILD_DIR", "/nonexistent"))
    runtime = build / "tests/backends/hip/libamdhip64-stand-in-6.so"
    if not runtime.exists():
        required = os.environ.get("CI") == "true" and build.exists()
        (pytest.fail if required else pytest.skip)("needs the stand-in GPU of KBIT_BUILD_DIR")
    return {"LD_PRELOAD": str(runtime), "KBIT_PLUGIN_PATH": str(build / "backends/hip")}


def test_the_binding_runs_on_hip(python, stand_in):
    trace = python("-c", BINDING, KBIT_BACKEND="rocm", KBIT_LOG="trace", **stand_in).stderr
    assert "op=matmul4 device=hip:0 kernel=matrix_short" in trace


def test_a_device_that_is_opened_first_gets_pytorchs_runtime(python, stand_in, tmp_path):
    library = tmp_path / "torch/lib/libamdhip64.so"
    library.parent.mkdir(parents=True)
    library.symlink_to(stand_in.pop("LD_PRELOAD"))
    (tmp_path / "torch/__init__.py").write_text("raise SystemExit('imported')")
    program = f"import sys, kbit; sys.path.insert(0, {str(tmp_path)!r}); kbit.device('hip')"
    assert f"from {library}" in python("-c", program, KBIT_LOG="info", **stand_in).stderr


def test_the_adaptor_chooses_hip_and_the_vendor_route(python, stand_in):
    python("-c", ADAPTOR, **stand_in)
