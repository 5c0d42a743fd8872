"""Each format loads in transformers and computes what its dequantized form does."""

import pytest
import torch
from peers import (
    load,
    logits,
    quantized_modules,
    relative_error,
    save_random,
    small_gpt2,
    small_llama,
)
from safetensors.torch import load_file

CONFIGS = {"llama": small_llama, "gpt2": small_gpt2}


@pytest.mark.parametrize("architecture", CONFIGS)
@pytest.mark.parametrize(
    ("options", "from_original"),
    [("", 0.2), ("--type fp4 --no-nested", 0.3), ("--block-size 32", 0.2), ("--type int8", 0.02)],
)
def test_round_trip(kbit, tmp_path, architecture, options, from_original):
    source = save_random(tmp_path / "dense", CONFIGS[architecture](), max_shard_size="100KB")
    kbit("quantize", source, tmp_path / "small", *options.split())
    kbit("dequantize", tmp_path / "small", tmp_path / "back")
    small, back = load(tmp_path / "small"), load(tmp_path / "back")
    assert quantized_modules(small) and not quantized_modules(back)
    # bitsandbytes multiplies in bf16 on some CPUs, and int8 quantizes the activations too.
    assert relative_error(logits(small), logits(back)) < 0.02
    assert relative_error(logits(back), logits(load(source))) < from_original


def test_int8_of_a_real_model(kbit, download, tmp_path):
    source = download("HuggingFaceTB/SmolLM2-135M-Instruct")
    kbit("quantize", source, tmp_path / "int8", "--type", "int8")
    dense = load_file(source / "model.safetensors")
    model = load(tmp_path / "int8")
    modules = quantized_modules(model)
    assert len(modules) == 210
    for path, module in modules.items():
        weights = dense[path + ".weight"].float()
        absmax = weights.abs().amax(dim=1)
        codes = torch.round(weights * torch.div(torch.tensor(127.0), absmax)[:, None])
        assert torch.equal(module.weight.SCB, absmax)
        assert torch.equal(module.weight.data, codes.to(torch.int8))
    assert logits(model).isfinite().all()
