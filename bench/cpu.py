"""Times the CPU plugin beside its peers. docs/performance.md has the method and the results."""

import argparse
import copy
import ctypes
import math
import operator
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import bitsandbytes as bnb
import torch
from binding import ADAM, NF4, Device, require_plain_bitsandbytes, struct
from bitsandbytes import functional as bnb_functional
from cpu_formats import FORMATS
from cpu_ggml import Ggml

N, K = 14336, 4096
BLOCK = 64
NESTED_BLOCK = 256
ADAM_VALUES = 1 << 24
INT4_GROUP = 128
LORA_RANK = 16
MIN_ROUNDS = 2
INT8_ACTIVATIONS = 8
INT8_TOLERANCE = 2e-2
MULTIPLY_ADDS = 1 << 28
BF16_TOLERANCE = 6e-3  # against a product that is itself rounded to bf16

Call = Callable[[], object]
# Each contender has one call for each copy of its data, and takes them in turn.
Contenders = dict[str, list[Call]]


@dataclass
class Bench:
    devices: dict[str, Device]
    threads: int
    seconds: float
    rotation_bytes: int
    rows: list[int]
    ggml: str | None
    clock: Callable[[], float]

    @property
    def device(self) -> Device:
        return next(iter(self.devices.values()))

    def copies(self, size: int) -> int:
        return math.ceil(self.rotation_bytes / size)

    def kbit(self, op: str, variants: list[dict[str, Any]], suffix: str = "") -> Contenders:
        return {
            name + suffix: [device.op(op, threads=self.threads, **args) for args in variants]
            for name, device in self.devices.items()
        }

    def race(self, title: str, contenders: Contenders) -> None:
        """Runs the contenders in turn, each for about the same time, and prints their times."""
        times: dict[str, list[float]] = {name: [] for name in contenders}
        share = self.seconds / len(contenders)
        while running := [
            name
            for name, past in times.items()
            if sum(past) < share or (len(past) < MIN_ROUNDS and sum(past) < self.seconds)
        ]:
            for name in running:
                call = contenders[name][len(times[name]) % len(contenders[name])]
                start = self.clock()
                call()
                times[name].append(self.clock() - start)
        first = next(iter(times.values()))
        figures = (
            f"{name} {min(past) * 1e3:.2f} ({statistics.median(past) * 1e3:.2f}) "
            f"x{statistics.median(map(operator.truediv, past, first)):.2f}"
            for name, past in times.items()
        )
        print(f"{title}: {', '.join(figures)}", flush=True)


