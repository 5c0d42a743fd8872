"""kbit dequantize and kbit inspect, and the example that loads a layer."""

import json
import math

import pytest
from model_files import Tensor, config_of, f32, load, noise, save, save_model, snapshot

DOWN = "model.layers.0.mlp.down_proj"
LORA = "base_model.model.model.layers.3.proj.lora_"


@pytest.fixture
def checkpoints(test_data):
    return test_data / "checkpoints"


@pytest.mark.parametrize("name", ["nf4-nested", "fp4", "nf4-bf16-storage"])
def test_matches_bitsandbytes(kbit, checkpoints, tmp_path, name):
    assert kbit.json("dequantize", checkpoints / name, tmp_path / "out")["module_count"] == 7
    tensors = load(tmp_path / "out")
    expected = load(checkpoints / "expected.safetensors")[f"{name}/{DOWN}.weight"]
    weights = tensors[DOWN + ".weight"]
    assert (weights.type, weights.shape) == (expected.type, expected.shape)
    # As numbers: bitsandbytes decodes FP4's code 8 as -0, where the file's quant_map has +0.
    assert weights.values() == expected.values()
    assert tensors.keys() == load(checkpoints / "bf16").keys()
    assert config_of(tmp_path / "out") == config_of(checkpoints / "bf16")


