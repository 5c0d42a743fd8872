/* Memory, streams and events, as the core asks for them. */
#include <stdlib.h>

#include "backends/xpu/stream.h"

enum { ALIGNMENT = KBIT_WORKSPACE_ALIGNMENT };

kbit_status xpu_check(const xpu_device *device, ze_result_t result, const char *action) {
    if (result == ZE_RESULT_SUCCESS)
        return KBIT_OK;
    const bool is_memory = result == ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY ||
                           result == ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY ||
                           result == ZE_RESULT_ERROR_UNSUPPORTED_SIZE;
    return device->gpu.host->fail(is_memory ? KBIT_ERROR_MEMORY : KBIT_ERROR_DEVICE,
                                  "%s: cannot %s: %s", device->id, action,
                                  xpu_result_name(result).text);
}

static ze_result_t allocate_kind(const xpu_device *device, kbit_memory_kind kind, size_t bytes,
                                 void **pointer) {
    const ze_relaxed_allocation_limits_exp_desc_t relaxed = {
        .stype = ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC,
        .flags = ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE};
    const void *limits = bytes > device->properties.maxMemAllocSize ? &relaxed : NULL;
    const ze_device_mem_alloc_desc_t on_device = {.stype = ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC,
                                                  .pNext = limits};
    const ze_host_mem_alloc_desc_t on_host = {.stype = ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC,
                                              .pNext = kind == KBIT_MEMORY_HOST ? limits : NULL};
    if (kind == KBIT_MEMORY_HOST)
        return device->ze->MemAllocHost(device->context, &on_host, bytes, ALIGNMENT, pointer);
    if (kind == KBIT_MEMORY_PAGED)
        return device->ze->MemAllocShared(device->context, &on_device, &on_host, bytes, ALIGNMENT,
                                          device->handle, pointer);
    return device->ze->MemAllocDevice(device->context, &on_device, bytes, ALIGNMENT, device->handle,
                                      pointer);
}

static kbit_status allocate(void *state, kbit_memory_kind kind, size_t bytes, void **pointer) {
    const xpu_device *device = state;
    if (kind == KBIT_MEMORY_PAGED && !device->has_shared_memory)
        return device->gpu.host->fail(KBIT_ERROR_UNSUPPORTED, "%s has no paged memory", device->id);
    return xpu_check(device, allocate_kind(device, kind, bytes, pointer), "allocate memory");
}

/* zeMemFree waits for nothing. */
static kbit_status release(void *state, kbit_memory_kind kind, void *pointer) {
    xpu_device *device = state;
    (void)kind;
    const ze_result_t waited = xpu_synchronize_all(device);
    const ze_result_t freed = device->ze->MemFree(device->context, pointer);
    return xpu_check(device, waited == ZE_RESULT_SUCCESS ? freed : waited, "free memory");
}

typedef struct {
    void *dst;
    const void *src;
    size_t bytes;
} transfer;

static ze_result_t append_copy(xpu_device *device, ze_command_list_handle_t list,
                               const void *command) {
    const transfer *copy = command;
    return device->ze->CommandListAppendMemoryCopy(list, copy->dst, copy->src, copy->bytes, NULL, 0,
                                                   NULL);
}

static ze_result_t append_fill(xpu_device *device, ze_command_list_handle_t list,
                               const void *command) {
    const transfer *fill = command;
    return device->ze->CommandListAppendMemoryFill(list, fill->dst, fill->src, 1, fill->bytes, NULL,
                                                   0, NULL);
}

static ze_result_t append_prefetch(xpu_device *device, ze_command_list_handle_t list,
                                   const void *command) {
    const transfer *range = command;
    return device->ze->CommandListAppendMemoryPrefetch(list, range->src, range->bytes);
}

/* The driver stages nothing: it reads or writes host memory when the copy runs. */
static kbit_status copy(void *device, kbit_copy_kind kind, void *dst, const void *src, size_t bytes,
                        kbit_stream stream) {
    ze_result_t result =
        xpu_enqueue(device, stream, append_copy, &(transfer){dst, src, bytes}, NULL);
    if (result == ZE_RESULT_SUCCESS && kind != KBIT_COPY_ON_DEVICE)
        result = xpu_stream_synchronize(device, stream);
    return xpu_check(device, result, "copy memory");
}

static kbit_status fill(void *device, void *dst, uint8_t value, size_t bytes, kbit_stream stream) {
    const transfer command = {dst, &value, bytes};
    return xpu_check(device, xpu_enqueue(device, stream, append_fill, &command, NULL),
                     "fill memory");
}

static ze_memory_type_t memory_type(const xpu_device *device, const void *pointer,
                                    ze_device_handle_t *owner) {
    ze_memory_allocation_properties_t properties = {
        .stype = ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES};
    const ze_result_t result =
        device->ze->MemGetAllocProperties(device->context, pointer, &properties, owner);
    return result == ZE_RESULT_SUCCESS ? properties.type : ZE_MEMORY_TYPE_UNKNOWN;
}

