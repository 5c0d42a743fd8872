"""Sources that another library, or bitsandbytes, has quantized already."""

import json
import math
import random
import shutil

import pytest
from model_files import (
    Tensor,
    config_of,
    e4m3,
    f32,
    integers,
    load,
    noise,
    save,
    save_model,
    snapshot,
)

FORMATS = [
    "awq", "ct-fp8", "ct-int4", "ct-int4-asym", "ct-int8", "ct-mxfp4", "ct-nvfp4", "fp8-block",
    "gpt-oss-mxfp4", "gptq", "gptq-act-order", "modelopt-nvfp4",
]  # fmt: skip
K_PROJ = "model.layers.0.self_attn.k_proj"


@pytest.mark.parametrize("name", FORMATS)
def test_the_weights_are_the_librarys_own(kbit, test_data, tmp_path, name):
    kbit("dequantize", test_data / "foreign" / name, tmp_path / "dense", "--dtype", "f32")
    dense = load(tmp_path / "dense")
    ((key, expected),) = load(test_data / "foreign" / f"{name}.expected.safetensors").items()
    assert dense[key].shape == expected.shape and dense[key].values() == expected.values()
    assert dense.keys() <= {key, key + "_bias"}
    assert "quantization_config" not in config_of(tmp_path / "dense")


@pytest.mark.parametrize(
    "name", [f"foreign/{n}" for n in FORMATS] + ["checkpoints/int8", "checkpoints/fp4"]
)
def test_quantizing_again_is_dequantizing_and_then_quantizing(kbit, test_data, tmp_path, name):
    source = shutil.copytree(test_data / name, tmp_path / "source")
    (source / "quantize_config.json").write_text("{}")
    result = kbit("quantize", source, tmp_path / "once", "--experts", status=None)
    if "gpt-oss" in name:  # half of a layer's experts, and nothing else
        assert "nothing to quantize" in result.stderr
        return
    assert result.returncode == 0 and "quantized twice" in result.stderr
    assert "not copied: quantize_config.json" in result.stdout
    kbit("dequantize", source, tmp_path / "dense")
    assert "twice" not in kbit("quantize", tmp_path / "dense", tmp_path / "steps").stderr
    assert load(tmp_path / "once") == load(tmp_path / "steps")
    assert config_of(tmp_path / "once") == config_of(tmp_path / "steps")