def test_int8_and_dtype(kbit, checkpoints, tmp_path):
    kbit("dequantize", checkpoints / "int8", tmp_path / "out", "--dtype", "f32")
    stored, tensors = load(checkpoints / "int8"), load(tmp_path / "out")
    codes, absmax = stored[DOWN + ".weight"].values(), stored[DOWN + ".SCB"].values()
    expected = [code * absmax[i // 272] / 127 for i, code in enumerate(codes)]
    assert tensors[DOWN + ".weight"].values() == pytest.approx(expected, rel=1e-6)
    assert {tensor.type for tensor in tensors.values()} == {"F32"}
    assert config_of(tmp_path / "out")["dtype"] == "float32"


def test_scales_may_lie_in_other_shards(kbit, checkpoints, tmp_path):
    tensors = load(checkpoints / "nf4-nested")
    source = save_model(tmp_path / "source", tensors, shards=len(tensors))
    kbit("dequantize", source, tmp_path / "a")
    kbit("dequantize", checkpoints / "nf4-nested", tmp_path / "b")
    assert load(tmp_path / "a") == load(tmp_path / "b")
    assert len(list((tmp_path / "a").glob("*.safetensors"))) == len(load(tmp_path / "b"))


def test_the_files_own_codebook_wins_and_codes_are_never_floats(kbit, tmp_path):
    state = b'{"quant_type": "nf4", "blocksize": 64, "dtype": "float32", "shape": [2, 4]}'
    tensors = {
        "a.weight": Tensor("BF16", [2, 1], bytes.fromhex("817FC1FF")),
        "a.weight.absmax": f32([1], [2]),
        "a.weight.quant_map": f32([16], range(16)),
        "a.weight.quant_state.bitsandbytes__nf4": Tensor("U8", [len(state)], state),
    }
    kbit("dequantize", save(tmp_path / "in", tensors), tmp_path / "out", "--dtype", "f16")
    assert load(tmp_path / "out")["a.weight"].values() == [16, 2, 14, 30, 24, 2, 30, 30]


@pytest.mark.parametrize("kind", ["nf4", "int8"])
@pytest.mark.parametrize("name", ["h.0.c_fc", "h.0.linear"])
def test_a_matrix_of_several_panels(kbit, tmp_path, kind, name):
    rows, columns = 1500, 1501
    period = f32([7], [1, 0, -1, -1, 0, 1, 1]).data
    data = (period * (rows * columns // 7 + 1))[: 4 * rows * columns]
    tensors = {name + ".weight": Tensor("F32", [rows, columns], data)}
    source = save_model(tmp_path / "source", tensors, {"model_type": "gpt2"})
    kbit("quantize", source, tmp_path / "small", "--type", kind)
    kbit("dequantize", tmp_path / "small", tmp_path / "back")
    assert load(tmp_path / "back") == tensors
    assert kbit.json("inspect", tmp_path / "small", "--against", source)["relative_error"] == 0


def test_a_value_too_large_for_f16_is_refused(kbit, tmp_path):
    source = save(tmp_path / "in", {"a.weight": f32([1, 2], [1e5, 1])})
    kbit("quantize", source, tmp_path / "small")
    result = kbit("dequantize", tmp_path / "small", tmp_path / "out", "--dtype", "f16", status=1)
    assert "'a.weight' holds a value too large for f16" in result.stderr


def merge(kbit, tmp_path, settings, factors=None, status=0):
    """Adds scale * [[3, 4], [6, 8]] to the identity."""
    source = save_model(tmp_path / "in", {"model.layers.3.proj.weight": f32([2, 2], [1, 0, 0, 1])})
    adapter = tmp_path / "adapter"
    adapter.mkdir()
    a, b = f32([4, 2], [3, 4] + [0] * 6), f32([2, 4], [1, 0, 0, 0, 2, 0, 0, 0])
    tensors = {LORA + "A.weight": a, LORA + "B.weight": b} | (factors or {})
    save(adapter / "adapter_model.safetensors", {k: v for k, v in tensors.items() if v})
    config = {"peft_type": "LORA", "r": 4, "lora_alpha": 8} | settings
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    return kbit("dequantize", source, tmp_path / "out", "--merge-lora", adapter, status=status)


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({}, 2),
        ({"use_rslora": True}, 4),
        ({"r": 16, "rank_pattern": {"proj": 4}}, 2),
        ({"alpha_pattern": {"roj": 1, "layers.3": 1, "^proj": 1}}, 2),
        ({"alpha_pattern": {r"layers\.[0-4]\..*?": 2, "proj": 40}}, 0.5),
        ({"alpha_pattern": {r"^model.\w+.\d{1,2}.(?:proj|fc)$": 12}}, 3),
        ({"alpha_pattern": {r"(?<=layers\.)\d{,2}\.(?!fc)(?i:PROJ)": 12}}, 3),
    ],
)
def test_merge_scale(kbit, tmp_path, settings, scale):
    assert "into 1 module" in merge(kbit, tmp_path, settings).stdout
    (merged,) = load(tmp_path / "out").values()
    assert merged.values() == [1 + 3 * scale, 4 * scale, 6 * scale, 1 + 8 * scale]


@pytest.mark.parametrize(
    ("settings", "factors", "message"),
    [
        ({"peft_type": "LOHA"}, None, "peft_type 'LOHA'"),
        ({"use_dora": True}, None, "use_dora"),
        ({"lora_bias": True}, None, "no lora_B.bias"),
        ({"use_dora": True}, {LORA + "magnitude_vector": noise(3)}, "not 2 floating-point values"),
        ({}, {"model.layers.3.proj.weight": noise(2, 3)}, "in shape or type"),
        ({}, {"model.norm.weight": noise(2)}, "stores no such weights"),
        ({"r": 8}, None, "rank 8, but its tensors have rank 4"),
        ({"lora_alpha": math.nan}, None, "lora_alpha is not a number"),
        ({"alpha_pattern": {"[a": 1}}, None, "pattern '[a'"),
        ({"alpha_pattern": {"((a{99}){99}){99}": 1}}, None, "too large"),
        ({"alpha_pattern": {r"(.*)*(.*)*\d": 1}}, None, "match limit"),
        ({}, {LORA + "B.weight": None}, "has lora_A but no lora_B"),
        ({}, {LORA + "B.weight": noise(3, 4)}, "lora_B 3 x 4"),
        ({}, {LORA + "B.weight": f32([2, 4], [math.inf] * 8)}, "NaN or an infinity"),
        ({}, {f"fc.lora_{x}.weight": noise(4, 4) for x in "AB"}, "tensor 'fc.lora_A.weight'"),
    ],
)
def test_merge_refusals(kbit, tmp_path, settings, factors, message):
    assert message in merge(kbit, tmp_path, settings, factors, status=1).stderr
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter", "in"]


def test_inspect(kbit, checkpoints):
    before = snapshot(checkpoints / "fp4")
    report = kbit.json("inspect", checkpoints / "fp4", "--against", checkpoints / "bf16")
    stored = load(checkpoints / "fp4")
    size = sum(len(tensor.data) for name, tensor in stored.items() if name.startswith(DOWN))
    original = load(checkpoints / "bf16")[DOWN + ".weight"].values()
    decoded = load(checkpoints / "expected.safetensors")[f"fp4/{DOWN}.weight"].values()
    error = math.dist(original, decoded) / math.hypot(*original)
    assert report["modules"][0] == {
        "name": DOWN,
        "format": "fp4",
        "dtype": "bf16",
        "shape": [64, 272],
        "block_size": 64,
        "nested": False,
        "bytes": size,
        "bits_per_weight": pytest.approx(8 * size / (64 * 272)),
        "relative_error": pytest.approx(error, rel=2e-3),
        "max_error": pytest.approx(
            max(abs(a - b) for a, b in zip(original, decoded, strict=True)), rel=0.02
        ),
    }
    assert report["bytes"] == sum(len(tensor.data) for tensor in stored.values())
    assert report["parameters"] == sum(len(t.data) for t in load(checkpoints / "bf16").values()) / 2
    assert snapshot(checkpoints / "fp4") == before
    row = kbit("inspect", checkpoints / "fp4").stdout.splitlines()[1]
    assert row.split()[:5] == [DOWN, "fp4/64", "64", "x", "272"]


def test_inspect_against_another_model(kbit, checkpoints, tmp_path):
    other = save(tmp_path / "other", {DOWN + ".weight": noise(272, 64)})
    result = kbit("inspect", checkpoints / "fp4", "--against", other, status=1)
    assert "64 x 272" in result.stderr and "272 x 64" in result.stderr
    save(other, {"a": noise(1)})
    assert DOWN in kbit("inspect", checkpoints / "fp4", "--against", other, status=1).stderr


def test_names_stay_text(kbit, tmp_path):
    name = '\x1b[2J"%s\n'
    path = save(tmp_path / "in", {name: noise(1)})
    assert "\x1b" not in kbit("inspect", path).stdout
    assert kbit.json("inspect", path)["tensors"][0]["name"] == name


def test_the_multiply_example(kbit, row_sums, checkpoints, tmp_path):
    title, found = row_sums(checkpoints / "nf4-nested", DOWN)
    kbit("dequantize", checkpoints / "nf4-nested", tmp_path / "out", "--dtype", "f32")
    weights = load(tmp_path / "out")[DOWN + ".weight"].values()
    sums = [sum(weights[row * 272 : (row + 1) * 272]) for row in range(8)]
    assert title.startswith("64 x 272 nf4 on ")
    assert found == pytest.approx(sums, abs=1e-5)


@pytest.mark.parametrize("kind", ["nf4", "int8"])
def test_a_device_with_its_own_memory_writes_the_same(kbit, build_dir, tmp_path, kind):
    (tmp_path / "kbit-fake.so").symlink_to(build_dir / "tests/core/plugins/fake.so")
    several_chunks = Tensor("F32", [1100, 2000], noise(1000).data * 2200)
    tensors = {"h.0.fc.weight": several_chunks, "h.0.c_fc.weight": noise(5, 70)}
    source = save_model(tmp_path / "source", tensors, {"model_type": "gpt2"})
    written = []
    for backend in ("cpu", "fake"):
        small, back = tmp_path / f"{backend}-small", tmp_path / f"{backend}-back"
        env = {"KBIT_PLUGIN_PATH": tmp_path, "KBIT_BACKEND": backend}
        report = kbit.json("quantize", source, small, "--type", kind, env=env)
        assert report["device"] == f"{backend}:0"
        kbit("dequantize", small, back, env=env)
        written.append((snapshot(small), snapshot(back)))
    assert written[0] == written[1]
