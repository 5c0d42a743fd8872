"""Packed checkpoints of architectures other than Llama's."""

import importlib

import kbit
import pytest
import torch
from helpers import error

EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def types(packed):
    """tests/python/packed_sweep.py."""
    return importlib.import_module("packed_sweep")


# A subclass of Linear, a parent that initializes its children, and stacks of experts both ways.
@pytest.mark.parametrize("model_type", ["falcon", "paligemma", "qwen3_5_moe", "gpt_oss"])
def test_types_that_stay_packed(types, tmp_path, model_type):
    assert types.check_type(tmp_path, model_type) == types.SAME


# MultiheadAttention, tied layers and experts, a grouped layer, and experts of another kind.
@pytest.mark.parametrize(
    "model_type", ["gemma3", "zamba2", "diffusion_gemma", "deepseek_v4", "longcat_flash"]
)
def test_types_with_modules_that_load_dense(types, tmp_path, caplog, model_type):
    assert types.check_type(tmp_path, model_type) == types.PARTLY_DENSE
    assert "loaded dense" in caplog.text


def small(types, folder, model_type):
    model = types.sweep.save_best(folder / "dense", model_type)
    return model, *types.packed_models.files(folder / "dense")


def assert_same_logits(types, model, twin):
    batch = torch.arange(8)[None]
    assert error(model(batch).logits, twin(batch).logits) < types.TOLERANCE


