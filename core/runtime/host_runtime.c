/* The runtime table of a plugin that has none: ordinary memory, and work that is done at once. */
#include <string.h>

#include "core/os/os.h"
#include "core/runtime/device.h"

static kbit_status host_alloc(void *device, kbit_memory_kind kind, size_t bytes, void **pointer) {
    (void)device, (void)kind;
    *pointer = os_alloc(bytes);
    return *pointer ? KBIT_OK : FAIL(KBIT_ERROR_MEMORY, "out of host memory for %zu bytes", bytes);
}

static kbit_status host_free(void *device, kbit_memory_kind kind, void *pointer) {
    (void)device, (void)kind;
    os_free(pointer);
    return KBIT_OK;
}

static kbit_status host_copy(void *device, kbit_copy_kind kind, void *dst, const void *src,
                             size_t bytes, kbit_stream stream) {
    (void)device, (void)kind, (void)stream;
    memmove(dst, src, bytes);
    return KBIT_OK;
}

static kbit_status host_fill(void *device, void *dst, uint8_t value, size_t bytes,
                             kbit_stream stream) {
    (void)device, (void)stream;
    memset(dst, value, bytes);
    return KBIT_OK;
}

static kbit_status host_synchronize(void *device, kbit_stream stream) {
    (void)device, (void)stream;
    return KBIT_OK;
}

const kbit_runtime_table host_runtime = {
    .struct_size = sizeof host_runtime,
    .alloc = host_alloc,
    .free = host_free,
    .copy = host_copy,
    .fill = host_fill,
    .stream_synchronize = host_synchronize,
};
