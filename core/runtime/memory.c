/* Allocation within the budget, and copies. */
#include <inttypes.h>
#include <search.h>
#include <stdlib.h>

#include "core/runtime/device.h"

typedef struct {
    void *pointer;
    size_t bytes;
    kbit_memory_kind kind;
} allocation;

static int compare_addresses(const void *left, const void *right) {
    const uintptr_t first = (uintptr_t)((const allocation *)left)->pointer;
    const uintptr_t second = (uintptr_t)((const allocation *)right)->pointer;
    return (first > second) - (first < second);
}

/* Taken before the plugin allocates, so that threads cannot pass the budget together. */
static kbit_status reserve(kbit_device *device, size_t bytes) {
    allocation_registry *registry = &device->allocations;
    const uint64_t budget = device->context->options.memory_budget;
    pthread_mutex_lock(&registry->lock);
    const uint64_t held = registry->bytes;
    const bool fits = bytes <= (budget ? budget : INT64_MAX) - held;
    registry->bytes += fits ? bytes : 0;
    pthread_mutex_unlock(&registry->lock);
    if (fits)
        return KBIT_OK;
    if (!budget)
        return FAIL(KBIT_ERROR_MEMORY, "%s cannot hold %zu bytes", device->id, bytes);
    return FAIL(KBIT_ERROR_MEMORY,
                "%zu bytes more on %s would pass its budget: %" PRIu64 " of %" PRIu64
                " are held; free some, or raise memory_budget",
                bytes, device->id, held, budget);
}

static void unreserve(allocation_registry *registry, size_t bytes) {
    pthread_mutex_lock(&registry->lock);
    registry->bytes -= bytes;
    pthread_mutex_unlock(&registry->lock);
}

static bool remember(allocation_registry *registry, allocation made) {
    allocation *record = malloc(sizeof *record);
    if (!record)
        return false;
    *record = made;
    pthread_mutex_lock(&registry->lock);
    allocation **node = tsearch(record, &registry->tree, compare_addresses);
    const bool added = node && *node == record;
    pthread_mutex_unlock(&registry->lock);
    if (!added)
        free(record);
    return added;
}

/* Removes the record of found->pointer, and completes `found` from it. */
static bool recall(allocation_registry *registry, allocation *found) {
    pthread_mutex_lock(&registry->lock);
    allocation **node = tfind(found, &registry->tree, compare_addresses);
    if (node) {
        allocation *record = *node;
        *found = *record;
        tdelete(found, &registry->tree, compare_addresses);
        free(record);
    }
    pthread_mutex_unlock(&registry->lock);
    return node != NULL;
}

void allocations_forget(allocation_registry *registry) {
    while (registry->tree) {
        allocation root = **(allocation **)registry->tree;
        recall(registry, &root);
    }
}

kbit_status kbit_alloc(kbit_device *device, kbit_memory_kind kind, size_t bytes, void **pointer) {
    REQUIRE(pointer);
    *pointer = NULL;
    if ((unsigned)kind > KBIT_MEMORY_PAGED)
        return REFUSE("kbit_alloc: kind is %d; use a KBIT_MEMORY_ constant", (int)kind);
    TRY(kbit_device_prepare(device));
    if (bytes == 0)
        return KBIT_OK;
    TRY(reserve(device, bytes));
    allocation made = {NULL, bytes, kind};
    kbit_status status = device->runtime.alloc(device->state, kind, bytes, &made.pointer);
    if (status == KBIT_OK && !remember(&device->allocations, made)) {
        device->runtime.free(device->state, kind, made.pointer);
        status = OUT_OF_MEMORY();
    }
    if (status == KBIT_OK)
        *pointer = made.pointer;
    else
        unreserve(&device->allocations, bytes);
    return status;
}

kbit_status kbit_free(kbit_device *device, void *pointer) {
    if (!pointer)
        return KBIT_OK;
    REQUIRE(device);
    allocation found = {.pointer = pointer};
    if (!recall(&device->allocations, &found))
        return REFUSE("kbit_free: pointer is %p, which kbit_alloc did not give for %s, or which is "
                      "already freed",
                      pointer, device->id);
    const kbit_status status = device->runtime.free(device->state, found.kind, pointer);
    unreserve(&device->allocations, found.bytes);
    return status;
}

static kbit_status check_buffer(const kbit_device *device, const char *name, const void *pointer,
                                size_t bytes, bool on_device) {
    if (!pointer)
        return REFUSE("%s is NULL; pass a buffer of %zu bytes", name, bytes);
    if (bytes > PTRDIFF_MAX)
        return REFUSE("bytes is %zu, more than any buffer holds; check for a negative size", bytes);
    return on_device ? device_check_reach(device, name, pointer) : KBIT_OK;
}

static kbit_status copy(kbit_device *device, kbit_copy_kind kind, void *dst, const void *src,
                        size_t bytes, kbit_stream stream) {
    TRY(device_prepare_for(device, stream));
    if (bytes == 0)
        return KBIT_OK;
    TRY(check_buffer(device, "dst", dst, bytes, kind != KBIT_COPY_DOWNLOAD));
    TRY(check_buffer(device, "src", src, bytes, kind != KBIT_COPY_UPLOAD));
    const bool overlap =
        (uintptr_t)dst - (uintptr_t)src < bytes || (uintptr_t)src - (uintptr_t)dst < bytes;
    if (kind == KBIT_COPY_ON_DEVICE && overlap)
        return REFUSE("dst is %p, which overlaps the %zu bytes of src; use separate buffers", dst,
                      bytes);
    return device->runtime.copy(device->state, kind, dst, src, bytes, stream);
}

kbit_status kbit_upload(kbit_device *device, void *dst, const void *src, size_t bytes,
                        kbit_stream stream) {
    return copy(device, KBIT_COPY_UPLOAD, dst, src, bytes, stream);
}

kbit_status kbit_download(kbit_device *device, void *dst, const void *src, size_t bytes,
                          kbit_stream stream) {
    return copy(device, KBIT_COPY_DOWNLOAD, dst, src, bytes, stream);
}

kbit_status kbit_copy(kbit_device *device, void *dst, const void *src, size_t bytes,
                      kbit_stream stream) {
    return copy(device, KBIT_COPY_ON_DEVICE, dst, src, bytes, stream);
}

kbit_status kbit_fill(kbit_device *device, void *dst, uint8_t value, size_t bytes,
                      kbit_stream stream) {
    TRY(device_prepare_for(device, stream));
    if (bytes == 0)
        return KBIT_OK;
    TRY(check_buffer(device, "dst", dst, bytes, true));
    return device->runtime.fill(device->state, dst, value, bytes, stream);
}

kbit_status kbit_prefetch(kbit_device *device, const void *pointer, size_t bytes,
                          kbit_memory_kind to, kbit_stream stream) {
    if (to != KBIT_MEMORY_DEVICE && to != KBIT_MEMORY_HOST)
        return REFUSE("kbit_prefetch: to is %d; use KBIT_MEMORY_DEVICE or KBIT_MEMORY_HOST",
                      (int)to);
    TRY(device_prepare_for(device, stream));
    if (bytes == 0)
        return KBIT_OK;
    TRY(check_buffer(device, "pointer", pointer, bytes, false));
    if (!device->runtime.prefetch)
        return KBIT_OK;
    return device->runtime.prefetch(device->state, pointer, bytes, to, stream);
}
