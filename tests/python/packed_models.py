"""The checkpoints of tests/data/packed, and others that are made from their modules."""

import json
from pathlib import Path

import tiny_moe
import torch
import transformers
from kbit.transformers import _features
from kbit.transformers._packed.saving import packed_weights
from safetensors.torch import load_file, save_file

_features.switch_on("packed_checkpoints", "packed_merging")

DATA = Path(__file__).parents[1] / "data/packed"
MLP = "model.layers.0.mlp"


def load(folder, device="cpu", dtype=torch.float32, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(
        DATA / folder, device_map=device, dtype=dtype, **options
    )


def expected(name):
    """An input, and its logits."""
    tensors = load_file(DATA / "expected.safetensors")
    return tensors[f"{name}/input_ids"], tensors[f"{name}/logits"]


def files(folder):
    config = json.loads((DATA / folder / "config.json").read_text())
    return config, load_file(DATA / folder / "model.safetensors")


def write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({k: t.contiguous().clone() for k, t in tensors.items()}, folder / "model.safetensors")
    return folder


def same_bytes(ours, theirs):
    def described(tensors):
        return {
            key: (tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).numpy().tobytes())
            for key, tensor in tensors.items()
        }

    return described(ours) == described(theirs)


def held_over_stored(model, tensors):
    """The bytes that the packed weights keep, on any device, over those of their tensors."""
    held = stored = 0
    for weight in packed_weights(model).values():
        layout, modules = weight._origin
        kept = [*weight.state_dict().values(), *(t for m in modules for t in m.tensors.values())]
        held += sum(tensor.untyped_storage().nbytes() for tensor in kept if not tensor.is_meta)
        keys = (m.name + end for m in modules for end in (layout.codes, *m.tensors))
        stored += sum(tensors[key].nbytes for key in keys)
    return held / stored


def with_experts(name, family, folder):
    """A packed folder whose experts are that checkpoint's MLP, and its dense twin."""
    (config, stored), mlp = files(name), load(name).dequantize().model.layers[0].mlp
    inner, hidden = mlp.up_proj.weight.shape
    sizes = {"intermediate_size": inner, "moe_intermediate_size": inner, "hidden_size": hidden}
    tiny_moe.dense(family, num_hidden_layers=1, **sizes).save_pretrained(folder / "dense")
    settings, dense = files(folder / "dense")
    tensors = dict(dense)
    # Act-order differs between modules, and an expert's gate and up must share it.
    choices = [("up", "up"), ("gate", "gate"), ("gate", "up"), ("up", "gate")]
    choices = choices[:2] * 2 if "act-order" in name else choices
    for key in [key for key in dense if ".experts." in key]:
        *_, expert, role, _ = key.split(".")
        place = ("w1", "w3", "w2", "gate_proj", "up_proj", "down_proj").index(role) % 3
        source = (*choices[int(expert)], "down")[place] + "_proj"
        dense[key] = getattr(mlp, source).weight.detach()
        del tensors[key]
        for stored_key, tensor in stored.items():
            if (suffix := stored_key.removeprefix(f"{MLP}.{source}")) != stored_key:
                tensors[key.removesuffix(".weight") + suffix] = tensor
    twin = tiny_moe.load(write(folder / "dense", settings, dense))
    settings["quantization_config"] = config["quantization_config"]
    return write(folder / "packed", settings, tensors), twin
