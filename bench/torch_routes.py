"""bnb.matmul_4bit and Linear8bitLt with each kernel tier forced, against plain bitsandbytes.

It prints microseconds on the GPU, and last the worst ratios of time and of peak memory, with every
cell that is over 1. With --routes it also times the fused kernel and the vendor route alone, which
shows the crossovers for python/kbit/torch/_routes.py. Each contender is a process. They take
turns at every count of rows, and each is first as often as the others.
"""

import argparse
import collections
import contextlib
import copy
import functools
import itertools
import json
import operator
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

PEER = "bitsandbytes"
SHAPES = "4096x4096,14336x4096,4096x14336,28672x8192,4096x4104"
ROWS = "1,2,4,8,16,32,64,128,256,512,2048,8192"
# Linear8bitLt has no threshold by default, and transformers gives it one of 6.
THRESHOLDS = {"int8": 6.0, "int8-plain": 0.0}
KINDS = ("bfloat16", "float16", "float32", *THRESHOLDS)
# Past this, a slow fused kernel would take seconds.
MOST_FUSED_ROWS = 1024
# Past this, a backward product is bound by arithmetic and needs no rotation of weights.
MOST_ROTATED_ROWS = 256
# Four times an H100's L2, in copies of the codes.
ROTATION_BYTES = 200 << 20
# The GPU first idles this long for each call, so that the host's time does not count.
HEAD_START_CYCLES = 400_000
LONG_CALL_MICROSECONDS = 1500
CALLS = 7
LONG_CALLS = 3
RETRIES = 2
Call = Callable[[], object]


class Cell(NamedTuple):
    series: str
    shape: str
    rows: int
    ratio: float


