/* Faults of the machine: the kernel driver, the device files, and an APU's share of RAM. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "cli/doctor/doctor.h"
#include "cli/support/output.h"
#include "common/platform/device_access.h"
#include "common/platform/sysfs.h"

/* The first kernel that serves an APU's allocations from the shared pool. */
#define SHARED_POOL_KERNEL "6.9.9"

enum { KIB = 1024, TTM_PAGE_BYTES = 4096 };

/* The kernel shares half of RAM by default. More is worth advising on a large machine only. */
static const double SMALL_SHARE = 0.6, ADVISED_SHARE = 0.8, LARGE_RAM_BYTES = 48e9;

typedef struct {
    const char *vendor;
    const char *drivers[2];
    const char *control_file; /* needed by all of its GPUs */
    bool needs_render_node;
    const char *install, *container_flags, *create_files;
} platform;

static const platform platforms[] = {
    {
        .vendor = "amd",
        .drivers = {"amdgpu", "amdgpu"},
        .control_file = "/dev/kfd",
        .needs_render_node = true,
        .install = "remove any nomodeset from the kernel's command line, and run: sudo modprobe "
                   "amdgpu; a new chip needs a newer kernel and firmware, as this shows: sudo "
                   "dmesg | grep amdgpu",
        .container_flags = AMD_CONTAINER_FLAGS,
    },
    {
        .vendor = "nvidia",
        .drivers = {"nvidia", "nvidia"},
        .control_file = "/dev/nvidiactl",
        .install = "install NVIDIA's driver and reboot; on Ubuntu, run: sudo ubuntu-drivers "
                   "install; if it is installed, Secure Boot may block it, as this shows: sudo "
                   "modprobe nvidia",
        .container_flags = NVIDIA_CONTAINER_FLAGS,
        .create_files = "sudo nvidia-modprobe -u -c 0",
    },
    {
        .vendor = "intel",
        .drivers = {"i915", "xe"},
        .needs_render_node = true,
        .install = "run: sudo modprobe -a i915 xe; a new chip needs a newer kernel and firmware, "
                   "as this shows: sudo dmesg | grep -E 'i915|xe '",
        .container_flags = INTEL_CONTAINER_FLAGS,
    },
};

static const platform *platform_of(const json_t *gpu) {
    const platform *last = &platforms[sizeof platforms / sizeof *platforms - 1];
    const platform *found = platforms;
    while (found < last && !member_is(gpu, "vendor", found->vendor))
        found++;
    return found;
}

static bool exists(const char *sysroot, const char *path) {
    return sysfs_has(sysfs_join("%s/.", sysroot).text, path);
}

const char doctor_driver_log_advice[] = "run: sudo dmesg | tail";

bool doctor_can_build(const char *backend) {
    (void)backend;
    return true;
}

bool doctor_lacks_sysfs(const char *sysroot) {
    return !sysfs_has(sysroot, "sys");
}

bool doctor_in_container(const char *sysroot) {
    return in_container(sysroot);
}

static void report_wrong_driver(const gpu_diagnosis *subject, const platform *system,
                                const char *where) {
    const char *driver = member_text(subject->gpu, "driver");
    json_t *finding = doctor_add_finding(subject, "wrong-driver");
    member_format(finding, "reason", "the %s driver holds this GPU, and kbit needs %s", driver,
                  system->drivers[0]);
    if (strcmp(driver, "nouveau") == 0)
        member_format(finding, "remedy",
                      "%srun: echo 'blacklist nouveau' | sudo tee /etc/modprobe.d/no-nouveau.conf "
                      "&& sudo update-initramfs -u; then %s",
                      where, system->install);
    else if (strcmp(driver, "radeon") == 0)
        member_format(finding, "remedy",
                      "that driver serves chips too old for ROCm, so use the CPU: export "
                      "KBIT_BACKEND=cpu");
    else
        member_format(finding, "remedy",
                      "%sif no virtual machine needs it, remove the setting that this finds, and "
                      "reboot: grep -r -e vfio -e pci-stub /etc/modprobe.d /proc/cmdline",
                      where);
}

bool doctor_check_driver(const gpu_diagnosis *subject) {
    const platform *system = platform_of(subject->gpu);
    if (member_is(subject->gpu, "driver", system->drivers[0]) ||
        member_is(subject->gpu, "driver", system->drivers[1]))
        return false;
    const char *where = doctor_in_container(subject->sysroot) ? "on the host, " : "";
    if (*member_text(subject->gpu, "driver")) {
        report_wrong_driver(subject, system, where);
        return true;
    }
    json_t *finding = doctor_add_finding(subject, "no-driver");
    member_format(finding, "reason", "GPU present, and no kernel driver holds it");
    member_format(finding, "remedy", "%s%s", where, system->install);
    return true;
}

