"""Small random models of any type, made by shrinking its default config."""

import copy
import re
import runpy
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

SCRIPTS = Path(__file__).parents[2] / "scripts"
arguments_for = runpy.run_path(str(SCRIPTS / "default_configs.py"))["arguments_for"]

TASKS = ["IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM"]
VOCABULARY = 96
MOST_PARAMETERS = 60_000_000

LAYERS = r"(\w+_)?(num_hidden_layers|num_layers|n_layers?)|(num_)?(en|de)coder_layers|depth"
LAYERS += "|num_blocks|num_global_layers"
LAYER_LISTS = r"\w*layer_types|layers_block_type|attention_layers|no_rope_layers|indexer_types"
LAYER_LISTS += r"|\w+_per_layer|layer_rope_theta|activation_sparsity_pattern"
# Each step makes a model smaller, and fewer configs survive it.
SHALLOW = {
    r"(\w+_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"(\w+_)?intermediate_(size|dim)(_mlp)?|(\w+_)?ffn_(dim|hidden_size)|d_ff|dff|mlp_dim": 128,
    r"(moe_)?num_(local_)?experts|n_routed_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_top_?k|moe_k|top_k_experts": 2,
    r"first_k_dense_replace|n_group|topk_group|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
}
NARROW = {
    r"hidden_size|d_model|n_embd|embed_dim|emb_dim|dim|embedding_size|word_embed_proj_dim": 128,
    r"(out|text|vision)_hidden_size|projection_dim|hidden_dim|pooler_hidden_size|d_embed": 128,
    r"(q|kv|o)_lora_rank|lru_width|embedding_dim|attention_hidden_size": 128,
    r"(\w+_)?attention_heads|num_heads|n_heads?|(\w+_)?num_key_value_heads|num_kv_heads": 2,
    r"linear_num_(key|value)_heads|index_n_heads": 2,
    r"mamba_n_heads|n_mamba_heads|mamba_num_heads": 4,
    r"mamba_d_head|mamba_headdim|mamba_head_dim": 64,
    r"mamba_d_ssm": 256,
    r"n_groups|mamba_n_groups": 1,
    r"(mamba_)?chunk_size|mamba_d_state|(ssm_)?state_size": 16,
}
TWO_FULL_HEADS = {r"hidden_size|(out|text|vision)_hidden_size": 256}
SMALL_HEADS = {r"head_dim|d_kv|d_head|kv_channels": 64}
RECIPES = [
    SHALLOW | NARROW | SMALL_HEADS,
    SHALLOW | NARROW,
    SHALLOW | NARROW | TWO_FULL_HEADS,
    SHALLOW,
]
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
SHARED_BLOCKS = {
    "num_hidden_layers": 3,
    "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
    "attention_hidden_size": 256,
    "attention_head_dim": 128,
}
# What shrinking gets wrong, by type. A key applies wherever it is found.
CORRECTIONS = {
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "codegen": {"n_head": 4, "rotary_dim": 16},
    "dbrx": {"ffn_config": {"ffn_hidden_size": 128, "moe_num_experts": 4}, "kv_n_heads": 2},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "emu3": {"base_channels": 32},
    "ernie4_5_vl_moe": {"hidden_size": 256, "moe_intermediate_size": [64, 64]},
    "florence2": {"depths": [1, 1, 1, 1]},
    "granitemoehybrid": HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "janus": {"base_channels": 32},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "minimax_m3_vl": {"projector_hidden_size": 128, "merged_hidden_size": 512},
    "recurrent_gemma": {"num_hidden_layers": 3},
    "step3p7": {"sliding_window": 16},
    "xmod": {"default_language": "en_XX"},
    "zamba": SHARED_BLOCKS,
    "zamba2": SHARED_BLOCKS | {"hybrid_layer_ids": [1, 2]},
    "zaya": {"num_experts_per_tok": 1},
}


def class_names(task):
    return getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")


def class_of(model_type, tasks=TASKS):
    name = next(class_names(task)[model_type] for task in tasks if model_type in class_names(task))
    return getattr(transformers, name)


def varied_layers(settings):
    """The first layer, and the first of each other kind."""
    lists = [
        v for k, v in settings.items() if re.fullmatch(LAYER_LISTS, str(k)) and isinstance(v, list)
    ]
    rows = list(zip(*lists, strict=False))
    firsts = sorted({rows.index(row) for row in rows})[:4]
    return firsts if len(firsts) > 1 else [0, 1]


def shrink(settings, recipe):
    layers = varied_layers(settings)
    for key, value in settings.items():
        size = next(
            (size for names, size in reversed(recipe.items()) if re.fullmatch(names, str(key))),
            None,
        )
        if key == "per_layer_config" and value:
            settings[key] = {
                new: value[old] for new, i in enumerate(layers) for old in value if int(old) == i
            }
        elif isinstance(value, dict):
            shrink(value, recipe)
        elif key == "intermediate_size" and isinstance(value, list):
            settings[key] = size
        elif isinstance(value, list) and len(value) > 1 and re.fullmatch(LAYER_LISTS, str(key)):
            settings[key] = [value[i] for i in layers]
        elif key == "attention_types":
            settings[key] = [[["global", "local"], 1]]
        elif type(value) is not int or type(key) is not str:
            continue
        elif re.fullmatch(LAYERS, key):
            settings[key] = min(value, len(layers))
        elif size is not None and value > 0:
            settings[key] = size
        elif re.search("token_(id|index)$", key) and value >= VOCABULARY:
            settings[key] = VOCABULARY - 1 - value % 16
    return settings


def corrected(settings, corrections):
    for key, value in settings.items():
        if key in corrections:
            settings[key] = copy.deepcopy(corrections[key])
        elif isinstance(value, dict):
            corrected(value, corrections)
    return settings


def small_configs(model_type, model_class):
    """Yields those that can be built, smallest first."""
    default = transformers.AutoConfig.for_model(model_type, **arguments_for(model_type))
    for recipe in RECIPES:
        try:
            settings = shrink(copy.deepcopy(default.to_dict()), recipe)
            config = type(default).from_dict(corrected(settings, CORRECTIONS.get(model_type, {})))
            with torch.device("meta"):
                model = model_class(copy.deepcopy(config))
        except Exception:  # configs raise errors of every kind
            continue
        if model.num_parameters() <= MOST_PARAMETERS:
            yield config


def save_small(folder, model_type, tasks=TASKS, **changes):
    model_class = class_of(model_type, tasks)
    config = next(small_configs(model_type, model_class))
    config.update(changes)
    torch.manual_seed(0)
    model_class(config).save_pretrained(folder)
    return folder
