"""The adaptor on PyTorch's XPU stream, with stand-ins for PyTorch's side, libsycl and the driver."""

import importlib.util
import json
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
FIRST_ADAPTER = "Intel(R) oneAPI Unified Runtime over Level-Zero"
SECOND_ADAPTER = FIRST_ADAPTER + " V2"
SINGLE_LIST = {"UR_L0_USE_IMMEDIATE_COMMANDLISTS": 1, "UR_L0_USE_COPY_ENGINE": 0}


@pytest.fixture(scope="module")
def adaptor(kbit, build_dir, executing, need, tmp_path_factory):
    """Runs torch_on_standin.py on the package, bound to the build's library and plugins."""
    need(all(map(importlib.util.find_spec, ("torch", "bitsandbytes"))), "torch and bitsandbytes")
    package = shutil.copytree(ROOT / "python/kbit", tmp_path_factory.mktemp("python") / "kbit")
    core = build_dir / "core"
    includes = [f"-I{path}" for path in (ROOT, ROOT / "include", sysconfig.get_path("include"))]
    command = ["cc", "-shared", "-fPIC", *includes, *ROOT.glob("python/native/*.c")]
    linking = [f"-L{core}", f"-Wl,-rpath,{core}", "-lkbit", "-o", package / "_native.so"]
    subprocess.run([*command, *linking], check=True)

    def run(submission, platform, variables):
        sycl = build_dir / "tests/backends/xpu/libsycl.so"
        variables |= executing | {"PYTHONPATH": package.parent, "STANDIN_DEVICES": "dg2,pvc"}
        result = subprocess.run(
            [sys.executable, HERE / "torch_on_standin.py", sycl, submission, platform],
            env=kbit.environment(variables),
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


def test_ops_run_in_order_on_pytorchs_memory(adaptor):
    report = adaptor("list", SECOND_ADAPTER, {})
    assert "an XPU graph cannot record" in report.pop("capture")
    assert report == {
        "served": ["xpu"],
        "warnings": [],
        "device": "xpu:1",
        "same_codes": True,
        "same_stream": True,
        "paged": True,
    }


@pytest.mark.parametrize(
    ("submission", "platform", "variables", "reason"),
    [
        ("queue", FIRST_ADAPTER, SINGLE_LIST, "submit work in batches"),
        ("list", FIRST_ADAPTER, {}, "UR_L0_USE_COPY_ENGINE=0"),
        ("list", SECOND_ADAPTER, {"ONEAPI_DEVICE_SELECTOR": "opencl:*"}, "not run on Level Zero"),
    ],
)
def test_without_the_handles_there_is_one_warning(adaptor, submission, platform, variables, reason):
    report = adaptor(submission, platform, dict(variables))
    (warning,) = report["warnings"]
    assert not report["served"]
    assert warning.startswith("bitsandbytes keeps the xpu device") and reason in warning
