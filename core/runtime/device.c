#include "core/runtime/device.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>

#include "core/runtime/budget.h"

static const char *const portable_only[] = {"portable", NULL};

/* The tier that `word` names for this backend, as "avx2" or "cpu:avx2"; -1 if none. */
static int32_t find_tier(const kbit_device_info *info, const char *word) {
    const size_t length = strlen(info->backend);
    if (strncmp(word, info->backend, length) == 0 && (word[length] == ':' || word[length] == '='))
        word += length + 1;
    for (int32_t tier = 0; info->tiers[tier]; tier++)
        if (strcmp(word, info->tiers[tier]) == 0)
            return tier;
    return -1;
}

static bool names_another_backend(const kbit_device_info *info, const char *word) {
    const size_t length = strcspn(word, ":=");
    return word[length] &&
           (length != strlen(info->backend) || strncmp(word, info->backend, length) != 0);
}

/* The first word that names one of the backend's tiers is its cap. */
static void cap_tiers(const kbit_context *context, kbit_device_info *info) {
    bool meant_for_it = false;
    char word[WORD_CAPACITY];
    for (const char *rest = context->options.kernels; text_next_word(&rest, word);) {
        const int32_t tier = find_tier(info, word);
        if (tier >= 0 && tier < info->tier_count)
            info->tier_count = tier + 1;
        if (tier >= 0 || strcmp(word, "auto") == 0)
            return;
        meant_for_it = meant_for_it || !names_another_backend(info, word);
    }
    if (!meant_for_it || info->index > 0)
        return;
    char tiers[MESSAGE_CAPACITY / 4] = "";
    for (int32_t tier = 0; info->tiers[tier]; tier++)
        text_append(tiers, sizeof tiers, "%s%s", tier ? ", " : "", info->tiers[tier]);
    context_log(context, KBIT_LOG_WARN, "KBIT_KERNELS='%.200s' does not cap %s, whose tiers are %s",
                context->options.kernels, info->backend, tiers);
}

static void complete_info(kbit_device *device, const plugin_file *plugin, int32_t index) {
    kbit_device_info *info = &device->info;
    snprintf(device->id, sizeof device->id, "%.40s:%" PRId32, plugin->name, index);
    info->id = device->id;
    info->backend = plugin->name;
    info->index = index;
    info->name = info->name ? info->name : "";
    info->arch = info->arch ? info->arch : "";
    info->bus_id = info->bus_id ? info->bus_id : "";
    info->advised_budget = advised_budget(info->kind, (int64_t)info->memory_total);
    info->tiers =
        plugin->table.tiers && plugin->table.tiers[0] ? plugin->table.tiers : portable_only;
    int32_t usable = 1;
    while (usable < info->tier_count && info->tiers[usable])
        usable++;
    info->tier_count = usable;
    cap_tiers(plugin->context, info);
}

kbit_status device_start(kbit_device *device, plugin_file *plugin, int32_t index) {
    const kbit_plugin *table = &plugin->table;
    PADDED(kbit_device_info) info = {0};
    info.value.struct_size = sizeof info.value;
    TRY(table->get_device(plugin->instance, index, &device->state, &info.value));
    if (info.value.kind < KBIT_DEVICE_CPU || info.value.kind > KBIT_DEVICE_DISCRETE_GPU)
        return FAIL(KBIT_ERROR_PLUGIN, "device %" PRId32 " has the unknown kind %d", index,
                    (int)info.value.kind);
    device->context = plugin->context;
    device->table = table;
    device->info = info.value;
    complete_info(device, plugin, index);
    if (table->ops)
        table_read(&device->ops, sizeof device->ops, table->ops);
    table_read(&device->runtime, sizeof device->runtime,
               table->runtime ? table->runtime : &host_runtime);
    device->uses_host_memory = !table->runtime || info.value.kind == KBIT_DEVICE_CPU;
    pthread_mutex_init(&device->prepare_lock, NULL);
    pthread_mutex_init(&device->allocations.lock, NULL);
    return KBIT_OK;
}

void device_stop(kbit_device *device) {
    codebooks_destroy_standard(device);
    allocations_forget(&device->allocations);
    pthread_mutex_destroy(&device->allocations.lock);
    pthread_mutex_destroy(&device->prepare_lock);
}

static kbit_status prepare_locked(kbit_device *device) {
    if (!device->plugin_prepared && device->table->prepare)
        TRY(device->table->prepare(device->state));
    device->plugin_prepared = true;
    TRY(codebooks_create_standard(device));
    atomic_store_explicit(&device->prepared, true, memory_order_release);
    return KBIT_OK;
}

static bool is_prepared(const kbit_device *device) {
    return atomic_load_explicit(&device->prepared, memory_order_acquire);
}

kbit_status kbit_device_prepare(kbit_device *device) {
    if (!device)
        return REFUSE("device is NULL; pass one from kbit_device_open");
    if (is_prepared(device))
        return KBIT_OK;
    pthread_mutex_lock(&device->prepare_lock);
    const kbit_status status = prepare_locked(device);
    pthread_mutex_unlock(&device->prepare_lock);
    if (status != KBIT_OK)
        kbit_set_error(status, "cannot prepare %s: %s", device->id, kbit_last_error());
    return status;
}

bool device_is_capturing(const kbit_device *device, kbit_stream stream) {
    return device->runtime.stream_is_capturing &&
           device->runtime.stream_is_capturing(device->state, stream);
}

kbit_status device_prepare_for(kbit_device *device, kbit_stream stream) {
    if (device && !is_prepared(device) && device_is_capturing(device, stream))
        return REFUSE("%s is not prepared, and cannot be during a graph capture; call "
                      "kbit_device_prepare before the capture begins",
                      device->id);
    return kbit_device_prepare(device);
}

kbit_status device_check_reach(const kbit_device *device, const char *name, const void *pointer) {
    if (!device->runtime.can_reach || device->runtime.can_reach(device->state, pointer))
        return KBIT_OK;
    return REFUSE("%s is %p, which %s cannot reach; put it in that device's memory", name, pointer,
                  device->id);
}

kbit_context *kbit_device_context(kbit_device *device) {
    return device ? device->context : NULL;
}

const char *kbit_device_id(const kbit_device *device) {
    return device ? device->id : "";
}

kbit_status kbit_device_get_info(kbit_device *device, kbit_device_info *info) {
    REQUIRE(device);
    return struct_write(info, &device->info, sizeof *info, "info");
}

kbit_status kbit_device_get_usage(kbit_device *device, kbit_device_usage *usage) {
    REQUIRE(device);
    PADDED(kbit_device_usage) read = {0};
    read.value = (kbit_device_usage){sizeof *usage, -1, -1, -1, -1, -1};
    if (device->table->get_usage)
        device->table->get_usage(device->state, &read.value);
    pthread_mutex_lock(&device->allocations.lock);
    read.value.memory_allocated = (int64_t)device->allocations.bytes;
    pthread_mutex_unlock(&device->allocations.lock);
    return struct_write(usage, &read.value, sizeof *usage, "usage");
}
