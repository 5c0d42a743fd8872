/* Starting a plugin, and what is known of each. */
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "core/runtime/device.h"

enum { MOST_DEVICES = 1024 };

static void host_log(const kbit_host *host, kbit_log_level level, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    context_log_list(((const plugin_file *)host)->context, level, format, arguments);
    va_end(arguments);
}

static void host_set_remedy(const kbit_host *host, const char *format, ...) {
    plugin_file *plugin = (plugin_file *)host;
    if (plugin->state != KBIT_PLUGIN_NOT_SELECTED)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(plugin->remedy, sizeof plugin->remedy, format, arguments);
    va_end(arguments);
}

static kbit_status check_slots(const plugin_file *plugin) {
    if (!plugin->table.create || !plugin->table.get_device)
        return FAIL(KBIT_ERROR_PLUGIN, "%s lacks create or get_device in its table", plugin->path);
    if (!plugin->table.runtime)
        return KBIT_OK;
    kbit_runtime_table runtime = {0};
    table_read(&runtime, sizeof runtime, plugin->table.runtime);
    if (runtime.alloc && runtime.free && runtime.copy && runtime.fill && runtime.stream_synchronize)
        return KBIT_OK;
    return FAIL(KBIT_ERROR_PLUGIN,
                "%s lacks alloc, free, copy, fill or stream_synchronize in its runtime table",
                plugin->path);
}

static kbit_status read_table(plugin_file *plugin, const kbit_plugin *table) {
    if (!table)
        return FAIL(KBIT_ERROR_PLUGIN, "%s gave no table for ABI %d.%d", plugin->path,
                    KBIT_ABI_MAJOR, KBIT_ABI_MINOR);
    if (table->abi_major != KBIT_ABI_MAJOR)
        return FAIL(KBIT_ERROR_PLUGIN,
                    "%s was built for ABI %" PRIu32 ".%" PRIu32 ", and this libkbit has ABI %d.%d",
                    plugin->path, table->abi_major, table->abi_minor, KBIT_ABI_MAJOR,
                    KBIT_ABI_MINOR);
    table_read(&plugin->table, sizeof plugin->table, table);
    return check_slots(plugin);
}

static kbit_status load(plugin_file *plugin) {
    plugin_entry_fn *entry;
    TRY(loader_open(plugin->path, &entry, plugin->remedy));
    const kbit_status status = read_table(plugin, entry(KBIT_ABI_MAJOR, KBIT_ABI_MINOR));
    if (status != KBIT_OK)
        snprintf(plugin->remedy, sizeof plugin->remedy,
                 "install a build of the plugin for kbit %s, or remove %s", KBIT_VERSION,
                 plugin->path);
    return status;
}

static void destroy_instance(plugin_file *plugin) {
    while (plugin->device_count > 0)
        device_stop(&plugin->devices[--plugin->device_count]);
    free(plugin->devices);
    plugin->devices = NULL;
    if (plugin->table.destroy)
        plugin->table.destroy(plugin->instance);
}

static kbit_status start_devices(plugin_file *plugin, int32_t count) {
    if (count == 0)
        return FAIL(KBIT_ERROR_NO_DEVICE, "it found no device");
    if (count < 0 || count > MOST_DEVICES)
        return FAIL(KBIT_ERROR_PLUGIN, "it reports %" PRId32 " devices, and the limit is %d", count,
                    MOST_DEVICES);
    plugin->devices = calloc((size_t)count, sizeof *plugin->devices);
    if (!plugin->devices)
        return OUT_OF_MEMORY();
    for (; plugin->device_count < count; plugin->device_count++)
        TRY(device_start(&plugin->devices[plugin->device_count], plugin, plugin->device_count));
    return KBIT_OK;
}

static kbit_status create_instance(plugin_file *plugin) {
    const kbit_context_options *options = &plugin->context->options;
    kbit_host *host = &plugin->host.value;
    *host = (kbit_host){.struct_size = sizeof *host,
                        .log = host_log,
                        .fail = kbit_set_error,
                        .set_remedy = host_set_remedy,
                        .sysroot = options->sysroot,
                        .num_threads = options->num_threads,
                        .cache_folder = options->cache_folder};
    error_clear();
    int32_t count = 0;
    kbit_status status = plugin->table.create(host, &plugin->instance, &count);
    if (status == KBIT_OK && (status = start_devices(plugin, count)) != KBIT_OK)
        destroy_instance(plugin);
    if (status != KBIT_OK && !*kbit_last_error())
        kbit_set_error(status, "it gave no reason");
    if (status != KBIT_OK && status != KBIT_ERROR_NO_DEVICE)
        kbit_set_error(status, "%s did not start: %s", plugin->path, kbit_last_error());
    return status;
}

static void record_failure(plugin_file *plugin, const char *reason) {
    plugin->state = KBIT_PLUGIN_FAILED;
    snprintf(plugin->reason, sizeof plugin->reason, "%s", reason);
    if (!plugin->remedy[0])
        snprintf(plugin->remedy, sizeof plugin->remedy,
                 "update the plugin and its driver, or remove %s", plugin->path);
    context_log(plugin->context, KBIT_LOG_WARN, "skipping a %s plugin: %s; %s", plugin->name,
                plugin->reason, plugin->remedy);
}

