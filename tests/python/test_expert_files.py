"""Checkpoints with 4-bit experts, sound and damaged."""

import json
import re
import shutil
from pathlib import Path

import bitsandbytes as bnb
import kbit.torch
import pytest
import torch
from helpers import error

DATA = Path(__file__).parents[1] / "data"
PUBLISHED = DATA / "bnb-moe"
LAYER = "model.layers.0.mlp.experts"
STATE = ".quant_state.bitsandbytes__nf4"
MODEL_ERROR = 1e-4


def tensors_in(path):
    from safetensors.torch import load_file

    return load_file(path / "model.safetensors" if path.is_dir() else path)


def edited(source, folder, change):
    from safetensors.torch import save_file

    shutil.copytree(source, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    tensors = tensors_in(source)
    change(tensors)
    save_file({k: v.contiguous() for k, v in tensors.items()}, folder / "model.safetensors")
    return folder


def by_bitsandbytes(tensors, key):
    parts = {name: part for name, part in tensors.items() if name.startswith(key + ".")}
    state = bnb.functional.QuantState.from_dict(parts, "cpu")
    state.dtype = torch.float32
    return bnb.functional.dequantize_4bit(tensors[key], state)


@torch.no_grad()
def logits(moe, model):
    return model(moe.tokens(model)).logits.cpu()


def test_a_checkpoint_of_transformers_4_gives_its_logits(moe, device, tmp_path):
    expected = tensors_in(DATA / "bnb-moe.expected.safetensors")
    config = moe.transformers.AutoConfig.from_pretrained(PUBLISHED)
    config.quantization_config["bnb_4bit_compute_dtype"] = "float32"
    model = moe.load(PUBLISHED, device, config=config)
    found = model(expected["input_ids"].to(device)).logits.cpu()
    assert error(found, expected["logits"]) < MODEL_ERROR

    model.save_pretrained(tmp_path)
    before, after = tensors_in(PUBLISHED), tensors_in(tmp_path)
    experts = [key for key in before if ".experts." in key]
    assert len(experts) == 4 * 3 * 6 and all(torch.equal(before[k], after[k]) for k in experts)


@pytest.mark.parametrize(
    "family, key, options",
    [
        ("qwen3_moe", f"{LAYER}.3.up_proj.weight", {}),
        ("qwen3_moe", f"{LAYER}.1.down_proj.weight", {"bnb_4bit_quant_storage": torch.bfloat16}),
        ("mixtral", "model.layers.1.block_sparse_moe.experts.2.w3.weight", {}),
        (
            "glm4_moe",
            "model.layers.1.mlp.experts.2.gate_proj.weight",
            {"bnb_4bit_quant_type": "fp4"},
        ),
        (
            "mixtral",
            "model.layers.0.block_sparse_moe.experts.0.w2.weight",
            {"bnb_4bit_use_double_quant": False},
        ),
    ],
)
def test_each_expert_is_saved_as_bitsandbytes_would(moe, stored, tmp_path, family, key, options):
    model = moe.in_4bit(stored(family), **options)
    model.save_pretrained(tmp_path)
    config, saved = model.config.quantization_config, tensors_in(tmp_path)
    codes, state = bnb.functional.quantize_4bit(
        tensors_in(stored(family))[key],
        compress_statistics=config.bnb_4bit_use_double_quant,
        quant_type=config.bnb_4bit_quant_type,
        quant_storage=config.bnb_4bit_quant_storage,
    )
    expected = {key: codes, **{f"{key}.{k}": v for k, v in state.as_dict(packed=True).items()}}
    assert expected.keys() == {name for name in saved if name.startswith(key)}
    for name, tensor in expected.items():
        assert saved[name].dtype == tensor.dtype, name
        assert saved[name].shape == tensor.shape or "quant_state" in name, name
    assert torch.equal(saved[key].view(torch.uint8), codes.view(torch.uint8))
    # The nested offset is a mean, whose last bits depend on the order of the sum.
    assert error(by_bitsandbytes(saved, key), by_bitsandbytes(expected, key)) < 1e-6
    assert torch.equal(logits(moe, moe.load(tmp_path)), logits(moe, model))


@pytest.mark.parametrize(
    "family, options",
    [
        ("qwen3_moe", {}),
        ("mixtral", {"type": "fp4", "block_size": 4096}),
        ("gpt_oss", {}),
        ("gpt_oss", {"nested": False}),
    ],
)
def test_quantize_experts_then_save_is_a_round_trip(moe, tmp_path, family, options):
    model = moe.dense(family)
    names = kbit.torch.quantize_experts(model, **options)
    model.save_pretrained(tmp_path / "saved", max_shard_size="100KB")
    assert not hasattr(model.config, "quantization_config")
    reloaded = moe.load(tmp_path / "saved")
    for name in names:
        assert torch.equal(*(each.get_submodule(name).dequantize() for each in (model, reloaded)))
    assert error(logits(moe, reloaded), logits(moe, model)) < MODEL_ERROR
    reloaded.dequantize().save_pretrained(tmp_path / "dense")
    assert error(logits(moe, moe.load(tmp_path / "dense")), logits(moe, model)) < MODEL_ERROR


@pytest.mark.filterwarnings("ignore:Merg")
def test_an_adapter_loads_through_transformers_and_a_merge_is_saved(moe, stored, tmp_path):
    model = moe.with_lora(moe.in_4bit(stored("qwen3_moe")))
    model.save_pretrained(tmp_path / "adapter")
    assert torch.equal(logits(moe, moe.in_4bit(tmp_path / "adapter")), logits(moe, model))
    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    assert torch.equal(logits(moe, moe.load(tmp_path / "merged")), logits(moe, merged))


def test_a_checkpoint_loads_in_another_type(moe, stored, tmp_path):
    model = moe.in_4bit(stored("mixtral"))
    model.save_pretrained(tmp_path)
    rounded = moe.load(tmp_path, dtype=torch.bfloat16)
    assert {param.dtype for param in rounded.parameters()} == {torch.bfloat16, torch.uint8}
    assert logits(moe, rounded).isfinite().all()


def test_state_dicts_keep_their_layout(moe, stored):
    model, blank = moe.dense("gpt_oss"), moe.dense("gpt_oss", initializer_range=0.5)
    dense = model.get_parameter(f"{LAYER}.down_proj").detach().mT
    weight = kbit.quantize4(dense, nested=True)
    for each in (model, blank):
        kbit.torch.quantize_experts(each)
    parts = {
        k.rpartition(".")[2]: v for k, v in model.state_dict().items() if f"{LAYER}.down_proj." in k
    }
    assert parts.keys() == {"codes", "scale_codes", "absmax_bits", "offset_bits"}
    assert torch.equal(parts["codes"], weight.codes)
    assert torch.equal(parts["offset_bits"].view(torch.float32), weight.nested_offset)
    blank.load_state_dict(model.state_dict())
    assert torch.equal(logits(moe, blank), logits(moe, model))
    with pytest.raises(kbit.ArgumentError, match="load_state_dict"):
        type(model).from_pretrained(None, config=model.config, state_dict=model.state_dict())

    loaded = moe.in_4bit(stored("gpt_oss")).get_submodule(LAYER)
    loaded.load_state_dict(blank.get_submodule(LAYER).state_dict())
    assert torch.equal(loaded.down_proj.dequantize(), kbit.dequantize4(weight))

    first, second = (layer.mlp.experts for layer in moe.in_4bit(stored("qwen3_moe")).model.layers)
    second.load_state_dict(first.state_dict())
    assert torch.equal(second.down_proj.dequantize(), first.down_proj.dequantize())


def without(pattern):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if re.search(pattern, key)]


