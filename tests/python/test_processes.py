"""What only a fresh process shows: start-up, the doctor, and bitsandbytes without its libraries."""

import json
import logging
import re
import shutil
from importlib import metadata
from pathlib import Path

import _kbit_startup
import bitsandbytes
import exchange
import kbit.bnb
import pytest
import torch
from helpers import error
from kbit.__main__ import build_warnings
from kbit._frameworks import pytorch

LOAD_ERROR = "library load error"


@pytest.fixture(scope="module")
def without_libraries(tmp_path_factory):
    """A folder that holds bitsandbytes with its native libraries deleted."""
    folder = tmp_path_factory.mktemp("bare")
    source, ignore = Path(bitsandbytes.__file__).parent, shutil.ignore_patterns("*.so")
    shutil.copytree(source, folder / "bitsandbytes", ignore=ignore)
    return folder


def test_the_wheel_requires_nothing():
    assert not metadata.requires("kbit") and metadata.version("kbit") == kbit.__version__


def test_the_cpu_plugin_loads_on_the_openmp_of_older_pytorch():
    (plugin,) = (file for file in metadata.files("kbit") if file.name == "kbit-cpu.so")
    assert set(re.findall(rb"\0G?OMP_(\d)\.\d", plugin.read_binary())) <= {b"1", b"2", b"3", b"4"}


def test_start_up_imports_nothing(python):
    loaded = python("-c", "import sys; print(*sys.modules)").stdout.split()
    assert [name for name in loaded if "kbit" in name] == ["_kbit_startup"]


def test_the_command(python):
    assert json.loads(python("-m", "kbit", "devices", "--json").stdout)
    python("-m", "kbit", "quantize", status=2)


def test_every_operator_runs_on_kbit(python, device, without_libraries):
    log = python(
        "-m", "every_operator", device, KBIT_LOG="trace", PYTHONPATH=without_libraries
    ).stderr
    calls = re.findall(r"calling (\S+)\n(.*?)done\n", log, re.DOTALL)
    assert len(calls) == len(kbit.bnb.status.operators)
    assert [name for name, lines in calls if f"device={device}" not in lines] == []
    assert LOAD_ERROR not in log and "Warning" not in log


def test_bitsandbytes_passes_its_own_diagnosis(python, without_libraries):
    result = python("-m", "bitsandbytes", PYTHONPATH=without_libraries)
    assert "failed to load" not in result.stdout and LOAD_ERROR not in result.stderr


def test_turned_off_the_load_error_shows(python, without_libraries):
    """bitsandbytes tells of it only with a GPU, or on a ROCm build."""
    pretend = "" if torch.cuda.is_available() else "torch.version.hip = '7.1'"
    script = f"import torch\n{pretend}\nimport bitsandbytes"
    assert LOAD_ERROR in python("-c", script, KBIT_BNB="0", PYTHONPATH=without_libraries).stderr


@pytest.mark.parametrize("refusal", [None, "no plugin"])
def test_the_load_error_shows_unless_the_gpu_is_served(monkeypatch, caplog, refusal):
    monkeypatch.setattr(kbit.bnb, "_device_counts", lambda: {"cpu": 1, "cuda": 1})
    monkeypatch.setattr(kbit.bnb, "_refusal", lambda name, _: refusal if name == "cuda" else None)
    logger = logging.getLogger(_kbit_startup.LOADER)
    logger.error(f"bitsandbytes {LOAD_ERROR}: no binary")
    logger.error("something else")
    assert (LOAD_ERROR in caplog.text) == bool(refusal) and "something else" in caplog.text


@pytest.mark.parametrize(
    "name, replacement, warning",
    [
        ("_device_counts", lambda: {"xpu": 1}, "bitsandbytes keeps the xpu device"),
        ("_device_counts", lambda: {"cuda": 999}, "bitsandbytes keeps the cuda device"),
        ("installed_version", lambda: (0, 45), "too old"),
        ("installed_version", lambda: 1 / 0, "could not serve"),
    ],
)
def test_what_cannot_be_served_gets_one_warning(monkeypatch, caplog, name, replacement, warning):
    monkeypatch.setattr(kbit.bnb, "status", kbit.bnb.Status())
    monkeypatch.setattr(kbit.bnb, name, replacement)
    kbit.bnb.register()
    assert len(caplog.messages) == 1 and warning in caplog.text and not kbit.bnb.status.devices


