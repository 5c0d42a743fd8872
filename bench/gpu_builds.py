"""Times kbit's cells of gpu.py on two builds of the cuda plugin in turn, and compares their bits.

Both plugins run under one libkbit, so the baseline may be that of any earlier release.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from binding import CONSTANT_WEIGHTS, Device, Op
from gpu import LARGE, LORA_SIZES, OUTLIER_COLUMNS, ROWS, adam_step
from gpu_experts import CHOSEN, EXPERT_SHAPES, TOKENS, routings
from gpu_matmul import CLIFF_ROWS, MODELS, MOST_CLIFF_COPIES, SHAPES
from gpu_timing import copies, race
from gpu_weights import BLOCK, Weight4, empty, normal, rotation

NOTABLE = 1.03


class Cell(NamedTuple):
    title: str
    calls: Callable[[Device], list[Op]]
    output: torch.Tensor | None  # of the first call; None if a call changes its own inputs


def cell(
    title: str, op: str, output: torch.Tensor, calls: list[dict[str, Any]], flags: int = 0
) -> Cell:
    return Cell(title, lambda device: [device.op(op, 0, flags, **call) for call in calls], output)


def forward(title: str, weights: list[Weight4], m: int, flags: int = 0) -> Cell:
    (n, k), dtype = weights[0].shape, weights[0].dtype
    x, y = normal(m, k, dtype=dtype), normal(m, n, dtype=dtype)
    args = {"dtype": dtype, "m": m, "n": n, "k": k, "x": x, "y": y}
    calls = [{**args, "weight": w.kbit} for w in weights]
    return cell(f"{title} {n} x {k}, M = {m}", "matmul4", y, calls, flags)


def products(device: Device) -> Iterator[Cell]:
    for n, k in SHAPES:
        weights = rotation(device, n, k)
        for m in ROWS:
            yield forward("forward", weights, m)
            yield forward("constant weights", weights, m, CONSTANT_WEIGHTS)
            if m.bit_count() == 1 and m.bit_length() % 2:
                dy, dx = normal(m, n), normal(m, k)
                args = {"dtype": dy.dtype, "m": m, "n": n, "k": k, "dy": dy, "dx": dx}
                calls = [{**args, "weight": w.kbit} for w in weights]
                yield cell(f"backward {n} x {k}, M = {m}", "matmul4_backward", dx, calls)


def cliffs(device: Device) -> Iterator[Cell]:
    kinds: list[tuple[str, list[tuple[int, int]], dict[str, Any]]] = [
        *((model, shapes, {}) for model, shapes in MODELS.items()),
        ("FP4", SHAPES[:2], {"kind": "fp4"}),
        ("block 128", SHAPES[:2], {"block": 128}),
        ("f32", SHAPES[:2], {}),
    ]
    for title, shapes, form in kinds:
        dtype = torch.float32 if title == "f32" else torch.bfloat16
        for n, k in shapes:
            count = min(copies(n * k // 2), MOST_CLIFF_COPIES)
            weights = [Weight4(device, normal(n, k, dtype=dtype), **form) for _ in range(count)]
            yield from (forward(title, weights, m) for m in CLIFF_ROWS)


def experts(device: Device) -> Iterator[Cell]:
    for groups, n, k in EXPERT_SHAPES:
        weights = rotation(device, groups, n, k)
        for m in (tokens * CHOSEN for tokens in TOKENS):
            x, y = normal(m, k), normal(m, n)
            args = {"dtype": x.dtype, "m": m, "n": n, "k": k, "groups": groups, "x": x, "y": y}
            turns = routings(weights, m // CHOSEN)
            calls = [{**args, "weight": t.weight.kbit, "offsets": t.offsets} for t in turns]
            yield cell(f"experts {groups} x {n} x {k}, M = {m}", "matmul4_grouped", y, calls)


def codecs(device: Device) -> Iterator[Cell]:
    dense = normal(*LARGE)
    weight, output = Weight4(device, dense), torch.empty_like(dense)
    codes, absmax = empty(dense.numel(), torch.uint8), empty(dense.numel() // BLOCK, torch.float32)
    args = {"dtype": dense.dtype, "count": dense.numel()}
    nested = {**args, **weight.fields(), "input": dense, "nested_offset": weight.offset}
    plain = {**nested, "absmax": absmax}
    plain |= dict.fromkeys(["scale_codes", "nested_absmax", "nested_offset"])
    args8 = {**args, "block_size": 4096, "codes": codes, "absmax": absmax}
    yield cell("quantize NF4", "quantize4", weight.codes, [plain])
    yield cell("quantize NF4 nested", "quantize4", weight.scale_codes, [nested])
    decode = {**args, "weight": weight.kbit, "output": output}
    yield cell("dequantize NF4 nested", "dequantize4", output, [decode])
    yield cell("quantize 8-bit", "quantize8", codes, [{**args8, "input": dense}])
    yield cell("dequantize 8-bit", "dequantize8", output, [{**args8, "output": output}])


def int8(_: Device) -> Iterator[Cell]:
    n, k = SHAPES[1]
    random_codes = partial(torch.randint, -127, 128, (n, k), dtype=torch.int8, device="cuda")
    weights, absmax = [random_codes() for _ in range(copies(n * k))], torch.rand(n, device="cuda")
    for m in [1, 16, 256, 4096]:
        x, y = normal(m, k, dtype=torch.float16), normal(m, n, dtype=torch.float16)
        x[:, torch.randperm(k)[:OUTLIER_COLUMNS]] = 10
        args = {"dtype": x.dtype, "m": m, "n": n, "k": k, "threshold": 6.0, "x": x, "y": y}
        calls = [{**args, "w": w, "w_absmax": absmax} for w in weights]
        yield cell(f"int8 {n} x {k}, M = {m}", "int8_linear", y, calls)


def adam(_: Device) -> Iterator[Cell]:
    def calls(params: list[torch.Tensor], device: Device) -> list[Op]:
        return [adam_step(device, params)]

    for sizes in [[LARGE[0] * LARGE[1]], LORA_SIZES]:
        params = [normal(size).requires_grad_() for size in sizes]
        for p in params:
            p.grad = normal(p.numel())
        yield Cell(f"Adam on {len(sizes)} tensors", partial(calls, params), None)


SUITES = {suite.__name__: suite for suite in [codecs, experts, products, int8, adam, cliffs]}


def bits_after(call: Op, output: torch.Tensor) -> torch.Tensor:
    output.view(torch.uint8).fill_(0xFF)
    call()
    return output.view(torch.uint8).clone()


def compare(entry: Cell, device: Device, baseline: Device) -> tuple[float, bool]:
    """Prints and gives this build's time over the baseline's, and whether the bits differ."""
    new, old = entry.calls(device), entry.calls(baseline)
    differs = entry.output is not None and not torch.equal(
        bits_after(new[0], entry.output), bits_after(old[0], entry.output)
    )
    now, before = race(new, old)
    kernels = " <- ".join(dict.fromkeys([new[0].kernel, old[0].kernel]))
    marks = " SLOWER" * (now > NOTABLE * before) + " OTHER BITS" * differs
    print(f"{entry.title:42} {now:8.1f} {before:8.1f} {now / before:6.3f}  {kernels}{marks}")
    return now / before, differs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline", help="the folder of the other build's kbit-cuda.so")
    parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--tier", help="the highest kernel tier")
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())
    device, baseline = Device("cuda", options.tier), Device("cuda", options.tier, options.baseline)
    print(f"{device.name}: this build, the baseline (µs), their ratio")
    for name in options.only:
        results = [compare(entry, device, baseline) for entry in SUITES[name](device)]
        ratios = [ratio for ratio, _ in results]
        print(
            f"{name}: {len(ratios)} cells, geometric mean {statistics.geometric_mean(ratios):.3f}, "
            f"worst {max(ratios):.3f}, {sum(differs for _, differs in results)} with other bits\n"
        )


if __name__ == "__main__":
    main()
