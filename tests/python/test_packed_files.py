"""Packed checkpoints that are unusual, not covered, or damaged."""

import copy
import pickle
import random
from pathlib import Path

import kbit
import pytest
import torch
from helpers import error

DOWN = "model.layers.0.mlp.down_proj"
EXPERT = "model.layers.0.mlp.experts.1"


def changed(packed, tmp_path, name, settings=(), weights=(), tensors=()):
    """A tensor that is None is left out, and a function is applied to the stored one."""
    config, stored = packed.files(name)
    config["quantization_config"].update(settings)
    for group in config["quantization_config"].get("config_groups", {}).values():
        group["weights"].update(weights)
    for key, change in dict(tensors).items():
        stored[key] = change(stored[key]) if callable(change) else change
    return packed.write(tmp_path, config, {k: t for k, t in stored.items() if t is not None})


@pytest.mark.parametrize(
    "name, settings, weights, reason",
    [
        ("gptq", {"bits": 8}, {}, "bits is 8"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "marlin"),
        ("gptq", {"checkpoint_format": "gptq_v2", "format": "gptq"}, {}, "is not its format"),
        ("gptq", {"group_size": -2}, {}, "group_size is -2"),
        ("awq", {"rotation": "hadamard"}, {}, "rotation"),
        ("awq", {"version": "GEMV"}, {}, "gemv"),
        ("fp8-block", {"fmt": "e5m2"}, {}, "e5m2"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, {}, "nvfp4_awq"),
        ("ct-int4", {"kv_cache_scheme": {"num_bits": 8}}, {}, "kv_cache_scheme"),
        ("ct-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparse-24"),
        ("ct-fp8", {}, {"actorder": "group"}, "actorder"),
        ("ct-int8", {}, {"symmetric": False}, "symmetric"),
    ],
)
def test_transformers_keeps_other_variants(
    packed, monkeypatch, caplog, tmp_path, name, settings, weights, reason
):
    from transformers.quantizers import AutoHfQuantizer

    def reached(_):
        raise LookupError("transformers")

    monkeypatch.setattr(AutoHfQuantizer, "supports_quant_method", reached)
    with pytest.raises(LookupError, match="transformers"):
        packed.load(changed(packed, tmp_path, name, settings, weights))
    assert reason in caplog.text


VARIANTS = Path(__file__).parents[1] / "data/variants"


@pytest.mark.parametrize("name", sorted(path.name for path in VARIANTS.iterdir() if path.is_dir()))
def test_variants_that_their_own_libraries_wrote(packed, device, tmp_path, name):
    model, stored = packed.load(VARIANTS / name, device), packed.files(VARIANTS / name)[1]
    every = packed.load_file(VARIANTS / "expected.safetensors")
    expected = {key.split("/")[1]: t for key, t in every.items() if key.startswith(name + "/")}
    batch, logits = expected.pop("input_ids"), expected.pop("logits")
    assert error(model(batch.to(device)).logits.cpu(), logits) < 1e-4
    model.save_pretrained(tmp_path / "packed")
    in_stored_types = packed.files(tmp_path / "packed")[1].items()
    assert packed.same_bytes({k: t.to(stored[k].dtype) for k, t in in_stored_types}, stored)
    model.dequantize().save_pretrained(tmp_path / "dense")
    dense = packed.files(tmp_path / "dense")[1]
    assert expected and all(error(dense[key], t) < 1e-7 for key, t in expected.items())


def test_targets_choose_among_groups(packed, tmp_path):
    config, tensors = packed.files(VARIANTS / "ct-mixed")
    first, *_, last = config["quantization_config"]["config_groups"].values()
    batch = torch.arange(8)[None]
    logits = packed.load(VARIANTS / "ct-mixed")(batch).logits
    first["targets"] = [f"re:{target[:-1]}.$" for target in first["targets"]]
    last["targets"] = ["Linear"]
    assert torch.equal(packed.load(packed.write(tmp_path, config, tensors))(batch).logits, logits)
    last["targets"] = []
    with pytest.raises(kbit.ArgumentError, match="none of the config_groups"):
        packed.load(packed.write(tmp_path, config, tensors))


