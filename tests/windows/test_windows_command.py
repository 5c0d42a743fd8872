"""Each subcommand, and the calls that the checkpoint library makes to Windows."""

import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).resolve().parents[1] / "cli"))
from model_files import f32, framed, header_of, load, save, save_large, save_model, snapshot  # noqa: E402


@pytest.fixture
def model(test_data, folder):
    return shutil.copytree(test_data / "checkpoints/bf16", folder / "модель")


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_cpu_passes_the_check(kbit):
    report = kbit.json("check", "--quick", "--backend", "cpu")
    assert report["failed"] == 0 and report["passed"] > 0


@pytest.mark.parametrize("program", ["test-values.exe", "test-vectors.exe"])
def test_known_values(windows, build, unpacked, test_data, program):
    path = shutil.copy(build / "tests/windows" / program, unpacked / "bin")
    result = windows.run(path, test_data, env={"KBIT_BACKEND": "cpu"})
    assert "[  PASSED  ]" in result.stderr


def test_an_option_with_a_value_too_many_or_too_few(kbit):
    assert "takes no value" in kbit("doctor", "--json=yes", status=2).stderr
    assert "needs a value" in kbit("doctor", "--backend", status=2).stderr


def test_devices(kbit):
    (cpu,) = kbit.json("devices")["devices"]
    assert cpu["name"] in Path("/proc/cpuinfo").read_text()
    assert 0 < cpu["memory_free"] <= cpu["memory_total"]


def test_a_model_is_quantized_inspected_and_restored(kbit, windows, model, folder, test_data):
    (model / "токены").mkdir()
    (model / "токены/说明.txt").write_bytes(b"a\r\nb\n\x1a")
    kbit("quantize", windows.path(model) + "\\", "..\\結果\\", cwd=model)
    result = folder / "結果"
    assert names_in(folder) == ["модель", "結果"]
    assert snapshot(result / "токены") == snapshot(model / "токены")
    assert b"\r" not in (result / "config.json").read_bytes()
    expected = load(test_data / "checkpoints/nf4-nested")
    codes = {name: tensor for name, tensor in load(result).items() if name.endswith(".weight")}
    assert any(tensor.type == "U8" for tensor in codes.values())
    assert codes == {name: expected[name] for name in codes}
    assert "nf4" in kbit("inspect", result).stdout
    kbit("dequantize", result, f"Z:{folder}/back")
    assert load(folder / "back").keys() == load(model).keys()


def test_force_replaces_a_folder_with_a_read_only_file(kbit, model, folder):
    old = folder / "out"
    (old / "deep").mkdir(parents=True)
    (old / "deep/kept").touch(0o444)
    (old / "model.safetensors").touch()
    assert "--force replaces it" in kbit("quantize", model, old, status=1).stderr
    kbit("quantize", model, old, "--force")
    assert (names_in(folder), names_in(old)) == (["out", "модель"], names_in(model))


def test_the_source_is_known_under_another_spelling(kbit, windows, model, folder):
    before = snapshot(folder)
    for target in (model, folder):
        result = kbit("quantize", model, windows.path(target).upper(), "--force", status=1)
        assert "is the source, or holds it" in result.stderr
    assert snapshot(folder) == before


def test_a_path_past_260_characters(kbit, model, folder):
    deep = folder.joinpath(*["long" * 20] * 4)
    deep.mkdir(parents=True)
    kbit("quantize", model, deep / "out")
    assert "nf4" in kbit("inspect", deep / "out").stdout


def test_an_error_names_the_file(kbit, windows, folder):
    result = kbit("inspect", folder / "нет.safetensors", status=1)
    assert windows.path(folder / "нет.safetensors") in result.stderr


def test_bench_on_a_module_past_4_gb(kbit, test_data, folder):
    """A tensor that is a hole in the file comes first. The bench verifies what it has read."""
    stored, hole = load(test_data / "checkpoints/nf4-nested"), 5 << 30
    tensors = {name: tensor for name, tensor in stored.items() if ".0.mlp.up_proj." in name}
    entries = [(name, t.type, t.shape, len(t.data)) for name, t in tensors.items()]
    with (folder / "large.safetensors").open("wb") as file:
        file.write(framed(header_of([("hole", "U8", [hole], hole), *entries])))
        file.seek(hole, os.SEEK_CUR)
        file.write(b"".join(tensor.data for tensor in tensors.values()))
    report = kbit.json("bench", folder / "large.safetensors")
    assert report["ok"] and report["results"]


def test_patterns_in_an_adapter(kbit, folder):
    name = "model.layers.3.proj"
    source = save_model(folder / "base", {f"{name}.weight": f32([1, 1], [0])})
    adapter = folder / "adapter"
    adapter.mkdir()
    factors = {f"base_model.model.{name}.lora_{part}.weight": f32([1, 1], [1]) for part in "AB"}
    save(adapter / "adapter_model.safetensors", factors)
    patterns = {r"layers\.[4-9]\..*": 5, r"^model.\w+.\d{1,2}.(?:proj|fc)$": 12}
    config = {"peft_type": "LORA", "r": 1, "lora_alpha": 8, "alpha_pattern": patterns}
    (adapter / "adapter_config.json").write_text(json.dumps(config))
    kbit("dequantize", source, folder / "out", "--merge-lora", adapter)
    assert load(folder / "out")[f"{name}.weight"].values() == [12]


def test_one_writer_at_a_time_and_a_rerun_after_a_kill(kbit, windows, model, folder):
    source = save_large(folder / "large.safetensors", 64, 4096, 4096)
    small, target = model / "model.safetensors", folder / "out.safetensors"
    with windows.start(kbit.path, "quantize", source, target) as first:
        try:
            while not (folder / ".out.safetensors.kbit-partial/new").exists():
                assert first.poll() is None
                time.sleep(0.01)
            first.send_signal(signal.SIGSTOP)
            assert "another process is writing" in kbit("quantize", small, target, status=1).stderr
        finally:
            first.kill()
    assert not target.exists()
    kbit("quantize", small, target)
    assert names_in(folder) == ["large.safetensors", "out.safetensors", "модель"]
