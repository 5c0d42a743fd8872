"""Fixtures for the xpu plugin, beside those of tests/cli."""

import os
import runpy
from pathlib import Path

import pytest

_shared = runpy.run_path(str(Path(__file__).parents[2] / "cli" / "conftest.py"))
build_dir, kbit, test_data = _shared["build_dir"], _shared["kbit"], _shared["test_data"]


@pytest.fixture(scope="session")
def need():
    def need(condition, what):
        if not condition:
            (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"needs {what}")

    return need


@pytest.fixture(scope="session")
def standin(build_dir, need):
    """The variables that put the real loader, with its validation layer, on the stand-in driver."""
    driver = build_dir / "tests" / "backends" / "xpu" / "libze_standin.so"
    need(driver.is_file(), "the xpu plugin and its stand-in driver in the build")
    return {
        "ZE_ENABLE_ALT_DRIVERS": driver,
        "ZE_ENABLE_VALIDATION_LAYER": 1,
        "ZE_ENABLE_PARAMETER_VALIDATION": 1,
    }


@pytest.fixture(scope="session")
def executing(standin, need):
    """The same, with an OpenCL runtime to execute the kernels on."""
    prefix = Path(os.environ.get("KBIT_TEST_OPENCL", "/nonexistent"))
    vendors = prefix / "etc" / "OpenCL" / "vendors"
    need(vendors.is_dir(), "KBIT_TEST_OPENCL to name a conda prefix that has intel-opencl-rt")
    cache = prefix / "standin-cache"
    cache.mkdir(exist_ok=True)
    # That runtime needs the newer libstdc++ beside it.
    runtime = {"OCL_ICD_VENDORS": vendors, "LD_LIBRARY_PATH": prefix / "lib"}
    return standin | runtime | {"STANDIN_CACHE": cache, "OMP_WAIT_POLICY": "passive"}
