/* Devices and streams on the caller's own handles. */
#include "core/runtime/device.h"

static bool serves(const plugin_file *plugin, const kbit_device *device) {
    return &plugin->table == device->table;
}

/* Under the lock of `prepare`, so that a plugin never sees the two at once. */
static kbit_status offer(kbit_device *device, const kbit_native_device *native) {
    pthread_mutex_lock(&device->prepare_lock);
    const kbit_status status = device->table->adopt(device->state, native);
    pthread_mutex_unlock(&device->prepare_lock);
    return status;
}

kbit_status kbit_device_adopt(kbit_context *context, const char *backend,
                              const kbit_native_device *native, kbit_device **device) {
    REQUIRE(device);
    *device = NULL;
    REQUIRE(backend);
    PADDED(kbit_native_device) handles = {0};
    TRY(struct_read(&handles, sizeof handles.value, native, "native"));
    if (!handles.value.context || !handles.value.device)
        return REFUSE("native.%s is NULL; pass the vendor's handle",
                      handles.value.context ? "device" : "context");
    kbit_device *any;
    TRY(kbit_device_open(context, backend, &any));
    if (!any->table->adopt)
        return FAIL(KBIT_ERROR_UNSUPPORTED, "the %s plugin adopts no handles; use kbit_device_open",
                    any->info.backend);
    const plugin_file *plugin = context->plugins;
    while (!serves(plugin, any))
        plugin++;
    for (int32_t i = 0; i < plugin->device_count; i++) {
        const kbit_status status = offer(&plugin->devices[i], &handles.value);
        if (status == KBIT_OK)
            *device = &plugin->devices[i];
        if (status != KBIT_ERROR_NO_DEVICE)
            return status;
    }
    return FAIL(KBIT_ERROR_NO_DEVICE, "native.device is %p, which is no device of the %s plugin",
                handles.value.device, plugin->name);
}

kbit_status kbit_stream_adopt(kbit_device *device, const kbit_native_stream *native,
                              kbit_stream *stream) {
    REQUIRE(stream);
    *stream = NULL;
    REQUIRE(device);
    PADDED(kbit_native_stream) handles = {0};
    TRY(struct_read(&handles, sizeof handles.value, native, "native"));
    if (!handles.value.queue == !handles.value.list)
        return REFUSE("native.queue is %p and native.list is %p; set exactly one",
                      handles.value.queue, handles.value.list);
    if (!device->runtime.stream_adopt)
        return FAIL(KBIT_ERROR_UNSUPPORTED,
                    "%s adopts no streams; pass the vendor's stream as a kbit_stream", device->id);
    if (handles.value.flags & ~(uint64_t)KBIT_ADOPT_BLOCKING)
        return REFUSE("native.flags has a bit that this libkbit does not know");
    if (handles.value.flags && device->table->understood_minor < 1)
        return FAIL(KBIT_ERROR_UNSUPPORTED, "%s has a plugin of ABI 1.0, which takes no flags here",
                    device->id);
    TRY(kbit_device_prepare(device));
    return device->runtime.stream_adopt(device->state, &handles.value, stream);
}
