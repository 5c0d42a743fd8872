/* KFD, the PCI bus and DRM each show GPUs that the others may lack, and all three lead to the
 * device's own directory, which therefore is the key while they are gathered. */
#include "cli/gpus.h"

#include <stdlib.h>
#include <string.h>

#include "cli/output.h"
#include "common/amd_sysfs.h"

enum {
    PCI_CLASS_DISPLAY = 0x03,
    PCI_CLASS_ACCELERATOR = 0x12, /* AMD's Instinct cards */
    PCI_CLASS_SHIFT = 16,
    NAME_CAPACITY = 128,
    NAME_LIST_CAPACITY = 1 << 17,
};

#define INTEL_INTEGRATED_ADDRESS "0000:00:02.0"

typedef enum { AMD, NVIDIA, INTEL, VENDOR_COUNT } vendor;

static const struct {
    int pci_id;
    const char *name, *label, *backend;
} vendors[VENDOR_COUNT] = {
    [AMD] = {0x1002, "amd", "AMD", "hip"},
    [NVIDIA] = {0x10de, "nvidia", "NVIDIA", "cuda"},
    [INTEL] = {0x8086, "intel", "Intel", "xpu"},
};

typedef struct {
    const char *sysroot;
    json_t *by_directory;
} survey;

static vendor vendor_of(const json_t *gpu) {
    vendor maker = AMD;
    while (maker < INTEL && !member_is(gpu, "vendor", vendors[maker].name))
        maker++;
    return maker;
}

const char *gpu_backend(const json_t *gpu) {
    return vendors[vendor_of(gpu)].backend;
}

gpu_title gpu_title_of(const json_t *gpu) {
    gpu_title title;
    const char *pci_id = member_text(gpu, "pci_id");
    if (*member_text(gpu, "name"))
        snprintf(title.text, sizeof title.text, "%s", member_text(gpu, "name"));
    else
        snprintf(title.text, sizeof title.text, "%s GPU%s%s", vendors[vendor_of(gpu)].label,
                 *pci_id ? " " : "", pci_id);
    return title;
}

static void set_first_line(json_t *gpu, const char *key, const char *text) {
    const int length = (int)strcspn(text, "\r\n");
    if (length)
        member_format(gpu, key, "%.*s", length, text);
}

static void set_from_file(json_t *gpu, const char *key, const char *directory, const char *name) {
    char text[NAME_CAPACITY];
    sysfs_read_text(directory, name, text, sizeof text);
    set_first_line(gpu, key, text);
}

static void set_memory(json_t *gpu, int64_t bytes) {
    member_set_figure(gpu, "memory_total", bytes);
    member_set_figure(gpu, "advised_budget", advised_budget(bytes, member_flag(gpu, "unified")));
}

static void set_driver(json_t *gpu, const char *sysroot, const char *directory) {
    const sysfs_path driver = sysfs_read_link(directory, "driver");
    set_first_line(gpu, "driver", sysfs_last_part(driver.text));
    if (driver.text[0])
        set_from_file(gpu, "driver_version",
                      sysfs_join("%s/sys/module/%s", sysroot, sysfs_last_part(driver.text)).text,
                      "version");
}

static json_t *add_gpu(survey *found, vendor maker, const char *directory, int64_t device_id) {
    json_t *gpu = json_pack("{ss sn sn sn sb si sn sn sn sn sn sn s[]}", "vendor",
                            vendors[maker].name, "name", "arch", "unified", "preferred", false,
                            "memory_total", 0, "advised_budget", "bus_id", "pci_id", "driver",
                            "driver_version", "render_node", "devices");
    if (strchr(sysfs_last_part(directory), ':'))
        member_format(gpu, "bus_id", "%s", sysfs_last_part(directory));
    if (device_id >= 0)
        member_format(gpu, "pci_id", "%04x:%04x", (unsigned)vendors[maker].pci_id,
                      (unsigned)device_id);
    set_driver(gpu, found->sysroot, directory);
    const sysfs_path spare_key = sysfs_join("%zu", json_object_size(found->by_directory));
    const char *key = *directory ? directory : spare_key.text;
    return json_object_set_new_nocheck(found->by_directory, key, gpu) == 0 ? gpu : NULL;
}

