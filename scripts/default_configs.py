"""Arguments that the defaults of some classes lack, and without which they cannot be built."""

import copy
from typing import Any

HEAD_SIZE = {"head_dim": 128}
IMAGE_TOKENS = {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4}}
COMPASS_ROPE = {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}}
GEMMA_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128}
INDEXER = {
    "indexer_n_heads": 2,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 256,
    "indexer_budget": 16,
    "indexer_compress_ratio": 4,
}
PREDICTION = {"prediction_length": 8}

ARGUMENTS: dict[str, dict[str, Any]] = {
    "autoformer": PREDICTION,
    "aya_vision": {
        "vision_config": {"model_type": "siglip_vision_model", "vision_use_head": False}
    },
    "chameleon": IMAGE_TOKENS,
    "cohere_compass": {"text_config": COMPASS_ROPE},
    "cohere_compass_text": COMPASS_ROPE,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2": {
        "text_config": {
            "num_hidden_layers": 2,
            "mlp_layer_types": ["dense", "sparse"],
            "num_experts_per_tok": 2,
        }
    },
    "diffusion_gemma": {
        "text_config": GEMMA_EXPERTS,
        "vision_config": {"model_type": "gemma4_vision"},
    },
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "emu3": IMAGE_TOKENS,
    "esm": {"vocab_size": 33, "pad_token_id": 1},
    "granite4_vision": {
        "text_config": {"model_type": "granite4_vision_text"},
        "deepstack_layer_map": [[-1, 0]],
        "downsample_rate": "1/2",
    },
    "hunyuan_v1_dense": HEAD_SIZE,
    "hunyuan_v1_moe": HEAD_SIZE,
    "hunyuan_vl": {"text_config": HEAD_SIZE},
    "idefics3": {"text_config": {"model_type": "llama", "pad_token_id": 0}},
    "informer": PREDICTION,
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "ministral": HEAD_SIZE,
    "nemotron": {"num_key_value_heads": 8},
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
    "reformer": {"is_decoder": True},
    "smolvlm": {"text_config": {"model_type": "llama", "pad_token_id": 0}},
    "time_series_transformer": PREDICTION,
    "EasyAnimateTransformer3DModel": {"in_channels": 16, "out_channels": 16, "patch_size": 2},
    "HiDreamImageTransformer2DModel": {"patch_size": 2, "caption_channels": [4096, 4096]},
    "HunyuanDiT2DModel": {"in_channels": 4, "patch_size": 2, "activation_fn": "gelu-approximate"},
    "LatteTransformer3DModel": {"in_channels": 4, "patch_size": 2, "caption_channels": 4096},
    "LuminaNextDiT2DModel": {"num_kv_heads": 8},
}


def arguments_for(name: str) -> dict[str, Any]:
    """`name` is a model type of transformers, or a class of diffusers."""
    return copy.deepcopy(ARGUMENTS.get(name, {}))
