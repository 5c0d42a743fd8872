"""Tests against transformers, peft and bitsandbytes. They share the fixtures of tests/cli."""

import importlib.util
import os
import runpy
from pathlib import Path

import pytest

PEERS = ("torch", "transformers", "accelerate", "peft", "bitsandbytes", "safetensors")
MISSING = [name for name in PEERS if importlib.util.find_spec(name) is None]

# These tests compare with bitsandbytes itself, so kbit must not serve its operations.
os.environ["KBIT_BNB"] = "0"
# torch's idle threads would otherwise spin on the cores that the command needs.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

_shared = runpy.run_path(str(Path(__file__).parents[1] / "cli" / "conftest.py"))
build_dir, kbit, test_data = _shared["build_dir"], _shared["kbit"], _shared["test_data"]


def cannot_run(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


class UnrunnableModule(pytest.Module):
    def collect(self):
        cannot_run("needs " + ", ".join(MISSING))


def pytest_pycollect_makemodule(module_path, parent):
    return UnrunnableModule.from_parent(parent, path=module_path) if MISSING else None


@pytest.fixture(scope="session")
def download():
    """Gives the folder of a model from the Hugging Face hub."""
    from huggingface_hub import snapshot_download

    def fetch(name):
        try:
            wanted = ["*.json", "*.txt", "*.model", "model.safetensors"]
            return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns=["*/*"]))
        except OSError as error:
            cannot_run(f"cannot download {name}: {error}")

    return fetch
