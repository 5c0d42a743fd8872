"""The builds in $KBIT_BUILD_DIR (x86-64) and $KBIT_ARM_BUILD_DIR, on processors that qemu emulates.

scripts/test-emulated makes the second build, with the libraries in $KBIT_ARM_SYSROOT, and runs
this file.
"""

import json
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest

DATA = Path(__file__).resolve().parents[1] / "data"
BUILDS = {"x86_64": os.environ["KBIT_BUILD_DIR"], "aarch64": os.environ["KBIT_ARM_BUILD_DIR"]}
ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("KBIT_")}
ARM_LIBRARIES = f"LD_LIBRARY_PATH={os.environ['KBIT_ARM_SYSROOT']}/usr/lib/aarch64-linux-gnu"
QEMU = {
    "x86_64": ["qemu-x86_64"],
    "aarch64": ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", "-E", ARM_LIBRARIES],
}
OPS = 18
PRODUCTS = ("matmul4", "int8_linear")


class Processor(NamedTuple):
    model: str | None  # None for the real one
    arch: str
    tiers: tuple = ()
    kernels: frozenset = frozenset()  # that the quick check of its highest tier must reach
    ops: tuple = ()  # to limit that check to, since emulation is slow

    def run(self, program, *arguments, status=0, **variables):
        command = [Path(BUILDS[self.arch], program), *arguments]
        if self.model:
            command = [*QEMU[self.arch], "-cpu", self.model, *command]
        result = subprocess.run(
            command, env=ENVIRONMENT | variables, capture_output=True, text=True, timeout=900
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout

    def kbit(self, *arguments, **options):
        return json.loads(self.run("cli/kbit", *arguments, "--json", **options))


def products(*tiers):
    return frozenset(f"{tier}-{kind}" for tier in tiers for kind in ("dots", "tiles"))


HOST = Processor(None, "x86_64")
ARM_TIERS = ("portable", "neon", "dotprod", "bfdot")
A53 = Processor("cortex-a53", "aarch64", ARM_TIERS[:2], products("neon"))
EMULATED = [
    A53,
    Processor("neoverse-n1", "aarch64", ARM_TIERS[:3], products("dotprod"), ("int8_linear",)),
    Processor("max", "aarch64", ARM_TIERS, products("bfdot"), ("matmul4", "matmul4_backward")),
    Processor("Nehalem", "x86_64", ("portable",), frozenset({"portable-tiles"}), PRODUCTS),
    Processor("Haswell", "x86_64", ("portable", "avx2"), products("avx2"), PRODUCTS),
]
on_each = pytest.mark.parametrize("processor", EMULATED, ids=lambda processor: processor.model)


def quick_check(processor):
    limits = [f"--op={op}" for op in processor.ops]
    return processor.kbit(
        "check", "--quick", "--backend=cpu", "--tier", processor.tiers[-1], *limits
    )


@pytest.fixture(scope="module", autouse=True)
def quick_checks():
    """These take longest, so they run beside the other tests."""
    with ThreadPoolExecutor(1) as pool:
        yield {processor: pool.submit(quick_check, processor) for processor in EMULATED}


@on_each
def test_the_doctor_lists_the_tiers_that_run(processor):
    report = processor.kbit("doctor", "--backend=cpu")
    (device,) = next(plugin for plugin in report["plugins"] if plugin["name"] == "cpu")["devices"]
    assert (report["ok"], report["selected"]) == (True, "cpu:0")
    assert (device["arch"], tuple(device["tiers"])) == (processor.arch, processor.tiers)


@pytest.mark.parametrize(
    ("processor", "other", "reason"),
    [(A53, HOST, "x86-64 (ELF machine 62), not aarch64"), (HOST, A53, "aarch64 (ELF machine 183)")],
    ids=["on-aarch64", "on-x86_64"],
)
def test_a_plugin_for_the_other_architecture_is_named_and_skipped(
    processor, other, reason, tmp_path
):
    shutil.copy(Path(BUILDS[other.arch], "backends/cpu/kbit-cpu.so"), tmp_path)
    report = processor.kbit("doctor", "--backend=cpu", KBIT_PLUGIN_PATH=tmp_path)
    foreign = next(plugin for plugin in report["plugins"] if str(tmp_path) in plugin["path"])
    assert f"is for another architecture: {reason}" in foreign["reason"]
    assert report["selected"] == "cpu:0"


@on_each
@pytest.mark.parametrize("suite", ["vectors", "values"])
def test_the_stored_results_are_reproduced(processor, suite):
    said = processor.run(f"tests/check/test-{suite}", DATA, KBIT_BACKEND="cpu")
    assert "[       OK ]" in said
    assert len(set(re.findall(r"SKIPPED \] (\w+)$", said, re.MULTILINE))) == said.count(
        "needs a GPU"
    )


@on_each
def test_exact_ops_give_the_bits_of_the_real_processor(processor):
    expected = HOST.run("tests/emulated/exact-bits").splitlines()
    assert len({line.split()[-1] for line in expected}) == len(expected) > 0
    assert processor.run("tests/emulated/exact-bits").splitlines() == expected


def converted_files(processor, options, folder):
    folder.mkdir()
    processor.kbit(
        "quantize", DATA / "checkpoints/bf16", folder / "small", "--backend=cpu", *options
    )
    processor.kbit("dequantize", folder / "small", folder / "dense", "--backend=cpu")
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.glob("*/*")}


@on_each
@pytest.mark.parametrize("options", ["--type=nf4", "--type=fp4 --no-nested", "--type=int8"])
def test_a_model_gets_the_bytes_that_the_real_processor_writes(processor, options, tmp_path):
    expected = converted_files(HOST, options.split(), tmp_path / "real")
    assert {"small/model.safetensors", "dense/model.safetensors"} < expected.keys()
    assert converted_files(processor, options.split(), tmp_path / "emulated") == expected


@on_each
def test_the_highest_tier_passes_the_quick_check(processor, quick_checks):
    report = quick_checks[processor].result()
    assert (report["failed"], report["skipped"]) == (0, [])
    assert len({row["op"] for row in report["kernels"] if row["passed"]}) == (
        len(processor.ops) or OPS
    )
    assert processor.kernels <= {row["kernel"] for row in report["kernels"]}