def changed(key, change):
    return lambda tensors: tensors.update({key: change(tensors[key])})


def restated(**changes):
    def change(state):
        text = json.dumps({**json.loads(bytes(state.tolist())), **changes})
        return torch.tensor(list(text.encode()), dtype=torch.uint8)

    return changed(UP + STATE, change)


UP = f"{LAYER}.2.up_proj.weight"


@pytest.mark.parametrize(
    "family, change, message",
    [
        (None, without(r"experts\.3\."), f"no {LAYER}.3.gate_proj.weight"),
        (None, without(r"experts\.1\.down"), f"no {LAYER}.1.down_proj.weight"),
        (None, without(r"experts\."), f"no {LAYER}.down_proj"),
        (None, without(UP + "$"), f"no {UP}"),
        (None, without(UP + ".absmax"), f"no {UP}.absmax"),
        (None, without(UP + STATE), f"{UP} needs one quant_state"),
        (None, changed(UP, lambda codes: codes[1:]), f"{UP} has 12287"),
        (None, changed(UP + STATE, lambda text: text[:-1]), f"quant_state of {UP}"),
        (
            None,
            restated(shape=[128, 192]),
            f"{UP} has shape [128, 192]; the model needs [192, 128]",
        ),
        (None, restated(blocksize=0), "its blocksize is 0"),
        (None, lambda t: t.update({f"{LAYER}.4.up_proj.weight": t[UP].clone()}), "has 4 experts"),
        ("qwen3_moe", without(UP), f"no {UP}"),
        ("qwen3_moe", changed(UP, torch.t), f"{UP} has shape [64, 256]"),
        ("qwen3_moe", changed(UP, lambda weight: weight / 0), f"{UP} holds a NaN"),
        ("mixtral", without(r"experts\.0\.w3"), "block_sparse_moe.experts.0.w3.weight"),
        (
            "gpt_oss",
            changed(f"{LAYER}.down_proj", lambda w: w[1:]),
            "down_proj has shape [3, 96, 64]",
        ),
        ("gpt_oss", without(f"{LAYER}.down_proj$"), f"no {LAYER}.down_proj"),
        ("gpt_oss", without(f"{LAYER}.down_proj_bias"), f"no {LAYER}.down_proj_bias"),
    ],
)
def test_a_damaged_expert_is_named(moe, stored, tmp_path, family, change, message):
    folder = edited(stored(family) if family else PUBLISHED, tmp_path, change)
    with pytest.raises(kbit.ArgumentError, match=re.escape(message)):
        (moe.in_4bit if family else moe.load)(folder)


