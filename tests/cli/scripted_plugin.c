/* A plugin with no ops that reports what it is told to. SCRIPTED_DEVICES holds words such as
 * "d0000:03:00.0": d for discrete or i for integrated, then the address. Without any, it has no
 * device, for SCRIPTED_REASON. With devices, that reason is why they cannot be prepared. */
#include <stdio.h>
#include <stdlib.h>

#include "kbit/plugin.h"

enum { MOST_DEVICES = 16 };

static char words[MOST_DEVICES][32];

static kbit_status create(const kbit_host *host, void **instance, int32_t *count) {
    const char *rest = getenv("SCRIPTED_DEVICES");
    int length;
    for (*count = 0; rest && *count < MOST_DEVICES; rest += length, ++*count)
        if (sscanf(rest, "%31s%n", words[*count], &length) != 1)
            break;
    *instance = (void *)host;
    if (*count)
        return KBIT_OK;
    const char *reason = getenv("SCRIPTED_REASON");
    host->set_remedy(host, "the plugin's remedy");
    return host->fail(KBIT_ERROR_NO_DEVICE, "%s", reason ? reason : "the runtime lists no device");
}

static kbit_status get_device(void *instance, int32_t index, void **device,
                              kbit_device_info *info) {
    *device = instance;
    info->name = "Scripted";
    info->arch = "chip1";
    info->bus_id = words[index] + 1;
    info->kind = words[index][0] == 'i' ? KBIT_DEVICE_INTEGRATED_GPU : KBIT_DEVICE_DISCRETE_GPU;
    info->memory_total = 1000000000;
    return KBIT_OK;
}

static kbit_status prepare(void *device) {
    const kbit_host *host = device;
    const char *reason = getenv("SCRIPTED_REASON");
    return reason ? host->fail(KBIT_ERROR_DEVICE, "%s", reason) : KBIT_OK;
}

const kbit_plugin *kbit_plugin_entry(uint32_t abi_major, uint32_t abi_minor) {
    static const char *const targets[] = {"gfx1100", "gfx1151", NULL};
    static const kbit_plugin table = {
        .struct_size = sizeof table,
        .abi_major = KBIT_ABI_MAJOR,
        .targets = targets,
        .create = create,
        .get_device = get_device,
        .prepare = prepare,
    };
    (void)abi_major, (void)abi_minor;
    return &table;
}