def measure(calls: Sequence[Call]) -> tuple[float, int]:
    """The median time, and the peak of memory over what was held before."""
    import torch

    turns = itertools.cycle(calls)

    def run(count: int) -> tuple[float, bool]:
        """Also whether the GPU began before the last call was queued, and so may have waited."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]
        torch.cuda._sleep(count * HEAD_START_CYCLES)
        events[0].record()
        for event in events[1:]:
            next(turns)()
            event.record()
        was_late = events[0].query()
        events[-1].synchronize()
        times = map(torch.cuda.Event.elapsed_time, events, events[1:])
        return 1000 * statistics.median(times), was_late

    def median_of(count: int) -> float:
        time, was_late = run(count)
        for _ in range(RETRIES):
            if was_late:
                again, was_late = run(count)
                time = min(time, again)
        return time

    is_long = run(1)[0] > LONG_CALL_MICROSECONDS
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    # The first call loads kernels, so it may only have seemed long.
    if not is_long or (time := median_of(LONG_CALLS)) <= LONG_CALL_MICROSECONDS:
        time = median_of(CALLS)
    return time, torch.cuda.max_memory_allocated() - held


@contextlib.contextmanager
def forced(route: str) -> Iterator[None]:
    if route == "chosen":
        yield
        return
    from kbit.torch import _routes

    with _routes.forced(route == "vendor"):
        yield


def dtype_of(kind: str) -> Any:
    import torch

    return torch.float16 if kind in THRESHOLDS else getattr(torch, kind)


@functools.lru_cache(maxsize=1)
def layers_of(kind: str, n: int, k: int) -> list[Any]:
    import bitsandbytes as bnb
    import torch

    dense = torch.randn(n, k, device="cuda", dtype=dtype_of(kind))
    if kind in THRESHOLDS:
        layer = bnb.nn.Linear8bitLt(k, n, False, False, threshold=THRESHOLDS[kind], device="meta")
        codes, absmax, _ = bnb.functional.int8_vectorwise_quant(dense)
        layer.weight = bnb.nn.Int8Params(codes, requires_grad=False, CB=codes, SCB=absmax)
        return [
            copy.deepcopy(layer).eval() for _ in range(min(CALLS, 1 + ROTATION_BYTES // (n * k)))
        ]
    codes, state = bnb.functional.quantize_4bit(dense, compress_statistics=True, quant_type="nf4")
    count = min(CALLS, 1 + ROTATION_BYTES // codes.nbytes)
    return [
        functools.partial(bnb.matmul_4bit, B=codes.clone().t(), quant_state=copy.deepcopy(state))
        for _ in range(count)
    ]


def time_case(kind: str, shape: str, m: int, routes: list[str]) -> dict[str, Any]:
    import torch

    n, k = map(int, shape.split("x"))
    layers, dtype, results = layers_of(kind, n, k), dtype_of(kind), {}
    x = torch.randn(m, k, device="cuda", dtype=dtype).clamp_(-5, 5)
    x[0, :4] = 10
    directions = {"forward": [functools.partial(layer, x) for layer in layers]}
    if kind not in THRESHOLDS:
        dy, leaf = torch.randn(m, n, device="cuda", dtype=dtype), x.detach().requires_grad_()
        graphs = [layer(leaf) for layer in layers[: 1 if m > MOST_ROTATED_ROWS else None]]
        directions["backward"] = [
            functools.partial(torch.autograd.grad, y, leaf, dy, retain_graph=True) for y in graphs
        ]
    for route in routes if m <= MOST_FUSED_ROWS else routes[:1]:
        with forced(route):
            for direction, calls in directions.items():
                results[f"{direction} {m} {route}"] = measure(calls)
    return results


def work(kinds: list[str]) -> None:
    import torch

    torch.autograd.set_multithreading_enabled(False)
    # The workers load their libraries at the same time, and then wait for their turn.
    for kind in kinds:
        for m in (1, 512):
            time_case(kind, "256x256", m, ["chosen"])
    print("{}", flush=True)
    for line in sys.stdin:
        print(json.dumps(time_case(**json.loads(line))), flush=True)


def start(name: str, kinds: str) -> "subprocess.Popen[str]":
    setting = {"KBIT_BNB": "0"} if name == PEER else {"KBIT_KERNELS": f"cuda:{name}"}
    command = [sys.executable, "-W", "ignore", __file__, "--worker", "--kinds", kinds]
    pipe = subprocess.PIPE
    return subprocess.Popen(command, env=os.environ | setting, stdin=pipe, stdout=pipe, text=True)


def ask(worker: Any, request: dict[str, Any] | None) -> Any:
    if request:
        print(json.dumps(request), file=worker.stdin, flush=True)
    return json.loads(worker.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiers", default="portable,turing,mma,wgmma")
    parser.add_argument(
        "--kinds", default=",".join(KINDS), help="types of a 4-bit product, int8 or int8-plain"
    )
    parser.add_argument("--shapes", default=SHAPES, help="each as NxK")
    parser.add_argument("--rows", default=ROWS)
    parser.add_argument("--routes", action="store_true", help="also force each route")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return work(options.kinds.split(","))
    tiers, rows = options.tiers.split(","), list(map(int, options.rows.split(",")))
    workers = {name: start(name, options.kinds) for name in (PEER, *tiers)}
    for worker in workers.values():
        ask(worker, None)
    routes = {name: ["chosen"] + ["fused"] * (options.routes and name != PEER) for name in workers}
    routes[tiers[0]] += ["vendor"] * options.routes
    # A GPU that has just been under load runs at a lower clock.
    order = collections.deque(workers)
    cells: list[Cell] = []
    for kind in options.kinds.split(","):
        for shape in options.shapes.split(","):
            results: dict[str, Any] = {name: {} for name in workers}
            for m in rows:
                order.rotate()
                for name in order:
                    request = {"kind": kind, "shape": shape, "m": m, "routes": routes[name]}
                    results[name] |= ask(workers[name], request)
            for direction in ("forward", "backward")[: 1 if kind in THRESHOLDS else 2]:
                print_times(f"{kind} {shape}", direction, results, rows)
                cells += compare(f"{kind} {direction}", shape, direction, results, rows)
    summarize(cells)
    for worker in workers.values():
        worker.stdin.close()  # type: ignore[union-attr]
    for worker in workers.values():
        worker.wait()


def print_times(title: str, direction: str, results: dict[str, Any], rows: list[int]) -> None:
    print(f"{title + ' ' + direction:32}" + "".join(f"{m:7}" for m in rows))
    for name, found in results.items():
        for route in ("chosen", "fused", "vendor"):
            cells = [found.get(f"{direction} {m} {route}") for m in rows]
            if any(cells):
                label = name if route == "chosen" else f"{name}, {route} only"
                print(f"  {label:30}" + "".join(f"{it[0]:7.0f}" for it in cells if it), flush=True)


def compare(
    product: str, shape: str, direction: str, results: dict[str, Any], rows: list[int]
) -> Iterator[Cell]:
    for tier, m in itertools.product([name for name in results if name != PEER], rows):
        key = f"{direction} {m} chosen"
        pairs = zip(("time", "memory"), results[tier][key], results[PEER][key], strict=True)
        for quantity, ours, theirs in pairs:
            yield Cell(f"{quantity} of {tier}, {product}", shape, m, ours / theirs)


def summarize(cells: list[Cell]) -> None:
    by_series = operator.attrgetter("series")
    for series, group in itertools.groupby(sorted(cells, key=by_series), by_series):
        own = list(group)
        worst = max(own, key=operator.attrgetter("ratio"))
        print(f"worst {series}: {worst.ratio:.3f} of {PEER}', at {worst.shape}, M = {worst.rows}")
        over = (cell for cell in own if cell.ratio > 1)
        for shape, misses in itertools.groupby(over, operator.attrgetter("shape")):
            print(
                f"  over at {shape}:", ", ".join(f"{it.ratio:.3f} (M = {it.rows})" for it in misses)
            )
    print(f"{sum(cell.ratio > 1 for cell in cells)} of {len(cells)} ratios are over 1")


if __name__ == "__main__":
    main()
