"""Times the cuda plugin beside its peers. docs/performance.md has the method and the results."""

import argparse
import ctypes
from collections.abc import Callable
from functools import partial
from pathlib import Path

import bitsandbytes as bnb
import torch
from binding import ADAM, STRUCTS, Device, Op, require_plain_bitsandbytes, struct
from bitsandbytes import functional as bnb_functional
from gpu_experts import experts
from gpu_formats import FORMATS, formats, low_rank, multi
from gpu_matmul import SHAPES, backward, cliffs, forward
from gpu_timing import copies, copy_rate, eager, race
from gpu_weights import BLOCK, Weight4, empty, normal, require_close

ROWS = [1, 3, 4, 8, 16, 17, 32, 33, 64, 100, 128, 256, 333, 512, 1024, 2048, 4096]
LARGE = (28672, 8192)
# Rank 16 on the seven projections of each of Llama-3-8B's 32 layers.
LORA_SIZES = 32 * [
    16 * side
    for sides in [(4096, 4096)] * 2 + [(4096, 1024)] * 2 + [(4096, 14336)] * 3
    for side in sides
]
OUTLIER_COLUMNS = 8


def codecs(device: Device, _: argparse.Namespace) -> None:
    rate = copy_rate()
    dense = normal(*LARGE)
    count = dense.numel()
    weight = Weight4(device, dense)
    codes, absmax = empty(count, torch.uint8), empty(count // BLOCK, torch.float32)
    args = {"dtype": dense.dtype, "count": count}
    args8 = {**args, "block_size": 4096, "codes": codes, "absmax": absmax}
    plain = {**weight.fields(), "scale_codes": None, "nested_absmax": None, "absmax": absmax}
    state8 = bnb_functional.quantize_blockwise(dense)
    print(f"copy rate {rate / 1000:.0f} GB/s; kbit µs, its share of that rate, bitsandbytes µs")

    def row(title: str, ours: Op, stored: float, peer: Callable[[], object]) -> None:
        (time,) = race([ours])
        share = count * (2 + stored) / time / rate
        print(f"{title:22} {time:7.1f} {share:5.0%} {eager(peer):8.1f}")

    quantize = partial(bnb_functional.quantize_4bit, dense, blocksize=BLOCK, quant_type="nf4")
    nested_bytes = 1 / 2 + 1 / BLOCK
    plain_op = device.op("quantize4", input=dense, **args, **plain)
    row("quantize NF4", plain_op, 1 / 2 + 4 / BLOCK, quantize)
    nested_peer = partial(quantize, compress_statistics=True)
    row("quantize NF4 nested", weight.quantize(device, dense), nested_bytes, nested_peer)
    output = torch.empty_like(dense)
    decode = device.op("dequantize4", weight=weight.kbit, output=output, **args)
    decode_peer = partial(bnb_functional.dequantize_4bit, *weight.bnb)
    row("dequantize NF4 nested", decode, nested_bytes, decode_peer)
    encode8 = device.op("quantize8", input=dense, **args8)
    row("quantize 8-bit", encode8, 1, partial(bnb_functional.quantize_blockwise, dense))
    decode8 = device.op("dequantize8", output=output, **args8)
    row("dequantize 8-bit", decode8, 1, partial(bnb_functional.dequantize_blockwise, *state8))


def adam_step(device: Device, params: list[torch.Tensor]) -> Op:
    def state(count: int, dtype: torch.dtype) -> torch.Tensor:
        return empty(count, dtype).zero_()

    tensors = [
        struct(
            "optimizer_tensor",
            count=p.numel(),
            param=p,
            grad=p.grad,
            state1=state(p.numel(), torch.uint8),
            state2=state(p.numel(), torch.uint8),
            absmax1=state(p.numel() // 256, torch.float32),
            absmax2=state(p.numel() // 256, torch.float32),
        )
        for p in params
    ]
    array = (STRUCTS["optimizer_tensor"] * len(tensors))(*tensors)
    array.referents = tensors
    return device.op(
        "optimizer_step",
        rule=ADAM,
        dtype=params[0].dtype,
        state_bits=8,
        tensors=array,
        tensor_count=len(tensors),
        tensor_stride=ctypes.sizeof(tensors[0]),
        step=10,
        lr=1e-3,
        beta1=0.9,
        beta2=0.999,
        eps=1e-8,
        weight_decay=0.01,
    )


def adam(device: Device, _: argparse.Namespace) -> None:
    rate = copy_rate()
    print("kbit µs, over its bytes at copy rate; bitsandbytes AdamW8bit, torch fused AdamW µs")
    for title, sizes in [("one tensor", [LARGE[0] * LARGE[1]]), ("LoRA tensors", LORA_SIZES)]:
        params = [normal(size).requires_grad_() for size in sizes]
        for p in params:
            p.grad = normal(p.numel())
        (time,) = race([adam_step(device, params)])
        limit = sum(sizes) * (10 + 16 / 256) / rate
        peers = [bnb.optim.AdamW8bit(params), torch.optim.AdamW(params, fused=True)]
        times = " ".join(f"{eager(peer.step):8.0f}" for peer in peers)
        print(f"{len(sizes):4} {title:13} {time:7.1f} {time / limit:5.2f} {times}")


def int8(device: Device, _: argparse.Namespace) -> None:
    n, k = SHAPES[1]
    dense = [normal(n, k, dtype=torch.float16) * 0.02 for _ in range(copies(n * k))]
    weights = [bnb_functional.int8_vectorwise_quant(w)[:2] for w in dense]
    state = bnb.MatmulLtState()
    state.threshold, state.has_fp16_weights = 6.0, False
    state.CB, state.SCB = weights[0]
    print(f"{n} x {k}, {OUTLIER_COLUMNS} outlier columns. M: kbit, dense fp16, bitsandbytes (µs)")
    for m in [1, 16, 256, 4096]:
        x, y = normal(m, k, dtype=torch.float16), normal(m, n, dtype=torch.float16)
        x[:, torch.randperm(k)[:OUTLIER_COLUMNS]] = 10
        args = {"dtype": x.dtype, "m": m, "n": n, "k": k, "threshold": 6.0, "x": x, "y": y}
        ours = [device.op("int8_linear", w=w, w_absmax=absmax, **args) for w, absmax in weights]
        peer = partial(bnb.matmul, x, state.CB, state=state)
        ours[0]()
        require_close(f"int8_linear with {m} rows", y, peer())
        times = race(ours, [partial(torch.mm, x, w.t()) for w in dense])
        print(f"{m:6} {times[0]:8.1f} {times[1]:8.1f} {eager(peer):8.1f}  {ours[0].kernel}")


SUITES: dict[str, Callable[[Device, argparse.Namespace], None]] = {
    "matmul": forward,
    "backward": backward,
    "cliffs": cliffs,
    "codecs": codecs,
    "adam": adam,
    "int8": int8,
    "experts": experts,
    "formats": formats,
    "low-rank": low_rank,
    "multi": multi,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--rows", nargs="+", type=int, default=ROWS, metavar="M")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--f16", dest="dtype", action="store_const", const=torch.float16)
    parser.add_argument("--tier", help="the highest kernel tier")
    parser.add_argument("--peer", nargs="+", type=Path, default=[], help="see gpu_matmul.py")
    parser.add_argument("--json", type=Path, help="write the matmul times here, for plot.py")
    parser.set_defaults(dtype=torch.bfloat16)
    options = parser.parse_args()
    require_plain_bitsandbytes()

    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())
    device = Device("cuda", options.tier)
    print(f"{device.name}, torch {torch.__version__}, bitsandbytes {bnb.__version__}")
    for name in options.only:
        print(f"\n{name}")
        SUITES[name](device, options)


if __name__ == "__main__":
    main()
