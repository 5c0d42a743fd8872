"""kbit bench: what it reports, never how fast."""

import json
import shutil
import struct

import pytest

BENCH = ("bench", "--backend", "cpu")


def assert_consistent(row, report):
    assert row["seconds"] > 0
    assert row["bytes_per_second"] == pytest.approx(row["bytes"] / row["seconds"], rel=1e-3)
    share = row["bytes_per_second"] / report["copy_bytes_per_second"]
    assert row["share_of_copy_rate"] == pytest.approx(share, rel=1e-3)


def read_header(path):
    data = path.read_bytes()
    (length,) = struct.unpack_from("<Q", data)
    return json.loads(data[8 : 8 + length]), 8 + length


def test_the_main_ops_are_timed(kbit):
    report = kbit.json(*BENCH)
    ops = {row["op"] for row in report["results"]}
    assert ops >= {"matmul4", "matmul4_grouped", "int8_linear", "quantize4", "optimizer_step"}
    for row in report["results"]:
        assert row["kernel"]
        assert_consistent(row, report)
    encode = next(row for row in report["results"] if row["op"] == "quantize4")
    assert encode["bytes"] == encode["count"] * (2 + 1 / 2 + 4 / 64)


@pytest.mark.parametrize(
    ("model", "dtype", "rows", "tolerance"),
    [("nf4-nested", "bf16", 1, 4e-3), ("fp4", "f32", 19, 1e-5), ("int8", "f16", 5, 6e-4)],
)
def test_every_layer_is_verified(kbit, test_data, model, dtype, rows, tolerance):
    folder = test_data / "checkpoints" / model
    header, _ = read_header(folder / "model.safetensors")
    layers = sum(name.endswith((".SCB", ".quant_map")) for name in header)
    report = kbit.json(*BENCH, folder, "--dtype", dtype, "--rows", rows)
    total = report["total"]
    assert (report["ok"], report["rows"], report["dtype"]) == (True, rows, dtype)
    assert total["layers"] == sum(row["layers"] for row in report["results"]) == layers
    assert 0 < total["error"] <= tolerance
    seconds = sum(row["seconds"] * row["layers"] for row in report["results"])
    assert total["seconds"] == pytest.approx(seconds, rel=1e-3)
    assert_consistent(total, report)


@pytest.mark.parametrize(
    ("model", "formats", "layers"),
    [
        ("packed/gpt-oss-mxfp4", {"mxfp4"}, 2),
        ("packed/gptq-act-order", {"int4"}, 7),
        ("variants/ct-mixed", {"fp8", "int4", "int8w", "nvfp4"}, 7),
    ],
)
def test_packed_layers_are_verified(kbit, test_data, model, formats, layers):
    report = kbit.json(*BENCH, test_data / model, "--rows", 3)
    assert report["ok"] and report["total"]["layers"] == layers
    assert {row["format"] for row in report["results"]} == formats
    assert 0 < report["total"]["error"] <= 4e-3


def test_int8_activations_are_held_to_their_own_tolerance(kbit, test_data):
    folder = test_data / "checkpoints" / "nf4-nested"
    report = kbit.json(*BENCH, folder, "--dtype", "f32", env={"KBIT_ACTIVATIONS": "int8"})
    rounded = any("int8" in row["kernel"] for row in report["results"])
    assert report["ok"]
    assert report["total"]["error"] <= 2e-2
    assert (report["total"]["error"] > 1e-5) == rounded


def test_a_layer_that_gives_nan_is_named(kbit, test_data, tmp_path):
    folder = shutil.copytree(test_data / "checkpoints" / "fp4", tmp_path / "model")
    file = folder / "model.safetensors"
    header, start = read_header(file)
    name = next(name for name in header if name.endswith(".weight.absmax"))
    data = bytearray(file.read_bytes())
    struct.pack_into("<f", data, start + header[name]["data_offsets"][0], float("nan"))
    file.unlink()
    file.write_bytes(data)
    result = kbit(*BENCH, folder, status=1)
    assert name.removesuffix(".weight.absmax") in result.stderr
    right, _, layers = result.stdout.splitlines()[-1].split()[:3]
    assert int(right) == int(layers) - 1


def test_bad_input_is_refused(kbit, test_data, tmp_path):
    assert "kbit quantize" in kbit(*BENCH, test_data / "checkpoints" / "bf16", status=1).stderr
    assert "nowhere" in kbit(*BENCH, tmp_path / "nowhere", status=1).stderr
    assert "MODEL" in kbit(*BENCH, "--rows", 4, status=2).stderr
