"""How the hip plugin finds its runtime, describes its devices, and refuses."""

import os
import sys
from pathlib import Path

import pytest
from hip_sandbox import HipSandbox, cannot_run
from machines import GIB, RX_7900_XTX, STRIX_HALO, STRIX_HALO_CARVED

HIP_6_3, HIP_7_10 = 60342134, 71000000
CODE_OBJECTS = Path(__file__).resolve().parents[2] / "backends/hip/code_objects.py"


@pytest.fixture
def hip(kbit, build_dir, tmp_path):
    return HipSandbox(kbit, build_dir, tmp_path)


def rebuild(hip, *gpus):
    hip.root.remove("sys", "dev")
    return hip.machine(*gpus)


@pytest.mark.parametrize(
    ("runtime", "version"), [("5", 50221153), ("6", HIP_6_3), ("6", HIP_7_10), ("6", 120000000)]
)
def test_one_plugin_serves_every_version(hip, runtime, version):
    rocm = hip.install_runtime("other", runtime, major=version // 10**7)
    report = hip.doctor(ROCM_PATH=rocm, STAND_IN_VERSION=version, STAND_IN_GPUS="gfx1151:xnack-")
    (device,) = next(p["devices"] for p in report["plugins"] if p["name"] == "hip")
    assert report["selected"] == "hip:0"
    assert (device["name"], device["arch"]) == ("Stand-in for gfx1151", "gfx1151")
    assert (device["kind"], device["compute_units"]) == ("integrated-gpu", 4)


@pytest.mark.parametrize(
    ("chip", "variables", "units"),
    [("gfx1151", {}, 4), ("gfx1151", {"GPU_ENABLE_WGP_MODE": "0"}, 2), ("gfx942", {}, 2)],
)
def test_a_workgroup_processor_is_two_compute_units(hip, chip, variables, units):
    hip.needs(chip)
    assert hip.plugin(STAND_IN_GPUS=chip, **variables)["devices"][0]["compute_units"] == units


@pytest.mark.parametrize("package", ["torch", "_rocm_sdk_core"])
def test_a_wheel_takes_the_runtime_of_the_pytorch_beside_it(hip, package):
    plugins = hip.folder / "site-packages/.kbit.libs/kbit"
    plugins.mkdir(parents=True)
    (hip.plugins / "kbit-hip.so").rename(plugins / "kbit-hip.so")
    library = hip.folder / "site-packages" / package / "lib/libamdhip64.so"
    library.parent.mkdir(parents=True)
    library.symlink_to(hip.stand_in("6"))
    assert hip.runtime_in_use(KBIT_PLUGIN_PATH=plugins) == str(library)


def test_search_order(hip):
    places = {name: hip.install_runtime(name, "6") for name in ("hip [a]*", "path", "conda")}
    pip = hip.install_runtime("venv/lib/python3.12/site-packages/torch", "6", major=7)
    variables = {
        "LD_PRELOAD": hip.stand_in("5"),
        "ROCM_PATH": hip.rocm,
        "HIP_PATH": places["hip [a]*"],
        "LD_LIBRARY_PATH": places["path"] / "lib",
        "VIRTUAL_ENV": hip.folder / "venv",
        "CONDA_PREFIX": places["conda"],
    }
    if list(Path("/opt").glob("rocm*")):
        del variables["VIRTUAL_ENV"], variables["CONDA_PREFIX"]
    for name, place in list(variables.items()):
        assert hip.runtime_in_use(**variables).startswith(
            str(pip if name == "VIRTUAL_ENV" else place)
        )
        variables[name] = ""


def test_versions_compare_as_numbers(hip):
    hip.install_runtime("rocm", "6", major=10)
    hip.install_runtime("rocm", "6", major=7)
    assert hip.runtime_in_use().endswith(".so.10")


def test_without_a_gpu_the_runtime_is_not_loaded(hip):
    rebuild(hip)
    assert hip.refusal()[0].startswith("no AMD GPU")
    assert "libamdhip64" not in hip.run("devices", LD_DEBUG="libs").stderr


@pytest.mark.skipif(
    bool(list(Path("/opt").glob("rocm*"))), reason="this machine has a GPU runtime in /opt"
)
def test_missing_and_broken_runtime(hip):
    nowhere = {"VIRTUAL_ENV": "", "CONDA_PREFIX": "", "HIP_PATH": "x" * 5000}
    reason, remedy = hip.refusal(ROCM_PATH="/nowhere", **nowhere)
    assert reason.startswith("GPU present, runtime missing")
    for place in ("ROCM_PATH (/nowhere)", "HIP_PATH", "the loader's path", "pip packages"):
        assert place in reason
    assert "install" in remedy
    library = hip.rocm / "lib/libamdhip64.so.6"
    library.unlink()
    library.write_text("not a library, though long enough to have a header" * 4)
    reason, _ = hip.refusal(**nowhere)
    assert reason.startswith(f"runtime broken: {library}")
    assert "invalid ELF header" in reason
    warning = hip.run("devices", HIP_PATH=hip.install_runtime("next", "6")).stderr
    assert f"using another HIP runtime, since {library} cannot be loaded" in warning


def test_runtime_lacks_a_function(hip):
    reason, remedy = hip.refusal("failed", ROCM_PATH=hip.install_runtime("old", "incomplete"))
    assert "old/lib/libamdhip64.so.6 lacks the function hipGraphLaunch" in reason
    assert "ROCM_PATH" in remedy


@pytest.mark.parametrize("device", ["dev/kfd", "dev/dri/renderD128"])
def test_inaccessible_gpu(hip, device):
    hip.root.remove(device)
    reason, remedy = hip.refusal(STAND_IN_GPUS="")
    assert reason.startswith(f"runtime present, GPU inaccessible: /{device}")
    assert "--device /dev/kfd --device /dev/dri" in remedy


@pytest.mark.parametrize("value", ["", "-1", "3"])
@pytest.mark.parametrize("vendor", ["HIP", "ROCR", "CUDA"])
def test_variable_that_hides_the_gpu(hip, vendor, value):
    name = f"{vendor}_VISIBLE_DEVICES"
    reason, remedy = hip.refusal(STAND_IN_GPUS="", **{name: value})
    assert reason.startswith(f"{name}='{value}' {'may hide' if value == '3' else 'hides'}")
    assert f"unset {name}" in remedy


@pytest.mark.parametrize("chip", ["gfx803", "gfx1310"])
def test_unknown_chip(hip, chip):
    reason, remedy = hip.refusal(STAND_IN_GPUS=chip)
    assert f"({chip}) has no code object" in reason
    assert reason.split("built for ")[1].split() == hip.plugin()["targets"]
    assert "-Damd_targets=" in remedy


def test_unknown_chip_of_a_known_family(hip):
    hip.needs("gfx11-generic")
    log = hip.run("devices", KBIT_LOG="info", STAND_IN_GPUS="gfx1154").stderr
    assert "hip:0 runs the code object gfx11-generic" in log
    reason, remedy = hip.refusal(STAND_IN_GPUS="gfx1154", STAND_IN_VERSION=HIP_6_3)
    assert "gfx11-generic, which HIP 6.3 cannot load" in reason
    assert remedy == "install ROCm 6.4 or later"


@pytest.mark.parametrize(
    ("chip", "advice"), [("gfx1012", "10.1.0"), ("gfx90c", "9.0.0"), ("gfx904", "6.4 or later")]
)
def test_an_override_is_advised_only_where_it_is_safe(hip, chip, advice):
    hip.needs("gfx900", "gfx1010", "gfx9-generic", "gfx10-1-generic")
    assert hip.refusal(STAND_IN_GPUS=chip, STAND_IN_VERSION=HIP_6_3)[1].endswith(advice)


def test_rdna_1_in_disguise_is_refused(hip):
    hip.needs("gfx1030")
    rebuild(hip, RX_7900_XTX.but(address="0000:c5:00.0", target=100100, core=""))
    reason, remedy = hip.refusal(STAND_IN_GPUS="gfx1030", HSA_OVERRIDE_GFX_VERSION="10.3.0")
    assert "is really a gfx1010" in reason
    assert "unset HSA_OVERRIDE_GFX_VERSION" in remedy


def test_code_object_that_does_not_load(hip):
    assert "gives hipErrorNoBinaryForGpu" in hip.refusal("failed", STAND_IN_FAULT="load")[0]


def test_unexpected_wave_size(hip):
    assert (
        "waves of 64 threads, and its code object needs 32"
        in hip.refusal(STAND_IN_FAULT="wave64")[0]
    )


def test_each_device_has_its_own_code(hip):
    gpus = {"STAND_IN_GPUS": "gfx803,gfx1151,gfx1151"}
    assert "0 failed" in hip.check("dequantize4", "portable", backend="hip:2", **gpus).stdout
    refused = hip.check("dequantize4", "portable", backend="hip:0", status=1, **gpus)
    assert "hip:0 (gfx803) has no code object" in refused.stderr


@pytest.mark.parametrize("backend", ["auto", "hip"])
@pytest.mark.parametrize(("gpus", "chosen"), [("gfx803,gfx1151", 1), ("gfx1151,gfx803", 0)])
def test_an_unsupported_gpu_is_passed_over(hip, backend, gpus, chosen):
    report = hip.doctor(STAND_IN_GPUS=gpus, KBIT_BACKEND=backend)
    assert (report["selected"], report["ok"]) == (f"hip:{chosen}", True)


@pytest.mark.parametrize(
    ("gpu", "usable"), [(STRIX_HALO, 130023424000), (STRIX_HALO_CARVED, 64 * GIB)]
)
def test_unified_memory_is_the_larger_pool(hip, gpu, usable):
    rebuild(hip, gpu)
    assert hip.plugin()["devices"][0]["memory_total"] == usable


def test_discrete_gpu_is_the_default(hip):
    hip.needs("gfx1201")
    rebuild(hip, STRIX_HALO, RX_7900_XTX.but(address="0000:c6:00.0", target=120001, core=""))
    assert hip.doctor(STAND_IN_GPUS="gfx1151,gfx1201")["selected"] == "hip:1"


def test_planted_wave_size_fault_shows_only_on_wave32(hip):
    planted = {"STAND_IN_FAULT": "planted_wave"}
    failed = hip.check("matmul4", "portable", status=1, **planted)
    assert "FAIL matmul4 tier=portable kernel=gemv4_" in failed.stdout + failed.stderr
    hip.needs("gfx942")
    hip.check("matmul4", "portable", STAND_IN_GPUS="gfx942", **planted)


def test_planted_wrong_kernels_trip_the_self_test(hip):
    result = hip.check("matmul4", "matrix", STAND_IN_FAULT="planted_tuned")
    for family in ("dot", "matrix"):
        assert f"hip:0: the {family} kernels failed their self-test" in result.stderr
        assert f"{family}_" not in result.stdout
    assert "matmul_tile" in result.stdout


@pytest.mark.parametrize("major", [5, 6])
def test_real_runtime_without_a_gpu(hip, major):
    if Path("/dev/kfd").exists():
        pytest.skip("this machine has an AMD GPU")
    if major == 5:
        libraries = list(Path("/usr/lib").glob("*/libamdhip64.so.5"))
    else:
        libraries = list(
            Path(os.environ.get("KBIT_TEST_ROCM_6", "/none")).glob("lib/libamdhip64.so.6")
        )
    if not libraries:
        cannot_run("needs libamdhip64-5, and a ROCm 6 install in KBIT_TEST_ROCM_6")
    # The runtimes never free their own state, and a sanitizer would bring an older C++ library.
    folder = libraries[0].parent
    reason, _ = hip.refusal(
        ROCM_PATH=folder,
        LD_AUDIT="",
        LD_PRELOAD=next(folder.glob("libstdc++.so.6"), ""),
        ASAN_OPTIONS="detect_leaks=0:verify_asan_link_order=0",
    )
    assert f"libamdhip64.so.{major}" in reason
    assert "reports no device (hipError" in reason


class TestTargetList:
    @pytest.fixture
    def choose(self, hip, tmp_path):
        """Runs the build's choice with a compiler that knows only three chips."""
        clang = tmp_path / "clang"
        clang.write_text("#!/bin/sh\necho gfx942 gfx1151 gfx11-generic >&2\n")
        clang.chmod(0o755)
        python = type(hip.kbit)(sys.executable)
        environment = {"KBIT_SYSROOT": hip.root.root}
        return lambda *words, status=0: python(
            CODE_OBJECTS, "choose", clang, *words, env=environment, status=status
        )

    def test_all_drops_what_the_compiler_lacks(self, choose):
        result = choose("all")
        assert [line.split()[0] for line in result.stdout.splitlines()] == [
            "gfx942",
            "gfx1151",
            "gfx11-generic",
        ]
        assert "gfx1153" in result.stderr

    def test_a_name_is_never_dropped(self, choose):
        assert "does not know gfx1153" in choose("all", "gfx1153", status=1).stderr
        assert "choose from all, native, gfx900" in choose("navi31", status=1).stderr

    def test_native_and_names_as_people_type_them(self, choose):
        assert choose("native").stdout == "gfx1151 gfx1151 4\n"
        chosen = choose("GFX942:xnack-; gfx1154").stdout
        assert chosen == "gfx942 gfx942 4\ngfx11-generic gfx11-generic 6\n"


class TestAssembling:
    """What the build does with a compiler's assembly."""

    @pytest.fixture
    def assemble(self, kbit, tmp_path):
        """The compiler prints what it is given."""
        clang = tmp_path / "clang"
        clang.write_text("#!/bin/sh\ncat\n")
        clang.chmod(0o755)

        def run(text, *options, status=0):
            (tmp_path / "in.s").write_text(text)
            files = tmp_path / "in.s", tmp_path / "out"
            return type(kbit)(sys.executable)(
                CODE_OBJECTS, *options, "assemble", clang, "gfx1201", *files, status=status
            )

        return run

    @pytest.mark.parametrize("triple", ["amdgcn-amd-amdhsa-", "amdgcn-amd-amdhsa-unknown"])
    def test_the_target_is_replaced_in_each_compilers_spelling(self, assemble, triple):
        assert assemble(f'.amdgcn_target "{triple}-gfx1200"').stdout.endswith(f'{triple}-gfx1201"')

    def test_scratch_memory_is_reported(self, assemble):
        kernel = ".amdhsa_kernel kbit_{}\n.amdhsa_private_segment_fixed_size {}\n"
        text = kernel.format("lean", 0) + kernel.format("step8", 3904)
        assert "for each lane: step8 3904." in assemble(text).stderr
        assert assemble(text, "--werror", status=1).stderr.startswith("error")
        assert not assemble(kernel.format("lean", 0), "--werror").stderr
