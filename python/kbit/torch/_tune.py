"""Times the fused kernels against kbit's decoder with PyTorch's matmul, and stores the crossovers.

Products of PyTorch tensors on the same model of GPU then follow them. It takes up to a minute and
2 GB of the GPU's memory; keep other work off the GPU meanwhile.
"""

import argparse
import functools
import itertools
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import kbit
from kbit._frameworks.pytorch import TorchCall, place_of
from kbit.torch import _profile, _routes
from kbit.torch._product4 import Product
from kbit.torch._product8 import linear8

SHAPES = (4096, 4096), (14336, 4096), (4096, 14336)
ROWS = 1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096
DTYPES = torch.bfloat16, torch.float16, torch.float32
PRODUCTS = [(op, dtype) for op in ("matmul4", "matmul4_backward") for dtype in DTYPES]
THRESHOLDS = {"int8_matmul": 6.0, "int8_matmul" + _routes.WITHOUT_OUTLIERS: 0.0}
PRODUCTS += [(op, torch.int8) for op in THRESHOLDS]
# A model's weights do not stay in the cache, so each call takes the next of several copies.
ROTATION_BYTES = 128 << 20
TRIAL_SECONDS, TRIALS = 0.002, 3
IDLE_PROBES, LONGEST_IDLE_WAIT = 9, 0.0005
# Once the fused kernel is this many times slower, more rows are not tried.
HOPELESS = 2
Multiply = Callable[[Tensor], object]


class Timing(NamedTuple):
    rows: int
    kernels: set[str]
    fused: float
    vendor: float


def _copies(op: str, n: int, k: int, where: torch.device) -> Iterator[Multiply]:
    dense = torch.randn(n, k, device=where, dtype=torch.float16)
    for _ in range(math.ceil(ROTATION_BYTES / (n * k if op in THRESHOLDS else n * k / 2))):
        if op in THRESHOLDS:
            codes, absmax, _ = kbit.int8_quantize(dense)
            yield functools.partial(
                linear8, w=codes, w_absmax=absmax, bias=None, threshold=THRESHOLDS[op]
            )
        else:
            weight = kbit.quantize4(dense, nested=True)
            product = Product(TorchCall("weight", dense), weight)
            yield functools.partial(_multiply, product, weight, op == "matmul4_backward")


def _multiply(product: Product, _kept: kbit.Weight4, backward: bool, x: Tensor) -> object:
    return product.multiply(x, None, backward)


def _seconds(copies: Iterator[Multiply], x: Tensor) -> float:
    def trial(count: int) -> float:
        start = time.perf_counter()
        for multiply in itertools.islice(copies, count):
            multiply(x)
        torch.get_device_module(x.device).synchronize(x.device)
        return (time.perf_counter() - start) / count

    trial(1)
    once = trial(1)
    count = int(TRIAL_SECONDS / once)
    return min(trial(count) for _ in range(TRIALS)) if count else once


def _check_idle(where: torch.device) -> None:
    """A GPU that is shared takes turns of milliseconds, which would be timed in place of kbit."""
    x, waits = torch.zeros(1, device=where), []
    for _ in range(IDLE_PROBES):
        start = time.perf_counter()
        x.neg_()
        torch.get_device_module(where).synchronize(where)
        waits.append(time.perf_counter() - start)
    if statistics.median(waits) > LONGEST_IDLE_WAIT:
        raise kbit.DeviceError(
            f"other work is using {where}; nothing was stored, so try again later"
        )


def _time(op: str, dtype: torch.dtype, where: torch.device) -> Iterator[Timing]:
    """Each time is the sum over the shapes."""
    weights = [(n, k, itertools.cycle(list(_copies(op, n, k, where)))) for n, k in SHAPES]
    for rows in ROWS:
        _check_idle(where)
        totals, kernels = [0.0, 0.0], set[str]()
        for n, k, copies in weights:
            x = torch.randn(rows, n if op == "matmul4_backward" else k, device=where)
            x = x.to(torch.float16 if dtype is torch.int8 else dtype)
            for by_vendor in (False, True):
                with _routes.forced(by_vendor) as seen:
                    totals[by_vendor] += _seconds(copies, x)
                kernels |= seen
        # With no kernel, there was no choice to make.
        if kernels:
            yield Timing(rows, kernels, *totals)
            if totals[0] > HOPELESS * totals[1]:
                return


def crossovers(timings: list[Timing]) -> dict[str, int | None]:
    """A kernel is kept up to halfway between its last win and the first count that it loses."""
    limits: dict[str, int | None] = {}
    for kernel in sorted(set[str]().union(*(timing.kernels for timing in timings))):
        own = [timing for timing in timings if kernel in timing.kernels]
        lost = [timing.rows for timing in own if timing.fused > timing.vendor]
        if lost:
            limits[kernel] = 3 * lost[0] // 4
        elif own[-1].rows == ROWS[-1]:
            limits[kernel] = None
        else:
            limits[kernel] = 2 * own[-1].rows
    return limits


def tune(where: torch.device) -> None:
    device, limits = place_of(where).device, {}
    print(f"{device.id}: {device.name}. Microseconds for {len(SHAPES)} weights together.")
    for index, (op, dtype) in enumerate(PRODUCTS):
        print(f"\n[{index + 1}/{len(PRODUCTS)}] {_routes.key_of(op, dtype, '')}")
        print(f"{'rows':>6}{'fused':>10}{'vendor':>10}  faster  kernels", flush=True)
        timings = []
        for it in _time(op, dtype, where):
            timings.append(it)
            times = f"{it.fused * 1e6:10.0f}{it.vendor * 1e6:10.0f}"
            winner = "vendor" if it.fused > it.vendor else "fused"
            print(f"{it.rows:6}{times}  {winner:6}  {', '.join(sorted(it.kernels))}", flush=True)
        for kernel, rows in crossovers(timings).items():
            limits[_routes.key_of(op, dtype, kernel)] = rows
    print(f"\nStored in {_profile.store(device, limits)}")


def _gpus() -> list[torch.device]:
    """One of each model."""
    found = {}
    for kind in ("cuda", "xpu"):
        module = getattr(torch, kind)
        for index in reversed(range(module.device_count() if module.is_available() else 0)):
            found[module.get_device_name(index)] = torch.device(kind, index)
    return sorted(found.values(), key=str)


def main(arguments: list[str]) -> int:
    argparse.ArgumentParser(prog="kbit tune", description=__doc__).parse_args(arguments)
    try:
        if not (gpus := _gpus()):
            raise kbit.DeviceError("PyTorch sees no GPU, and a CPU has only one route")
        for where in gpus:
            tune(where)
    except (RuntimeError, OSError) as error:
        print(f"kbit: error: {error}", file=sys.stderr)
        return 1
    return 0
