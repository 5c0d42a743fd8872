"""What kbit doctor and kbit devices say of the GPUs in a constructed sysfs."""

import json
import os
import random
import signal
import subprocess

import pytest
from machines import (
    GIB,
    H100,
    INTEL_IGPU,
    MI300X,
    NODES,
    RAPHAEL,
    RX_7900_XTX,
    STRIX_HALO,
    STRIX_HALO_CARVED,
)

SENSORS = {"load_percent": 37, "temperature_millicelsius": 54000, "power_milliwatts": 85000}


def holds(entry, **wanted):
    assert {key: entry.get(key) for key in wanted} == wanted


@pytest.mark.parametrize(
    ("gpu", "arch", "unified", "total", "budget", "free"),
    [
        (STRIX_HALO, "gfx1151", True, 130023424000, 104018739200, 127875940352),
        (STRIX_HALO_CARVED, "gfx1151", True, 68719476736, 54975581388, 68451041280),
        (RX_7900_XTX, "gfx1100", False, 25753026560, 23177723904, 25484591104),
        (MI300X, "gfx942", False, 206141652992, 185527487692, 205873217536),
    ],
    ids=["strix-halo", "strix-halo-carved", "rx-7900-xtx", "mi300x"],
)
@pytest.mark.parametrize("command", ["doctor", "devices"])
def test_amd_machines(sandbox, command, gpu, arch, unified, total, budget, free):
    sandbox.machine(gpu)
    (found,) = sandbox.report(command)["gpus"]
    holds(found, vendor="amd", arch=arch, unified=unified, bus_id=gpu.address, driver="amdgpu")
    holds(found, memory_total=total, advised_budget=budget, memory_free=free, **SENSORS)
    holds(
        found,
        memory_dedicated=gpu.files["mem_info_vram_total"],
        memory_shared=gpu.files["mem_info_gtt_total"],
    )
    holds(found, compute_units=gpu.units, wave_size=gpu.wave, render_node="/dev/dri/renderD128")


def test_the_text_shows_both_pools(sandbox):
    sandbox.machine(STRIX_HALO_CARVED, ram=62 * GIB)
    text = sandbox.text("doctor")
    assert "68.7 GB unified, advised budget 55.0 GB" in text
    assert "68.7 GB dedicated (VRAM), 33.3 GB shared (GTT)" in text


def test_names(sandbox):
    sandbox.machine(RX_7900_XTX, H100, MI300X, STRIX_HALO)
    names = [gpu["name"] for gpu in sandbox.report()["gpus"]]
    assert names == [
        "AMD Radeon RX 7900 XTX",
        "NVIDIA H100 80GB HBM3",
        "AMD Instinct MI300X OAM",
        None,
    ]
    assert "AMD GPU 1002:1586, integrated" in sandbox.text("doctor")


@pytest.mark.parametrize(
    ("changes", "arch", "unified"),
    [
        ({"target": 90010}, "gfx90a", False),
        ({"target": 90012}, "gfx90c", True),
        ({"target": 110003}, "gfx1103", True),
        ({"target": 120001}, "gfx1201", False),
        ({"target": 90402, "device_id": 0x74A0}, "gfx942", True),
        ({"target": 130000, "files": {"gpu_metrics": "\x08\x01\x03\x00"}}, "gfx1300", True),
        ({"target": 130000, "files": {"gpu_metrics": "\x78\x00\x01\x03"}}, "gfx1300", False),
        ({"target": 0, "core": "11.0.3"}, "gfx1101", False),
        ({"target": 0, "core": "13.0.0"}, None, None),
    ],
)
def test_chips(sandbox, changes, arch, unified):
    sandbox.machine(RX_7900_XTX.but(**changes))
    holds(sandbox.gpu(), arch=arch, unified=unified)


def test_kfd_alone_is_enough(sandbox):
    machine = sandbox.machine()
    machine.remove("dev")
    machine.add_node(gfx_target_version=110501, drm_render_minor=129)
    machine.write("sys/class/drm/renderD129/device/mem_info_vram_total", 536870912)
    machine.write("sys/class/drm/renderD129/device/mem_info_gtt_total", 130023424000)
    holds(sandbox.gpu(), arch="gfx1151", unified=True, memory_total=130023424000, bus_id=None)
    assert list(sandbox.findings()) == ["plugin-missing"]


def test_partitions_are_one_gpu(sandbox):
    split = MI300X.but(partitions=8)
    sandbox.machine(split, split.but(address="0001:05:00.0"))
    sandbox.install("hip")
    devices = " ".join(f"d000{domain}:05:00.{part}" for domain in (0, 1) for part in range(8))
    first, second = sandbox.report(SCRIPTED_DEVICES=devices)["gpus"]
    holds(first, partitions=8, compute_units=304, memory_total=206141652992, findings=[])
    holds(second, bus_id="0001:05:00.0", devices=[f"hip:{index}" for index in range(8, 16)])


