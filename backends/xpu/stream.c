#include "backends/xpu/stream.h"

#include <stdlib.h>

enum { QUEUE_FLAG_IN_ORDER = 1 << 1 }; /* of Level Zero 1.7 */

/* A queue takes only closed lists. Each is used again once its fence has passed. */
typedef struct batch {
    struct batch *next;
    ze_command_list_handle_t list;
    ze_fence_handle_t fence;
    bool submitted;
} batch;

struct xpu_stream {
    xpu_stream *next;
    pthread_mutex_t lock;
    ze_command_list_handle_t list; /* or else `queue` */
    ze_command_queue_handle_t queue;
    batch *newest; /* of a ring, so the oldest is next */
    bool adopted, blocking;
    bool in_order;  /* the driver orders the commands, so they need no barriers */
    bool unmarked;  /* there are commands after `last` */
    xpu_mark *last; /* the latest mark, or NULL */
};

static ze_result_t create_list(const xpu_device *device, xpu_stream *stream) {
    ze_command_queue_desc_t queue = {.stype = ZE_STRUCTURE_TYPE_COMMAND_QUEUE_DESC,
                                     .ordinal = device->compute_ordinal,
                                     .flags = QUEUE_FLAG_IN_ORDER,
                                     .mode = ZE_COMMAND_QUEUE_MODE_ASYNCHRONOUS};
    /* The validation layer of an old loader refuses the flag, whatever the driver. */
    stream->in_order = device->has_in_order_lists && device->ze->CommandListCreateImmediate(
                                                         device->context, device->handle, &queue,
                                                         &stream->list) == ZE_RESULT_SUCCESS;
    if (stream->in_order)
        return ZE_RESULT_SUCCESS;
    queue.flags = 0;
    return device->ze->CommandListCreateImmediate(device->context, device->handle, &queue,
                                                  &stream->list);
}

ze_result_t xpu_stream_create(xpu_device *device, const kbit_native_stream *native,
                              xpu_stream **stream) {
    xpu_stream *made = calloc(1, sizeof *made);
    if (!made)
        return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
    if (native)
        *made = (xpu_stream){.list = native->list,
                             .queue = native->queue,
                             .adopted = true,
                             .blocking = native->flags & KBIT_ADOPT_BLOCKING};
    const ze_result_t result = native ? ZE_RESULT_SUCCESS : create_list(device, made);
    if (result != ZE_RESULT_SUCCESS) {
        free(made);
        return result;
    }
    pthread_mutex_init(&made->lock, NULL);
    pthread_mutex_lock(&device->streams_lock);
    made->next = device->streams;
    device->streams = made;
    pthread_mutex_unlock(&device->streams_lock);
    *stream = made;
    return ZE_RESULT_SUCCESS;
}

/* Makes stream->newest an empty batch. */
static ze_result_t open_batch(const xpu_device *device, xpu_stream *stream) {
    const xpu_loader *ze = device->ze;
    batch *next = stream->newest ? stream->newest->next : NULL;
    if (!next || (next->submitted && ze->FenceQueryStatus(next->fence) != ZE_RESULT_SUCCESS)) {
        batch *added = calloc(1, sizeof *added);
        if (!added)
            return ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY;
        added->next = next ? next : added;
        if (stream->newest)
            stream->newest->next = added;
        next = added;
    }
    stream->newest = next;
    next->submitted = false;
    const ze_fence_desc_t fence = {.stype = ZE_STRUCTURE_TYPE_FENCE_DESC};
    const ze_command_list_desc_t list = {.stype = ZE_STRUCTURE_TYPE_COMMAND_LIST_DESC,
                                         .commandQueueGroupOrdinal = device->compute_ordinal};
    ZE_TRY(next->fence ? ze->FenceReset(next->fence)
                       : ze->FenceCreate(stream->queue, &fence, &next->fence));
    return next->list ? ze->CommandListReset(next->list)
                      : ze->CommandListCreate(device->context, device->handle, &list, &next->list);
}

static ze_result_t submit_batch(const xpu_device *device, xpu_stream *stream) {
    batch *full = stream->newest;
    ZE_TRY(device->ze->CommandListClose(full->list));
    ZE_TRY(device->ze->CommandQueueExecuteCommandLists(stream->queue, 1, &full->list, full->fence));
    full->submitted = true;
    return ZE_RESULT_SUCCESS;
}

