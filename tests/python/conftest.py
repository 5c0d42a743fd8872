"""Tests of the installed wheel; scripts/test-python builds it and runs them."""

import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

# Idle threads would otherwise spin on the cores that child processes need.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.pop("KBIT_ACTIVATIONS", None)

NEEDED = ("kbit", "numpy", "torch", "bitsandbytes")
MISSING = [name for name in NEEDED if importlib.util.find_spec(name) is None]


def cannot_run(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


class UnrunnableModule(pytest.Module):
    def collect(self):
        cannot_run("needs " + ", ".join(MISSING))


def pytest_pycollect_makemodule(module_path, parent):
    return UnrunnableModule.from_parent(parent, path=module_path) if MISSING else None


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    import torch

    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)
    return request.param


@pytest.fixture
def gpu():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)
    return "cuda"


@pytest.fixture(scope="session")
def models():
    """tests/python/tiny_models.py, which needs transformers and peft."""
    if not all(map(importlib.util.find_spec, ("transformers", "peft"))):
        cannot_run("needs transformers and peft")
    return importlib.import_module("tiny_models")


@pytest.fixture(scope="session")
def moe(models):
    """tests/python/tiny_moe.py."""
    return importlib.import_module("tiny_moe")


@pytest.fixture(scope="session")
def packed(moe):
    """tests/python/packed_models.py."""
    return importlib.import_module("packed_models")


@pytest.fixture(scope="session")
def stored(moe, tmp_path_factory):
    """The folder of a dense mixture-of-experts model of some family."""

    @functools.cache
    def folder(family):
        path = tmp_path_factory.mktemp(family)
        moe.dense(family).save_pretrained(path)
        return path

    return folder


@pytest.fixture
def feature(models, monkeypatch):
    """Applies a feature of kbit.transformers for one test, as enable() cannot be undone."""
    from peft.tuners.lora import bnb  # noqa: F401 (kbit patches it on import)
    from peft.tuners.lora.layer import Linear
    from peft.tuners.tuners_utils import BaseTuner
    from transformers.modeling_layers import GradientCheckpointingLayer

    patched = {
        "decoding": (models.transformers.GenerationMixin, "_sample"),
        "fused_lora": (importlib.import_module("kbit.bnb.lora"), "fused"),
        "fused_norms": (BaseTuner, "inject_adapter"),
        "packed_lora": (Linear, "forward"),
        "training": (GradientCheckpointingLayer, "__call__"),
    }

    def apply(*names):
        for name in names:
            monkeypatch.setattr(*patched[name], getattr(*patched[name]))
            importlib.import_module(f"kbit.transformers._{name}").apply()

    return apply


@pytest.fixture(scope="session")
def python():
    """Runs a fresh interpreter, with extra variables."""

    def run(*arguments, status=0, **variables):
        here = str(Path(__file__).parent)
        paths = [variables.pop("PYTHONPATH", None), here, os.environ.get("PYTHONPATH")]
        environment = {**os.environ, **variables}
        environment["PYTHONPATH"] = os.pathsep.join(str(path) for path in paths if path)
        command = [sys.executable, *map(str, arguments)]
        result = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=600
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result

    return run
