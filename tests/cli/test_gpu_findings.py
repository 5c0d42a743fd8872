"""Why the doctor says that a GPU of a constructed machine does not work."""

import ctypes
import grp
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from machines import GIB, H100, INTEL_IGPU, MI300X, NODES, RAPHAEL, RX_7900_XTX, STRIX_HALO, pools

NO_RUNTIME = "runtime missing: searched ROCM_PATH and the loader's path"
PR_CAPBSET_DROP, CAP_DAC_OVERRIDE = 24, 1


@pytest.fixture
def hip(sandbox):
    sandbox.install("hip")
    return sandbox


def only(findings, code):
    assert list(findings) == [code]
    return findings[code]


def test_a_working_gpu_has_no_finding(hip):
    hip.machine(STRIX_HALO)
    assert hip.findings(SCRIPTED_DEVICES="i0000:c5:00.0") == {}


def test_the_runtime_is_missing(hip):
    hip.machine(STRIX_HALO)
    finding = only(hip.findings(SCRIPTED_REASON=NO_RUNTIME), "runtime-missing")
    assert finding["reason"] == f"GPU present, {NO_RUNTIME}"
    assert finding["remedy"] == "the plugin's remedy"


def test_a_broken_runtime_is_not_called_present(hip):
    hip.machine(STRIX_HALO).contain()
    findings = hip.findings(SCRIPTED_REASON="runtime broken: it lacks libdrm.so.2")
    assert list(findings) == ["inaccessible", "plugin-failed"]
    assert findings["inaccessible"]["reason"].startswith("GPU inaccessible")


def test_the_state_of_the_plugin(sandbox, build_dir):
    sandbox.machine(RX_7900_XTX)
    assert "-Dhip=enabled" in only(sandbox.findings(), "plugin-missing")["remedy"]
    sandbox.install("hip")
    assert "--backend hip" in only(sandbox.findings(KBIT_BACKEND="cpu"), "not-selected")["remedy"]
    assert only(sandbox.findings(SCRIPTED_REASON="no code"), "refused")["reason"] == "no code"
    unprepared = sandbox.findings(
        SCRIPTED_DEVICES="d0000:03:00.0", SCRIPTED_REASON="no code", options={"status": 1}
    )
    assert "no code" in only(unprepared, "refused")["reason"]
    sandbox.install("hip", build_dir / "tests/core/plugins/crash.so")
    assert "crashed" in only(sandbox.findings(), "plugin-failed")["reason"]


def test_a_container_without_access(hip):
    hip.machine(STRIX_HALO).contain()
    gpu = hip.gpu()
    assert (gpu["arch"], gpu["unified"], gpu["memory_total"]) == ("gfx1151", True, 130023424000)
    assert gpu["findings"] == [
        {
            "code": "inaccessible",
            "reason": "Runtime present, GPU inaccessible: /dev/kfd does not exist",
            "remedy": "start the container with: --device /dev/kfd --device /dev/dri",
        }
    ]
    both = hip.findings(SCRIPTED_REASON=NO_RUNTIME)
    assert list(both) == ["inaccessible", "runtime-missing"]
    assert both["inaccessible"]["reason"].startswith("GPU inaccessible")


@pytest.mark.parametrize(
    ("gpu", "backend", "flags"),
    [(H100, "cuda", "--gpus all"), (INTEL_IGPU, "xpu", "--device /dev/dri")],
)
def test_other_vendors_in_a_container(sandbox, gpu, backend, flags):
    sandbox.machine(gpu).contain()
    sandbox.install(backend)
    assert only(sandbox.findings(), "inaccessible")["remedy"].endswith(f"with: {flags}")


def test_each_gpu_needs_its_own_render_node_and_kfd_node(hip):
    machine = hip.machine(*(MI300X.but(address=f"0000:0{bus}:00.0") for bus in range(1, 4)))
    machine.remove("dev/dri/renderD129")
    machine.make_unreadable(f"{NODES}/3/properties")
    gpus = hip.report(SCRIPTED_DEVICES="d0000:01:00.0")["gpus"]
    assert [[finding["reason"] for finding in gpu["findings"]] for gpu in gpus] == [
        [],
        ["Runtime present, GPU inaccessible: /dev/dri/renderD129 does not exist"],
        ["Runtime present, GPU inaccessible: its KFD node cannot be read"],
    ]


def test_one_fault_of_many_gpus_is_told_once(hip):
    hip.machine(*(MI300X.but(address=f"0000:0{bus}:00.0") for bus in range(1, 9))).contain()
    text = hip.text("doctor")
    assert (text.count("GPU inaccessible"), text.count("the same as above")) == (1, 7)


