/* Why a GPU that the system shows is not a working device. Every fault that can be seen is listed,
 * in the order in which to mend them. The search for a runtime is its plugin's. */
#include <string.h>

#include "cli/doctor/doctor.h"
#include "common/platform/shell.h"

#define MISSING_PREFIX "runtime missing: "
#define OLD_DRIVER "driver is too old"

typedef enum { RUNTIME_UNKNOWN, RUNTIME_MISSING, RUNTIME_BROKEN, RUNTIME_PRESENT } runtime_state;

/* How the plugins word a search for the vendor's library that failed, or was not made. */
static const struct {
    const char *phrase;
    runtime_state state;
} runtime_phrases[] = {
    {MISSING_PREFIX, RUNTIME_MISSING},
    {"libcuda.so.1 cannot be loaded", RUNTIME_MISSING},
    {"no Level Zero", RUNTIME_MISSING},
    {"runtime broken", RUNTIME_BROKEN},
    {"the Level Zero loader lacks", RUNTIME_BROKEN},
    {"no AMD GPU", RUNTIME_UNKNOWN},
    {"no Intel GPU", RUNTIME_UNKNOWN},
};

#define DROP_FROM_LIBRARY_PATH(word)                                                               \
    "run: export LD_LIBRARY_PATH=$(echo \"$LD_LIBRARY_PATH\" | tr : '\\n' | grep -v " word         \
    " | paste -sd:)"

/* Faults of NVIDIA's driver that the cuda plugin's reason names, and the commands that mend them.
 */
static const struct {
    const char *phrase, *code, *remedy;
} nvidia_faults[] = {
    {"is the toolkit's stub", "stub-library", DROP_FROM_LIBRARY_PATH("stubs")},
    {OLD_DRIVER, "old-driver",
     "install a newer driver on the host and reboot; on Ubuntu, run: sudo ubuntu-drivers install"},
    {"unsupported display driver", "driver-mismatch",
     "the library and the kernel module differ, as they do after an update; run: sudo reboot"},
    {"forward compatibility was attempted", "driver-mismatch",
     "after a driver update, reboot; otherwise " DROP_FROM_LIBRARY_PATH("compat")},
    {"system not yet initialized", "no-fabric-manager",
     "on the host, run: sudo systemctl start nvidia-fabricmanager"},
};

json_t *doctor_add_finding(const gpu_diagnosis *subject, const char *code) {
    json_t *finding = json_pack("{ss ss ss}", "code", code, "reason", "", "remedy", "");
    json_t *findings = json_object_get(subject->gpu, "findings");
    return json_array_append_new(findings, finding) == 0 ? finding : NULL;
}

static runtime_state runtime_of(const json_t *plugin) {
    if (member_is(plugin, "state", "ready"))
        return RUNTIME_PRESENT;
    if (!member_is(plugin, "state", "no-device"))
        return member_is(plugin, "state", "failed") ? RUNTIME_BROKEN : RUNTIME_UNKNOWN;
    for (size_t i = 0; i < sizeof runtime_phrases / sizeof *runtime_phrases; i++)
        if (strstr(member_text(plugin, "reason"), runtime_phrases[i].phrase))
            return runtime_phrases[i].state;
    return RUNTIME_PRESENT;
}

bool doctor_runtime_present(const gpu_diagnosis *subject) {
    return runtime_of(subject->plugin) == RUNTIME_PRESENT;
}

/* A variant for older drivers comes later, and knows more than a file that the driver refused. */
static bool came_further(const json_t *later, const json_t *earlier) {
    return member_is(later, "state", "no-device") &&
           (member_is(earlier, "state", "failed") ||
            strstr(member_text(earlier, "reason"), OLD_DRIVER));
}

/* The file that has devices; else the one that came furthest; else the first. */
static const json_t *find_plugin(const json_t *report, const char *backend) {
    const json_t *best = NULL, *plugin;
    size_t i;
    json_array_foreach(json_object_get(report, "plugins"), i, plugin) {
        if (!member_is(plugin, "name", backend))
            continue;
        if (member_count(plugin, "devices"))
            return plugin;
        if (!best || came_further(plugin, best))
            best = plugin;
    }
    return best;
}

static void pass_on(const gpu_diagnosis *subject, const char *code, const char *reason) {
    json_t *finding = doctor_add_finding(subject, code);
    member_format(finding, "reason", "%s", reason);
    const char *remedy = member_text(subject->plugin, "remedy");
    if (*remedy)
        member_format(finding, "remedy", "%s", remedy);
    else
        member_format(finding, "remedy",
                      "for more detail, run: " SHELL_RUN_WITH("KBIT_LOG=debug", "kbit doctor"));
}

static void report_missing_libcuda(const gpu_diagnosis *subject, json_t *finding) {
    const char *version = member_text(subject->gpu, "driver_version");
    const int series = (int)strspn(version, "0123456789");
    member_format(finding, "reason",
                  "GPU present, runtime missing: the kernel driver is loaded, and its libcuda.so.1 "
                  "is not on the loader's path");
    if (doctor_in_container(subject->sysroot))
        member_format(finding, "remedy",
                      "start the container with: --gpus all -e "
                      "NVIDIA_DRIVER_CAPABILITIES=compute,utility");
    else
        member_format(finding, "remedy",
                      "on Debian, run: sudo apt install libcuda1; on Ubuntu: sudo apt install "
                      "libnvidia-compute-%.*s",
                      series ? series : (int)strlen("VERSION"), series ? version : "VERSION");
}

