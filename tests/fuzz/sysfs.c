/* The input is the contents of the files below, in their order, with a bar between two. A file
 * without contents is missing. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "common/platform/amd_sysfs.h"
#include "tests/fuzz/examine.h"

#define ADDRESS "0000:03:00.0"
#define CARD "sys/bus/pci/devices/" ADDRESS "/"
#define GRAPHICS_CORE CARD "ip_discovery/die/0/GC/0/"

static const char *const files[] = {
    "sys/class/kfd/kfd/topology/nodes/1/properties",
    "sys/class/kfd/kfd/topology/nodes/2/properties",
    CARD "vendor",
    CARD "class",
    CARD "device",
    CARD "revision",
    CARD "product_name",
    CARD "mem_info_vram_total",
    CARD "mem_info_vram_used",
    CARD "mem_info_gtt_total",
    CARD "mem_info_gtt_used",
    CARD "gpu_busy_percent",
    CARD "gpu_metrics",
    CARD "power/runtime_status",
    CARD "hwmon/hwmon0/temp1_input",
    CARD "hwmon/hwmon0/power1_average",
    GRAPHICS_CORE "major",
    GRAPHICS_CORE "minor",
    GRAPHICS_CORE "revision",
    "usr/share/libdrm/amdgpu.ids",
    "proc/driver/nvidia/gpus/" ADDRESS "/information",
    "proc/sys/kernel/osrelease",
    "proc/meminfo",
    "proc/cpuinfo",
    "proc/self/cgroup",
    "sys/fs/cgroup/a/cpu.max",
    "sys/fs/cgroup/a/memory.max",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us",
    "sys/devices/system/cpu/cpu0/cache/index2/size",
    "sys/devices/system/cpu/cpu0/cache/index2/level",
};

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    for (size_t i = 0; i < sizeof files / sizeof *files; i++) {
        char *text = take_text(&data, &size, "|");
        if (*text)
            scratch_write(files[i], text, strlen(text));
        else
            unlink(in_scratch(files[i]).text);
        free(text);
    }
    const scratch_path root = in_scratch(".");
    const int gpus = examine_machine(root.text);
    EXPECT(gpus >= 0);
    input_was_accepted = gpus > 0;
    amd_gpu gpu;
    if (amd_gpu_find(root.text, ADDRESS, &gpu)) {
        kbit_device_usage usage = {sizeof usage, -1, -1, -1, -1, -1};
        amd_gpu_read_usage(&gpu, &usage);
        EXPECT(usage.memory_free >= -1 && usage.memory_free <= gpu.memory_total);
    }
    return 0;
}