static json_t *add_inaccessible(const gpu_diagnosis *subject, const char *what,
                                access_advice advice) {
    json_t *finding = doctor_add_finding(subject, "inaccessible");
    member_format(finding, "reason", "%sGPU inaccessible: %s %s",
                  doctor_runtime_present(subject) ? "Runtime present, " : "", what, advice.reason);
    member_format(finding, "remedy", "%s", advice.remedy);
    return finding;
}

static bool check_file(const gpu_diagnosis *subject, const char *file) {
    const int error = file && *file ? device_access_error(subject->sysroot, file) : 0;
    if (!error)
        return false;
    const platform *system = platform_of(subject->gpu);
    json_t *finding = add_inaccessible(
        subject, file, device_access_advise(subject->sysroot, file, system->container_flags));
    if (error == ENOENT && system->create_files && !in_container(subject->sysroot))
        member_format(finding, "remedy", "run: %s; %s", system->create_files,
                      member_text(finding, "remedy"));
    return true;
}

static void note_unreadable_node(const char *node, void *any) {
    char start[2];
    if (!sysfs_read_text(node, "properties", start, sizeof start))
        *(bool *)any = true;
}

/* The kernel hides a KFD node from a cgroup that may not use it, and makes none for a chip that it
 * cannot compute on. */
static bool has_hidden_node(const char *sysroot) {
    bool any = false;
    sysfs_each(sysfs_join("%s/sys/class/kfd/kfd/topology/nodes", sysroot).text, "",
               note_unreadable_node, &any);
    return any;
}

bool doctor_check_access(const gpu_diagnosis *subject) {
    const platform *system = platform_of(subject->gpu);
    const bool lacks_node = member_number(subject->gpu, "partitions") == 0;
    const bool contained = doctor_in_container(subject->sysroot);
    if (lacks_node && !contained && !has_hidden_node(subject->sysroot)) {
        json_t *finding = doctor_add_finding(subject, "no-compute");
        member_format(finding, "reason",
                      "amdgpu holds this GPU, and its compute interface, KFD, does not list it");
        member_format(finding, "remedy",
                      "a new chip needs a newer kernel, and an old one a slot with PCIe atomics; "
                      "to see which, run: sudo dmesg | grep -i kfd");
        return true;
    }
    /* A replayed tree without /dev says nothing about access. */
    if ((contained || exists(subject->sysroot, "dev")) &&
        (check_file(subject, system->control_file) ||
         (system->needs_render_node &&
          check_file(subject, member_text(subject->gpu, "render_node")))))
        return true;
    if (lacks_node)
        add_inaccessible(
            subject, "its KFD node",
            advise_container(subject->sysroot, "cannot be read", system->container_flags));
    return lacks_node;
}

static bool check_kernel_shares_memory(const gpu_diagnosis *subject) {
    char release[64];
    const bool too_old = sysfs_read_text(sysfs_join("%s/proc/sys/kernel", subject->sysroot).text,
                                         "osrelease", release, sizeof release) &&
                         strverscmp(release, SHARED_POOL_KERNEL) < 0;
    /* Only AMD's own build of the driver has a version, and it is newer than its kernel. */
    const int64_t dedicated = member_number(subject->gpu, "memory_dedicated");
    if (!too_old || *member_text(subject->gpu, "driver_version") || dedicated < 0 ||
        dedicated >= member_number(subject->gpu, "memory_total"))
        return false;
    json_t *finding = doctor_add_finding(subject, "old-kernel");
    member_format(finding, "reason",
                  "Linux %s keeps the GPU's own allocations within the dedicated %s", release,
                  cli_size((double)dedicated).text);
    member_format(finding, "remedy",
                  "install Linux 6.10 or later; on Ubuntu 24.04, run: sudo apt "
                  "install linux-generic-hwe-24.04");
    return true;
}

void doctor_check_shared_pool(const gpu_diagnosis *subject) {
    if (!member_flag(subject->gpu, "unified") || !member_flag(subject->gpu, "preferred") ||
        check_kernel_shares_memory(subject))
        return;
    char figures[SYSFS_PAGE];
    sysfs_read_text(sysfs_join("%s/proc", subject->sysroot).text, "meminfo", figures,
                    sizeof figures);
    const double ram = (double)sysfs_field_number(figures, "MemTotal:") * KIB;
    const double usable = (double)member_number(subject->gpu, "memory_total");
    if (ram < LARGE_RAM_BYTES || usable <= 0 || usable >= SMALL_SHARE * ram)
        return;
    json_t *finding = doctor_add_finding(subject, "small-shared-pool");
    member_format(finding, "reason", "the GPU may use only %s of the %s of RAM",
                  cli_size(usable).text, cli_size(ram).text);
    member_format(finding, "remedy",
                  "for %s, run this and reboot: echo 'options %s pages_limit=%.0f' | sudo tee "
                  "/etc/modprobe.d/ttm.conf && sudo update-initramfs -u",
                  cli_size(ADVISED_SHARE * ram).text,
                  exists(subject->sysroot, "sys/module/amdttm") ? "amdttm" : "ttm",
                  ADVISED_SHARE * ram / TTM_PAGE_BYTES);
}