/* Level Zero prefetches only shared memory, and only to the device. */
static kbit_status prefetch(void *device, const void *pointer, size_t bytes, kbit_memory_kind to,
                            kbit_stream stream) {
    if (to != KBIT_MEMORY_DEVICE || memory_type(device, pointer, NULL) != ZE_MEMORY_TYPE_SHARED)
        return KBIT_OK;
    const transfer range = {NULL, pointer, bytes};
    return xpu_check(device, xpu_enqueue(device, stream, append_prefetch, &range, NULL),
                     "prefetch memory");
}

static int can_reach(void *state, const void *pointer) {
    const xpu_device *device = state;
    ze_device_handle_t owner = NULL;
    const ze_memory_type_t type = memory_type(device, pointer, &owner);
    return type == ZE_MEMORY_TYPE_DEVICE ? owner == device->handle : type != ZE_MEMORY_TYPE_UNKNOWN;
}

static kbit_status stream_adopt(void *device, const kbit_native_stream *native,
                                kbit_stream *stream) {
    xpu_stream *made = NULL;
    const ze_result_t result = xpu_stream_create(device, native, &made);
    *stream = made;
    return xpu_check(device, result, "create a stream");
}

static kbit_status stream_create(void *device, kbit_stream *stream) {
    return stream_adopt(device, NULL, stream);
}

static void stream_destroy(void *device, kbit_stream stream) {
    xpu_stream_destroy(device, stream);
}

static kbit_status stream_synchronize(void *device, kbit_stream stream) {
    return xpu_check(device, xpu_stream_synchronize(device, stream), "finish a stream's work");
}

typedef struct {
    xpu_mark *mark; /* of its last record */
} xpu_event;

static ze_result_t append_wait(xpu_device *device, ze_command_list_handle_t list,
                               const void *command) {
    const xpu_mark *mark = command;
    return device->ze->CommandListAppendWaitOnEvents(list, 1, &mark->awaited->event);
}

static kbit_status stream_wait(void *device, kbit_stream stream, void *event) {
    xpu_mark *passed;
    ze_result_t result = xpu_mark_take(device, &passed);
    if (result == ZE_RESULT_SUCCESS) {
        passed->awaited = xpu_mark_retain(device, ((xpu_event *)event)->mark);
        result = xpu_enqueue(device, stream, append_wait, passed, passed);
        xpu_mark_release(device, passed);
    }
    return xpu_check(device, result, "wait for an event");
}

static kbit_status event_create(void *device, void **event) {
    *event = calloc(1, sizeof(xpu_event));
    return xpu_check(device, *event ? ZE_RESULT_SUCCESS : ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY,
                     "create an event");
}

static void event_destroy(void *device, void *event) {
    xpu_mark_release(device, ((xpu_event *)event)->mark);
    free(event);
}

static ze_result_t append_timestamp(xpu_device *device, ze_command_list_handle_t list,
                                    const void *command) {
    const xpu_mark *mark = command;
    return device->ze->CommandListAppendWriteGlobalTimestamp(list, mark->timestamp, NULL, 0, NULL);
}

static kbit_status event_record(void *device, void *state, kbit_stream stream) {
    xpu_event *event = state;
    xpu_mark *mark;
    ze_result_t result = xpu_mark_take(device, &mark);
    if (result == ZE_RESULT_SUCCESS)
        result = xpu_enqueue(device, stream, append_timestamp, mark, mark);
    xpu_mark_release(device, result == ZE_RESULT_SUCCESS ? event->mark : mark);
    if (result == ZE_RESULT_SUCCESS)
        event->mark = mark;
    return xpu_check(device, result, "record an event");
}

static kbit_status event_synchronize(void *device, void *event) {
    return xpu_check(device, xpu_mark_wait(device, ((xpu_event *)event)->mark),
                     "wait for an event");
}

static kbit_status event_elapsed(void *state, void *start, void *end, double *seconds) {
    const ze_device_properties_t *clock = &((xpu_device *)state)->properties;
    const kbit_status status = event_synchronize(state, start);
    if (status != KBIT_OK)
        return status;
    /* The counter has few enough bits to wrap within an hour. */
    const uint32_t bits = clock->timestampValidBits;
    const uint32_t unused = bits > 0 && bits < 64 ? 64 - bits : 0;
    const uint64_t ticks =
        *((xpu_event *)end)->mark->timestamp - *((xpu_event *)start)->mark->timestamp;
    *seconds = (double)((int64_t)(ticks << unused) >> unused) / (double)clock->timerResolution;
    return KBIT_OK;
}

const kbit_runtime_table xpu_runtime = {
    .struct_size = sizeof xpu_runtime,
    .alloc = allocate,
    .free = release,
    .copy = copy,
    .fill = fill,
    .prefetch = prefetch,
    .can_reach = can_reach,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .stream_synchronize = stream_synchronize,
    .stream_wait = stream_wait,
    .event_create = event_create,
    .event_destroy = event_destroy,
    .event_record = event_record,
    .event_synchronize = event_synchronize,
    .event_elapsed = event_elapsed,
    .stream_adopt = stream_adopt,
};
