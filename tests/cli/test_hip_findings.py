"""The doctor reads the hip plugin's wording, so these tests hold the two together."""

from pathlib import Path

import pytest
from hip_sandbox import HipSandbox

NO_RUNTIME = {"ROCM_PATH": "", "HIP_PATH": "", "VIRTUAL_ENV": "", "CONDA_PREFIX": ""}


@pytest.fixture
def rocm(kbit, build_dir, tmp_path):
    return HipSandbox(kbit, build_dir, tmp_path)


def test_the_device_is_joined_to_its_gpu(rocm):
    report = rocm.report()
    (gpu,) = report["gpus"]
    assert (report["selected"], gpu["devices"], gpu["findings"]) == ("hip:0", ["hip:0"], [])
    assert "!" not in rocm.text("devices")


def test_a_container_without_access(rocm):
    rocm.root.contain()
    (finding,) = rocm.findings(STAND_IN_GPUS="").values()
    assert finding["reason"] == "Runtime present, GPU inaccessible: /dev/kfd does not exist"


def test_a_missing_runtime_and_a_broken_one(rocm):
    if list(Path("/opt").glob("rocm*")):
        pytest.skip("this machine has a runtime for AMD GPUs")
    rocm.root.contain()
    missing = rocm.findings(**NO_RUNTIME)
    assert list(missing) == ["inaccessible", "runtime-missing"]
    assert missing["runtime-missing"]["reason"].startswith("GPU present, runtime missing: no lib")
    (rocm.folder / "libamdhip64.so.6").write_text("text")
    broken = rocm.findings(**NO_RUNTIME | {"ROCM_PATH": rocm.folder})
    assert list(broken) == ["inaccessible", "plugin-failed"]
