"""Each kind of adapter, merged by the command, against the logits of peft's unmerged model."""

import functools

import peft
import pytest
import torch
import transformers
from peers import load, logits, relative_error, save_random, small_gpt2, small_llama

CAUSAL = transformers.AutoModelForCausalLM
SIZES = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 96, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
MOE = SIZES | {"intermediate_size": 64, "num_experts_per_tok": 2}
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
ENDS = ["embed_tokens", "lm_head"]


def config_for(name):
    make = transformers.AutoConfig.for_model
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 16}
    return {
        "llama": small_llama,
        "tied": lambda: small_llama(tie_word_embeddings=True),
        "gpt2": small_gpt2,
        "qwen2": lambda: make(name, **SIZES),
        "gemma": lambda: make(name, **SIZES),
        "mistral3": lambda: make(
            name, text_config=dict(SIZES), vision_config=vision | {"num_attention_heads": 2}
        ),
        "qwen3_moe": lambda: make(name, **MOE, num_experts=3, moe_intermediate_size=32),
    }.get(name, lambda: make(name, **MOE, num_local_experts=3))()


def train(model, **settings):
    """Moves every trained value, so that none can be left out unnoticed."""
    options = {"r": 4, "lora_alpha": 12, "target_modules": ["q_proj"]} | settings
    model = peft.get_peft_model(model, peft.LoraConfig(**options)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


@pytest.fixture
def base(kbit, tmp_path):
    """Quantizes a small model, and gives its dequantized twin."""

    def make(name, *options, auto=CAUSAL):
        auto = transformers.AutoModelForImageTextToText if name == "mistral3" else auto
        save_random(tmp_path / "original", config_for(name), auto)
        kbit("quantize", tmp_path / "original", tmp_path / "small", *options)
        kbit("dequantize", tmp_path / "small", tmp_path / "dense")
        return load(tmp_path / "dense")

    return make


@pytest.fixture
def merged(kbit, tmp_path):
    def merge(model, source="small"):
        model.save_pretrained(tmp_path / "adapter")
        out = tmp_path / "out"
        kbit("dequantize", tmp_path / source, out, "--merge-lora", tmp_path / "adapter", "--force")
        result = load(out)
        assert relative_error(logits(result), logits(model)) < 1e-5
        return result

    return merge


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"use_dora": True, "target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"use_dora": True, "target_modules": ENDS}),
        (
            "gpt2",
            {"use_dora": True, "target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True},
        ),
        ("llama", {"modules_to_save": [*ENDS, "input_layernorm", "mlp"]}),
        ("qwen2", {"lora_bias": True, "target_modules": ["q_proj", "v_proj"]}),
        ("llama", {"lora_bias": True, "target_modules": ["q_proj", "layers.1.mlp.down_proj"]}),
        ("gemma", {"lora_bias": True}),
        ("qwen2", {"lora_bias": True, "bias": "lora_only"}),
        (
            "gpt2",
            {"bias": "all", "target_modules": ["c_fc"], "modules_to_save": ["ln_f", "c_attn"]},
        ),
        ("tied", {"modules_to_save": ["embed_tokens"]}),
        ("tied", {"modules_to_save": ["lm_head"]}),
        ("tied", {"modules_to_save": ENDS}),
        ("tied", {"target_modules": ["embed_tokens"]}),
        ("tied", {"target_modules": ["lm_head"]}),
        ("tied", {"target_modules": ENDS, "ensure_weight_tying": True}),
        ("gemma", {"target_modules": ENDS}),
        ("mistral3", {"target_modules": "all-linear", "modules_to_save": ["lm_head"]}),
    ],
)
def test_kinds(base, merged, name, settings):
    merged(train(base(name), **settings))


@pytest.mark.parametrize(
    ("name", "settings", "stays_tied"),
    [
        ("llama", {}, False),
        ("tied", {}, True),
        ("tied", {"modules_to_save": ENDS, "ensure_weight_tying": True}, True),
        ("tied", {"target_modules": ["lm_head"]}, False),
        ("mistral3", {}, True),
    ],
)
def test_a_larger_vocabulary_brings_its_tokenizer(
    base, merged, tmp_path, name, settings, stays_tied
):
    model = base(name)
    model.resize_token_embeddings(101, mean_resizing=False)
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter/tokenizer_config.json").write_text("new")
    for file in ("tokenizer_config.json", "special_tokens_map.json"):
        (tmp_path / "small" / file).write_text("old")
    model = train(model, **settings)
    model.save_pretrained = functools.partial(model.save_pretrained, save_embedding_layers=True)
    result = merged(model)
    assert (result.lm_head.weight is result.get_input_embeddings().weight) == stays_tied
    assert (tmp_path / "out/tokenizer_config.json").read_text() == "new"
    assert not (tmp_path / "out/special_tokens_map.json").exists()


@pytest.mark.parametrize(
    ("task", "auto", "labels"),
    [
        ("SEQ_CLS", transformers.AutoModelForSequenceClassification, 5),
        ("TOKEN_CLS", transformers.AutoModelForTokenClassification, 2),
        ("QUESTION_ANS", transformers.AutoModelForQuestionAnswering, 2),
    ],
)
def test_the_head_of_another_task(base, merged, tmp_path, task, auto, labels):
    base("gpt2" if task == "QUESTION_ANS" else "tied")
    model = load(tmp_path / "dense")
    classifier = auto.from_pretrained(tmp_path / "dense", num_labels=labels)
    assert (
        type(merged(train(classifier, task_type=task, target_modules=r".*(q_proj|c_fc)")))
        is type(classifier)
        is not type(model)
    )


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}),
        ("qwen3_moe", {"target_parameters": STACKS[:1], "use_rslora": True}),
        ("mixtral", {"target_modules": "all-linear"}),
        ("mixtral", {"target_parameters": STACKS[1:]}),
        ("gpt_oss", {"target_parameters": STACKS, "rank_pattern": {"1.mlp.experts.down_proj": 2}}),
        ("granitemoe", {"target_parameters": STACKS}),
    ],
)
def test_experts(base, merged, tmp_path, name, settings):
    model = train(base(name, "--experts"), **settings)
    merged(model)
    merged(model, "dense")
    merged(train(load(tmp_path / "original"), **settings), "original")


def test_what_cannot_be_merged_is_named(kbit, base, tmp_path):
    def refusal(model):
        model.save_pretrained(tmp_path / "adapter")
        merge = ["--merge-lora", tmp_path / "adapter"]
        return kbit("dequantize", tmp_path / "small", tmp_path / "out", *merge, status=1).stderr

    head = train(base("qwen3_moe"), lora_bias=True, target_modules=["lm_head"])
    assert "'lm_head' has no bias" in refusal(head)
    for experts in (2, 4):
        config = config_for("qwen3_moe")
        config.num_experts = experts
        other = train(CAUSAL.from_config(config), target_parameters=STACKS)
        assert f"is for {experts} experts" in refusal(other)
    assert not (tmp_path / "out").exists()