def test_the_discrete_gpu_is_the_default(sandbox):
    sandbox.machine(RAPHAEL, RX_7900_XTX)
    assert [gpu["preferred"] for gpu in sandbox.report()["gpus"]] == [False, True]
    sandbox.install("hip")
    report = sandbox.report(SCRIPTED_DEVICES="i0000:01:00.0 d0000:03:00.0")
    integrated, discrete = report["gpus"]
    assert report["selected"] == "hip:1"
    holds(integrated, arch="gfx1036", unified=True, devices=["hip:0"], findings=[])
    holds(discrete, arch="gfx1100", unified=False, devices=["hip:1"], findings=[])


def test_a_plugin_tells_what_sysfs_cannot(sandbox):
    sandbox.machine(INTEL_IGPU, H100)
    holds(sandbox.report()["gpus"][1], memory_total=0, arch=None, driver_version="580.95.05")
    sandbox.install("cuda")
    intel, nvidia = sandbox.report(SCRIPTED_DEVICES="d0000:04:00.0")["gpus"]
    holds(nvidia, memory_total=10**9, advised_budget=9 * 10**8, arch="chip1", unified=False)
    holds(intel, unified=True, preferred=False, devices=[])


@pytest.mark.parametrize(
    ("name", "key"),
    [
        ("gpu_busy_percent", "load_percent"),
        ("hwmon/hwmon4/temp1_input", "temperature_millicelsius"),
        ("hwmon/hwmon4/power1_average", "power_milliwatts"),
        ("mem_info_vram_used", "memory_free"),
    ],
)
@pytest.mark.parametrize("fault", ["missing", "unreadable", "pipe", "", "N/A", "12x", "9" * 30])
def test_a_bad_sensor_is_left_out(sandbox, name, key, fault):
    machine = sandbox.machine(
        RX_7900_XTX.but({name: None if fault in ("missing", "pipe") else fault})
    )
    path = f"{machine.directory(RX_7900_XTX)}/{name}"
    if fault == "unreadable":
        machine.make_unreadable(path)
    if fault == "pipe":
        os.mkfifo(machine.root / path)
    (gpu,) = sandbox.report("devices", PATH="")["gpus"]
    holds(gpu, **SENSORS | {"memory_free": 25484591104, key: None})
    assert key not in gpu


def test_a_sleeping_gpu_is_not_woken(sandbox):
    sandbox.machine(RX_7900_XTX.but({"power/runtime_status": "suspended"}))
    assert not SENSORS.keys() & sandbox.gpu().keys()


def test_the_table_has_served_and_unserved_gpus(sandbox):
    sandbox.machine(RX_7900_XTX, STRIX_HALO)
    sandbox.install("hip")
    text = sandbox.text("devices", SCRIPTED_DEVICES="d0000:03:00.0")
    rows = [" ".join(row.split()) for row in text.splitlines()]
    assert "* hip:0 1.00 GB - 37 % 54 C 85 W Scripted (chip1)" in rows
    assert (
        rows[-2]
        == "! 0000:c5:00.0 130 GB 128 GB 37 % 54 C 85 W AMD GPU 1002:1586 (gfx1151), unified"
    )
    assert "0000:03:00.0" not in text


def test_watch_follows_the_sensors(sandbox):
    machine = sandbox.machine(STRIX_HALO)
    arguments = ("devices", "--watch", "--json")
    with sandbox.kbit.start(
        *arguments, env=sandbox.environment({}), stdout=subprocess.PIPE
    ) as watch:
        try:
            loads = (json.loads(line)["gpus"][0].get("load_percent") for line in watch.stdout)
            assert next(loads) == 37
            machine.write(f"{machine.directory(STRIX_HALO)}/gpu_busy_percent", 99)
            assert any(next(loads) == 99 for _ in range(30))
        finally:
            watch.send_signal(signal.SIGINT)


@pytest.mark.parametrize("seed", range(10))
def test_a_damaged_tree_still_gives_a_report(sandbox, seed):
    chance = random.Random(seed)
    machine = sandbox.machine(RAPHAEL, MI300X.but(partitions=2), H100)
    junk = [b"", b"\xff\x1b[2J", b"-1", b"%d" % (2**63 - 1), b"7" * 9000, b"%s%n"]
    for path in sorted(machine.root.rglob("*")):
        if path.is_file() and (NODES in str(path) or chance.random() < 0.3):
            words = path.read_bytes().split(b"\n")
            damaged = (
                b" ".join([*line.split()[:-1], chance.choice(junk)])
                if chance.random() < 0.4
                else line
                for line in words
            )
            path.write_bytes(b"\n".join(damaged))
    report = sandbox.report()
    assert report["warnings"] == []
    assert all(0 <= (gpu["advised_budget"] or 0) <= gpu["memory_total"] for gpu in report["gpus"])
    assert "\x1b" not in sandbox.text("doctor") + sandbox.text("devices")


def test_a_mistyped_sysroot_is_named(sandbox):
    assert "KBIT_SYSROOT has no sys" in sandbox.report()["warnings"][0]