def test_experts_that_stay_dense_are_reported(moe, stored, tmp_path, caplog):
    skipped = ["lm_head", "layers.1.mlp.experts"]
    model = moe.in_4bit(stored("qwen3_moe"), llm_int8_skip_modules=skipped)
    kinds = [
        type(layer.mlp.experts.down_proj) is torch.nn.Parameter for layer in model.model.layers
    ]
    assert kinds == [False, True] and "left model.layers.1.mlp.experts dense" in caplog.text
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(moe, moe.load(tmp_path / "saved")), logits(moe, model))
    assert "kbit quantize --experts" in caplog.text

    def one_dense(tensors):
        dense = by_bitsandbytes(tensors, UP)
        without(UP)(tensors)
        tensors[UP] = dense

    mixed = moe.load(edited(PUBLISHED, tmp_path / "mixed", one_dense)).get_submodule(LAYER)
    assert "do not join" in caplog.text
    whole = moe.load(PUBLISHED).get_submodule(LAYER)
    assert torch.equal(mixed.gate_up_proj, whole.gate_up_proj.dequantize())


def test_experts_on_disk_are_in_4_bits_too(moe, stored, device, tmp_path):
    # transformers leaves linear layers on the CPU dense in a mixed map.
    options = {"llm_int8_skip_modules": ["lm_head", ".*self_attn"]}
    options["llm_int8_enable_fp32_cpu_offload"] = True
    model = moe.in_4bit(stored("qwen3_moe"), device, **options)
    places = {name: device for name, m in model.named_modules() if not [*m.children()]}
    places = {name: place for name, place in places.items() if ".experts" not in name}
    places.update({LAYER: "disk", "model.layers.1.mlp.experts": "cpu"})
    loading = {"offload_folder": tmp_path / "offload"}
    offloaded = moe.in_4bit(stored("qwen3_moe"), places, loading=loading, **options)
    assert offloaded.get_submodule(LAYER).down_proj.codes.is_meta
    assert error(logits(moe, offloaded), logits(moe, model)) < MODEL_ERROR
    with pytest.warns(UserWarning, match="offloaded"):
        offloaded.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(moe, moe.load(tmp_path / "saved", device)), logits(moe, model))


def test_a_device_map_is_planned_for_4_bits(moe, stored):
    from transformers.integrations.accelerate import compute_module_sizes

    quantizer = moe.in_4bit(stored("qwen3_moe")).hf_quantizer
    held = moe.in_4bit(stored("qwen3_moe")).get_submodule(LAYER).state_dict().values()
    planned = compute_module_sizes(moe.dense("qwen3_moe"), quantizer)[0][LAYER]
    assert planned == pytest.approx(sum(tensor.nbytes for tensor in held), rel=0.01)
