"""Times layers, the optimizer and a small model through bitsandbytes, beside their bf16 peers.

Run it once as it is and once with KBIT_BNB=0. Peers take turns, and each figure is a median.
"""

import argparse
import copy
import gc
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import bitsandbytes as bnb
import peft
import torch
import transformers
from kbit.torch._packed_layers import PackedWeight, pack_linear
from kbit.torch._packed_matrix import Matrix

Work = Callable[[], object]
Figures = dict[str, float]

BF16 = torch.bfloat16
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
MIB = 1 << 20
RANK = 16
# Llama-3-8B: (inputs, outputs) of the seven projections in each of its 32 layers.
HIDDEN, KV, MLP, LAYERS, VOCABULARY = 4096, 1024, 14336, 32, 128256
PROJECTIONS = [(HIDDEN, n) for n in (HIDDEN, KV, KV, HIDDEN, MLP, MLP)] + [(MLP, HIDDEN)]


def synchronize() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def race(works: dict[str, Work], calls: int, rounds: int, unit: float) -> Figures:
    times: dict[str, list[float]] = {name: [] for name in works}
    for _ in range(rounds + 1):
        for name, work in works.items():
            synchronize()
            start = time.perf_counter()
            for _ in range(calls):
                work()
            synchronize()
            times[name].append((time.perf_counter() - start) / calls / unit)
    figures = {name: statistics.median(values[1:]) for name, values in times.items()}
    ours, peer = figures.values()
    return {**figures, "ratio": ours / peer}


def peak_memory(work: Work, resident: int) -> float:
    """MiB: what the model holds, and the most that the work adds."""
    if not torch.cuda.is_available():
        return resident / MIB
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return (resident + torch.cuda.max_memory_allocated() - before) / MIB


def to_nf4(dense: torch.nn.Linear) -> torch.nn.Module:
    layer = bnb.nn.LinearNF4(dense.in_features, dense.out_features, False, BF16, device="meta")
    layer.weight = bnb.nn.Params4bit(dense.weight.data, quant_type="nf4", module=layer)
    return layer.to(dense.weight.device)


def to_int4(dense: torch.nn.Linear) -> torch.nn.Module:
    """A packed layer of the same shape."""
    layer, (n, k) = copy.deepcopy(dense), dense.weight.shape
    codes = torch.randint(256, (n, k // 2), dtype=torch.uint8, device=DEVICE)
    scales = torch.rand(n, k // 128, dtype=BF16, device=DEVICE)
    pack_linear(layer, PackedWeight(Matrix("int4", 128, codes, scales)))
    return layer


@torch.no_grad()
def host_time(scale: int, type: str = "nf4") -> Figures:
    dense = torch.nn.Linear(256, 256, bias=False, dtype=BF16, device=DEVICE)
    layer = to_nf4(dense) if type == "nf4" else to_int4(dense)
    x = torch.randn(1, 1, 256, dtype=BF16, device=DEVICE)
    works = {f"{type}_us": lambda: layer(x), "bf16_us": lambda: dense(x)}
    return race(works, 1000 // scale, 9, 1e-6)


def optimizer_step(scale: int) -> Figures:
    def adapters() -> list[torch.Tensor]:
        shapes = [shape for k, n in PROJECTIONS for shape in ((RANK, k), (n, RANK))]
        params = [
            torch.randn(shape, device=DEVICE, requires_grad=True)
            for shape in shapes * (LAYERS // scale)
        ]
        for param in params:
            param.grad = torch.randn_like(param)
        return params

    ours, peer = bnb.optim.AdamW8bit(adapters()), torch.optim.AdamW(adapters(), fused=True)

    def waiting(optimizer: Any) -> Work:
        def step() -> None:
            optimizer.step()
            synchronize()

        return step

    return race({"adamw8bit_ms": waiting(ours), "fused_ms": waiting(peer)}, 3, 9, 1e-3)


def llama(scale: int, quantized: bool) -> tuple[Any, int]:
    """Eight layers, and the bytes that they take on the GPU."""
    gc.collect()
    before = torch.cuda.memory_allocated()
    config = transformers.LlamaConfig(
        hidden_size=HIDDEN // scale,
        intermediate_size=MLP // scale,
        num_hidden_layers=8,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=VOCABULARY // scale,
    )
    with DEVICE:
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16).eval()
    if quantized:
        for name, module in list(model.model.named_modules()):
            if isinstance(module, torch.nn.Linear):
                model.model.set_submodule(name, to_nf4(module))
        del module
        model.is_loaded_in_4bit = True
    gc.collect()
    return model, torch.cuda.memory_allocated() - before


def decoder(model: Any, scale: int) -> Work:
    prompt = torch.randint(100, (1, 128 // scale), device=DEVICE)
    with torch.no_grad():
        cache = model(prompt).past_key_values

    @torch.no_grad()
    def decode() -> None:
        model(prompt[:, -1:], past_key_values=cache)
        cache.crop(-1)

    return decode


def trainer(model: Any, scale: int) -> Work:
    """The bf16 model is stepped by PyTorch's fused AdamW, and the 4-bit one by AdamW8bit."""
    quantized = getattr(model, "is_loaded_in_4bit", False)
    model = peft.get_peft_model(model, peft.LoraConfig(r=RANK, target_modules="all-linear")).train()
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = bnb.optim.AdamW8bit(params) if quantized else torch.optim.AdamW(params, fused=True)
    batch = torch.randint(100, (1, 1024 // scale), device=DEVICE)

    def train() -> None:
        model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return train


def report(name: str, figures: Figures) -> None:
    print(json.dumps({"name": name, **{k: round(v, 3) for k, v in figures.items()}}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="a quick trial, at 1/32 of the size")
    parser.add_argument("--rounds", type=int, default=41, help="of the model's two steps")
    arguments = parser.parse_args()
    scale, rounds = (32, 3) if arguments.small else (1, arguments.rounds)
    report("linear", host_time(scale))
    report("packed linear", host_time(scale, "int4"))
    report("optimizer", optimizer_step(scale))
    (nf4, resident), (bf16, _) = llama(scale, True), llama(scale, False)
    for name, prepare, calls in (("decode", decoder, 10), ("lora", trainer, 2)):
        ours, peer = prepare(nf4, scale), prepare(bf16, scale)
        figures = race({"nf4_ms": ours, "bf16_ms": peer}, calls, rounds, 1e-3)
        report(name, {**figures, "nf4_peak_mib": peak_memory(ours, resident)})


if __name__ == "__main__":
    main()