static void destroy_batches(const xpu_device *device, xpu_stream *stream) {
    batch *next = stream->newest->next;
    stream->newest->next = NULL;
    while (next) {
        batch *old = next;
        next = old->next;
        if (old->submitted)
            device->ze->FenceHostSynchronize(old->fence, UINT64_MAX);
        if (old->fence)
            device->ze->FenceDestroy(old->fence);
        if (old->list)
            device->ze->CommandListDestroy(old->list);
        free(old);
    }
}

/* `append` may be NULL. */
static ze_result_t enqueue_locked(xpu_device *device, xpu_stream *stream, xpu_append *append,
                                  const void *command, xpu_mark *mark) {
    const xpu_loader *ze = device->ze;
    if (stream->queue)
        ZE_TRY(open_batch(device, stream));
    ze_command_list_handle_t list = stream->queue ? stream->newest->list : stream->list;
    if (append) {
        if (!stream->in_order)
            ZE_TRY(ze->CommandListAppendBarrier(list, NULL, 0, NULL));
        ZE_TRY(append(device, list, command));
        stream->unmarked = !stream->adopted;
    }
    if (mark)
        ZE_TRY(ze->CommandListAppendBarrier(list, mark->event, 0, NULL));
    if (stream->queue)
        ZE_TRY(submit_batch(device, stream));
    if (mark) {
        xpu_mark_release(device, stream->last);
        stream->last = xpu_mark_retain(device, mark);
        stream->unmarked = false;
    }
    return ZE_RESULT_SUCCESS;
}

static ze_result_t enqueue_with_mark(xpu_device *device, xpu_stream *stream, xpu_append *append,
                                     const void *command) {
    xpu_mark *mark;
    ZE_TRY(xpu_mark_take(device, &mark));
    const ze_result_t result = enqueue_locked(device, stream, append, command, mark);
    xpu_mark_release(device, mark);
    return result;
}

/* It waits without the lock, so that other threads can go on enqueuing. */
static ze_result_t drain(xpu_device *device, xpu_stream *stream, bool with_callers_work) {
    pthread_mutex_lock(&stream->lock);
    ze_result_t result = stream->unmarked || with_callers_work
                             ? enqueue_with_mark(device, stream, NULL, NULL)
                             : ZE_RESULT_SUCCESS;
    xpu_mark *last = stream->last ? xpu_mark_retain(device, stream->last) : NULL;
    pthread_mutex_unlock(&stream->lock);
    if (last && result == ZE_RESULT_SUCCESS)
        result = xpu_mark_wait(device, last);
    xpu_mark_release(device, last);
    return result;
}

ze_result_t xpu_enqueue(xpu_device *device, xpu_stream *stream, xpu_append *append,
                        const void *command, xpu_mark *mark) {
    stream = stream ? stream : device->default_stream;
    pthread_mutex_lock(&stream->lock);
    /* On a caller's handle, the mark's barrier holds back what the caller submits next. */
    const ze_result_t result = stream->adopted && !mark
                                   ? enqueue_with_mark(device, stream, append, command)
                                   : enqueue_locked(device, stream, append, command, mark);
    pthread_mutex_unlock(&stream->lock);
    return result == ZE_RESULT_SUCCESS && stream->blocking ? drain(device, stream, false) : result;
}

ze_result_t xpu_stream_synchronize(xpu_device *device, xpu_stream *stream) {
    stream = stream ? stream : device->default_stream;
    return drain(device, stream, stream->adopted);
}

ze_result_t xpu_synchronize_all(xpu_device *device) {
    ze_result_t result = ZE_RESULT_SUCCESS;
    pthread_mutex_lock(&device->streams_lock);
    for (xpu_stream *stream = device->streams; stream && result == ZE_RESULT_SUCCESS;
         stream = stream->next)
        result = drain(device, stream, false);
    pthread_mutex_unlock(&device->streams_lock);
    return result;
}

void xpu_stream_destroy(xpu_device *device, xpu_stream *stream) {
    drain(device, stream, false);
    pthread_mutex_lock(&device->streams_lock);
    xpu_stream **link = &device->streams;
    while (*link != stream)
        link = &(*link)->next;
    *link = stream->next;
    pthread_mutex_unlock(&device->streams_lock);
    if (stream->newest)
        destroy_batches(device, stream);
    if (!stream->adopted)
        device->ze->CommandListDestroy(stream->list);
    xpu_mark_release(device, stream->last);
    pthread_mutex_destroy(&stream->lock);
    free(stream);
}
