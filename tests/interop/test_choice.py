"""The modules that kbit quantizes, against those that transformers replaces."""

import json
import random

import pytest
import sweep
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
from small_models import save_small

SAMPLE = random.Random(18).sample(sweep.MODEL_TYPES, 12)


def replaced_by_transformers(source):
    return set(quantized_modules(load(source, quantization_config=nf4())))


def rename_type(folder, model_type):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": model_type}))


def skip_list(folder):
    config = json.loads((folder / "config.json").read_text())
    return config["quantization_config"]["llm_int8_skip_modules"]


@pytest.mark.parametrize("model_type", SAMPLE)
def test_a_sample_of_the_sweep(kbit, tmp_path, model_type):
    assert sweep.check_type(kbit.path, tmp_path, model_type) != sweep.NOT_BUILT


@pytest.mark.parametrize("model_type", ["granitemoehybrid", "phi4_multimodal", "falcon"])
def test_matrices_that_are_named_like_linear_layers(kbit, tmp_path, model_type):
    assert sweep.check_type(kbit.path, tmp_path, model_type) == sweep.SAME


@pytest.mark.parametrize(
    "model_type", ["mistral3", "qwen2_vl", "llava", "mixtral", "gpt_neox", "t5", "whisper", "bert"]
)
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


@pytest.mark.parametrize("has_bias", [True, False])
def test_a_token_classifier_runs(kbit, tmp_path, has_bias):
    source = save_small(
        tmp_path / "dense", "qwen3", ["TOKEN_CLASSIFICATION"], token_classification_bias=has_bias
    )
    kbit("quantize", source, tmp_path / "nf4", "--no-nested")
    ours, theirs = load(tmp_path / "nf4"), load(source, quantization_config=sweep.PLAIN_SCALES)
    assert quantized_modules(ours).keys() == quantized_modules(theirs).keys()
    assert ("score" in quantized_modules(ours)) == has_bias
    assert relative_error(sweep.exact_logits(ours), sweep.exact_logits(theirs)) < sweep.TOLERANCE


@pytest.mark.parametrize(
    ("model_type", "tied"), [("llama", False), ("gemma3", True), ("gpt2", True)]
)
def test_the_head_on_request(kbit, tmp_path, model_type, tied):
    source = save_small(tmp_path / "dense", model_type, tie_word_embeddings=tied)
    kbit("quantize", source, tmp_path / "nf4", "--head")
    model = load(tmp_path / "nf4")
    assert set(quantized_modules(model)) == replaced_by_transformers(source) | {"lm_head"}
    assert model.get_input_embeddings().weight.is_floating_point()
    assert relative_error(logits(model), logits(load(source))) < 0.25


@pytest.mark.parametrize("options", [[], ["--skip", "layers.1"]])
def test_llama_4_loads_with_its_experts_as_linear_layers(kbit, tmp_path, options):
    source = save_small(tmp_path / "dense", "llama4_text")
    kbit("quantize", source, tmp_path / "nf4", *options)
    kbit("dequantize", tmp_path / "nf4", tmp_path / "back")
    model = load(tmp_path / "nf4")
    assert "model.layers.0.feed_forward.experts.3.up_proj" in quantized_modules(model)
    expected = logits(load(tmp_path / "back"))
    assert relative_error(sweep.exact_logits(model), expected) < sweep.TOLERANCE
    assert relative_error(expected, logits(load(source))) < 0.25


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
    "model_type", ["olmo", "granitemoehybrid", "falcon", "phi4_multimodal", "albert", "jamba"]
)
def test_the_loader_agrees_with_a_guess(kbit, tmp_path, model_type):
    source = save_small(tmp_path / "dense", model_type)
    expected = replaced_by_transformers(source)
    rename_type(source, "novel")
    result = kbit("quantize", source, tmp_path / "nf4", status=None)
    if model_type == "falcon":  # none of its layers is a plain Linear
        assert result.returncode == 1 and "transformer.h.0" in result.stderr
        return
    assert "unknown" in result.stderr
    rename_type(tmp_path / "nf4", model_type)
    modules = set(quantized_modules(load(tmp_path / "nf4")))
    assert modules and modules <= expected
