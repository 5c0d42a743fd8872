"""What kbit quantize writes."""

import json
import math

import pytest
from model_files import (
    Tensor,
    config_of,
    f32,
    load,
    noise,
    read_header,
    save,
    save_model,
    small_tensors,
    snapshot,
)

STATE = ".weight.quant_state.bitsandbytes__nf4"


@pytest.fixture
def source(tmp_path):
    return save_model(tmp_path / "source", small_tensors())


def reasons(report):
    return {choice["tensor"]: choice["reason"] for choice in report["choices"]}


def decoded_codes(tensors, key):
    """What each code of a weight stands for, and its scale."""
    if tensors[key].type == "I8":
        scales, columns = (
            tensors[key.removesuffix("weight") + "SCB"].values(),
            tensors[key].shape[1],
        )
        return [(code / 127, scales[i // columns]) for i, code in enumerate(tensors[key].values())]
    codebook, scales = tensors[key + ".quant_map"].values(), tensors[key + ".absmax"].values()
    codes = [code for byte in tensors[key].data for code in divmod(byte, 16)]
    return [(codebook[code], scales[i // 64]) for i, code in enumerate(codes)]


def assert_only_ties_differ(ours, theirs, original, key):
    """The GPU that made the files has an approximate reciprocal, which breaks ties either way."""
    pairs = zip(
        decoded_codes(ours, key), decoded_codes(theirs, key), original[key].values(), strict=True
    )
    for (first, scale), (second, _), weight in pairs:
        assert first == second or weight / scale == pytest.approx((first + second) / 2, rel=1e-6)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("nf4-nested", ""),
        ("nf4-bf16-storage", "--no-nested"),
        ("fp4", "--type fp4 --no-nested"),
        ("int8", "--type int8"),
    ],
)
def test_matches_transformers(kbit, test_data, tmp_path, name, options):
    checkpoints = test_data / "checkpoints"
    kbit("quantize", checkpoints / "bf16", tmp_path / "out", *options.split())
    ours, theirs = load(tmp_path / "out"), load(checkpoints / name)
    assert ours.keys() == theirs.keys()
    for key, tensor in ours.items():
        is_codes = key.endswith("_proj.weight")
        if "quant_state" in key:
            assert json.loads(tensor.data) == json.loads(theirs[key].data)
        elif is_codes and name == "nf4-bf16-storage":
            assert tensor.data == theirs[key].data, key
        elif is_codes and name in ("fp4", "int8"):
            assert (tensor.type, tensor.shape) == (theirs[key].type, theirs[key].shape)
            assert_only_ties_differ(ours, theirs, load(checkpoints / "bf16"), key)
        else:
            assert tensor == theirs[key], key
    expected = config_of(checkpoints / name)
    expected["quantization_config"]["bnb_4bit_quant_storage"] = "uint8"
    assert config_of(tmp_path / "out") == expected
    assert '"llm_int8_threshold": 6.0,' in (tmp_path / "out/config.json").read_text()


def test_shards_keep_their_names_and_get_a_true_index(kbit, tmp_path, source):
    sharded = save_model(tmp_path / "sharded", small_tensors(), shards=3)
    kbit("quantize", source, tmp_path / "one")
    kbit("quantize", sharded, tmp_path / "three")
    tensors = load(tmp_path / "three")
    assert tensors == load(tmp_path / "one")
    assert snapshot(tmp_path / "three").keys() == snapshot(sharded).keys()
    index = json.loads((tmp_path / "three/model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == tensors.keys()
    assert all(k in load(tmp_path / "three" / file) for k, file in index["weight_map"].items())
    assert index["metadata"]["total_size"] == sum(len(t.data) for t in tensors.values())


def test_one_file_keeps_its_metadata_and_odd_tensors(kbit, tmp_path):
    odd = {
        "byte": Tensor("U8", [], b"\x07"),
        'é\n"new"': Tensor("F6_FUTURE", [4], b"abc"),
        "empty.weight": Tensor("F32", [0, 4], b""),
        "mask": f32([2], [-math.inf, math.nan]),
        "steps": Tensor("I64", [1], bytes(8)),
    }
    source = save(tmp_path / "in", odd | {"a.weight": noise(3, 7)}, {"licence": "é"})
    kbit("quantize", source, tmp_path / "out")
    tensors = load(tmp_path / "out")
    assert {name: tensors[name] for name in odd} == odd
    assert tensors["a.weight"].shape == [11, 1]
    header, start = read_header(tmp_path / "out")
    assert header.pop("__metadata__") == {"format": "pt", "licence": "é"}
    assert start % 8 == 0
    for entry in header.values():
        assert entry["data_offsets"][0] % {"F32": 4, "I64": 8}.get(entry["dtype"], 1) == 0


def test_config_keeps_every_value_as_it_was_spelled(kbit, tmp_path, source):
    members = [
        '"model_type": "llama"',
        '"limits": [0.0, Infinity, -Infinity, NaN]',
        '"length": 1000000000000000019884624838656',
        '"eps": 1e-06',
        '"name": "NaN \\" é \\u00e9 }"',
    ]
    (source / "config.json").write_text("{" + ",".join(members) + "}", encoding="utf-8")
    kbit("quantize", source, tmp_path / "out")
    text = (tmp_path / "out/config.json").read_text(encoding="utf-8")
    assert all(member in text for member in members)
    assert json.loads(text)["quantization_config"]["load_in_4bit"]


def test_files_as_people_save_them(kbit, tmp_path):
    clean = save_model(tmp_path / "clean", small_tensors(), shards=2)
    messy = save_model(tmp_path / "mödel 1", small_tensors(), shards=2)
    index = messy / "model.safetensors.index.json"
    weight_map = json.loads(index.read_text())["weight_map"]
    index.write_text(json.dumps({"weight_map": dict(reversed(weight_map.items())), "é": 1}))
    for file in (index, messy / "config.json"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    kbit("quantize", clean, tmp_path / "a")
    kbit("quantize", "mödel 1/", "b c//", cwd=tmp_path)
    assert snapshot(tmp_path / "b c") == snapshot(tmp_path / "a")


@pytest.mark.parametrize("escaped", [False, True])
def test_other_key_order_and_text_that_is_not_ascii(kbit, tmp_path, escaped):
    tensors = small_tensors() | {"模型.😀.weight": noise(2, 64)}
    config = {"model_type": "llama", "_name_or_path": "C:\\Users\\Zoë\\模型 😀", "eps": 1e-5}
    clean = save_model(tmp_path / "clean", tensors, config, shards=2)
    typed = save_model(tmp_path / "typed", tensors, config, shards=2)
    for file in typed.glob("*.json"):
        backwards = json.loads(file.read_text(), object_pairs_hook=lambda pairs: dict(pairs[::-1]))
        file.write_text(json.dumps(backwards, ensure_ascii=escaped, indent="\t"), encoding="utf-8")
    kbit("quantize", clean, tmp_path / "a")
    kbit("quantize", typed, tmp_path / "b")
    first, second = snapshot(tmp_path / "a"), snapshot(tmp_path / "b")
    assert json.loads(first.pop("config.json")) == json.loads(second.pop("config.json"))
    assert first == second


def test_side_files_are_copied_and_other_weights_are_named(kbit, tmp_path, source):
    kept = ["tokenizer.json", ".gitattributes", "1_Pooling/config.json", "2_Dense/model.bin"]
    for name in [*kept, "pytorch_model.bin", "onnx/model.onnx", "onnx/config.json", ".git/HEAD"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    for name in ("tokenizer.json", "model.safetensors"):
        (source / name).rename(tmp_path / name)
        (source / name).symlink_to(tmp_path / name)
    (source / "loop").symlink_to(source)
    report = kbit.json("quantize", source, source / "out")
    files = {name: data for name, data in snapshot(source / "out").items() if data}
    assert files.keys() == {*kept, "config.json", "model.safetensors"}
    assert all(files[name] == name.encode() for name in kept)
    assert not (source / "out/tokenizer.json").is_symlink()
    assert report["left_out"] == ["loop", "onnx", "pytorch_model.bin"]


@pytest.mark.parametrize(
    "skip", ["model.layers.1", "layers.1.", "model.layers.1.mlp.up_proj.weight"]
)
def test_skip_takes_whole_parts(kbit, tmp_path, source, skip):
    report = kbit.json("quantize", source, tmp_path / "out", "--skip", skip, "--skip", "lm_head")
    assert list(reasons(report).values()) == ["embedding", "linear", "skipped", "linear"]
    skipped = config_of(tmp_path / "out")["quantization_config"]["llm_int8_skip_modules"]
    assert skipped == ["lm_head", "model.layers.1.mlp.up_proj", "layers.1.mlp.up_proj"]


def test_an_entry_that_transformers_would_apply_too_widely_is_anchored(kbit, tmp_path):
    tensors = {f"{name}.weight": noise(2, 32) for name in ("a.fc", "a.fc2", "b", "web", "c(1)")}
    source = save_model(tmp_path / "source", tensors, {"model_type": "new"})
    kbit("quantize", source, tmp_path / "out", "--skip", "fc", "--skip", "b", "--skip", "c(1)")
    skipped = config_of(tmp_path / "out")["quantization_config"]["llm_int8_skip_modules"]
    assert skipped[0] == "lm_head" and skipped[-3:] == ["a.fc$", "b$", r"c\(1\)$"]


def test_an_unknown_architecture_gets_a_warning_and_the_choices(kbit, tmp_path):
    tensors = {f"{name}.weight": noise(4, 32) for name in ("tok_emb", "fc", "lm_head")}
    source = save_model(tmp_path / "source", tensors, {"model_type": "novel"})
    result = kbit("quantize", source, tmp_path / "out")
    assert "warning" in result.stderr and "'novel' is unknown" in result.stderr
    rows = [line.split("  ") for line in result.stdout.splitlines()[:3]]
    assert {row[0]: row[-1] for row in rows} == {
        "fc.weight": "quantized (linear)",
        "lm_head.weight": "left alone (head)",
        "tok_emb.weight": "left alone (embedding)",
    }


def test_fused_experts_are_reported_with_their_size(kbit, tmp_path):
    experts = {"model.layers.0.mlp.experts.down_proj": noise(4, 10, 25)}
    source = save_model(tmp_path / "source", small_tensors() | experts, {"model_type": "qwen3_moe"})
    result = kbit("quantize", source, tmp_path / "out")
    assert "4.00 kB of expert weights were left alone" in result.stderr
    assert "left alone (experts): 1 tensor, 4.00 kB" in result.stdout
    assert experts.items() <= load(tmp_path / "out").items()


def test_conv1d_is_recognised_in_a_lone_file_and_transposed_back(kbit, tmp_path):
    weights = f32([32, 64], [row % 3 - 1 for row in range(32) for _ in range(64)])
    tensors = {"h.0.mlp.c_fc.weight": weights, "h.0.mlp.c_fc.bias": noise(64)}
    report = kbit.json("quantize", save(tmp_path / "in", tensors), tmp_path / "small")
    assert reasons(report) == {"h.0.mlp.c_fc.weight": "conv1d"}
    assert json.loads(load(tmp_path / "small")["h.0.mlp.c_fc" + STATE].data)["shape"] == [64, 32]
    kbit("dequantize", tmp_path / "small", tmp_path / "back")
    assert load(tmp_path / "back") == tensors
    assert kbit.json("inspect", tmp_path / "small", "--against", tmp_path / "in")["max_error"] == 0


@pytest.mark.parametrize(
    ("weights", "codes"),
    [(f32([1, 3], [1, -1, 1]), b"\xf0\xf7"), (f32([1, 64], [0] * 64), b"\x77" * 32)],
)
def test_known_codes(kbit, tmp_path, weights, codes):
    kbit("quantize", save(tmp_path / "in", {"a.weight": weights}), tmp_path / "small")
    assert load(tmp_path / "small")["a.weight"].data == codes
    kbit("dequantize", tmp_path / "small", tmp_path / "back")
    assert load(tmp_path / "back")["a.weight"] == weights


@pytest.mark.parametrize("size", ["0", "-1", "48", str(2**64)])
def test_a_bad_block_size_lists_the_valid_ones(kbit, tmp_path, source, size):
    result = kbit("quantize", source, tmp_path / "out", "--block-size", size, status=2)
    assert "32, 64, 128, 256, 512, 1024, 2048" in result.stderr


def test_block_size(kbit, tmp_path, source):
    assert kbit.json("quantize", source, tmp_path / "a", "--block-size", 256)["block_size"] == 256
    assert load(tmp_path / "a")["model.layers.0.mlp.up_proj.weight.absmax"].shape == [3]
    kbit("quantize", source, tmp_path / "b", "--block-size", 256, "--type", "int8", status=2)