def random_weight() -> torch.Tensor:
    return (torch.randn(N // 16, K) * 0.02).bfloat16().repeat(16, 1)


def nested_parts() -> dict[str, torch.Tensor]:
    blocks = N * K // BLOCK
    return {
        "codes": torch.zeros(N * K // 2, 1, dtype=torch.uint8),
        "scale_codes": torch.zeros(blocks, dtype=torch.uint8),
        "nested_absmax": torch.zeros(blocks // NESTED_BLOCK),
        "nested_offset": torch.zeros(()),
    }


def quantize_args(weight: torch.Tensor, parts: dict[str, torch.Tensor]) -> dict[str, Any]:
    shape = {"dtype": weight.dtype, "type": NF4, "count": N * K, "block_size": BLOCK}
    return {**shape, "input": weight, **parts}


def as_weight4(parts: dict[str, torch.Tensor]) -> object:
    fields: dict[str, Any] = {name: part.clone() for name, part in parts.items()}
    fields["nested_offset"] = parts["nested_offset"].item()
    return struct("weight4", type=NF4, block_size=BLOCK, **fields)


def as_quant_state(parts: dict[str, torch.Tensor]) -> bnb_functional.QuantState:
    nested = bnb_functional.QuantState(
        parts["nested_absmax"],
        code=bnb_functional.create_dynamic_map(),
        blocksize=NESTED_BLOCK,
        dtype=torch.float32,
    )
    return bnb_functional.QuantState(
        parts["scale_codes"],
        shape=torch.Size((N, K)),
        code=bnb_functional.get_4bit_type("nf4", device="cpu"),
        blocksize=BLOCK,
        quant_type="nf4",
        dtype=torch.bfloat16,
        offset=parts["nested_offset"],
        state2=nested,
    )


def quantized(bench: Bench) -> dict[str, torch.Tensor]:
    parts = nested_parts()
    bench.device.op("quantize4", **quantize_args(random_weight(), parts))()
    return parts


def build_limits() -> ctypes.CDLL:
    source = Path(__file__).with_name("cpu_limits.c")
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/limits.so"
        flags = ["-O3", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
        limits = ctypes.CDLL(library)
    limits.multiply_add.argtypes = (ctypes.c_int64, ctypes.c_int)
    limits.read_bytes.argtypes = (ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)
    return limits


def product_args(x: torch.Tensor, weights: list[object]) -> list[dict[str, Any]]:
    y = torch.zeros(len(x), N, dtype=x.dtype)
    shape = {"dtype": x.dtype, "m": len(x), "n": N, "k": K}
    return [{**shape, "x": x, "weight": weight, "y": y} for weight in weights]


def check_product(call: Call, y: object, expected: torch.Tensor, tolerance: float) -> None:
    assert isinstance(y, torch.Tensor)
    call()
    error = (y.float() - expected).norm() / expected.norm()
    if not error < tolerance:
        raise SystemExit(f"kbit's product is off by {error:.2g}")


def time_matmul(bench: Bench) -> None:
    parts = quantized(bench)
    size = parts["codes"].nbytes + parts["scale_codes"].nbytes
    copies = range(bench.copies(size))
    # Each has weights of its own, so that none finds another's in the cache.
    ours = [
        (name + suffix, device, flags, [as_weight4(parts) for _ in copies])
        for name, device in bench.devices.items()
        for suffix, flags in (("", 0), (" int8", INT8_ACTIVATIONS))
    ]
    codes, state = parts["codes"], as_quant_state(parts)
    dense = bnb_functional.dequantize_4bit(codes, state)
    denses = [dense.clone() for _ in range(bench.copies(dense.nbytes))]
    if bnb_functional.has_avx512bf16():  # as Linear4bit does on its first call
        codes, state = bnb_functional._convert_weight_packed_for_cpu(codes, state)
    bnb_weights = [(codes.clone(), copy.deepcopy(state)) for _ in copies]
    # Any bytes are valid int4 weights.
    int4_scales = torch.rand(K // INT4_GROUP, N, 2).bfloat16()
    int4 = [(parts["codes"].view(N, -1).clone(), int4_scales.clone()) for _ in copies]
    ggml = bench.ggml and Ggml(bench.ggml, dense, len(copies), bench.threads)
    limits = build_limits()
    reads = [
        (name, distance, [torch.ones(size, dtype=torch.uint8) for _ in copies])
        for name, distance in (("read", 0), ("prefetched read", 4096))
    ]

    for m in bench.rows:
        x = torch.randn(m, K).bfloat16()
        expected = torch.nn.functional.linear(x, dense).float()
        contenders: Contenders = {}
        for name, device, flags, weights in ours:
            variants = product_args(x, weights)
            contenders[name] = [device.op("matmul4", bench.threads, flags, **v) for v in variants]
            tolerance = INT8_TOLERANCE if flags else BF16_TOLERANCE
            check_product(contenders[name][-1], variants[-1]["y"], expected, tolerance)
        contenders["bitsandbytes"] = [partial(bnb.matmul_4bit, x, *w) for w in bnb_weights]
        if ggml:
            contenders["ggml"] = ggml.products(x)
        contenders["torch int4"] = [
            partial(torch.ops.aten._weight_int4pack_mm_for_cpu, x, w, INT4_GROUP, scales)
            for w, scales in int4
        ]
        contenders["dense bf16"] = [partial(torch.nn.functional.linear, x, w) for w in denses]
        for name, distance, raw in reads if m == 1 else ():
            contenders[name] = [
                partial(limits.read_bytes, r.data_ptr(), size, distance) for r in raw
            ]
        bench.race(f"matmul4 M={m}", contenders)


def time_variants(bench: Bench) -> None:
    """The other types and the backward product, which have no fused peer."""
    parts = quantized(bench)
    weights = [as_weight4(parts) for _ in range(bench.copies(parts["codes"].nbytes))]
    for m in bench.rows:
        contenders: Contenders = {}
        for name, dtype in (
            ("bf16", torch.bfloat16),
            ("f16", torch.float16),
            ("f32", torch.float32),
        ):
            variants = product_args(torch.randn(m, K).to(dtype), weights)
            contenders |= bench.kbit("matmul4", variants, f" {name}")
        gradients = {"dy": torch.randn(m, N).bfloat16(), "dx": torch.zeros(m, K).bfloat16()}
        args = {"dtype": torch.bfloat16, "m": m, "n": N, "k": K, **gradients}
        variants = [{**args, "weight": weight} for weight in weights]
        contenders |= bench.kbit("matmul4_backward", variants, " bf16 backward")
        bench.race(f"variants M={m}", contenders)


def time_formats(bench: Bench) -> None:
    """The packed formats beside NF4, and beside a bare read of 8-bit codes."""
    parts = quantized(bench)
    # Between two turns of one format, the others pass through the cache.
    copies = range(bench.copies(parts["codes"].nbytes * len(FORMATS)))
    weights = {"NF4": [as_weight4(parts) for _ in copies]}
    weights |= {name: [make(N, K) for _ in copies] for name, make in FORMATS.items()}
    read, raw = build_limits().read_bytes, torch.ones(N * K, dtype=torch.uint8)
    for tier, device in bench.devices.items():
        for m in bench.rows:
            x = torch.randn(m, K).bfloat16()
            contenders: Contenders = {
                name: [device.op("matmul4", bench.threads, 0, **v) for v in product_args(x, each)]
                for name, each in weights.items()
            }
            if m == 1:
                contenders["read of 8 bits"] = [partial(read, raw.data_ptr(), N * K, 4096)]
            bench.race(f"formats, {tier}, M={m}", contenders)


def time_low_rank(bench: Bench) -> None:
    """What the low-rank term adds to a product."""
    parts = quantized(bench)
    weights = [as_weight4(parts) for _ in range(bench.copies(parts["codes"].nbytes))]
    op = partial(bench.device.op, threads=bench.threads)
    for m in bench.rows:
        plain = product_args(torch.randn(m, K).bfloat16(), weights)
        low, up = (torch.randn(rows, LORA_RANK).bfloat16() for rows in (m, N))
        term = {"rank": LORA_RANK, "low": low, "up": up}
        contenders: Contenders = {
            "plain": [op("matmul4", **args) for args in plain],
            f"rank {LORA_RANK}": [op("matmul4", **args, **term) for args in plain[1:] + plain[:1]],
        }
        bench.race(f"low-rank term M={m}", contenders)


def time_scaling(bench: Bench) -> None:
    m = max(bench.rows)
    (args,) = product_args(torch.randn(m, K).bfloat16(), [as_weight4(quantized(bench))])
    limits = build_limits()
    cores = len(os.sched_getaffinity(0))
    # One race each, since OpenMP restarts its threads whenever their number changes.
    for threads in sorted({1, bench.threads, max(cores // 2, 1), cores}):
        product = partial(bench.device.op, "matmul4", threads, **args)
        contenders: Contenders = {
            "kbit": [product()],
            "kbit int8": [product(flags=INT8_ACTIVATIONS)],
            "multiply-adds": [partial(limits.multiply_add, MULTIPLY_ADDS, threads)],
        }
        bench.race(f"matmul4 M={m} on {threads} threads", contenders)


def time_codec(bench: Bench) -> None:
    weight, parts = random_weight(), nested_parts()
    contenders = bench.kbit("quantize4", [quantize_args(weight, parts)])
    contenders["bitsandbytes"] = [
        partial(
            bnb_functional.quantize_4bit,
            weight,
            blocksize=BLOCK,
            quant_type="nf4",
            compress_statistics=True,
        )
    ]
    bench.race("quantize4", contenders)

    output = torch.zeros_like(weight)
    args = {"dtype": output.dtype, "count": N * K, "weight": as_weight4(parts), "output": output}
    contenders = bench.kbit("dequantize4", [args])
    state = as_quant_state(parts)
    contenders["bitsandbytes"] = [partial(bnb_functional.dequantize_4bit, parts["codes"], state)]
    contenders["copy"] = [partial(output.copy_, weight)]
    bench.race("dequantize4", contenders)


def time_adam(bench: Bench) -> None:
    grad = torch.randn(ADAM_VALUES // 16).repeat(16)
    tensor = struct(
        "optimizer_tensor",
        count=ADAM_VALUES,
        param=grad.flip(0),
        grad=grad,
        **{f"state{i}": torch.zeros(ADAM_VALUES, dtype=torch.uint8) for i in (1, 2)},
        **{f"absmax{i}": torch.zeros(ADAM_VALUES // NESTED_BLOCK) for i in (1, 2)},
    )
    rule = {"rule": ADAM, "lr": 1e-3, "beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "step": 1}
    tensors = {"tensors": tensor, "tensor_count": 1, "tensor_stride": ctypes.sizeof(tensor)}
    args = {"dtype": grad.dtype, "state_bits": 8, "weight_decay": 0.01, **rule, **tensors}
    contenders = bench.kbit("optimizer_step", [args])
    peers = {
        "torch fused": partial(torch.optim.AdamW, fused=True),
        "bitsandbytes": bnb.optim.AdamW8bit,
    }
    for name, optimizer in peers.items():
        param = torch.nn.Parameter(grad.flip(0))
        param.grad = grad
        contenders[name] = [optimizer([param]).step]
        contenders[name][0]()  # the first step allocates the state
    bench.race("8-bit Adam", contenders)


def time_int8(bench: Bench) -> None:
    weight = torch.randint(-127, 128, (N // 16, K), dtype=torch.int8).repeat(16, 1)
    weights = [weight.clone() for _ in range(bench.copies(weight.nbytes))]
    for m in bench.rows:
        x = torch.randint(-127, 128, (m, K), dtype=torch.int8)
        product = torch.zeros(m, N, dtype=torch.int32)
        args = {"m": m, "n": N, "k": K, "x": x, "product": product}
        contenders = bench.kbit("int8_matmul", [{**args, "w": w} for w in weights])
        expected = torch._int_mm(x, weight[-BLOCK:].t())
        for calls in contenders.values():
            calls[0]()
            if not torch.equal(product[:, -BLOCK:], expected):
                raise SystemExit("kbit's int8 product is wrong")
        contenders["torch._int_mm"] = [
            partial(torch._int_mm, x, w.t(), out=product) for w in weights
        ]
        bench.race(f"int8_matmul M={m}", contenders)


SECTIONS = {
    "matmul": time_matmul,
    "variants": time_variants,
    "formats": time_formats,
    "low-rank": time_low_rank,
    "codec": time_codec,
    "adam": time_adam,
    "int8": time_int8,
    "scaling": time_scaling,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    parser.add_argument("--tiers", nargs="+", help="kernel tiers to time (default: the highest)")
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 4, 16, 64, 512], metavar="M")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=2.0, help="for each line of results")
    parser.add_argument(
        "--rotate-mb", type=int, default=320, help="weights to cycle through, to defeat the cache"
    )
    parser.add_argument("--ggml", metavar="LIBRARY", help="a libggml-cpu.so to time as well")
    parser.add_argument(
        "--cpu-time", action="store_true", help="time by CPU time: for one thread on a busy machine"
    )
    options = parser.parse_args()
    require_plain_bitsandbytes()

    torch.manual_seed(0)
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    tiers = options.tiers or Device("cpu").tiers[-1:]
    devices = {f"kbit {tier}": Device("cpu", kernels=tier) for tier in tiers}
    bench = Bench(
        devices,
        options.threads,
        options.seconds,
        options.rotate_mb << 20,
        options.rows,
        options.ggml,
        time.process_time if options.cpu_time else time.perf_counter,
    )
    print(
        f"{bench.device.name}, {options.threads} threads, {N} x {K}, torch {torch.__version__}, "
        f"bitsandbytes {bnb.__version__}; best (median) milliseconds, "
        "and the median ratio to the first in the same round"
    )
    for section in options.only:
        SECTIONS[section](bench)


if __name__ == "__main__":
    main()