@pytest.mark.parametrize("block", [(64, 32), None])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_stack_is_read_as_transformers_reads_it(
    types, packed, moe, device, tmp_path, block, is_transposed
):
    from kbit.transformers._packed.saving import packed_weights
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    model = types.sweep.save_best(tmp_path / "dense", "qwen3_vl_moe")
    model.config.text_config.moe_intermediate_size = model.config.text_config.hidden_size * 3
    type(model)(model.config).save_pretrained(tmp_path / "dense")
    config, dense = packed.files(tmp_path / "dense")
    stored, stacks = dict(dense), list(filter(types.STACK.fullmatch, dense))
    for key in stacks:
        count, *sides = (dense[key].mT if is_transposed else dense[key]).shape
        grid = [side // size for side, size in zip(sides, block or sides, strict=True)]
        stored[key] = torch.randn(count, *sides).to(torch.float8_e4m3fn)
        stored[key + "_scale_inv"] = scales = torch.rand(count, *grid) / 20
        stored[key + "_activation_scale"] = torch.rand(count)
        dense[key] = Fp8Dequantize(None)._dequantize_one(stored[key], scales)
    twin = types.load(packed.write(tmp_path / "twin", config, dense))
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": block}
    ours = type(model).from_pretrained(packed.write(tmp_path / "fp8", config, stored))
    assert len(packed_weights(ours)) == len(stacks) > 0
    logits = ours.to(device)(types.TOKENS.to(device)).logits.cpu()
    assert error(logits, twin(types.TOKENS).logits) < types.TOLERANCE
    ours.save_pretrained(tmp_path / "saved")
    assert packed.same_bytes(packed.files(tmp_path / "saved")[1], stored)


def test_deepseeks_name_for_scales(packed, tmp_path):
    config, stored = packed.files("fp8-block")
    stored = {key.replace(".weight_scale_inv", ".scale"): t for key, t in stored.items()}
    model = packed.load(packed.write(tmp_path, config, stored))
    batch, logits = packed.expected("fp8-block")
    assert error(model(batch).logits, logits) < 1e-4
    packed.load(tmp_path, dtype="auto").save_pretrained(tmp_path / "saved")
    assert packed.same_bytes(packed.files(tmp_path / "saved")[1], stored)


@pytest.fixture
def packed_embedding(types, packed, tmp_path):
    """The folder, and the dense twin."""
    config, stored = packed.files("fp8-block")
    twin = packed.load("fp8-block").dequantize()
    stored[EMBEDDING], stored[EMBEDDING + "_scale_inv"], dense = types.by_blocks(
        stored[EMBEDDING].float()
    )
    twin.get_input_embeddings().weight.data = dense
    return packed.write(tmp_path / "packed", config, stored), twin


def test_a_dense_module_is_offloaded_as_values(types, packed, packed_embedding, tmp_path):
    folder, twin = packed_embedding
    places = dict.fromkeys(["model.layers", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    places["model.embed_tokens"] = "disk"
    model = packed.load(folder, places, offload_folder=tmp_path / "disk")
    assert model.get_input_embeddings().weight.is_meta
    assert_same_logits(types, model, twin)
    model.save_pretrained(tmp_path / "saved")
    assert packed.files(tmp_path / "saved")[1].keys() == packed.files(folder)[1].keys()


def test_a_dense_module_is_saved_as_it_was_read_or_not_at_all(packed, packed_embedding, tmp_path):
    folder, _ = packed_embedding
    model = packed.load(folder, dtype=torch.bfloat16).to(torch.float32)
    model.save_pretrained(tmp_path / "same")
    for key in (EMBEDDING, EMBEDDING + "_scale_inv"):
        ours, theirs = ({key: packed.files(it)[1][key]} for it in (tmp_path / "same", folder))
        assert packed.same_bytes(ours, theirs)
    model.get_input_embeddings().weight.data[3, 5] += 1
    with pytest.raises(kbit.UnsupportedError, match="embed_tokens has changed"):
        model.save_pretrained(tmp_path / "changed")
    assert not list((tmp_path / "changed").iterdir())


def test_conv1d_is_stored_as_a_linear_layer(types, packed, tmp_path):
    """GPTQ's libraries store GPT-2's layers so. The square one would hide a missing transpose."""
    settings, source = packed.files("gptq")
    matrix = packed.load("gptq").model.layers[0].self_attn.o_proj.weight.clone()
    config = packed.transformers.GPT2Config(n_embd=len(matrix), n_layer=1, n_head=2, vocab_size=96)
    twin = packed.transformers.GPT2LMHeadModel(config).eval()
    twin.transformer.h[0].attn.c_proj.weight.data = matrix.T.contiguous()
    twin.save_pretrained(tmp_path / "dense")
    config, stored = packed.files(tmp_path / "dense")
    del stored["transformer.h.0.attn.c_proj.weight"]
    for end in ("qweight", "qzeros", "scales", "g_idx"):
        stored[f"transformer.h.0.attn.c_proj.{end}"] = source[
            f"model.layers.0.self_attn.o_proj.{end}"
        ]
    config["quantization_config"] = settings["quantization_config"]
    assert_same_logits(types, packed.load(packed.write(tmp_path / "gptq", config, stored)), twin)


def test_llama4s_experts_stay_packed_and_merge_into_stacks(types, packed, moe, tmp_path):
    from kbit.torch._packed_layers import PackedLinear

    _, config, dense = small(types, tmp_path, "llama4_text")
    stored = dict(dense)
    for key in list(filter(types.STACK.fullmatch, dense)):
        path, _, name = key.rpartition(".")
        roles = ("gate_proj", "up_proj") if name == "gate_up_proj" else (name,)
        for expert, both in enumerate(stored.pop(key)):
            for role, matrix in zip(roles, both.T.chunk(len(roles)), strict=True):
                codes, scales, matrix[:] = types.by_blocks(matrix)
                module = f"{path}.{expert}.{role}"
                stored |= {module + ".weight": codes, module + ".weight_scale_inv": scales}
    twin = types.load(packed.write(tmp_path / "twin", config, dense))
    config["quantization_config"] = types.FP8
    model = packed.load(packed.write(tmp_path / "fp8", config, stored))
    assert type(model.model.layers[0].feed_forward.experts[0].up_proj) is PackedLinear
    assert_same_logits(types, model, twin)
    model = moe.with_lora(model, target_modules=["up_proj"], target_parameters=None)
    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    assert_same_logits(types, types.load(tmp_path / "merged"), merged)
    assert error(merged(types.TOKENS).logits, twin(types.TOKENS).logits) > 10 * types.TOLERANCE


def test_stacks_of_an_unknown_kind_never_come_up_random(types, packed, tmp_path):
    model, config, _ = small(types, tmp_path, "llama4_text")
    stored, _ = types.write_pair(tmp_path, model)
    stored = {key: tensor for key, tensor in stored.items() if ".experts." not in key}
    with pytest.raises(kbit.ArgumentError, match=r"no model\.layers\.0\.feed_forward\.experts"):
        packed.load(packed.write(tmp_path, config | {"quantization_config": types.FP8}, stored))