def test_a_quantization_config_gets_transformers_own_loader(packed):
    own = packed.transformers.Mxfp4Config(dequantize=True)
    model = packed.load("gpt-oss-mxfp4", quantization_config=own)
    assert type(model.model.layers[0].mlp.experts.down_proj) is torch.nn.Parameter


def with_first(value):
    def change(tensor):
        (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).view(-1)[0] = value
        return tensor

    return change


@pytest.mark.parametrize(
    "name, tensors, message",
    [
        ("ct-int4", {DOWN + ".weight_scale": None}, "no .*down_proj.weight_scale"),
        ("ct-int4", {DOWN + ".weight_scale": lambda t: t[:, :2]}, r"shape \[128, 2\]"),
        ("ct-int4", {DOWN + ".weight_scale": with_first(torch.inf)}, "weight_scale holds"),
        ("ct-int4", {DOWN + ".weight_g_idx": torch.zeros(384)}, "weight_g_idx"),
        ("ct-int4", {DOWN + ".weight_zero_point": torch.ones(16, 3).int()}, "weight_zero_point"),
        ("ct-int4", {DOWN + ".bias": torch.ones(128)}, "down_proj.bias"),
        (
            "ct-int4",
            {"model.embed_tokens.weight_packed": torch.ones(1)},
            "embed_tokens.weight_packed is",
        ),
        ("ct-fp8", {DOWN + ".weight_scale": None}, "down_proj.weight"),
        ("ct-fp8", {DOWN + ".weight": with_first(255)}, "weight holds a NaN"),
        ("ct-mxfp4", {DOWN + ".weight_scale": with_first(255)}, "weight_scale holds a NaN"),
        ("ct-nvfp4", {DOWN + ".weight_global_scale": torch.zeros(1)}, "global_scale is zero"),
        ("modelopt-nvfp4", {DOWN + ".pre_quant_scale": torch.ones(384)}, "pre_quant_scale"),
        ("gptq", {DOWN + ".g_idx": with_first(1)}, "g_idx does not give each group 128"),
        ("awq", {DOWN + ".qweight": lambda t: t.float()}, "qweight is torch.float32"),
        ("gpt-oss-mxfp4", {"model.layers.0.mlp.experts.down_proj_bias": None}, "down_proj_bias"),
        ("ct-int4-moe", {EXPERT + ".up_proj.weight_packed": None}, "experts.1.up_proj"),
        (
            "ct-int4-moe",
            {f"{EXPERT}.up_proj.weight_{end}": None for end in ("packed", "scale", "shape")},
            "up_proj for expert 1",
        ),
    ],
)
def test_what_is_wrong_is_named(packed, tmp_path, name, tensors, message):
    with pytest.raises(kbit.Error, match=message):
        packed.load(changed(packed, tmp_path, name, tensors=tensors))


@pytest.mark.parametrize("seed", range(40))
def test_a_damaged_tensor_is_refused(packed, tmp_path, seed):
    generator = random.Random(seed)
    name = generator.choice(sorted(path.name for path in packed.DATA.iterdir() if path.is_dir()))
    telling = [key for key in packed.files(name)[1] if "down_proj" in key]
    key = generator.choice([key for key in telling if not key.endswith(("input_scale", "bias"))])
    damages = [lambda t: t.flatten()[1:], lambda t: torch.stack([t, t]), lambda t: t.float().bool()]
    with pytest.raises(kbit.Error, match="down_proj"):
        packed.load(changed(packed, tmp_path, name, tensors={key: generator.choice(damages)}))


