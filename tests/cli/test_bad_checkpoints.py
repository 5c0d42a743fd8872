"""Bad input gets a message that names its cause, and changes nothing on disk."""

import json
import math
import os
import struct

import pytest
from model_files import Tensor, f32, framed, load, noise, save_model, small_tensors, snapshot

INDEX = "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"
DOWN = "model.layers.0.mlp.down_proj"
STATE = DOWN + ".weight.quant_state.bitsandbytes__nf4"


@pytest.fixture
def refused(kbit, tmp_path):
    def run(source, *options, command="quantize"):
        before = snapshot(tmp_path)
        result = kbit(command, source, tmp_path / "out", *options, status=1)
        assert snapshot(tmp_path) == before
        assert not result.stdout
        return result.stderr

    return run


def entry(**changes):
    return {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]} | changes


def one_tensor(**changes):
    return framed({"t": entry(**changes)}) + bytes(4)


BAD_FILES = {
    "is empty": b"",
    "Git LFS pointer": LFS_POINTER,
    "is a GGUF file": b"GGUF\x03\0\0\0" + bytes(40),
    "GGUF file, not safetensors": b"GGUF" + struct.pack("<IQ", 3, 256 + ord("{")) + bytes(40),
    "PyTorch pickle": b"PK\x03\x04" + b"\x08" * 40,
    "is a web page": b"<!DOCTYPE html><title>404</title>",
    "not a safetensors file": b"some other text entirely",
    "cut short inside its header": one_tensor()[:20],
    "cut short: it has": one_tensor()[:-1],
    "1 bytes after its last tensor": one_tensor() + b"x",
    "the limit is 64 MiB": struct.pack("<Q", 2**63) + b"{}",
    "not valid JSON": framed(b'{"t": {"dtype" "U8"}}'),
    "near '}' (line 1, column 43)": framed(
        b'{"t": {"a key that is long": "0123456789"}}'[:-2] + b",}}"
    ),
    "an object expected": framed(b"[]"),
    "unable to decode": framed(b'{"\xff": 1}'),
    "nested more than 64": framed(b'{"t":' + b"[" * 100_000 + b"}"),
    "more than 262144 items": framed(b'{"t":[' + b"{}," * 300_000 + b"0]}"),
    "more than 524288 entries": framed(b"{" + b'"t":0,' * 600_000 + b'"t":0}'),
    "longer than 1024 bytes": framed({"t" * 2000: entry()}),
    "'t' has no valid dtype": one_tensor(dtype=1),
    "shape of tensor 't' overflows": one_tensor(shape=[2**32, 2**32]),
    "no list of up to 32 sizes": one_tensor(shape=[-4]),
    "'t' has no valid data_offsets": one_tensor(data_offsets=[4, 0]),
    "'t' has 4 bytes, but its shape holds 5": one_tensor(shape=[5]),
    "overlaps another": framed({"a": entry(), "b": entry()}) + bytes(4),
    "follows a gap": framed({"a": entry(data_offsets=[1, 5])}) + bytes(5),
    "'t' is stored twice": framed(
        json.dumps({"t": entry(), "T": entry(data_offsets=[4, 8])}).replace("T", "t").encode()
    )
    + bytes(8),
    "metadata under 'a' is not text": framed({"__metadata__": {"a": 1}}),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_malformed_weights(refused, tmp_path, message):
    source = save_model(tmp_path / "source", {})
    (source / "model.safetensors").write_bytes(BAD_FILES[message])
    error = refused(source)
    assert message in error and "model.safetensors" in error


BAD_JSON = {
    "is empty": b"",
    "Git LFS pointer": LFS_POINTER,
    "UTF-16": "{}".encode("utf-16"),
    "not valid JSON": b'{"weight_map": {}, "a key of some length": 1} x',
    "line 3": b'{\n"a": 1,\n}',
    "nested more than 64": b'{"a":' * 100 + b"1" + b"}" * 100,
}


@pytest.mark.parametrize("name", ["config.json", INDEX])
@pytest.mark.parametrize("message", BAD_JSON)
def test_malformed_json(refused, tmp_path, name, message):
    source = save_model(tmp_path / "source", small_tensors(), shards=2)
    (source / name).write_bytes(BAD_JSON[message])
    error = refused(source)
    assert message in error and name in error


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../other/model.safetensors", "no file name inside the folder"),
        ("{tmp}/other/model.safetensors", "no file name inside the folder"),
        ("..\\other\\model.safetensors", "no file name inside the folder"),
        ("..", "no file name inside the folder"),
        ("C:model.safetensors", "no file name inside the folder"),
        ("model-00001-of-00002.safetensors\0/../x", "not valid JSON"),
        ("gone.safetensors", "gone.safetensors, which is missing"),
        ("model-00001-of-00002.safetensors", "'extra', which is in none of its shards"),
    ],
)
def test_bad_index(refused, tmp_path, shard, message):
    save_model(tmp_path / "other", {"extra": noise(1)})
    source = save_model(tmp_path / "source", small_tensors(), shards=2)
    index = json.loads((source / INDEX).read_text())
    index["weight_map"]["extra"] = shard.format(tmp=tmp_path)
    (source / INDEX).write_text(json.dumps(index))
    assert message in refused(source)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("pytorch_model.bin", "PyTorch pickle, pytorch_model.bin"),
        ("q4.gguf", "GGUF file, q4.gguf"),
        ("model-00001-of-00002.safetensors", "but not the " + INDEX),
        ("notes.txt", "holds no model.safetensors"),
    ],
)
def test_a_folder_without_usable_weights(refused, tmp_path, name, message):
    source = save_model(tmp_path / "source", small_tensors())
    (source / "model.safetensors").rename(source / name)
    assert message in refused(source)


