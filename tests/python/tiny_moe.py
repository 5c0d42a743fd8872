"""Small mixture-of-experts models."""

import functools

import peft
import torch
import transformers
from kbit.transformers import _features
from tiny_models import tokens, train
from torch import distributed

# Not enable(), whose other features would reach the other tests of this process.
_features.switch_on("expert_checkpoints", "experts", "expert_lora")

EXPERTS = 4
_SHARED = {"n_routed_experts": EXPERTS, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_LATENT = {"kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
_LINEAR = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_key_heads": 2}
FAMILIES = {
    # Its matrices fill whole nested blocks, and those of the others do not.
    "qwen3_moe": {"num_experts": EXPERTS, "moe_intermediate_size": 256},
    "mixtral": {"num_local_experts": EXPERTS},
    "deepseek_v3": {**_SHARED, **_LATENT, "v_head_dim": 16, "head_dim": 16},
    "glm4_moe": _SHARED,
    "qwen3_next": {
        **_LINEAR,
        "num_experts": EXPERTS,
        "linear_num_value_heads": 2,
        "shared_expert_intermediate_size": 32,
        "layer_types": ["linear_attention", "full_attention"],
    },
    "gpt_oss": {"num_local_experts": EXPERTS},
    "granitemoe": {"num_local_experts": EXPERTS},
}


def dense(family, **changes):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 99}
    sizes.update(num_attention_heads=2, num_key_value_heads=2, head_dim=32, num_experts_per_tok=2)
    sizes.update(moe_intermediate_size=48, initializer_range=0.1, pad_token_id=0)
    sizes.update(bos_token_id=1, eos_token_id=2, **FAMILIES.get(family, {}))
    config = transformers.AutoConfig.for_model(family, **{**sizes, **changes})
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for path, param in model.named_parameters():
        if path.endswith("proj_bias"):
            param.data.normal_(std=0.1)
    return model.eval()


def load(folder, device="cpu", dtype=torch.float32, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, device_map=device, dtype=dtype, experts_implementation="eager", **options
    )


def in_4bit(folder, device="cpu", dtype=torch.float32, loading=None, **options):
    options = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, **options}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, **options)
    return load(folder, device, dtype, quantization_config=config, **(loading or {}))


def with_lora(model, **options):
    torch.manual_seed(1)
    targets = {
        "target_modules": [],
        "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
    }
    config = peft.LoraConfig(**{"r": 3, "init_lora_weights": False, **targets, **options})
    return peft.get_peft_model(model, config)


def trainee(folder, device):
    model = in_4bit(folder, device, bnb_4bit_quant_storage=torch.float32)
    return with_lora(model, target_modules=["q_proj"])


def parallel_losses(rank, folder, device):
    """Runs in each process of a group of two."""
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard, wrap

    def by_layer(model, policy=None):
        layers = {type(model.get_base_model().model.layers[0])}
        by_class = functools.partial(
            wrap.transformer_auto_wrap_policy, transformer_layer_cls=layers
        )
        return FullyShardedDataParallel(
            model,
            auto_wrap_policy=policy or by_class,
            use_orig_params=not policy,
            device_id=torch.device(device),
        )

    def version_2(model):
        mesh = distributed.device_mesh.init_device_mesh(torch.device(device).type, (2,))
        for layer in model.get_base_model().model.layers:
            fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    wrappers = {
        "ddp": torch.nn.parallel.DistributedDataParallel,
        "fsdp": by_layer,
        "fsdp as Trainer wraps it": lambda m: by_layer(
            m, peft.utils.other.fsdp_auto_wrap_policy(m)
        ),
        "fsdp2": version_2,
    }
    losses = {}
    for name, wrapper in wrappers.items():
        model = trainee(folder, device)
        losses[name] = train(wrapper(model), tokens(model).chunk(2)[rank], torch.optim.AdamW)
    return losses
