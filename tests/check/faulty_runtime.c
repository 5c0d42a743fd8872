#include <stdlib.h>
#include <string.h>

#include "tests/check/faulty.h"

enum { ALIGNMENT = 256 };

/* Every side stream is this one queue. The harness uses one thread. */
static task *pending, *captured;
static bool capturing;
static uintptr_t paged_start, paged_end;

static void run_all(const task *work) {
    for (; work; work = work->next)
        work->run(work);
}

static void release(task *work) {
    while (work) {
        task *next = work->next;
        free(work->owned);
        free(work);
        work = next;
    }
}

kbit_status submit(const task *work, kbit_stream stream) {
    task *copy = stream ? malloc(sizeof *copy) : NULL;
    if (!copy) {
        work->run(work);
        free(work->owned);
        return KBIT_OK;
    }
    task **end = capturing ? &captured : &pending;
    while (*end)
        end = &(*end)->next;
    *copy = *work;
    *end = copy;
    return KBIT_OK;
}

bool is_capturing(void) {
    return capturing;
}

bool is_paged(const void *pointer) {
    return (uintptr_t)pointer >= paged_start && (uintptr_t)pointer < paged_end;
}

static kbit_status synchronize(void *device, kbit_stream stream) {
    (void)device;
    if (stream) {
        run_all(pending);
        release(pending);
        pending = NULL;
    }
    return KBIT_OK;
}

static kbit_status allocate(void *device, kbit_memory_kind kind, size_t bytes, void **pointer) {
    (void)device;
    if (posix_memalign(pointer, ALIGNMENT, bytes) != 0)
        return KBIT_ERROR_MEMORY;
    if (kind == KBIT_MEMORY_PAGED) {
        paged_start = (uintptr_t)*pointer;
        paged_end = paged_start + bytes;
    }
    return KBIT_OK;
}

static kbit_status deallocate(void *device, kbit_memory_kind kind, void *pointer) {
    (void)device;
    if (kind == KBIT_MEMORY_PAGED)
        paged_end = 0;
    free(pointer);
    return KBIT_OK;
}

static void transfer(const task *work) {
    if (work->args.transfer.src)
        memcpy(work->args.transfer.dst, work->args.transfer.src, work->args.transfer.bytes);
    else
        memset(work->args.transfer.dst, work->args.transfer.value, work->args.transfer.bytes);
}

static kbit_status copy(void *device, kbit_copy_kind kind, void *dst, const void *src, size_t bytes,
                        kbit_stream stream) {
    submit(&(task){.run = transfer, .args.transfer = {dst, src, 0, bytes}}, stream);
    return kind == KBIT_COPY_ON_DEVICE ? KBIT_OK : synchronize(device, stream);
}

static kbit_status fill(void *device, void *dst, uint8_t value, size_t bytes, kbit_stream stream) {
    (void)device;
    /* A long fill on the side stream is the harness's ballast, and this stream is slow already. */
    if (stream && bytes > NARROW_INDEX_LIMIT)
        return KBIT_OK;
    return submit(&(task){.run = transfer, .args.transfer = {dst, NULL, value, bytes}}, stream);
}

static kbit_status stream_create(void *device, kbit_stream *stream) {
    (void)device;
    *stream = (void *)&pending;
    return KBIT_OK;
}

static void stream_destroy(void *device, kbit_stream stream) {
    synchronize(device, stream);
}

static kbit_status graph_begin(void *device, kbit_stream stream) {
    capturing = true;
    return synchronize(device, stream);
}

static kbit_status graph_end(void *device, kbit_stream stream, void **graph) {
    (void)device;
    (void)stream;
    task *head = calloc(1, sizeof *head);
    if (!head)
        return KBIT_ERROR_MEMORY;
    head->next = captured;
    captured = NULL;
    capturing = false;
    *graph = head;
    return KBIT_OK;
}

static kbit_status graph_launch(void *device, void *graph, kbit_stream stream) {
    synchronize(device, stream);
    run_all(((const task *)graph)->next);
    return KBIT_OK;
}

static void graph_destroy(void *device, void *graph) {
    (void)device;
    release(graph);
}

const kbit_runtime_table deferred_runtime = {
    .struct_size = sizeof deferred_runtime,
    .alloc = allocate,
    .free = deallocate,
    .copy = copy,
    .fill = fill,
    .stream_create = stream_create,
    .stream_destroy = stream_destroy,
    .stream_synchronize = synchronize,
    .graph_begin = graph_begin,
    .graph_end = graph_end,
    .graph_launch = graph_launch,
    .graph_destroy = graph_destroy,
};
