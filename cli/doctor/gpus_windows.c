#include "cli/doctor/gpus.h"

#include <string.h>

#include "common/platform/dxgi_windows.h"

static json_t *describe(gpu_vendor maker, const dxgi_gpu *adapter) {
    json_t *gpu = gpu_create(maker, adapter->device_id);
    if (adapter->name[0])
        member_format(gpu, "name", "%s", adapter->name);
    member_format(gpu, "driver", "WDDM");
    if (adapter->driver_version[0])
        member_format(gpu, "driver_version", "%s", adapter->driver_version);
    const bool unified = adapter->kind == DXGI_KIND_UNIFIED;
    if (adapter->kind != DXGI_KIND_UNKNOWN)
        json_object_set_new(gpu, "unified", json_boolean(unified));
    gpu_set_memory(gpu, unified || !adapter->dedicated_bytes ? dxgi_larger_pool(adapter)
                                                             : adapter->dedicated_bytes);
    member_set_figure(gpu, "memory_dedicated", adapter->dedicated_bytes);
    member_set_figure(gpu, "memory_shared", adapter->shared_bytes);
    return gpu;
}

json_t *gpus_list(const char *sysroot) {
    (void)sysroot;
    dxgi_gpu adapters[DXGI_MOST_GPUS];
    const int count = dxgi_list_gpus(adapters);
    json_t *gpus = json_array();
    for (int i = 0; i < count; i++) {
        const gpu_vendor maker = gpu_vendor_with_id(adapters[i].vendor_id);
        if (maker != GPU_OTHER)
            json_array_append_new(gpus, describe(maker, &adapters[i]));
    }
    return gpus;
}

static bool may_run(const json_t *gpu, const json_t *device) {
    const char *backend = gpu_backend(gpu);
    const char *id = member_text(device, "id");
    return strncmp(id, backend, strlen(backend)) == 0 && id[strlen(backend)] == ':' &&
           !member_count(gpu, "devices");
}

static bool kinds_agree(const json_t *gpu, const json_t *device) {
    return json_is_null(json_object_get(gpu, "unified")) ||
           member_flag(gpu, "unified") == member_is(device, "kind", "integrated-gpu");
}

/* DXGI gives no address. A device takes the first free GPU of its name, or else of its kind. */
json_t *gpus_find(json_t *gpus, const json_t *device) {
    json_t *same_kind = NULL, *gpu;
    size_t i;
    json_array_foreach(gpus, i, gpu) {
        if (!may_run(gpu, device))
            continue;
        if (member_is(gpu, "name", member_text(device, "name")))
            return gpu;
        if (!same_kind && kinds_agree(gpu, device))
            same_kind = gpu;
    }
    return same_kind;
}