@pytest.mark.parametrize("seed", range(18))
def test_groups_and_blocks_of_any_size(packed, device, seed):
    from kbit.torch._packed_layers import PackedWeight
    from kbit.transformers._packed import layouts

    generator = random.Random(seed)
    torch.manual_seed(seed)
    n, k = generator.randint(1, 40), 8 * generator.choice([1, 3, 12, 20, 72])
    rows, columns = generator.randint(1, 9), generator.choice([8, 16, 24, 32, 96, 128])
    if seed % 3:
        type, dtype = [("fp8", torch.float8_e4m3fn), ("int8", torch.int8)][seed % 3 - 1]
        values = torch.randint(-128, 128, (n, k)).float().to(dtype)
        layout, tensors = layouts.Bytes(type, (rows, columns)), {".weight": values}
    else:
        rows, values = 1, torch.randint(-8, 8, (n, k))
        words = ((values + 8).view(n, -1, 8) << torch.arange(0, 32, 4)).sum(-1).int()
        tensors = {".weight_packed": words, ".weight_shape": torch.tensor([n, k])}
        layout = layouts.PackedIntegers(4, columns, True)
    scales = tensors[".weight_scale"] = torch.rand(-(-n // rows), -(-k // columns))
    dense = values.float() * torch.kron(scales, torch.ones(rows, columns))[:n, :k]
    weight = PackedWeight(layout.read(layouts.Stored("m", tensors))).to(device)
    assert torch.equal(weight.dequantize().cpu(), dense)
    codes = layout.stored_codes(weight.matrix()).cpu()
    assert packed.same_bytes({"": codes}, {"": tensors[layout.codes]})
    x, dy = torch.randn(3, k, requires_grad=True), torch.randn(3, n)
    y = weight(x.to(device)).cpu()
    assert error(y, x @ dense.T) < 1e-5
    assert error(torch.autograd.grad(y, x, dy)[0], dy @ dense) < 1e-5


def test_stored_names_that_are_not_the_models(packed, tmp_path):
    """As a Llava checkpoint has them, and with the biases of zeros that AutoGPTQ wrote."""
    (config, stored), transformers = packed.files("gptq"), packed.transformers
    settings = config.pop("quantization_config")
    vision = {"model_type": "clip_vision_model", "hidden_size": 8, "intermediate_size": 8}
    vision.update(num_hidden_layers=1, num_attention_heads=1, image_size=8, patch_size=4)
    whole = transformers.LlavaConfig(text_config=config, vision_config=vision, image_token_id=10**6)
    transformers.LlavaForConditionalGeneration(whole).save_pretrained(tmp_path / "dense")
    config, tensors = packed.files(tmp_path / "dense")
    tensors = {key: t for key, t in tensors.items() if not key.startswith("language_model.")}
    tensors.update({"language_model." + key: tensor.clone() for key, tensor in stored.items()})
    biased = {**tensors, f"language_model.{DOWN}.bias": torch.zeros(128)}
    folder = packed.write(tmp_path / "packed", {**config, "quantization_config": settings}, biased)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    batch, logits = packed.expected("gptq")
    assert error(model(batch).logits, logits) < 1e-4
    model.save_pretrained(tmp_path / "saved")
    assert packed.files(tmp_path / "saved")[1].keys() == tensors.keys()


@pytest.mark.parametrize("name", ["ct-fp8", "ct-int4-moe"])
def test_a_layer_that_the_model_lacks_is_passed_over(packed, tmp_path, name):
    """DeepSeek's and GLM's checkpoints end with one that predicts further tokens."""
    further = {k.replace("layers.0", "layers.1"): t for k, t in packed.files(name)[1].items()}
    model = packed.load(changed(packed, tmp_path, name, tensors=further))
    batch, logits = packed.expected(name)
    assert error(model(batch).logits, logits) < 1e-4


def test_experts_never_come_up_random(packed, tmp_path):
    absent = dict.fromkeys(key for key in packed.files("ct-int4-moe")[1] if ".experts." in key)
    with pytest.raises(kbit.ArgumentError, match=r"no model\.layers\.0\.mlp\.experts"):
        packed.load(changed(packed, tmp_path, "ct-int4-moe", tensors=absent))


def test_changed_scales_are_saved_if_the_format_can_hold_them(packed, tmp_path):
    model, batch = packed.load("ct-int4"), packed.expected("ct-int4")[0]
    model.model.layers[0].mlp.up_proj.packed.matrix().scales[0] *= 2
    model.save_pretrained(tmp_path / "groups")
    assert torch.equal(packed.load(tmp_path / "groups")(batch).logits, model(batch).logits)
    model = packed.load("fp8-block")
    model.model.layers[0].mlp.up_proj.packed.matrix().scales[1] *= 2
    with pytest.raises(kbit.UnsupportedError, match=r"up_proj\.packed have changed"):
        model.save_pretrained(tmp_path / "blocks")
    assert not list((tmp_path / "blocks").iterdir())


def in_first_layout(weight):
    """Its parts as kbit first named and stored them, with f32 scales in blocks of at most 32."""
    type, size, codes, scales, zeros, factors, order = weight.matrix()
    if scales.is_floating_point():
        scales = scales.float().repeat_interleave(size // 32, -1).view(torch.int32)
    parts = {"codes": codes << 4 | codes >> 4 if type == "int4" else codes, "absmax_bits": scales}
    if zeros is not None:
        parts["zeros"] = (8 - zeros.to(torch.int8)).repeat_interleave(size // 32, -1)
    if factors is not None:
        parts["factor_bits"] = factors.expand(codes.shape[:-1]).contiguous().view(torch.int32)
    return parts if order is None else {**parts, "order": order.long()}


@pytest.mark.parametrize("name", ["gptq-act-order", "ct-nvfp4", "fp8-block", "ct-int4-moe"])
def test_state_dicts_of_the_first_layout_load(packed, name):
    from kbit.transformers._packed.saving import packed_weights

    model, (batch, logits) = packed.load(name), packed.expected(name)
    state = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    for path, weight in packed_weights(model).items():
        old = {f"{path}.{key}": part.clone() for key, part in in_first_layout(weight).items()}
        state = {key: t for key, t in state.items() if not key.startswith(path + ".")} | old
        for part in weight.state_dict().values():
            part.zero_()
    model.load_state_dict(state)
    assert error(model(batch).logits, logits) < 1e-4
    if name != "ct-nvfp4":
        state[f"{path}.absmax_bits"][..., 1] += 1
        with pytest.raises(RuntimeError, match="do not fit"):
            model.load_state_dict(state)


def test_a_pickle_of_the_first_layout_loads(packed):
    weight = packed.load("gptq-act-order").model.layers[0].mlp.up_proj.packed
    old, x = copy.deepcopy(weight), torch.randn(2, weight.shape[1])
    parts = {"factor_bits": None, **in_first_layout(weight)}
    old.codes.data, old._buffers = parts.pop("codes"), parts
    assert error(pickle.loads(pickle.dumps(old))(x), weight(x)) < 1e-5


@pytest.mark.parametrize("group", [16, 32, 128])
def test_any_group_size_takes_about_its_bytes_on_disk(packed, device, tmp_path, group):
    config, tensors = packed.files("awq")
    config["quantization_config"]["group_size"] = group
    for key in [key for key in tensors if key.endswith((".qzeros", ".scales"))]:
        tensors[key] = tensors[key].repeat_interleave(128 // group, 0)
    model = packed.load(packed.write(tmp_path, config, tensors), device)
    batch, logits = packed.expected("awq")
    result = model(batch.to(device), labels=batch.to(device))
    result.loss.backward()
    assert error(result.logits.cpu(), logits) < 1e-4
    assert packed.held_over_stored(model, tensors) <= 1.05