static void start_locked(plugin_file *plugin) {
    errno = 0;
    kbit_status status = load(plugin);
    const bool loader_lacked_memory = status != KBIT_OK && errno == ENOMEM;
    if (status == KBIT_OK)
        status = create_instance(plugin);
    if (loader_lacked_memory || (status == KBIT_ERROR_MEMORY && !plugin->remedy[0]))
        snprintf(plugin->remedy, sizeof plugin->remedy, "free some memory, and start again");
    if (status == KBIT_OK) {
        plugin->state = KBIT_PLUGIN_READY;
        plugin->remedy[0] = '\0';
        snprintf(plugin->reason, sizeof plugin->reason, "%s comes first and has a device",
                 plugin->path);
        context_log(plugin->context, KBIT_LOG_INFO, "loaded %s", plugin->path);
    } else if (status == KBIT_ERROR_NO_DEVICE) {
        plugin->state = KBIT_PLUGIN_NO_DEVICE;
        snprintf(plugin->reason, sizeof plugin->reason, "%s", kbit_last_error());
        context_log(plugin->context, KBIT_LOG_INFO, "%s has no device: %s", plugin->path,
                    plugin->reason);
    } else {
        record_failure(plugin, kbit_last_error());
    }
}

bool plugin_start(plugin_file *plugin) {
    pthread_mutex_lock(&plugin->context->lock);
    if (plugin->state == KBIT_PLUGIN_NOT_SELECTED)
        start_locked(plugin);
    pthread_mutex_unlock(&plugin->context->lock);
    return plugin->state == KBIT_PLUGIN_READY;
}

void plugin_stop(plugin_file *plugin) {
    if (plugin->state == KBIT_PLUGIN_READY)
        destroy_instance(plugin);
}

static kbit_status check_index(const kbit_context *context, int plugin) {
    if (!context)
        return REFUSE("context is NULL; pass one from kbit_context_create");
    if (plugin < 0 || plugin >= context->plugin_count)
        return REFUSE("plugin is %d; use an index below kbit_plugin_count, which is %d", plugin,
                      context->plugin_count);
    return KBIT_OK;
}

int kbit_plugin_count(kbit_context *context) {
    return context ? context->plugin_count : 0;
}

static const plugin_file *find_shadow(const plugin_file *plugin) {
    if (plugin->state != KBIT_PLUGIN_NOT_SELECTED && plugin->state != KBIT_PLUGIN_READY)
        return NULL;
    for (const plugin_file *earlier = plugin->context->plugins; earlier < plugin; earlier++)
        if (earlier->state == KBIT_PLUGIN_READY && strcmp(earlier->name, plugin->name) == 0)
            return earlier;
    return NULL;
}

static kbit_plugin_info describe_locked(const plugin_file *plugin) {
    static const char *const no_targets[] = {NULL};
    kbit_plugin_info info = {
        .name = plugin->name,
        .path = plugin->path,
        .reason = "",
        .remedy = "",
        .version = plugin->table.version ? plugin->table.version : "",
        .targets = plugin->table.targets ? plugin->table.targets : no_targets,
        .state = plugin->state,
        .device_count = plugin->device_count,
    };
    const plugin_file *shadow = find_shadow(plugin);
    if (shadow) {
        info.state = KBIT_PLUGIN_SHADOWED;
        info.reason = shadow->reason;
    } else if (plugin->state == KBIT_PLUGIN_NOT_SELECTED) {
        info.reason = "nothing has asked for it";
    } else if (plugin->state != KBIT_PLUGIN_READY) {
        info.reason = plugin->reason;
        info.remedy = plugin->remedy;
    }
    return info;
}

kbit_status kbit_plugin_get_info(kbit_context *context, int plugin, kbit_plugin_info *info) {
    TRY(check_index(context, plugin));
    pthread_mutex_lock(&context->lock);
    const kbit_plugin_info known = describe_locked(&context->plugins[plugin]);
    pthread_mutex_unlock(&context->lock);
    return struct_write(info, &known, sizeof known, "info");
}

kbit_status kbit_plugin_load(kbit_context *context, int plugin) {
    TRY(check_index(context, plugin));
    plugin_file *file = &context->plugins[plugin];
    if (plugin_start(file))
        return KBIT_OK;
    if (file->state == KBIT_PLUGIN_NO_DEVICE)
        return FAIL(KBIT_ERROR_NO_DEVICE, "%s", file->reason);
    return FAIL(KBIT_ERROR_PLUGIN, "%s", file->reason);
}

kbit_status kbit_plugin_disable(kbit_context *context, int plugin, const char *reason) {
    TRY(check_index(context, plugin));
    plugin_file *file = &context->plugins[plugin];
    pthread_mutex_lock(&context->lock);
    const bool untried = file->state == KBIT_PLUGIN_NOT_SELECTED;
    if (untried)
        record_failure(file, reason ? reason : "the program disabled it");
    pthread_mutex_unlock(&context->lock);
    if (!untried && file->state != KBIT_PLUGIN_FAILED)
        return REFUSE("%s is already loaded; disable a plugin before opening a device", file->path);
    return KBIT_OK;
}

kbit_status kbit_plugin_device(kbit_context *context, int plugin, int index, kbit_device **device) {
    REQUIRE(device);
    *device = NULL;
    TRY(kbit_plugin_load(context, plugin));
    plugin_file *file = &context->plugins[plugin];
    if (index < 0 || index >= file->device_count)
        return REFUSE("index is %d; use one below the device_count of %s, which is %" PRId32, index,
                      file->path, file->device_count);
    *device = &file->devices[index];
    return KBIT_OK;
}

const char *kbit_plugin_state_name(kbit_plugin_state state) {
    static const char *const names[] = {
        [KBIT_PLUGIN_NOT_SELECTED] = "not-selected", [KBIT_PLUGIN_READY] = "ready",
        [KBIT_PLUGIN_NO_DEVICE] = "no-device",       [KBIT_PLUGIN_FAILED] = "failed",
        [KBIT_PLUGIN_SHADOWED] = "shadowed",
    };
    return (size_t)state < COUNT_OF(names) ? names[state] : "unknown";
}
