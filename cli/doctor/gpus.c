#include "cli/doctor/gpus.h"

#include <string.h>

static const struct {
    int pci_id;
    const char *name, *label, *backend;
} vendors[GPU_OTHER] = {
    [GPU_AMD] = {0x1002, "amd", "AMD", "hip"},
    [GPU_NVIDIA] = {0x10de, "nvidia", "NVIDIA", "cuda"},
    [GPU_INTEL] = {0x8086, "intel", "Intel", "xpu"},
};

gpu_vendor gpu_vendor_with_id(int64_t pci_id) {
    gpu_vendor maker = GPU_AMD;
    while (maker < GPU_OTHER && vendors[maker].pci_id != pci_id)
        maker++;
    return maker;
}

static gpu_vendor vendor_of(const json_t *gpu) {
    gpu_vendor maker = GPU_AMD;
    while (maker < GPU_INTEL && !member_is(gpu, "vendor", vendors[maker].name))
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

void gpu_set_memory(json_t *gpu, int64_t bytes) {
    member_set_figure(gpu, "memory_total", bytes);
    member_set_figure(gpu, "advised_budget", advised_budget(bytes, member_flag(gpu, "unified")));
}

json_t *gpu_create(gpu_vendor maker, int64_t device_id) {
    json_t *gpu = json_pack("{ss sn sn sn sb si sn sn sn sn sn sn s[]}", "vendor",
                            vendors[maker].name, "name", "arch", "unified", "preferred", false,
                            "memory_total", 0, "advised_budget", "bus_id", "pci_id", "driver",
                            "driver_version", "render_node", "devices");
    if (device_id >= 0)
        member_format(gpu, "pci_id", "%04x:%04x", (unsigned)vendors[maker].pci_id,
                      (unsigned)device_id);
    return gpu;
}

static void copy_missing(json_t *to, const json_t *from, const char *key) {
    const json_t *known = json_object_get(to, key);
    if ((!known || json_is_null(known)) && json_object_get(from, key))
        json_object_set(to, key, json_object_get(from, key));
}

void gpus_attach_device(json_t *gpus, json_t *device) {
    static const char *const shared_facts[] = {
        "name", "arch", "bus_id", "load_percent", "temperature_millicelsius", "power_milliwatts",
        NULL,
    };
    json_t *gpu = gpus_find(gpus, device);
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
        gpu_set_memory(gpu, member_number(device, "memory_total"));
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
