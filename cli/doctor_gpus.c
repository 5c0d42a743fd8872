/* The GPUs in sysfs, whether or not a runtime is installed. A fact that cannot be read is null. */
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "cli/doctor.h"
#include "cli/output.h"

enum {
    PCI_VENDOR_AMD = 0x1002,
    PCI_VENDOR_NVIDIA = 0x10de,
    PCI_VENDOR_INTEL = 0x8086,
    PCI_CLASS_DISPLAY = 0x03,
    PCI_CLASS_ACCELERATOR = 0x12, /* AMD's Instinct cards */
    PCI_CLASS_SHIFT = 16,
};

#define INTEL_INTEGRATED_ADDRESS "0000:00:02.0"

static bool join(char path[PATH_MAX], const char *directory, const char *name) {
    return snprintf(path, PATH_MAX, "%s/%s", directory, name) < PATH_MAX;
}

/* -1 if the file is missing or holds no number. */
static long long read_number(const char *directory, const char *name) {
    char path[PATH_MAX];
    char text[32] = "";
    const int file = join(path, directory, name) ? open(path, O_RDONLY | O_NONBLOCK) : -1;
    if (file < 0)
        return -1;
    const ssize_t length = read(file, text, sizeof text - 1);
    close(file);
    char *end;
    const long long number = strtoll(text, &end, 0);
    return length > 0 && end != text ? number : -1;
}

static const char *last_part(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

static json_t *read_driver(const char *directory) {
    char path[PATH_MAX];
    char target[PATH_MAX] = "";
    if (!join(path, directory, "driver") || readlink(path, target, sizeof target - 1) <= 0)
        return json_null();
    return cli_json_text(last_part(target));
}

static const char *vendor_name(long long vendor) {
    return vendor == PCI_VENDOR_AMD      ? "amd"
           : vendor == PCI_VENDOR_NVIDIA ? "nvidia"
           : vendor == PCI_VENDOR_INTEL  ? "intel"
                                         : NULL;
}

/* NULL unless the device in `directory` is a GPU of a known vendor. */
static json_t *describe_gpu(const char *directory, bool has_render_node) {
    const long long vendor = read_number(directory, "vendor");
    const long long class_code = read_number(directory, "class");
    const long long base_class = class_code < 0 ? 0 : class_code >> PCI_CLASS_SHIFT;
    const bool is_gpu = has_render_node || base_class == PCI_CLASS_DISPLAY ||
                        (base_class == PCI_CLASS_ACCELERATOR && vendor == PCI_VENDOR_AMD);
    if (!is_gpu || !vendor_name(vendor))
        return NULL;

    const char *address = last_part(directory);
    const long long device = read_number(directory, "device");
    const long long memory = read_number(directory, "mem_info_vram_total");
    char pci_id[32];
    snprintf(pci_id, sizeof pci_id, "%04x:%04x", (unsigned)vendor, (unsigned)device);
    json_t *unified = vendor == PCI_VENDOR_INTEL
                          ? json_boolean(strcmp(address, INTEL_INTEGRATED_ADDRESS) == 0)
                          : json_null();
    return json_pack("{ss sn so sI so ss? so}", "vendor", vendor_name(vendor), "arch", "unified",
                     unified, "memory_total", (json_int_t)(memory > 0 ? memory : 0), "bus_id",
                     cli_json_text(strchr(address, ':') ? address : NULL), "pci_id",
                     device >= 0 ? pci_id : NULL, "driver", read_driver(directory));
}

/* `gpus` is keyed by each device's real directory, since PCI and DRM both lead to it. */
static void scan(json_t *gpus, const char *sysroot, const char *list, bool render_nodes) {
    char directory[PATH_MAX];
    struct dirent **entries = NULL;
    const int count =
        join(directory, sysroot, list) ? scandir(directory, &entries, NULL, alphasort) : 0;
    for (int i = 0; i < count; i++) {
        const char *name = entries[i]->d_name;
        char entry[PATH_MAX], device[PATH_MAX], resolved[PATH_MAX];
        const bool wanted = render_nodes ? strstr(name, "renderD") == name : name[0] != '.';
        if (wanted && join(entry, directory, name) &&
            join(device, entry, render_nodes ? "device" : ".") && realpath(device, resolved))
            json_object_set_new_nocheck(gpus, resolved, describe_gpu(resolved, render_nodes));
        free(entries[i]);
    }
    free((void *)entries);
}

json_t *doctor_list_gpus(const char *sysroot) {
    json_t *by_directory = json_object();
    scan(by_directory, sysroot, "sys/bus/pci/devices", false);
    scan(by_directory, sysroot, "sys/class/drm", true);
    json_t *gpus = json_array();
    const char *directory;
    json_t *gpu;
    json_object_foreach(by_directory, directory, gpu) {
        json_array_append(gpus, gpu);
    }
    json_decref(by_directory);
    return gpus;
}
