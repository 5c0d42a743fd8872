/* A GPU with two routes and a clock of its own, for `kbit tune`. It computes nothing. A fused
 * product takes as many microseconds as it has rows, and the vendor's 100 more than a quarter of
 * that, so they cross between 128 and 256 rows; but the fused backward product always wins, and
 * the fused int8 one never does. KBIT_TEST_LOAD is its load in percent. */
#include <stdlib.h>

#include "kbit/plugin.h"

static double now;

static kbit_status multiply(kbit_call *call, int64_t rows, double fused_share) {
    const int by_vendor = (call->flags & KBIT_EXEC_PREFER_VENDOR) != 0;
    call->kernel = by_vendor ? "acme_blas" : rows <= 16 ? "thin_m16" : "tile_gemm128";
    if (!call->query)
        now += 1e-6 * (by_vendor ? 100 + (double)rows / 4 : (double)rows * fused_share);
    return KBIT_OK;
}

#define PRODUCT(name, fused_share)                                                                 \
    static kbit_status name(void *device, const kbit_##name##_args *args, kbit_call *call) {       \
        (void)device;                                                                              \
        return multiply(call, args->m, fused_share);                                               \
    }
PRODUCT(matmul, 1)
PRODUCT(matmul4, 1)
PRODUCT(matmul4_backward, 0.125)
PRODUCT(int8_linear, 100)

static kbit_status allocate(void *device, kbit_memory_kind kind, size_t bytes, void **pointer) {
    static uintptr_t next = 1 << 20;
    (void)device, (void)kind;
    *pointer = (void *)next; // NOLINT(performance-no-int-to-ptr): it is never read
    next += bytes;
    return KBIT_OK;
}

static kbit_status release(void *device, kbit_memory_kind kind, void *pointer) {
    (void)device, (void)kind, (void)pointer;
    return KBIT_OK;
}

static kbit_status copy(void *device, kbit_copy_kind kind, void *dst, const void *src, size_t bytes,
                        kbit_stream stream) {
    (void)device, (void)kind, (void)dst, (void)src, (void)stream;
    now += 1e-12 * (double)bytes;
    return KBIT_OK;
}

static kbit_status fill(void *device, void *dst, uint8_t value, size_t bytes, kbit_stream stream) {
    (void)value;
    return copy(device, KBIT_COPY_ON_DEVICE, dst, NULL, bytes, stream);
}

static kbit_status synchronize(void *device, void *stream_or_event) {
    (void)device, (void)stream_or_event;
    return KBIT_OK;
}

static kbit_status create_stream(void *device, kbit_stream *stream) {
    (void)device;
    *stream = NULL;
    return KBIT_OK;
}

static kbit_status create_event(void *device, void **event) {
    (void)device;
    *event = calloc(1, sizeof now);
    return *event ? KBIT_OK : KBIT_ERROR_MEMORY;
}

static void destroy_handle(void *device, void *handle) {
    (void)device;
    free(handle);
}

static kbit_status record(void *device, void *event, kbit_stream stream) {
    (void)device, (void)stream;
    *(double *)event = now;
    return KBIT_OK;
}

static kbit_status elapsed(void *device, void *start, void *end, double *seconds) {
    (void)device;
    *seconds = *(double *)end - *(double *)start;
    return KBIT_OK;
}

static kbit_status create(const kbit_host *host, void **instance, int32_t *count) {
    *instance = (void *)host;
    *count = 1;
    return KBIT_OK;
}

static kbit_status describe(void *instance, int32_t index, void **device, kbit_device_info *info) {
    (void)index;
    *device = instance;
    info->name = "Acme 9000/X";
    info->arch = "a9";
    info->kind = KBIT_DEVICE_DISCRETE_GPU;
    info->memory_total = (uint64_t)16 << 30;
    return KBIT_OK;
}

static void get_usage(void *device, kbit_device_usage *usage) {
    (void)device;
    const char *load = getenv("KBIT_TEST_LOAD");
    usage->load_percent = load ? strtol(load, NULL, 10) : 0;
}

const kbit_plugin *kbit_plugin_entry(uint32_t abi_major, uint32_t abi_minor) {
    static const kbit_op_table ops = {sizeof ops, .matmul = matmul, .matmul4 = matmul4,
                                      .matmul4_backward = matmul4_backward,
                                      .int8_linear = int8_linear};
    static const kbit_runtime_table runtime = {.struct_size = sizeof runtime,
                                               .alloc = allocate,
                                               .free = release,
                                               .copy = copy,
                                               .fill = fill,
                                               .stream_create = create_stream,
                                               .stream_destroy = destroy_handle,
                                               .stream_synchronize = synchronize,
                                               .event_create = create_event,
                                               .event_destroy = destroy_handle,
                                               .event_record = record,
                                               .event_synchronize = synchronize,
                                               .event_elapsed = elapsed};
    static const kbit_plugin table = {
        sizeof table,           KBIT_ABI_MAJOR,         KBIT_ABI_MINOR,      .create = create,
        .get_device = describe, .get_usage = get_usage, .runtime = &runtime, .ops = &ops};
    (void)abi_major, (void)abi_minor;
    return &table;
}
