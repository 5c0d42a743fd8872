"""`kbit dequantize --merge-lora` against peft's own merge."""

import peft
import pytest
import torch
import transformers
from peers import load, save_random, small_gpt2, small_llama

PATTERNS = {
    "rank_pattern": {"q_proj": 2, r"layers\.1\.mlp\.(?:up|gate)_proj": 6},
    "alpha_pattern": {r"^model.layers.\d+.self_attn.v_proj": 3, "0.mlp.down_proj": 40, "proj": 1},
}


def save_adapter(folder, base, config):
    model = peft.get_peft_model(load(base, transformers.AutoModelForCausalLM), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.05)
    model.save_pretrained(folder)
    return folder


def assert_merges_like_peft(kbit, tmp_path, source, dense, **settings):
    """`dense` is the f32 form of `source`, in which peft makes the same sum."""
    config = peft.LoraConfig(r=4, lora_alpha=12, target_modules="all-linear", **settings)
    adapter = save_adapter(tmp_path / "adapter", dense, config)
    base = load(dense, transformers.AutoModelForCausalLM)
    expected = peft.PeftModel.from_pretrained(base, adapter).merge_and_unload().state_dict()

    merged = {}
    for dtype in ("f32", "bf16"):
        kbit("dequantize", source, tmp_path / dtype, "--merge-lora", adapter, "--dtype", dtype)
        merged[dtype] = load(tmp_path / dtype, transformers.AutoModelForCausalLM).state_dict()
    assert merged["f32"].keys() == expected.keys()
    for name, values in merged["f32"].items():
        torch.testing.assert_close(values, expected[name], rtol=1e-6, atol=1e-7, msg=name)
        assert torch.equal(merged["bf16"][name], values.bfloat16())


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("nf4", {}), ("nf4", PATTERNS), ("fp4", PATTERNS | {"use_rslora": True}), ("int8", {})],
)
def test_llama(kbit, tmp_path, kind, settings):
    original = save_random(tmp_path / "original", small_llama())
    kbit("quantize", original, tmp_path / "small", "--type", kind, "--skip", "o_proj")
    kbit("dequantize", tmp_path / "small", tmp_path / "dense")
    assert_merges_like_peft(kbit, tmp_path, tmp_path / "small", tmp_path / "dense", **settings)


def test_conv1d_quantized_and_dense_without_the_base_prefix(kbit, tmp_path):
    original = save_random(tmp_path / "original", small_gpt2(), transformers.GPT2Model)
    kbit("quantize", original, tmp_path / "small", "--skip", "h.0")
    kbit("dequantize", tmp_path / "small", tmp_path / "dense")
    assert_merges_like_peft(
        kbit, tmp_path, tmp_path / "small", tmp_path / "dense", fan_in_fan_out=True
    )


def test_a_dense_model(kbit, tmp_path):
    original = save_random(tmp_path / "original", small_llama())
    assert_merges_like_peft(kbit, tmp_path, original, original)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (peft.LoraConfig(init_lora_weights="pissa"), "pissa"),
        (peft.LoraConfig(trainable_token_indices=[1]), "trainable_token_indices"),
        (peft.IA3Config(), "IA3"),
    ],
)
def test_refusals(kbit, tmp_path, config, named):
    original = save_random(tmp_path / "original", small_llama())
    adapter = save_adapter(tmp_path / "adapter", original, config)
    result = kbit("dequantize", original, tmp_path / "out", "--merge-lora", adapter, status=1)
    assert "cannot merge" in result.stderr and named in result.stderr
    assert not (tmp_path / "out").exists()
