#include <string.h>

#include "cli/inventory/gpus.h"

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
