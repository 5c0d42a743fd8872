"""The shipped SPIR-V, through spirv-val and Intel's compiler for real chips."""

import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

FORM_OF_CHIP = {"dg2": "NARROW", "pvc": "WIDE", "lnl": "WIDE", "bmg": "WIDE"}
# Debian 12's ocloc knows only the first two.
CHIPS = os.environ.get("KBIT_TEST_OCLOC_CHIPS", "dg2,pvc").split(",")
MODULES = ["OPTIMIZER", "CODEC", "INT8", "MATMUL", "XMX"]


@pytest.fixture(scope="module")
def images(build_dir, need):
    """The file and the options that the plugin gives the driver, by module and form."""
    folder = build_dir / "backends" / "xpu"
    need((folder / "module_images.h").is_file(), "the xpu plugin in the build")
    text = (folder / "module_images.h").read_text()
    found = re.findall(r'#define (\w+)_(NARROW|WIDE) {(\w+)_words, .*"(.*)"}', text)
    assert {module for module, *_ in found} == set(MODULES)
    return {(module, form): (folder / f"{name}.spv", flags) for module, form, name, flags in found}


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def machine_code(file, flags, chip, folder):
    """The assembly of each kernel, by name. A kernel that was compiled again has several."""
    dump = {"IGC_ShaderDumpEnable": "1", "IGC_DumpToCustomDir": str(folder)}
    command = ["ocloc", "compile", "-spirv_input", "-file", file, "-device", chip]
    run(*command, "-options", flags, cwd=folder, env=os.environ | dump)
    listings = [path.read_text() for path in folder.glob("*.asm")]
    shutil.rmtree(folder)
    return [(re.search(r"^//\.kernel (\w+)", text, re.MULTILINE)[1], text) for text in listings]


@pytest.fixture(scope="module")
def compiled(images, need, tmp_path_factory):
    need(shutil.which("ocloc"), "ocloc, from intel-opencl-icd or intel-ocloc")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return {
            (module, chip): pool.submit(
                machine_code,
                *images[module, FORM_OF_CHIP[chip]],
                chip,
                tmp_path_factory.mktemp(chip),
            )
            for module in MODULES
            for chip in CHIPS
        }


def test_every_module_is_valid_and_free_of_f64(images, need):
    need(shutil.which("spirv-val"), "spirv-tools")
    for file in {file for file, _ in images.values()}:
        run("spirv-val", "--target-env", "spv1.2", file)
        text = run("spirv-dis", file)
        assert "Float64" not in text
        assert text.count("ContractionOff") == text.count("OpEntryPoint")


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("module", MODULES)
def test_every_kernel_compiles_into_registers(images, compiled, module, chip):
    file, _ = images[module, FORM_OF_CHIP[chip]]
    kernels = compiled[module, chip].result()
    entry_points = re.findall(r'OpEntryPoint Kernel \S+ "(\w+)"', run("spirv-dis", file))
    assert {name for name, _ in kernels} >= set(entry_points)
    for name, text in kernels:
        assert not re.findall(r"^//\.(?:spill|private memory) size.*", text, re.MULTILINE), name
        if module == "XMX":
            assert re.search(r"^[^/]*\bdpas\.8x8", text, re.MULTILINE), name
