"""Why there is no device, as the doctor tells it. The loader is the real one."""

import ctypes
import ctypes.util
import os

import pytest

PR_CAPBSET_DROP, CAP_DAC_OVERRIDE = 24, 1


@pytest.fixture
def machine(tmp_path):
    """Makes a sysroot with one GPU, whose device file has that mode or is missing."""

    def make(vendor="0x8086", mode=0o666):
        device = tmp_path / "sys/class/drm/renderD128/device"
        device.mkdir(parents=True)
        (device / "vendor").write_text(vendor + "\n")
        if mode is not None:
            (tmp_path / "dev/dri").mkdir(parents=True)
            (tmp_path / "dev/dri/renderD128").touch(mode)
        return {"KBIT_SYSROOT": tmp_path}

    return make


def obey_file_modes():
    if os.geteuid() == 0:
        assert ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0) == 0


def expect_no_device(kbit, variables, reason, remedy):
    report = kbit.json("doctor", "--backend", "xpu,cpu", env=variables, preexec_fn=obey_file_modes)
    (plugin,) = (plugin for plugin in report["plugins"] if plugin["name"] == "xpu")
    assert (plugin["state"], report["selected"]) == ("no-device", "cpu:0")
    assert reason in plugin["reason"] and remedy in plugin["remedy"]


def test_no_loader(kbit, standin, tmp_path):
    (tmp_path / "libze_loader.so.1").touch()
    expect_no_device(kbit, {"LD_LIBRARY_PATH": tmp_path}, "no Level Zero loader", "libze1")


def test_a_loader_without_the_functions(kbit, standin, tmp_path):
    (tmp_path / "libze_loader.so.1").symlink_to(standin["ZE_ENABLE_ALT_DRIVERS"])
    expect_no_device(kbit, {"LD_LIBRARY_PATH": tmp_path}, "lacks zeInit", "libze1")


def test_no_driver(kbit, standin, machine, tmp_path):
    (tmp_path / "libze_intel_gpu.so.1").touch()
    variables = machine() | {"LD_LIBRARY_PATH": tmp_path}
    expect_no_device(kbit, variables, "no Level Zero driver", "libze-intel-gpu1")


def test_intels_driver_and_no_gpu(kbit, standin, need, tmp_path):
    need(ctypes.util.find_library("ze_intel_gpu"), "Intel's driver, from intel-opencl-icd")
    if os.path.exists("/dev/dri"):
        pytest.skip("needs a machine without a GPU")
    reason = "no Intel GPU: the kernel shows none (ZE_RESULT_ERROR_UNINITIALIZED)"
    expect_no_device(kbit, {"KBIT_SYSROOT": tmp_path}, reason, "i915 or xe")


@pytest.mark.parametrize("outcome", [{"STANDIN_FAULT": "init"}, {"STANDIN_DEVICES": "none"}])
@pytest.mark.parametrize(
    ("gpu", "reason", "remedy"),
    [
        ({"vendor": "0x1002"}, "no Intel GPU", "i915 or xe"),
        ({"mode": None}, "/dev/dri/renderD128 is missing", "--device /dev/dri"),
        ({"mode": 0o444}, "no permission to open /dev/dri/renderD128", "usermod -aG render"),
        ({}, "does not offer the GPU at /dev/dri/renderD128", "ZE_AFFINITY_MASK"),
    ],
)
def test_a_driver_without_a_device(kbit, standin, machine, outcome, gpu, reason, remedy):
    expect_no_device(kbit, standin | outcome | machine(**gpu), reason, remedy)


@pytest.mark.parametrize(
    ("fault", "reason", "remedy"),
    [
        ("permission", "ZE_RESULT_ERROR_INSUFFICIENT_PERMISSIONS", "usermod -aG render"),
        ("list", "ZE_RESULT_ERROR_DEPENDENCY_UNAVAILABLE", "update"),
        ("lost", "'Stand-in pvc' cannot be used: ZE_RESULT_ERROR_DEVICE_LOST", "dmesg"),
    ],
)
def test_a_drivers_failure_is_named(kbit, standin, fault, reason, remedy):
    expect_no_device(kbit, standin | {"STANDIN_FAULT": fault}, reason, remedy)


def test_each_chip_is_described(kbit, standin):
    variables = standin | {"STANDIN_DEVICES": "dg2,pvc,mtl,lnl"}
    report = kbit.json("doctor", "--backend", "xpu", env=variables)
    (plugin,) = (plugin for plugin in report["plugins"] if plugin["name"] == "xpu")
    assert [(d["arch"], d["bus_id"], d["tiers"][-1]) for d in plugin["devices"]] == [
        ("dg2", "0000:03:00.0", "xmx"),
        ("pvc", "0000:04:00.0", "xmx"),
        ("mtl", "0000:05:00.0", "portable"),
        ("lnl", "0000:06:00.0", "xmx"),
    ]
    assert report["selected"] == "xpu:0"


def test_a_module_that_does_not_build_gives_way_to_the_cpu(kbit, standin):
    variables = standin | {"STANDIN_FAULT": "build", "STANDIN_DEVICES": "mtl", "KBIT_LOG": "info"}
    result = kbit("check", "--backend", "xpu", "--quick", "--op", "dequantize8", env=variables)
    assert result.stderr.count("building the") == 1
    assert "the codec module did not build" in result.stderr
    assert "ZE_RESULT_ERROR_MODULE_BUILD_FAILURE" in result.stderr
    assert "Build log: planted failure" in result.stderr
    assert "dequantize8 on xpu:0 is staged through the CPU" in result.stderr