/* Only some cards hold their name. libdrm lists the others by device and revision. */
static void set_amd_name(json_t *gpu, const char *sysroot, const amd_gpu *amd) {
    static char names[NAME_LIST_CAPACITY];
    char key[32];
    snprintf(key, sizeof key, "%04X,\t%02X,", (unsigned)amd->device_id,
             (unsigned)sysfs_read_number(amd->directory.text, "revision"));
    sysfs_read_text(sysfs_join("%s/usr/share/libdrm", sysroot).text, "amdgpu.ids", names,
                    sizeof names);
    set_first_line(gpu, "name", sysfs_field(names, key));
    if (!*member_text(gpu, "name"))
        set_from_file(gpu, "name", amd->directory.text, "product_name");
}

static void add_amd(survey *found, const amd_gpu *amd) {
    json_t *gpu = add_gpu(found, AMD, amd->directory.text, amd->device_id);
    set_amd_name(gpu, found->sysroot, amd);
    set_first_line(gpu, "arch", amd->arch);
    set_first_line(gpu, "bus_id", amd->bus_id);
    if (amd->partitions > 0 || amd->vram_total >= 0) /* a replayed tree may lack the link */
        member_format(gpu, "driver", "amdgpu");
    if (amd->arch[0] || amd->unified)
        json_object_set_new(gpu, "unified", json_boolean(amd->unified));
    if (amd->render_minor > 0)
        member_format(gpu, "render_node", "/dev/dri/renderD%lld", (long long)amd->render_minor);
    set_memory(gpu, amd->memory_total);
    member_set_figure(gpu, "memory_dedicated", amd->vram_total);
    member_set_figure(gpu, "memory_shared", amd->gtt_total);
    member_set_figure(gpu, "compute_units", amd->compute_units);
    member_set_figure(gpu, "wave_size", amd->wave_size);
    member_set_figure(gpu, "partitions", amd->partitions);
    kbit_device_usage usage = UNKNOWN_USAGE;
    amd_gpu_read_usage(amd, &usage);
    inventory_set_usage(gpu, &usage);
}

static void add_other(survey *found, vendor maker, const char *directory) {
    json_t *gpu = add_gpu(found, maker, directory, sysfs_read_number(directory, "device"));
    if (maker == INTEL) {
        json_object_set_new(gpu, "unified",
                            json_boolean(member_is(gpu, "bus_id", INTEL_INTEGRATED_ADDRESS)));
    } else {
        char facts[SYSFS_PAGE];
        sysfs_read_text(
            sysfs_join("%s/proc/driver/nvidia/gpus/%s", found->sysroot, sysfs_last_part(directory))
                .text,
            "information", facts, sizeof facts);
        set_first_line(gpu, "name", sysfs_field(facts, "Model:"));
    }
    kbit_device_usage usage = UNKNOWN_USAGE;
    sysfs_read_sensors(directory, &usage);
    inventory_set_usage(gpu, &usage);
}

/* Adds the device if it is a GPU of a known vendor. Returns its entry, or NULL. */
static json_t *consider(survey *found, const char *path, bool has_render_node) {
    const sysfs_path directory = sysfs_resolve(path);
    const int64_t vendor_id = sysfs_read_number(directory.text, "vendor");
    vendor maker = AMD;
    while (maker < VENDOR_COUNT && vendors[maker].pci_id != vendor_id)
        maker++;
    const int64_t class_code = sysfs_read_number(directory.text, "class");
    const int64_t base_class = class_code < 0 ? 0 : class_code >> PCI_CLASS_SHIFT;
    const bool is_gpu = has_render_node || base_class == PCI_CLASS_DISPLAY ||
                        (base_class == PCI_CLASS_ACCELERATOR && maker == AMD);
    if (is_gpu && maker < VENDOR_COUNT && !json_object_get(found->by_directory, directory.text)) {
        if (maker == AMD) {
            const amd_gpu amd = amd_gpu_from_directory(directory.text);
            add_amd(found, &amd);
        } else {
            add_other(found, maker, directory.text);
        }
    }
    return json_object_get(found->by_directory, directory.text);
}

