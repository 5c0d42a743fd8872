#include "cli/inventory/gpus.h"

#include <string.h>

#include "cli/support/output.h"

/* The report has no key for these. */
typedef struct {
    const char *label, *backend;
} vendor;

static vendor vendor_of(const json_t *gpu) {
    if (member_is(gpu, "vendor", "amd"))
        return (vendor){"AMD", "hip"};
    if (member_is(gpu, "vendor", "nvidia"))
        return (vendor){"NVIDIA", "cuda"};
    return (vendor){"Intel", "xpu"};
}

const char *gpu_backend(const json_t *gpu) {
    return vendor_of(gpu).backend;
}

gpu_title gpu_title_of(const json_t *gpu) {
    gpu_title title;
    const char *pci_id = member_text(gpu, "pci_id");
    if (*member_text(gpu, "name"))
        snprintf(title.text, sizeof title.text, "%s", member_text(gpu, "name"));
    else
        snprintf(title.text, sizeof title.text, "%s GPU%s%s", vendor_of(gpu).label,
                 *pci_id ? " " : "", pci_id);
    return title;
}

static json_t *text_or_null(const char *text) {
    return cli_json_text(*text ? text : NULL);
}

static void add_entry(void *gpus, const kbit_gpu_info *info) {
    json_t *gpu =
        json_pack("{ss so so so sb si sn so so so so so s[]}", "vendor", info->vendor, "name",
                  text_or_null(info->name), "arch", text_or_null(info->arch), "unified",
                  info->kind ? json_boolean(info->kind == KBIT_DEVICE_INTEGRATED_GPU) : json_null(),
                  "preferred", false, "memory_total", 0, "advised_budget", "bus_id",
                  text_or_null(info->bus_id), "pci_id", text_or_null(info->pci_id), "driver",
                  text_or_null(info->driver), "driver_version", text_or_null(info->driver_version),
                  "render_node", text_or_null(info->render_node), "devices");
    member_set_figure(gpu, "memory_total", info->memory_total);
    member_set_figure(gpu, "advised_budget", info->advised_budget);
    member_set_figure(gpu, "memory_dedicated", info->memory_dedicated);
    member_set_figure(gpu, "memory_shared", info->memory_shared);
    member_set_figure(gpu, "compute_units", info->compute_units);
    member_set_figure(gpu, "wave_size", info->wave_size);
    member_set_figure(gpu, "partitions", info->partitions);
    inventory_set_usage(gpu, info->usage);
    json_array_append_new(gpus, gpu);
}

/* In a context of its own, since the doctor must list the GPUs even if a variable is bad. */
json_t *gpus_list(const char *sysroot) {
    const uint64_t flags = KBIT_CONTEXT_IGNORE_ENVIRONMENT | KBIT_CONTEXT_NO_INSTALLED_PLUGINS;
    kbit_context *context;
    if (kbit_context_create(KBIT_ARGS(kbit_context_options, .sysroot = sysroot, .flags = flags,
                                      .log_level = KBIT_LOG_OFF),
                            &context))
        return NULL;
    json_t *gpus = json_array();
    if (kbit_list_gpus(context, add_entry, gpus)) {
        json_decref(gpus);
        gpus = NULL;
    }
    kbit_context_destroy(context);
    return gpus;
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
        member_set_figure(gpu, "memory_total", member_number(device, "memory_total"));
        copy_missing(gpu, device, "advised_budget");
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
