"""The 4-bit products of gpu.py.

More peers come from files given to --peer, and are named after them. Such a file defines
`layers(n, k, count)` as `tinygemm` does here.
"""

import argparse
import json
import runpy
import statistics
from collections.abc import Callable, Sequence
from functools import partial

import bitsandbytes as bnb
import torch
from binding import Device, Op
from bitsandbytes import functional as bnb_functional
from gpu_timing import Call, copies, race, race_in_model, reader
from gpu_weights import Weight4, normal, require_close, rotation

Layers = Callable[[torch.Tensor], Sequence[Call]]

SHAPES = [(4096, 4096), (14336, 4096), (4096, 14336), (28672, 8192)]
MODELS = {
    "Qwen2.5-7B": [(3584, 3584), (512, 3584), (18944, 3584), (3584, 18944)],
    "Gemma-2-9B": [(4096, 3584), (2048, 3584), (3584, 4096), (14336, 3584), (3584, 14336)],
    "SmolLM2-135M": [(576, 576), (192, 576), (1536, 576), (576, 1536)],
}
CLIFF_ROWS = [1, 4, 16, 64, 512]
MOST_CLIFF_COPIES = 64
TINYGEMM_GROUP = 64
TINYGEMM_MOST_ROWS = 64  # its time grows with every row


