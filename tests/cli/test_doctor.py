"""kbit doctor and kbit devices, with the plugins that tests/core builds."""

import json
import signal
import subprocess

import pytest


@pytest.fixture
def plugins(build_dir, tmp_path):
    """Links built plugins into a folder under new names, and gives the variables that use them."""

    def link(**files):
        for name, built in files.items():
            target = build_dir / "tests" / "core" / "plugins" / f"{built}.so"
            assert target.is_file(), f"{target} is not built"
            (tmp_path / f"kbit-{name.replace('_', '-')}.so").symlink_to(target)
        names = ",".join(name.split("_")[0] for name in files)
        return {"KBIT_PLUGIN_PATH": tmp_path, "KBIT_BACKEND": f"{names},cpu"}

    return link


def entry(report, file):
    """The first: a test's own folder is searched before the build's, which may have that name."""
    return next(p for p in report["plugins"] if p["path"].endswith(f"/kbit-{file}.so"))


def test_a_working_machine(kbit):
    report = kbit.json("doctor", "--backend", "cpu")
    assert (report["ok"], report["selected"]) == (True, "cpu:0")
    cpu = entry(report, "cpu")
    assert (cpu["name"], cpu["state"], cpu["reason"], cpu["remedy"]) == ("cpu", "ready", "", "")
    assert cpu["devices"][0]["tiers"][0] == "portable"
    assert kbit("doctor", "--backend", "cpu").stdout.endswith("Selected: cpu:0\n")


@pytest.mark.parametrize(
    ("built", "state", "reason"),
    [
        ("crash", "failed", "crashed (signal 6"),
        ("exit", "failed", "ended the process"),
        ("hang", "failed", "hung (timed out after 3 s)"),
        ("missing-library", "failed", "libkbit-absent.so.1: cannot open shared object file"),
        ("failing-init", "failed", "the driver said 999"),
        ("no-device", "no-device", "the bus is empty"),
        ("undefined-function", "failed", "__device_stub__kOptimizer32bit1State<hip_bfloat16, 2>("),
    ],
)
def test_the_next_backend_serves(kbit, plugins, built, state, reason):
    limit = 3 if built == "hang" else 60
    report = kbit.json("doctor", "--time-limit", limit, env=plugins(gpu=built))
    assert (report["ok"], report["selected"]) == (True, "cpu:0")
    assert entry(report, "gpu")["state"] == state
    assert reason in entry(report, "gpu")["reason"]
    assert entry(report, "gpu")["remedy"]


def test_a_misnamed_plugin_is_named(kbit, tmp_path):
    misnamed = ["libkbit-x.so", "kbit-x.so.1", "kbit-Acme.so", "kbit_x.so", "kbit-x.SO"]
    for name in [*misnamed, "libkbit.so.1", "libkbit-checkpoint.so.1", "kbit-x.so.off", "kbit-x.c"]:
        (tmp_path / name).touch()
    report = kbit.json("doctor", "--backend", "cpu", env={"KBIT_PLUGIN_PATH": tmp_path})
    named = [warning.split(": a plugin is named kbit-NAME.so")[0] for warning in report["warnings"]]
    assert sorted(named) == sorted(f"skipping {tmp_path / name}" for name in misnamed)


def test_variants_and_unwanted_backends(kbit, plugins):
    env = plugins(hip="crash", hip_a="two-gpus", hip_b="hang", other="hang")
    report = kbit.json("doctor", "--backend", " ROCm ", env=env)
    states = [entry(report, file)["state"] for file in ("hip", "hip-a", "hip-b", "other", "cpu")]
    assert states == ["failed", "ready", "shadowed", "not-selected", "not-selected"]
    assert entry(report, "hip-a")["targets"] == ["chip1", "chip2"]
    assert report["selected"] == "hip:1"


def test_nothing_works(kbit, plugins):
    report = kbit.json("doctor", "--backend", "gpu", env=plugins(gpu="crash"), status=1)
    assert (report["ok"], report["selected"]) == (False, None)
    assert "crashed" in report["error"]


def test_a_device_that_cannot_be_prepared(kbit, plugins):
    report = kbit.json("doctor", env=plugins(gpu="failing-prepare"), status=1)
    assert entry(report, "gpu")["state"] == "failed"
    assert "no code fits the chip" in report["error"]


