"""Trees for KBIT_SYSROOT, generated from short descriptions.

They are constructed from the layout that the kernel documents for PCI, DRM, hwmon and KFD. None is
captured from hardware.
"""

import os
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path

GIB = 2**30
AMD, NVIDIA, INTEL = 0x1002, 0x10DE, 0x8086
NODES = "sys/class/kfd/kfd/topology/nodes"
FIRST_RENDER_MINOR = 128


@dataclass(frozen=True)
class Gpu:
    address: str
    device_id: int
    vendor: int = AMD
    driver: str | None = "amdgpu"
    pci_class: int = 0x030000
    target: int = 0  # gfx_target_version; with 0 it has no KFD node
    core: str = ""  # the graphics core's version
    units: int = 0
    wave: int = 32
    partitions: int = 1
    files: dict = field(default_factory=dict)

    def but(self, files=None, **changes):
        """A file whose value is None is left out."""
        return replace(self, files=self.files | (files or {}), **changes)


def pools(vram, gtt):
    return {
        "mem_info_vram_total": vram,
        "mem_info_vram_used": 2**28,
        "mem_info_gtt_total": gtt,
        "mem_info_gtt_used": 2 * GIB,
    }


def sensors(temperature="temp1_input", power="power1_average"):
    return {
        "gpu_busy_percent": 37,
        f"hwmon/hwmon4/{temperature}": 54_000,
        f"hwmon/hwmon4/{power}": 85_000_000,
    }


STRIX_HALO = Gpu(
    "0000:c5:00.0",
    0x1586,
    pci_class=0x038000,
    target=110501,
    core="11.5.1",
    units=40,
    files=pools(536870912, 130023424000) | sensors(power="power1_input"),
)
STRIX_HALO_CARVED = STRIX_HALO.but(pools(64 * GIB, 31 * GIB))
RX_7900_XTX = Gpu(
    "0000:03:00.0",
    0x744C,
    target=110000,
    core="11.0.0",
    units=96,
    files=pools(25753026560, 32 * GIB) | sensors() | {"revision": "0xc8"},
)
MI300X = Gpu(
    "0000:05:00.0",
    0x74A1,
    pci_class=0x120000,
    target=90402,
    core="9.4.3",
    units=304,
    wave=64,
    files=pools(206141652992, 1000 * GIB)
    | sensors("temp2_input", "power1_input")
    | {"product_name": "AMD Instinct MI300X OAM"},
)
RAPHAEL = Gpu(
    "0000:01:00.0", 0x164E, target=100306, core="10.3.6", units=2, files=pools(2**29, 32 * GIB)
)
H100 = Gpu("0000:04:00.0", 0x2330, NVIDIA, "nvidia", 0x030200)
INTEL_IGPU = Gpu("0000:00:02.0", 0x64A0, INTEL, "xe")


class Machine:
    def __init__(self, root, *gpus, ram=128 * GIB, kernel="6.14.0-29-generic"):
        self.root = Path(root)
        self.next_minor = FIRST_RENDER_MINOR
        self.node_count = 0
        self.write("proc/meminfo", f"MemTotal:       {ram // 1024} kB")
        self.write("proc/sys/kernel/osrelease", kernel)
        self.write(
            "usr/share/libdrm/amdgpu.ids",
            "1.0.0\n744C,\tC8,\tAMD Radeon RX 7900 XTX\n744C,\tCC,\tAMD Radeon RX 7900 XT",
        )
        self.write("dev/null", "")
        if any(gpu.driver == "amdgpu" for gpu in gpus):
            self.write("dev/kfd", "")
            self.add_node(
                cpu_cores_count=32, simd_count=0, gfx_target_version=0, drm_render_minor=0
            )
        for gpu in gpus:
            self.add(gpu)

    def write(self, name, value):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{value}\n")

    def link(self, name, target):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        (self.root / target).mkdir(parents=True, exist_ok=True)
        path.symlink_to(os.path.relpath(self.root / target, path.parent))

    def remove(self, *names):
        for path in (self.root / name for name in names):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)

    def directory(self, gpu):
        return f"sys/devices/pci0000:00/{gpu.address}"

    def add_node(self, **properties):
        lines = (f"{key} {value}" for key, value in properties.items())
        self.write(f"{NODES}/{self.node_count}/properties", "\n".join(lines))
        self.node_count += 1

    def add_render_node(self, directory):
        self.link(f"sys/class/drm/renderD{self.next_minor}/device", directory)
        self.write(f"dev/dri/renderD{self.next_minor}", "")
        self.next_minor += 1
        return self.next_minor - 1

    def add(self, gpu):
        directory = self.directory(gpu)
        ids = {"vendor": gpu.vendor, "device": gpu.device_id, "class": gpu.pci_class}
        for name, value in ids.items():
            self.write(f"{directory}/{name}", f"{value:#06x}")
        self.link(f"sys/bus/pci/devices/{gpu.address}", directory)
        if gpu.driver:
            self.link(f"{directory}/driver", f"sys/bus/pci/drivers/{gpu.driver}")
        if gpu.driver == "amdgpu":
            self.add_amd(gpu, directory)
        elif gpu.driver == "nvidia":
            self.write("dev/nvidiactl", "")
            self.write("sys/module/nvidia/version", "580.95.05")
            information = "Model: \t\t NVIDIA H100 80GB HBM3\nIRQ:   \t\t 18"
            self.write(f"proc/driver/nvidia/gpus/{gpu.address}/information", information)
        elif gpu.driver in ("nouveau", "i915", "xe"):
            self.add_render_node(directory)

    def add_amd(self, gpu, directory):
        for name, value in gpu.files.items():
            if value is not None:
                self.write(f"{directory}/{name}", value)
        if gpu.core:
            for name, part in zip(("major", "minor", "revision"), gpu.core.split("."), strict=True):
                self.write(f"{directory}/ip_discovery/die/0/GC/0/{name}", part)
        domain, bus, slot = (int(part, 16) for part in gpu.address[:-2].split(":"))
        simds_per_unit = 4 if gpu.wave == 64 else 2
        for partition in range(gpu.partitions):
            platform_device = f"sys/devices/platform/amdgpu_xcp_{self.next_minor}"
            minor = self.add_render_node(platform_device if partition else directory)
            if gpu.target:
                self.add_node(
                    cpu_cores_count=0,
                    simd_count=gpu.units * simds_per_unit // gpu.partitions,
                    wave_front_size=gpu.wave,
                    simd_per_cu=simds_per_unit,
                    gfx_target_version=gpu.target,
                    vendor_id=gpu.vendor,
                    device_id=gpu.device_id,
                    location_id=bus << 8 | slot << 3 | partition,
                    domain=domain,
                    drm_render_minor=minor,
                )

    def make_unreadable(self, name):
        """A directory in a file's place fails every read, even by root."""
        self.remove(name)
        (self.root / name).mkdir()

    def contain(self):
        """As a container that was given no device sees it."""
        self.write(".dockerenv", "")
        self.remove("dev/kfd", "dev/dri", "dev/nvidiactl")
        for node in range(1, self.node_count):
            self.make_unreadable(f"{NODES}/{node}/properties")
        return self
