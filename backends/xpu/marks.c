#include <stdlib.h>

#include "backends/xpu/device.h"

enum {
    BLOCK_MARKS = 64,
    MOST_QUERIES = 2, /* more than one, so that a mark on a stalled stream holds up no others */
};

typedef struct mark_block {
    struct mark_block *next;
    ze_event_pool_handle_t pool;
    void *timestamps;
    xpu_mark marks[BLOCK_MARKS];
} mark_block;

static ze_result_t add_block(xpu_device *device) {
    const xpu_loader *ze = device->ze;
    xpu_marks *marks = &device->marks;
    mark_block *block = calloc(1, sizeof *block);
    if (!block)
        return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
    block->next = marks->blocks;
    marks->blocks = block;
    const ze_event_pool_desc_t pool = {.stype = ZE_STRUCTURE_TYPE_EVENT_POOL_DESC,
                                       .flags = ZE_EVENT_POOL_FLAG_HOST_VISIBLE,
                                       .count = BLOCK_MARKS};
    const ze_host_mem_alloc_desc_t memory = {.stype = ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC};
    ZE_TRY(ze->EventPoolCreate(device->context, &pool, 1, &device->handle, &block->pool));
    ZE_TRY(ze->MemAllocHost(device->context, &memory, BLOCK_MARKS * sizeof(uint64_t),
                            sizeof(uint64_t), &block->timestamps));
    for (uint32_t i = 0; i < BLOCK_MARKS; i++) {
        const ze_event_desc_t event = {.stype = ZE_STRUCTURE_TYPE_EVENT_DESC,
                                       .index = i,
                                       .signal = ZE_EVENT_SCOPE_FLAG_HOST,
                                       .wait = ZE_EVENT_SCOPE_FLAG_HOST};
        xpu_mark *mark = &block->marks[i];
        ZE_TRY(ze->EventCreate(block->pool, &event, &mark->event));
        mark->timestamp = (uint64_t *)block->timestamps + i;
        mark->next = marks->unused;
        marks->unused = mark;
    }
    return ZE_RESULT_SUCCESS;
}

static void retire(xpu_marks *marks, xpu_mark *mark) {
    mark->next = NULL;
    *(marks->oldest ? &marks->newest->next : &marks->oldest) = mark;
    marks->newest = mark;
}

static void release_locked(xpu_marks *marks, xpu_mark *mark) {
    if (mark && --mark->references == 0)
        retire(marks, mark);
}

static void recycle(xpu_device *device) {
    xpu_marks *marks = &device->marks;
    for (int i = 0; i < MOST_QUERIES && marks->oldest; i++) {
        xpu_mark *mark = marks->oldest;
        marks->oldest = mark->next;
        if (device->ze->EventQueryStatus(mark->event) != ZE_RESULT_SUCCESS ||
            device->ze->EventHostReset(mark->event) != ZE_RESULT_SUCCESS) {
            retire(marks, mark);
            continue;
        }
        release_locked(marks, mark->awaited);
        mark->awaited = NULL;
        mark->next = marks->unused;
        marks->unused = mark;
    }
}

ze_result_t xpu_mark_take(xpu_device *device, xpu_mark **mark) {
    xpu_marks *marks = &device->marks;
    pthread_mutex_lock(&marks->lock);
    recycle(device);
    const ze_result_t result = marks->unused ? ZE_RESULT_SUCCESS : add_block(device);
    *mark = result == ZE_RESULT_SUCCESS ? marks->unused : NULL;
    if (*mark) {
        marks->unused = (*mark)->next;
        (*mark)->references = 1;
    }
    pthread_mutex_unlock(&marks->lock);
    return result;
}

xpu_mark *xpu_mark_retain(xpu_device *device, xpu_mark *mark) {
    pthread_mutex_lock(&device->marks.lock);
    mark->references++;
    pthread_mutex_unlock(&device->marks.lock);
    return mark;
}

void xpu_mark_release(xpu_device *device, xpu_mark *mark) {
    if (!mark)
        return;
    pthread_mutex_lock(&device->marks.lock);
    release_locked(&device->marks, mark);
    pthread_mutex_unlock(&device->marks.lock);
}

ze_result_t xpu_mark_wait(const xpu_device *device, const xpu_mark *mark) {
    return device->ze->EventHostSynchronize(mark->event, UINT64_MAX);
}

void xpu_marks_destroy(xpu_device *device) {
    while (device->marks.blocks) {
        mark_block *block = device->marks.blocks;
        device->marks.blocks = block->next;
        for (int i = 0; i < BLOCK_MARKS && block->marks[i].event; i++)
            device->ze->EventDestroy(block->marks[i].event);
        if (block->pool)
            device->ze->EventPoolDestroy(block->pool);
        if (block->timestamps)
            device->ze->MemFree(device->context, block->timestamps);
        free(block);
    }
}
