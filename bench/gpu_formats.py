"""The suites of gpu.py for packed formats, for a low-rank term, and for weights that share x."""

import argparse
import ctypes
import runpy
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from binding import Device, Op, struct
from gpu_matmul import SHAPES, dense_weights
from gpu_timing import Call, copies, race, reader
from gpu_weights import empty, normal, require_close, rotation

MXFP4, INT4, NVFP4, FP8, INT8 = range(3, 8)
READ_BOUND_ROWS = 16
RANK = 16
# Of Llama-3-8B.
SHARED_INPUTS = {"q, k, v": [4096, 1024, 1024], "gate, up": [14336, 14336]}


class Format(NamedTuple):
    type: int
    block: int | None
    """None is a whole row."""
    scales: torch.dtype
    has_zero_points: bool = False


FORMATS = {
    "int4": Format(INT4, 128, torch.bfloat16),
    "int4-zeros": Format(INT4, 128, torch.float16, has_zero_points=True),
    "mxfp4": Format(MXFP4, 32, torch.uint8),
    "nvfp4": Format(NVFP4, 16, torch.uint8),
    "fp8": Format(FP8, 128, torch.float32),
    "int8": Format(INT8, None, torch.bfloat16),
}


class PackedWeight:
    """Random weights whose arrays lie in one tensor, so that a bare read covers all their bytes."""

    def __init__(self, form: Format, n: int, k: int) -> None:
        block = form.block or k
        blocks = n * k // block
        code_bytes = n * k // (1 if form.type in (FP8, INT8) else 2)
        sizes = [code_bytes, blocks * form.scales.itemsize, blocks * form.has_zero_points]
        self.bytes = torch.randint(256, (sum(sizes),), dtype=torch.uint8, device="cuda")
        codes, scales, zero_points = self.bytes.split(sizes)
        fields: dict[str, Any] = {"type": form.type, "block_size": block, "codes": codes}
        if form.type == FP8:
            codes.bitwise_and_(0xFE)  # no NaN
        if form.type != MXFP4:
            fields["row_length"] = k
        if form.type == NVFP4:
            fields |= {"scale_codes": scales.random_(96, 120), "factors": normal(1).float() * 1e-4}
        elif form.type == MXFP4:
            fields["scale_codes"] = scales.random_(118, 122)
        else:
            scales.view(form.scales).uniform_(2e-4, 4e-4)
            fields |= {"scales": scales, "scale_dtype": form.scales}
        if form.has_zero_points:
            fields["zero_points"] = zero_points.random_(6, 11)
        self.kbit = struct("weight4", **fields)


def decoded(device: Device, weight: Any, n: int, k: int) -> torch.Tensor:
    dense = empty(n * k, torch.float32)
    device.op("dequantize4", dtype=dense.dtype, count=n * k, weight=weight, output=dense)()
    return dense.view(n, k)


class Product:
    """One direction of m × n × k, for any weights."""

    def __init__(self, m: int, n: int, k: int, dtype: torch.dtype, backward: bool) -> None:
        self.backward = backward
        self.x = normal(m, n if backward else k, dtype=dtype)
        self.y = normal(m, k if backward else n, dtype=dtype)
        names = ("dy", "dx") if backward else ("x", "y")
        self.args = {"dtype": dtype, "m": m, "n": n, "k": k, names[0]: self.x, names[1]: self.y}

    def calls(self, device: Device, weights: Sequence[Any], **more: Any) -> list[Op]:
        op = "matmul4_backward" if self.backward else "matmul4"
        return [device.op(op, weight=w.kbit, **self.args, **more) for w in weights]

    def dense(self, weight: torch.Tensor) -> Call:
        return partial(torch.mm, self.x, weight if self.backward else weight.t())