def obey_file_modes():
    """Root gives up its right to ignore them; for anyone else this does nothing."""
    ctypes.CDLL(None).prctl(PR_CAPBSET_DROP, CAP_DAC_OVERRIDE, 0, 0, 0)


@pytest.mark.parametrize("name", ["dev/kfd", "dev/dri/renderD128"])
@pytest.mark.parametrize(
    ("mode", "contained", "remedy"),
    [
        (0o060, False, 'sudo usermod -aG {group} "$USER"'),
        (0o060, True, "--group-add {gid};"),
        (0o000, False, "sudo chmod g+rw /{name} "),
    ],
)
def test_a_user_outside_the_group(hip, name, mode, contained, remedy):
    machine = hip.machine(RX_7900_XTX)
    if contained:
        machine.write("run/.containerenv", "")
    gid = os.getgid() or next(group.gr_gid for group in grp.getgrall() if group.gr_gid)
    os.chown(machine.root / name, -1, gid)
    (machine.root / name).chmod(mode)
    options = {"preexec_fn": obey_file_modes}
    if subprocess.call(["test", "-w", machine.root / name], **options) == 0:
        pytest.skip("this user cannot be kept from a file")
    finding = only(hip.findings(options=options), "inaccessible")
    assert finding["reason"] == f"Runtime present, GPU inaccessible: /{name} is closed to this user"
    assert remedy.format(group=grp.getgrgid(gid).gr_name, gid=gid, name=name) in finding["remedy"]


@pytest.mark.parametrize(
    ("gpu", "code", "remedy"),
    [
        (STRIX_HALO.but(driver=None), "no-driver", "sudo modprobe amdgpu"),
        (RX_7900_XTX.but(driver="vfio-pci"), "wrong-driver", "/etc/modprobe.d"),
        (RX_7900_XTX.but(driver="radeon"), "wrong-driver", "KBIT_BACKEND=cpu"),
        (RX_7900_XTX.but(target=0), "no-compute", "grep -i kfd"),
        (INTEL_IGPU.but(driver=None), "no-driver", "i915 xe"),
    ],
)
def test_the_kernel_driver(hip, gpu, code, remedy):
    hip.machine(gpu)
    hip.install("xpu")
    assert remedy in only(hip.findings(), code)["remedy"]


@pytest.mark.parametrize("vendor", ["HIP", "ROCR", "CUDA"])
@pytest.mark.parametrize(
    ("value", "effect"), [("", "every"), ("-1", "every"), ("1", "past the last")]
)
def test_a_variable_hides_the_gpu(hip, vendor, value, effect):
    hip.machine(RX_7900_XTX)
    name = f"{vendor}_VISIBLE_DEVICES"
    finding = only(hip.findings(**{name: value}), "hidden")
    assert effect in finding["reason"]
    assert finding["remedy"] == f"run: unset {name}"


def test_a_variable_that_is_not_to_blame(hip):
    hip.machine(RX_7900_XTX)
    only(
        hip.findings(HIP_VISIBLE_DEVICES="0", CUDA_VISIBLE_DEVICES="-1", ZE_AFFINITY_MASK="5"),
        "refused",
    )


def test_a_variable_leaves_only_the_integrated_gpu(hip):
    hip.machine(RAPHAEL, RX_7900_XTX)
    _, discrete = hip.report(SCRIPTED_DEVICES="i0000:01:00.0", HIP_VISIBLE_DEVICES="0")["gpus"]
    assert [finding["reason"] for finding in discrete["findings"]] == [
        "HIP_VISIBLE_DEVICES is 0, which leaves this GPU out"
    ]


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ("11.0.0", None),
        ("11.0.2", "gfx1100 pass for a gfx1102, a chip of the same family"),
        ("11.5.1", "gfx1100 pass for a gfx1151, a different design"),
        ("9.0.10", "gfx1100 pass for a gfx90a, a different design"),
    ],
)
def test_an_overridden_chip(hip, value, reason):
    hip.machine(RX_7900_XTX)
    findings = hip.findings(SCRIPTED_DEVICES="d0000:03:00.0", HSA_OVERRIDE_GFX_VERSION=value)
    if reason is None:
        assert findings == {}
    else:
        assert reason in only(findings, "arch-overridden")["reason"]
        assert findings["arch-overridden"]["remedy"].startswith("kbit has code for the real chip")


@pytest.mark.parametrize("value", ["", "gfx1100", "11.0", "11.0.0.0", '"11.0.0"', "11.0.999"])
def test_a_malformed_override(hip, value):
    hip.machine(RX_7900_XTX)
    (warning,) = hip.report(HSA_OVERRIDE_GFX_VERSION=value)["warnings"]
    assert warning.endswith("unset HSA_OVERRIDE_GFX_VERSION")