static void report_missing_runtime(const gpu_diagnosis *subject) {
    json_t *finding = doctor_add_finding(subject, "runtime-missing");
    if (member_is(subject->gpu, "vendor", "nvidia")) {
        report_missing_libcuda(subject, finding);
        return;
    }
    const char *reason = member_text(subject->plugin, "reason");
    const char *said = strstr(reason, MISSING_PREFIX);
    member_format(finding, "reason", "GPU present, " MISSING_PREFIX "%s",
                  said ? said + strlen(MISSING_PREFIX) : reason);
    member_format(finding, "remedy", "%s", member_text(subject->plugin, "remedy"));
}

static void report_missing_plugin(const gpu_diagnosis *subject) {
    json_t *finding = doctor_add_finding(subject, "plugin-missing");
    const char *backend = gpu_backend(subject->gpu);
    if (!doctor_can_build(backend)) {
        member_format(finding, "reason", "kbit has no %s plugin for this system", backend);
        member_format(finding, "remedy", "to use this GPU, run kbit on Linux");
        return;
    }
    member_format(finding, "reason", "the %s plugin, which serves this GPU, is not installed",
                  backend);
    member_format(finding, "remedy",
                  "add its directory to KBIT_PLUGIN_PATH, or build kbit with: meson setup build "
                  "-D%s=enabled",
                  backend);
}

static bool check_nvidia_library(const gpu_diagnosis *subject) {
    const char *reason = member_text(subject->plugin, "reason");
    for (size_t i = 0; i < sizeof nvidia_faults / sizeof *nvidia_faults; i++) {
        if (!member_is(subject->gpu, "vendor", "nvidia") ||
            !strstr(reason, nvidia_faults[i].phrase))
            continue;
        json_t *finding = doctor_add_finding(subject, nvidia_faults[i].code);
        member_format(finding, "reason", "%s", reason);
        member_format(finding, "remedy", "%s", nvidia_faults[i].remedy);
        return true;
    }
    return false;
}

/* `explained` is whether a fault outside the plugin already accounts for its lack of a device. */
static void check_plugin(const gpu_diagnosis *subject, bool explained) {
    const json_t *plugin = subject->plugin;
    if (!plugin) {
        report_missing_plugin(subject);
    } else if (member_is(plugin, "state", "not-selected")) {
        pass_on(subject, "not-selected", "the list of backends leaves this GPU's plugin out");
    } else if (runtime_of(plugin) == RUNTIME_MISSING) {
        /* libcuda comes with the kernel driver, so installing that mends both. */
        if (!member_is(subject->gpu, "vendor", "nvidia") ||
            member_is(subject->gpu, "driver", "nvidia"))
            report_missing_runtime(subject);
    } else if (runtime_of(plugin) == RUNTIME_BROKEN) {
        pass_on(subject, "plugin-failed", member_text(plugin, "reason"));
    } else if (!check_nvidia_library(subject) && !explained) {
        pass_on(subject, "refused",
                member_is(plugin, "state", "ready")
                    ? "its plugin serves other GPUs, and does not list this one"
                    : member_text(plugin, "reason"));
    }
}

static void check_devices(const gpu_diagnosis *subject) {
    size_t i;
    const json_t *device;
    json_array_foreach(json_object_get(subject->plugin, "devices"), i, device) {
        if (member_lists(subject->gpu, "devices", member_text(device, "id")) &&
            *member_text(device, "error"))
            pass_on(subject, "refused", member_text(device, "error"));
    }
}

/* Such a device may be any of its vendor's GPUs, so none of them can be called unserved. */
static bool has_device_without_address(const json_t *plugin) {
    size_t i;
    const json_t *device;
    json_array_foreach(json_object_get(plugin, "devices"), i, device) {
        if (!*member_text(device, "bus_id"))
            return true;
    }
    return false;
}

static void diagnose(const gpu_diagnosis *subject) {
    json_object_set_new(subject->gpu, "findings", json_array());
    if (member_count(subject->gpu, "devices")) {
        check_devices(subject);
    } else if (!has_device_without_address(subject->plugin)) {
        const bool unreachable = doctor_check_driver(subject) || doctor_check_access(subject);
        const bool hidden = doctor_check_visibility(subject);
        if (member_count(subject->report, "plugins")) /* or else nothing could be probed */
            check_plugin(subject, unreachable || hidden);
    }
    if (member_is(subject->gpu, "vendor", "amd")) {
        doctor_check_override(subject);
        doctor_check_shared_pool(subject);
    }
}

void doctor_diagnose(json_t *report, const char *sysroot) {
    json_t *gpus = json_object_get(report, "gpus");
    json_t *plugin, *device, *gpu;
    size_t i, j;
    json_array_foreach(json_object_get(report, "plugins"), i, plugin) {
        json_array_foreach(json_object_get(plugin, "devices"), j, device) {
            gpus_attach_device(gpus, device);
        }
    }
    gpus_mark_preferred(gpus);
    json_array_foreach(gpus, i, gpu) {
        diagnose(&(gpu_diagnosis){.gpu = gpu,
                                  .plugin = find_plugin(report, gpu_backend(gpu)),
                                  .report = report,
                                  .sysroot = sysroot});
    }
}