def formats(device: Device, options: argparse.Namespace) -> None:
    print(
        f"kbit µs, and that over a bare read of its bytes up to M = {READ_BOUND_ROWS}, and over "
        f"dense above; M = {options.rows}"
    )
    peers = {path.stem: runpy.run_path(str(path))["layers"] for path in options.peer}
    for n, k in SHAPES:
        dense = dense_weights(n, k, options.dtype)
        for name in options.formats:
            weights = [PackedWeight(FORMATS[name], n, k)]
            more = copies(weights[0].bytes.nbytes) - 1
            weights += [PackedWeight(FORMATS[name], n, k) for _ in range(more)]
            first = decoded(device, weights[0].kbit, n, k).to(options.dtype)
            reads = [reader(w.bytes) for w in weights]
            others = [make(n, k, len(weights)) for make in peers.values() if name == "int4"]
            for backward in (False, True):
                cells, over_peers = [], []
                for m in options.rows:
                    if backward and m <= READ_BOUND_ROWS:
                        cells.append(" " * 12)
                        continue
                    product = Product(m, n, k, options.dtype, backward)
                    ours = product.calls(device, weights)
                    ours[0]()
                    require_close(f"{name} with {m} rows", product.y, product.dense(first)())
                    limit = reads if m <= READ_BOUND_ROWS else [product.dense(w) for w in dense]
                    rivals = [calls(product.x) for calls in others if not backward]
                    time, bound, *rest = race(ours, limit, *rivals)
                    cells.append(f"{time:7.1f} {time / bound:4.2f}")
                    over_peers.append([f"{time / other:12.2f}" for other in rest])
                print(f"{n:5} x {k:<5} {name:10} {'backward' if backward else 'forward':8}", *cells)
                for peer, row in zip(peers, zip(*over_peers, strict=True), strict=False):
                    print(f"{'over ' + peer:>33}", *row)


def low_rank(device: Device, options: argparse.Namespace) -> None:
    print(f"µs of NF4 alone, with a term of rank {RANK}, and followed by PyTorch's addmm_")
    for n, k in SHAPES[:3]:
        weights = rotation(device, n, k, dtype=options.dtype)[:4]
        for m, backward in ((m, way) for m in (512, 8192) for way in (False, True)):
            product = Product(m, n, k, options.dtype, backward)
            low = normal(m, RANK, dtype=options.dtype)
            adapter = normal(*((RANK, k) if backward else (n, RANK)), dtype=options.dtype)
            term = {"rank": RANK, "low": low, "down" if backward else "up": adapter}
            alone, fused = product.calls(device, weights), product.calls(device, weights, **term)
            add = partial(product.y.addmm_, low, adapter if backward else adapter.t())
            alone[0]()
            wanted = add().clone()
            fused[0]()
            require_close(f"a low-rank term with {m} rows", product.y, wanted)
            times = race(alone, fused, [call for op in alone for call in (op, add)])
            way = "backward" if backward else "forward"
            print(
                f"{n:5} x {k:<5} {m:5} {way:8} {times[0]:7.1f} {times[1]:7.1f} {2 * times[2]:7.1f}"
            )


def multi(device: Device, options: argparse.Namespace) -> None:
    print("µs of NF4 products in one launch, and one after another")
    k = 4096
    for title, widths in SHARED_INPUTS.items():
        layers = list(zip(*(rotation(device, n, k) for n in widths), strict=False))
        for m in (1, 16):
            x, ys = normal(m, k), [normal(m, n) for n in widths]
            together, apart = [], []
            for layer in layers:
                parts = [
                    {"dtype": x.dtype, "m": m, "n": n, "k": k, "x": x, "y": y, "weight": w.kbit}
                    for n, y, w in zip(widths, ys, layer, strict=True)
                ]
                structs = [struct("matmul4_args", **part) for part in parts]
                products: Any = (ctypes.c_void_p * len(parts))(*map(ctypes.addressof, structs))
                products.referents = structs
                together.append(device.op("matmul4_multi", count=len(parts), products=products))
                apart += [device.op("matmul4", **part) for part in parts]
            together[0]()
            results = [y.clone() for y in ys]
            for call, result, y in zip(apart, results, ys, strict=False):
                call()
                require_close(title, result, y)
            one, each = race(together, apart)
            print(f"{title:10} {m:3} {one:7.1f} {each * len(widths):7.1f}  {together[0].kernel}")