LATER_RELEASES = """
import importlib.metadata, json, torch._dynamo, transformers.generation.utils

version = importlib.metadata.version
importlib.metadata.version = lambda name: "0.51.0" if name == "bitsandbytes" else version(name)
del torch._C._is_any_autocast_enabled
import peft.tuners.lora.bnb
from kbit.bnb import status

print(json.dumps([status.patches, status.skipped, len(status.operators)]))
from helpers import error, exact, linear4

layer, x = linear4("cpu"), torch.ones(2, 96)
assert error(layer(x), exact(layer, x)) < 1e-5
"""


def test_later_releases_keep_all_that_fits(python, models):
    """Here peft is what imports bitsandbytes, and its patch is in force before any forward pass."""
    patches, skipped, operators = json.loads(python("-c", LATER_RELEASES).stdout)
    assert operators == len(kbit.bnb.status.operators)
    assert list(skipped) == ["linear_4bit"] and "_is_any_autocast_enabled" in skipped["linear_4bit"]
    assert {*patches, *skipped} == {*kbit.bnb.status.patches, "peft_lora"}


def test_a_rocm_build_is_known_by_its_runtime(monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(
        pytorch, "loaded_libraries", lambda: "/a/libamdhip64.so.7\n/a/libc10_hip.so"
    )
    assert pytorch.gpu_backend() == "hip"
    monkeypatch.setattr(pytorch, "loaded_libraries", lambda: "/a/libamdhip64.so\n/a/libc10_cuda.so")
    assert pytorch.gpu_backend() == "cuda"


def test_the_doctor(python):
    result = python("-m", "kbit", "--json", DUMMY_TOKEN="secret/b", DUMMY_LONG="x" * 5000)
    assert "secret/b" not in result.stdout + result.stderr
    report = json.loads(result.stdout)
    found = report["python"]
    assert report["ok"] and found["step"]["ok"] and found["step"]["through"] == "bitsandbytes"
    assert "cpu" in found["bitsandbytes"]["served"]
    assert found["torch"]["version"] == torch.__version__


def test_the_doctor_survives_a_pytorch_that_crashes(python, tmp_path):
    (tmp_path / "torch.py").write_text("import os; os.abort()")
    assert "ended with status -6" in python("-m", "kbit", status=1, PYTHONPATH=tmp_path).stdout


def test_the_doctor_notices_the_wrong_build():
    amd, nvidia = {"vendor": "amd"}, {"vendor": "nvidia"}
    (warning,) = build_warnings({"build": "cuda"}, [amd])
    assert "CUDA build" in warning and "AMD GPU" in warning and "ROCm" in warning
    assert not build_warnings({"build": "rocm"}, [amd]) + build_warnings(
        {"build": "cuda"}, [amd, nvidia]
    )


def test_threads_are_shared_with_pytorch(python):
    script = """
import os, torch, kbit
torch.set_num_threads(3)
x = torch.ones(1 << 22).exp()
threads = len(os.listdir("/proc/self/task"))
kbit.quantize4(x)
assert len(os.listdir("/proc/self/task")) == threads
"""
    python("-c", script, CUDA_VISIBLE_DEVICES="")


def test_saved_states_go_both_ways(python, device, tmp_path):
    torch.save(exchange.create(device), tmp_path / "from-kbit")
    python("-m", "exchange", tmp_path, device, KBIT_BNB="0", TORCHDYNAMO_DISABLE="1")
    for name, theirs in torch.load(tmp_path / "results", weights_only=True).items():
        product4, product8, change = map(error, exchange.use(tmp_path / name), theirs)
        # In training on a CPU, bitsandbytes does not round the int8 layer's input.
        assert product4 < 1e-5 and product8 < 2e-2 and change < 1e-4, name
