/* KFD, the PCI bus and DRM each show GPUs that the others may lack, and all three lead to the
 * device's own directory, which therefore is the key while they are gathered. */
#include "cli/doctor/gpus.h"

#include <stdlib.h>
#include <string.h>

#include "cli/support/output.h"
#include "common/platform/amd_sysfs.h"

enum {
    PCI_CLASS_DISPLAY = 0x03,
    PCI_CLASS_ACCELERATOR = 0x12, /* AMD's Instinct cards */
    PCI_CLASS_SHIFT = 16,
    NAME_CAPACITY = 128,
    NAME_LIST_CAPACITY = 1 << 17,
};

#define INTEL_INTEGRATED_ADDRESS "0000:00:02.0"

typedef struct {
    const char *sysroot;
    json_t *by_directory;
} survey;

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

static void set_driver(json_t *gpu, const char *sysroot, const char *directory) {
    const sysfs_path driver = sysfs_read_link(directory, "driver");
    set_first_line(gpu, "driver", sysfs_last_part(driver.text));
    if (driver.text[0])
        set_from_file(gpu, "driver_version",
                      sysfs_join("%s/sys/module/%s", sysroot, sysfs_last_part(driver.text)).text,
                      "version");
}

static json_t *add_gpu(survey *found, gpu_vendor maker, const char *directory, int64_t device_id) {
    json_t *gpu = gpu_create(maker, device_id);
    if (strchr(sysfs_last_part(directory), ':'))
        member_format(gpu, "bus_id", "%s", sysfs_last_part(directory));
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
    json_t *gpu = add_gpu(found, GPU_AMD, amd->directory.text, amd->device_id);
    set_amd_name(gpu, found->sysroot, amd);
    set_first_line(gpu, "arch", amd->arch);
    set_first_line(gpu, "bus_id", amd->bus_id);
    if (amd->partitions > 0 || amd->vram_total >= 0) /* a replayed tree may lack the link */
        member_format(gpu, "driver", "amdgpu");
    if (amd->arch[0] || amd->unified)
        json_object_set_new(gpu, "unified", json_boolean(amd->unified));
    if (amd->render_minor > 0)
        member_format(gpu, "render_node", "/dev/dri/renderD%lld", (long long)amd->render_minor);
    gpu_set_memory(gpu, amd->memory_total);
    member_set_figure(gpu, "memory_dedicated", amd->vram_total);
    member_set_figure(gpu, "memory_shared", amd->gtt_total);
    member_set_figure(gpu, "compute_units", amd->compute_units);
    member_set_figure(gpu, "wave_size", amd->wave_size);
    member_set_figure(gpu, "partitions", amd->partitions);
    kbit_device_usage usage = UNKNOWN_USAGE;
    amd_gpu_read_usage(amd, &usage);
    inventory_set_usage(gpu, &usage);
}

static void add_other(survey *found, gpu_vendor maker, const char *directory) {
    json_t *gpu = add_gpu(found, maker, directory, sysfs_read_number(directory, "device"));
    if (maker == GPU_INTEL) {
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
    const gpu_vendor maker = gpu_vendor_with_id(sysfs_read_number(directory.text, "vendor"));
    const int64_t class_code = sysfs_read_number(directory.text, "class");
    const int64_t base_class = class_code < 0 ? 0 : class_code >> PCI_CLASS_SHIFT;
    const bool is_gpu = has_render_node || base_class == PCI_CLASS_DISPLAY ||
                        (base_class == PCI_CLASS_ACCELERATOR && maker == GPU_AMD);
    if (is_gpu && maker != GPU_OTHER && !json_object_get(found->by_directory, directory.text)) {
        if (maker == GPU_AMD) {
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
json_t *gpus_find(json_t *gpus, const json_t *device) {
    const char *bus_id = member_text(device, "bus_id");
    if (!*bus_id)
        return NULL;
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
