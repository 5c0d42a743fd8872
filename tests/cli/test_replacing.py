"""What --force may replace, what it keeps of the old DST, and what stays out of the new one."""

import json
import os
import shutil
import stat

import pytest
from model_files import config_of, load, noise, save, save_model, small_tensors, snapshot

MODEL = ["config.json", "model.safetensors"]


@pytest.fixture
def source(tmp_path):
    return save_model(tmp_path / "source", small_tensors())


def fill(folder, names):
    folder.mkdir(exist_ok=True)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("old")
    return folder


def files_in(folder):
    return sorted(name for name, data in snapshot(folder).items() if data is not False)


@pytest.mark.parametrize(
    ("names", "shown"),
    [
        (["notes.txt", "a/config.json", "a/model.safetensors"], "a, notes.txt"),
        (["config.json", "main.py"], "config.json, main.py"),
        (["a.safetensors", "b.safetensors"], "a.safetensors, b.safetensors"),
        ([f"{i}.csv" for i in range(9)], "4.csv and 4 more"),
        ([*MODEL, "other/model.safetensors"], "other/model.safetensors"),
        ([*MODEL, "checkpoint-5/optimizer.pt"], "checkpoint-5/optimizer.pt"),
        ([*MODEL, "adapter_model.safetensors"], "adapter_model.safetensors"),
        ([*MODEL, "model.gguf"], "model.gguf"),
        ([*MODEL, "thesis.tex"], "thesis.tex"),
        ([*MODEL, ".git/HEAD"], ".git"),
        (["model_index.json", "notes.txt"], "no weights"),
    ],
)
def test_other_things_are_never_replaced(kbit, tmp_path, source, names, shown):
    out = fill(tmp_path / "out", names)
    before = snapshot(tmp_path)
    for force in ([], ["--force"]):
        error = kbit("quantize", source, out, *force, status=1).stderr
        assert shown in error and "--force" not in error
    assert snapshot(tmp_path) == before


def test_another_kind_of_file_is_never_replaced(kbit, tmp_path, source):
    notes = fill(tmp_path, ["notes"]) / "notes"
    error = kbit("quantize", source / MODEL[1], notes, "--force", status=1).stderr
    assert "no safetensors file" in error and notes.read_text() == "old"


@pytest.mark.parametrize(
    "names",
    [
        [],
        [*MODEL, "README.md", "LICENSE", "tokenizer.model", "training_args.bin", "figure.png"],
        ["config.json", "pytorch_model-00001-of-00002.bin", "pytorch_model.bin.index.json"],
        [*MODEL, "1_Pooling/config.json", "2_Dense/model.safetensors"],
        ["model_index.json", "vae/diffusion_pytorch_model.safetensors", "text/model.safetensors"],
    ],
)
def test_one_model_is_replaced(kbit, tmp_path, source, names):
    fill(source, ["figure.png"])
    kbit("quantize", source, fill(tmp_path / "out", names), "--force")
    assert files_in(tmp_path / "out") == files_in(source)


@pytest.mark.parametrize("slash", ["", "/"])
@pytest.mark.parametrize("mode", [0o700, 0o2750, 0o555])
def test_the_link_and_the_mode_stay(kbit, tmp_path, source, mode, slash):
    target = fill(fill(tmp_path / "disk", []) / "target", MODEL)
    target.chmod(mode)
    (tmp_path / "out").symlink_to("disk/target")
    kbit("quantize", source, f"{tmp_path}/out{slash}", "--force")
    assert os.readlink(tmp_path / "out") == "disk/target"
    assert stat.S_IMODE(target.stat().st_mode) == mode
    assert "quantization_config" in config_of(target)
    assert os.listdir(tmp_path / "disk") == ["target"]


def test_a_files_link_and_mode_stay(kbit, tmp_path, source):
    target = save(tmp_path / "target", {"old": noise(1)})
    target.chmod(0o600)
    (tmp_path / "out").symlink_to(target)
    kbit("quantize", source / MODEL[1], tmp_path / "out", "--force")
    assert (tmp_path / "out").is_symlink() and stat.S_IMODE(target.stat().st_mode) == 0o600
    assert "old" not in load(target)


def test_read_only_folders_leave_no_remnant(kbit, tmp_path, source):
    out = fill(tmp_path / "out", [*MODEL, "docs/deep/card.md"])
    remnant = fill(tmp_path / ".out.kbit-partial", ["new/notes/card.md"])
    for folder in (out / "docs/deep", out / "docs", out, remnant / "new/notes"):
        folder.chmod(0o555)
    # Permissions bind root only once it gives up its right to override them.
    bound = ["--bounding-set=-dac_override,-dac_read_search,-fowner", "--inh-caps=-all", kbit.path]
    command, lead = (type(kbit)("setpriv"), bound) if os.geteuid() == 0 else (kbit, [])
    for _ in range(2):
        command(*lead, "quantize", source, out, "--force")
        assert sorted(os.listdir(tmp_path)) == ["out", "source"]


def test_no_stray_model_is_copied(kbit, tmp_path, source):
    fill(source, ["adapter_config.json", "adapter_model.safetensors", "1_Pooling/config.json"])
    kbit("quantize", source, source / "4_bit")
    kbit("quantize", source, source / "4_bit", "--force")
    report = kbit.json("quantize", source, tmp_path / "out")
    assert report["left_out"] == ["4_bit", "adapter_config.json", "adapter_model.safetensors"]
    for out in (tmp_path / "out", source / "4_bit"):
        assert files_in(out) == ["1_Pooling/config.json", *MODEL]


def test_an_adapter_is_no_source(kbit, tmp_path, source):
    (source / MODEL[1]).rename(source / "adapter_model.safetensors")
    assert "--merge-lora" in kbit("quantize", source, tmp_path / "out", status=1).stderr


@pytest.mark.parametrize(
    ("named", "stored", "written"),
    [
        ("mine.safetensors", True, "mine.safetensors"),
        ("sub/mine.safetensors", True, "mine.safetensors"),
        ("sub/model.safetensors", True, None),
        ("gone.safetensors", False, None),
        ("../outside.safetensors", False, None),
    ],
)
def test_the_weights_that_the_config_names(kbit, tmp_path, source, named, stored, written):
    mine = save(tmp_path / "outside.safetensors", {"mine.weight": noise(2, 64)})
    if stored:
        (source / named).parent.mkdir(exist_ok=True)
        shutil.copy(mine, source / named)
    (source / "config.json").write_text(json.dumps({"transformers_weights": named}))
    out = tmp_path / "out"
    kbit("quantize", source, out)
    assert config_of(out).get("transformers_weights") == written
    assert files_in(out) == ["config.json", written or MODEL[1]]
    assert ("mine.weight" in load(out)) == stored


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("out.gguf", "convert_hf_to_gguf.py"),
        ("out.Q4.GGUF", "convert_hf_to_gguf.py"),
        ("out.onnx", "not a .onnx file"),
        ("out.safetensors", "Name a folder"),
    ],
)
def test_a_name_that_promises_another_format(kbit, test_data, tmp_path, name, message):
    result = kbit("dequantize", test_data / "checkpoints/fp4", tmp_path / name, status=1)
    assert message in result.stderr and not os.listdir(tmp_path)
