"""What kbit quantize writes, where that takes the Python package to write or to load."""

import json
import subprocess

import pytest
import torch
from helpers import error
from kbit._command import command_path


@pytest.mark.parametrize("family", ["qwen3_moe", "mixtral", "deepseek_v3", "gpt_oss", "granitemoe"])
def test_its_experts_are_those_that_loading_would_make(moe, stored, tmp_path, family):
    options = ["--experts", "--no-nested", "--skip", "layers.1.self_attn"]
    subprocess.run(
        [command_path(), "quantize", stored(family), tmp_path / "nf4", *options], check=True
    )
    ours = moe.load(tmp_path / "nf4")
    skipped = ["lm_head", "model.layers.1.self_attn"]
    theirs = moe.in_4bit(
        stored(family), bnb_4bit_use_double_quant=False, llm_int8_skip_modules=skipped
    )
    assert ours.get_memory_footprint() == theirs.get_memory_footprint()
    with torch.no_grad():
        assert error(*(model(moe.tokens(model)).logits for model in (ours, theirs))) < 1e-5


def test_a_type_that_the_table_lacks_is_asked_of_transformers(models, python, tmp_path):
    import bitsandbytes as bnb
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 8}
    config = transformers.EncoderDecoderConfig.from_encoder_decoder_configs(
        transformers.BertConfig(**sizes, intermediate_size=32), transformers.GPT2Config(**sizes)
    )
    transformers.EncoderDecoderModel(config).save_pretrained(tmp_path / "dense")
    alone = [command_path(), "quantize", tmp_path / "dense", tmp_path / "guessed"]
    assert "is unknown" in subprocess.run(alone, capture_output=True, text=True, check=True).stderr

    result = python("-m", "kbit", "quantize", tmp_path / "dense", tmp_path / "nf4", "--json")
    assert json.loads(result.stdout)["known_architecture"]

    def quantized(folder, **options):
        model = transformers.EncoderDecoderModel.from_pretrained(
            folder, device_map="cpu", **options
        )
        layers = {name: m for name, m in model.named_modules() if isinstance(m, bnb.nn.Linear4bit)}
        return {name: tuple(layer.weight.quant_state.shape) for name, layer in layers.items()}

    in_4bit = transformers.BitsAndBytesConfig(load_in_4bit=True)
    assert quantized(tmp_path / "nf4") == quantized(tmp_path / "dense", quantization_config=in_4bit)
