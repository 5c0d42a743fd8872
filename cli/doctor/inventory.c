#include "cli/doctor/inventory.h"

#include <ctype.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include "cli/support/output.h"

enum {
    ENTRY_CAPACITY = 64,
    TEXT_CAPACITY = 8192,
    /* Unified memory also has to hold the rest of the program and of the system. */
    UNIFIED_BUDGET_PERCENT = 80,
    DISCRETE_BUDGET_PERCENT = 90,
};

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

void inventory_set_usage(json_t *entry, const kbit_device_usage *usage) {
    member_set_figure(entry, "memory_free", usage->memory_free);
    member_set_figure(entry, "load_percent", usage->load_percent);
    member_set_figure(entry, "temperature_millicelsius", usage->temperature_millicelsius);
    member_set_figure(entry, "power_milliwatts", usage->power_milliwatts);
}

int64_t advised_budget(int64_t memory_total, bool unified) {
    const int64_t percent = unified ? UNIFIED_BUDGET_PERCENT : DISCRETE_BUDGET_PERCENT;
    return memory_total > 0 ? memory_total / 100 * percent + memory_total % 100 * percent / 100
                            : -1;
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
    member_set_figure(entry, "memory_total", (int64_t)info.memory_total);
    if (info.kind != KBIT_DEVICE_CPU)
        member_set_figure(
            entry, "advised_budget",
            advised_budget((int64_t)info.memory_total, info.kind == KBIT_DEVICE_INTEGRATED_GPU));
    inventory_set_usage(entry, &usage);
    return entry;
}

const char *member_text(const json_t *object, const char *key) {
    const char *text = json_string_value(json_object_get(object, key));
    return text ? text : "";
}

int64_t member_number(const json_t *object, const char *key) {
    const json_t *number = json_object_get(object, key);
    return json_is_integer(number) ? json_integer_value(number) : -1;
}

bool member_flag(const json_t *object, const char *key) {
    return json_is_true(json_object_get(object, key));
}

size_t member_count(const json_t *object, const char *key) {
    return json_array_size(json_object_get(object, key));
}

bool member_is(const json_t *object, const char *key, const char *text) {
    return strcmp(member_text(object, key), text) == 0;
}

bool member_lists(const json_t *object, const char *key, const char *text) {
    size_t i;
    const json_t *item;
    json_array_foreach(json_object_get(object, key), i, item) {
        if (json_is_string(item) && strcmp(json_string_value(item), text) == 0)
            return true;
    }
    return false;
}

void member_format(json_t *object, const char *key, const char *format, ...) {
    char text[TEXT_CAPACITY];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    json_object_set_new(object, key, cli_json_text(text));
}

void member_set_figure(json_t *object, const char *key, int64_t figure) {
    if (figure >= 0)
        json_object_set_new(object, key, json_integer(figure));
}
