#include "cli/inventory/devices.h"

#include "cli/support/output.h"

void inventory_set_usage(json_t *entry, const kbit_device_usage *usage) {
    member_set_figure(entry, "memory_free", usage->memory_free);
    member_set_figure(entry, "load_percent", usage->load_percent);
    member_set_figure(entry, "temperature_millicelsius", usage->temperature_millicelsius);
    member_set_figure(entry, "power_milliwatts", usage->power_milliwatts);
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
    member_set_figure(entry, "advised_budget", info.advised_budget);
    inventory_set_usage(entry, &usage);
    return entry;
}