def test_paths_that_are_no_files(refused, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert "pipe is not a regular file" in refused(tmp_path / "pipe")
    assert "absent: No such file" in refused(tmp_path / "absent")


@pytest.mark.parametrize("options", ["", "--no-nested", "--type int8"])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_weight_that_is_not_finite(refused, tmp_path, options, value):
    tensors = small_tensors() | {"z.weight": f32([2, 64], [1] * 127 + [value])}
    error = refused(save_model(tmp_path / "source", tensors), *options.split())
    assert "'z.weight' holds a NaN or an infinity" in error


def test_the_wrong_kind_of_source(refused, test_data, tmp_path):
    assert "is not quantized" in refused(test_data / "checkpoints/bf16", command="dequantize")
    config = {"quantization_config": {"quant_method": "gptq"}}
    source = save_model(tmp_path / "gptq", small_tensors(), config)
    assert "gptq" in refused(source)
    assert "quantized with 'gptq'" in refused(source, command="dequantize")


def test_skip_mistakes(refused, tmp_path):
    source = save_model(tmp_path / "source", small_tensors())
    assert "no module 'up_pro'" in refused(source, "--skip", "up_pro")
    assert "nothing to quantize" in refused(source, "--skip", "up_proj")


def test_a_new_name_that_the_source_already_has(refused, tmp_path):
    tensors = {"a.weight": noise(2, 32), "a.weight.quant_map": noise(16)}
    assert "stored twice" in refused(save_model(tmp_path / "source", tensors))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"blocksize": 48}, "blocksize 48, not 32, 64"),
        ({"blocksize": 128}, "needs 136 values of U8"),
        ({"shape": [64, 273]}, "bytes of codes"),
        ({"shape": [2**40, 2**40]}, "overflows"),
        ({"dtype": "int8"}, "dtype 'int8'"),
        ({"quant_type": "fp4"}, "quant_type 'fp4'"),
        ({"nested_blocksize": 64}, "nested_blocksize 64"),
        ({"nested_offset": 1e300}, "nested_offset"),
    ],
)
def test_a_bad_quant_state(refused, test_data, tmp_path, changes, message):
    tensors = load(test_data / "checkpoints/nf4-nested")
    state = json.dumps(json.loads(tensors[STATE].data) | changes).encode()
    tensors[STATE] = Tensor("U8", [len(state)], state)
    error = refused(save_model(tmp_path / "source", tensors), command="dequantize")
    assert message in error and DOWN in error


@pytest.mark.parametrize(
    ("model", "suffix", "tensor", "message"),
    [
        ("fp4", ".weight.absmax", None, "lacks its tensor"),
        ("fp4", ".weight", None, "other tensors are missing"),
        ("fp4", ".weight.quant_state.bitsandbytes__fp4", None, "other tensors are missing"),
        ("fp4", ".weight.quant_map", f32([16], [math.nan] * 16), "quant_map"),
        ("fp4", ".bias", noise(3), "a bias of 3"),
        ("int8", ".SCB", noise(3), "needs 64 values of F32"),
        ("int8", ".SCB", None, "other tensors are missing"),
        ("int8", ".weight_format", Tensor("U8", [], b"\x02"), "weight_format 2 (col_turing)"),
    ],
)
def test_a_bad_part(refused, test_data, tmp_path, model, suffix, tensor, message):
    tensors = load(test_data / "checkpoints" / model) | {DOWN + suffix: tensor}
    source = save_model(tmp_path / "source", {k: v for k, v in tensors.items() if v})
    error = refused(source, command="dequantize")
    assert message in error and DOWN in error
