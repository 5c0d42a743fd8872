#include "cli/inventory.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "cli/output.h"

enum { ENTRY_CAPACITY = 64 };

static bool entry_wants(char *entry, const char *backend, int index) {
    char *colon = strchr(entry, ':');
    if (colon)
        *colon = '\0';
    if (strcmp(entry, "auto") == 0)
        return true;
    return strcmp(strcmp(entry, "rocm") == 0 ? "hip" : entry, backend) == 0 &&
           (!colon || index == ANY_DEVICE || strtol(colon + 1, NULL, 10) == index);
}

bool inventory_wants(kbit_context *context, const char *backend, int index) {
    kbit_context_options options = {.struct_size = sizeof options};
    if (kbit_context_get_options(context, &options))
        return false;
    for (const char *rest = options.backend; *rest; rest += *rest == ',') {
        char entry[ENTRY_CAPACITY] = "";
        for (size_t length = 0; *rest && *rest != ','; rest++)
            if (!strchr(" \t\r\n\"'", *rest) && length + 1 < sizeof entry)
                entry[length++] = (char)tolower((unsigned char)*rest);
        if (entry_wants(entry, backend, index))
            return true;
    }
    return false;
}

static void set_figure(json_t *object, const char *key, int64_t figure) {
    if (figure >= 0)
        json_object_set_new(object, key, json_integer(figure));
}

json_t *inventory_describe(kbit_device *device) {
    static const char *const kinds[] = {
        [KBIT_DEVICE_CPU] = "cpu",
        [KBIT_DEVICE_INTEGRATED_GPU] = "integrated-gpu",
        [KBIT_DEVICE_DISCRETE_GPU] = "discrete-gpu",
    };
    kbit_device_info info = {.struct_size = sizeof info};
    kbit_device_usage usage = {.struct_size = sizeof usage};
    if (kbit_device_get_info(device, &info) || kbit_device_get_usage(device, &usage))
        return NULL;
    json_t *tiers = json_array();
    for (int i = 0; i < info.tier_count; i++)
        json_array_append_new(tiers, cli_json_text(info.tiers[i]));
    const bool known_kind = (size_t)info.kind < sizeof kinds / sizeof *kinds;
    json_t *entry =
        json_pack("{ss ss so so ss? so si so}", "id", info.id, "backend", info.backend, "name",
                  cli_json_text(info.name), "arch", cli_json_text(info.arch), "kind",
                  known_kind ? kinds[info.kind] : NULL, "bus_id", cli_json_text(info.bus_id),
                  "compute_units", info.compute_units, "tiers", tiers);
    set_figure(entry, "memory_total", (int64_t)info.memory_total);
    set_figure(entry, "memory_free", usage.memory_free);
    set_figure(entry, "load_percent", usage.load_percent);
    set_figure(entry, "temperature_millicelsius", usage.temperature_millicelsius);
    set_figure(entry, "power_milliwatts", usage.power_milliwatts);
    return entry;
}

const char *member_text(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}