@pytest.mark.parametrize("seed", range(6))
def test_fp8_blocks_of_any_shape_and_across_shards(kbit, tmp_path, seed):
    generator = random.Random(seed)
    n, k, rows, columns = (generator.randint(1, most) for most in (150, 40, 20, 20))
    codes = bytes(generator.choice([c for c in range(256) if c & 127 != 127]) for _ in range(n * k))
    shape = [-(-n // rows), -(-k // columns)]
    scales = [2.0 ** generator.randint(-9, 9) for _ in range(shape[0] * shape[1])]
    tensors = {
        f"{K_PROJ}.weight": Tensor("F8_E4M3", [n, k], codes),
        K_PROJ + (".weight_scale_inv", ".weight_scale", ".scale")[seed % 3]: f32(shape, scales),
    }
    settings = {"quant_method": "fp8", "weight_block_size": [rows, columns]}
    config = {"model_type": "llama", "dtype": "float32", "quantization_config": settings}
    kbit("dequantize", save_model(tmp_path / "fp8", tensors, config, shards=2), tmp_path / "dense")
    expected = [
        e4m3(code) * scales[i // k // rows * shape[1] + i % k // columns]
        for i, code in enumerate(codes)
    ]
    assert load(tmp_path / "dense") == {f"{K_PROJ}.weight": f32([n, k], expected)}


def test_a_nan_code_spoils_only_its_own_weight(kbit, tmp_path):
    tensors = {
        f"{K_PROJ}.weight": Tensor("F8_E4M3", [2, 64], b"\x38" * 70 + b"\x7f" + b"\x38" * 57),
        f"{K_PROJ}.weight_scale_inv": f32([1, 1], [3]),
    }
    config = {"model_type": "llama", "quantization_config": {"quant_method": "fp8"}}
    source = save_model(tmp_path / "fp8", tensors, config)
    kbit("dequantize", source, tmp_path / "dense")
    values = load(tmp_path / "dense")[f"{K_PROJ}.weight"].values()
    assert math.isnan(values.pop(70)) and values == [3] * 127
    assert "NaN" in kbit("quantize", source, tmp_path / "nf4", status=1).stderr


def words(codes):
    return [
        sum(c << 4 * j for j, c in enumerate(codes[i : i + 8])) for i in range(0, len(codes), 8)
    ]


@pytest.mark.parametrize("seed", range(8))
def test_gptq_groups_of_any_size_and_order(kbit, tmp_path, seed):
    generator = random.Random(seed)
    n, k = 8 * generator.randint(1, 4), 8 * generator.randint(1, 12)
    size = generator.randint(1, k + 8)
    count = -(-k // size)
    groups = [i // size for i in range(k)]
    if seed % 4 == 1:
        generator.shuffle(groups)
    elif seed % 4 > 1:  # unequal, and some perhaps empty
        groups = [generator.randrange(count) for _ in groups]
        groups = sorted(groups) if seed % 4 == 2 else groups
    codes = [generator.choices(range(16), k=k) for _ in range(n)]
    zeros = generator.choices(range(16), k=count * n)
    scales = [2.0 ** generator.randint(-9, 9) for _ in zeros]
    columns = [word for row in zip(*map(words, codes), strict=True) for word in row]
    tensors = {
        f"{K_PROJ}.qweight": integers("I32", columns, [k // 8, n]),
        f"{K_PROJ}.qzeros": integers("I32", words(zeros), [count, n // 8]),
        f"{K_PROJ}.scales": f32([count, n], scales),
        f"{K_PROJ}.g_idx": integers("I32", groups),
    }
    settings = {"quant_method": "gptq", "bits": 4, "group_size": size, "format": "gptq_v2"}
    config = {"model_type": "llama", "quantization_config": settings}
    kbit("dequantize", save_model(tmp_path / "gptq", tensors, config), tmp_path / "dense")
    expected = [
        (code - zeros[group * n + row]) * scales[group * n + row]
        for row in range(n)
        for code, group in zip(codes[row], groups, strict=True)
    ]
    assert load(tmp_path / "dense")[f"{K_PROJ}.weight"].values() == expected


@pytest.mark.parametrize("name", ["ct-mixed", "ct-act-order", "ct-w8a8", "fp8-e8m0", "gptq-v2"])
def test_a_variant_is_dequantized_exactly_and_leaves_no_scale(kbit, test_data, tmp_path, name):
    kbit("dequantize", test_data / "variants" / name, tmp_path / "dense", "--dtype", "f32")
    dense = load(tmp_path / "dense")
    vectors = load(test_data / "variants" / "expected.safetensors")
    keys = [key for key in dense if f"{name}/{key}" in vectors]
    assert keys and all(dense[key].values() == vectors[f"{name}/{key}"].values() for key in keys)
    assert all(key.endswith((".weight", ".bias")) for key in dense)


def test_an_act_order_of_unequal_groups_is_refused(kbit, test_data, tmp_path):
    source = shutil.copytree(test_data / "variants" / "ct-act-order", tmp_path / "source")
    uneven = {f"{K_PROJ}.weight_g_idx": integers("I32", [0] * 33 + [1] * 31)}
    save(source / "model.safetensors", load(source) | uneven)
    assert "32 inputs in each" in kbit("dequantize", source, tmp_path / "out", status=1).stderr


def config_groups(*weights):
    return {"config_groups": {str(i): {"weights": each} for i, each in enumerate(weights)}}


def edited(test_data, tmp_path, name, settings=None, tensors=None):
    source = shutil.copytree(test_data / "foreign" / name, tmp_path / "source")
    config = config_of(source)
    config["quantization_config"] |= settings or {}
    (source / "config.json").write_text(json.dumps(config))
    changed = load(source) | {f"{K_PROJ}.{key}": value for key, value in (tensors or {}).items()}
    save(source / "model.safetensors", {key: value for key, value in changed.items() if value})
    return source


@pytest.mark.parametrize(
    ("name", "settings", "tensors", "message"),
    [
        ("gptq", {"quant_method": "hqq"}, {}, "'hqq'"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, {}, "'gptq_v2'"),
        ("gptq", {"bits": 8}, {}, "bits 8"),
        ("gptq", {"checkpoint_format": "marlin"}, {}, "'marlin'"),
        ("gptq", {"rotation": "hadamard"}, {}, "rotation"),
        ("gptq", {"group_size": -2}, {}, "group_size -2"),
        ("gptq", {"group_size": 64}, {}, "k_proj.scales' should be 2 x 64"),
        ("gptq", {}, {"g_idx": Tensor("I32", [128], b"\x01\0\0\0" * 128)}, "names group 1"),
        ("gptq", {}, {"qzeros": None}, "k_proj.qzeros"),
        ("gptq", {}, {"qweight": None, "qzeros": None}, "any of its tensors"),
        ("awq", {"version": "GEMV"}, {}, "'GEMV'"),
        ("awq", {"group_size": 96}, {}, "group_size 96"),
        ("ct-int4", {"config_groups": {}}, {}, "0 config_groups"),
        ("ct-int4", config_groups({"num_bits": 4}, {"num_bits": 3}), {}, "num_bits 3"),
        ("ct-int8", config_groups({"num_bits": 8, "symmetric": False}), {}, "zero points in 8"),
        ("ct-int4", {"kv_cache_scheme": {"num_bits": 8}}, {}, "quantized cache"),
        ("ct-int4", {"sparsity_config": {"format": "sparse-bitmask"}}, {}, "'sparse-bitmask'"),
        ("ct-int4", {}, {"weight_shape": integers("I64", [64, 136])}, "64 x 136"),
        (
            "ct-fp8",
            config_groups({"block_structure": [32, 128]}, {"block_structure": [48, 128]}),
            {"weight_scale": noise(2, 1)},
            "another config group",
        ),
        ("ct-int4", {"format": "dense"}, {}, "'dense'"),
        ("ct-int4", {"format": "marlin-24"}, {}, "'marlin-24'"),
        ("ct-int4", {"transform_config": {"config_groups": {}}}, {}, "transform_config"),
        ("ct-int4", {}, {"weight_g_idx": Tensor("I32", [128], bytes(512))}, "weight_g_idx"),
        (
            "ct-int4",
            {},
            {"weight_zero_point": Tensor("I32", [8, 1], bytes(32))},
            "weight_zero_point",
        ),
        ("modelopt-nvfp4", {"quant_algo": "W4A8_AWQ"}, {}, "'W4A8_AWQ'"),
        ("modelopt-nvfp4", {}, {"pre_quant_scale": noise(128)}, "pre_quant_scale"),
        ("modelopt-nvfp4", {"kv_cache_quant_algo": "FP8"}, {}, "quantized cache"),
        ("fp8-block", {}, {"weight_scale_inv": Tensor("F8_E8M0", [1, 2], bytes(1))}, "F8_E8M0"),
        ("fp8-block", {}, {"weight": Tensor("F8_E5M2", [128, 256], bytes(2**15))}, "F8_E5M2"),
        ("fp8-block", {"weight_block_size": [0, 128]}, {}, "block size"),
        ("fp8-block", {"quant_method": "bitsandbytes"}, {}, "weight_scale_inv"),
    ],
)
def test_a_variant_that_is_not_covered_is_refused_by_name(
    kbit, test_data, tmp_path, name, settings, tensors, message
):
    source = edited(test_data, tmp_path, name, settings, tensors)
    before = snapshot(tmp_path)
    assert message in kbit("quantize", source, tmp_path / "out", status=1).stderr
    assert snapshot(tmp_path) == before
    report = kbit.json("inspect", source)
    if "names group" not in message:  # which shows only in the values
        assert message in report["refusal"] and not report["modules"]


def test_conv1d_is_quantized_again_in_its_own_layout(kbit, tmp_path):
    tensors = {"h.0.mlp.c_fc.weight": noise(32, 64), "h.0.mlp.c_fc.bias": noise(64)}
    source = save_model(tmp_path / "source", tensors, {"model_type": "gpt2"})
    kbit("quantize", source, tmp_path / "int8", "--type", "int8")
    report = kbit.json("quantize", tmp_path / "int8", tmp_path / "nf4")
    assert report["source_quant_method"] == "bitsandbytes" and report["module_count"] == 1
    assert kbit.json("inspect", tmp_path / "nf4", "--against", source)["relative_error"] < 0.12
