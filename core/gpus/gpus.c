/* kbit_list_gpus, apart from what each system shows. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/gpus/survey.h"
#include "core/runtime/budget.h"
#include "core/runtime/context.h"

static const struct {
    int pci_id;
    const char *name, *backend;
} vendors[GPU_OTHER] = {
    [GPU_AMD] = {0x1002, "amd", "hip"},
    [GPU_NVIDIA] = {0x10de, "nvidia", "cuda"},
    [GPU_INTEL] = {0x8086, "intel", "xpu"},
};

gpu_vendor gpu_vendor_with_id(int64_t pci_id) {
    gpu_vendor maker = GPU_AMD;
    while (maker < GPU_OTHER && vendors[maker].pci_id != pci_id)
        maker++;
    return maker;
}

void survey_set_text(char *field, size_t capacity, const char *text) {
    const int length = (int)strcspn(text, "\r\n");
    if (length)
        snprintf(field, capacity, "%.*s", length, text);
}

found_gpu *survey_add(survey *found, gpu_vendor maker, int64_t device_id, const char *key) {
    const size_t key_size = strlen(key) + 1;
    found_gpu *gpu = calloc(1, sizeof *gpu + key_size);
    if (!gpu) {
        found->lacked_memory = true;
        return NULL;
    }
    memcpy(gpu->key, key, key_size);
    gpu->usage = (kbit_device_usage){sizeof gpu->usage, -1, -1, -1, -1, -1};
    gpu->info = (kbit_gpu_info){.struct_size = sizeof gpu->info,
                                .vendor = vendors[maker].name,
                                .backend = vendors[maker].backend,
                                .name = gpu->name,
                                .arch = gpu->arch,
                                .bus_id = gpu->bus_id,
                                .pci_id = gpu->pci_id,
                                .driver = gpu->driver,
                                .driver_version = gpu->driver_version,
                                .render_node = gpu->render_node,
                                .partitions = -1,
                                .compute_units = -1,
                                .wave_size = -1,
                                .memory_total = -1,
                                .memory_dedicated = -1,
                                .memory_shared = -1};
    if (device_id >= 0)
        snprintf(gpu->pci_id, sizeof gpu->pci_id, "%04x:%04x", (unsigned)vendors[maker].pci_id,
                 (unsigned)device_id);
    found_gpu **end = &found->first;
    while (*end)
        end = &(*end)->next;
    return *end = gpu;
}

/* The one with the lowest address, and of equals the first. */
static found_gpu *take_lowest(survey *found) {
    found_gpu **lowest = &found->first;
    for (found_gpu **link = lowest; *link; link = &(*link)->next)
        if (strcmp((*link)->bus_id, (*lowest)->bus_id) < 0)
            lowest = link;
    found_gpu *gpu = *lowest;
    *lowest = gpu->next;
    return gpu;
}

static void present(const found_gpu *gpu, kbit_gpu_fn visit, void *user) {
    PADDED(kbit_device_usage) usage = {0};
    PADDED(kbit_gpu_info) info = {0};
    usage.value = gpu->usage;
    info.value = gpu->info;
    info.value.usage = &usage.value;
    info.value.advised_budget = advised_budget(gpu->info.kind, gpu->info.memory_total);
    visit(user, &info.value);
}

kbit_status kbit_list_gpus(kbit_context *context, kbit_gpu_fn visit, void *user) {
    REQUIRE(context);
    REQUIRE(visit);
    survey found = {.sysroot = context->options.sysroot};
    survey_system(&found);
    while (found.first) {
        found_gpu *gpu = take_lowest(&found);
        if (!found.lacked_memory)
            present(gpu, visit, user);
        free(gpu);
    }
    return found.lacked_memory ? OUT_OF_MEMORY() : KBIT_OK;
}
