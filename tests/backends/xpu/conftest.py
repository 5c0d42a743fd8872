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