@pytest.mark.parametrize(
    ("kernel", "old"),
    [
        ("5.15.0", True),
        ("6.8.0-45-generic", True),
        ("6.9.8", True),
        ("6.9.12", False),
        ("6.10.0", False),
        ("10.0", False),
    ],
)
def test_kernel_versions_compare_as_numbers(hip, kernel, old):
    hip.machine(STRIX_HALO, kernel=kernel)
    assert list(hip.findings(SCRIPTED_DEVICES="i0000:c5:00.0")) == ["old-kernel"] * old


def test_the_default_shared_pool_can_be_raised(hip):
    hip.machine(STRIX_HALO.but(pools(2**29, 60 * GIB)), ram=120 * GIB)
    finding = only(hip.findings(SCRIPTED_DEVICES="i0000:c5:00.0"), "small-shared-pool")
    assert f"options ttm pages_limit={96 * GIB // 4096}'" in finding["remedy"]


@pytest.fixture
def cuda(sandbox, build_dir):
    """With the real plugin."""
    plugin = build_dir / "backends/cuda/kbit-cuda.so"
    if not plugin.is_file():
        pytest.skip("the plugin for NVIDIA GPUs is not built")
    sandbox.install("cuda", plugin)
    return sandbox


def library_folder(sandbox, name, target):
    folder = sandbox.folder / name
    folder.mkdir()
    (folder / "libcuda.so.1").symlink_to(target)
    return folder


@pytest.fixture
def cuda_without_library(cuda):
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return cuda
    pytest.skip("this machine has a real driver for NVIDIA GPUs")


@pytest.mark.parametrize(
    ("driver", "code", "remedy"),
    [
        (None, "no-driver", "sudo ubuntu-drivers install"),
        ("nouveau", "wrong-driver", "blacklist nouveau"),
        ("nvidia", "runtime-missing", "libnvidia-compute-580"),
    ],
)
def test_nvidia_without_its_library(cuda_without_library, driver, code, remedy):
    cuda_without_library.machine(H100.but(driver=driver))
    assert remedy in only(cuda_without_library.findings(), code)["remedy"]


@pytest.mark.parametrize(
    ("version", "result", "variables", "code", "reason"),
    [
        (12040, 0, {}, "old-driver", "supports CUDA 12.4,"),
        (9020, 0, {}, "old-driver", "supports CUDA 9.2,"),
        (13100, 100, {}, "refused", "none is visible"),
        (13100, 100, {"CUDA_VISIBLE_DEVICES": ""}, "hidden", "is empty"),
        (13100, 802, {}, "no-fabric-manager", "not yet initialized"),
        (13100, 803, {}, "driver-mismatch", "unsupported display driver"),
        (13100, 804, {}, "driver-mismatch", "forward compatibility"),
    ],
)
def test_what_nvidias_driver_answers(cuda, build_dir, version, result, variables, code, reason):
    cuda.machine(H100)
    folder = library_folder(cuda, "driver", build_dir / "tests/cli/fake_libcuda.so")
    findings = cuda.findings(
        LD_LIBRARY_PATH=folder, FAKE_CUDA_VERSION=version, FAKE_CUDA_INIT=result, **variables
    )
    assert reason in only(findings, code)["reason"]


def test_the_variant_for_older_drivers_has_the_last_word(cuda, build_dir):
    cuda.machine(H100)
    cuda.install("cuda-12")
    folder = library_folder(cuda, "driver", build_dir / "tests/cli/fake_libcuda.so")
    findings = cuda.findings(LD_LIBRARY_PATH=folder, FAKE_CUDA_VERSION=12040)
    assert only(findings, "refused")["reason"] == "the runtime lists no device"


def test_the_toolkits_stub_and_its_remedy(cuda):
    toolkit = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc").resolve().parents[1]
    stub = next(toolkit.glob("lib*/stubs/libcuda.so"), None)
    if not stub:
        pytest.skip("this toolkit has no stub of the GPU driver")
    cuda.machine(H100)
    findings = cuda.findings(LD_LIBRARY_PATH=library_folder(cuda, "stubs", stub))
    command = only(findings, "stub-library")["remedy"].removeprefix("run: ")
    script = f'LD_LIBRARY_PATH="/a b:/cuda/stubs:/c"; {command}; echo "$LD_LIBRARY_PATH"'
    assert subprocess.check_output(["sh", "-c", script], text=True) == "/a b:/c\n"
