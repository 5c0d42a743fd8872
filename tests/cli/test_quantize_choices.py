"""Guesses about an unknown model, and the head."""

import json

from model_files import config_of, load, noise, save_model, small_tensors


def skip_list(folder):
    return config_of(folder)["quantization_config"]["llm_int8_skip_modules"]


def novel_model(tmp_path, *names):
    tensors = {f"layers.0.{name}.weight": noise(4, 32) for name in names}
    config = {"model_type": "novel", "architectures": ["NovelModel"]}
    return save_model(tmp_path / "source", tensors, config)


def test_a_layer_in_doubt_is_named_and_left_dense_for_the_loader_too(kbit, tmp_path):
    source = novel_model(tmp_path, "q_proj", "query_key_value", "unheard_of")
    result = kbit("quantize", source, tmp_path / "nf4")
    assert "layers.0.query_key_value.weight\n  layers.0.unheard_of.weight\n" in result.stderr
    written = load(tmp_path / "nf4")
    assert [written[name].type for name in sorted(load(source))] == ["U8", "F32", "F32"]
    assert {"layers.0.unheard_of", r".*\.unheard_of$"} < set(skip_list(tmp_path / "nf4"))


def test_include_overrules_a_doubt_and_nothing_else(kbit, tmp_path):
    source = novel_model(tmp_path, "unheard_of", "embed_tokens")
    assert (
        "'layers.0.unheard_of.weight'" in kbit("quantize", source, tmp_path / "a", status=1).stderr
    )
    result = kbit("quantize", source, tmp_path / "a", "--include", "embed_tokens", status=1)
    assert "no layer in doubt" in result.stderr
    assert (
        kbit.json("quantize", source, tmp_path / "a", "--include", "unheard_of")["module_count"]
        == 1
    )
    assert not any("unheard_of" in entry for entry in skip_list(tmp_path / "a"))


def test_a_tied_head_becomes_a_quantized_copy_of_the_embeddings(kbit, tmp_path):
    tensors = small_tensors()
    config = {"model_type": "llama", "tie_word_embeddings": True}
    tied = save_model(tmp_path / "tied", tensors, config)
    head = {"lm_head.weight": tensors["model.embed_tokens.weight"]}
    kbit("quantize", tied, tmp_path / "a", "--head")
    kbit("quantize", save_model(tmp_path / "untied", tensors | head), tmp_path / "b", "--head")
    written = load(tmp_path / "a")
    assert written == load(tmp_path / "b") and written["lm_head.weight"].type == "U8"
    assert written["model.embed_tokens.weight"] == head["lm_head.weight"]
    assert config_of(tmp_path / "a")["tie_word_embeddings"] is False
    assert skip_list(tmp_path / "a") == []
    assert kbit.json("inspect", tmp_path / "a", "--against", tied)["relative_error"] < 0.12


def test_the_text_model_is_untied_too_and_keeps_its_spelling(kbit, tmp_path):
    tensors = {f"language_model.{name}": tensor for name, tensor in small_tensors().items()}
    source = save_model(tmp_path / "source", tensors)
    text = '{"model_type": "gemma3", "text_config": {"eps": 1e-06, "tie_word_embeddings": true}}'
    (source / "config.json").write_text(text)
    kbit("quantize", source, tmp_path / "nf4", "--head")
    written = (tmp_path / "nf4/config.json").read_text()
    assert json.loads(written)["text_config"] == {"eps": 1e-6, "tie_word_embeddings": False}
    assert '"eps": 1e-06' in written


def test_a_head_that_cannot_be_quantized_is_refused(kbit, tmp_path):
    for name, config, message in [
        ("base", {"model_type": "llama", "architectures": ["LlamaModel"]}, "no output head"),
        ("t5", {"model_type": "t5"}, "tie more than the head"),
    ]:
        source = save_model(tmp_path / name, small_tensors(), config)
        assert message in kbit("quantize", source, tmp_path / "nf4", "--head", status=1).stderr
