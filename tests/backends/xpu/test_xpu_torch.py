"""The adaptor on PyTorch's XPU stream, with stand-ins for PyTorch, libsycl and the driver."""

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


@pytest.fixture(scope="module")
def report(kbit, build_dir, executing, need, tmp_path_factory):
    """What torch_on_standin.py says of the package, bound to the build's library and plugins."""
    need(all(map(importlib.util.find_spec, ("torch", "bitsandbytes"))), "torch and bitsandbytes")
    package = shutil.copytree(ROOT / "python/kbit", tmp_path_factory.mktemp("python") / "kbit")
    shutil.copy(ROOT / "python/_kbit_startup.py", package.parent)
    core = build_dir / "core"
    includes = [f"-I{path}" for path in (ROOT, ROOT / "include", sysconfig.get_path("include"))]
    command = ["cc", "-shared", "-fPIC", *includes, *ROOT.glob("python/native/*.c")]
    linking = [f"-L{core}", f"-Wl,-rpath,{core}", "-lkbit", "-o", package / "_native.so"]
    subprocess.run([*command, *linking], check=True)
    variables = {"PYTHONPATH": package.parent, "STANDIN_DEVICES": "dg2,pvc"}
    result = subprocess.run(
        [sys.executable, HERE / "torch_on_standin.py", build_dir / "tests/backends/xpu/libsycl.so"],
        env=kbit.environment(executing | variables),
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_ops_run_in_order_on_pytorchs_memory(report):
    assert (report["served"], report["warnings"], report["device"]) == (["xpu"], [], "xpu:1")
    assert report["same_codes"] and report["same_stream"] and report["paged"]


def test_only_the_first_adapter_makes_ops_wait(report):
    assert report["blocking"] == [True, False]


@pytest.mark.parametrize("product", ["forward", "backward", "int8"])
def test_many_rows_take_the_vendor_route(report, product):
    by_vendor, error = report["routes"][f"{product} 512"]
    assert by_vendor and error < 1e-3


def test_one_row_takes_a_fused_kernel(report):
    by_vendor, error = report["routes"]["forward 1"]
    assert not by_vendor and error < 1e-3


def test_a_graph_capture_is_refused(report):
    assert "an XPU graph cannot record" in report["capture"]


@pytest.mark.parametrize(
    ("setup", "reason"),
    [
        ("batches", "submit work in batches"),
        ("engines", "UR_L0_USE_COPY_ENGINE=0"),
        ("opencl", "do not run on Level Zero"),
    ],
)
def test_without_the_handles_there_is_one_warning(report, setup, reason):
    (warning,) = report[setup]
    assert warning.startswith("bitsandbytes keeps the xpu device") and reason in warning
    assert not report["served_before"]
