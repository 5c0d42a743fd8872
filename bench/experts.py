"""Speed and memory of Qwen3-30B-A3B's shape, with random weights, through transformers and peft.

speed: four layers, in 4 bits and in bf16, taking turns.
load: the peak while four dense layers are quantized as they are read (7 GB of temporary files).
train: the peak of LoRA steps on all 48 layers, from a 4-bit folder (17 GB of temporary files).
"""

import argparse
import functools
import gc
import json
import mmap
import multiprocessing
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import bitsandbytes as bnb
import kbit.transformers
import peft
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch_steps import BF16, DEVICE, Work, decoder, race, report

GB = 1e9
LAYERS, HIDDEN, INNER, EXPERTS, VOCABULARY = 48, 2048, 768, 128, 151936
FUSED_ADAMW = functools.partial(torch.optim.AdamW, fused=True)
Model = transformers.Qwen3MoeForCausalLM


def dense_model(layers: int, scale: int) -> Any:
    config = transformers.Qwen3MoeConfig(
        hidden_size=HIDDEN // scale,
        moe_intermediate_size=INNER // scale,
        num_experts=EXPERTS // scale,
        num_experts_per_tok=8,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128 // scale,
        vocab_size=VOCABULARY // scale**2,
        norm_topk_prob=True,
    )
    torch.manual_seed(0)
    with DEVICE:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=BF16).eval()


def in_4bit(folder: Path | None, device: torch.device = DEVICE, **source: Any) -> Any:
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=BF16,
    )
    options = {"quantization_config": config, "device_map": device, "dtype": BF16}
    return Model.from_pretrained(folder, **options, **source)


def twin_in_4bit(dense: Any) -> Any:
    return in_4bit(None, config=dense.config, state_dict=dense.state_dict())


def with_lora(model: Any) -> Any:
    config = peft.LoraConfig(
        r=8,
        target_modules=["q_proj", "k_proj", "v_proj", "o_proj"],
        target_parameters=["experts.gate_up_proj", "experts.down_proj"],
    )
    return peft.get_peft_model(model, config).train()


def trainer(model: Any, tokens: int, kind: Any = FUSED_ADAMW) -> Work:
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = kind(params, lr=1e-4)
    autocast = model.dtype is torch.float32
    batch = torch.randint(model.config.vocab_size, (1, tokens), device=DEVICE)

    def train() -> torch.Tensor:
        with torch.autocast(DEVICE.type, BF16, enabled=autocast):
            loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return train


def speed(scale: int, rounds: int) -> None:
    bf16 = dense_model(4, scale)
    nf4 = twin_in_4bit(bf16)
    # generate() switches dense experts from the first of these to the second.
    for peer in ("grouped_mm", "batched_mm"):
        bf16.set_experts_implementation(peer)
        works = {"nf4_ms": decoder(nf4, scale), "bf16_ms": decoder(bf16, scale)}
        report(f"decode, against {peer}", race(works, 5, rounds, 1e-3))
    bf16.set_experts_implementation("grouped_mm")
    nf4, bf16 = with_lora(nf4), with_lora(bf16)
    for kind in ("lora", "lora with checkpointing"):
        for tokens in (1024 // scale, 4096 // scale):
            works = {"nf4_ms": trainer(nf4, tokens), "bf16_ms": trainer(bf16, tokens)}
            report(f"{kind}, {tokens} tokens", race(works, 2, rounds, 1e-3))
        for model in (nf4, bf16):
            model.gradient_checkpointing_enable({"use_reentrant": False})


def resident_bytes() -> int:
    """Mapped files count too. Linux only."""
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def load_peaks(folder: Path, device: torch.device) -> dict[str, float]:
    """For a new process, which has no freed memory to use again."""
    kbit.transformers.enable()
    in_4bit(
        None, device, config=(small := dense_model(1, 16)).config, state_dict=small.state_dict()
    )
    host, done = [resident_bytes()], threading.Event()

    def sample() -> None:
        while not done.wait(0.002):
            host.append(resident_bytes())

    if on_gpu := device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
    (sampler := threading.Thread(target=sample)).start()
    try:
        model = in_4bit(folder, device)
    finally:
        done.set()
        sampler.join()
    final = sum(tensor.nbytes for tensor in model.state_dict().values())
    figures = {"final_gb": final / GB, "host_peak_gb": (max(host) - host[0]) / GB}
    if on_gpu:
        figures["device_peak_gb"] = (torch.cuda.max_memory_allocated() - before) / GB
    return figures


def load(scale: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        dense = dense_model(4, scale)
        layer = sum(param.nbytes for param in dense.model.layers[0].mlp.experts.parameters())
        dense.save_pretrained(folder)
        del dense
        for device in dict.fromkeys((torch.device("cpu"), DEVICE)):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                figures = pool.apply(load_peaks, (Path(folder), device))
            report(f"load onto {device}", {**figures, "dense_layer_gb": layer / GB})


def write_whole_model(folder: Path, scale: int) -> None:
    """Every layer gets the weights of the first."""
    model = twin_in_4bit(dense_model(1, scale))
    model.config.num_hidden_layers = LAYERS // scale
    model.save_pretrained(folder)
    first = (folder / "model.safetensors").rename(folder / "layer0.safetensors")
    tensors = load_file(first)
    files = dict.fromkeys(tensors, first.name)
    for index in range(1, LAYERS // scale):
        layer = {
            name.replace("layers.0.", f"layers.{index}."): tensor
            for name, tensor in tensors.items()
            if "layers.0." in name
        }
        save_file(layer, folder / f"layer{index}.safetensors")
        files.update(dict.fromkeys(layer, f"layer{index}.safetensors"))
    contents = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(contents))


def train(scale: int, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        write_whole_model(Path(folder), scale)
        report("folder", {"write_s": time.perf_counter() - start})
        gc.collect()
        torch.cuda.empty_cache()
        start = time.perf_counter()
        model = Model.from_pretrained(folder, device_map=DEVICE, dtype=BF16)
        figures = {"load_s": time.perf_counter() - start, "parameters": model.num_parameters()}
    report("whole model", {**figures, "loaded_gb": torch.cuda.memory_allocated() / GB})
    model.gradient_checkpointing_enable()
    model = with_lora(model)
    optimizers = {"AdamW": FUSED_ADAMW, "AdamW8bit": bnb.optim.AdamW8bit}
    for name, kind in optimizers.items():
        measure_steps(f"{name}, in bf16", model, scale, kind)
    model = with_lora(peft.prepare_model_for_kbit_training(model.unload()))
    for name, kind in optimizers.items():
        measure_steps(f"{name}, after prepare_model_for_kbit_training", model, scale, kind)


def measure_steps(name: str, model: Any, scale: int, kind: Any) -> None:
    gc.collect()
    if DEVICE.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    step: Any = trainer(model, 1024 // scale, kind)
    figures = {f"loss{index}": step().item() for index in range(3)}
    figures["peak_gb"] = torch.cuda.max_memory_allocated() / GB
    figures["peak_reserved_gb"] = torch.cuda.max_memory_reserved() / GB
    report(name, figures)


def main() -> None:
    parts = {part.__name__: part for part in (speed, load, train)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=parts)
    parser.add_argument("--small", action="store_true", help="a quick trial, at 1/16 of the size")
    parser.add_argument("--rounds", type=int, default=15, help="of each timed step")
    arguments = parser.parse_args()
    kbit.transformers.enable()
    transformers.logging.disable_progress_bar()
    parts[arguments.part](*((16, 1) if arguments.small else (1, arguments.rounds)))


if __name__ == "__main__":
    main()