def tinygemm(n: int, k: int, count: int) -> Layers:
    """Makes `count` layers of that shape, and gives for any x the calls that multiply by them."""
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cuda")
    packed = [torch._convert_weight_to_int4pack(codes, 8) for _ in range(count)]
    layers = [(w, TINYGEMM_GROUP, normal(k // TINYGEMM_GROUP, n, 2) * 0.01) for w in packed]

    def calls(x: torch.Tensor) -> list[Call]:
        used = layers if len(x) <= TINYGEMM_MOST_ROWS else []
        return [partial(torch._weight_int4pack_mm, x.bfloat16(), *layer) for layer in used]

    return calls


def dense_weights(n: int, k: int, dtype: torch.dtype) -> list[torch.Tensor]:
    return [normal(n, k, dtype=dtype) * 0.02 for _ in range(copies(2 * n * k))]


def forward_calls(
    device: Device, x: torch.Tensor, weights: list[Weight4]
) -> tuple[list[Op], list[Call]]:
    """kbit's and bitsandbytes', once they have been seen to agree."""
    (n, k), m = weights[0].shape, len(x)
    y = normal(m, n, dtype=x.dtype)
    args = {"dtype": x.dtype, "m": m, "n": n, "k": k, "x": x, "y": y}
    ours = [device.op("matmul4", weight=w.kbit, **args) for w in weights]
    peer: list[Call] = [partial(bnb.matmul_4bit, x, *w.bnb) for w in weights]
    ours[0]()
    require_close(f"matmul4 {m} x {n} x {k}", y, bnb.matmul_4bit(x, *weights[0].bnb))
    return ours, peer


def print_ratios(title: str, ratios: dict[int, list[float]]) -> None:
    print(f"{title} over kbit, by M: geometric mean (worst shape)")
    cells = (f"{m}: {statistics.geometric_mean(r):.2f} ({min(r):.2f})" for m, r in ratios.items())
    print("  ".join(cells))
    print(f"in all: {statistics.geometric_mean(r for row in ratios.values() for r in row):.2f}")


def forward(device: Device, options: argparse.Namespace) -> None:
    peers = {"tinygemm": tinygemm}
    peers |= {path.stem: runpy.run_path(str(path))["layers"] for path in options.peer}
    print(f"M: kbit, dense, bitsandbytes, {', '.join(peers)}, kbit after kbit (µs)")
    shapes = []
    ratios: dict[str, dict[int, list[float]]] = {}
    for n, k in SHAPES:
        weights = rotation(device, n, k, dtype=options.dtype)
        dense = dense_weights(n, k, options.dtype)
        others = {name: layers(n, k, len(weights)) for name, layers in peers.items()}
        (read,) = race_in_model([reader(w.codes) for w in weights])
        print(f"{n} x {k}: bare read {read:.1f}")
        rows = {}
        for m in options.rows:
            x = normal(m, k, dtype=options.dtype)
            ours, bnb_calls = forward_calls(device, x, weights)
            contenders: dict[str, Sequence[Call]] = {
                "kbit": ours,
                "dense cuBLAS": [partial(torch.mm, x, w.t()) for w in dense],
                "bitsandbytes": bnb_calls,
                **{name: calls(x) for name, calls in others.items()},
            }
            entered = {name: calls for name, calls in contenders.items() if calls}
            times = dict(zip(entered, race_in_model(*entered.values()), strict=True))
            contenders["kbit after kbit"] = ours
            (times["kbit after kbit"],) = race(ours)
            rows[m] = {name: round(time, 1) for name, time in times.items()}
            best = min(time for name, time in times.items() if name in (*peers, "bitsandbytes"))
            for title, time in {**times, "the best 4-bit peer": best}.items():
                if not title.startswith("kbit"):
                    ratios.setdefault(title, {}).setdefault(m, []).append(time / times["kbit"])
            cells = (f"{times[name]:7.1f}" if name in times else " " * 7 for name in contenders)
            print(f"{m:5}", *cells, ours[0].kernel)
        shapes.append({"n": n, "k": k, "read": round(read, 1), "times": rows})
    for title, by_rows in ratios.items():
        print_ratios(title, by_rows)
    if options.json:
        options.json.write_text(json.dumps({"device": device.name, "shapes": shapes}) + "\n")


def bnb_backward(dy: torch.Tensor, weight: Weight4) -> torch.Tensor:
    return dy @ bnb_functional.dequantize_4bit(*weight.bnb)


def backward(device: Device, options: argparse.Namespace) -> None:
    print("M: kbit, dense, bitsandbytes' dequantize plus cuBLAS (µs)")
    for n, k in SHAPES:
        weights = rotation(device, n, k, dtype=options.dtype)
        dense = dense_weights(n, k, options.dtype)
        print(f"{n} x {k}")
        for m in (m for m in options.rows if m.bit_count() == 1 and m.bit_length() % 2):
            dy, dx = normal(m, n, dtype=options.dtype), normal(m, k, dtype=options.dtype)
            args = {"dtype": dy.dtype, "m": m, "n": n, "k": k, "dy": dy, "dx": dx}
            ours = [device.op("matmul4_backward", weight=w.kbit, **args) for w in weights]
            ours[0]()
            require_close(f"matmul4_backward {m} x {n} x {k}", dx, bnb_backward(dy, weights[0]))
            peer = [partial(bnb_backward, dy, w) for w in weights]
            times = race(ours, [partial(torch.mm, dy, w) for w in dense], peer)
            print(f"{m:5}", *(f"{time:7.1f}" for time in times), ours[0].kernel)


def cliffs(device: Device, _: argparse.Namespace) -> None:
    """Other shapes and formats. The smallest layers stay in the cache, for both libraries."""

    def row(title: str, weights: list[Weight4]) -> None:
        cells = []
        for m in CLIFF_ROWS:
            x = normal(m, weights[0].shape[1], dtype=weights[0].dtype)
            ours, peer = race(*forward_calls(device, x, weights[:MOST_CLIFF_COPIES]))
            cells.append(f"{ours:7.1f} {peer / ours:5.2f}")
        print(f"{title:26}", *cells)

    print(f"kbit µs, and bitsandbytes over kbit, at M = {CLIFF_ROWS}")
    for model, shapes in MODELS.items():
        for n, k in shapes:
            count = min(copies(n * k // 2), MOST_CLIFF_COPIES)
            row(f"{model} {n} x {k}", [Weight4(device, normal(n, k)) for _ in range(count)])
    for n, k in SHAPES[:2]:
        row(f"FP4 {n} x {k}", rotation(device, n, k, kind="fp4"))
        row(f"block 128 {n} x {k}", rotation(device, n, k, block=128))
        row(f"f32 {n} x {k}", rotation(device, n, k, dtype=torch.float32))
