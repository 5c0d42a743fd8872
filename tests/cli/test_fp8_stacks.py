"""FP8 checkpoints that keep a layer's experts in two stacks, upright or transposed."""

import itertools
import random

import pytest
from model_files import Tensor, e4m3, f32, factors, load, noise, save_adapter, save_model

EXPERTS = "model.layers.0.mlp.experts"
CONFIG = {"model_type": "qwen3_vl_moe", "dtype": "float32"}

both_layouts = pytest.mark.parametrize("is_transposed", [False, True])


def sides_of(inner, hidden):
    return {"gate_up_proj": (2 * inner, hidden), "down_proj": (hidden, inner)}


def save_pair(folder, experts, inner, hidden, block, is_transposed):
    """The FP8 model and its dense twin."""
    generator = random.Random(0)
    tensors, dense = {}, {}
    for name, sides in sides_of(inner, hidden).items():
        key, (n, k) = f"{EXPERTS}.{name}", sides[::-1] if is_transposed else sides
        rows, columns = block or (n, k)
        codes = bytes(generator.choices(range(127), k=experts * n * k))
        high, wide = -(-n // rows), -(-k // columns)
        scales = [2.0 ** generator.randint(-9, 9) for _ in range(experts * high * wide)]
        tensors[key] = Tensor("F8_E4M3", [experts, n, k], codes)
        tensors[key + "_scale_inv"] = f32([experts, high, wide], scales)
        tensors[key + "_activation_scale"] = noise(experts)
        places = itertools.product(range(experts), range(n), range(k))
        values = [
            e4m3(code) * scales[(e * high + i // rows) * wide + j // columns]
            for code, (e, i, j) in zip(codes, places, strict=True)
        ]
        dense[key] = f32([experts, n, k], values)
    settings = {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}}
    packed = save_model(folder / "fp8", tensors, CONFIG | settings)
    return packed, save_model(folder / "twin", dense, CONFIG)


@pytest.mark.parametrize("seed", range(12))
def test_stacks_keep_their_layout(kbit, tmp_path, seed):
    generator = random.Random(seed)
    experts, inner, hidden, *block = (generator.randint(1, most) for most in (4, 30, 30, 9, 9))
    source, twin = save_pair(
        tmp_path, experts, inner, hidden, block if seed % 3 else None, seed % 2
    )
    kbit("dequantize", source, tmp_path / "dense")
    assert load(tmp_path / "dense") == load(twin)
    modules = kbit.json("inspect", source)["modules"]
    found = {module["name"].rpartition(".")[2]: module["shape"] for module in modules}
    assert found == {name: [experts, *sides] for name, sides in sides_of(inner, hidden).items()}


@both_layouts
@pytest.mark.parametrize("block", [[2, 4], None])
def test_a_layer_gives_each_expert_its_own_scales(row_sums, tmp_path, block, is_transposed):
    """The example prints eight outputs, which here are those of three experts."""
    source, twin = save_pair(tmp_path, 3, 7, 3, block, is_transposed)
    name = f"{EXPERTS}.down_proj"
    title, sums = row_sums(source, name)
    assert title.startswith("9 x 7 fp8")
    values = load(twin)[name].values()
    matrices = [values[21 * e : 21 * e + 21] for e in range(3)]
    rows = [m[i::3] if is_transposed else m[7 * i : 7 * i + 7] for m in matrices for i in range(3)]
    assert sums == pytest.approx([sum(row) for row in rows[:8]], rel=1e-6, abs=1e-6)


@both_layouts
def test_conversions_are_those_of_the_dense_twin(kbit, tmp_path, is_transposed):
    pair = save_pair(tmp_path, 2, 32, 96, [16, 64], is_transposed)
    lora = factors(f"{EXPERTS}.base_layer", (4, 96), (64, 4)) | factors(EXPERTS, (4, 32), (96, 4))
    targets = list(sides_of(32, 96))
    adapter = save_adapter(tmp_path / "adapter", lora, r=2, target_parameters=targets)
    for command, *options in (("quantize", "--experts"), ("dequantize", "--merge-lora", adapter)):
        outputs = [tmp_path / f"{source.name}-{command}" for source in pair]
        for source, output in zip(pair, outputs, strict=True):
            kbit(command, source, output, *options)
        assert load(outputs[0]) == load(outputs[1]) != load(pair[1])
    assert kbit.json("inspect", pair[0], "--against", pair[1])["relative_error"] == 0