static void visit_pci_device(const char *path, void *found) {
    consider(found, path, false);
}

static void visit_render_node(const char *path, void *found) {
    json_t *gpu = consider(found, sysfs_join("%s/device", path).text, true);
    if (gpu && !*member_text(gpu, "render_node"))
        member_format(gpu, "render_node", "/dev/dri/%s", sysfs_last_part(path));
}

static json_t *sorted_by_address(json_t *by_directory) {
    json_t *gpus = json_array();
    const char *directory;
    json_t *gpu;
    json_object_foreach(by_directory, directory, gpu) {
        size_t place = json_array_size(gpus);
        while (place > 0 && strcmp(member_text(json_array_get(gpus, place - 1), "bus_id"),
                                   member_text(gpu, "bus_id")) > 0)
            place--;
        json_array_insert(gpus, place, gpu);
    }
    return gpus;
}

json_t *gpus_list(const char *sysroot) {
    survey found = {.sysroot = sysroot, .by_directory = json_object()};
    amd_gpu *amd;
    const int count = amd_gpu_list(sysroot, &amd);
    for (int i = 0; i < count; i++)
        add_amd(&found, &amd[i]);
    free(amd);
    sysfs_each(sysfs_join("%s/sys/bus/pci/devices", sysroot).text, "", visit_pci_device, &found);
    sysfs_each(sysfs_join("%s/sys/class/drm", sysroot).text, "renderD", visit_render_node, &found);
    json_t *gpus = sorted_by_address(found.by_directory);
    json_decref(found.by_directory);
    return gpus;
}

/* A partition has its GPU's address with another function, so an exact match is only preferred. */
static json_t *find_by_address(json_t *gpus, const char *bus_id) {
    json_t *same_slot = NULL, *gpu;
    size_t i;
    json_array_foreach(gpus, i, gpu) {
        if (member_is(gpu, "bus_id", bus_id))
            return gpu;
        if (!same_slot && !strncmp(member_text(gpu, "bus_id"), bus_id, strcspn(bus_id, ".") + 1))
            same_slot = gpu;
    }
    return same_slot;
}

static void copy_missing(json_t *to, const json_t *from, const char *key) {
    const json_t *known = json_object_get(to, key);
    if ((!known || json_is_null(known)) && json_object_get(from, key))
        json_object_set(to, key, json_object_get(from, key));
}

void gpus_attach_device(json_t *gpus, json_t *device) {
    static const char *const shared_facts[] = {
        "name", "arch", "load_percent", "temperature_millicelsius", "power_milliwatts", NULL,
    };
    const char *bus_id = member_text(device, "bus_id");
    json_t *gpu = *bus_id ? find_by_address(gpus, bus_id) : NULL;
    if (!gpu)
        return;
    json_array_append(json_object_get(gpu, "devices"), json_object_get(device, "id"));
    for (const char *const *key = shared_facts; *key; key++) {
        copy_missing(gpu, device, *key);
        copy_missing(device, gpu, *key);
    }
    if (json_is_null(json_object_get(gpu, "unified")))
        json_object_set_new(gpu, "unified",
                            json_boolean(member_is(device, "kind", "integrated-gpu")));
    if (member_number(gpu, "memory_total") == 0) {
        set_memory(gpu, member_number(device, "memory_total"));
        copy_missing(gpu, device, "memory_free");
    }
}

/* As the library ranks devices: discrete first, then by the backend's name. */
static bool outranks(const json_t *gpu, const json_t *other) {
    if (member_flag(gpu, "unified") != member_flag(other, "unified"))
        return member_flag(other, "unified");
    return strcmp(gpu_backend(gpu), gpu_backend(other)) < 0;
}

void gpus_mark_preferred(json_t *gpus) {
    json_t *best = NULL, *gpu;
    size_t i;
    json_array_foreach(gpus, i, gpu) {
        if (!best || outranks(gpu, best))
            best = gpu;
    }
    if (best)
        json_object_set_new(best, "preferred", json_true());
}
