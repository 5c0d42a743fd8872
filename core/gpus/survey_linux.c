/* KFD, the PCI bus and DRM each show GPUs that the others may lack, and all three lead to the
 * device's own directory, which therefore is the key while they are gathered. */
#include "core/gpus/survey.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/platform/amd_sysfs.h"

enum {
    PCI_CLASS_DISPLAY = 0x03,
    PCI_CLASS_ACCELERATOR = 0x12, /* AMD's Instinct cards */
    PCI_CLASS_SHIFT = 16,
    NAME_CAPACITY = 128,
    NAME_LIST_CAPACITY = 1 << 17,
};

#define INTEL_INTEGRATED_ADDRESS "0000:00:02.0"

static void set_driver(found_gpu *gpu, const char *sysroot, const char *directory) {
    const sysfs_path driver = sysfs_read_link(directory, "driver");
    if (!driver.text[0])
        return;
    SET_TEXT(gpu->driver, sysfs_last_part(driver.text));
    char version[NAME_CAPACITY];
    sysfs_read_text(sysfs_join("%s/sys/module/%s", sysroot, gpu->driver).text, "version", version,
                    sizeof version);
    SET_TEXT(gpu->driver_version, version);
}

static found_gpu *find_gpu(const survey *found, const char *directory) {
    found_gpu *gpu = *directory ? found->first : NULL;
    while (gpu && strcmp(gpu->key, directory) != 0)
        gpu = gpu->next;
    return gpu;
}

static found_gpu *add_gpu(survey *found, gpu_vendor maker, const char *directory,
                          int64_t device_id) {
    found_gpu *gpu = survey_add(found, maker, device_id, directory);
    if (!gpu)
        return NULL;
    if (strchr(sysfs_last_part(directory), ':'))
        SET_TEXT(gpu->bus_id, sysfs_last_part(directory));
    set_driver(gpu, found->sysroot, directory);
    return gpu;
}

/* Only some cards hold their name. libdrm lists the others by device and revision. */
static void set_amd_name(survey *found, found_gpu *gpu, const amd_gpu *amd) {
    char *names = malloc(NAME_LIST_CAPACITY);
    if (!names) {
        found->lacked_memory = true;
        return;
    }
    char key[32];
    snprintf(key, sizeof key, "%04X,\t%02X,", (unsigned)amd->device_id,
             (unsigned)sysfs_read_number(amd->directory.text, "revision"));
    sysfs_read_text(sysfs_join("%s/usr/share/libdrm", found->sysroot).text, "amdgpu.ids", names,
                    NAME_LIST_CAPACITY);
    SET_TEXT(gpu->name, sysfs_field(names, key));
    if (!gpu->name[0] && sysfs_read_text(amd->directory.text, "product_name", names, NAME_CAPACITY))
        SET_TEXT(gpu->name, names);
    free(names);
}

static void add_amd(survey *found, const amd_gpu *amd) {
    found_gpu *gpu = add_gpu(found, GPU_AMD, amd->directory.text, amd->device_id);
    if (!gpu)
        return;
    set_amd_name(found, gpu, amd);
    SET_TEXT(gpu->arch, amd->arch);
    SET_TEXT(gpu->bus_id, amd->bus_id);
    if (amd->partitions > 0 || amd->vram_total >= 0) /* a replayed tree may lack the link */
        SET_TEXT(gpu->driver, "amdgpu");
    if (amd->arch[0] || amd->unified)
        gpu->info.kind = gpu_kind(amd->unified);
    if (amd->render_minor > 0)
        snprintf(gpu->render_node, sizeof gpu->render_node, "/dev/dri/renderD%lld",
                 (long long)amd->render_minor);
    gpu->info.memory_total = amd->memory_total;
    gpu->info.memory_dedicated = amd->vram_total;
    gpu->info.memory_shared = amd->gtt_total;
    gpu->info.compute_units = amd->compute_units;
    gpu->info.wave_size = amd->wave_size;
    gpu->info.partitions = amd->partitions;
    amd_gpu_read_usage(amd, &gpu->usage);
}

static void add_other(survey *found, gpu_vendor maker, const char *directory) {
    found_gpu *gpu = add_gpu(found, maker, directory, sysfs_read_number(directory, "device"));
    if (!gpu)
        return;
    if (maker == GPU_INTEL) {
        gpu->info.kind = gpu_kind(strcmp(gpu->bus_id, INTEL_INTEGRATED_ADDRESS) == 0);
    } else {
        char facts[SYSFS_PAGE];
        sysfs_read_text(
            sysfs_join("%s/proc/driver/nvidia/gpus/%s", found->sysroot, sysfs_last_part(directory))
                .text,
            "information", facts, sizeof facts);
        SET_TEXT(gpu->name, sysfs_field(facts, "Model:"));
    }
    sysfs_read_sensors(directory, &gpu->usage);
}

/* Adds the device if it is a GPU of a known vendor. Returns its entry, or NULL. */
static found_gpu *consider(survey *found, const char *path, bool has_render_node) {
    const sysfs_path directory = sysfs_resolve(path);
    const gpu_vendor maker = gpu_vendor_with_id(sysfs_read_number(directory.text, "vendor"));
    const int64_t class_code = sysfs_read_number(directory.text, "class");
    const int64_t base_class = class_code < 0 ? 0 : class_code >> PCI_CLASS_SHIFT;
    const bool is_gpu = has_render_node || base_class == PCI_CLASS_DISPLAY ||
                        (base_class == PCI_CLASS_ACCELERATOR && maker == GPU_AMD);
    if (is_gpu && maker != GPU_OTHER && !find_gpu(found, directory.text)) {
        if (maker == GPU_AMD) {
            const amd_gpu amd = amd_gpu_from_directory(directory.text);
            add_amd(found, &amd);
        } else {
            add_other(found, maker, directory.text);
        }
    }
    return find_gpu(found, directory.text);
}

static void visit_pci_device(const char *path, void *found) {
    consider(found, path, false);
}

static void visit_render_node(const char *path, void *found) {
    found_gpu *gpu = consider(found, sysfs_join("%s/device", path).text, true);
    if (gpu && !gpu->render_node[0])
        SET_TEXT(gpu->render_node, sysfs_join("/dev/dri/%s", sysfs_last_part(path)).text);
}

void survey_system(survey *found) {
    const char *sysroot = found->sysroot;
    amd_gpu *amd;
    const int count = amd_gpu_list(sysroot, &amd);
    for (int i = 0; i < count; i++)
        add_amd(found, &amd[i]);
    free(amd);
    sysfs_each(sysfs_join("%s/sys/bus/pci/devices", sysroot).text, "", visit_pci_device, found);
    sysfs_each(sysfs_join("%s/sys/class/drm", sysroot).text, "renderD", visit_render_node, found);
}
