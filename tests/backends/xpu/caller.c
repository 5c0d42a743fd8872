#include "tests/backends/xpu/caller.h"

#include <level_zero/ze_api.h>
#include <stdio.h>
#include <stdlib.h>

enum { COMPUTE_ORDINAL = 1, MOST_DEVICES = 4, MOST_KEPT = 64 };

#define MUST(call)                                                                                 \
    do {                                                                                           \
        if ((call) != ZE_RESULT_SUCCESS) {                                                         \
            fputs(#call " failed\n", stderr);                                                      \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

struct caller {
    kbit_native_device device;
    kbit_native_stream stream;
    ze_event_pool_handle_t pool;
    ze_event_handle_t finished;
    void *memory[MOST_KEPT];
    ze_command_list_handle_t lists[MOST_KEPT];
    int memory_count, list_count;
};

caller *caller_create(bool immediate) {
    ze_driver_handle_t driver;
    ze_device_handle_t devices[MOST_DEVICES];
    ze_context_handle_t context;
    uint32_t count = 1;
    MUST(zeInit(0));
    MUST(zeDriverGet(&count, &driver));
    count = MOST_DEVICES;
    MUST(zeDeviceGet(driver, &count, devices));
    ze_device_handle_t device = devices[count - 1];
    MUST(zeContextCreate(driver, &(ze_context_desc_t){.stype = ZE_STRUCTURE_TYPE_CONTEXT_DESC},
                         &context));
    const ze_command_queue_desc_t engine = {.stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
                                            .ordinal = COMPUTE_ORDINAL};
    ze_command_list_handle_t list = NULL;
    ze_command_queue_handle_t queue = NULL;
    MUST(immediate ? zeCommandListCreateImmediate(context, device, &engine, &list)
                   : zeCommandQueueCreate(context, device, &engine, &queue));
    caller *other = malloc(sizeof *other);
    if (!other)
        abort();
    *other = (caller){.device = {sizeof other->device, context, device},
                      .stream = {sizeof other->stream, queue, list}};
    const ze_event_pool_desc_t pool = {.stype = ZE_STRUCTURE_TYPE_EVENT_POOL_DESC,
                                       .flags = ZE_EVENT_POOL_FLAG_HOST_VISIBLE,
                                       .count = 1};
    MUST(zeEventPoolCreate(context, &pool, 0, NULL, &other->pool));
    MUST(zeEventCreate(other->pool, &(ze_event_desc_t){.stype = ZE_STRUCTURE_TYPE_EVENT_DESC},
                       &other->finished));
    return other;
}

void caller_destroy(caller *other) {
    caller_finish(other);
    while (other->list_count)
        MUST(zeCommandListDestroy(other->lists[--other->list_count]));
    while (other->memory_count)
        MUST(zeMemFree(other->device.context, other->memory[--other->memory_count]));
    MUST(other->stream.list ? zeCommandListDestroy(other->stream.list)
                            : zeCommandQueueDestroy(other->stream.queue));
    MUST(zeEventDestroy(other->finished));
    MUST(zeEventPoolDestroy(other->pool));
    MUST(zeContextDestroy(other->device.context));
    free(other);
}

const kbit_native_device *caller_device(const caller *other) {
    return &other->device;
}

const kbit_native_stream *caller_stream(const caller *other) {
    return &other->stream;
}

void *caller_alloc(caller *other, size_t bytes) {
    const ze_device_mem_alloc_desc_t memory = {.stype = ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC};
    void **slot = &other->memory[other->memory_count++];
    MUST(zeMemAllocDevice(other->device.context, &memory, bytes, 0, other->device.device, slot));
    return *slot;
}

static ze_command_list_handle_t begin(caller *other) {
    if (other->stream.list)
        return other->stream.list;
    const ze_command_list_desc_t list = {.stype = ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC,
                                         .commandQueueGroupOrdinal = COMPUTE_ORDINAL};
    ze_command_list_handle_t *slot = &other->lists[other->list_count++];
    MUST(zeCommandListCreate(other->device.context, other->device.device, &list, slot));
    return *slot;
}

static void submit(const caller *other, ze_command_list_handle_t list) {
    if (other->stream.list)
        return;
    MUST(zeCommandListClose(list));
    MUST(zeCommandQueueExecuteCommandLists(other->stream.queue, 1, &list, NULL));
}

void caller_copy(caller *other, void *dst, const void *src, size_t bytes) {
    ze_command_list_handle_t list = begin(other);
    MUST(zeCommandListAppendMemoryCopy(list, dst, src, bytes, NULL, 0, NULL));
    submit(other, list);
}

void caller_finish(caller *other) {
    ze_command_list_handle_t list = begin(other);
    MUST(zeCommandListAppendBarrier(list, other->finished, 0, NULL));
    submit(other, list);
    MUST(zeEventHostSynchronize(other->finished, UINT64_MAX));
    MUST(zeEventHostReset(other->finished));
}
