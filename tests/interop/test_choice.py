"""The modules that kbit quantizes, against those that transformers replaces."""

import json
import re
from pathlib import Path

import pytest
import transformers
from peers import (
    load,
    logits,
    nf4,
    quantized_modules,
    relative_error,
    save_random,
    small_gpt2,
    small_llama,
)
from transformers.models.auto import modeling_auto

TABLE = (Path(__file__).parents[2] / "checkpoint" / "architecture.c").read_text()
MODEL_TYPES = re.findall(r"[\w-]+", " ".join(re.findall(r"\.model_types = ([^,]+),", TABLE)))
HEADS = ["IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM"]

SMALL = {
    64: "hidden_size d_model embed_dim embedding_size word_embed_proj_dim out_hidden_size "
    "intermediate_size moe_intermediate_size shared_expert_intermediate_size ffn_dim d_ff "
    "hidden_dim encoder_ffn_dim decoder_ffn_dim q_lora_rank kv_lora_rank pooler_hidden_size",
    96: "vocab_size decoder_vocab_size",
    32: "head_dim d_kv",
    2: "num_hidden_layers num_layers num_decoder_layers encoder_layers decoder_layers depth "
    "num_attention_heads num_key_value_heads num_heads encoder_attention_heads "
    "decoder_attention_heads num_experts num_local_experts n_routed_experts num_experts_per_tok",
    1: "first_k_dense_replace pad_token_id",
}


def shrink(config):
    for value, names in SMALL.items():
        for name in names.split():
            if config.attribute_map.get(name, name) in vars(config):
                setattr(config, name, value)
    for name in ("layer_types", "attention_layers", "no_rope_layers"):
        if vars(config).get(name):
            setattr(config, name, getattr(config, name)[:2])
    if config.model_type == "gpt_neo":
        config.attention_types = [[["global", "local"], 1]]
    for name in config.sub_configs:
        if name in ("text_config", "vision_config"):
            shrink(getattr(config, name))
    return config


def save_small(folder, model_type, heads=HEADS):
    tables = [getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in heads]
    class_name = next(table[model_type] for table in tables if model_type in table)
    config = shrink(transformers.AutoConfig.for_model(model_type))
    return save_random(folder, config, getattr(transformers, class_name))


def replaced_by_transformers(source):
    return set(quantized_modules(load(source, quantization_config=nf4())))


def skip_list(folder):
    config = json.loads((folder / "config.json").read_text())
    return config["quantization_config"]["llm_int8_skip_modules"]


def test_the_table_was_read():
    assert {"llama", "marian", "openai-gpt", "modernbert"} <= set(MODEL_TYPES)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_defaults_and_skip(kbit, tmp_path, model_type):
    source = save_small(tmp_path / "dense", model_type)
    expected = replaced_by_transformers(source)

    assert kbit.json("quantize", source, tmp_path / "all")["known_architecture"]
    assert skip_list(tmp_path / "all") is None
    assert set(quantized_modules(load(tmp_path / "all"))) == expected

    kbit("quantize", source, tmp_path / "some", "--skip", "1")
    kept = {path for path in expected if "1" not in path.split(".")}
    assert kept < expected
    assert set(quantized_modules(load(tmp_path / "some"))) == kept


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bert", "roberta", "distilbert"])
def test_classifiers(kbit, tmp_path, model_type):
    source = save_small(tmp_path / "dense", model_type, ["SEQUENCE_CLASSIFICATION"])
    kbit("quantize", source, tmp_path / "nf4")
    assert set(quantized_modules(load(tmp_path / "nf4"))) == replaced_by_transformers(source)


def test_tied_llama_skips_layer_1_but_not_layer_10(kbit, tmp_path):
    config = small_llama(num_hidden_layers=11, tie_word_embeddings=True)
    source = save_random(tmp_path / "dense", config, max_shard_size="300KB")
    kbit("quantize", source, tmp_path / "nf4", "--skip", "model.layers.1")
    model = load(tmp_path / "nf4")
    modules = quantized_modules(model)
    assert {int(path.split(".")[2]) for path in modules} == set(range(11)) - {1}
    assert len(modules) == 10 * 7
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert relative_error(logits(model), logits(load(source))) < 0.2
    assert len(quantized_modules(load(tmp_path / "nf4", transformers.LlamaModel))) == 10 * 7


def test_a_skipped_path_that_starts_another(kbit, tmp_path):
    source = save_small(tmp_path / "dense", "qwen2_moe")
    kbit("quantize", source, tmp_path / "nf4", "--skip", "shared_expert")
    kept = {path for path in replaced_by_transformers(source) if ".shared_expert." not in path}
    assert "model.layers.0.mlp.shared_expert_gate" in kept
    assert set(quantized_modules(load(tmp_path / "nf4"))) == kept


def test_skip_in_files_without_the_base_prefix(kbit, tmp_path):
    source = save_random(tmp_path / "dense", small_gpt2(), transformers.GPT2Model)
    kbit("quantize", source, tmp_path / "nf4", "--skip", "transformer.h.0.attn")
    assert len(quantized_modules(load(tmp_path / "nf4", transformers.GPT2LMHeadModel))) == 6


@pytest.mark.parametrize(
    "model_type", ["olmo", "granitemoe", "glm4_moe", "xglm", "albert", "camembert"]
)
def test_an_unknown_architecture_loads(kbit, tmp_path, model_type):
    source = save_small(tmp_path / "dense", model_type)
    assert "unknown" in kbit("quantize", source, tmp_path / "nf4").stderr
    modules = set(quantized_modules(load(tmp_path / "nf4")))
    assert modules and modules <= replaced_by_transformers(source)
