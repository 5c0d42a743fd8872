/* A plugin as one was written for ABI 1.0, with memory of its own. Like the headers beside it, this
 * file never changes. */
#include <stdlib.h>
#include <string.h>

#include <kbit/plugin.h>

enum { ALIGNMENT = 256 };

static kbit_status allocate(void *host, kbit_memory_kind kind, size_t bytes, void **pointer) {
    (void)kind;
    *pointer = aligned_alloc(ALIGNMENT, (bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT);
    return *pointer ? KBIT_OK : ((kbit_host *)host)->fail(KBIT_ERROR_MEMORY, "out of memory");
}

static kbit_status release(void *host, kbit_memory_kind kind, void *pointer) {
    (void)host, (void)kind;
    free(pointer);
    return KBIT_OK;
}

static kbit_status copy(void *host, kbit_copy_kind kind, void *dst, const void *src, size_t bytes,
                        kbit_stream stream) {
    (void)host, (void)kind, (void)stream;
    memcpy(dst, src, bytes);
    return KBIT_OK;
}

static kbit_status fill(void *host, void *dst, uint8_t value, size_t bytes, kbit_stream stream) {
    (void)host, (void)stream;
    memset(dst, value, bytes);
    return KBIT_OK;
}

static kbit_status synchronize(void *host, kbit_stream stream) {
    (void)host, (void)stream;
    return KBIT_OK;
}

static kbit_status rescale(void *host, const kbit_int8_rescale_args *args, kbit_call *call) {
    if (args->dtype != KBIT_F32)
        return ((kbit_host *)host)->fail(KBIT_ERROR_UNSUPPORTED, "only f32");
    call->kernel = "frozen";
    for (int64_t at = 0; !call->query && at < args->m * args->n; at++) {
        const int64_t i = at / args->n, j = at % args->n;
        const double scale = (double)args->x_absmax[i] * args->w_absmax[j] / (127 * 127);
        const double bias = args->bias ? ((const float *)args->bias)[j] : 0;
        ((float *)args->y)[i * args->ld_y + j] =
            (float)(args->product[i * args->ld_product + j] * scale + bias);
    }
    return KBIT_OK;
}

static kbit_status start(const kbit_host *host, void **instance, int32_t *count) {
    host->log(host, KBIT_LOG_DEBUG, "starting below '%s'", host->sysroot);
    *count = 1;
    *instance = (void *)host;
    return KBIT_OK;
}

static kbit_status describe(void *instance, int32_t index, void **device, kbit_device_info *info) {
    *device = instance;
    info->name = index ? NULL : "A GPU of 1.0";
    info->kind = KBIT_DEVICE_DISCRETE_GPU;
    info->memory_total = UINT64_C(1) << 30;
    return KBIT_OK;
}

const kbit_plugin *kbit_plugin_entry(uint32_t abi_major, uint32_t abi_minor) {
    static const kbit_runtime_table runtime = {
        sizeof runtime, allocate, release, copy, fill, .stream_synchronize = synchronize};
    static const kbit_op_table ops = {sizeof ops, .int8_rescale = rescale};
    static const kbit_plugin table = {sizeof table,    KBIT_ABI_MAJOR,         KBIT_ABI_MINOR,
                                      .create = start, .get_device = describe, .runtime = &runtime,
                                      .ops = &ops};
    (void)abi_minor;
    return abi_major == KBIT_ABI_MAJOR ? &table : NULL;
}
