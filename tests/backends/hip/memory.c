/* The stand-in's memory. A device allocation's addresses fault when the host touches them; its
 * bytes lie further up, and end just before a page that faults too. */
#include <stdlib.h>
#include <string.h>

#include "tests/backends/hip/host.h"
#include "tests/backends/hip/stand_in.h"

enum { ALIGNMENT = 256, MOST_ALLOCATIONS = 4096, LARGE_FILL = 1 << 20 };

typedef struct {
    char *mapping, *address, *backing;
    size_t mapped_bytes, bytes;
    hip_place place;
    int ordinal;
} allocation;

static allocation allocations[MOST_ALLOCATIONS];
static int allocation_count;

static size_t round_up(size_t bytes, size_t unit) {
    return (bytes + unit - 1) / unit * unit;
}

static allocation *allocation_at(const void *pointer) {
    for (int i = 0; i < allocation_count; i++)
        if ((uintptr_t)pointer - (uintptr_t)allocations[i].address <= allocations[i].bytes)
            return &allocations[i];
    return NULL;
}

void *backing_of(const void *pointer) {
    const allocation *found = allocation_at(pointer);
    return found ? found->backing + ((const char *)pointer - found->address) : (void *)pointer;
}

static size_t device_bytes_free(void) {
    size_t available = gpu_at(current_gpu())->memory_bytes;
    for (int i = 0; i < allocation_count; i++)
        if (allocations[i].place == HIP_PLACE_DEVICE && allocations[i].ordinal == current_gpu())
            available -= allocations[i].bytes;
    return available;
}

static hip_error allocate(hip_place place, size_t bytes, void **pointer) {
    LOCKED;
    const size_t page = host_page_bytes();
    if (is_any_stream_capturing())
        return fail_with(HIP_ERROR_CAPTURE_UNSUPPORTED);
    if (allocation_count == MOST_ALLOCATIONS || bytes > SIZE_MAX / 4 ||
        (place == HIP_PLACE_DEVICE && bytes > device_bytes_free()))
        return fail_with(HIP_ERROR_OUT_OF_MEMORY);
    const size_t span = round_up(bytes, page);
    allocation made = {
        .mapped_bytes = 2 * span + page, .bytes = bytes, .place = place, .ordinal = current_gpu()};
    made.mapping = host_reserve_pages(made.mapped_bytes);
    if (!made.mapping || !host_open_pages(made.mapping + span, span))
        return fail_with(HIP_ERROR_OUT_OF_MEMORY);
    made.backing = made.mapping + 2 * span - round_up(bytes, ALIGNMENT);
    made.address = place == HIP_PLACE_DEVICE ? made.backing - span : made.backing;
    allocations[allocation_count++] = made;
    *pointer = made.address;
    return HIP_SUCCESS;
}

static hip_error release(void *pointer, bool on_host) {
    LOCKED;
    allocation *found = allocation_at(pointer);
    if (!found || found->address != pointer || (found->place == HIP_PLACE_HOST) != on_host)
        misuse("%p is not the kind of memory that this function frees", pointer);
    finish_all_streams();
    host_release_pages(found->mapping, found->mapped_bytes);
    *found = allocations[--allocation_count];
    return HIP_SUCCESS;
}

hip_error hipMalloc(void **pointer, size_t bytes) {
    return allocate(HIP_PLACE_DEVICE, bytes, pointer);
}

hip_error hipHostMalloc(void **pointer, size_t bytes, unsigned flags) {
    return flags & HIP_HOST_MAPPED ? allocate(HIP_PLACE_HOST, bytes, pointer)
                                   : fail_with(HIP_ERROR_INVALID_VALUE);
}

hip_error hipMallocManaged(void **pointer, size_t bytes, unsigned flags) {
    return flags == HIP_ATTACH_GLOBAL ? allocate(HIP_PLACE_PAGED, bytes, pointer)
                                      : fail_with(HIP_ERROR_INVALID_VALUE);
}

hip_error hipFree(void *pointer) {
    return release(pointer, false);
}

hip_error hipHostFree(void *pointer) {
    return release(pointer, true);
}

hip_error hipMemGetInfo(size_t *available, size_t *total) {
    LOCKED;
    *available = device_bytes_free();
    *total = gpu_at(current_gpu())->memory_bytes;
    return HIP_SUCCESS;
}

hip_error hipPointerGetAttributes(void *attributes, const void *pointer) {
    LOCKED;
    struct {
        int type, device;
        void *on_device, *on_host;
        int is_managed;
        unsigned flags;
    } *out = attributes;
    const allocation *found = allocation_at(pointer);
    memset(out, 0, sizeof *out);
    if (!found)
        return STAND_IN_MAJOR >= 6 ? HIP_SUCCESS : fail_with(HIP_ERROR_INVALID_VALUE);
    out->is_managed = found->place == HIP_PLACE_PAGED;
    if (STAND_IN_MAJOR >= 6)
        out->type = out->is_managed ? 3 : found->place == HIP_PLACE_DEVICE ? 2 : 1;
    else
        out->type = found->place == HIP_PLACE_DEVICE;
    out->device = found->ordinal;
    return HIP_SUCCESS;
}

static void require_inside(const void *pointer, size_t bytes) {
    const allocation *found = allocation_at(pointer);
    if (found && bytes > (size_t)(found->address + found->bytes - (const char *)pointer))
        misuse("%zu bytes at %p leave their allocation", bytes, pointer);
}

hip_error hipMemcpyAsync(void *dst, const void *src, size_t bytes, int kind, void *stream) {
    LOCKED;
    require_inside(dst, bytes);
    require_inside(src, bytes);
    if (kind != HIP_COPY_BY_ADDRESS)
        return fail_with(HIP_ERROR_INVALID_VALUE);
    return enqueue(stream,
                   &(command){.kind = COMMAND_COPY, .target = dst, .source = src, .bytes = bytes});
}

hip_error hipMemsetAsync(void *dst, int value, size_t bytes, void *stream) {
    LOCKED;
    require_inside(dst, bytes);
    return enqueue(
        stream,
        &(command){.kind = COMMAND_FILL, .target = dst, .number = (uint32_t)value, .bytes = bytes});
}

/* The harness keeps a stream busy by clearing gigabytes, which dropping pages does for nothing. */
void run_fill(void *target, int value, size_t bytes) {
    const size_t page = host_page_bytes();
    char *at = backing_of(target);
    if (value == 0 && bytes >= LARGE_FILL && allocation_at(target)) {
        const size_t head = round_up((uintptr_t)at, page) - (uintptr_t)at;
        const size_t whole = (bytes - head) / page * page;
        memset(at, 0, head);
        host_drop_pages(at + head, whole);
        at += head + whole;
        bytes -= head + whole;
    }
    memset(at, value, bytes);
}

hip_error hipMemPrefetchAsync(const void *pointer, size_t bytes, int to, void *stream) {
    LOCKED;
    const allocation *found = allocation_at(pointer);
    (void)stream;
    require_inside(pointer, bytes);
    const bool valid =
        found && found->place == HIP_PLACE_PAGED && (to == HIP_CPU_DEVICE || gpu_at(to));
    return valid ? HIP_SUCCESS : fail_with(HIP_ERROR_INVALID_VALUE);
}
