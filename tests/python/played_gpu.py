"""PyTorch's CPU plays a GPU whose driver is a stand-in.

Each tensor lies in the driver's paged memory, and each of PyTorch's ops first waits for kbit's
stream, as it would by running on it.
"""

import ctypes
from unittest import mock

import kbit
import torch
from kbit import _native
from kbit._frameworks.pytorch import place_of
from kbit.torch import _shortcuts
from kbit.torch._product4 import product4
from kbit.torch._product8 import linear8
from torch.utils._python_dispatch import TorchDispatchMode

N, K = 64, 128


class Played(TorchDispatchMode):
    def __init__(self, device, stream):
        super().__init__()
        self.device, self.stream, self.ops = device, stream, set()

    def upload(self, tensor):
        address = _native.allocate(self.device.handle, tensor.nbytes + 16, True)
        memory = (ctypes.c_char * (tensor.nbytes + 16)).from_address(address)
        values = torch.frombuffer(memory, dtype=tensor.dtype)[: tensor.numel()]
        return values.view(tensor.shape).copy_(tensor)

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        _native.synchronize(self.device.handle, self.stream())
        self.ops.add(function.overloadpacket.__name__)
        result = function(*args, **(kwargs or {}))
        is_new = torch.is_tensor(result) and not function._schema.returns[0].alias_info
        return self.upload(result) if is_new else result


def routes(device, stream=int):
    """For each product and count of rows: whether PyTorch multiplied, and the relative error."""
    torch.manual_seed(0)
    dense, gpu, report = torch.randn(N, K, dtype=torch.float16), Played(device, stream), {}
    weight, (codes, absmax, _) = kbit.quantize4(dense), kbit.int8_quantize(dense)
    products = {
        "forward": (K, lambda x, weight, *_: product4(x, weight)),
        "backward": (N, lambda x, weight, *_: product4(x, weight, backward=True)),
        "int8": (K, lambda x, _, codes, absmax: linear8(x, codes, absmax, None, 0.0)),
    }
    parts = {"codes": gpu.upload(weight.codes), "absmax": gpu.upload(weight.absmax)}
    uploaded = kbit.Weight4(shape=weight.shape, **parts), gpu.upload(codes), gpu.upload(absmax)
    place = place_of(torch.device("cpu"))
    for name, (width, product) in products.items():
        for rows in (1, 512):
            x = torch.randn(rows, width, dtype=torch.float16)
            expected, x = product(x, weight, codes, absmax).float(), gpu.upload(x)
            gpu.ops.clear()
            seen = mock.patch.object(_shortcuts, "_INDUCTOR", None)
            with mock.patch.multiple(place, device=device, stream=stream), seen, gpu:
                result = product(x, *uploaded).float()
            error = float((result - expected).norm() / expected.norm())
            report[f"{name} {rows}"] = bool(gpu.ops & {"mm", "_int_mm"}), error
    return report


def check(report):
    assert all(report[f"{name} 512"][0] for name in ("forward", "backward", "int8")), report
    assert not report["forward 1"][0] and not report["int8 1"][0], report
    assert all(error < 1e-3 for _, error in report.values()), report