def test_a_bad_variable_is_part_of_the_report(kbit):
    assert "KBIT_LOG is 'loud'" in kbit.json("doctor", env={"KBIT_LOG": "loud"}, status=1)["error"]


@pytest.mark.parametrize("form", [(), ("--json",)])
def test_only_known_variables_are_shown_and_safely(kbit, plugins, form):
    env = plugins(gpu="failing-init") | {
        "DUMMY_TOKEN": "secret/token",
        "LONG_VALUE": "y" * 5000,
        "KBIT_SYSROOT": "x" * 5000,
        "ROCM_PATH": "\x1b[31m\udcff",
    }
    result = kbit("doctor", *form, env=env)
    shown = result.stdout + result.stderr
    assert "ROCM_PATH" in shown
    assert not [part for part in ("DUMMY_TOKEN", "secret", "yyyy", "\x1b") if part in shown]


@pytest.mark.parametrize("vendor", ["CUDA", "HIP", "ROCR"])
@pytest.mark.parametrize(
    ("value", "hides"), [("", True), ("-1", True), ('"0"', True), ("0", False), ("GPU-8f6a", False)]
)
def test_a_variable_that_hides_the_gpu_is_named(kbit, vendor, value, hides):
    name = f"{vendor}_VISIBLE_DEVICES"
    warnings = kbit.json("doctor", "--backend", "cpu", env={name: value})["warnings"]
    assert any(f"unset {name}" in warning for warning in warnings) == hides


def test_gpus_come_from_sysfs(kbit, tmp_path):
    devices = {
        "0000:00:02.0": {"vendor": "0x8086", "class": "0x030000"},
        "0000:00:1f.0": {"vendor": "0x8086", "class": "0x060100"},
        "0000:03:00.0": {"vendor": "0x1002", "class": "0x120000", "mem_info_vram_total": 2**37},
        "0000:04:00.0": {"vendor": "0x10de", "class": "0x030200", "device": "0x2330"},
        "0000:05:00.0": {"vendor": "junk", "class": "0x030000"},
    }
    pci = tmp_path / "sys/bus/pci/devices"
    for address, files in devices.items():
        (pci / address).mkdir(parents=True)
        for name, value in files.items():
            (pci / address / name).write_text(f"{value}\n")
    (pci / "0000:03:00.0/driver").symlink_to("../../drivers/amdgpu")
    (tmp_path / "sys/class/drm/renderD128").mkdir(parents=True)
    (tmp_path / "sys/class/drm/renderD128/device").symlink_to(pci / "0000:03:00.0")

    intel, amd, nvidia = kbit.json("doctor", env={"KBIT_SYSROOT": tmp_path})["gpus"]
    assert (intel["vendor"], intel["unified"]) == ("intel", True)
    assert (amd["vendor"], amd["memory_total"], amd["driver"]) == ("amd", 2**37, "amdgpu")
    assert (nvidia["pci_id"], nvidia["bus_id"]) == ("10de:2330", "0000:04:00.0")


def test_devices_leave_out_what_cannot_be_read(kbit, plugins, tmp_path):
    env = plugins(gpu="two-gpus", gpu_old="crash")
    report = kbit.json("devices", env=env)
    assert [device["id"] for device in report["devices"]] == ["gpu:0", "gpu:1", "cpu:0"]
    assert report["devices"][0]["temperature_millicelsius"] == 45000
    assert "power_milliwatts" not in report["devices"][0]
    rows = kbit(
        "devices", "--backend", "gpu:0", env=env | {"KBIT_SYSROOT": tmp_path}
    ).stdout.splitlines()
    assert [row.split()[:9] for row in rows[1:]] == [
        ["*", "gpu:0", "1.00", "GB", "-", "-", "45", "C", "-"]
    ]


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_watch_repeats_until_interrupted(kbit, stop):
    arguments = ("devices", "--watch", "--json", "--backend", "cpu")
    with kbit.start(*arguments, stdout=subprocess.PIPE) as process:
        lines = [process.stdout.readline() for _ in range(2)]
        process.send_signal(stop)
        assert process.wait(timeout=60) == 0
    assert [json.loads(line)["selected"] for line in lines] == ["cpu:0", "cpu:0"]
