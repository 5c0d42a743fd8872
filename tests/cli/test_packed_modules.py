"""What kbit inspect and the example make of other libraries' packed modules."""

import subprocess

import pytest
from model_files import load, noise, save_model

DOWN = "model.layers.0.mlp.down_proj"


@pytest.mark.parametrize(
    ("folder", "summary", "cell"),
    [
        ("packed/awq", "awq, int4", "int4/128 asym"),
        ("packed/ct-fp8", "compressed-tensors, fp8", "fp8/row"),
        ("packed/ct-mxfp4", "compressed-tensors, mxfp4", "mxfp4/32"),
        ("packed/fp8-block", "fp8", "fp8/128x128"),
        ("packed/modelopt-nvfp4", "modelopt, nvfp4", "nvfp4/16"),
        ("variants/ct-mixed", "compressed-tensors, mixed", "int4/32 asym"),
        ("variants/ct-w8a8", "compressed-tensors, int8w", "int8w/row"),
        ("variants/fp8-tensor", "fp8", "fp8/tensor"),
        ("variants/gptq-short-group", "gptq, int4", "int4/64 asym act-order"),
        ("checkpoints/nf4-nested", "bitsandbytes, nf4", "nf4/64 nested"),
    ],
)
def test_the_table_names_the_formats(kbit, test_data, folder, summary, cell):
    lines = kbit("inspect", test_data / folder).stdout.splitlines()
    start, end = lines[0].index("format"), lines[0].index("shape")
    assert next(line for line in lines if line.startswith(DOWN))[start:end].strip() == cell
    assert f"format:     {summary}" in lines


def test_json_describes_a_module_and_counts_its_weights(kbit, test_data):
    folder = test_data / "variants" / "gptq-short-group"
    report = kbit.json("inspect", folder)
    assert (report["quant_method"], report["format"], report["refusal"]) == ("gptq", "int4", None)
    assert report["quantized_parameters"] == 3 * 64 * 96 + 3 * 64 * 64
    size = sum(len(tensor.data) for name, tensor in load(folder).items() if name.startswith(DOWN))
    assert report["modules"][0] == {
        "name": DOWN, "format": "int4", "dtype": "f16", "shape": [64, 96], "block_size": 64,
        "block_rows": 1, "scale_type": "F16", "nested": False, "zero_points": True,
        "act_order": True, "bytes": size, "bits_per_weight": pytest.approx(8 * size / 64 / 96),
    }  # fmt: skip
    assert all(tensor["type"] == "F16" for tensor in report["tensors"])


@pytest.mark.parametrize("name", ["gptq-act-order", "ct-int4-moe", "ct-nvfp4", "gpt-oss-mxfp4"])
def test_packed_modules_are_compared_on_either_side(kbit, test_data, tmp_path, name):
    source, dense, again = test_data / "packed" / name, tmp_path / "dense", tmp_path / "nf4"
    kbit("dequantize", source, dense, "--dtype", "f32")
    for original in (dense, source):
        errors = [
            m["max_error"] for m in kbit.json("inspect", source, "--against", original)["modules"]
        ]
        assert errors and not any(errors)
    kbit("quantize", dense, again)
    error = kbit.json("inspect", again, "--against", source)["relative_error"]
    assert error == kbit.json("inspect", again, "--against", dense)["relative_error"] > 0.01


@pytest.mark.parametrize("backend", ["cpu", "fake"])
@pytest.mark.parametrize("name", ["gptq-short-group", "ct-fp8-block"])
def test_the_example_takes_packed_layers(row_sums, build_dir, test_data, tmp_path, name, backend):
    (tmp_path / "kbit-fake.so").symlink_to(build_dir / "tests/core/plugins/fake.so")
    env = {"KBIT_PLUGIN_PATH": tmp_path, "KBIT_BACKEND": backend}
    title, sums = row_sums(test_data / "variants" / name, DOWN, env=env)
    weights = load(test_data / "variants/expected.safetensors")[f"{name}/{DOWN}.weight"].values()
    assert title.endswith(f" on {backend}:0")
    assert sums == pytest.approx([sum(weights[i * 96 : i * 96 + 96]) for i in range(8)], abs=1e-5)


def test_the_example_takes_conv1d_and_a_tied_head(row_sums, tmp_path):
    conv, bias, embeddings = noise(5, 7), noise(7, seed=1), noise(3, 5, seed=2)
    tensors = {"h.0.mlp.c_fc.weight": conv, "h.0.mlp.c_fc.bias": bias, "wte.weight": embeddings}
    config = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    model = save_model(tmp_path / "gpt2", tensors, config)
    title, sums = row_sums(model, "h.0.mlp.c_fc")
    assert title.startswith("7 x 5 dense")
    expected = [sum(conv.values()[i::7]) + value for i, value in enumerate(bias.values())]
    assert sums == pytest.approx(expected, abs=1e-5)
    expected = [sum(embeddings.values()[i * 5 : i * 5 + 5]) for i in range(3)]
    assert row_sums(model, "lm_head")[1] == pytest.approx(expected, abs=1e-5)


def test_nothing_is_loaded_from_a_method_that_kbit_does_not_read(kbit, build_dir, tmp_path):
    config = {"model_type": "llama", "quantization_config": {"quant_method": "hqq"}}
    model = save_model(tmp_path / "hqq", {f"{DOWN}.weight": noise(4, 4)}, config)
    assert "not read:" in kbit("inspect", model).stdout
    assert "'hqq'" in kbit("bench", model, status=1).stderr
    for names in ([], [DOWN]):
        command = [build_dir / "examples/multiply", model, *names]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        assert result.returncode == 1 and "'hqq'" in result.stderr
