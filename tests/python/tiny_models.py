"""Small models, and the two-process training that test_models.py starts."""

import functools
import importlib
import sys
from pathlib import Path

import bitsandbytes as bnb
import kbit.torch
import peft
import torch
import transformers
from torch import distributed

CHECKPOINTS = Path(__file__).parents[1] / "data" / "checkpoints"
BATCH, STEPS = 4, 3


def tokens(model, rows=BATCH):
    generator = torch.Generator().manual_seed(3)
    return torch.randint(model.config.vocab_size, (rows, 12), generator=generator).to(model.device)


def quantized(device, **options):
    config = transformers.BitsAndBytesConfig(**options)
    return transformers.AutoModelForCausalLM.from_pretrained(
        CHECKPOINTS / "bf16", quantization_config=config, dtype=torch.float32, device_map=device
    )


def qlora(device):
    model = quantized(
        device, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage=torch.float32
    )
    torch.manual_seed(0)
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))


def train(model, batch, kind=bnb.optim.AdamW8bit):
    """Gives the loss before each step. The large eps keeps rounding noise from steering Adam."""
    trained = [param for param in model.parameters() if param.requires_grad]
    optimizer, losses = kind(trained, lr=1e-2, eps=1e-4), []
    for _ in range(STEPS):
        loss = model(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses)


def moe(name):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 99}
    sizes.update(num_attention_heads=2, num_key_value_heads=2, head_dim=32, num_experts_per_tok=2)
    if name == "qwen3_moe":
        sizes.update(num_experts=5, moe_intermediate_size=48)
    else:
        sizes.update(num_local_experts=5)
    config = transformers.AutoConfig.for_model(name, initializer_range=0.1, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for path, param in model.named_parameters():
        if path.endswith("proj_bias"):
            param.data.normal_(std=0.1)
    return model


def decoder(name, device, dtype=torch.float32):
    """Two random layers in NF4. Where the architecture has a window, a few tokens overflow it."""
    torch.manual_seed(0)
    if name in ("qwen3_moe", "gpt_oss"):
        model = moe(name).to(device, dtype)
        kbit.torch.quantize_experts(model)
        return model.eval()
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "vocab_size": 99}
    sizes.update(num_attention_heads=4, num_key_value_heads=2, head_dim=16, pad_token_id=0)
    if name in ("mistral", "gemma2"):
        sizes.update(sliding_window=8)
    config = transformers.AutoConfig.for_model(name, initializer_range=0.1, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for path, dense in list(model.model.named_modules()):
        if isinstance(dense, torch.nn.Linear):
            layer = bnb.nn.LinearNF4(dense.in_features, dense.out_features, False, dtype)
            layer.weight = bnb.nn.Params4bit(dense.weight.data, quant_type="nf4", module=layer)
            model.model.set_submodule(path, layer)
    model.is_loaded_in_4bit = True
    return model.to(device).eval()


def adapted(model, **options):
    """With adapters that are not zero."""
    options = {"r": 4, "lora_alpha": 3, "init_lora_weights": False, **options}
    config = peft.LoraConfig(target_modules="all-linear", task_type="CAUSAL_LM", **options)
    return peft.get_peft_model(model, config)


def sharded(model, device):
    from torch.distributed.fsdp import FullyShardedDataParallel, wrap

    layers = {transformers.models.llama.modeling_llama.LlamaDecoderLayer}
    policy = functools.partial(wrap.transformer_auto_wrap_policy, transformer_layer_cls=layers)
    return FullyShardedDataParallel(
        model, auto_wrap_policy=policy, use_orig_params=True, device_id=torch.device(device)
    )


def narrow_adamw(params, **options):
    """The adapters here are too small to get 8-bit state otherwise."""
    return bnb.optim.AdamW8bit(params, min_8bit_size=1, **options)


def adapters(model):
    trained = [param for param in model.parameters() if param.requires_grad]
    return torch.cat([getattr(p, "full_tensor", p.clone)().detach().flatten() for p in trained])


def run_fsdp2(rank, folder, device):
    import sharded

    model, mesh = qlora(device), sharded.mesh_of(device)
    for part in (*model.get_base_model().model.layers, model):
        sharded.fully_shard(part, mesh=mesh)
    losses = train(model, tokens(model).chunk(2)[rank], narrow_adamw)
    return {"losses": losses, "adapters": adapters(model), **sharded.run(device, folder, rank)}


def run_rank(rank, folder, device):
    distributed.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=rank)
    losses = {}
    for name in ("ddp", "fsdp"):
        model = qlora(device)
        batch = tokens(model).chunk(2)[rank]
        ddp = torch.nn.parallel.DistributedDataParallel
        losses[name] = train(ddp(model) if name == "ddp" else sharded(model, device), batch)
    moe = importlib.import_module("tiny_moe")
    losses["experts"] = moe.parallel_losses(rank, folder / "moe", device)
    torch.save(losses, folder / f"losses{rank}")
    # gloo cannot gather a GPU's tensors, and NCCL needs a GPU for each rank.
    if device == "cpu":
        torch.save(run_fsdp2(rank, folder, device), folder / f"fsdp2-{rank}")
    distributed.destroy_process_group()


if __name__ == "__main__":
    run_rank(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
