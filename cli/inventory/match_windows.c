#include <string.h>

#include "cli/inventory/gpus.h"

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
